"""A dataset split among clients, and within each client into training, validation and test rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Groups
from fl_experiments.data.dataset import Spec
from fl_experiments.data.repeats import Repeats
from fl_experiments.data.roles import TRAINING_ROLES, Role
from fl_experiments.data.rows import Rows
from fl_experiments.data.unlabelled import PartlyLabelled, Unlabelled


@dataclass(frozen=True, eq=False)
class ScoredSet:
    """Held-out rows that are scored together.

    Attributes:
        rows: The store that the row numbers point into.
        by_client: Each client's row numbers. None if the store is not the federation's, so that no client has any.
        without_client: The other row numbers. They count only in the pooled scores.
        accuracy_as: Makes the accuracy the set's only metric, under this name.
        summary: Makes the set's metrics from what was measured, in place of the task's.
    """

    rows: Rows
    by_client: Groups | None
    without_client: np.ndarray
    accuracy_as: str | None = None
    summary: Callable[[Columns], dict[str, float]] | None = None


@dataclass(frozen=True, eq=False)
class Federation:
    """A dataset after the split.

    Attributes:
        rows: All examples, encoded.
        spec: Describes them.
        names: The name of each client.
        natural: Whether the clients are those that the data names.
        client: Each row's client, as a position in `names`, or -1.
        role: Each row's `Role`.
        classes: Each row's class, or None if the labels are not classes.
        train: Each client's labelled training rows. `unlabelled`, `val`, `test` and `holdout` hold the other roles.
            A validation or test row of no client is in none of them; `without_client` gives those.
        fingerprint: The hashes of the content and of the split, joined by a hyphen.
        test_sets: The data's further test rows, by name.
        shift: Each client's level of the config's `shift`, such as its angle. None without a shift.
        indices: Each row's index in the data's files, or None if that is its position.
        repeats: Which rows repeat others, or None if the rows were not compared.
        is_protected: Whether the run is private and the data is not public, so that nothing was fitted to it.
        server_fraction: The share of the training rows that was drawn for the server.
        has_server_data: Whether the server's rows are its own, as from `data.server_path`, and no training rows.
        given_roles: The roles that came with the data or a file of the split, and were not drawn.
        relabels_training_only: Whether the shift changes training labels, and leaves the held-out ones.
    """

    rows: Rows
    spec: Spec
    names: Sequence[str]
    natural: bool
    client: np.ndarray
    role: np.ndarray
    classes: np.ndarray | None
    train: Groups
    unlabelled: Groups
    val: Groups
    test: Groups
    holdout: Groups
    fingerprint: str
    test_sets: Mapping[str, Rows] = field(default_factory=dict)
    shift: np.ndarray | None = None
    indices: np.ndarray | None = None
    repeats: Repeats | None = None
    is_protected: bool = False
    server_fraction: float = 0.0
    has_server_data: bool = False
    given_roles: frozenset[Role] = frozenset()
    relabels_training_only: bool = False

    @property
    def content(self) -> str:
        """The fingerprint of the data alone."""
        return self.fingerprint.rpartition("-")[0]

    @cached_property
    def trainable(self) -> np.ndarray:
        """The clients that cohorts are drawn from."""
        return np.flatnonzero(self.train.sizes + self.unlabelled.sizes)

    @property
    def is_training_data(self) -> np.ndarray:
        """The mask of the rows that train, but for the server's own. Privacy protects these."""
        return training_data_mask(self.role, self.has_server_data)

    def as_one_client(self, role: Role) -> "Federation":
        """The same rows, where client 0 is the only one, and trains on all those of a role."""
        nothing = Groups.single(self.train.rows[:0])
        others: dict[str, Any] = dict.fromkeys(("unlabelled", "val", "test", "holdout"), nothing)
        held = self.role == role
        train = Groups.single(np.flatnonzero(held))
        return replace(self, names=[role.name.lower()], client=np.where(held, 0, -1), train=train, **others)

    def without_client(self, role: str) -> np.ndarray:
        """The rows of a role, such as "test", that belong to no client. They count only in the pooled scores."""
        return np.flatnonzero((self.role == Role[role.upper()]) & (self.client < 0))

    def scored_sets(self) -> dict[str, ScoredSet]:
        """The held-out rows, under the prefixes of their metrics. Some sets may be empty."""
        roles = {"val": self.val, "test": self.test, "holdout": self.holdout}
        sets = {role: ScoredSet(self.rows, groups, self.without_client(role)) for role, groups in roles.items()}
        for name, rows in self.test_sets.items():
            sets[f"test/{name}"] = ScoredSet(rows, None, np.arange(len(rows)))
        return sets

    def labels(self, index: np.ndarray) -> np.ndarray:
        """The classes of these rows, for data with one class each. The rows are read only if the source gave none."""
        if self.classes is not None:
            return self.classes[index]
        labels = [index[:0]]
        for start in range(0, len(index), 1024):
            labels.append(self.rows.take(index[start : start + 1024])["y"].cpu().numpy())
        return np.concatenate(labels)

    @cached_property
    def without_labels(self) -> Rows:
        """The rows with their labels hidden."""
        return Unlabelled(self.rows)

    def partly_labelled(self, rows: Rows) -> Rows:
        """The federation's rows, or a view of them, with the labels of the unlabelled ones hidden."""
        return PartlyLabelled(rows, self.rows, self.role)

    @cached_property
    def channel_means(self) -> tuple[float, ...]:
        """The mean of each channel over the images or frames that are trained on."""
        rows = np.concatenate([self.train.rows, self.unlabelled.rows])
        total = 0.0
        count = 0
        for start in range(0, len(rows), 64):
            batch = self.rows.take(rows[start : start + 64])
            total += batch["x"].mean((-2, -1)).flatten(0, -2).sum(0).cpu().double().numpy()  # padding is 0
            count += int(batch["length"].sum()) if "length" in batch else len(batch["x"])
        return tuple((np.asarray(total) / count).tolist())

    @property
    def class_names(self) -> Sequence[str]:
        """The name or number of each class, or () if the labels are not classes."""
        if self.classes is None:
            return ()
        return self.spec.names or [str(label) for label in range(self.spec.outputs)]

    def class_counts(self, clients: np.ndarray) -> np.ndarray:
        """Clients × classes of training rows, labelled or not; one column where there are no classes."""
        counts = np.zeros((len(clients), len(self.class_names) or 1), np.int64)
        for groups in (self.train.of(clients), self.unlabelled.of(clients)):
            labels = np.zeros_like(groups.rows) if self.classes is None else self.classes[groups.rows]
            np.add.at(counts, (np.repeat(np.arange(len(clients)), groups.sizes), labels), 1)
        return counts

    def describe(self) -> str:
        """The numbers of clients, and of rows in each role."""
        counts = np.bincount(self.role, minlength=len(Role))
        parts = ", ".join(f"{count:,} {role.name.lower()}" for role, count in zip(Role, counts, strict=True) if count)
        held_out = np.count_nonzero(self.holdout.sizes)
        skipped = len(self.names) - len(self.trainable) - held_out
        clients = f"{len(self.trainable):,} clients"
        if held_out:
            clients += f", {held_out:,} more held out"
        if skipped:
            clients += f", {skipped:,} skipped for want of training rows"
        return f"{clients}; rows: {parts}"


def training_data_mask(role: np.ndarray, has_server_data: bool) -> np.ndarray:
    """The mask of the rows that train, without the rows of `data.server_path`."""
    return np.isin(role, (Role.TRAIN, Role.UNLABELLED) if has_server_data else TRAINING_ROLES)
