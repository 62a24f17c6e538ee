"""Turns a plan into tensors, many steps at a time, so that a step itself moves nothing to the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fl_experiments import randomness
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.engines.kit import Kit
from fl_experiments.engines.plan import PADDING
from fl_experiments.engines.requests import Fit, Score

CHUNK_BYTES = {"cpu": 8 << 20}
ACCELERATOR_CHUNK_BYTES = 256 << 20
_row_bytes: WeakKeyDictionary[Rows, int] = WeakKeyDictionary()
Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Chunk:
    """Steps in which the same clients are active. Padding repeats the first row of its own batch."""

    batch: Batch
    """Steps × clients × width × ..."""
    rows: np.ndarray
    """Steps × clients × width, with PADDING."""
    real: Tensor | None
    """Which rows are no padding; None if all are."""

    @property
    def clients(self) -> int:
        return self.rows.shape[1]


def chunks(kit: Kit, request: Score, keyed: bool = False) -> Iterator[Chunk]:
    """The request's steps in order. Its clients must be sorted by falling step count: the active ones come first."""
    made = _chunks(kit, request, keyed or kit.task.random)
    return prefetched(made) if request.tables[0].lazy else made


def _chunks(kit: Kit, request: Score, keyed: bool) -> Iterator[Chunk]:
    plan, step = request.plan, 0
    while step < plan.steps[0]:
        active = int(np.count_nonzero(plan.steps > step))
        stop = min(plan.steps[active - 1], step + _steps_at_once(kit, request, active))
        steps = np.arange(step, stop)[:, None]
        rows = plan.batches[plan.first[:active] + steps]
        index, real = rows, None
        if rows[..., -1].min() == PADDING:
            rows = index = rows[..., : (rows != PADDING).sum(2).max()]
            if (padding := rows == PADDING).any():
                index, real = np.where(padding, rows[..., :1], rows), torch.from_numpy(~padding).to(kit.device)
        keys = None
        if keyed:  # in evaluation a row's key is its number, so that it is the same every time
            step_keys = randomness.mix(request.keys[:active], steps)[..., None] if isinstance(request, Fit) else 0
            keys = randomness.mix(step_keys, np.arange(rows.shape[2]) if isinstance(request, Fit) else index)
        batch = prepared(kit, _gather(request.tables[:active], index), keys, isinstance(request, Fit))
        yield Chunk({name: column.unflatten(0, rows.shape) for name, column in batch.items()}, rows, real)
        step = stop


def prepared(kit: Kit, batch: Batch, keys: np.ndarray | None, training: bool) -> Batch:
    """Rows on the model's device, in its float type, and augmented."""
    batch = {
        name: column.to(kit.device, kit.dtype if column.is_floating_point() else None) for name, column in batch.items()
    }
    if keys is not None:
        batch["key"] = torch.from_numpy(keys.reshape(-1).view(np.int64)).to(kit.device)
    return kit.task.prepare(batch, training)


def sample_batch(kit: Kit, rows: Rows, index: np.ndarray) -> Batch:
    """Some rows, for trying a model out."""
    return prepared(kit, rows.take(index), index.astype(np.uint64), training=True)


def _steps_at_once(kit: Kit, request: Score, clients: int) -> int:
    rows = request.tables[0]
    if rows.lengths is not None or rows.lazy:  # padding should follow each batch, and prefetching overlap each step
        return 1
    if rows not in _row_bytes:
        _row_bytes[rows] = sum(column.nbytes for column in rows.take(np.zeros(1, np.int64)).values())
    budget = CHUNK_BYTES.get(kit.device.type, ACCELERATOR_CHUNK_BYTES)
    return max(1, budget // (_row_bytes[rows] * clients * request.plan.batches.shape[1]))


def _gather(tables: np.ndarray, index: np.ndarray) -> Batch:
    distinct = dict.fromkeys(tables)
    if len(distinct) == 1:
        return tables[0].take(index.reshape(-1))
    places = np.arange(index.size).reshape(index.shape)
    users = [tables == tables_of(table, 1) for table in distinct]
    parts = [table.take(index[:, using].reshape(-1)) for table, using in zip(distinct, users, strict=True)]
    order = torch.from_numpy(np.argsort(np.concatenate([places[:, using].reshape(-1) for using in users])))
    return {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}


def tables_of(rows: Rows, clients: int) -> np.ndarray:
    tables = np.empty(clients, object)
    tables.fill(rows)
    return tables


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item in a thread while this one is used."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
