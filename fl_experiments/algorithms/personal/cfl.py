from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Model, Server, ServerState, Traits, unit

SPLITS = "train/splits"


@dataclass(frozen=True)
class Cfl(FedAvg):
    """FedAvg in each cluster. A cluster is split in two when its clients' updates disagree (Sattler et al., 2020).

    The global model is that of the largest cluster. Clients that miss a split stay with its larger half.
    """

    mean_below: float
    largest_above: float
    burn_in: int
    traits = Traits(personal=True, ignores_weighting=True, activity=SPLITS)

    def run_round(self, server: Server) -> ServerState:
        state = server.state
        memory = state.memory or {
            "weights": state.weights[None],
            "buffers": state.buffers[None],
            "cluster": state.weights.new_zeros(len(server.federation.names), dtype=torch.long),
        }
        before = Model(memory["weights"], memory["buffers"])
        cohort = server.select()
        starts = before.at(memory["cluster"][cohort.tolist()])
        replies = server.exchange(cohort, self.train, start=starts, keep="each")

        cluster = np.array(memory["cluster"].tolist())
        models = [before.at(number) for number in range(len(before.weights))]
        for number in np.unique(cluster[replies.senders]).tolist():
            members = np.flatnonzero(cluster[replies.senders] == number)
            leaves = self.split_off(replies["update"][members.tolist()], state.round)
            models[number] = mean_model(replies.models, members[~leaves])
            if leaves.any():
                cluster[replies.senders[members[leaves]]] = len(models)
                models.append(mean_model(replies.models, members[leaves]))

        server.record_metric(SPLITS, len(models) - 1)
        if replies:  # for choosing the thresholds
            server.record_metric("train/mean_update_norm", replies["update"].mean(0).norm())
            server.record_metric("train/largest_update_norm", replies["update"].norm(dim=1).max())
        memory = {
            "weights": torch.stack([model.weights for model in models]),
            "buffers": torch.stack([model.buffers for model in models]),
            "cluster": state.weights.new_tensor(cluster, dtype=torch.long),
        }
        largest = np.bincount(cluster[server.federation.trainable]).argmax()
        return replace(state.with_model(models[largest]), memory=memory)

    def split_off(self, updates: Tensor, round: int) -> np.ndarray:
        """For each of a cluster's updates, whether its client moves to a new cluster. The smaller half moves."""
        leaves = np.zeros(len(updates), bool)
        mean_norm = float(updates.mean(0).norm())
        largest_norm = float(updates.norm(dim=1).max())
        disagree = mean_norm < self.mean_below and largest_norm > self.largest_above
        if not disagree or len(updates) <= 2 or round <= self.burn_in:
            return leaves
        from scipy.cluster.hierarchy import linkage, to_tree

        cosines = unit(updates) @ unit(updates).T
        distances = (1 - cosines).clamp(min=0).cpu().double().numpy()
        root = to_tree(linkage(distances[np.triu_indices(len(updates), 1)], "complete"))
        halves = root.left.pre_order(), root.right.pre_order()
        smaller = min(halves, key=lambda half: (len(half), 0 in half))  # in a tie, the first client stays
        leaves[smaller] = True
        return leaves

    def personal(self, clients: Clients, server: ServerState) -> Model:
        memory = server.memory
        if not memory:
            return server
        return Model(memory["weights"], memory["buffers"]).at(memory["cluster"][clients.ids.tolist()])


def mean_model(models: Model, positions: np.ndarray) -> Model:
    """The unweighted mean of the models at these positions."""
    index = positions.tolist()
    return Model(models.weights[index].mean(0), models.buffers[index].mean(0))
