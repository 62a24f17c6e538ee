"""Rows that must stay on one side of a split: copies of each other, and the rows of one `data.group`."""

import math
from collections.abc import Mapping
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from fl_experiments.data import contents
from fl_experiments.data.contents import Contents
from fl_experiments.data.dataset import Dataset, fingerprint
from fl_experiments.errors import InputError

RARE = 0.1
"""A row is detailed if fewer others than this are expected to have its inputs by chance."""
COMMON_SHARE = 0.1
"""The share of held-out rows that may be rows which training has several times."""
ALLOW = "If that is meant, set data.allow_repeats=true."
_cache: WeakKeyDictionary[Dataset, "Repeats"] = WeakKeyDictionary()


def repeats_in(dataset: Dataset) -> "Repeats":
    """The dataset's repeats. They are found once, however many splits a sweep makes."""
    if dataset not in _cache:
        _cache[dataset] = Repeats(dataset)
    return _cache[dataset]


def first_in_unit(units: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each row, the first row of its unit within the mask `among`, or -1 if that holds none."""
    first = np.full(units.max() + 1, -1)
    rows = np.flatnonzero(among)
    first[units[rows[::-1]]] = rows[::-1]
    return first[units]


class Repeats:
    """Which rows of a dataset repeat others. A unit is a set of rows that stay together, as copies or as a group.

    Attributes:
        contents: The hashes of the dataset's rows, and after them those of its named test sets.
        is_split: The mask of all rows but those of `data.server_path`.
        units: A number for each row's unit. None if every row stands alone.
        units_with_server: As `units`, where the rows of `data.server_path` are compared too.
        doubt: The message about a column that seems to name groups which the user has not declared, or None.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.size = dataset.size
        self.group = dataset.group
        named = {name: contents.of_rows(rows) for name, rows in dataset.test_sets.items() if len(rows)}
        self.named_sizes = {name: len(hashes.bits) for name, hashes in named.items()}
        self.contents = _contents_of(dataset)
        if named:
            self.contents = contents.concatenate([self.contents, *named.values()])

        self.units_with_server = _units(self.contents, self.group, self.size)
        self.units = self.units_with_server
        self.is_split = np.ones(self.size, bool)
        if dataset.is_server is not None:
            self.is_split = ~dataset.is_server
            self.units = self._units_without_server()

        self.doubt: str | None = None
        if dataset.doubt:
            is_first = self.is_split
            if self.units is not None:
                is_first = first_in_unit(self.units, self.is_split) == np.arange(self.size)
            self.doubt = dataset.doubt(np.flatnonzero(is_first))

    @cached_property
    def is_detailed(self) -> np.ndarray:
        """Which rows are too detailed to coincide with another by chance."""
        return _detailed(self.contents)

    @cached_property
    def digest(self) -> str:
        """A hash of the inputs of the rows that are split, in their order."""
        return fingerprint(self.hashes_of(self.is_split))

    def _units_without_server(self) -> np.ndarray | None:
        """Units in which the server's own rows stand alone, so that adding such rows does not change the split."""
        rows = np.flatnonzero(self.is_split)
        others = Contents(self.contents.quarters[:, rows], self.contents.bits[rows])
        split_units = _units(others, None if self.group is None else self.group[rows], len(rows))
        if split_units is None:
            return None
        units = split_units.max() + 1 + np.arange(self.size)
        units[rows] = split_units
        return units

    def require_unseen(self, held: Mapping[str, tuple[np.ndarray, np.ndarray]], trained: np.ndarray) -> None:
        """Refuse held-out rows that repeat rows which a model learns from, or is chosen on.

        Args:
            held: For each kind of row that no draw has chosen, its mask and that of the rows which it must not repeat.
            trained: The mask of the training rows, which the named test sets must not repeat.
        """
        for kind, (rows, seen) in held.items():
            if self.group is not None and (shared := np.isin(self.group[rows], self.group[seen]).sum()):
                raise InputError(
                    f"{shared:,} of the {rows.sum():,} {kind} rows belong to a data.group that also trains or "
                    f"validates, so their score would be too good. Keep each group on one side. {ALLOW}"
                )
            self._require_no_copies(kind, np.flatnonzero(rows), np.flatnonzero(seen))
        start = self.size
        for name, size in self.named_sizes.items():
            self._require_no_copies(f"'{name}' test", np.arange(start, start + size), np.flatnonzero(trained))
            start += size

    def hashes_of(self, rows: np.ndarray) -> np.ndarray:
        """The hashes of the rows in a mask."""
        return self.contents.hashes[: self.size][rows]

    def overlap(self, rows: np.ndarray, sample: np.ndarray) -> bool:
        """Whether the rows in a mask overlap another set beyond chance. `sample` has that set's smallest hashes."""
        hashes = self.contents.hashes[: self.size]
        compared = np.flatnonzero(rows & (hashes <= sample.max(initial=0)))
        is_copy = np.isin(hashes[compared], sample)
        return bool(is_copy.any()) and self._exceeds_chance(compared, is_copy)

    def _require_no_copies(self, kind: str, held: np.ndarray, seen: np.ndarray) -> None:
        if not self.contents.has_copies:
            return
        codes = self.contents.codes
        times_seen = np.bincount(codes[seen], minlength=codes.max() + 1)
        is_copy = times_seen[codes[held]] > 0
        # A few stock answers, which repeat among the training rows too, are part of the problem.
        is_common = times_seen[codes[held]] > 1
        suspect = is_copy & ~is_common if is_common.mean() < COMMON_SHARE else is_copy
        if not is_copy.any():
            return
        if self._exceeds_chance(held, suspect) or _too_few_new(codes[held], times_seen):
            raise InputError(
                f"{is_copy.sum():,} of the {len(held):,} {kind} rows are copies of rows that train or validate. That "
                f"is beyond chance, so their score would be too good. Check the data's paths, or remove the copies. "
                + ALLOW
            )

    def _exceeds_chance(self, held: np.ndarray, is_copy: np.ndarray) -> bool:
        """Whether more of the detailed rows are copies than chance explains, with room for skewed columns."""
        from scipy.special import pdtrc

        detailed = held[self.is_detailed[held]]
        cautious = len(self.contents.bits) * np.exp2(-0.75 * self.contents.bits[detailed])
        coincidences, has_near_miss = self.contents.chance
        expected = 3 * np.maximum(coincidences[detailed], cautious).clip(max=1).sum() + has_near_miss[held].sum()
        # Copies of one row count once, since one common row may be common in both sets.
        copies = len(pd.unique(self.contents.codes[held[self.is_detailed[held] & is_copy]]))
        return bool(copies and pdtrc(copies - 1, expected) < 1e-4)  # the Poisson chance of at least so many


def _detailed(rows: Contents) -> np.ndarray:
    """The mask of the rows that are too detailed to coincide with another by chance."""
    coincidences = rows.chance.coincidences
    most_repeat = (np.bincount(rows.codes) > 1).mean() > 0.5
    return (coincidences < RARE) | (most_repeat and coincidences.mean() < RARE)  # the table was repeated as a whole


def _units(rows: Contents, group: np.ndarray | None, size: int) -> np.ndarray | None:
    """The `Repeats.units` of the first `size` rows."""
    if not rows.has_copies:
        return group
    all_rows = np.ones(size, bool)
    copies = np.where(_detailed(rows)[:size], first_in_unit(rows.codes[:size], all_rows), np.arange(size))
    if group is None:
        return copies
    return contents.connected(copies, copies[first_in_unit(group, all_rows)])


def _too_few_new(held: np.ndarray, times_seen: np.ndarray) -> bool:
    """Whether the held-out rows are new far less often than a training row is new to the other training rows."""
    expected = len(held) * (times_seen == 1).sum() / times_seen.sum()
    new = np.count_nonzero(times_seen[held] == 0)
    is_the_same_set = len(held) > 20 and np.array_equal(np.bincount(held, minlength=len(times_seen)), times_seen)
    return is_the_same_set or new < min(expected / 2, expected - 5 * math.sqrt(expected))


def _contents_of(dataset: Dataset) -> Contents:
    if dataset.contents is not None:
        return dataset.contents()
    # A user's own source. What is fitted here serves only to compare rows.
    rows, _ = dataset.encode(np.arange(dataset.size), np.zeros(dataset.size, np.int32))
    return contents.of_rows(rows)
