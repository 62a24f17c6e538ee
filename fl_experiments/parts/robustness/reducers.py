"""The options of the config's `aggregator` group. Each makes one value from a cohort's uploads."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.transfer import to_device, to_host
from fl_experiments.errors import InputError
from fl_experiments.parts.aggregation import Reducer, Uploads, Vectors
from fl_experiments.parts.robustness.geometry import SafeRows, distances_to, squared_distances
from fl_experiments.parts.robustness.own import OwnFunction
from fl_experiments.parts.robustness.selection import (
    best_by_krum,
    chosen_by_bulyan,
    krum_scores,
    typical_length,
)


@dataclass(frozen=True)
class Median(Reducer):
    """The coordinate-wise median (Yin et al., 2018)."""

    def reduce(self, uploads: Uploads) -> Vectors:
        return {name: _median(rows) for name, rows in uploads.items()}


@dataclass(frozen=True)
class TrimmedMean(Reducer):
    """The mean of each coordinate without its largest and smallest `fraction` (Yin et al., 2018)."""

    fraction: float

    def trimmed(self, clients: int) -> int:
        """How many values are dropped at each end."""
        return int(self.fraction * clients + 1e-9)

    def check(self, cohort: int, buckets: int | None = None) -> None:
        rows = buckets or cohort
        trimmed = min(self.trimmed(cohort), (rows - 1) // 2)
        if self.fraction and not trimmed:
            raise InputError(
                f"aggregator.fraction={self.fraction} trims none of {_in_words(cohort, buckets)}. "
                "Raise it, or the cohort."
            )

    def reduce(self, uploads: Uploads) -> Vectors:
        return {name: _trimmed_mean(rows, self.trimmed(uploads.clients)) for name, rows in uploads.items()}


@dataclass(frozen=True)
class Krum(Reducer):
    """The mean of the updates that lie closest to their neighbours (multi-Krum, Blanchard et al., 2017)."""

    fraction: float
    keep: int | None
    tie_tolerance: float

    def check(self, cohort: int, buckets: int | None = None) -> None:
        needed = max(2 * assumed_faulty(self.fraction, cohort) + 3, self.keep or 0)
        _require_enough("Krum", needed, cohort, buckets, "aggregator.fraction or aggregator.keep")

    def reduce(self, uploads: Uploads) -> Vectors:
        faulty = assumed_faulty(self.fraction, uploads.clients)
        scores = krum_scores(squared_distances(uploads.leading), faulty)
        wanted = self.keep or max(len(scores) - faulty, 1)
        count = min(wanted, len(scores))
        chosen = best_by_krum(scores, count, faulty, typical_length(uploads.leading), self.tie_tolerance)
        return {name: rows[chosen].mean(0) for name, rows in uploads.items()}


@dataclass(frozen=True)
class Bulyan(Reducer):
    """Krum chooses n - 2f updates, one by one. Each coordinate is the mean of their n - 4f values nearest its median.

    From El Mhamdi et al., 2018. A round with fewer than the 4f + 3 uploads that this needs takes their median.
    """

    fraction: float
    tie_tolerance: float

    def check(self, cohort: int, buckets: int | None = None) -> None:
        _require_enough("Bulyan", 4 * assumed_faulty(self.fraction, cohort) + 3, cohort, buckets, "aggregator.fraction")

    def reduce(self, uploads: Uploads) -> Vectors:
        count = len(uploads.leading)
        faulty = assumed_faulty(self.fraction, uploads.clients)
        if count < 4 * faulty + 3:
            return Median().reduce(uploads)
        distances, length = to_host([squared_distances(uploads.leading), typical_length(uploads.leading)])
        winners = chosen_by_bulyan(distances, faulty, length, self.tie_tolerance)
        chosen = to_device(winners, uploads.leading.device)
        kept = count - 4 * faulty
        return {name: _mean_around_median(rows[chosen], kept, self.tie_tolerance) for name, rows in uploads.items()}


@dataclass(frozen=True)
class GeometricMedian(Reducer):
    """The point with the least sum of distances to the updates, by Weiszfeld's steps from 0 (Pillutla et al., 2022)."""

    iterations: int
    smoothing: float

    def reduce(self, uploads: Uploads) -> Vectors:
        rows = uploads.leading
        safe = SafeRows(rows)
        point = torch.zeros_like(rows[0])
        for _ in range(self.iterations):
            weights = 1 / distances_to(point, rows).clamp(min=self.smoothing)
            point = safe.weighted_sum(weights / weights.sum())
        return _with_the_others(point, uploads, weights)


@dataclass(frozen=True)
class CenteredClip(Reducer):
    """Moves the last round's result by the mean of the updates' clipped differences from it (Karimireddy et al., 2021).

    Without a `radius`, each step clips to the median of those differences' lengths, which suits updates of any size.
    """

    radius: float | None
    iterations: int

    def reduce(self, uploads: Uploads) -> Vectors:
        name = next(iter(uploads))
        rows = uploads.leading
        safe = SafeRows(rows)
        centre = uploads.state.memory.get(name, torch.zeros_like(rows[0]))
        for _ in range(self.iterations):
            distances = distances_to(centre, rows)
            radius = _median(distances) if self.radius is None else self.radius
            factors = torch.where(distances > radius, radius / distances, 1)
            centre = centre * (1 - factors.mean()) + safe.weighted_sum(factors / len(rows))
        uploads.state.memory[name] = centre.clone()  # an algorithm's `combine` gets the original
        return _with_the_others(centre, uploads, factors)


@dataclass(frozen=True)
class OwnRule(Reducer):
    """A user's function, which is called for each upload. Buffers and other exact uploads take the median."""

    OFFERED = ("senders", "rng", "memory")
    function: OwnFunction

    @property
    def name(self) -> str:
        return self.function.name.replace("The", "the", 1)

    def check(self, cohort: int, buckets: int | None = None) -> None:
        if buckets and "senders" in self.function.wanted:
            raise InputError(f"{self.function.name} asks for senders, and a bucket has none. Use mixing=none.")

    def reduce(self, uploads: Uploads) -> Vectors:
        exact = uploads.state.exact
        return {name: _median(rows) if name in exact else self._call(name, uploads) for name, rows in uploads.items()}

    def _call(self, name: str, uploads: Uploads) -> Tensor:
        """The function's result for one upload. Its memory is stored under that upload's name."""
        rows = uploads[name]
        state = uploads.state
        prefix = f"{name}/"
        # Copies, since a checkpoint that is still to be written may refer to the tensors.
        stored = [key for key in state.memory if key.startswith(prefix)]
        memory = {key.removeprefix(prefix): state.memory.pop(key).clone() for key in stored}
        seed = randomness.key(state.key, name)
        result = self.function(rows, [rows.shape[1:]], seed, senders=uploads.senders, memory=memory)
        for key, value in memory.items():
            if not isinstance(value, Tensor):
                raise InputError(f"{self.function.name} keeps a {type(value).__name__} in its memory. Use tensors.")
            state.memory[f"{prefix}{key}"] = value.detach().clone()
        return result


def assumed_faulty(fraction: float, clients: int) -> int:
    """How many of these clients a rule is to withstand."""
    return math.ceil(fraction * clients - 1e-9)


def _require_enough(rule: str, needed: int, cohort: int, buckets: int | None, keys: str) -> None:
    """Refuse a round with too few clients, or buckets, for the rule. `keys` names what to lower."""
    if (buckets or cohort) >= needed:
        return
    unit = "clients"
    if buckets:
        unit = "buckets"
        keys = f"mixing.size, {keys}"
    raise InputError(
        f"{rule} needs at least {needed} {unit} in a round, but there are {_in_words(cohort, buckets)}. "
        f"Raise clients_per_round, or lower {keys}."
    )


def _in_words(cohort: int, buckets: int | None) -> str:
    return f"{cohort} clients in {buckets} buckets" if buckets else f"{cohort} clients"


def _sorted(rows: Tensor) -> Tensor:
    """Each coordinate in rising order, with NaN last. On a CPU, NumPy sorts several times as fast as torch."""
    if rows.is_cpu:
        return torch.from_numpy(np.sort(rows.detach().numpy(), axis=0))
    return rows.sort(0).values


def _trimmed_mean(rows: Tensor, trimmed: int) -> Tensor:
    """Each coordinate's mean without so many values at each end. At least the median is left."""
    trimmed = min(trimmed, (len(rows) - 1) // 2)
    return _sorted(rows)[trimmed : len(rows) - trimmed].mean(0)


def _median(rows: Tensor) -> Tensor:
    return _trimmed_mean(rows, len(rows))


def _mean_around_median(rows: Tensor, count: int, tolerance: float) -> Tensor:
    """Each coordinate's mean of the `count` values nearest its median. The lower value wins a tie."""
    rows = _sorted(rows)
    median = (rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2
    size = median.abs().nan_to_num(0, 0, 0)
    margin = tolerance * (size + size.mean())  # a value near 0 carries the rounding of the larger ones that it mixes
    # Once sorted, those values stand together. Their window moves up while it drops a farther value than it gains.
    first = (median - rows[:-count] > rows[count:] - median + margin).sum(0)
    return rows.gather(0, first + torch.arange(count, device=rows.device)[:, None]).mean(0)


def _with_the_others(leading: Tensor, uploads: Uploads, weights: Tensor) -> Vectors:
    """The leading upload's result, and the other uploads' weighted means. So a running variance stays positive."""
    first, *others = uploads
    means = {name: SafeRows(uploads[name]).weighted_sum(weights / weights.sum()) for name in others}
    return {first: leading} | means
