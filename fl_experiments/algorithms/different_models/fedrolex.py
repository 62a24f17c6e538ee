import math
from dataclasses import dataclass

from fl_experiments.algorithms import TrainingContext
from fl_experiments.algorithms.different_models.heterofl import HeteroFl


@dataclass(frozen=True)
class FedRolex(HeteroFl):
    """HeteroFL with a window of units that moves by one unit in every round (Alam et al., NeurIPS 2022).

    In d rounds, all d units of a layer are trained equally often, even if no client can hold the whole model.
    """

    def first_unit(self, round: int) -> int:
        return -round

    def describe_untrained_units(self, context: TrainingContext) -> str:
        layout = context.layout
        tensors = zip(layout.weights.names, layout.weights.tensors, strict=True)
        units = max((len(tensor) for name, tensor in tensors if name in layout.body and tensor.dim() > 1), default=1)
        rounds = units - math.ceil(max(self.widths) * units) + 1
        return f"some units stay untrained in a run of under {rounds} rounds"
