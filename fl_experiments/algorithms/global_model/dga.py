from dataclasses import dataclass, replace

import numpy as np

from fl_experiments.algorithms import Clients, FedAvg, ServerState, Trained, Traits
from fl_experiments.algorithms.fitting import gradient_statistics


@dataclass(frozen=True)
class Dga(FedAvg):
    """Dynamic gradient aggregation: weights are a softmax of -beta × a statistic (Dimitriadis et al., 2021)."""

    beta: float
    statistic: str
    late_probability: float

    @property
    def traits(self) -> Traits:
        return Traits(own_weights=True, ignores_weighting=True, gradient_statistics=self.statistic != "loss")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        trained = clients.fit(server.weights)
        values = trained.mean() if self.statistic == "loss" else gradient_statistics(trained)[self.statistic]
        statistic = values.cpu().double().numpy()
        usable = np.isfinite(statistic) & (trained.samples > 0)
        return replace(
            trained,
            log_weights={"update": -self.beta * np.where(usable, statistic, 0)},
            dropped=~usable,
            late=clients.draw("late") < self.late_probability,
        )
