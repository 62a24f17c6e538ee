"""Decides whether a user's own task may get many clients' rows as one batch. In doubt, it may not.

The stacked engine hands a task the rows of many clients and steps at once, with padding, and on several threads. So
the task must be a plain function that treats each row by itself, and it must draw nothing.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.engines.feed import cloned
from fl_experiments.engines.stacked.safety import MOST_ROWS, Unstackable
from fl_experiments.engines.task_trial import are_close, raw_batch, results_of, with_other_neighbours
from fl_experiments.models.state import HiddenState, left_unchanged, reachable
from fl_experiments.models.structure import backward_nodes, tensors_in
from fl_experiments.tasks.context import TrainingContext

_MIXES_ROWS = "in the task, the rows of a batch affect each other"
_READ_NO_VALUES = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point", "is_contiguous"}


def require_safe_task(context: TrainingContext, rows: Rows, sample: np.ndarray) -> None:
    """Watch the task at work on the sample's rows, and raise Unstackable unless it is safe to stack."""
    holder = context.task.as_module()
    module = context.module
    parts = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    if any(id(value) in parts for _, value in reachable(holder)):
        raise Unstackable("the task holds the model, which has only one client's weights at a time")
    if name := HiddenState(holder).unknown:
        raise Unstackable(f"the task holds '{name}', a random generator or another object whose state is hidden")
    # The batch gets a size that divides no other axis, so that the axis of the rows can be told by its length.
    sizes = [*context.task.spec.shape, context.task.spec.outputs]
    count = next((prime for prime in (11, 13, 17, 19, 23) if all(size % prime for size in sizes)), 29)
    raw = raw_batch(context, rows, np.resize(sample, count))
    with left_unchanged(module), left_unchanged(holder) as state:
        module.eval()  # the model has a proof of its own, which knows BatchNorm and dropout
        for training in (True, False):
            _require_separate_rows(context, raw, training, len(sample))
        if name := state.changed():
            raise Unstackable(f"the task changes '{name}' (all clients share that, and no checkpoint holds it)")


def _require_separate_rows(context: TrainingContext, raw: Batch, training: bool, batch_size: int) -> None:
    count = len(raw["x"])
    results, steps = _run_watched(context, raw, training)
    if any(each.shape[:1] != (count,) for each in results):
        raise Unstackable("the task measures or computes something other than one entry for each row")
    if any(isinstance(node, BackwardCFunction) for node in backward_nodes(results)):
        raise Unstackable("the task or the model defines a backward pass of its own")

    # No value on the way may change with the other rows, also if the result does not use that value yet.
    for row in (1, count - 2):
        _, others = _run_watched(context, with_other_neighbours(context.task, raw, row), training)
        if len(steps) != len(others) or not all(map(partial(_same_in_row, row, count), steps, others)):
            raise Unstackable(_MIXES_ROWS)

    # Nor may a row's results depend on its place in the batch, or on the batch's size.
    for size in {2, int(np.clip(batch_size, 2, MOST_ROWS)), 6 * count}:
        places = torch.arange(size, device=context.device).flip(0) % count
        moved, _ = _run_watched(context, {name: column[places] for name, column in raw.items()}, training)
        if not are_close(moved, [each[places] for each in results]):
            raise Unstackable(_MIXES_ROWS)


def _run_watched(context: TrainingContext, raw: Batch, training: bool) -> tuple[list[Tensor], list[Tensor]]:
    """The task's results, and each value that it has computed from the batch on the way."""
    batch = cloned(raw)
    generators = GlobalGenerators()
    watcher = _TaskWatcher(batch)

    def model(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            before = GlobalGenerators()
            output = context.module(*args, **kwargs)
            before.restore()
            watcher.follow(tensors_in(output))
        return output

    with watcher:
        results = results_of(context.task, model, batch, training)
    if generators.have_moved():
        raise Unstackable("the task draws random numbers")
    return results, watcher.values


def _same_in_row(row: int, count: int, first: Tensor, second: Tensor) -> bool:
    """Whether two values agree in the part that belongs to one of `count` rows, along any axis that could be theirs."""
    axes = [axis for axis, size in enumerate(first.shape) if size % count == 0]
    return first.shape == second.shape and any(
        are_close([first.chunk(count, axis)[row]], [second.chunk(count, axis)[row]]) for axis in axes
    )


class _TaskWatcher(TorchFunctionMode):
    """Follows all that is computed from a batch, and raises Unstackable where that loses the axis of the rows."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.rows = len(batch["x"])
        self.followed = {id(column): column for column in batch.values()}  # held, so that no id is used again
        self.values: list[Tensor] = []

    def follow(self, tensors: list[Tensor]) -> None:
        """Note tensors that come from the batch."""
        for tensor in tensors:
            if not any(size % self.rows == 0 for size in tensor.shape):
                raise Unstackable(_MIXES_ROWS)
            self.followed[id(tensor)] = tensor
            self.values.append(tensor.detach().clone())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        result = func(*args, **kwargs or {})
        read = tensors_in((args, kwargs))
        if name.startswith("new_") or "empty" in name:  # these take only a type and a device from a tensor
            read = []
        elif name in ("to", "type_as"):
            read = read[:1]
        if any(id(tensor) in self.followed for tensor in read):
            written = tensors_in(args[0] if name == "__setitem__" else result)
            if not written and name not in _READ_NO_VALUES:  # Python could then act on what no trial has shown
                raise Unstackable(f"the task takes a batch's values out of torch, by {name}")
            self.follow(written)
        return result
