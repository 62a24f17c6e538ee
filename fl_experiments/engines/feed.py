"""Turns a plan into tensors, many steps at a time, so that a step itself moves nothing to the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import starmap
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fl_experiments.core import randomness
from fl_experiments.core.mixup import mixed_batch
from fl_experiments.core.plan import PADDING
from fl_experiments.core.requests import Fit, Request, tables_of
from fl_experiments.core.transfer import to_device
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.draws import keyed_draws
from fl_experiments.tasks.task import Task

CPU_CHUNK_BYTES = 8 << 20
ACCELERATOR_CHUNK_BYTES = 256 << 20
ROWS_WORTH_A_CHUNK = 128
"""A step that is this many rows narrower or wider, as at the end of an epoch, begins a new chunk to spare padding."""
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
    """True for real rows and False for padding. None if there is no padding."""

    @property
    def clients(self) -> int:
        return self.rows.shape[1]


def chunks(
    context: TrainingContext, request: Request, keyed: bool = False, rows_worth_a_chunk: int = ROWS_WORTH_A_CHUNK
) -> Iterator[Chunk]:
    """The request's steps in order. Its clients must be sorted by falling step count: the active ones come first.

    The task prepares a whole chunk at once, so it must be known to treat each row by itself and to draw nothing.
    """
    for steps, rows, index, read in prefetch(request.tables[0], _read_chunks(context, request, rows_worth_a_chunk)):
        keys = _row_keys(request, steps, index) if keyed or context.task.random else None
        batch = prepared_by_task(context.task, batch_on_device(context, read, keys), isinstance(request, Fit))
        batch = _with_mixup(context, request, batch, keys, rows)
        real = None if index is rows else to_device(rows != PADDING, context.device)
        yield Chunk({name: column.unflatten(0, rows.shape) for name, column in batch.items()}, rows, real)


def batches(context: TrainingContext, request: Request, keyed: bool = False) -> Iterator[tuple[Batch, np.ndarray]]:
    """The batches of a request for one client, without padding rows, and their row numbers."""
    if request.tables[0].lengths is None and context.task.is_built_in:
        return (batch for chunk in chunks(context, request, keyed) for batch in _batches_of(chunk))
    return _single_batches(context, request, keyed)


def _read_chunks(
    context: TrainingContext, request: Request, rows_worth_a_chunk: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, Batch]]:
    """Each chunk's step numbers, its rows with PADDING, the same with padding replaced, and those rows as stored."""
    plan = request.plan
    step = 0
    while step < plan.steps[0]:
        active = int(np.count_nonzero(plan.steps > step))
        stop = min(plan.steps[active - 1], step + _steps_at_once(context, request, active))
        steps = np.arange(step, stop)[:, None]
        rows = index = plan.batches[plan.first[:active] + steps]
        if rows[..., -1].min() == PADDING:
            widths = (rows != PADDING).sum(2).max(1)
            far = np.flatnonzero(abs(widths - widths[0]) * active >= rows_worth_a_chunk)
            if len(far):  # the chunk ends before the first step of a very different width
                stop = step + far[0]
                steps = steps[: far[0]]
                rows = rows[: far[0]]
                widths = widths[: far[0]]
            rows = index = rows[..., : max(widths.max(), 1)]
            padding = rows == PADDING
            if padding.any():
                index = np.where(padding, rows[..., :1].clip(min=0), rows)  # a Poisson batch may be empty
        keys = None
        if reads_at_random(request):
            keys = _row_keys(request, steps, index)
            keys = np.where(rows == PADDING, keys[..., :1], keys)
        yield steps, rows, index, gather_rows(request.tables[:active], index, keys)
        step = stop


def reads_at_random(request: Request) -> bool:
    """Whether the request's rows are drawn anew in each step, so that no value of theirs can be kept."""
    return isinstance(request, Fit) and any(table.random for table in set(request.tables))


def _batches_of(chunk: Chunk) -> Iterator[tuple[Batch, np.ndarray]]:
    columns = [column[:, 0].unbind() for column in chunk.batch.values()]
    for rows, *values in zip(chunk.rows[:, 0], *columns, strict=True):
        if rows[-1] == PADDING:
            rows = rows[rows != PADDING]
            values = [column[: len(rows)] for column in values]
        yield dict(zip(chunk.batch, values, strict=True)), rows


def _single_batches(context: TrainingContext, request: Request, keyed: bool) -> Iterator[tuple[Batch, np.ndarray]]:
    """One batch at a time: sequences are padded only to their own longest, and a user's task may mix the rows."""
    in_a_step = request.batches_per_step if isinstance(request, Fit) else 1
    table = request.tables[0]
    planned = (rows[rows != PADDING] for rows in request.plan.of(0))

    def read_step(step: int, rows: np.ndarray) -> tuple[np.ndarray, Batch]:
        keys = _row_keys(request, step, rows[None, None]) if reads_at_random(request) else None
        return rows, _read(table, rows, keys)

    for step, (rows, read) in enumerate(prefetch(table, starmap(read_step, enumerate(planned)))):
        keys = _row_keys(request, step, rows[None, None]) if keyed or context.task.random else None
        batch = prepared(context, read, keys, isinstance(request, Fit), in_a_step)
        yield _with_mixup(context, request, batch, keys, rows), rows


def _with_mixup(
    context: TrainingContext, request: Request, batch: Batch, keys: np.ndarray | None, rows: np.ndarray
) -> Batch:
    """Mixup is not left to the task, which cannot tell where one client's labelled batch ends and what is padding."""
    if not context.task.mixup or not isinstance(request, Fit) or keys is None or "y" not in batch:
        return batch
    return mixed_batch(batch, keys.reshape(rows.shape), rows != PADDING, context.task.mixup, request.batches_per_step)


def _row_keys(request: Request, steps: np.ndarray | int, index: np.ndarray) -> np.ndarray:
    """Each row's random key, for an index of steps × clients × width. In scoring it depends only on the row."""
    if not isinstance(request, Fit):
        return randomness.mix(0, index)
    step_keys = randomness.mix(request.keys[: index.shape[1]], steps)
    return randomness.mix(step_keys[..., None], np.arange(index.shape[2]))


def prepared(context: TrainingContext, batch: Batch, keys: np.ndarray | None, training: bool, parts: int = 1) -> Batch:
    """Rows on the model's device, in its float type, and augmented.

    With n `parts`, every n-th row belongs to the same one. A user's own `prepare` gets each part by itself, and its
    draws are keyed by the part's first row.
    """
    task = context.task
    batch = batch_on_device(context, batch, keys)
    if task.is_built_in or keys is None:
        return task.prepare(batch, training)
    if not task.overrides("prepare"):
        parts = 1
    results = []
    for number, key in enumerate(keys.reshape(-1)[:parts].tolist()):
        part = {name: column[number::parts].contiguous() for name, column in batch.items()}
        with keyed_draws(task, context.device, context.seed, "prepare", key):
            results.append(prepared_by_task(task, part, training))
    if len(results) == 1:
        return results[0]
    if len({frozenset((name, column.shape) for name, column in part.items()) for part in results}) > 1:
        raise InputError(
            f"This run joins several results of {type(task).__name__}.prepare in a step, but they differ in their "
            "columns or shapes. Return the same ones for every batch."
        )
    return {name: torch.stack([part[name] for part in results], 1).flatten(0, 1) for name in results[0]}


def batch_on_device(context: TrainingContext, batch: Batch, keys: np.ndarray | None) -> Batch:
    """Rows on the model's device and in its float type, with any keys as the column `key`."""
    batch = {
        name: to_device(column, context.device, context.dtype if column.is_floating_point() else None)
        for name, column in batch.items()
    }
    if keys is not None:
        batch["key"] = to_device(keys.reshape(-1).view(np.int64), context.device)
    return batch


def prepared_by_task(task: Task, batch: Batch, training: bool) -> Batch:
    """`task.prepare`. A user's own must keep the rows, since they are counted, scored and clipped one by one."""
    if task.is_built_in:
        return task.prepare(batch, training)
    rows = len(batch["x"])
    keys = {"key": batch["key"]} if "key" in batch else {}  # dropout and the algorithms draw from them too
    result = task.prepare(batch, training)
    if not isinstance(result, dict) or "x" not in result:
        raise InputError(f"{type(task).__name__}.prepare must return the batch: a dict with the column 'x'.")
    for name, column in result.items():
        if not isinstance(column, Tensor) or column.shape[:1] != (rows,):
            raise InputError(
                f"{type(task).__name__}.prepare got {rows} rows, but its '{name}' is no tensor with an entry for "
                "each. Keep the number of rows, and repeat a single value for all of them, as with torch.full."
            )
    return keys | result


def sample_batch(context: TrainingContext, rows: Rows, index: np.ndarray) -> Batch:
    """The rows with these numbers, prepared as for training. It serves to try a model out."""
    return prepared(context, rows.take(index), index.astype(np.uint64), training=True)


def cloned(batch: Batch) -> Batch:
    """A copy for a model that may change its input in place."""
    return {name: column.clone() for name, column in batch.items()}


def _steps_at_once(context: TrainingContext, request: Request, clients: int) -> int:
    rows = request.tables[0]
    if rows.lazy or rows.lengths is not None:  # prefetching should overlap each step, and each has its own length
        return 1
    if rows not in _row_bytes:
        _row_bytes[rows] = sum(column.nbytes for column in rows.take(np.zeros(1, np.int64)).values())
    budget = CPU_CHUNK_BYTES if context.device.type == "cpu" else ACCELERATOR_CHUNK_BYTES
    return max(1, budget // (_row_bytes[rows] * clients * request.plan.batches.shape[1]))


def _read(table: Rows, index: np.ndarray, keys: np.ndarray | None) -> Batch:
    return table.take(index.reshape(-1)) if keys is None else table.draw(index.reshape(-1), keys.reshape(-1))


def gather_rows(tables: np.ndarray, index: np.ndarray, keys: np.ndarray | None = None) -> Batch:
    """The rows of an index of steps × clients × width, each from its client's table, and drawn by any `keys`."""
    distinct = dict.fromkeys(tables)
    if len(distinct) == 1:
        return _read(tables[0], index, keys)
    places = np.arange(index.size).reshape(index.shape)
    users = [tables == tables_of(table, 1) for table in distinct]
    parts = [
        _read(table, index[:, using], None if keys is None else keys[:, using])
        for table, using in zip(distinct, users, strict=True)
    ]
    order = np.argsort(np.concatenate([places[:, using].reshape(-1) for using in users]))
    columns = {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: column[to_device(order, column.device)] for name, column in columns.items()}


def _concatenate(columns: list[Tensor]) -> Tensor:
    """The rows of all the columns. Sequences are padded to the longest."""
    if len({column.shape[1:] for column in columns}) == 1:
        return torch.cat(columns)
    return pad_sequence([row for column in columns for row in column], batch_first=True)


def prefetch(source: Rows, items: Iterator[Item]) -> Iterator[Item]:
    """Where the source reads from disk, make the next item in a thread while this one is used.

    Making an item must not touch the device, since MPS cannot be used from two threads.
    """
    if not source.lazy:
        yield from items
        return
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(next, items, None)
        while (item := future.result()) is not None:
            future = thread.submit(next, items, None)
            yield item
