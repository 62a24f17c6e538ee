from dataclasses import dataclass, replace

import torch

from fl_experiments.algorithms import (
    Clients,
    Federation,
    Replies,
    Server,
    ServerState,
    Trained,
    TrainingContext,
    Upload,
)
from fl_experiments.algorithms.global_model.momentum import require_countable_steps, summed_rates
from fl_experiments.algorithms.topologies.gossip import Gossip


@dataclass(frozen=True)
class GradientTracking(Gossip):
    """Gossip in which each node also tracks the mean of all nodes' gradients (Nedić et al., 2017).

    A node steps along y = g + c, and then c ← c + W·y − y. The corrections c always add up to 0. With several local
    steps, y is the mean of their directions.
    """

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_countable_steps("Gradient tracking", context)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("direction")]

    def exchange(self, server: Server) -> Replies:
        replies = super().exchange(server)
        nodes = replies.senders
        sent = replies["direction"]  # a node's own term too, or under compression the sum would not be 0
        before = server.recall("correction", nodes, torch.zeros_like(server.state.weights), at_clients=True)
        server.store("correction", nodes, before + server.topology.mix(nodes, sent, sent) - sent, at_clients=True)
        return replies

    def train(self, clients: Clients, server: ServerState) -> Trained:
        start = self.personal(clients, server)
        correction = clients.recall("correction", torch.zeros_like(server.weights))
        trained = clients.fit(start, shift=correction)
        rates = summed_rates(clients, trained.steps)
        direction = ((start.weights - trained.weights) / rates).masked_fill(rates == 0, 0)
        direction = direction.where(trained.steps[:, None] > 0, correction)  # a node without labels has g = 0
        memory = {"weights": trained.weights, "buffers": trained.buffers}
        return replace(trained, uploads={"direction": direction}, memory=memory)
