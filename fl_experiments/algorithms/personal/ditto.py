from dataclasses import dataclass, replace

from fl_experiments.algorithms import Clients, FedAvg, Model, Pull, ServerState, Trained, Traits


@dataclass(frozen=True)
class Ditto(FedAvg):
    """Beside FedAvg, each client trains a model of its own, pulled toward the global one (Li et al., ICML 2021)."""

    lam: float
    traits = Traits(personal=True)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        own = clients.fit(self.personal(clients, server), pull=Pull(server.weights, self.lam))
        trained = clients.fit(server.weights).reporting("train/personal_loss", own.mean())
        return replace(trained, memory={"weights": own.weights, "buffers": own.buffers})

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return Model(clients.recall("weights", server.weights), clients.recall("buffers", server.buffers))
