"""What an algorithm sees: the server's state, and a block of clients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fl_experiments.aggregation.memory import ClientMemory
from fl_experiments.core import randomness
from fl_experiments.core.factors import norms
from fl_experiments.core.layout import Model
from fl_experiments.core.plan import Plan, Work
from fl_experiments.core.requests import Engine, Fit, Objective, Trained
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import tables_of
from fl_experiments.engines.step import GRADIENT_MEAN, GRADIENT_SQUARE
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True, eq=False)
class ServerState(Model):
    round: int = 0
    memory: Mapping[str, Tensor] = field(default_factory=dict)

    def recall(self, name: str) -> Tensor:
        """A vector that the server keeps; zeros before `combine` first returns it."""
        return self.memory[name] if name in self.memory else torch.zeros_like(self.weights)


@dataclass(frozen=True, eq=False)
class Pull:
    """Adds `strength * (w - anchor)` to every gradient. The strength may differ by tensor."""

    anchor: Tensor
    strength: float | Sequence[float]


@dataclass(frozen=True, eq=False)
class Clients:
    """A block of a round's clients. Every tensor that concerns them has a leading client axis."""

    ids: np.ndarray
    keys: np.ndarray
    federation: Federation
    rows: Rows
    context: TrainingContext
    engine: Engine
    memory: ClientMemory
    buffers: Tensor
    rate: float
    weight_decay: float
    effort: np.ndarray | None = None
    sampling_rate: float = 0.0
    only: Plan | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def kit(self) -> TrainingContext:
        """The same as `context`, under its earlier name."""
        return self.context

    @cached_property
    def plan(self) -> Plan:
        """The batches of an ordinary `fit`."""
        return self.only or self._plan(self.context.work, self.keys, unlabelled=False)

    def fit(
        self,
        start: Tensor | Model,
        *,
        pull: Pull | None = None,
        shift: Tensor | None = None,
        objective: Objective | None = None,
        work: Work | None = None,
        rate: float | None = None,
        unlabelled: bool = False,
    ) -> Trained:
        """Train each client from `start` with a fresh optimizer. Weights alone start with the server's buffers.

        Tensors may be one for all clients or one for each. `shift` is added to every gradient.
        """
        count, objective = len(self), objective or Objective()
        model = (start if isinstance(start, Model) else Model(start, self.buffers)).for_clients(count)
        keys = randomness.mix(self.keys, 1) if unlabelled else self.keys
        request = Fit(
            tables=tables_of(self.federation.without_labels if unlabelled else self.rows, count),
            plan=self._plan(work or self.context.work, keys, unlabelled) if work or unlabelled else self.plan,
            start=model,
            keys=keys,
            work=work or self.context.work,
            rate=np.full(count, self.rate if rate is None else rate, float),
            weight_decay=np.full(count, self.weight_decay, float),
            objective=replace(
                objective,
                numbers={name: np.full(count, number, float) for name, number in objective.numbers.items()},
                teachers={name: teacher.for_clients(count) for name, teacher in objective.teachers.items()},
            ),
            anchor=pull.anchor.expand(count, -1) if pull else model.weights,
            strength=np.full((count, len(self.context.rate_scales)), pull.strength if pull else 0, float),
            shift=None if shift is None else shift.expand(count, -1),
            sampling_rate=self.sampling_rate,
        )
        trained = self.engine.fit(request)
        return trained if pull is None else trained.reporting("train/proximal_term", self._proximal_term(trained, pull))

    def recall(self, name: str, default: Tensor) -> Tensor:
        """What each client last put in `Trained.memory` under this name, or else the default."""
        return self.memory.recall(name, self.ids, default)

    def draw(self, purpose: str) -> np.ndarray:
        """A number from [0, 1) for each client, keyed by the seed, the round and the purpose."""
        return randomness.fractions(self.keys, randomness.key(purpose))

    def stepwise(self) -> Iterator["Clients"]:
        """These clients once for each of their steps, with a `fit` that takes just that step."""
        for step in range(max(self.plan.steps.max(), 1)):
            yield replace(self, keys=randomness.mix(self.keys, step), only=self.plan.single_step(step))

    def _plan(self, work: Work, keys: np.ndarray, unlabelled: bool) -> Plan:
        groups = self.federation.unlabelled if unlabelled else self.federation.train
        return self.context.plan(self.rows, groups.of(self.ids), keys, work, self.effort)

    def _proximal_term(self, trained: Trained, pull: Pull) -> Tensor:
        if isinstance(pull.strength, Sequence):
            return (trained.weights - pull.anchor).square_() @ self.context.layout.weights.spread(pull.strength) / 2
        return norms(trained.update_from(pull.anchor)).square() * (pull.strength / 2)


def gradient_statistics(trained: Trained) -> dict[str, Tensor]:
    """For each client, pooled over all coordinates and steps, after clipping."""
    if GRADIENT_MEAN not in trained.shares:  # no client of the block took a step
        return dict.fromkeys(("mean", "magnitude", "norm", "variance"), torch.zeros_like(trained.steps))
    mean, square = trained.mean(GRADIENT_MEAN), trained.mean(GRADIENT_SQUARE)
    norm = trained.shares[GRADIENT_SQUARE][:, 0].sqrt()
    return {"mean": mean, "magnitude": square.sqrt(), "norm": norm, "variance": square - mean.square()}
