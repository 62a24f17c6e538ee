"""An optimizer whose state lasts across rounds, together with its schedule."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.optim.schedules import Schedule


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
        group["lr"] = rate * group["scales"][0]
        if weight_decay or "weight_decay" in group:
            group["weight_decay"] = weight_decay * group["scales"][1]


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
        # Made on first use: a process's first torch optimizer takes over a second to import its compiler.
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
        held = {} if self._optimizer is None else self._optimizer.state_dict()["state"]
        slots = {str(number): copy.deepcopy(state) for number, state in held.items()}
        return {"slots": slots, "schedule": self.schedule.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.restore_optimizer(state["slots"])
        self.schedule.restore(state["schedule"])

    def restore_optimizer(self, state: Mapping[str, Any]) -> None:
        """Take the moments of each tensor, as `state` gives them under "slots", but leave the schedule as it is."""
        self._optimizer = None
        if state:
            held = {int(number): copy.deepcopy(entry) for number, entry in state.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": held})


class ServerOptimizer(Scheduled):
    """Steps one flat vector along a pseudo-gradient."""

    def __init__(self, recipe: OptimizerRecipe, schedule: Schedule, like: Tensor) -> None:
        self.held = torch.empty_like(like)
        super().__init__(recipe, schedule, [self.held])

    def step(self, weights: Tensor, gradient: Tensor, rate: float, weight_decay: float) -> Tensor:
        if self.recipe.plain_sgd and not weight_decay:
            return weights.add(gradient, alpha=-rate)
        self.held.copy_(weights).grad = gradient
        set_rate(self.optimizer, rate, weight_decay)
        self.optimizer.step()
        return self.held.clone()
