"""Optimizers that torch lacks, and the recipe from which engines make any optimizer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

NO_RATE = 0.0
"""Stands in for lr=null, where the scheduler owns the rate and sets it before each step."""


@dataclass(frozen=True)
class OptimizerRecipe:
    """An optimizer before it has parameters. The stacked engine reads the settings instead of calling it."""

    make: Callable[..., Optimizer] = SGD
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, parameters: Iterable[Any]) -> Optimizer:
        return self.make(parameters, **{name: value for name, value in self.settings.items() if value is not None})

    @property
    def rate(self) -> float:
        """The config's `lr`. It is 0 where that is unset, because the schedule gives rates of its own."""
        return self.settings.get("lr") or 0.0

    @property
    def weight_decay(self) -> float:
        return self.settings.get("weight_decay") or 0.0

    @property
    def plain_sgd(self) -> bool:
        """Whether a step is the rate times the gradient (with its weight decay), and nothing else."""
        return self.make is SGD and not any(self.settings.get(name) for name in ("momentum", "maximize"))


def adamw(parameters: Iterable[Any], correct_bias: bool, **settings: Any) -> Optimizer:
    """torch's AdamW, or without `correct_bias` the form that has no bias correction."""
    return torch.optim.AdamW(parameters, **settings) if correct_bias else UncorrectedAdamW(parameters, **settings)


class _Adaptive(Optimizer):
    """w -= lr · m / (√v + eps), without bias correction. The subclasses differ in how v moves."""

    def move_variance(self, variance: Tensor, squared: Tensor, beta: float) -> None:
        variance.lerp_(squared, 1 - beta)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is None:
                    continue
                gradient = -weights.grad if group.get("maximize") else weights.grad
                state = self.state[weights]
                if not state:
                    state["mean"] = torch.zeros_like(weights)
                    state["variance"] = torch.full_like(weights, group["initial_variance"])
                state["mean"].lerp_(gradient, 1 - group["betas"][0])
                self.move_variance(variance := state["variance"], gradient.square(), group["betas"][1])
                if group.get("amsgrad"):
                    variance = state["largest"] = torch.maximum(state.get("largest", variance), variance)
                weights.mul_(1 - group["lr"] * group.get("weight_decay", 0))
                weights.addcdiv_(state["mean"], variance.sqrt().add_(group["eps"]), value=-group["lr"])


class UncorrectedAdamW(_Adaptive):
    """AdamW without bias correction, as the original BERT was trained."""

    def __init__(
        self,
        parameters: Iterable[Any],
        lr: float = NO_RATE,
        *,
        betas: Iterable[float],
        eps: float,
        weight_decay: float,
        amsgrad: bool,
        maximize: bool,
    ) -> None:
        settings = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "initial_variance": 0}
        super().__init__(parameters, settings | {"amsgrad": amsgrad, "maximize": maximize})


class FedAdam(_Adaptive):
    """Algorithm 2 of Reddi et al. 2021, in which v starts at tau²."""

    def __init__(self, parameters: Iterable[Any], lr: float = NO_RATE, *, betas: Iterable[float], tau: float) -> None:
        super().__init__(parameters, {"lr": lr, "betas": tuple(betas), "eps": tau, "initial_variance": tau**2})


class FedYogi(FedAdam):
    """v moves toward the squared gradient by a step whose size does not depend on v."""

    def move_variance(self, variance: Tensor, squared: Tensor, beta: float) -> None:
        variance.addcmul_(squared, (variance - squared).sign(), value=beta - 1)


class FedAdagrad(FedAdam):
    """v is the sum of all squared gradients so far."""

    def __init__(self, parameters: Iterable[Any], lr: float = NO_RATE, *, beta: float, tau: float) -> None:
        super().__init__(parameters, lr, betas=(beta, 0.0), tau=tau)

    def move_variance(self, variance: Tensor, squared: Tensor, beta: float) -> None:
        variance.add_(squared)
