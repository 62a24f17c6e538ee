from dataclasses import dataclass

from torch import Tensor

from fl_experiments.algorithms import Clients, Combined, FedAvg, Pull, Reduced, ServerState, Trained, Traits


@dataclass(frozen=True)
class FedAcg(FedAvg):
    """Clients start where the server's momentum points, and are pulled toward that point (Kim et al., CVPR 2024)."""

    mu: float
    lam: float
    traits = Traits(own_server_step=True)

    def sent_weights(self, server: ServerState) -> Tensor:
        return server.weights + self.lam * server.recall("momentum")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights, pull=Pull(server.weights, self.mu))

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        momentum = self.lam * server.recall("momentum") - means["update"]
        return -momentum, {"momentum": momentum}
