"""Stores of examples. The rest of the package refers to an example by its row number."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.loss import Batch
from fl_experiments.core.transfer import to_device


class Rows(ABC):
    """A store of examples. Floats may have any precision; class labels and tokens are int64."""

    lazy = False
    """Whether `take` reads from disk, so that batches are worth prefetching."""

    random = False
    """Whether `draw` differs from `take`. Such rows use the global generators, so they are not thread-safe."""

    lengths: np.ndarray | None = None
    """The number of steps in each row, if rows are sequences."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, index: np.ndarray) -> Batch:
        """The rows of a non-empty int64 index, in its order. It may repeat rows."""

    def draw(self, index: np.ndarray, keys: np.ndarray) -> Batch:
        """As `take`, for a training step. A row's random transforms depend only on its uint64 key."""
        return self.take(index)


class RowsView(Rows):
    """The rows of another store under the same numbers, which a subclass changes as they are taken."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.lazy = rows.lazy
        self.random = rows.random
        self.lengths = rows.lengths

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Batch:
        return self.changed(self.rows.take(index), index)

    def draw(self, index: np.ndarray, keys: np.ndarray) -> Batch:
        return self.changed(self.rows.draw(index, keys), index)

    @abstractmethod
    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        """This view of a `batch` that the underlying store gave for `index`."""


class WithColumns(RowsView):
    """Some rows of a store, with further columns. Those lie on the CPU, in the order of the ascending `index`."""

    def __init__(self, rows: Rows, index: np.ndarray, columns: Mapping[str, Tensor]) -> None:
        super().__init__(rows)
        self.index = index
        self.columns = columns

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        positions = self.index.searchsorted(index)
        added = {name: column[positions] for name, column in self.columns.items()}
        return batch | added


def per_row(values: np.ndarray, column: Tensor) -> Tensor:
    """One value for each row of a batch's column, on its device and in a shape that broadcasts against it."""
    return to_device(values, column.device).view(-1, *[1] * (column.dim() - 1))


class TensorRows(Rows):
    """Rows of one shape, held in memory."""

    def __init__(self, columns: Mapping[str, Tensor]) -> None:
        self.columns = dict(columns)

    def __len__(self) -> int:
        return len(self.columns["x"])

    def take(self, index: np.ndarray) -> Batch:
        chosen = to_device(index, self.columns["x"].device)
        return {name: column.index_select(0, chosen) for name, column in self.columns.items()}


class SequenceRows(Rows):
    """Sequences of uneven length, held in memory end to end.

    A batch has `steps` columns as rows × time × ..., zero-padded to its longest sequence, `whole` columns (one value
    for a sequence) as rows × ..., and `length`.
    """

    lengths: np.ndarray

    def __init__(
        self, lengths: np.ndarray, steps: Mapping[str, Tensor], whole: Mapping[str, Tensor] | None = None
    ) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        # NumPy gathers a small batch in a fraction of torch's time.
        self.steps = {name: column.numpy() for name, column in steps.items()}
        self.whole = {name: column.numpy() for name, column in (whole or {}).items()}

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, index: np.ndarray) -> Batch:
        lengths = self.lengths[index]
        time = np.arange(lengths.max())
        padding = time >= lengths[:, None]
        batch = {name: column[index] for name, column in self.whole.items()}
        for name, column in self.steps.items():
            batch[name] = column.take(self.starts[index, None] + time, axis=0, mode="clip")
            batch[name][padding] = 0
        return {name: torch.from_numpy(column) for name, column in (batch | {"length": lengths}).items()}
