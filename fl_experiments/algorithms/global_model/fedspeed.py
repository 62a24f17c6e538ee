from dataclasses import dataclass
from typing import Any

from fl_experiments.algorithms import Clients, Objective, ServerState, Trained
from fl_experiments.algorithms.global_model.feddyn import FedDyn
from fl_experiments.algorithms.global_model.fedsam import sharpness_aware_gradient


@dataclass(frozen=True)
class FedSpeed(FedDyn):
    """FedDyn with sharpness-aware local steps (Sun et al., ICLR 2023)."""

    rho: float

    def train(self, clients: Clients, server: ServerState, **fit_arguments: Any) -> Trained:
        objective = Objective(numbers={"rho": self.rho})
        return super().train(clients, server, gradient=sharpness_aware_gradient, objective=objective, **fit_arguments)
