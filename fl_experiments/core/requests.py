"""Requests and their results: plain data, in which every array has one entry for each client.

So any of them can be cut into parts, for several processes, or joined with those of other jobs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.factors import Factored
from fl_experiments.core.layout import Model
from fl_experiments.core.plan import Plan, Work
from fl_experiments.tasks.task import Columns, Loss

if TYPE_CHECKING:
    from fl_experiments.engines.step import Pass

LOSS = "train/loss"
CLIENT = "client"
"""The column of a score that says, for each row, which of the request's clients it belongs to."""


def supervised(step: "Pass") -> Loss:
    return step.task.training_loss(step.forward(), step.batch)


@dataclass(frozen=True, eq=False)
class Objective:
    """What a client minimises. `loss` must be hashable; requests merge if it is equal, whatever their numbers."""

    loss: Callable[["Pass"], Loss] = supervised
    numbers: Mapping[str, Any] = field(default_factory=dict)
    teachers: Mapping[str, Model] = field(default_factory=dict)
    may_skip: bool = False
    """Whether a batch's denominator can be 0, in which case it makes no step."""


@dataclass(frozen=True, eq=False)
class Score:
    """Measure each client's model on its rows."""

    tables: np.ndarray
    """The `Rows` that each client's plan points into."""
    plan: Plan
    start: Model

    def __len__(self) -> int:
        return len(self.tables)

    def kind(self) -> Hashable:
        """Requests of one kind can be joined."""
        return "score"


@dataclass(frozen=True, eq=False)
class Fit(Score):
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

    def kind(self) -> Hashable:
        return self.work, self.objective.loss, self.shift is None, self.sampling_rate


@dataclass(frozen=True, eq=False)
class Trained(Model):
    """What came of local training. An algorithm may return it as it is, or `replace` the fields that follow."""

    steps: Tensor
    samples: np.ndarray
    shares: Mapping[str, Tensor]
    """Clients × (numerator, denominator), for the loss and each diagnostic."""
    uploads: Mapping[str, Tensor] = field(default_factory=dict)
    """What the clients send beside `update`, which is the server's weights less theirs unless it is given here."""
    log_weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The logarithm of each client's weight in an upload's mean, where `weighting` does not apply."""
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    """What the clients keep for their next round."""
    accumulates: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """Memory that starts at 0 and grows by (an upload, a factor). The upload counts as it was sent, after clipping and
    compression, so the clients stay in step with a server that keeps their mean."""
    dropped: np.ndarray | None = None
    late: np.ndarray | None = None
    """Clients whose uploads count in the next round."""

    @property  # type: ignore[misc]
    def weights(self) -> Tensor:
        """An engine may give factors, which are multiplied out only if they are read here."""
        if isinstance(held := vars(self)["weights"], Factored):
            held = vars(self)["weights"] = held.weights()
        return held

    @weights.setter
    def weights(self, held: Tensor | Factored) -> None:
        vars(self)["weights"] = held

    def update_from(self, weights: Tensor) -> Tensor | Factored:
        """`weights` less each client's, as factors where it has them."""
        held = vars(self)["weights"]
        return held if isinstance(held, Factored) and weights.is_set_to(held.start) else weights - self.weights

    def mean(self, share: str = LOSS) -> Tensor:
        """Each client's value of a diagnostic; 0 if it had nothing to measure."""
        top, bottom = self.shares[share].unbind(1)
        return top / bottom.where(bottom != 0, 1)

    def after(self, start: Model) -> "Trained":
        """With the steps, samples and diagnostics of the fit that it continued, if `start` came of one."""
        if not isinstance(start, Trained):
            return self
        shares = {**start.shares, **{name: share + start.shares.get(name, 0) for name, share in self.shares.items()}}
        return replace(self, steps=self.steps + start.steps, samples=self.samples + start.samples, shares=shares)

    def reporting(self, name: str, values: Tensor) -> "Trained":
        """With one more diagnostic, which is recorded as the mean of `values` over the clients that took a step."""
        stepped = (self.steps > 0).to(values.dtype)
        changed: dict[str, Any] = {"shares": {**self.shares, name: torch.stack([values * stepped, stepped], 1)}}
        return Trained(**vars(self) | changed)  # `replace` would read the weights


class Engine(Protocol):
    name: str
    block: int
    """The most clients that a request should hold."""

    def fit(self, request: Fit) -> Trained: ...

    def score(self, request: Score) -> Columns:
        """The task's measurements, on the CPU, with `row`, `client`, `loss` and `denominator` for each row."""


Tree = TypeVar("Tree")


def select(tree: Tree, clients: np.ndarray | slice) -> Tree:
    """The part of a request or result that belongs to some of its clients."""

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, Plan):
            return leaf.select(clients)
        if isinstance(leaf, np.ndarray) or isinstance(clients, slice):
            return leaf[clients]
        shared = leaf.stride(0) == 0  # an expanded tensor stays one, and costs no copy
        return leaf[:1].expand(len(clients), *leaf.shape[1:]) if shared else leaf[torch.from_numpy(clients)]

    return _map(pick, tree)


def join(trees: Sequence[Tree]) -> Tree:
    def concatenate(*leaves: Any) -> Any:
        if isinstance(leaves[0], Plan):
            return Plan.join(leaves)
        return np.concatenate(leaves) if isinstance(leaves[0], np.ndarray) else torch.cat(leaves)

    return trees[0] if len(trees) == 1 else _map(concatenate, *trees)


def moved(tree: Tree, device: torch.device | str) -> Tree:
    return _map(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, tree)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    first = trees[0]
    if isinstance(first, Tensor | np.ndarray | Plan):
        return function(*trees)
    if isinstance(first, dict):
        return {name: _map(function, *(tree[name] for tree in trees)) for name in first}
    if isinstance(first, list):
        return [_map(function, *items) for items in zip(*trees, strict=True)]
    if is_dataclass(first) and not isinstance(first, type | Work) and not callable(first):
        return type(first)(**{name: _map(function, *(getattr(tree, name) for tree in trees)) for name in vars(first)})
    return first


def join_columns(parts: Sequence[Columns]) -> Columns:
    filled = [part for part in parts if part]
    return {name: torch.cat([part[name] for part in filled]).cpu() for name in filled[0]} if filled else {}
