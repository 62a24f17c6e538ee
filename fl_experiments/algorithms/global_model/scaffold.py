from dataclasses import dataclass, replace

import torch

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
from fl_experiments.algorithms.global_model.momentum import require_countable_steps, summed_rates


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """Control variates cancel each client's drift (Karimireddy et al., ICML 2020, option II).

    The paper has no momentum. With it, the correction enters before the momentum, and the update is divided by the
    effective steps, so that a client's control is still a weighted mean of its gradients.
    """

    traits = Traits(downloads=2, tracks_population=True)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_countable_steps("SCAFFOLD", context)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("control")]

    def train(self, clients: Clients, server: ServerState) -> Trained:
        control = server.recall("control")
        client_control = clients.recall("control", torch.zeros_like(control))
        trained = clients.fit(server.weights, shift=control - client_control)
        rates = summed_rates(clients, trained.steps)
        change = (server.weights - trained.weights).div_(rates).sub_(control).masked_fill_(rates == 0, 0)
        return replace(trained, uploads={"control": change}, accumulates={"control": ("control", 1)})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        return means["update"], {"control": server.recall("control") + participation * means["control"]}
