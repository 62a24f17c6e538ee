"""Rows as a semi-supervised method sees them, with some labels hidden."""

import numpy as np

from fl_experiments.core.transfer import to_device
from fl_experiments.data.roles import Role
from fl_experiments.data.rows import Batch, Rows, RowsView

HIDDEN_LABEL = "hidden_label"
NO_LABEL = -100
"""The `y` of an unlabelled row among labelled ones. It is no class, and torch's losses ignore it by default."""


class Unlabelled(RowsView):
    """The same rows with `y` renamed to `HIDDEN_LABEL`, so that no loss reads it but diagnostics can."""

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        return {HIDDEN_LABEL if name == "y" else name: column for name, column in batch.items()}


class PartlyLabelled(RowsView):
    """Labelled and unlabelled rows together. The column `unlabelled` marks the latter, and their `y` is `NO_LABEL`.

    `rows` may be a view in which faulty clients have changed their labels. `HIDDEN_LABEL` comes from `true_rows`.
    """

    def __init__(self, rows: Rows, true_rows: Rows, role: np.ndarray) -> None:
        super().__init__(rows)
        self.true_rows = true_rows
        self.role = role

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        true_batch = batch if self.rows is self.true_rows else self.true_rows.take(index)
        unlabelled = to_device(self.role[index] == Role.UNLABELLED, true_batch["y"].device)
        return batch | {
            "y": batch["y"].masked_fill(unlabelled, NO_LABEL),
            "unlabelled": unlabelled,
            HIDDEN_LABEL: true_batch["y"],
        }
