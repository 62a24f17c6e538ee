from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_experiments.algorithms import Server, ServerState, TrainingContext, Work
from fl_experiments.algorithms.class_means import labelled_class_means
from fl_experiments.algorithms.personal.fedproto import FedProto
from fl_experiments.algorithms.server_training import descend

NETWORK = ("embedding", "matrix 1", "bias 1", "matrix 2", "bias 2")
"""The names, in the server's memory, of the tensors of the network that generates the prototypes."""


@dataclass(frozen=True)
class FedTgp(FedProto):
    """FedProto with prototypes that the server trains to keep the classes a margin apart (Zhang et al., AAAI 2024)."""

    server_lr: float
    server_epochs: int
    max_margin: float

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        classes, width = context.layout.head_shape
        layers = nn.ModuleList([nn.Embedding(classes, width), nn.Linear(width, width), nn.Linear(width, width)])
        tensors = [parameter.detach().to(server.weights) for parameter in layers.parameters()]
        network = dict(zip(NETWORK, tensors, strict=True))
        return replace(server, memory={**super().initial_state(server, context).memory, **network})

    def run_round(self, server: Server) -> ServerState:
        state = server.state
        replies = server.exchange(server.select(), self.train, architecture=server.architectures, keep="each")
        sent = replies.sent("prototypes")
        if not sent.any():
            return state
        margin = min(widest_gap(replies["prototypes"], sent), self.max_margin)
        server.record_metric("train/margin", margin)

        loss = partial(margin_loss, margin)
        rows = labelled_class_means(replies)
        work = Work(self.server_epochs, batch_size=server.context.work.batch_size)
        network = [state.memory[name] for name in NETWORK]
        network = descend(network, loss, rows, work, self.server_lr, server.generator("prototypes"))
        memory = {"prototypes": prototypes_of(*network), "known": state.memory["known"] | sent.any(0)}
        return replace(state, memory=memory | dict(zip(NETWORK, network, strict=True)))


def prototypes_of(embedding: Tensor, matrix_1: Tensor, bias_1: Tensor, matrix_2: Tensor, bias_2: Tensor) -> Tensor:
    """The network's output: a prototype for each class."""
    hidden = F.linear(embedding, matrix_1, bias_1).relu()
    return F.linear(hidden, matrix_2, bias_2)


def widest_gap(uploads: Tensor, sent: Tensor) -> float:
    """The largest distance from a class's mean upload to the nearest other's. It is infinite for a single class."""
    counts = sent.sum(0)
    means = uploads.sum(0)[counts > 0] / counts[counts > 0, None]
    distances = torch.linalg.vector_norm(means[:, None] - means, dim=2)
    return float(distances.fill_diagonal_(torch.inf).amin(1).max())


def margin_loss(margin: float, uploads: Tensor, labels: Tensor, *network: Tensor) -> Tensor:
    """Cross entropy on the negative distances to the prototypes, with the margin added to the true class's."""
    prototypes = prototypes_of(*network)
    distances = torch.linalg.vector_norm(uploads[:, None] - prototypes, dim=2)  # unlike sqrt, it has a gradient at 0
    is_true_class = labels[:, None] == torch.arange(len(prototypes), device=labels.device)
    return F.cross_entropy(-(distances + margin * is_true_class.to(distances)), labels)
