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
MOST_CATEGORIES = 20
"""A column with more different values counts as continuous, so it could have many more than the sample shows."""
MOST_NEAR_COPIES = 10
"""More rows that agree on three quarters have something real in common, such as a site."""
VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True, eq=False)
class Contents:
    """Hashes of the rows' inputs, by which copies are found.

    Attributes:
        quarters: 4 × rows hashes, one for each quarter of a row's inputs.
        bits: Each row's information content: log2 of the number of different rows that it could have been.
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
        links = self._near_misses.links
        return codes if links is None else connected(codes, codes[links])

    @cached_property
    def has_copies(self) -> bool:
        """Whether any two rows have the same code."""
        return self._distinct_rows < len(self.bits) or self._near_misses.links is not None

    @cached_property
    def chance(self) -> "Chance":
        """How readily each row coincides with another."""
        near = self._near_misses
        return Chance(np.maximum(self._distinct_rows * np.exp2(-self.bits), near.coincidences), near.exists)

    @cached_property
    def _distinct_rows(self) -> int:
        return _count_distinct(self.hashes)

    @cached_property
    def _near_misses(self) -> "_NearMisses":
        """Find the rows that differ from another in one quarter only, and estimate from them the chance of a copy.

        Where rows coincide by chance, many more nearly do. So this counts the rows that agree on three quarters, times
        the odds that the last quarter agrees too. Unlike a product over columns, that holds for correlated columns.
        But a few rows that agree on three quarters, each of which no other row has, are copies with one column changed.
        """
        size = len(self.bits)
        # Sorting shows that no two rows differ only in some quarter, and far sooner than counting does.
        deciding_quarters = [
            number
            for number in range(QUARTERS)
            if _count_distinct(self.hashes - self.quarters[number]) < self._distinct_rows
        ]
        if not deciding_quarters:
            return _NearMisses(np.zeros(size), np.zeros(size, bool), None)

        # From here on, exact copies count as one row.
        _, distinct, place = np.unique(self.hashes, return_index=True, return_inverse=True)
        quarters = self.quarters[:, distinct]
        rows = len(distinct)
        is_detailed = self.bits[distinct] > 4 * math.log2(rows)
        same_quarter = np.stack([_times_seen(pd.factorize(quarter)[0]) for quarter in quarters])
        coincidences = np.zeros(rows)
        exists = np.zeros(rows, bool)
        links = np.arange(rows)
        for number in deciding_quarters:
            rest = pd.factorize(self.hashes[distinct] - quarters[number])[0]
            same_rest = _times_seen(rest)
            is_near = (same_rest > 1) & (same_rest < rows)  # all rows agree if the other quarters are empty
            is_exclusive = (np.delete(same_quarter, number, 0) == same_rest).all(0)
            are_few = (same_rest <= MOST_NEAR_COPIES) & (same_rest.mean() <= MOST_NEAR_COPIES)
            is_copy = is_near & is_exclusive & are_few & is_detailed
            links = np.where(is_copy, np.unique(rest, return_index=True)[1][rest], links)
            odds = (same_quarter[number] - 1) / np.maximum(rows - same_quarter[number], 1)
            coincidences = np.maximum(coincidences, np.where(is_copy, 0, (same_rest - 1) * odds))
            exists |= is_near & ~is_copy
        has_links = (links != np.arange(rows)).any()
        return _NearMisses(coincidences[place], exists[place], distinct[links][place] if has_links else None)


class _NearMisses(NamedTuple):
    """For each row, the findings about the rows that differ from it in one quarter only.

    Attributes:
        coincidences: The number of exact copies that chance would give it.
        exists: Whether there is such a row, other than a copy with one column changed.
        links: The row that it is such a copy of, or itself. None if no row is one.
    """

    coincidences: np.ndarray
    exists: np.ndarray
    links: np.ndarray | None


class Chance(NamedTuple):
    """For each row: the others that are expected to have its inputs, and whether one differs only in a quarter."""

    coincidences: np.ndarray
    has_near_miss: np.ndarray


def connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each row's connected component, in the graph that has an edge between each row's `first` and `second` code."""
    from scipy.sparse import coo_array, csgraph

    size = max(first.max(), second.max()) + 1
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(size, size))
    return csgraph.connected_components(graph, directed=False)[1][first]


def _count_distinct(hashes: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _times_seen(codes: np.ndarray) -> np.ndarray:
    return np.bincount(codes)[codes]


def concatenate(parts: Sequence[Contents]) -> Contents:
    """The rows of all parts, end to end."""
    return Contents(np.hstack([part.quarters for part in parts]), np.hstack([part.bits for part in parts]))


def of_columns(columns: Sequence[np.ndarray]) -> Contents:
    """The contents of a table, given each input column as 64-bit numbers that are equal where the cells are."""
    rows = len(columns[0])
    quarters = np.zeros((QUARTERS, rows), np.uint64)
    for number, column in enumerate(columns):
        quarters[number * QUARTERS // len(columns)] += randomness.mix(column.view(np.uint64), number)
    sample = _sample_rows(rows, SAMPLE_ROWS)
    bits = _bits(np.stack([column[sample].view(np.uint64) for column in columns], axis=1))
    return Contents(quarters, np.full(rows, bits))


def of_sequences(steps: Contents, lengths: np.ndarray) -> Contents:
    """The contents of sequences, given those of their steps end to end."""
    starts = np.cumsum(lengths) - lengths
    placed = randomness.mix(steps.quarters, positions_within(lengths))
    placed[steps.quarters == 0] = 0  # an empty quarter stays empty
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
    sample = _sample_rows(len(rows), min(SAMPLE_ROWS, max(at_once, 8)))
    bits_of_a_step = _bits(_inputs(rows, sample).reshape(-1, step_values))
    return Contents(quarters, bits_of_a_step * lengths.astype(float))


def _inputs(rows: Rows, index: np.ndarray) -> np.ndarray:
    """Rows × values, as the bit patterns of float32. Adding 0 gives the two zeros one pattern."""
    values = rows.take(index)["x"].cpu().float().numpy().reshape(len(index), -1)
    return (values + np.float32(0)).view(np.uint32)


def _sample_rows(rows: int, most: int) -> np.ndarray:
    """The ascending positions of at most `most` rows, which are the same in every call."""
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False))


def _bits(sample: np.ndarray) -> float:
    """The logarithm of the number of rows that could be made from the values in the columns of this sample."""
    distinct = 1 + (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(0)
    return math.fsum(np.log2(distinct) * np.where(distinct > MOST_CATEGORIES, 2, 1))
