"""Reducers make one value from a cohort's uploads. The mean streams; the robust ones must hold them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.factors import Factored
from fl_experiments.errors import InputError

UPDATE = "update"
Uploads = dict[str, Tensor]


class Reduction(Protocol):
    def add(self, uploads: Uploads, log_weights: Mapping[str, np.ndarray]) -> None: ...

    def result(self) -> Uploads:
        """An upload that nobody sent is absent."""


class RunningMean:
    """Weights come as logarithms, so that a softmax over the cohort can stream without overflow."""

    def __init__(self) -> None:
        self.means: Uploads = {}
        self.log_totals: dict[str, float] = {}

    def add(self, uploads: Uploads, log_weights: Mapping[str, np.ndarray]) -> None:
        for name, values in uploads.items():
            before = self.log_totals.get(name, -math.inf)
            total = float(np.logaddexp.reduce(log_weights[name], initial=before))
            if total > -math.inf:
                shares, kept = torch.from_numpy(np.exp(log_weights[name] - total)), math.exp(before - total)
                self.means[name] = _added(self.means.get(name), kept, shares, values)
                self.log_totals[name] = total

    def result(self) -> Uploads:
        return self.means


def _added(mean: Tensor | None, kept: float, shares: Tensor, values: Tensor | Factored) -> Tensor:
    """kept · mean + shares · values, in the mean's own memory."""
    if isinstance(values, Factored):
        part = values.weighted_sum(shares.to(values.start))
        return part if mean is None else part.add_(mean, alpha=kept)
    return shares.to(values) @ values if mean is None else mean.addmv_(values.T, shares.to(values), beta=kept)


class Reducer(Protocol):
    @property
    def weighted(self) -> bool: ...

    def check(self, cohort: int) -> None: ...

    def start(self) -> Reduction: ...


@dataclass(frozen=True)
class Mean:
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
        clients = len(uploads[UPDATE])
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
        updates, clients = uploads[UPDATE], len(uploads[UPDATE])
        distances = torch.cdist(updates, updates, compute_mode="donot_use_mm_for_euclid_dist").square()
        neighbours = max(clients - self.faulty(clients) - 2, 1)
        scores = distances.sort(1).values[:, 1 : neighbours + 1].sum(1)
        chosen = scores.argsort(stable=True)[: self.keep or max(clients - self.faulty(clients), 1)]
        return {name: values[chosen].mean(0) for name, values in uploads.items()}


class _Collected:
    def __init__(self, reducer: Median) -> None:
        self.reducer = reducer
        self.blocks: list[Uploads] = []

    def add(self, uploads: Uploads, log_weights: Mapping[str, np.ndarray]) -> None:
        self.blocks.append(uploads)

    def result(self) -> Uploads:
        if not self.blocks:
            return {}
        return self.reducer.reduce({name: torch.cat([block[name] for block in self.blocks]) for name in self.blocks[0]})
