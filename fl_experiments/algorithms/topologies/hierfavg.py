from dataclasses import dataclass

import numpy as np
import torch

from fl_experiments.algorithms import (
    FedAvg,
    Federation,
    InputError,
    Model,
    Server,
    ServerState,
    TrainingContext,
)


@dataclass(frozen=True)
class HierFavg(FedAvg):
    """Each edge server runs some rounds of FedAvg with its clients, and the cloud averages them (Liu et al., 2020).

    A round of the run is one round of the cloud. The clients that train are assigned to the edges in turn.
    """

    edges: int
    edge_rounds: int

    def check(self, context: TrainingContext, federation: Federation) -> None:
        if self.edges > len(federation.trainable):
            raise InputError(f"algo.edges={self.edges} is more than the {len(federation.trainable)} clients. Lower it.")

    def run_round(self, server: Server) -> ServerState:
        groups = [server.federation.trainable[edge :: self.edges] for edge in range(self.edges)]
        weights = np.array([server.weights_of(members).sum() for members in groups], float)
        update = torch.zeros_like(server.state.weights)
        buffers = torch.zeros_like(server.state.buffers)
        with server.in_parallel():
            for members, share in zip(groups, (weights / weights.sum()).tolist(), strict=True):
                with server.in_turn():
                    model = self.train_at_edge(server, members)
                update += share * (server.state.weights - model.weights)
                buffers += share * model.buffers
        return server.step(update, buffers=buffers)

    def train_at_edge(self, server: Server, members: np.ndarray) -> Model:
        """An edge server's model after its rounds. Each of them draws a cohort anew."""
        layout = server.context.layout
        model_bytes = sum(tensor.nbytes for tensor in (*layout.weights.tensors, *layout.buffers.tensors))
        server.backhaul(down=model_bytes)
        model: Model = server.state
        for _ in range(self.edge_rounds):
            cohort = server.select(among=members)
            model = server.exchange(cohort, self.train, start=model).mean_model
        server.backhaul(up=model_bytes)
        return model
