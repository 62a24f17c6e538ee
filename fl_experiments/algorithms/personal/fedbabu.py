from dataclasses import dataclass, replace

from fl_experiments.algorithms import Clients, FedAvg, Layout, Model, ServerState, Trained, Traits
from fl_experiments.algorithms.requirements import require_head_and_body


@dataclass(frozen=True)
class FedBabu(FedAvg):
    """Only the body trains, under one fixed random head. Clients then fine-tune all layers (Oh et al., ICLR 2022)."""

    finetune_epochs: int
    finetune_lr: float | None
    traits = Traits(personal=True, adapts=True)

    def kept_by_clients(self, layout: Layout) -> set[str]:
        require_head_and_body("FedBABU", layout)
        return layout.head

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights, only=clients.context.layout.body)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        work = replace(clients.context.work, epochs=self.finetune_epochs, steps=None, max_samples=None)
        return clients.fit(server.weights, work=work, rate=self.finetune_lr)
