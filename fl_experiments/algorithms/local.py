from dataclasses import dataclass, replace

from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.fedavg import FedAvg, Traits
from fl_experiments.core.layout import Layout, Model
from fl_experiments.core.requests import Trained
from fl_experiments.core.values import ServerState


@dataclass(frozen=True)
class Local(FedAvg):
    """Every client trains alone. Extend it, and override `kept_by_clients`, for a method that shares some tensors."""

    traits = Traits(personal=True)

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return {*layout.weights.names, *layout.buffers.names}

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return self.keeping(clients, clients.fit(self.personal(clients, server)))

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return self.own_model(clients, server)

    def own_model(self, clients: Clients, server: ServerState) -> Model:
        """For each client, the global model with the tensors that the client has kept."""
        kept = self._kept(clients.context.layout)
        model = Model(server.weights.repeat(len(clients), 1), server.buffers.repeat(len(clients), 1))
        model.weights[:, kept.weights] = clients.recall("weights", server.weights[kept.weights])
        model.buffers[:, kept.buffers] = clients.recall("buffers", server.buffers[kept.buffers])
        return model

    def keeping(self, clients: Clients, trained: Trained) -> Trained:
        """A fit's result with the kept tensors in its `memory`, where `own_model` finds them."""
        kept = self._kept(clients.context.layout)
        memory = {"weights": trained.weights[:, kept.weights], "buffers": trained.buffers[:, kept.buffers]}
        return replace(trained, memory={**trained.memory, **memory})

    def _kept(self, layout: Layout) -> Model:
        names = self.kept_by_clients(layout)
        return Model(layout.weights.mask(names), layout.buffers.mask(names))
