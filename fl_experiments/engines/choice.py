"""Makes the engine that the config asks for. A model is stacked only after a trial in which both engines agree."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_experiments.data.rows import Batch, Rows
from fl_experiments.engines import fused, layers, stacked_optimizers
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.kit import Kit
from fl_experiments.engines.layers import Mode
from fl_experiments.engines.layout import Model
from fl_experiments.engines.loop import LoopEngine
from fl_experiments.engines.program import Program, mapped, traced
from fl_experiments.engines.requests import Engine
from fl_experiments.engines.stacked import StackedEngine, run_task
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

CPU_BLOCK_BYTES = 8 << 20
"""Weights and activations of a block that still stay in the cache."""
CPU_STACKING_LIMIT = 100_000_000
"""Multiply-adds in a client's forward pass beyond which a CPU is kept busy by one client alone."""
LARGEST_BLOCK = 2048


class Unstackable(Exception):
    pass


def loop(kit: Kit, rows: Rows, sample: np.ndarray, block: int | None = None) -> Engine:
    log.info("Engine: loop, as configured")
    return LoopEngine(kit, block)


def stacked(kit: Kit, rows: Rows, sample: np.ndarray, block: int | None = None) -> Engine:
    try:
        return _stacked(kit, rows, sample, block, only_if_faster=False)
    except Unstackable as reason:
        raise InputError(f"engine=stacked cannot run this: {reason}. Use engine=auto or engine=loop.") from reason


def auto(kit: Kit, rows: Rows, sample: np.ndarray, block: int | None = None) -> Engine:
    """`sample` holds the numbers of about one batch of training rows."""
    try:
        return _stacked(kit, rows, sample, block, only_if_faster=True)
    except Unstackable as reason:
        log.info("Engine: loop, because %s", reason)
        return LoopEngine(kit, block)


def _stacked(kit: Kit, rows: Rows, sample: np.ndarray, block: int | None, only_if_faster: bool) -> Engine:
    if kit.task.spec.sequential:
        raise Unstackable("sequence models have no stacked form")
    if not stacked_optimizers.supports(kit.optimizer):
        raise Unstackable("only SGD, Adam and AdamW (without maximize) are stacked")
    if any(layer._backward_hooks or layer._backward_pre_hooks for layer in kit.module.modules()):
        raise Unstackable("the model has backward hooks")
    batch = sample_batch(kit, rows, np.resize(sample, 6))
    products, activations = (len(sample) * count for count in cost_per_row(kit, batch))
    footprint = (kit.layout.weights.size + activations) * kit.dtype.itemsize
    if kit.device.type == "cpu":
        fitting = CPU_BLOCK_BYTES // footprint
        if only_if_faster and (products > CPU_STACKING_LIMIT or fitting < 2):
            raise Unstackable("one client's step is large enough to keep a CPU busy")
    else:
        total = (
            torch.cuda.mem_get_info(kit.device)[0] if kit.device.type == "cuda" else torch.mps.recommended_max_memory()
        )
        fitting = total // (16 * footprint)  # room for gradients, optimizer state, uploads and teachers
        if only_if_faster and fitting < 2:
            raise Unstackable("two clients do not fit the device's memory")

    start = kit.layout.read()
    try:
        training, scoring = _programs(kit, batch, start)
    finally:
        kit.layout.write(start)
    engine = StackedEngine(kit, training, scoring, block or int(np.clip(fitting, 2, LARGEST_BLOCK)))
    obstacle = fused.obstacle(kit, training)
    path = "with the fused SGD step" if obstacle is None else f"with the general step, because {obstacle}"
    log.info("Engine: stacked, up to %d clients at once, %s", engine.block, path)
    return engine


@torch.no_grad()
def cost_per_row(kit: Kit, batch: Batch) -> tuple[int, int]:
    """Roughly the multiply-adds of a row's forward pass, and the values that it leaves for the backward pass."""
    products, activations = 0, 0

    def count(layer: nn.Module, _: object, output: object) -> None:
        nonlocal products, activations
        weight = getattr(layer, "weight", None)
        if isinstance(output, Tensor):
            activations += output.numel()
            if isinstance(weight, Tensor) and weight.dim() > 1 and not isinstance(layer, nn.Embedding):
                products += output.numel() * weight[0].numel()

    hooks = [layer.register_forward_hook(count) for layer in kit.module.modules() if not any(layer.children())]
    try:
        kit.task.forward(kit.module.eval(), batch)
    finally:
        for hook in hooks:
            hook.remove()
    return products // len(batch["x"]), activations // len(batch["x"])


def _programs(kit: Kit, batch: Batch, start: Model) -> tuple[Program, Program]:
    ways: list[Callable[[], tuple[Program, Program]]] = [
        lambda: (traced(kit, training=True), traced(kit, training=False)),
        lambda: (mapped(kit), mapped(kit)),
    ]
    for way in ways:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*performance drop")  # vmap would loop over the clients itself
                programs = way()
                for program, training in zip(programs, (True, False), strict=True):
                    _check_layers(program)
                    _compare(kit, program, batch, start, training)
            return programs
        except Exception as error:  # a user's forward may raise anything on a proxy or a batched tensor
            reason = str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__
            log.debug("A way to stack the model failed", exc_info=True)
    raise Unstackable(f"the model runs neither on stacked layers nor through vmap ({reason})")


def _check_layers(program: Program) -> None:
    """These would pass a trial by luck, and go wrong later under `vmap`."""
    for op in program.ops:
        for layer in op.layer.modules() if op.layer is not None and op.rule is None else ():
            if isinstance(layer, _BatchNorm):
                raise Unstackable("padding would enter BatchNorm's statistics")
            if getattr(layer, "padding_idx", None) is not None or getattr(layer, "max_norm", None):
                raise Unstackable("vmap mistreats an embedding's padding_idx and max_norm")


def _compare(kit: Kit, program: Program, batch: Batch, start: Model, training: bool) -> None:
    """Two clients with different weights, one with a padded batch, must each get what the module itself gives."""
    layout = kit.layout
    models = Model(torch.stack([start.weights, start.weights * 0.9 + 0.001]), start.buffers.repeat(2, 1))
    tensors = {name: tensor.clone() for name, tensor in layout.named(models).items()}
    real = torch.tensor([[True, True, True], [True, True, False]], device=kit.device)
    mode = Mode(training, real, batch["key"].view(2, 3))
    with torch.no_grad():
        output = run_task(kit, program, program.bind(tensors, 2), mode, batch, 2)
        if not training and any(len(column) != 6 for column in kit.task.measure(output, batch).values()):
            raise Unstackable("the task measures more than one value for a row")
        if training and any(op.rule is layers.dropout for op in program.ops):
            return  # the masks differ, so only eval mode can be compared
        losses = kit.task.loss(output, batch).total
        for client, rows in enumerate((slice(0, 3), slice(3, 5))):
            layout.write(replace(models, weights=models.weights[client], buffers=models.buffers[client]))
            own = {name: column[rows] for name, column in batch.items()}
            expected = kit.task.loss(kit.task.forward(kit.module.train(training), own), own).total
            buffers = layout.buffers.join([tensors[name][client] for name in layout.buffers.names])
            for ours, theirs in ((losses[rows], expected), (buffers, layout.read().buffers)):
                if not torch.allclose(ours, theirs, rtol=2e-2, atol=1e-3):
                    raise Unstackable("its result depends on the other rows of a batch, or on hidden state")
