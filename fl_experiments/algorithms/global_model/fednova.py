from dataclasses import dataclass, replace

import torch

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    Federation,
    InputError,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)


@dataclass(frozen=True)
class FedNova(FedAvg):
    """Updates are divided by their steps, so that more steps give no more weight (Wang et al., NeurIPS 2020)."""

    traits = Traits(own_weights=True)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("steps", (1,), exact=True)]

    def check(self, context: TrainingContext, federation: Federation) -> None:
        if context.optimizer.make is not torch.optim.SGD or context.optimizer.settings.get("dampening"):
            raise InputError(
                "FedNova counts the steps of SGD without dampening. Use optimizer=sgd, optimizer.dampening=0."
            )
        if context.work.keep_optimizer and not context.optimizer.plain_sgd:
            raise InputError("FedNova counts the steps of a momentum that starts at 0. Remove local.keep_optimizer.")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        trained = clients.fit(server.weights)
        settings = clients.context.optimizer.settings
        steps = trained.steps[:, None]
        momentum = settings.get("momentum", 0)
        # With momentum m, a gradient would count 1 / (1 - m) times in all. `lag` is what the last ones still lack.
        lag = momentum ** (2 if settings.get("nesterov") else 1) * (1 - momentum**steps) / (1 - momentum)
        effective = (steps - lag) / (1 - momentum)
        update = (server.weights - trained.weights) / effective.where(effective > 0, 1)
        return replace(trained, uploads={"update": update, "steps": effective})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        return means["update"] * means["steps"], server.memory
