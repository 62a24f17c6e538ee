from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Model, ServerState, Trained, TrainingContext, Traits


@dataclass(frozen=True)
class Ifca(FedAvg):
    """A client trains that one of the server's models which fits its rows best (Ghosh et al., NeurIPS 2020)."""

    clusters: int

    @property
    def traits(self) -> Traits:
        activity = "train/other_models_share" if self.clusters > 1 else None  # all clients may take one model
        return Traits(personal=True, ignores_weighting=True, activity=activity)

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        return replace(server, models=context.fresh_models(server, self.clusters))

    def train(self, clients: Clients, server: ServerState) -> Trained:
        chosen = self.best_fitting(clients, server)
        return replace(clients.fit(server.model_at(chosen)), model_index=chosen)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return server.model_at(self.best_fitting(clients, server))

    def best_fitting(self, clients: Clients, server: ServerState) -> Tensor:
        losses = [clients.score(server.model_at(number)) for number in range(self.clusters)]
        return torch.stack(losses).argmin(0)
