"""The options of the config's `mixing` group. They average uploads with each other, and then call the aggregator.

Honest uploads differ when the clients' data does, and an attack can hide among them. Mixing brings them closer.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.transfer import to_device
from fl_experiments.errors import InputError
from fl_experiments.parts.aggregation import Reducer, Uploads, Vectors
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.robustness.geometry import SafeRows, squared_distances
from fl_experiments.parts.robustness.reducers import assumed_faulty
from fl_experiments.parts.robustness.selection import nearest, typical_length


def none(reducer: Reducer) -> Reducer:
    """The aggregator gets the uploads as they are."""
    return reducer


@dataclass(frozen=True)
class Mixing(Reducer):
    """Replaces the uploads by means of some of them, and passes those to `reducer`."""

    reducer: Reducer

    def does(self) -> Iterable[Does]:
        return [Does(Fact.MIXES_UPLOADS, "mixing averages them with each other", "use mixing=none")]

    def rules_out(self) -> Iterable[RulesOut]:
        return self.reducer.rules_out()

    @abstractmethod
    def members(self, uploads: Uploads) -> Tensor:
        """A boolean matrix of means × clients, which says whose uploads each mean is of."""

    def reduce(self, uploads: Uploads) -> Vectors:
        members = self.members(uploads).to(uploads.leading.dtype)
        weights = members / members.sum(1, keepdim=True)
        mixed = {name: SafeRows(rows).weighted_sum(weights) for name, rows in uploads.items()}
        senders = uploads.senders if len(members) == uploads.clients else None
        return self.reducer.reduce(Uploads(mixed, uploads.clients, uploads.state, senders))


@dataclass(frozen=True)
class NearestNeighbourMixing(Mixing):
    """Each upload becomes the mean of the n - f that are nearest to it, itself included (Allouah et al., 2023)."""

    fraction: float
    tie_tolerance: float

    def check(self, cohort: int, buckets: int | None = None) -> None:
        if cohort - assumed_faulty(self.fraction, cohort) < 2:
            raise InputError(
                f"With {cohort} clients in a round, mixing.fraction={self.fraction} leaves no neighbour to mix with. "
                "Raise clients_per_round."
            )
        self.reducer.check(cohort)

    def members(self, uploads: Uploads) -> Tensor:
        distances = squared_distances(uploads.leading).fill_diagonal_(-math.inf)
        neighbours = max(uploads.clients - assumed_faulty(self.fraction, uploads.clients), 1)
        chosen = nearest(distances, neighbours, typical_length(uploads.leading), self.tie_tolerance)
        return torch.zeros_like(distances, dtype=torch.bool).scatter_(1, chosen, True)


@dataclass(frozen=True)
class Bucketing(Mixing):
    """The uploads are shuffled, and averaged in buckets of `size`. The last may be short (Karimireddy et al., 2022)."""

    size: int

    def check(self, cohort: int, buckets: int | None = None) -> None:
        if cohort <= self.size:
            raise InputError(
                f"mixing.size={self.size} puts all {cohort} clients of a round in one bucket. "
                "Lower it, or raise clients_per_round."
            )
        self.reducer.check(cohort, math.ceil(cohort / self.size))

    def members(self, uploads: Uploads) -> Tensor:
        bucket = randomness.generator(uploads.state.key, "buckets").permutation(uploads.clients) // self.size
        is_member = bucket == np.arange(bucket.max() + 1)[:, None]
        return to_device(is_member, uploads.leading.device)
