"""Keeps a run's rows on its accelerator, if they leave room to train."""

import copy

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.device_memory import Share, free_bytes, has_own_memory
from fl_experiments.core.transfer import to_device
from fl_experiments.data.rows import Batch, Rows, TensorRows

READ_BYTES = 64 << 20
"""About how much of the source is read at once."""


def resident(rows: Rows, device: torch.device) -> Rows:
    """Rows of the same class whose batches come from the device, or the given ones if they do not fit."""
    if not has_own_memory(device) or rows.random:  # random transforms give new values each time
        return rows
    room = free_bytes(device) * Share.DATA.value
    if isinstance(rows, TensorRows):
        if sum(column.nbytes for column in rows.columns.values()) > room:
            return rows
        return TensorRows({name: column.to(device) for name, column in rows.columns.items()})
    lengths = np.zeros(1) if rows.lengths is None else rows.lengths
    longest = rows.take(np.array([lengths.argmax()]))
    shortest = rows.take(np.array([lengths.argmin()]))
    time_columns = {name for name in longest if longest[name].shape != shortest[name].shape}
    follow_length = all(
        (longest[name].shape[1], shortest[name].shape[1]) == (lengths.max(), lengths.min()) for name in time_columns
    )
    if not follow_length or len(rows) * sum(column.nbytes for column in longest.values()) > room:
        return rows
    on_device = copy.copy(rows)
    vars(on_device).update(take=_DeviceCopy(rows, longest, time_columns, device).take, lazy=False)
    return on_device


class _DeviceCopy:
    """A row is read from the source when it is first taken. Sequences are padded to the longest of all."""

    def __init__(self, source: Rows, longest: Batch, time_columns: set[str], device: torch.device) -> None:
        """The `time_columns` are as long as their batch's longest sequence."""
        self.source = source
        self.time_columns = time_columns
        self.device = device
        self.is_copied = np.zeros(len(source), bool)
        self.at_once = max(1, READ_BYTES // sum(column.nbytes for column in longest.values()))
        self.columns = {
            name: torch.zeros(len(source), *column.shape[1:], dtype=column.dtype, device=device)
            for name, column in longest.items()
        }

    def take(self, index: np.ndarray) -> Batch:
        missing = np.unique(index[~self.is_copied[index]])
        for start in range(0, len(missing), self.at_once):
            rows = missing[start : start + self.at_once]
            places = to_device(rows, self.device)
            for name, column in self.source.take(rows).items():
                self._trimmed(rows, name)[places] = to_device(column, self.device)
            self.is_copied[rows] = True
        chosen = to_device(index, self.device)
        return {name: self._trimmed(index, name).index_select(0, chosen) for name in self.columns}

    def _trimmed(self, index: np.ndarray, name: str) -> Tensor:
        """A view of a column, with its time axis cut to the longest of these rows."""
        lengths = self.source.lengths
        column = self.columns[name]
        if name in self.time_columns and lengths is not None:
            return column[:, : lengths[index].max()]
        return column
