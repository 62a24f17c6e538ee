"""Stores of examples. Everything above them addresses an example by its row number."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Tensor]
"""Columns with one leading axis of rows: `x`, `y` where there are labels, and `length` for sequences."""


class Rows(ABC):
    """A table of examples. Floats may have any width; class labels and tokens are int64."""

    lazy = False
    """Whether `take` reads from disk, so that batches are worth prefetching."""

    lengths: np.ndarray | None = None
    """The steps of each row, where rows are sequences."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, index: np.ndarray) -> Batch:
        """The rows of a non-empty int64 index, in its order. It may repeat rows."""


class TensorRows(Rows):
    """Rows of one shape, held in memory."""

    def __init__(self, columns: Mapping[str, Tensor]) -> None:
        self.columns = dict(columns)

    def __len__(self) -> int:
        return len(self.columns["x"])

    def take(self, index: np.ndarray) -> Batch:
        chosen = torch.from_numpy(index).to(self.columns["x"].device)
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
        self.steps = dict(steps)
        self.whole = dict(whole or {})

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, index: np.ndarray) -> Batch:
        lengths = self.lengths[index]
        time = np.arange(lengths.max())
        padding = time >= lengths[:, None]
        position = torch.from_numpy(np.where(padding, 0, self.starts[index, None] + time))
        batch = {name: column[torch.from_numpy(index)] for name, column in self.whole.items()}
        for name, column in self.steps.items():
            taken = column.index_select(0, position.view(-1)).unflatten(0, padding.shape)
            batch[name] = taken.masked_fill_(
                torch.from_numpy(padding).view(*padding.shape, *[1] * (column.dim() - 1)), 0
            )
        return batch | {"length": torch.from_numpy(lengths)}
