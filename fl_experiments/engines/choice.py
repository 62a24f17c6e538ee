"""Makes the engine that the config asks for, and sizes its blocks."""

import logging
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.core.requests import Engine
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.engines.loop.threaded import ThreadedLoop
from fl_experiments.engines.stacked import optimizers
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.engines.stacked.safety import Unstackable
from fl_experiments.engines.stacked.trial import proven_programs
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

CPU_BLOCK_BYTES = 24 << 20
"""Weights and activations of a block that still stay in the last cache, and in the memory that the allocator keeps."""
CPU_STACKING_LIMIT = 100_000_000
"""Multiply-adds in a client's forward pass beyond which a CPU is kept busy by one client alone."""
LARGEST_BLOCK = 2048
THREADED_PRODUCTS = 10_000_000
"""Multiply-adds in a forward pass below which clients on several threads only wait for Python's lock."""
THREADED_BYTES = 128 << 20
"""Weights and activations of a client up to which a few clients at once need little more memory than one."""


@dataclass(frozen=True, eq=False)
class Workload:
    """What one client's step is like."""

    rows: Rows
    sample: np.ndarray
    """The numbers of about one batch of training rows."""
    products: int
    """The multiply-adds of its forward pass."""
    footprint: int
    """The bytes of its weights and activations."""


def loop(context: TrainingContext, workload: Workload, block: int | None = None) -> Engine:
    """The reference engine."""
    log.info("Engine: loop, as configured")
    return LoopEngine(context, block)


def stacked(context: TrainingContext, workload: Workload, block: int | None = None) -> Engine:
    """The stacked engine, or a refusal with the reason."""
    try:
        return _stacked(context, workload, block, only_if_faster=False)
    except Unstackable as reason:
        raise InputError(f"engine=stacked cannot run this: {reason}. Use engine=auto or engine=loop.") from reason


def auto(context: TrainingContext, workload: Workload, block: int | None = None) -> Engine:
    """The stacked engine where that is safe and faster, and else the loop engine."""
    try:
        return _stacked(context, workload, block, only_if_faster=True)
    except Unstackable as reason:
        log.info("Engine: loop, because %s", reason)
    middling = workload.products >= THREADED_PRODUCTS and workload.footprint <= THREADED_BYTES
    return ThreadedLoop(context, block) if middling and context.device.type == "cpu" else LoopEngine(context, block)


def _stacked(context: TrainingContext, workload: Workload, block: int | None, only_if_faster: bool) -> Engine:
    if context.task.spec.sequential:
        raise Unstackable("sequence models have no stacked form")
    if not optimizers.supports(context.optimizer):
        raise Unstackable("only SGD, Adam and AdamW (without maximize) are stacked")
    if context.device.type == "cpu":
        fitting = CPU_BLOCK_BYTES // workload.footprint
        if only_if_faster and (workload.products > CPU_STACKING_LIMIT or fitting < 2):
            raise Unstackable("one client's step is large enough to keep a CPU busy")
    else:  # with room for gradients, optimizer state, uploads and teachers
        fitting = _free_bytes(context.device) // (16 * workload.footprint)
        if only_if_faster and fitting < 2:
            raise Unstackable("two clients do not fit the device's memory")

    training, scoring = proven_programs(context, workload.rows, workload.sample)
    engine = StackedEngine(context, training, scoring, block or int(np.clip(fitting, 2, LARGEST_BLOCK)))
    log.info("Engine: stacked, up to %d clients at once%s", engine.block, ", through vmap" * (training.path == "vmap"))
    return engine


@cache
def _free_bytes(device: torch.device) -> int:
    """Read once, since the jobs of a sweep merge only if their blocks are equal."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else torch.mps.recommended_max_memory()


@torch.no_grad()
def measure_workload(context: TrainingContext, rows: Rows, sample: np.ndarray) -> Workload:
    """Estimate a step on the sample from a forward pass on two of its rows."""
    products, activations = 0, 0

    def count(layer: nn.Module, _: object, output: object) -> None:
        nonlocal products, activations
        weight = getattr(layer, "weight", None)
        if isinstance(layer, nn.RNNBase) and isinstance(output, tuple) and isinstance(steps := output[0], Tensor):
            products += steps[..., 0].numel() * sum(each.numel() for each in layer.parameters())
        elif isinstance(output, Tensor):
            activations += output.numel()
            if isinstance(weight, Tensor) and weight.dim() > 1 and not isinstance(layer, nn.Embedding):
                products += output.numel() * weight[0].numel()

    innermost = [layer for layer in context.module.modules() if not any(layer.children())]
    hooks = [layer.register_forward_hook(count) for layer in innermost if not isinstance(layer, torch.jit.ScriptModule)]
    try:
        context.module.eval()
        context.task.forward(context.module, sample_batch(context, rows, np.resize(sample, 2)))
    finally:
        for hook in hooks:
            hook.remove()
    values = context.layout.weights.size + len(sample) * (activations // 2)
    return Workload(rows, sample, len(sample) * (products // 2), values * context.dtype.itemsize)
