from dataclasses import dataclass, replace
from typing import Any

import torch

from fl_experiments.algorithms import Clients, Combined, FedAvg, Pull, Reduced, ServerState, Trained, Traits


@dataclass(frozen=True)
class FedDyn(FedAvg):
    """A linear term, renewed each round, aligns the clients' optima with the global one (Acar et al., ICLR 2021)."""

    alpha: float
    traits = Traits(tracks_population=True)

    def train(self, clients: Clients, server: ServerState, **fit_arguments: Any) -> Trained:
        """`fit_arguments` go to `clients.fit`. FedSpeed passes its gradient rule that way."""
        gradient = clients.recall("gradient", torch.zeros_like(server.weights))
        trained = clients.fit(server.weights, pull=Pull(server.weights, self.alpha), shift=-gradient, **fit_arguments)
        return replace(trained, accumulates={"gradient": ("update", self.alpha)})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        gradient = server.recall("gradient") + self.alpha * participation * means["update"]
        return means["update"] + gradient / self.alpha, {"gradient": gradient}
