"""Under differential privacy, nothing that is saved with the model may be read off the private rows."""

import numpy as np

from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError

FEWEST_OF_A_CLASS = 10
"""The name of a class with fewer training rows could give one of them away."""


def not_private(what: str, fix: str) -> InputError:
    """The error for something that a private run would take from its data without noise."""
    return InputError(
        f"Under privacy, {what} would be taken from your data without noise, so ε would not cover the model. {fix}. "
        "If the data needs no protection, as in a study on a public file, set data.public=true."
    )


def private_server_rows(spec: Spec) -> InputError:
    """The error for an algorithm that would use the server's share of protected training rows."""
    if spec.is_forecast:  # data=series has no server_path
        return not_private("the server's rows", "Choose an algorithm that needs none")
    return not_private("the server's rows", "Use public rows from data.server_path, in place of data.server_fraction")


def require_public_classes(spec: Spec, rows: Rows, train: np.ndarray, client: np.ndarray | None) -> None:
    """Refuse the name of a class that few training rows have, since the names are saved with the model.

    With each row's `client`, as under privacy for each client, a class that only one client has is refused too.
    """
    are_numbers = all(name.isdigit() and int(name) <= spec.outputs for name in spec.names)
    if are_numbers:
        return
    chunks = np.array_split(train, 1 + len(train) // 1024)
    row_numbers, classes = np.hstack([_classes_in(rows, chunk, spec) for chunk in chunks])
    is_rare = np.bincount(classes, minlength=spec.outputs) < FEWEST_OF_A_CLASS
    if client is not None:
        holders = np.unique([client[row_numbers], classes], axis=1)
        is_rare |= np.bincount(holders[1], minlength=spec.outputs) < 2
    if is_rare.any():
        raise not_private(
            f"the names of {is_rare.sum():,} classes with under {FEWEST_OF_A_CLASS} training rows or a single client",
            "Number the classes from 0 in the file, or merge the rare ones",
        )


def _classes_in(rows: Rows, index: np.ndarray, spec: Spec) -> np.ndarray:
    """2 × pairs of a row and a class that it has: as its label, among its labels, or at one of its steps."""
    batch = rows.take(index)
    y = batch["y"].cpu().numpy()
    owners = index
    if spec.labels_per_step:
        lengths = batch["length"].numpy()
        y = y[np.arange(y.shape[1]) < lengths[:, None]]
        owners = np.repeat(index, lengths)
    if spec.target == "multilabel":
        places, classes = np.nonzero(y)
        return np.unique([owners[places], classes], axis=1)
    return np.unique([owners, y], axis=1)
