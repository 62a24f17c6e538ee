"""Requests to an engine, and their results. They are plain data, in which every array has one entry for each client.

So any of them can be cut into parts for several processes (`select`), or joined with those of other jobs (`join`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache, lru_cache, partial
from inspect import ismethod
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Objective, Step
from fl_experiments.core.plan import Plan, Work
from fl_experiments.core.transfer import to_device, to_host

GRADIENT_MEAN = "gradient/mean"
GRADIENT_SQUARE = "gradient/square"
CLIENT = "client"
"""The column of a score that says, for each row, which of the request's clients it belongs to."""
NOBODY = np.array([-1])


class Updates(ABC):
    """A matrix of clients × coordinates, which need not exist in memory until `dense` is called."""

    @abstractmethod
    def norms(self) -> Tensor:
        """The Euclidean norm of each client's row."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """A new vector: the sum of the rows, each times its client's weight."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The matrix itself."""


@dataclass(frozen=True, eq=False)
class DenseUpdates(Updates):
    """Updates that are held as the matrix itself."""

    values: Tensor

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return to_device(weights, self.values.device, self.values.dtype) @ self.values

    def dense(self) -> Tensor:
        return self.values


class LazyUpdates(Updates):
    """Updates from one common start, which an engine may return in place of the clients' weights."""

    start: Tensor

    @property
    @abstractmethod
    def weights(self) -> Tensor:
        """`start` less each client's update."""

    def dense(self) -> Tensor:
        return self.start - self.weights


Weights = Tensor | LazyUpdates
"""The weights of a block of clients, which may not have been computed yet."""


def computed(weights: Weights) -> Tensor:
    """The weights as a tensor of clients × coordinates."""
    return weights.weights if isinstance(weights, LazyUpdates) else weights


def updates_from(start: Tensor, weights: Weights) -> Updates:
    """`start` less each client's weights, in the engine's cheaper form if it has one."""
    if isinstance(weights, LazyUpdates) and start.is_set_to(weights.start):
        return weights
    return DenseUpdates(start - computed(weights))


@dataclass(frozen=True, eq=False)
class Request:
    """Some clients, each with its planned batches and the model that it starts from."""

    clients: np.ndarray
    """The clients' numbers. Where one model is scored on the rows of many, it is NOBODY."""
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
    outputs: bool = False
    """Whether to add the column `output`, which is the model's."""

    def kind(self) -> Hashable:
        return "score", self.features, self.outputs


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
    optimizer: Callable[..., Any] | None = None
    """Makes a torch optimizer from parameter groups, in place of the run's."""
    schedule: Callable[[float], float] | None = None
    """From the share of a client's steps that are done to a factor on its rate."""
    optimizer_state: Tensor | None = None
    """For each client the state that its optimizer continues from, as `KeptState` lays it out."""
    privacy: PrivateSteps | None = None

    def kind(self) -> Hashable:
        rule = _by_value(self.objective.loss), _by_value(self.gradient), self.batches_per_step
        optimizer = self.optimizer, self.schedule
        private = self.privacy and (self.privacy.gradients, self.privacy.rows_at_once)
        return frozenset(self.fields_in_use()), self.work, self.sampling_rate, self.only, private, *rule, *optimizer

    @property
    def takes_rows_together(self) -> bool:
        """Whether it is DP-SGD that computes the gradients of several rows in one pass."""
        return self.privacy is not None and self.privacy.rows_at_once > 1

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


def code_of(function: Any) -> Hashable:
    """What stays the same when a function is made anew in every round, as a closure or a `partial` is."""
    function = function.func if isinstance(function, partial) else function
    return cast(Hashable, getattr(function, "__code__", None) or type(function))


def _by_value(function: Any) -> Any:
    """The same method of two algorithms with equal plain settings, as in two seeds of a sweep, is one function."""
    settings = getattr(function.__self__, "__dict__", None) if ismethod(function) else None
    if settings is None or not all(isinstance(value, int | float | str | None) for value in settings.values()):
        return function
    return function.__func__, type(function.__self__), *settings.items()


@dataclass(frozen=True, eq=False)
class Fitted:
    """An engine's answer to a `Fit`."""

    weights: Weights
    buffers: Tensor
    steps: Tensor
    samples: np.ndarray
    metric_sums: Mapping[str, Tensor]
    """The loss and the other diagnostics by name, each of shape (clients, 2): a numerator and a denominator."""
    variables: Mapping[str, Tensor] = field(default_factory=dict)
    optimizer_state: Tensor | None = None
    path: str = ""
    """How the clients were trained, in words."""


def ratios(sums: Tensor) -> Tensor:
    """Each client's numerator over its denominator, from an entry of `metric_sums`. It is 0 without a denominator."""
    numerator, denominator = sums.unbind(1)
    return numerator / denominator.where(denominator != 0, 1)


def tables_of(rows: object, clients: int) -> np.ndarray:
    """A request's `tables` for clients whose rows all lie in one table."""
    tables = np.empty(clients, object)
    tables.fill(rows)
    return tables


class Engine(Protocol):
    """Carries out requests."""

    name: str
    block: int
    """The most clients that a request should hold."""

    def fit(self, request: Fit) -> Fitted:
        """Train the request's clients."""

    def score(self, request: Score) -> Columns:
        """The task's measurements, on the CPU, with `row`, `client`, `loss` and `denominator` for each row."""


class Wrapper:
    """The base of an engine that passes requests on to another, whose name and block are its own too."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.name = engine.name

    @property
    def block(self) -> int:
        return self.engine.block

    @block.setter
    def block(self, clients: int) -> None:
        self.engine.block = clients

    def fit(self, request: Fit) -> Fitted:
        return self.engine.fit(request)

    def score(self, request: Score) -> Columns:
        return self.engine.score(request)


Tree = TypeVar("Tree")
_LEAVES = (Tensor, np.ndarray, Plan)


def select(tree: Tree, clients: np.ndarray | slice) -> Tree:
    """The part of a request or result that belongs to some of its clients."""

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, Plan):
            return leaf.select(clients)
        if isinstance(leaf, np.ndarray) or isinstance(clients, slice):
            return leaf[clients]
        shared = leaf.stride(0) == 0  # an expanded tensor stays one, and costs no copy
        return leaf[:1].expand(len(clients), *leaf.shape[1:]) if shared else leaf[to_device(clients, leaf.device)]

    return _map(pick, tree)


def join(trees: Sequence[Tree]) -> Tree:
    """One request or result with the clients of all. What is no array comes from the first."""

    def concatenate(*leaves: Any) -> Any:
        if isinstance(leaves[0], Plan):
            return Plan.join(leaves)
        return np.concatenate(leaves) if isinstance(leaves[0], np.ndarray) else torch.cat(leaves)

    return trees[0] if len(trees) == 1 else _zip(concatenate, trees)


def map_tensors(function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """The same tree with the function of each tensor in its place."""
    return _map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def moved(tree: Tree, device: torch.device | str) -> Tree:
    """The same tree with its tensors on this device."""
    return map_tensors(lambda leaf: leaf.to(device), tree)


def in_float64(tree: Tree) -> Tree:
    """The same tree with its tensors of floats in float64."""
    return map_tensors(lambda leaf: leaf.double() if leaf.is_floating_point() else leaf, tree)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with the function of each array in its place. It is quicker than `_zip` of one tree."""
    if isinstance(tree, _LEAVES):
        return function(tree)
    if isinstance(tree, LazyUpdates):
        return function(tree.weights)
    if isinstance(tree, dict):
        return {name: _map(function, item) for name, item in tree.items()}
    if isinstance(tree, list):
        return [_map(function, item) for item in tree]
    if names := _branches(tree.__class__):
        return type(tree)(**{name: _map(function, getattr(tree, name)) for name in names})
    return tree


def _zip(function: Callable[..., Any], trees: Sequence[Any]) -> Any:
    """As `_map`, for a function of the arrays that stand at the same place in several trees."""
    first = trees[0]
    if isinstance(first, (*_LEAVES, LazyUpdates)):
        return function(*map(computed, trees))
    if isinstance(first, dict):
        return {name: _zip(function, [tree[name] for tree in trees]) for name in first}
    if isinstance(first, list):
        return [_zip(function, items) for items in zip(*trees, strict=True)]
    if names := _branches(first.__class__):
        return type(first)(**{name: _zip(function, [getattr(tree, name) for tree in trees]) for name in names})
    return first


@lru_cache
def _branches(kind: Any) -> list[str]:
    """The fields in which to look for arrays: those of any dataclass but `Work`, a loss and a rule."""
    if not is_dataclass(kind) or issubclass(kind, Work | Callable):  # type: ignore[arg-type]
        return []
    return [each.name for each in fields(kind)]


def join_columns(parts: Sequence[Columns]) -> Columns:
    """The measurements of several batches as one, on the CPU."""
    filled = [part for part in parts if part]
    joined = {name: torch.cat([part[name] for part in filled]) for name in filled[0]} if filled else {}
    return dict(zip(joined, to_host(list(joined.values())), strict=True))
