"""Learning-rate schedules as functions of the tick, which is the round, the epoch or the batch, counted from 1.

Only the plateau schedule has a state, so a resumed run cannot restart a schedule.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_experiments.errors import InputError


@dataclass(kw_only=True)
class Schedule:
    """A constant rate, and the base of the other schedules."""

    interval = "round"
    base: float = field(default=0.0, init=False)
    length: int = field(default=1, init=False)

    def bind(self, base: float, length: int) -> None:
        """Take the optimizer's rate and the run's length in ticks."""
        self.base = base
        self.length = length

    def rate(self, tick: int) -> float:
        """The learning rate in this tick."""
        return self.base

    def weight_decay(self, tick: int) -> float | None:
        """The decay, where the schedule overrides the optimizer's."""
        return None

    def wipes_state(self, tick: int) -> bool:
        """Whether a lasting optimizer starts afresh in this tick."""
        return False

    def observe(self, score: float, higher_is_better: bool) -> None:
        """Take note of a validation's score."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold of it."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state` gave."""


@dataclass(kw_only=True)
class Clocked(Schedule):
    """A schedule whose tick is a round or a batch, as `interval` says."""

    interval: str = field()  # without this, the base's value would be its default


@dataclass(kw_only=True)
class Step(Clocked):
    """Multiplies the rate by `gamma` after every `step_size` ticks."""

    step_size: int
    gamma: float

    def rate(self, tick: int) -> float:
        return self.base * self.gamma ** ((tick - 1) // self.step_size)


@dataclass(kw_only=True)
class MultiStep(Clocked):
    """Multiplies the rate at the start of each listed tick."""

    milestones: Sequence[int]
    gamma: float

    def rate(self, tick: int) -> float:
        return self.base * self.gamma ** sum(milestone <= tick for milestone in self.milestones)


@dataclass(kw_only=True)
class Exponential(Clocked):
    """Multiplies the rate by `gamma` after every tick."""

    gamma: float

    def rate(self, tick: int) -> float:
        return self.base * self.gamma ** (tick - 1)


def _dummy_optimizer(rate: float) -> torch.optim.Optimizer:
    """An optimizer that only holds a rate. A library's scheduler needs one, and a client's lasts for one round."""
    return torch.optim.SGD([torch.zeros(1)], lr=rate)


@dataclass(kw_only=True)
class Plateau(Schedule):
    """torch's ReduceLROnPlateau on `select.metric`."""

    factor: float
    patience: int
    threshold: float
    threshold_mode: str
    cooldown: int
    min_lr: float

    def bind(self, base: float, length: int) -> None:
        super().bind(base, length)
        self.history: list[tuple[float, bool]] = []
        self.optimizer = _dummy_optimizer(base)

    def rate(self, tick: int) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def observe(self, score: float, higher_is_better: bool) -> None:
        if not self.history:
            names = ("factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr")
            settings = {name: getattr(self, name) for name in names}
            self.scheduler = ReduceLROnPlateau(self.optimizer, "max" if higher_is_better else "min", **settings)
        self.history.append((score, higher_is_better))
        self.scheduler.step(score)

    def state(self) -> dict[str, Any]:
        return {"seen": list(self.history)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.bind(self.base, self.length)
        for score, higher_is_better in state["seen"]:
            self.observe(score, higher_is_better)


@dataclass(kw_only=True)
class Regime(Clocked):
    """Phases that each set the rate, and perhaps the weight decay, from their `start` on."""

    regimes: Sequence[Mapping[str, Any]]

    def __post_init__(self) -> None:
        self.starts = [regime["start"] for regime in self.regimes]
        if self.starts[:1] != [1] or any(a >= b for a, b in pairwise(self.starts)):
            raise InputError(f"scheduler.regimes must start at 1 and rise, but its starts are {self.starts}.")

    def _regime_at(self, tick: int) -> Mapping[str, Any]:
        return self.regimes[bisect_right(self.starts, tick) - 1]

    def rate(self, tick: int) -> float:
        return self._regime_at(tick)["lr"]

    def weight_decay(self, tick: int) -> float | None:
        return self._regime_at(tick).get("weight_decay")

    def wipes_state(self, tick: int) -> bool:
        return tick in self.starts[1:]


@dataclass(kw_only=True)
class RampDecay(Clocked):
    """A linear rise to the peak, a flat stretch, a geometric decay to the floor, and the floor."""

    peak_lr: float
    floor_lr: float
    ramp_end: int
    decay_start: int
    decay_end: int

    def __post_init__(self) -> None:
        if not self.ramp_end <= self.decay_start < self.decay_end or self.floor_lr > self.peak_lr:
            raise InputError("scheduler=ramp_decay needs ramp_end <= decay_start < decay_end and floor_lr <= peak_lr.")

    def rate(self, tick: int) -> float:
        if tick <= self.ramp_end:
            return self.peak_lr * tick / self.ramp_end
        progress = min(max(tick - self.decay_start, 0) / (self.decay_end - self.decay_start), 1)
        return self.peak_lr * (self.floor_lr / self.peak_lr) ** progress


@dataclass(kw_only=True)
class WarmupConstant(Clocked):
    """One of transformers' schedules, at its peak in tick `warmup`.

    That library's rate is 0 at step 0 and at the last step. Ticks lie between those, so none trains at a rate of 0.
    """

    function: ClassVar[str] = "get_constant_schedule_with_warmup"
    warmup: int

    def options(self) -> dict[str, Any]:
        """The further arguments of the library's `function`."""
        return {}

    def bind(self, base: float, length: int) -> None:
        from transformers import optimization

        super().bind(base, length)
        build = getattr(optimization, self.function)
        try:
            scheduler = build(_dummy_optimizer(base), max(self.warmup, 1), **self.options())
        except ValueError as error:
            raise InputError(f"The scheduler's settings do not fit the rate: {error}.") from error
        self.factor: Callable[[int], float] = scheduler.lr_lambdas[0]

    def rate(self, tick: int) -> float:
        return self.base * self.factor(tick)


@dataclass(kw_only=True)
class WarmupLinear(WarmupConstant):
    """After the warm-up, a linear decay toward 0 at the end of the run."""

    function = "get_linear_schedule_with_warmup"

    def options(self) -> dict[str, Any]:
        return {"num_training_steps": self.length + 1}

    def rate(self, tick: int) -> float:
        return super().rate(min(tick, self.length))  # a run that is extended holds the last rate


@dataclass(kw_only=True)
class WarmupCosine(WarmupLinear):
    """After the warm-up, so many `cycles` of a cosine."""

    function = "get_cosine_schedule_with_warmup"
    cycles: float

    def options(self) -> dict[str, Any]:
        return super().options() | {"num_cycles": self.cycles}


@dataclass(kw_only=True)
class WarmupCosineRestarts(WarmupCosine):
    """After the warm-up, so many cosine decays, each from the peak."""

    function = "get_cosine_with_hard_restarts_schedule_with_warmup"


@dataclass(kw_only=True)
class WarmupPolynomial(WarmupLinear):
    """After the warm-up, a polynomial decay toward `lr_end`."""

    function = "get_polynomial_decay_schedule_with_warmup"
    power: float
    lr_end: float

    def options(self) -> dict[str, Any]:
        return super().options() | {"power": self.power, "lr_end": self.lr_end}


@dataclass(frozen=True)
class ScheduledSampling:
    """The chance that a language model is fed its own prediction: flat, linear from `start` to `end`, then flat."""

    initial: float = 0.0
    final: float = 0.0
    start: int = 1
    end: int = 10

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise InputError("scheduled_sampling.end must come after scheduled_sampling.start.")

    def __bool__(self) -> bool:
        return bool(self.initial or self.final)

    def rate(self, round: int) -> float:
        """The chance in this round."""
        progress = min(max(round - self.start, 0) / (self.end - self.start), 1)
        return self.initial + (self.final - self.initial) * progress
