"""What a row is used for, and the random draws that decide it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.plan import Groups, positions_within
from fl_experiments.data.files.quoting import suggest_cell
from fl_experiments.errors import InputError


class Role(IntEnum):
    """What a row is used for. HOLDOUT rows belong to a client that never trains, and SERVER rows to no client."""

    TRAIN = 0
    UNLABELLED = 1
    VAL = 2
    TEST = 3
    HOLDOUT = 4
    SERVER = 5
    UNUSED = 6


TRAINING_ROLES = (Role.TRAIN, Role.UNLABELLED, Role.SERVER)
DEFAULT_TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Splitting:
    """How the rows get their roles: the `data` keys of these names. `server_fraction` is the share that applies."""

    val_fraction: float = 0.1
    test_fraction: float | None = None
    labelled_fraction: float | None = None
    holdout_clients: float | tuple[str, ...] = 0
    server_fraction: float = 0.0
    allow_repeats: bool = False
    server_has_holdout: bool = False
    """Whether the server's share has rows of the held-out clients too. Only stored runs of earlier formats set it."""

    @property
    def test_share(self) -> float:
        """`test_fraction`, or its default if it is not set."""
        return DEFAULT_TEST_FRACTION if self.test_fraction is None else self.test_fraction


def share_of_each(chosen: np.ndarray, client: np.ndarray, fraction: float, keep: int, key: int) -> np.ndarray:
    """A random `fraction` of each client's chosen rows, which leaves the client at least `keep` of them.

    Counts are rounded at random, so that many small clients give the right share between them.
    """
    groups = Groups.by_client(chosen, client, 0)
    clients = np.arange(len(groups.sizes))
    counts = np.floor(fraction * groups.sizes + randomness.fractions(key, -1 - clients))
    counts = np.minimum(counts, groups.sizes - keep)
    owner = np.repeat(clients, groups.sizes)
    position = positions_within(groups.sizes)
    order = randomness.shuffled_within(owner, position, randomness.mix(key, clients))
    return groups.rows[order[position < counts[owner]]]


def held_out_clients(wanted: float | tuple[str, ...], names: Sequence[str], rng: np.random.Generator) -> np.ndarray:
    """The positions of the clients that `data.holdout_clients` names, or of as many as it asks for."""
    if isinstance(wanted, tuple):
        number = {name: position for position, name in enumerate(names)}
        for name in wanted:
            if name not in number:
                raise InputError(
                    f"data.holdout_clients names '{name}', which is no client. {suggest_cell(name, number)}"
                )
        return np.array([number[name] for name in wanted], np.int64)
    count = max(1, round(wanted * len(names))) if 0 < wanted < 1 else int(wanted)
    if count >= len(names):
        raise InputError(f"data.holdout_clients={wanted} leaves none of the {len(names)} clients to train. Lower it.")
    return rng.choice(len(names), count, replace=False)


def deal_held_rows(
    index: np.ndarray, role: np.ndarray, client: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator
) -> None:
    """Fill in `client` for the rows of `index`: class by class, in proportion to the clients' training rows."""
    if not len(index):
        return
    labels = np.zeros(len(role), np.int64) if classes is None else classes
    train = Groups.by_client(role == Role.TRAIN, labels, labels.max() + 1)
    for label in np.unique(labels[index]):
        rows = rng.permutation(index[labels[index] == label])
        owners = np.sort(client[train[label] if train.sizes[label] else train.rows])
        evenly_spaced = (np.arange(len(rows)) + rng.random()) * len(owners) / len(rows)
        client[rows] = owners[evenly_spaced.astype(np.int64)]
