from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    Model,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
)


@dataclass(frozen=True)
class Ifca(FedAvg):
    """A client trains that one of the server's models which fits its rows best (Ghosh et al., NeurIPS 2020).

    Beside trained weights, no client would ever choose a model that was initialised anew. So the models start as
    copies, and clients are dealt out among them until each has been trained. That works from any start.
    """

    clusters: int
    start: str

    @property
    def traits(self) -> Traits:
        activity = "train/other_models_share" if self.clusters > 1 else None  # all clients may take one model
        return Traits(personal=True, ignores_weighting=True, activity=activity)

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        if self.start == "reinitialised":
            return replace(server, models=context.fresh_models(server, self.clusters))
        copies = Model(server.weights.repeat(self.clusters, 1), server.buffers.repeat(self.clusters, 1))
        untrained = torch.ones(self.clusters, dtype=torch.bool, device=server.weights.device)
        return replace(server, models=copies, memory={"untrained": untrained})

    def train(self, clients: Clients, server: ServerState) -> Trained:
        if "untrained" in server.memory:
            chosen = dealt_out(clients, server.memory["untrained"].nonzero()[:, 0])
        else:
            chosen = self.best_fitting(clients, server)
        return replace(clients.fit(server.model_at(chosen)), model_index=chosen)

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        if "untrained" not in server.memory:
            return means["update"], {}
        untrained = server.memory["untrained"] & ~means.received("update")
        return means["update"], {"untrained": untrained} if untrained.any() else {}

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return server.model_at(self.best_fitting(clients, server))

    def best_fitting(self, clients: Clients, server: ServerState) -> Tensor:
        """For each client, the number of the model with the lowest loss on its training rows."""
        losses = [clients.score(server.model_at(number)) for number in range(self.clusters)]
        return torch.stack(losses).argmin(0)


def dealt_out(clients: Clients, models: Tensor) -> Tensor:
    """For each client one of these models' numbers, as if all clients were shuffled and dealt out like cards."""
    population = clients.federation.trainable
    places = np.random.default_rng(clients.context.seed).permutation(len(population))
    hands = places[population.searchsorted(clients.ids)] % len(models)
    return models[hands.tolist()]
