"""The rows that an audit attacks. Members and non-members must differ in nothing but having been trained on."""

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.plan import positions_within
from fl_experiments.data.federation import Federation, Role
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.losses import NO_INDEX


def matched_pairs(federation: Federation, context: TrainingContext, clients: np.ndarray, most: int) -> np.ndarray:
    """Pairs × 2 row numbers: a labelled training row of one of the clients, and a held-out one of its client and class.

    Without that match, a model that is merely good at a client's common classes would seem to remember its rows.
    """
    _require_alike(federation)
    held_out = {Role.VAL: federation.val.of(clients).rows, Role.TEST: federation.test.of(clients).rows}
    # A set that came with the data may be from another time or place, which would pass for leakage too.
    drawn = [rows for role, rows in held_out.items() if len(rows) and role not in federation.given_roles]
    rng = randomness.generator(context.seed, "audit")
    members = rng.permutation(federation.train.of(clients).rows)
    non_members = rng.permutation(np.concatenate(drawn or list(held_out.values())))

    rows = np.concatenate([members, non_members])
    has_classes = federation.spec.target == "class" and not federation.spec.labels_per_step
    classes = federation.labels(rows) if has_classes else np.zeros_like(rows)
    # A stratum is the rows of one client and class. Its n-th member is paired with its n-th non-member.
    _, strata = np.unique([federation.client[rows], classes], axis=1, return_inverse=True)
    strata = strata.reshape(-1)
    member_keys = _pairing_keys(strata[: len(members)], len(rows))
    non_member_keys = _pairing_keys(strata[len(members) :], len(rows))
    _, first, second = np.intersect1d(member_keys, non_member_keys, assume_unique=True, return_indices=True)
    pairs = np.stack([members[first], non_members[second]], 1)
    if has_classes:  # a class that the loss ignores is never trained on
        pairs = pairs[classes[first] != getattr(context.task.criterion, "ignore_index", NO_INDEX)]
    if not len(pairs):
        raise InputError(
            "audit=membership needs held-out rows of the clients and classes that train, and there are none. "
            "Raise data.val_fraction, or use audit=none."
        )
    return rng.permutation(pairs)[:most]


def _pairing_keys(strata: np.ndarray, limit: int) -> np.ndarray:
    """For each row, one number that encodes its stratum and its position in it, which must be below the limit."""
    nth = np.empty_like(strata)
    nth[np.argsort(strata, kind="stable")] = positions_within(np.bincount(strata))
    return strata * limit + nth


def _require_alike(federation: Federation) -> None:
    why = "audit=membership needs held-out rows that are like the training rows, but"
    if federation.spec.is_forecast:
        raise InputError(f"{why} those of a series come from a later time. Use audit=none.")
    if federation.relabels_training_only:
        raise InputError(f"{why} the shift changes only the training rows' labels. Remove it, or use audit=none.")
