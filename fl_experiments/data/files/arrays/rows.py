"""Arrays as rows for training, in memory or mapped from their files."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.files.reading import reading
from fl_experiments.data.rows import Batch, Rows, TensorRows
from fl_experiments.data.tensors import check_shapes, finite_floats

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Part:
    """The arrays of one split or one user. `x` may be anything that takes a sorted index, such as a dataset of HDF5."""

    place: str
    x: Any
    y: Any = None
    client: Any = None
    length: Any = None
    group: Any = None
    marks: Any = None
    """The split of each row, if the file has an array of them."""
    indices: Any = None
    """Each row's index among all rows of the files, if marks have reordered them."""
    split: str = "train"
    is_typed: bool = True
    """Whether the file tells integers from floats. If not, as in text and MATLAB, classes are numbered in order."""
    matlab_axis: int | None = None
    """The axis that counts the examples in the data's MATLAB files, 0 or -1. In `x` they are on the first."""
    doubt: str | None = None
    """The message about an unused array that seems to name subjects."""


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a row of this shape is height × width × channels."""
    return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] > 4


def channels_first(x: np.ndarray, leading: int) -> np.ndarray:
    """Give what follows the leading axes the form (features,) or (channels, height, width)."""
    shape = x.shape[leading:]
    if len(shape) in (0, 2):
        return np.expand_dims(x, leading)
    if has_channels_last(shape):
        log.info("x has its channels last %s; they are moved to the front.", shape)
        return np.moveaxis(x, -1, leading)
    return x


@dataclass(eq=False)
class ArrayRows(Rows):
    """Rows of several arrays in turn, read and converted only when they are taken.

    With `lengths` they are sequences, whose steps beyond their length are ignored, and `per_step` says that `y` has a
    time axis too. Integers are divided by `white`, the value of a white pixel. `places` name the arrays in messages.
    """

    xs: Sequence[Any]
    places: Sequence[str]
    y: np.ndarray | None = None
    lengths: np.ndarray | None = None
    per_step: bool = False
    white: float = 1
    lazy: bool = False

    def __post_init__(self) -> None:
        self.starts = np.cumsum([0, *map(len, self.xs)])
        shapes = [x.shape[1 if self.lengths is None else 2 :] for x in self.xs]
        check_shapes(shapes, self.places)
        self.shape: tuple[int, ...] = shapes[0]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, index: np.ndarray) -> Batch:
        wanted, order = np.unique(index, return_inverse=True)
        steps = None if self.lengths is None else np.arange(self.lengths[index].max()) < self.lengths[wanted, None]
        x = np.zeros((*(wanted.shape if steps is None else steps.shape), *self.shape), np.float32)
        owner = np.searchsorted(self.starts, wanted, side="right") - 1
        for part in np.unique(owner):
            span = slice(*np.searchsorted(owner, (part, part + 1)))
            rows = wanted[span] - self.starts[part]
            place = self.places[part]
            with reading(place, "arrays"):
                values = self.xs[part][rows] if steps is None else self.xs[part][rows, : steps.shape[1]]
            if steps is not None:
                values[~steps[span, : values.shape[1]]] = 0
            scale = self.white if values.dtype.kind in "iu" else 1
            with np.errstate(over="ignore"):  # Reported by the check that follows.
                values = values.astype(np.float32) if values.dtype.kind == "f" else values
            x[span, : values.shape[1]] = finite_floats(values, place, rows=rows) / scale
        batch = {"x": x[order]}
        if self.y is not None:
            batch["y"] = self.y[index, : x.shape[1]] if self.per_step else self.y[index]
        if self.lengths is not None:
            batch["length"] = self.lengths[index]
        return {name: torch.from_numpy(np.ascontiguousarray(column)) for name, column in batch.items()}

    def loaded(self) -> Rows:
        """The same rows as tensors in memory, unless they are to stay on disk."""
        return self if self.lazy else TensorRows(self.take(np.arange(len(self))))

    def fingerprint(self, *more: Any) -> str:
        """A hash of the values, which this also checks, and of `more`. Of rows on disk, only a sample is read."""
        rows = np.unique(np.linspace(0, len(self) - 1, 64).astype(np.int64)) if self.lazy else np.arange(len(self))
        size = len(rows) * math.prod(self.shape) * (1 if self.lengths is None else int(self.lengths.max()))
        chunks = np.array_split(rows, min(len(rows), 1 + size // 10_000_000))
        return fingerprint(*(fingerprint(self.take(chunk)["x"]) for chunk in chunks), self.y, self.lengths, *more)
