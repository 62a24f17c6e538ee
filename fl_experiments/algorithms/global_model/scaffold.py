from dataclasses import dataclass, replace

import torch

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """Control variates cancel each client's drift (Karimireddy et al., ICML 2020, option II)."""

    traits = Traits(downloads=2, plain_sgd=True, tracks_population=True)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("control")]

    def train(self, clients: Clients, server: ServerState) -> Trained:
        control = server.recall("control")
        own = clients.recall("control", torch.zeros_like(control))
        trained = clients.fit(server.weights, shift=control - own)
        rate_scales = clients.context.layout.weights.spread(clients.context.rate_scales)
        summed_rates = trained.steps[:, None] * clients.rate * rate_scales
        change = torch.where(summed_rates > 0, (server.weights - trained.weights) / summed_rates - control, 0)
        return replace(trained, uploads={"control": change}, accumulates={"control": ("control", 1)})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        return means["update"], {"control": server.recall("control") + participation * means["control"]}
