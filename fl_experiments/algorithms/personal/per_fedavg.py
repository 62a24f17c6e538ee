from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    InputError,
    Model,
    Objective,
    ServerState,
    Step,
    Trained,
    TrainingContext,
    Traits,
)

OUTER, INNER, HESSIAN = range(3)
"""The independent batches of a step."""


@dataclass(frozen=True)
class PerFedAvg(FedAvg):
    """The global model learns to be good after one gradient step on a client's rows (Fallah et al., NeurIPS 2020)."""

    alpha: float
    hessian_free: bool
    delta: float
    traits = Traits(personal=True, adapts=True)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        if self.hessian_free and context.bfloat16:
            raise InputError("algo.hessian_free subtracts close gradients, which bfloat16 cannot. Use float32.")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        rule, batches = (hessian_free, 3) if self.hessian_free else (first_order, 2)
        objective = Objective(numbers={"alpha": self.alpha, "delta": self.delta})
        return clients.fit(server.weights, objective=objective, gradient=rule, batches_per_step=batches)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        """The global model after one plain gradient step, as training assumes, whatever the config's optimizer is."""
        objective = Objective(numbers={"alpha": self.alpha}, variables={"adapted": server.weights[None]})
        work = replace(clients.context.work, epochs=None, steps=1)
        fitted = clients.fit(server.weights, objective=objective, gradient=adapt, work=work)
        return Model(fitted.variables["adapted"], fitted.buffers)


def first_order(step: Step) -> Tensor:
    """The gradient at the adapted weights."""
    adapted = step.weights - step.number("alpha") * step.gradient(step.weights, INNER)
    return step.gradient(adapted, OUTER)


def hessian_free(step: Step) -> Tensor:
    """The first-order gradient g, minus alpha times a finite difference for the product of the Hessian and g."""
    gradient = first_order(step)
    delta = step.number("delta")
    ahead = step.gradient(step.weights + delta * gradient, HESSIAN)
    behind = step.gradient(step.weights - delta * gradient, HESSIAN)
    return gradient - step.number("alpha") * (ahead - behind) / (2 * delta)


def adapt(step: Step) -> Tensor:
    """A gradient rule that stores the adapted weights in a variable, so that the optimizer has no part in them."""
    step.assign("adapted", step.weights - step.number("alpha") * step.gradient(step.weights))
    return torch.zeros_like(step.weights)
