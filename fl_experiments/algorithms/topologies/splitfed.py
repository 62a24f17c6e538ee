from dataclasses import dataclass

import numpy as np
import torch

from fl_experiments.algorithms import Cut, FedAvg, Federation, InputError, Model, Server, ServerState, TrainingContext


@dataclass(frozen=True)
class SplitFed(FedAvg):
    """Clients train the front of the model, and the server the back on their activations (Thapa et al., AAAI 2022).

    Version 1 has a back for each client, and averages those too. That is FedAvg, but for its bytes and its time.
    Version 2 has one back, which serves one client after another.
    """

    client_layers: int
    version: int

    def check(self, context: TrainingContext, federation: Federation) -> None:
        if self.version == 2 and context.work.keep_optimizer:
            raise InputError(
                "SplitFed's one back cannot have an optimizer for each client. Remove local.keep_optimizer."
            )

    def run_round(self, server: Server) -> ServerState:
        cut = server.cut(self.client_layers)
        if self.version == 2:
            return self.run_sequentially(server, cut)
        replies = server.exchange(server.select(), self.train, cut=cut)
        if not replies:
            return server.state
        return server.step(replies.means["update"])

    def run_sequentially(self, server: Server, cut: Cut) -> ServerState:
        """Version 2: each client trains the round's front with the back that the last client left."""
        state = server.state
        last: Model = state
        sums = Model(torch.zeros_like(state.weights), torch.zeros_like(state.buffers))
        total = 0.0
        for client in server.generator("order").permutation(server.select()):
            replies = server.exchange(np.array([client]), self.train, start=cut.joined(state, last), cut=cut)
            if replies:
                last = replies.mean_model
                weight = float(replies.weights.sum())
                sums = Model(sums.weights + weight * last.weights, sums.buffers + weight * last.buffers)
                total += weight
        if not total:
            return state
        model = cut.joined(Model(sums.weights / total, sums.buffers / total), last)
        return server.step(state.weights - model.weights, buffers=model.buffers)
