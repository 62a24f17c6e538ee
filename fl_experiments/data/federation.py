"""A dataset split among clients, and within each client into training, validation and test rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.groups import Groups, positions_within
from fl_experiments.core.transfer import uploaded
from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.partitions import Auto, Natural, Partition
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError, suggest

log = logging.getLogger(__name__)

DEFAULT_TEST_FRACTION = 0.2
HIDDEN_LABEL = "hidden_label"
NO_LABEL = -100
"""The `y` of an unlabelled row among labelled ones. It is no class, and torch's losses ignore it by default."""


class Role(IntEnum):
    """What a row is used for. HOLDOUT rows belong to a client that never trains, and SERVER rows are for replay."""

    TRAIN = 0
    UNLABELLED = 1
    VAL = 2
    TEST = 3
    HOLDOUT = 4
    SERVER = 5


@dataclass(frozen=True)
class Splitting:
    """The shares of the rows that get each role: the `data` keys of these names, and `replay.fraction`."""

    val_fraction: float = 0.1
    test_fraction: float | None = None
    labelled_fraction: float | None = None
    holdout_clients: float | tuple[str, ...] = 0
    server_fraction: float = 0.0


class Unlabelled(Rows):
    """The same rows with `y` renamed to `HIDDEN_LABEL`, so that no loss reads it but diagnostics can."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.lazy, self.lengths = rows, rows.lazy, rows.lengths

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Batch:
        return {HIDDEN_LABEL if name == "y" else name: column for name, column in self.rows.take(index).items()}


class PartlyLabelled(Rows):
    """Labelled and unlabelled rows together. The column `unlabelled` marks the latter, and their `y` is `NO_LABEL`.

    `rows` are those of the federation, or a view in which faulty clients have flipped their labels. `HIDDEN_LABEL` is
    the true label either way.
    """

    def __init__(self, rows: Rows, federation: "Federation") -> None:
        self.rows, self.lazy, self.lengths = rows, rows.lazy, rows.lengths
        self.true_rows, self.role = federation.rows, federation.role

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Batch:
        batch = self.rows.take(index)
        true = (batch if self.rows is self.true_rows else self.true_rows.take(index))["y"]
        unlabelled = uploaded(self.role[index] == Role.UNLABELLED, true.device)
        return batch | {"y": batch["y"].masked_fill(unlabelled, NO_LABEL), "unlabelled": unlabelled, HIDDEN_LABEL: true}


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
        fingerprint: The hashes of the content and of the split, joined by a hyphen.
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

    @cached_property
    def trainable(self) -> np.ndarray:
        """The clients that cohorts are drawn from."""
        return np.flatnonzero(self.train.sizes + self.unlabelled.sizes)

    @cached_property
    def without_labels(self) -> Rows:
        return Unlabelled(self.rows)

    @cached_property
    def channel_means(self) -> tuple[float, ...]:
        """The mean of each channel over the images or frames that are trained on."""
        rows, total, count = np.concatenate([self.train.rows, self.unlabelled.rows]), 0.0, 0
        for start in range(0, len(rows), 64):
            batch = self.rows.take(rows[start : start + 64])
            total += batch["x"].mean((-2, -1)).flatten(0, -2).sum(0).cpu().double().numpy()  # padding is 0
            count += int(batch["length"].sum()) if "length" in batch else len(batch["x"])
        return tuple((np.asarray(total) / count).tolist())

    @property
    def class_names(self) -> Sequence[str]:
        return () if self.classes is None else self.spec.names or [str(label) for label in range(self.spec.outputs)]

    def class_counts(self, clients: np.ndarray) -> np.ndarray:
        """Clients × classes of training rows, labelled or not; one column where there are no classes."""
        counts = np.zeros((len(clients), len(self.class_names) or 1), np.int64)
        for groups in (self.train.of(clients), self.unlabelled.of(clients)):
            labels = np.zeros_like(groups.rows) if self.classes is None else self.classes[groups.rows]
            np.add.at(counts, (np.repeat(np.arange(len(clients)), groups.sizes), labels), 1)
        return counts

    def describe(self) -> str:
        counts = np.bincount(self.role, minlength=len(Role))
        parts = ", ".join(f"{count:,} {role.name.lower()}" for role, count in zip(Role, counts, strict=True) if count)
        held_out = np.count_nonzero(self.holdout.sizes)
        skipped = len(self.names) - len(self.trainable) - held_out
        return (
            f"{len(self.trainable):,} clients"
            + (f", {held_out:,} more held out" if held_out else "")
            + (f", {skipped:,} skipped for want of training rows" if skipped else "")
            + f"; rows: {parts}"
        )


def federate(dataset: Dataset, partition: Auto | Natural | Partition, splitting: Splitting, seed: int) -> Federation:
    """Split a dataset. The label of a test row never affects the role or the client of another row."""
    if not isinstance(partition, Auto | Natural | Partition):
        raise InputError("partition._target_ must be a subclass of fl_experiments.Partition.")
    if isinstance(partition, Auto):
        partition = partition.choose(dataset)
    seed = seed if partition.seed is None else partition.seed
    natural = isinstance(partition, Natural)
    role = np.full(dataset.size, Role.TRAIN, np.int8)

    if not natural:
        client = np.zeros(dataset.size, np.int32)  # all rows count as one client's until they are dealt
    elif dataset.client is None:
        raise InputError("partition=natural needs data that names its clients. Set data.client, or use partition=iid.")
    else:
        client = dataset.client.astype(np.int32)

    def set_aside(new_role: Role, fraction: float, keep: int = 1) -> None:
        if fraction > 0:
            key = randomness.key(seed, new_role.name)
            role[_share_of_each(role == Role.TRAIN, client, fraction, keep, key)] = new_role

    if dataset.is_test is None:
        set_aside(Role.TEST, DEFAULT_TEST_FRACTION if splitting.test_fraction is None else splitting.test_fraction)
    elif splitting.test_fraction is None:
        role[dataset.is_test] = Role.TEST
    else:
        raise InputError("data.test_fraction does not apply, because this data brings its own test set. Remove it.")
    set_aside(Role.SERVER, splitting.server_fraction)

    names = dataset.client_names
    if not isinstance(partition, Natural):
        client = _dealt(partition, dataset, np.flatnonzero(role == Role.TRAIN), randomness.generator(seed, "partition"))
        names = [str(number) for number in range(partition.clients)]

    held_out = _held_out(splitting.holdout_clients, names, randomness.generator(seed, "holdout"))
    role[np.isin(client, held_out) & (role != Role.SERVER)] = Role.HOLDOUT
    if not (role == Role.TRAIN).any():
        raise InputError("No training rows are left. Lower data.holdout_clients, or give more data.")
    _deal_test_rows(role, client, dataset.classes, randomness.generator(seed, "test rows"))
    set_aside(Role.VAL, splitting.val_fraction)
    set_aside(Role.UNLABELLED, 1 - (splitting.labelled_fraction or 1), keep=0)
    if not (role == Role.TRAIN).any():
        raise InputError(f"data.labelled_fraction={splitting.labelled_fraction} leaves no labelled row. Raise it.")
    if splitting.server_fraction and not (role == Role.SERVER).any():
        raise InputError(f"replay.fraction={splitting.server_fraction} gives the server no row. Raise it.")

    rows, spec = dataset.encode(np.flatnonzero(np.isin(role, (Role.TRAIN, Role.UNLABELLED, Role.SERVER))), client)
    train, unlabelled, val, test, holdout = (
        Groups.by_client(role == each, client, len(names))
        for each in (Role.TRAIN, Role.UNLABELLED, Role.VAL, Role.TEST, Role.HOLDOUT)
    )
    mark = f"{dataset.fingerprint}-{fingerprint(client, role)}"
    return Federation(
        rows, spec, names, natural, client, role, dataset.classes, train, unlabelled, val, test, holdout, mark
    )


def _dealt(partition: Partition, dataset: Dataset, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The client of each row of the dataset: the partition's choice for `rows`, and -1 for the others."""
    check_limit(partition.clients, "clients", "partition.clients", "Lower it.")
    dealt = np.asarray(partition.deal(rows.copy(), None if dataset.classes is None else dataset.classes[rows], rng))
    if dealt.shape != rows.shape or dealt.dtype.kind not in "iu" or ((dealt < 0) | (dealt >= partition.clients)).any():
        raise InputError(
            f"{type(partition).__name__}.deal must return one integer from 0 to {partition.clients - 1} for each of "
            f"its {len(rows):,} rows, but gave {np.array2string(dealt, threshold=8)} of the shape {dealt.shape}."
        )
    client = np.full(dataset.size, -1, np.int32)
    client[rows] = dealt
    return client


def _share_of_each(chosen: np.ndarray, client: np.ndarray, fraction: float, keep: int, key: int) -> np.ndarray:
    """A random `fraction` of each client's chosen rows, which leaves the client at least `keep` of them.

    Counts are rounded at random, so that many small clients give the right share between them.
    """
    groups = Groups.by_client(chosen, client, 0)
    clients = np.arange(len(groups.sizes))
    counts = np.floor(fraction * groups.sizes + randomness.fractions(key, -1 - clients))
    counts = np.minimum(counts, groups.sizes - keep)
    owner, position = np.repeat(clients, groups.sizes), positions_within(groups.sizes)
    order = randomness.shuffled_within(owner, position, randomness.mix(key, clients))
    return groups.rows[order[position < counts[owner]]]


def _held_out(wanted: float | tuple[str, ...], names: Sequence[str], rng: np.random.Generator) -> np.ndarray:
    if isinstance(wanted, tuple):
        number = {name: position for position, name in enumerate(names)}
        for name in wanted:
            if name not in number:
                raise InputError(f"data.holdout_clients names '{name}', which is no client. {suggest(name, number)}")
        return np.array([number[name] for name in wanted], np.int64)
    count = max(1, round(wanted * len(names))) if 0 < wanted < 1 else int(wanted)
    if count >= len(names):
        raise InputError(f"data.holdout_clients={wanted} leaves none of the {len(names)} clients to train. Lower it.")
    return rng.choice(len(names), count, replace=False)


def _deal_test_rows(role: np.ndarray, client: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> None:
    """Give test rows without a client to the clients, class by class, in the shares of their training rows."""
    loose = np.flatnonzero((role == Role.TEST) & (client < 0))
    if not len(loose):
        return
    labels = np.zeros(len(role), np.int64) if classes is None else classes
    train = Groups.by_client(role == Role.TRAIN, labels, labels.max() + 1)
    for label in np.unique(labels[loose]):
        rows = rng.permutation(loose[labels[loose] == label])
        owners = np.sort(client[train[label] if train.sizes[label] else train.rows])
        client[rows] = owners[((np.arange(len(rows)) + rng.random()) * len(owners) / len(rows)).astype(np.int64)]
