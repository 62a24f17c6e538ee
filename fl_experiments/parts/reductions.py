"""What the server holds of a round's uploads while they arrive: a running mean, or every one of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import Message, slot_in
from fl_experiments.core.ranks import from_all, summed

Vectors = dict[str, Tensor]
"""One flat vector for each message's name."""


@dataclass(frozen=True)
class ReducerState:
    """What a reducer may use beside a round's uploads."""

    key: int = 0
    """For its random draws in this round."""
    memory: Vectors = field(default_factory=dict)
    """What it keeps from round to round. It may replace the entries, and they go into the checkpoint."""


class Uploads(dict[str, Tensor]):
    """Uploads that the same clients sent, by name, each as a matrix with a row for each client or bucket.

    Attributes:
        clients: How many clients sent them. After bucketing, there are fewer rows.
        state: The reducer's.
    """

    def __init__(self, matrices: Mapping[str, Tensor], clients: int, state: ReducerState) -> None:
        super().__init__(matrices)
        self.clients, self.state = clients, state

    @property
    def leading(self) -> Tensor:
        """The first upload, usually the update. Where a reducer chooses or weighs rows, this decides for the others."""
        return next(iter(self.values()))


class Reduction(ABC):
    """A reducer's work on one round. Weights come as logarithms, so that a softmax can stream without overflow."""

    def __init__(self) -> None:
        self.held: dict[str, Any] = {}
        self.log_totals: dict[str, float] = {}
        """The logarithm of the weight that each message's name has got so far."""

    def add(self, messages: Sequence[Message]) -> None:
        """Take a block's messages. A client with the log weight -inf does not count."""
        for message in messages:
            if message.log_weights.max() > -math.inf:
                before = self.log_totals.get(message.name, -math.inf)
                total = float(np.logaddexp.reduce(message.log_weights, initial=before))
                self.held[message.name] = self._with(self.held.get(message.name), message, before, total)
                self.log_totals[message.name] = total

    @abstractmethod
    def _with(self, held: Any, message: Message, log_before: float, log_total: float) -> Any:
        """What to hold once the message is added. It must not change `held`, to which a checkpoint may refer."""

    @abstractmethod
    def result(self, state: ReducerState) -> Vectors:
        """The reduced value of each message's name. What nobody sent is absent."""


class RunningMean(Reduction):
    """A weighted mean that holds one vector for each upload, however large the cohort."""

    def _with(self, held: Tensor | None, message: Message, log_before: float, log_total: float) -> Tensor:
        part = message.values.weighted_sum(torch.from_numpy(np.exp(message.log_weights - log_total)))
        return part if held is None else part.add_(held, alpha=math.exp(log_before - log_total))

    def result(self, state: ReducerState) -> Vectors:
        return self.held

    def join_ranks(self, device: torch.device) -> None:
        """Become the mean of all ranks' clients. A rank sends one vector for each upload, however many it has had."""
        log_totals: dict[str, float] = {}
        forms = {}
        mine = [(name, self.log_totals[name], each.shape, each.dtype) for name, each in self.held.items()]
        for theirs in from_all(mine):
            for name, log_total, shape, dtype in theirs:
                log_totals[name] = float(np.logaddexp(log_totals.get(name, -math.inf), log_total))
                forms[name] = shape, dtype
        parts = [
            self.held[name] * math.exp(self.log_totals[name] - log_totals[name])
            if name in self.held
            else torch.zeros(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in forms.items()
        ]
        self.held, self.log_totals = dict(zip(forms, summed(parts), strict=True)), log_totals


class Collection(Reduction):
    """Holds every client's row until the round ends, and then hands them all to `reduce`. Weights play no part."""

    def __init__(self, reduce: Callable[[Uploads], Vectors]) -> None:
        super().__init__()
        self.reduce = reduce

    def _with(self, held: list[Tensor] | None, message: Message, log_before: float, log_total: float) -> list[Tensor]:
        rows = zip(message.values.dense().unbind(), message.log_weights, strict=True)
        return [*(held or ()), *(row for row, log_weight in rows if log_weight > -math.inf)]

    def result(self, state: ReducerState) -> Vectors:
        by_senders: dict[tuple[int | None, int], dict[str, Tensor]] = {}
        for name, rows in self.held.items():
            by_senders.setdefault((slot_in(name), len(rows)), {})[name] = torch.stack(rows)
        reduced: Vectors = {}
        for (_, clients), matrices in by_senders.items():
            reduced |= self.reduce(Uploads(matrices, clients, state))
        return reduced
