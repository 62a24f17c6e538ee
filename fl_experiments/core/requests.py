"""Requests to an engine, and their results. They are plain data, in which every array has one entry for each client.

So any of them can be cut into parts for several processes, or joined with those of other jobs (see `trees.py`).
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from inspect import ismethod
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Objective, Step
from fl_experiments.core.plan import Plan, Work
from fl_experiments.core.updates import DenseUpdates, LazyUpdates, Updates, WeightsField

LOSS = "train/loss"
GRADIENT_MEAN, GRADIENT_SQUARE = "gradient/mean", "gradient/square"
CLIENT = "client"
"""The column of a score that says, for each row, which of the request's clients it belongs to."""


@dataclass(frozen=True, eq=False)
class Request:
    """Some clients, each with its planned batches and the model that it starts from."""

    tables: np.ndarray
    """The `Rows` that each client's plan points into."""
    plan: Plan
    start: Model

    def __len__(self) -> int:
        return len(self.tables)

    def kind(self) -> Hashable:
        """Requests of one kind can be joined."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Score(Request):
    """Measure each client's model on its rows."""

    features: bool = False
    """Whether to add the columns `features`, the input of the model's head, and `y`."""

    def kind(self) -> Hashable:
        return "score", self.features


@dataclass(frozen=True, eq=False)
class PrivateSteps:
    """What makes a fit DP-SGD: a step's gradient is (the sum of its rows' clipped gradients + noise) / divisor.

    Attributes:
        clip: For each client, the largest norm of a row's gradient.
        deviation: For each client, the standard deviation of the noise, which is drawn from the request's keys.
        divisor: For each client, the expected size of a batch.
        gradients: The most gradients that a rule may ask for in a step. Each gets its own noise.
        rows_at_once: How many rows' gradients are computed together.
    """

    clip: np.ndarray
    deviation: np.ndarray
    divisor: np.ndarray
    gradients: int
    rows_at_once: int


@dataclass(frozen=True, eq=False)
class Fit(Request):
    """Train each client, adding `strength * (w - anchor) + shift` to its gradients."""

    keys: np.ndarray
    work: Work
    rate: np.ndarray
    weight_decay: np.ndarray
    objective: Objective
    anchor: Tensor
    strength: np.ndarray
    """Clients × tensors."""
    shift: Tensor | None = None
    sampling_rate: float = 0.0
    gradient: Callable[[Step], Tensor] | None = None
    batches_per_step: int = 1
    """With n of them, every n-th row of a planned batch belongs to the same one."""
    only: frozenset[str] | None = None
    """The names of the tensors that train; None for all."""
    optimizer_state: np.ndarray | None = None
    """For each client the state that its optimizer continues from. The result then has the new ones."""
    privacy: PrivateSteps | None = None

    def kind(self) -> Hashable:
        rule = _by_value(self.objective.loss), _by_value(self.gradient), self.batches_per_step
        private = self.privacy and (self.privacy.gradients, self.privacy.rows_at_once)
        return frozenset(self.fields_in_use()), self.work, self.sampling_rate, self.only, private, *rule

    def fields_in_use(self) -> set[str]:
        """The fields of the request, its work and its objective that are not at their default."""
        used = set()
        for prefix, part in (("", self), ("work.", self.work), ("objective.", self.objective)):
            for name, default in _defaults(cast(Hashable, type(part))):
                value = getattr(part, name)
                if value is not default and not (isinstance(value, _COMPARABLE) and value == default):
                    used.add(prefix + name)
        return used


_COMPARABLE = (int, float, dict)


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in fields(kind)
    ]


def _by_value(function: Any) -> Any:
    """The same method of two algorithms with equal plain settings, as in two seeds of a sweep, is one function."""
    settings = getattr(function.__self__, "__dict__", None) if ismethod(function) else None
    if settings is None or not all(isinstance(value, int | float | str | None) for value in settings.values()):
        return function
    return function.__func__, type(function.__self__), *settings.items()


@dataclass(frozen=True, eq=False)
class Trained(Model):
    """What came of a block's local training. Return it from `train` as it is, or `dataclasses.replace` its fields.

    Attributes:
        weights: The clients' weights afterwards, of shape (clients, weights).
        buffers: Their buffers, of shape (clients, buffers).
        steps: The optimizer steps that each client took, of shape (clients,).
        samples: The examples, tokens or frames that each processed, as an array.
        shares: The loss and the other diagnostics by name, each of shape (clients, 2): a numerator and a denominator.
        uploads: What the clients send, by the names of `FedAvg.declared_uploads`, each with a leading client axis.
            Unless it is given here, `update` is the server's weights less theirs.
        log_weights: By upload, an array of the logarithm of each client's weight in the mean, in place of `weighting`.
        memory: What the clients keep for `Clients.recall` in later rounds, by name, each with a leading client axis.
        accumulates: Memory that starts at 0 and grows by (an upload's name, a factor). The upload counts as it was
            sent, after clipping and compression, so the clients stay in step with a server that keeps their mean.
        dropped: A boolean array of the clients whose work does not count.
        late: A boolean array of the clients whose uploads count in the next round.
        senders: For each upload with slots, which clients send which: booleans of shape (clients, slots).
        model_index: Where the server keeps several `models`, the one that each client trained, of shape (clients,).
        variables: The last values of `Objective.variables`, each with a leading client axis.
    """

    steps: Tensor
    samples: np.ndarray
    shares: Mapping[str, Tensor]
    uploads: Mapping[str, Tensor] = field(default_factory=dict)
    log_weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    accumulates: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    dropped: np.ndarray | None = None
    late: np.ndarray | None = None
    senders: Mapping[str, Tensor] = field(default_factory=dict)
    model_index: Tensor | None = None
    optimizer_state: np.ndarray | None = None
    path: str = ""
    variables: Mapping[str, Tensor] = field(default_factory=dict)

    def mean(self, share: str = LOSS) -> Tensor:
        """Each client's value of a diagnostic, by default its training loss. It is 0 where nothing was measured."""
        top, bottom = self.shares[share].unbind(1)
        return top / bottom.where(bottom != 0, 1)

    def after(self, start: Model) -> "Trained":
        """This result with the steps, samples and diagnostics of `start` added, if that came of an earlier fit."""
        if not isinstance(start, Trained):
            return self
        shares = {**start.shares, **{name: share + start.shares.get(name, 0) for name, share in self.shares.items()}}
        return replace(self, steps=self.steps + start.steps, samples=self.samples + start.samples, shares=shares)

    def reporting(self, name: str, values: Tensor) -> "Trained":
        """This result with one more metric: the mean of `values`, of shape (clients,), over those that took a step."""
        stepped = (self.steps > 0).to(values.dtype)
        return with_fields(self, shares={**self.shares, name: torch.stack([values * stepped, stepped], 1)})


Trained.weights = WeightsField()  # type: ignore[assignment]


def tables_of(rows: object, clients: int) -> np.ndarray:
    """A request's `tables` for clients whose rows all lie in one table."""
    tables = np.empty(clients, object)
    tables.fill(rows)
    return tables


def with_fields(trained: Trained, **changes: Any) -> Trained:
    """As `dataclasses.replace`, which would compute lazy weights by reading them."""
    return Trained(**vars(trained) | changes)


def updates_from(start: Tensor, trained: Trained) -> Updates:
    """`start` less each client's weights, in the engine's cheaper form if it has one."""
    held = vars(trained)["weights"]
    is_lazy = isinstance(held, LazyUpdates) and start.is_set_to(held.start)
    return held if is_lazy else DenseUpdates(start - trained.weights)


class Engine(Protocol):
    """Carries out requests."""

    name: str
    block: int
    """The most clients that a request should hold."""

    def fit(self, request: Fit) -> Trained:
        """Train the request's clients. The result's `path` says in words how that was done."""

    def score(self, request: Score) -> Columns:
        """The task's measurements, on the CPU, with `row`, `client`, `loss` and `denominator` for each row."""
