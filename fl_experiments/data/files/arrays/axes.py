"""Which axis of a MATLAB file's inputs counts the examples. MATLAB's programs often keep one in each column."""

import logging
from collections.abc import Iterable

import numpy as np

from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


def axis_of_examples(shapes: Iterable[tuple[tuple[int, ...], tuple[int, ...]]]) -> int | None:
    """The axis of the examples, 0 or -1, given the shapes of inputs and their labels. None if they do not settle it."""
    fits = (_fitting_axes(x, y) for x, y in shapes)
    certain = {axes[0] for axes in fits if len(axes) == 1}
    return certain.pop() if len(certain) == 1 else None


def examples_first(x: np.ndarray, y: np.ndarray | None, usual: int | None, place: str) -> np.ndarray:
    """The inputs with their examples on the first axis.

    That axis is as long as one of the labels' axes. If both the first and the last are, or if there are no labels, the
    `usual` axis is taken: the one that the data's other arrays have shown.
    """
    axes = _fitting_axes(x.shape, () if y is None else y.shape)
    if len(axes) == 2 and usual is None:
        rest = ",".join(map(str, range(x.ndim - 1)))
        raise InputError(
            f"{place}: x has the shape {x.shape}, so by the number of labels either its first or its last axis may "
            f"count the examples. For the first, set data.axes=[{rest},{x.ndim - 1}]. For the last, set "
            f"data.axes=[{x.ndim - 1},{rest}]."
        )
    axis = axes[0] if len(axes) == 1 else usual
    if x.ndim < 2 or axis != -1:
        return x
    log.info("%s: x has the shape %s, and its last axis is taken for the rows.", place, x.shape)
    return np.moveaxis(x, -1, 0)


def _fitting_axes(x: tuple[int, ...], y: tuple[int, ...]) -> list[int]:
    """Which of the first and the last axis of the shape `x` are as long as the first or the last of `y`."""
    if len(x) < 2 or not y:
        return []
    return [axis for axis in (0, -1) if x[axis] in (y[0], y[-1])]
