from dataclasses import dataclass

from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Objective, ServerState, Step, Trained, unit


@dataclass(frozen=True)
class FedSam(FedAvg):
    """FedAvg with sharpness-aware local steps (Qu et al., ICML 2022; Caldarola et al., ECCV 2022)."""

    rho: float

    def train(self, clients: Clients, server: ServerState) -> Trained:
        objective = Objective(numbers={"rho": self.rho})
        return clients.fit(server.weights, gradient=sharpness_aware_gradient, objective=objective)


def sharpness_aware_gradient(step: Step) -> Tensor:
    """The gradient at the point that lies the distance rho uphill."""
    gradient = step.gradient(step.weights)
    return step.gradient(step.weights + step.number("rho") * unit(gradient))
