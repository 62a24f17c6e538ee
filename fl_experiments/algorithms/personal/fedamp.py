from dataclasses import dataclass

import torch
from torch import Tensor

from fl_experiments.algorithms import Clients, Local, Pull, Server, ServerState, Trained

ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class FedAmp(Local):
    """Each client is pulled toward a mixture of the models that resemble its own (Huang et al., AAAI 2021).

    The cohort first sends its models, so the server holds none between rounds. Where the others' weights in a mixture
    would add up to more than 1, as at an equal start, they are scaled down, so that no weight is negative.
    """

    alpha: float
    sigma: float
    lam: float

    def run_round(self, server: Server) -> ServerState:
        cohort = server.select()
        replies = server.exchange(cohort, self.send_own_model, send_model=False, uploads=["weights"], keep="each")
        mixtures = {"mixture": self.mixtures(replies["weights"])}
        server.exchange(replies.senders, self.train, send_model=False, send_each=mixtures, uploads=[])
        return server.state

    def send_own_model(self, clients: Clients, server: ServerState) -> Trained:
        return clients.reply(self.own_model(clients, server))

    def train(self, clients: Clients, server: ServerState) -> Trained:
        pull = Pull(server.memory["mixture"], self.lam / self.alpha)
        return self.keeping(clients, clients.fit(self.own_model(clients, server), pull=pull))

    def mixtures(self, weights: Tensor) -> Tensor:
        """Each client's mixture. A few rows of the attention are made at a time, so that memory stays linear."""
        centred = weights - weights.mean(0)  # or the distances of close models would be lost to rounding
        squares = torch.linalg.vector_norm(centred, dim=1).square()
        mixtures = weights.clone()
        for first in range(0, len(weights), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            distances = (squares[rows, None] + squares - 2 * centred[rows] @ centred.T).clamp(min=0)
            attention = self.alpha / self.sigma * torch.exp(-distances / self.sigma)
            attention.diagonal(first).zero_()
            attention /= attention.sum(1, keepdim=True).clamp(min=1)
            mixtures[rows] += attention @ centred - attention.sum(1, keepdim=True) * centred[rows]
        return mixtures
