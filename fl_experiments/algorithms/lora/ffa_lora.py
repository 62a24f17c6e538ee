from dataclasses import dataclass

from fl_experiments.algorithms import Clients, FedAvg, InputError, Layout, ServerState, Trained

RANDOM_FACTORS = {"lora_A", "lora_embedding_B"}
"""The factor that does not start at zero. In an embedding's adapter, that is B."""


@dataclass(frozen=True)
class FfaLora(FedAvg):
    """LoRA's A keeps its random start, so the mean of the clients' B gives the mean of B·A (Sun et al., ICLR 2024)."""

    def kept_by_clients(self, layout: Layout) -> set[str]:
        if names := {name for name in layout.weights.names if RANDOM_FACTORS & set(name.split("."))}:
            return names
        raise InputError("FFA-LoRA needs a trainable lora_A to hold fixed. Use an hf model, and set model.lora.rank.")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        layout = clients.context.layout
        return clients.fit(server.weights, only=set(layout.weights.names) - self.kept_by_clients(layout))
