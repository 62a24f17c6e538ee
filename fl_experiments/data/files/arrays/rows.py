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
class ArrayPart:
    """The arrays of one split or one user, which `place` names in messages.

    `x` may be anything that takes a sorted index, such as a dataset of HDF5.
    """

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


ROW_FIELDS = ("x", "y", "client", "length", "group")
"""The fields of an `ArrayPart` that hold data for each row."""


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
        leading_axes = 1 if self.lengths is None else 2
        shapes = [x.shape[leading_axes:] for x in self.xs]
        check_shapes(shapes, self.places)
        self.shape: tuple[int, ...] = shapes[0]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, index: np.ndarray) -> Batch:
        rows, order = np.unique(index, return_inverse=True)
        x = self._read(rows)
        batch = {"x": x[order]}
        if self.y is not None:
            batch["y"] = self.y[index, : x.shape[1]] if self.per_step else self.y[index]
        if self.lengths is not None:
            batch["length"] = self.lengths[index]
        return {name: torch.from_numpy(np.ascontiguousarray(column)) for name, column in batch.items()}

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """The inputs of these sorted rows, as float32. Sequences are padded with zeros to the longest."""
        if self.lengths is None:
            is_step = None
            x = np.zeros((len(rows), *self.shape), np.float32)
        else:
            is_step = np.arange(self.lengths[rows].max()) < self.lengths[rows, None]
            x = np.zeros((*is_step.shape, *self.shape), np.float32)

        array_of_row = np.searchsorted(self.starts, rows, side="right") - 1
        for array in np.unique(array_of_row):
            span = slice(*np.searchsorted(array_of_row, (array, array + 1)))
            rows_in_array = rows[span] - self.starts[array]
            place = self.places[array]
            with reading(place, "arrays"):
                if is_step is None:
                    values = self.xs[array][rows_in_array]
                else:
                    values = self.xs[array][rows_in_array, : is_step.shape[1]]
                    values[~is_step[span, : values.shape[1]]] = 0
            if values.dtype.kind == "f":
                with np.errstate(over="ignore"):  # Reported by `finite_floats`.
                    values = values.astype(np.float32)
            scale = self.white if values.dtype.kind in "iu" else 1
            x[span, : values.shape[1]] = finite_floats(values, place, rows=rows_in_array) / scale
        return x

    def loaded(self) -> Rows:
        """The same rows as tensors in memory, unless they are to stay on disk."""
        return self if self.lazy else TensorRows(self.take(np.arange(len(self))))

    def fingerprint(self, *more: Any) -> str:
        """A hash of the values, which this also checks, and of `more`. Of rows on disk, only a sample is read."""
        rows = np.unique(np.linspace(0, len(self) - 1, 64).astype(np.int64)) if self.lazy else np.arange(len(self))
        steps = 1 if self.lengths is None else int(self.lengths.max())
        value_count = len(rows) * steps * math.prod(self.shape)
        chunks = np.array_split(rows, min(len(rows), 1 + value_count // 10_000_000))
        hashes = [fingerprint(self.take(chunk)["x"]) for chunk in chunks]
        return fingerprint(*hashes, self.y, self.lengths, *more)
