"""The one rule that tells from labels whether the task is classification, multi-label or regression."""

from typing import Literal, get_args

import numpy as np

from fl_experiments.data.dataset import Target
from fl_experiments.errors import InputError, suggest

Origin = Literal["tensor", "array file", "table"]
"""Where labels come from. It tells how far floats that are whole numbers may stand for classes."""


def check_task(task: str | None) -> None:
    """Refuse a `data.task` that is set, but unknown."""
    if task is not None and task not in (kinds := get_args(Target)[:3]):
        raise InputError(f"data.task: '{task}' is unknown. {suggest(task, kinds)}")


def infer_task(labels: np.ndarray, origin: Origin) -> str:
    """The task that training labels of rows × columns imply: class, multilabel or regression."""
    if labels.shape[1] != 1:
        return "multilabel" if np.isin(labels, (0, 1)).all() else "regression"
    if labels.dtype.kind != "f":
        return "class"
    levels = np.unique(labels[~np.isnan(labels)])
    if not len(levels) or (levels != levels.round()).any():
        return "regression"
    if origin == "tensor":  # A program chose floats, so they are classes only as the targets of a binary loss.
        are_classes = levels.tolist() == [0, 1]
    elif origin == "array file":  # Files often hold class numbers as floats. Each number up to the last is an output.
        are_classes = levels[0] >= -1 and levels[-1] < max(20, 2 * len(levels))
    else:  # A table has no types, and its classes may have any codes: they count up, or are few and repeat.
        count_up = levels[0] in (0, 1) and levels[-1] - levels[0] + 1 == len(levels)
        are_classes = count_up or len(levels) <= max(2, min(20, len(labels) / 2))
    return "class" if are_classes else "regression"
