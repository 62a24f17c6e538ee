from dataclasses import dataclass

from fl_experiments.algorithms import Clients, FedAvg, Pull, ServerState, Trained


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg with each client pulled toward the global model (Li et al., MLSys 2020)."""

    mu: float

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights, pull=Pull(server.weights, self.mu))
