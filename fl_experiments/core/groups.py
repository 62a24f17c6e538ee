"""Row numbers by client, in two arrays however many clients there are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


def positions_within(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ..., size - 1 for each size, end to end."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def positions_of(some: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of some numbers first stands among others, which need not be sorted."""
    order = np.argsort(among, kind="stable")
    return order[among.searchsorted(some, sorter=order)]


@dataclass(frozen=True, eq=False)
class Groups:
    """The row numbers of several clients. `sizes` says how many each has."""

    rows: np.ndarray
    """The first client's rows, then the second's, and so on."""
    sizes: np.ndarray

    @classmethod
    def by_client(cls, chosen: np.ndarray, client: np.ndarray, clients: int) -> "Groups":
        """Group the rows that the mask `chosen` marks by their `client`, in ascending order within each."""
        rows = np.flatnonzero(chosen)
        owners = client[rows]
        return cls(rows[np.argsort(owners, kind="stable")], np.bincount(owners, minlength=clients))

    @classmethod
    def single(cls, rows: np.ndarray) -> "Groups":
        """All of these rows as one group."""
        return cls(rows, np.array([len(rows)]))

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each client's part of `rows` begins."""
        return np.cumsum(self.sizes) - self.sizes

    def of(self, clients: np.ndarray) -> "Groups":
        """The groups of these clients, in this order."""
        sizes = self.sizes[clients]
        return Groups(self.rows[np.repeat(self.starts[clients], sizes) + positions_within(sizes)], sizes)

    def __getitem__(self, client: int) -> np.ndarray:
        return self.rows[self.starts[client] : self.starts[client] + self.sizes[client]]
