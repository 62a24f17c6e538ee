"""Notices test and validation rows that repeat training rows."""

import logging
import math
from collections import Counter

import numpy as np

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.rows import Rows

log = logging.getLogger(__name__)

MOST_ROWS, MOST_ROWS_ON_DISK, MOST_VALUES = 50_000, 128, 4_000_000
"""Only so much of the start of each set is compared, so that the check costs a fraction of a second."""


def warn_of_repeats(dataset: Dataset, rows: Rows) -> None:
    """Warn if the data's own held-out rows repeat its training rows more often than those repeat each other."""
    held = {"test": dataset.is_test, "validation": dataset.is_val}
    sets = {name: np.flatnonzero(marks) for name, marks in held.items() if marks is not None and marks.any()}
    if not sets:
        return
    training = np.setdiff1d(np.arange(dataset.size), np.concatenate([*sets.values()]), assume_unique=True)
    width = rows.take(training[:1])["x"].numel()
    if rows.lengths is not None:
        width = width // int(rows.lengths[training[0]]) * int(rows.lengths.max())
    most = max(1, min(MOST_ROWS_ON_DISK if rows.lazy else MOST_ROWS, MOST_VALUES // max(width, 1)))
    trained = Counter(_contents(rows, training[:most]))
    by_chance = sum(count for count in trained.values() if count > 1) / trained.total()
    for name, positions in sets.items():
        found = _contents(rows, positions[:most])
        repeats = sum(row in trained for row in found)
        usual = len(found) * by_chance + 3 * math.sqrt(len(found) * by_chance * (1 - by_chance))
        if repeats > usual or Counter(found) == trained:
            log.warning(
                "%d of %s%d %s rows repeat a training row, so the %s scores may be too good. Check the data's paths.",
                *(repeats, "the first " * (len(positions) > most), len(found), name, name),
            )


def _contents(rows: Rows, index: np.ndarray) -> list[tuple[bytes, ...]]:
    """Each row's inputs and labels as bytes, without the padding of a sequence."""
    batch = rows.take(index)
    columns = [batch[name].cpu().float().numpy() for name in ("x", "y") if name in batch]
    return list(zip(*([row.tobytes().rstrip(b"\0") for row in column] for column in columns), strict=True))
