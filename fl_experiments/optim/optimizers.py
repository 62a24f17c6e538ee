"""The recipe from which engines make any optimizer, optimizers that torch lacks, and those that last over rounds."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from fl_experiments.optim.schedules import Schedule

NO_RATE = 0.0
"""Stands in for lr=null, where the scheduler owns the rate and sets it before each step."""


@dataclass(frozen=True)
class OptimizerRecipe:
    """An optimizer before it has parameters. The stacked engine reads the settings instead of calling it."""

    make: Callable[..., Optimizer] = SGD
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, parameters: Iterable[Any]) -> Optimizer:
        """A new optimizer of these parameters. A setting of None takes the optimizer's default."""
        settings = {name: value for name, value in self.settings.items() if value is not None}
        return self.make(parameters, **settings)

    @property
    def rate(self) -> float:
        """The config's `lr`. It is 0 where that is unset, because the schedule gives rates of its own."""
        return self.settings.get("lr") or 0.0

    @property
    def weight_decay(self) -> float:
        """The config's `weight_decay`, or 0 if the optimizer has none."""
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

    def update_variance(self, variance: Tensor, squared: Tensor, beta: float) -> None:
        """Update v in place, given the squared gradient."""
        variance.lerp_(squared, 1 - beta)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update(weights, weights.grad, group)

    def _update(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if group.get("maximize"):
            gradient = -gradient
        state = self.state[weights]
        if not state:
            state["mean"] = torch.zeros_like(weights)
            state["variance"] = torch.full_like(weights, group["initial_variance"])
        mean = state["mean"]
        variance = state["variance"]
        mean.lerp_(gradient, 1 - group["betas"][0])
        self.update_variance(variance, gradient.square(), group["betas"][1])
        if group.get("amsgrad"):
            state["largest"] = torch.maximum(state.get("largest", variance), variance)
            variance = state["largest"]
        weights.mul_(1 - group["lr"] * group.get("weight_decay", 0))
        weights.addcdiv_(mean, variance.sqrt().add_(group["eps"]), value=-group["lr"])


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
        settings = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "initial_variance": 0,
        }
        super().__init__(parameters, settings)


class FedAdam(_Adaptive):
    """Algorithm 2 of Reddi et al. 2021, in which v starts at tau²."""

    def __init__(self, parameters: Iterable[Any], lr: float = NO_RATE, *, betas: Iterable[float], tau: float) -> None:
        super().__init__(parameters, {"lr": lr, "betas": tuple(betas), "eps": tau, "initial_variance": tau**2})


class FedYogi(FedAdam):
    """v moves toward the squared gradient by a step whose size does not depend on v."""

    def update_variance(self, variance: Tensor, squared: Tensor, beta: float) -> None:
        variance.addcmul_(squared, (variance - squared).sign(), value=beta - 1)


class FedAdagrad(FedAdam):
    """v is the sum of all squared gradients so far."""

    def __init__(self, parameters: Iterable[Any], lr: float = NO_RATE, *, beta: float, tau: float) -> None:
        super().__init__(parameters, lr, betas=(beta, 0.0), tau=tau)

    def update_variance(self, variance: Tensor, squared: Tensor, beta: float) -> None:
        variance.add_(squared)


def grouped(
    recipe: Callable[..., Optimizer], tensors: Sequence[Tensor], rates: Sequence[float], decays: Sequence[float]
) -> Optimizer:
    """A fresh optimizer, given each tensor's multiples of the rate and of the decay. `set_rate` applies them."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for tensor, rate, decay in zip(tensors, rates, decays, strict=True):
        groups.setdefault((rate, decay), []).append(tensor)
    return recipe([{"params": members, "scales": scales} for scales, members in groups.items()])


def set_rate(optimizer: Optimizer, rate: float, weight_decay: float) -> None:
    """Set the rate and the weight decay of an optimizer that `grouped` made, each group at its multiple."""
    for group in optimizer.param_groups:
        rate_scale, decay_scale = group["scales"]
        group["lr"] = rate * rate_scale
        if weight_decay or "weight_decay" in group:
            group["weight_decay"] = weight_decay * decay_scale


class Scheduled:
    """The optimizer of the server, of its replay or of centralized training, with its schedule."""

    def __init__(
        self,
        recipe: OptimizerRecipe,
        schedule: Schedule,
        tensors: Sequence[Tensor],
        rates: Sequence[float] = (1.0,),
        decays: Sequence[float] = (1.0,),
    ) -> None:
        self.recipe = recipe
        self.schedule = schedule
        self._make = lambda: grouped(recipe, tensors, rates, decays)
        self._optimizer: Optimizer | None = None

    @property
    def optimizer(self) -> Optimizer:
        """The torch optimizer. It is made on first use, since a process's first one imports torch's compiler."""
        if self._optimizer is None:
            self._optimizer = self._make()
        return self._optimizer

    def begin(self, tick: int) -> tuple[float, float]:
        """Give this tick's rate and weight decay. If the schedule starts afresh here, the optimizer loses its state."""
        if self.schedule.wipes_state(tick):
            self._optimizer = None
        decay = self.schedule.weight_decay(tick)
        return self.schedule.rate(tick), self.recipe.weight_decay if decay is None else decay

    def state(self) -> dict[str, Any]:
        """A copy of each tensor's optimizer state, and the schedule's state, for a checkpoint."""
        by_tensor = {} if self._optimizer is None else self._optimizer.state_dict()["state"]
        slots = {str(number): copy.deepcopy(state) for number, state in by_tensor.items()}
        return {"slots": slots, "schedule": self.schedule.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state` gave."""
        self.restore_optimizer(state["slots"])
        self.schedule.restore(state["schedule"])

    def restore_optimizer(self, state: Mapping[str, Any]) -> None:
        """Take the moments of each tensor, as `state` gives them under "slots", but leave the schedule as it is."""
        self._optimizer = None
        if state:
            by_tensor = {int(number): copy.deepcopy(entry) for number, entry in state.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": by_tensor})


class ServerOptimizer(Scheduled):
    """Steps one flat vector along a pseudo-gradient."""

    def __init__(self, recipe: OptimizerRecipe, schedule: Schedule, like: Tensor) -> None:
        self._parameter = torch.empty_like(like)
        super().__init__(recipe, schedule, [self._parameter])

    def step(self, weights: Tensor, gradient: Tensor, rate: float, weight_decay: float) -> Tensor:
        """The weights after one step, as a new tensor."""
        if self.recipe.plain_sgd and not weight_decay:
            return weights.add(gradient, alpha=-rate)
        self._parameter.copy_(weights)
        self._parameter.grad = gradient
        set_rate(self.optimizer, rate, weight_decay)
        self.optimizer.step()
        return self._parameter.clone()
