"""A model is stacked only after a trial in which the stacked form gives what the module itself gives."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fl_experiments.core.layout import Model
from fl_experiments.data.rows import Batch
from fl_experiments.engines.loop.copies import Generators
from fl_experiments.engines.loop.engine import batch_norm_guarded
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.engine import run_task
from fl_experiments.engines.stacked.layers import Mode
from fl_experiments.engines.stacked.program import Program, mapped, traced
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

TRIAL_ROWS = 8
"""Four for the first client, three for the second, and one of padding."""


class Unstackable(Exception):
    pass


def proven_programs(context: TrainingContext, batch: Batch) -> tuple[Program, Program]:
    """For training and for scoring: on stacked layers if possible, else through vmap."""
    ways: list[Callable[[bool], Program]] = [lambda training: _traced(context, training), lambda _: mapped(context)]
    for way in ways:
        try:
            with _module_restored(context), warnings.catch_warnings():
                warnings.filterwarnings("error", ".*performance drop")  # vmap would loop over the clients itself
                start = context.layout.read()
                programs = way(True), way(False)
                for program, training in zip(programs, (True, False), strict=True):
                    _check_layers(program)
                    _compare(context, program, batch, start, training)
            return programs
        except Exception as error:  # a user's forward may raise anything on a proxy or a batched tensor
            reason = str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__
            log.debug("A way to stack the model failed", exc_info=True)
    raise Unstackable(f"the model runs neither on stacked layers nor through vmap ({reason})")


@contextmanager
def _module_restored(context: TrainingContext) -> Iterator[None]:
    """A `forward` may store what it computes, and in a trial that is a proxy or a batched tensor."""
    start = context.layout.read()
    held = [(each, dict(each)) for layer in context.module.modules() for each in (vars(layer), layer._buffers)]
    try:
        yield
    finally:
        for attributes, before in held:
            attributes.clear()
            attributes.update(before)
        context.layout.write(start)


def _traced(context: TrainingContext, training: bool) -> Program:
    generators, program = Generators(), traced(context, training)
    if generators.have_moved():
        raise Unstackable("a trace would fix the model's random draws")
    return program


def _check_layers(program: Program) -> None:
    """These could pass a trial by luck, and go wrong later under `vmap`."""
    for op in program.ops:
        for layer in op.layer.modules() if op.layer is not None and op.rule is None else ():
            if isinstance(layer, _BatchNorm):
                raise Unstackable("padding would enter BatchNorm's statistics")
            if getattr(layer, "padding_idx", None) is not None or getattr(layer, "max_norm", None):
                raise Unstackable("vmap mistreats an embedding's padding_idx and max_norm")


def _compare(context: TrainingContext, program: Program, batch: Batch, start: Model, training: bool) -> None:
    """Two clients with different weights must each get the module's own losses, gradients and buffers."""
    layout = context.layout
    models = Model(torch.stack([start.weights, start.weights * 0.9 + 0.001]), start.buffers.repeat(2, 1))
    losses, gradients, buffers = _run(context, program, models, batch, training)
    repadded = {name: column[[*range(TRIAL_ROWS - 1), TRIAL_ROWS - 2]] for name, column in batch.items()}
    _require_close(
        _run(context, program, models, repadded, training)[0], losses, 1e-6, "the rows of a batch affect each other"
    )

    # Dropout masks differ between the engines, and with them everything but the buffers of other layers.
    dropping = training and any(op.rule is layers.dropout for op in program.ops)
    normalising = layout.within(
        [layer for layer in context.module.modules() if isinstance(layer, _BatchNorm) and dropping]
    )
    compared = ~layout.buffers.mask(normalising)
    for client, rows in enumerate((slice(0, TRIAL_ROWS // 2), slice(TRIAL_ROWS // 2, TRIAL_ROWS - 1))):
        layout.write(Model(models.weights[client], models.buffers[client]))
        own = {name: column[rows] for name, column in batch.items()}
        with batch_norm_guarded(context.module):
            expected = context.task.training_loss(context.task.forward(context.module.train(training), own), own).total
        _require_close(buffers[client, compared], layout.read().buffers[compared], 0.01, "its buffers differ")
        if not dropping:
            found = torch.autograd.grad(expected.sum(), layout.weights.tensors, materialize_grads=True)
            _require_close(losses[rows], expected, 0.01, "its output differs")
            # Loosely, since BatchNorm on few rows magnifies rounding. A gradient that is cut off still shows.
            scale = 1e-3 * max(float(each.to_dense().norm()) for each in found)
            for ours, theirs in zip(gradients, found, strict=True):
                _require_close(ours[client], theirs.to_dense(), 0.2, "its gradients differ", scale)


def _run(
    context: TrainingContext, program: Program, models: Model, batch: Batch, training: bool
) -> tuple[Tensor, tuple[Tensor, ...], Tensor]:
    layout = context.layout
    tensors = {name: tensor.clone() for name, tensor in layout.named(models).items()}
    leaves = [tensors[name].requires_grad_() for name in layout.weights.names]
    real = torch.arange(TRIAL_ROWS, device=context.device).view(2, -1) < TRIAL_ROWS - 1
    output = run_task(
        context, program, program.bind(tensors, 2), Mode(training, real, batch["key"].view(2, -1)), batch, 2
    )
    if any(len(column) != TRIAL_ROWS for column in context.task.measure(output, batch).values()):
        raise Unstackable("the task measures more than one value for a row")
    losses = context.task.training_loss(output, batch).total[:-1]
    gradients = torch.autograd.grad(losses.sum(), leaves, materialize_grads=True)
    return losses.detach(), gradients, layout.buffers.join([tensors[name] for name in layout.buffers.names], 2)


def _require_close(ours: Tensor, theirs: Tensor, share: float, reason: str, slack: float = 0.0) -> None:
    if (ours - theirs).norm() > share * theirs.norm() + slack:  # NaN passes, and is reported by the first round
        raise Unstackable(reason)
