from dataclasses import dataclass, replace

from fl_experiments.algorithms import Clients, FedAvg, Model, ServerState, Trained, Traits
from fl_experiments.core.layout import Layout


@dataclass(frozen=True)
class Local(FedAvg):
    """Every client trains alone. FedBN and FedPer are the same with fewer tensors kept."""

    traits = Traits(personal=True)

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return {*layout.weights.names, *layout.buffers.names}

    def train(self, clients: Clients, server: ServerState) -> Trained:
        trained, kept = clients.fit(self.personal(clients, server)), self._kept(clients.context.layout)
        memory = {"weights": trained.weights[:, kept.weights], "buffers": trained.buffers[:, kept.buffers]}
        return replace(trained, memory=memory)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        kept = self._kept(clients.context.layout)
        model = Model(server.weights.repeat(len(clients), 1), server.buffers.repeat(len(clients), 1))
        model.weights[:, kept.weights] = clients.recall("weights", server.weights[kept.weights])
        model.buffers[:, kept.buffers] = clients.recall("buffers", server.buffers[kept.buffers])
        return model

    def _kept(self, layout: Layout) -> Model:
        names = self.kept_by_clients(layout)
        return Model(layout.weights.mask(names), layout.buffers.mask(names))
