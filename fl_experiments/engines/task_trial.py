"""Tries a user's own task out on some rows. What no engine could train rightly is refused here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.data.rows import Batch, Rows
from fl_experiments.engines.feed import batch_on_device, cloned, prepared_by_task
from fl_experiments.engines.loop.learner import batch_norm_guarded
from fl_experiments.errors import InputError
from fl_experiments.models.state import HiddenState, left_unchanged
from fl_experiments.models.structure import tensors_in
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.draws import keyed_draws
from fl_experiments.tasks.task import Task

ATTEMPTS = 8
"""How often a task is tried with other draws, since it may act only by chance."""


def raw_batch(context: TrainingContext, rows: Rows, index: np.ndarray) -> Batch:
    """Some rows as `Task.prepare` gets them. A row that is there twice has the same key both times."""
    return batch_on_device(context, rows.take(index), index.astype(np.uint64))


def results_of(task: Task, model: Callable[..., Any], raw: Batch, training: bool) -> list[Tensor]:
    """All that a task computes from a batch: the prepared columns, the output, the loss and any measurements."""
    with torch.set_grad_enabled(training):
        batch = prepared_by_task(task, raw, training)
        output = task.forward(model, batch)
        loss = task.training_loss(output, batch) if training else task.loss(output, batch)
        measured = {} if training else task.measure(output, batch)
    return tensors_in([batch, output, loss.total, loss.denominator, dict(loss.shares), measured])


def with_other_neighbours(task: Task, raw: Batch, row: int) -> Batch:
    """The batch with other values, labels and keys in all rows but one."""
    changed = cloned(raw)
    for name, column in raw.items():
        if column.is_floating_point():
            changed[name] = 1 - column  # a probability stays one
        elif name == "key":
            changed[name] = ~column
        elif name == "y":
            changed[name] = (column + 1) % task.spec.outputs
        elif name == "x" and task.spec.vocabulary:
            changed[name] = (column + 1) % task.spec.vocabulary
        changed[name][row] = column[row]
    return changed


def are_close(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two lists of tensors are equal to rounding."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return False
    return all(map(_is_close, first, second))


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.is_floating_point():
        return torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)
    return torch.equal(first, second)


def require_repeatable(context: TrainingContext, raw: Batch) -> None:
    """Refuse a task that gives other results for the same rows and the same draws."""
    if HiddenState(context.module).unknown:  # the model itself may not repeat
        return
    for training in (True, False):
        first = _keyed_results(context, raw, training)
        if not all(are_close(first, _keyed_results(context, raw, training)) for _ in range(2)):
            raise InputError(
                f"{type(context.task).__name__} gives other results each time that it gets the same rows, so a run "
                "would depend on the order of its clients, and could not be resumed. Keep no state in the task, and "
                "draw from the global generator of torch, NumPy or Python, which is seeded for you."
            )


def require_augmentation_used(context: TrainingContext, raw: Batch) -> None:
    """Refuse a task that would silently ignore the config's `augment` keys."""
    task = context.task
    crop = context.task.crop
    if crop is not None:
        ordinary = _keyed_results(context, raw, training=True)
        task.crop = replace(crop, std=tuple(2 * each for each in crop.std or (1.0,)))
        try:
            if not are_close(ordinary, _keyed_results(context, raw, training=True)):
                return
        finally:
            task.crop = crop
    raise InputError(
        f"The augment keys have no effect, because {type(task).__name__} does not apply them. Let it take the "
        "argument crop as Task does, and begin its prepare with batch = super().prepare(batch, training). Or remove "
        "the keys."
    )


def require_rows_prepared_apart(context: TrainingContext, raw: Batch) -> None:
    """Refuse a `prepare` that mixes rows. DP-SGD hands it one at a time, so the mixing would silently do nothing."""
    task = context.task

    def first_row(batch: Batch, attempt: int) -> list[Tensor]:
        with keyed_draws(task, context.device, "trial", attempt):
            return [column[0] for column in prepared_by_task(task, cloned(batch), training=True).values()]

    other = with_other_neighbours(task, raw, 0)
    if not all(are_close(first_row(raw, attempt), first_row(other, attempt)) for attempt in range(ATTEMPTS)):
        raise InputError(
            f"privacy=example clips each row's gradient, but {type(task).__name__}.prepare mixes the rows of a batch. "
            "Prepare each row by itself, or use privacy=local."
        )


def _keyed_results(context: TrainingContext, raw: Batch, training: bool) -> list[Tensor]:
    module = context.module
    with left_unchanged(module), batch_norm_guarded(module), keyed_draws(context.task, context.device, "trial"):
        module.train(training)
        return [each.detach() for each in results_of(context.task, module, cloned(raw), training)]
