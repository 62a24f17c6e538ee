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
    longest, shortest = (rows.take(np.array([row])) for row in (lengths.argmax(), lengths.argmin()))
    timed = {name for name in longest if longest[name].shape != shortest[name].shape}
    follow_length = all(
        (longest[name].shape[1], shortest[name].shape[1]) == (lengths.max(), lengths.min()) for name in timed
    )
    if not follow_length or len(rows) * sum(column.nbytes for column in longest.values()) > room:
        return rows
    twin = copy.copy(rows)
    vars(twin).update(take=_DeviceCopy(rows, longest, timed, device).take, lazy=False)
    return twin


class _DeviceCopy:
    """A row is read from the source when it is first taken. Sequences are padded to the longest of all."""

    def __init__(self, source: Rows, longest: Batch, timed: set[str], device: torch.device) -> None:
        """`timed` names the columns that are as long as their batch's longest sequence."""
        self.source = source
        self.timed = timed
        self.device = device
        self.known = np.zeros(len(source), bool)
        self.at_once = max(1, READ_BYTES // sum(column.nbytes for column in longest.values()))
        self.columns = {
            name: torch.zeros(len(source), *column.shape[1:], dtype=column.dtype, device=device)
            for name, column in longest.items()
        }

    def take(self, index: np.ndarray) -> Batch:
        missing = np.unique(index[~self.known[index]])
        for start in range(0, len(missing), self.at_once):
            rows = missing[start : start + self.at_once]
            places = to_device(rows, self.device)
            for name, column in self.source.take(rows).items():
                self._as_long_as(rows, name)[places] = to_device(column, self.device)
            self.known[rows] = True
        chosen = to_device(index, self.device)
        return {name: self._as_long_as(index, name).index_select(0, chosen) for name in self.columns}

    def _as_long_as(self, index: np.ndarray, name: str) -> Tensor:
        lengths = self.source.lengths
        column = self.columns[name]
        return column[:, : lengths[index].max()] if name in self.timed and lengths is not None else column
