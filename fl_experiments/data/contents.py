"""A hash of each row's inputs, and the chance that two rows have the same inputs by coincidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_experiments.core import randomness
from fl_experiments.core.plan import positions_within
from fl_experiments.data.rows import Rows

QUARTERS = 4
SAMPLE_ROWS = 1000
"""The rows from which the variety of each column is judged."""
MEASURED = 20
"""A column with more different values is taken for a measurement, which could have many more than were seen."""
MOST_NEAR_COPIES = 10
"""More rows that agree on three quarters have something real in common, such as a site."""
VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True, eq=False)
class Contents:
    """What tells rows apart.

    Attributes:
        quarters: 4 × rows hashes, one for each quarter of a row's inputs.
        bits: For each row, the logarithm of the number of different rows that it could have been.
    """

    quarters: np.ndarray
    bits: np.ndarray

    @cached_property
    def hashes(self) -> np.ndarray:
        """A uint64 for each row, which is the same in every process."""
        return self.quarters.sum(0)

    @cached_property
    def codes(self) -> np.ndarray:
        """A number from 0 for each row. Copies have the same, also if they differ in an incidental column."""
        codes = pd.factorize(self.hashes)[0]
        return codes if self._near_misses.links is None else connected(codes, codes[self._near_misses.links])

    @cached_property
    def has_copies(self) -> bool:
        return self._different < len(self.bits) or self._near_misses.links is not None

    @cached_property
    def chance(self) -> "Chance":
        """How readily each row coincides with another."""
        near = self._near_misses
        return Chance(np.maximum(self._different * np.exp2(-self.bits), near.coincidences), near.exists)

    @cached_property
    def _different(self) -> int:
        return _count_different(self.hashes)

    @cached_property
    def _near_misses(self) -> "_NearMisses":
        """What the rows show that differ from another in one quarter only.

        Where rows coincide by chance, many more nearly do. So this counts the rows that agree on three quarters, times
        the odds that the last quarter agrees too. Unlike a product over columns, that holds for correlated columns.
        But a few rows that agree on three quarters, each of which no other row has, are copies with one column changed.
        """
        size = len(self.bits)
        # Sorting shows that no two rows differ only in some quarter, and far sooner than counting does.
        telling = [at for at in range(QUARTERS) if _count_different(self.hashes - self.quarters[at]) < self._different]
        if not telling:
            return _NearMisses(np.zeros(size), np.zeros(size, bool), None)
        _, distinct, place = np.unique(self.hashes, return_index=True, return_inverse=True)
        quarters = self.quarters[:, distinct]
        rows = len(distinct)
        alike = np.stack([_times_seen(pd.factorize(quarter)[0]) for quarter in quarters])
        coincidences = np.zeros(rows)
        exists = np.zeros(rows, bool)
        links = np.arange(rows)
        for at in telling:
            rest = pd.factorize(self.hashes[distinct] - quarters[at])[0]
            near = _times_seen(rest)
            is_own = (
                (np.delete(alike, at, 0) == near).all(0)
                & (near <= MOST_NEAR_COPIES)
                & (near.mean() <= MOST_NEAR_COPIES)
            )
            is_copy = is_own & (near > 1) & (near < rows) & (self.bits[distinct] > 4 * math.log2(rows))
            links = np.where(is_copy, np.unique(rest, return_index=True)[1][rest], links)
            odds = (alike[at] - 1) / np.maximum(rows - alike[at], 1)
            coincidences = np.maximum(coincidences, np.where(is_copy, 0, (near - 1) * odds))
            exists |= (near > 1) & (near < rows) & ~is_copy  # all rows agree if the other quarters are empty
        has_links = (links != np.arange(rows)).any()
        return _NearMisses(coincidences[place], exists[place], distinct[links][place] if has_links else None)


class _NearMisses(NamedTuple):
    coincidences: np.ndarray
    exists: np.ndarray
    links: np.ndarray | None
    """For each row, one that it copies but for a quarter, or itself. None if no row does."""


class Chance(NamedTuple):
    """For each row: the others that are expected to have its inputs, and whether one differs only in a quarter."""

    coincidences: np.ndarray
    has_near_miss: np.ndarray


def connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, a number for all that is joined with its `first` code, where each row joins its two codes."""
    from scipy.sparse import coo_array, csgraph

    size = max(first.max(), second.max()) + 1
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(size, size))
    return csgraph.connected_components(graph, directed=False)[1][first]


def _count_different(hashes: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _times_seen(codes: np.ndarray) -> np.ndarray:
    return np.bincount(codes)[codes]


def joined(parts: Sequence[Contents]) -> Contents:
    """The rows of all parts, end to end."""
    return Contents(np.hstack([part.quarters for part in parts]), np.hstack([part.bits for part in parts]))


def of_columns(columns: Sequence[np.ndarray]) -> Contents:
    """The contents of a table, given each input column as 64-bit numbers that are equal where the cells are."""
    rows = len(columns[0])
    quarters = np.zeros((QUARTERS, rows), np.uint64)
    for number, column in enumerate(columns):
        quarters[number * QUARTERS // len(columns)] += randomness.mix(column.view(np.uint64), number)
    sample = _spread(rows, SAMPLE_ROWS)
    bits = _bits(np.stack([column[sample].view(np.uint64) for column in columns], axis=1))
    return Contents(quarters, np.full(rows, bits))


def of_sequences(steps: Contents, lengths: np.ndarray) -> Contents:
    """The contents of sequences, given those of their steps end to end."""
    starts = np.cumsum(lengths) - lengths
    placed = randomness.mix(steps.quarters, positions_within(lengths)) * (steps.quarters != 0)  # empty stays empty
    return Contents(np.add.reduceat(placed, starts, axis=1), np.add.reduceat(steps.bits, starts))


def of_texts(texts: Sequence[str]) -> Contents:
    """The contents of texts, whatever their case and spacing. A character of natural language holds about one bit."""
    quarters = np.zeros((QUARTERS, len(texts)), np.uint64)
    plain = np.array([" ".join(text.lower().split()) for text in texts], object)
    quarters[0] = pd.util.hash_array(plain, categorize=False)
    return Contents(quarters, np.fromiter(map(len, texts), float, len(texts)))


def of_rows(rows: Rows) -> Contents:
    """The contents of encoded rows. All are read once, a few at a time."""
    lengths = np.ones(len(rows), np.int64) if rows.lengths is None else rows.lengths
    step_values = max(_inputs(rows, np.zeros(1, np.int64)).shape[1] // lengths[0], 1)
    at_once = max(1, VALUES_AT_ONCE // (step_values * int(lengths.max())))
    quarters = np.zeros((QUARTERS, len(rows)), np.uint64)
    for start in range(0, len(rows), at_once):
        index = np.arange(start, min(start + at_once, len(rows)))
        values = _inputs(rows, index)
        # A weighted sum, so that the zeros which pad a sequence add nothing.
        terms = values * (randomness.mix(0, np.arange(1, values.shape[1] + 1)) | np.uint64(1))
        by_step = terms.reshape(len(index), -1, step_values)
        for number, part in enumerate(np.array_split(by_step, QUARTERS, axis=2)):
            quarters[number, index] = part.sum((1, 2))
    sample = _spread(len(rows), min(SAMPLE_ROWS, max(at_once, 8)))
    bits_of_a_step = _bits(_inputs(rows, sample).reshape(-1, step_values))
    return Contents(quarters, bits_of_a_step * lengths.astype(float))


def _inputs(rows: Rows, index: np.ndarray) -> np.ndarray:
    """Rows × values, as the bit patterns of float32. Adding 0 gives the two zeros one pattern."""
    return (rows.take(index)["x"].cpu().float().numpy().reshape(len(index), -1) + np.float32(0)).view(np.uint32)


def _spread(rows: int, most: int) -> np.ndarray:
    """So many rows, from all over the data."""
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False))


def _bits(sample: np.ndarray) -> float:
    """The logarithm of the number of rows that could be made from the values in the columns of this sample."""
    kinds = 1 + (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(0)
    return math.fsum(np.log2(kinds) * np.where(kinds > MEASURED, 2, 1))
