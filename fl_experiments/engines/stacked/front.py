"""A model's front is its first layers. If they are frozen, their value for each row is computed once and kept."""

import threading
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.device_memory import Share, budget, has_own_memory
from fl_experiments.core.loss import Batch
from fl_experiments.core.requests import Request
from fl_experiments.core.transfer import to_device
from fl_experiments.data.rows import Rows, TensorRows
from fl_experiments.engines.feed import prepared, reads_at_random
from fl_experiments.engines.machine import with_threads
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.layers import Mode
from fl_experiments.engines.stacked.program import Program
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.task import Task

MOST_BYTES = 2 << 30
"""The most bytes of values that are kept for one table of rows in the host's memory."""
ROWS_AT_ONCE = 32
"""The front always computes this many rows at once. Other sizes could round differently, and change a resumed run."""
SomeRequest = TypeVar("SomeRequest", bound=Request)


def front_length(context: TrainingContext, program: Program) -> int:
    """The number of operations in the longest front that is frozen and hands on a single value, or 0."""
    task = context.task
    trainable = set(context.layout.weights.names)
    reads_rows_unchanged = (
        type(task).prepare is Task.prepare and type(task).forward is Task.forward and task.crop is None
    )
    if program.path != "layers" or not (task.is_built_in and reads_rows_unchanged):
        return 0
    cuts = []
    has_weights = False
    for count, op in enumerate(program.ops[:-1], start=1):
        varies = op.may_draw or (op.rule is layers.batch_norm and "weight" not in op.tensors)
        if (varies and program.training) or not trainable.isdisjoint(op.tensors.values()):
            break
        has_weights |= op.layer is not None and bool(op.tensors)
        is_bypassed = any(position < count for later in program.ops[count:] for position in later.inputs)
        if has_weights and op.rule and not is_bypassed:
            cuts.append(count)
    return next((cut for cut in reversed(cuts) if _gives_rows(context, program.with_ops(program.ops[:cut]))), 0)


@torch.no_grad()
def _gives_rows(context: TrainingContext, front: Program) -> bool:
    """Whether the value has one entry for each row. A model may fold time or frames into that axis on the way."""
    spec = context.task.spec
    dtype = torch.long if spec.vocabulary else context.dtype
    shapes = set()
    for rows in (3, 5):
        x = torch.zeros(1, rows, *spec.shape, dtype=dtype, device=context.device)
        try:
            value = front(front.bind({}, 1), Mode(1), x)
        except (RuntimeError, ValueError, IndexError):
            return False
        shapes.add(value.shape[2:] if value.shape[:2] == (1, rows) else None)
    return len(shapes) == 1 and None not in shapes


class FrozenFront:
    """Cuts a program after its first `length` operations. `rest` is the program that takes the front's value."""

    def __init__(self, context: TrainingContext, program: Program, length: int) -> None:
        self.context = context
        self.program = program.with_ops(program.ops[:length])
        later = [replace(op, inputs=tuple(each - length for each in op.inputs)) for op in program.ops[length:]]
        self.rest = program.with_ops(later)
        read = {name for op in self.program.ops for name in op.tensors.values()}
        self.buffer_names = [name for name in context.layout.buffers.names if name in read]
        self.buffers: dict[str, Tensor] = {}
        self.tables: dict[Rows, _FrontRows] = {}
        self.lock = threading.Lock()

    def apply_to(self, request: SomeRequest) -> SomeRequest | None:
        """The request with the front's values in place of `x`. None if they cannot be kept for its clients."""
        if reads_at_random(request):
            return None
        named = self.context.layout.named(request.start) if self.buffer_names else {}
        with self.lock:
            if named and not _all_have(named, self.buffers):
                first = {name: named[name][:1].clone() for name in self.buffer_names}
                if not _all_have(named, first):
                    return None
                self.buffers = first
                self.tables = {}
            for rows in set(request.tables) - self.tables.keys():
                self.tables[rows] = _FrontRows(self, rows)
            tables = np.array([self.tables[rows] for rows in request.tables], object)
        return replace(request, tables=tables) if all(rows.fits for rows in tables) else None


def _all_have(named: dict[str, Tensor], wanted: dict[str, Tensor]) -> bool:
    """Whether all clients' tensors equal the `wanted` ones. False if none is wanted yet."""
    if not wanted:
        return False
    return bool(torch.stack([(named[name] == tensor).all() for name, tensor in wanted.items()]).all())


class _FrontRows(Rows):
    """A table whose `x` is the front's value. A row is computed when it is first asked for."""

    def __init__(self, front: FrozenFront, source: Rows) -> None:
        self.context = front.context
        self.program = front.program
        self.source = source
        self.bound = front.program.bind(front.buffers, 1)
        self.known = np.zeros(len(source), bool)
        example = self._compute(np.zeros(ROWS_AT_ONCE, np.int64))
        device = self.context.device
        room = budget(device, Share.FRONT) if has_own_memory(device) else MOST_BYTES
        self.fits = len(source) * example["x"][0].nbytes <= room
        count = len(source) if self.fits else 0
        self.kept = TensorRows({name: each.new_empty(count, *each.shape[1:]) for name, each in example.items()})

    def __len__(self) -> int:
        return len(self.source)

    def take(self, index: np.ndarray) -> Batch:
        missing = np.unique(index[~self.known[index]])
        for start in range(0, len(missing), ROWS_AT_ONCE):
            rows = missing[start : start + ROWS_AT_ONCE]
            places = to_device(rows, self.context.device)
            for name, column in self._compute(np.resize(rows, ROWS_AT_ONCE)).items():
                self.kept.columns[name][places] = column[: len(rows)]
            self.known[rows] = True
        return self.kept.take(index)

    @torch.no_grad()
    def _compute(self, rows: np.ndarray) -> Batch:
        batch = prepared(self.context, self.source.take(rows), None, training=False)
        with self.context.autocast(), with_threads(1):  # with more threads, rounding depends on a row's place
            return batch | {"x": self.program(self.bound, Mode(1), batch["x"][None])[0]}
