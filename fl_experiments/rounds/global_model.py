"""Whether an algorithm trains a whole global model."""

from fl_experiments.algorithms import Asynchronous, FedAvg, Layout, Local


def has_global_model(algorithm: FedAvg, layout: Layout) -> bool:
    """False if clients train tensors that they never send. The server then has only the initial values of those.

    Unsent tensors may also stay fixed for everyone, as FFA-LoRA's factor A and FedBABU's head do. The rest of the model
    has then been trained to work with them. Such an algorithm has no personal models, or adapts the global one.
    """
    if isinstance(algorithm, Asynchronous) and algorithm.client is not None:
        algorithm = algorithm.client
    traits = algorithm.traits
    trains_what_it_keeps = isinstance(algorithm, Local) or (traits.personal and not traits.adapts)
    return not (trains_what_it_keeps and algorithm.kept_by_clients(layout))
