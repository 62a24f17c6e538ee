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
    """Of the server's models, each client trains the one that fits its rows best (Ghosh et al., NeurIPS 2020).

    If the run starts from trained weights, no client would choose a newly initialised model. So by default the models
    start as copies, and clients are assigned to them at random until each model has been trained.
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
            chosen = assign_evenly(clients, server.memory["untrained"].nonzero()[:, 0])
        else:
            chosen = self.best_fitting(clients, server)
        return replace(clients.fit(server.model_at(chosen)), model_index=chosen)

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        if "untrained" not in server.memory:
            return means["update"], {}
        untrained = server.memory["untrained"] & ~means.received("update")
        memory = {"untrained": untrained} if untrained.any() else {}
        return means["update"], memory

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return server.model_at(self.best_fitting(clients, server))

    def best_fitting(self, clients: Clients, server: ServerState) -> Tensor:
        """For each client, the number of the model with the lowest loss on its training rows."""
        losses = [clients.score(server.model_at(number)) for number in range(self.clusters)]
        return torch.stack(losses).argmin(0)


def assign_evenly(clients: Clients, models: Tensor) -> Tensor:
    """One of these models' numbers for each client: all clients are shuffled, and take the models in turn."""
    population = clients.federation.trainable
    places = np.random.default_rng(clients.context.seed).permutation(len(population))
    turns = places[population.searchsorted(clients.ids)] % len(models)
    return models[turns.tolist()]
