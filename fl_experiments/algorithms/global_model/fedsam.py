from dataclasses import dataclass

from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Objective, ServerState, Step, Trained, unit


@dataclass(frozen=True)
class FedSam(FedAvg):
    """FedAvg with sharpness-aware local steps (Qu et al., ICML 2022; Caldarola et al., ECCV 2022)."""

    rho: float

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights, gradient=at_worst_neighbour, objective=Objective(numbers={"rho": self.rho}))


def at_worst_neighbour(step: Step) -> Tensor:
    gradient = step.gradient(step.weights)
    return step.gradient(step.weights + step.number("rho") * unit(gradient))
