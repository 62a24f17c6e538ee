"""Whether stacking a model pays on a CPU. The answer never rests on a timing, or on the length of the run."""

from collections.abc import Callable

import psutil
from torch import nn

from fl_experiments.engines import machine
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.front import front_length
from fl_experiments.engines.stacked.layers import Unstackable
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.workload import Workload
from fl_experiments.tasks.context import TrainingContext

CPU_STACKING_LIMIT = 100_000_000
"""Multiply-adds in a client's forward pass beyond which a CPU is kept busy by one client alone."""
LSTM_LIMIT = 10_000_000
"""The same for an LSTM without the kernels, since torch has a fused one for a single client."""
MOST_USES = 128
"""If a step uses each frozen weight more often, as with more tokens, reading them is a small part of its time."""
MOST_FROZEN_BYTES = 1 << 30
"""The largest frozen base that is stacked, since the proof holds it a second time, in float64."""
CORES_FOR_A_CLIENT = 3
"""With more cores for each client, torch's threads in one client's operations beat a kernel on one core."""


def require_gain_on_cpu(
    context: TrainingContext,
    workload: Workload,
    is_large: bool,
    has_kernels: bool,
    trace: Callable[[], Program | None],
) -> None:
    """Raise Unstackable unless the stacked engine would be the faster one.

    Args:
        context: The run's model and task.
        workload: What one client's step costs.
        is_large: Whether one client's step keeps a CPU busy, or fills its cache.
        has_kernels: Whether the run may take the kernels.
        trace: Gives the model's traced program, or None if it has none.
    """
    has_lstm = any(isinstance(layer, nn.LSTM) for layer in context.module.modules())
    if has_lstm and not has_kernels and workload.recurrent_products > LSTM_LIMIT:
        raise Unstackable("without the kernels, an LSTM of this size is faster for one client at a time")
    if not is_large or _shares_a_base(context, workload):
        return
    if not _has_faster_layers(context, workload, has_kernels, trace):
        raise Unstackable("one client's step is large enough to keep a CPU busy")


def _shares_a_base(context: TrainingContext, workload: Workload) -> bool:
    """Whether a step mostly reads frozen weights, as under LoRA with small batches. Stacking reads them once."""
    is_mostly_frozen = workload.frozen_products > 0.9 * workload.products
    is_read_bound = workload.frozen_products <= MOST_USES * workload.frozen_bytes / context.dtype.itemsize
    return is_mostly_frozen and is_read_bound and workload.frozen_bytes <= MOST_FROZEN_BYTES


def _has_faster_layers(
    context: TrainingContext, workload: Workload, has_kernels: bool, trace: Callable[[], Program | None]
) -> bool:
    """Whether the large layers lie in a frozen front, or are faster in their stacked form even for one client."""
    cores = machine.ALL_THREADS
    fits = workload.footprint * min(cores, workload.cohort) <= psutil.virtual_memory().total / 8
    on_own_core = fits and cores <= CORES_FOR_A_CLIENT * workload.cohort and not workload.is_private
    if on_own_core and has_kernels and 2 * workload.recurrent_products > workload.products:
        return True
    if (program := trace()) is None:
        return False
    faster = set(range(front_length(context, program)))
    if on_own_core:  # their images lie channels last
        faster |= {number for number, op in enumerate(program.ops) if op.rule and isinstance(op.layer, nn.Conv2d)}
    others = [op for number, op in enumerate(program.ops) if number not in faster and op.rule is not layers.linear]
    products = sum(workload.cost_of(name).products for op in others for name in op.tensors.values())
    return bool(faster) and products <= CPU_STACKING_LIMIT
