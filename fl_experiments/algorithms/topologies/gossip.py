from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Model, Replies, Server, ServerState, Trained, Traits, Upload


@dataclass(frozen=True)
class Gossip(FedAvg):
    """Each node trains its own model, and then averages it with its neighbours' (DFedAvg, Sun et al., 2022).

    With one local step, that is D-PSGD (Lian et al., NeurIPS 2017). There is no server: `run_round` only simulates the
    nodes, and the global model is the mean of theirs, which none of them has. If a cohort is drawn, only the edges
    among its nodes are used.
    """

    traits = Traits(own_models=True)

    def run_round(self, server: Server) -> ServerState:
        replies = self.exchange(server)
        weights = mix_stored(server, "weights", server.state.weights, replies.senders, replies.models.weights)
        buffers = mix_stored(server, "buffers", server.state.buffers, replies.senders, replies.models.buffers)
        mean = Model(weights.mean(0), buffers.mean(0))
        server.record_metric("train/disagreement", (weights - mean.weights).square().sum(1).mean())
        return server.state.with_model(mean)

    def exchange(self, server: Server) -> Replies:
        """The nodes train, and send their models and any declared uploads to their neighbours."""
        uploads: list[str | Upload] = ["weights", *self.declared_uploads(server.context), "buffers"]
        graph = server.topology
        return server.exchange(server.select(), self.train, send_model=False, uploads=uploads, keep="each", along=graph)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        trained = clients.fit(self.personal(clients, server))
        return replace(trained, memory={"weights": trained.weights, "buffers": trained.buffers})

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return Model(clients.recall("weights", server.weights), clients.recall("buffers", server.buffers))


def mix_stored(server: Server, name: str, initial: Tensor, senders: np.ndarray, sent: Tensor) -> Tensor:
    """Average the vector that each sender stores under this name with its neighbours', and return all nodes' vectors.

    Args:
        server: The round's server.
        name: "weights" or "buffers".
        initial: The vector of a node that has stored none.
        senders: The nodes that took part.
        sent: Their vectors, as their neighbours received them.
    """
    recall = partial(server.recall, name, default=initial, at_clients=True)
    store = partial(server.store, name, at_clients=True)
    nodes = server.federation.trainable
    if server.state.round == 1:  # or a node that trains later would start from a later global mean
        store(nodes, recall(nodes))
    store(senders, server.topology.mix(senders, recall(senders), sent))
    return recall(nodes)
