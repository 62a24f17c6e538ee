from dataclasses import dataclass, replace

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    Federation,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)
from fl_experiments.algorithms.global_model.momentum import effective_steps, require_countable_steps


@dataclass(frozen=True)
class FedNova(FedAvg):
    """Updates are divided by their steps, so that more steps give no more weight (Wang et al., NeurIPS 2020)."""

    traits = Traits(own_weights=True)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("steps", (1,), exact=True)]

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_countable_steps("FedNova", context)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        trained = clients.fit(server.weights)
        effective = effective_steps(clients.context, trained.steps[:, None])
        update = (server.weights - trained.weights) / effective.where(effective > 0, 1)
        return replace(trained, uploads={"update": update, "steps": effective})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        return means["update"] * means["steps"], server.memory
