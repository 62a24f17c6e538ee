"""Reducers make one value from a cohort's uploads. The mean streams; the robust ones must hold them all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fl_experiments.aggregation.uploads import Message
from fl_experiments.core.ranks import from_all, summed
from fl_experiments.errors import InputError

Uploads = dict[str, Tensor]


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
    def result(self) -> Uploads:
        """By the messages' names. What nobody sent is absent."""


class RunningMean(Reduction):
    """A weighted mean that holds one vector for each upload, however large the cohort."""

    def _with(self, held: Tensor | None, message: Message, log_before: float, log_total: float) -> Tensor:
        part = message.values.weighted_sum(torch.from_numpy(np.exp(message.log_weights - log_total)))
        return part if held is None else part.add_(held, alpha=math.exp(log_before - log_total))

    def result(self) -> Uploads:
        return self.held

    def join_ranks(self, device: torch.device) -> None:
        """Become the mean of all ranks' clients. A rank sends one vector for each upload, however many it has had."""
        log_totals: dict[str, float] = {}
        forms = {}
        for theirs in from_all(
            [(name, self.log_totals[name], each.shape, each.dtype) for name, each in self.held.items()]
        ):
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


class Reducer(Protocol):
    """An option of the config's `aggregator` group. `check` refuses a cohort's size that does not suit it."""

    @property
    def weighted(self) -> bool: ...

    def check(self, cohort: int) -> None: ...

    def start(self) -> Reduction: ...


@dataclass(frozen=True)
class Mean:
    """The weighted mean."""

    weighted = True

    def check(self, cohort: int) -> None:
        pass

    def start(self) -> Reduction:
        return RunningMean()


@dataclass(frozen=True)
class Median:
    """The coordinate-wise median (Yin et al., 2018). Robust reducers ignore weights, which a client could lie about."""

    weighted = False

    def check(self, cohort: int) -> None:
        pass

    def start(self) -> Reduction:
        return _Collected(self)

    def trimmed(self, clients: int) -> int:
        return (clients - 1) // 2

    def reduce(self, uploads: Uploads) -> Uploads:
        """From uploads of clients × coordinates, which the same clients sent, to one vector each."""
        clients = len(next(iter(uploads.values())))
        kept = slice(self.trimmed(clients), clients - self.trimmed(clients))
        return {name: values.sort(0).values[kept].mean(0) for name, values in uploads.items()}


@dataclass(frozen=True)
class TrimmedMean(Median):
    """The mean of each coordinate without its largest and smallest `fraction` (Yin et al., 2018)."""

    fraction: float = 0.2

    def check(self, cohort: int) -> None:
        if self.fraction and not self.trimmed(cohort):
            raise InputError(
                f"aggregator.fraction={self.fraction} trims none of {cohort} clients. Raise it, or the cohort."
            )

    def trimmed(self, clients: int) -> int:
        return min(int(self.fraction * clients + 1e-9), (clients - 1) // 2)


@dataclass(frozen=True)
class Krum(Median):
    """The mean of the clients whose updates lie closest to their neighbours' (multi-Krum, Blanchard et al., 2017)."""

    fraction: float = 0.2
    keep: int | None = None

    def faulty(self, clients: int) -> int:
        return math.ceil(self.fraction * clients - 1e-9)

    def check(self, cohort: int) -> None:
        if cohort < 2 * self.faulty(cohort) + 3 or (self.keep or 0) > cohort:
            raise InputError(
                f"Krum needs at least {max(2 * self.faulty(cohort) + 3, self.keep or 0)} clients in a round, but there "
                f"are {cohort}. Raise clients_per_round, or lower aggregator.fraction or aggregator.keep."
            )

    def reduce(self, uploads: Uploads) -> Uploads:
        clients = len(updates := next(iter(uploads.values())))  # the first upload chooses for the others
        distances = torch.cdist(updates, updates, compute_mode="donot_use_mm_for_euclid_dist").square()
        neighbours = max(clients - self.faulty(clients) - 2, 1)
        scores = distances.sort(1).values[:, 1 : neighbours + 1].sum(1)
        chosen = scores.argsort(stable=True)[: self.keep or max(clients - self.faulty(clients), 1)]
        return {name: values[chosen].mean(0) for name, values in uploads.items()}


class _Collected(Reduction):
    def __init__(self, reducer: Median) -> None:
        super().__init__()
        self.reducer = reducer

    def _with(self, held: list[Tensor] | None, message: Message, log_before: float, log_total: float) -> list[Tensor]:
        rows = message.values.dense().unbind()
        return [
            *(held or ()),
            *(row for row, weight in zip(rows, message.log_weights, strict=True) if weight > -math.inf),
        ]

    def result(self) -> Uploads:
        together: dict[tuple[str, int], Uploads] = {}
        for name, rows in self.held.items():
            together.setdefault((name.partition("[")[2], len(rows)), {})[name] = torch.stack(
                rows
            )  # a slot's name ends in [N]
        return {name: vector for uploads in together.values() for name, vector in self.reducer.reduce(uploads).items()}
