"""Times a few steps in both engines. On a GPU, one grouped convolution can be slower than each client's own."""

import logging
import time

import numpy as np
import torch

from fl_experiments.core.objective import Objective
from fl_experiments.core.plan import Plan
from fl_experiments.core.requests import Engine, Fit, tables_of
from fl_experiments.engines.workload import Workload
from fl_experiments.errors import is_out_of_memory
from fl_experiments.models.state import left_unchanged
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

STEPS = 3
TRIALS = 2
"""The timed fits. They follow a first one, in which the libraries load and choose their kernels."""
MOST_CLIENTS = 32
MARGIN = 1.1
"""The loop engine must be this much faster, since it cannot merge a sweep's jobs."""
_verdicts: dict[str, bool] = {}
"""Cached for the process, so that a sweep's jobs are timed once, and choose alike."""


def stacking_is_faster(context: TrainingContext, workload: Workload, stacked: Engine, loop: Engine) -> bool:
    """Whether the stacked engine takes less time for each client. The model and the generators stay as they are."""
    clients = max(2, min(workload.cohort, stacked.block, MOST_CLIENTS))
    sizes = context.layout.weights.names, context.layout.weights.sizes, workload.products, len(workload.sample)
    key = repr((context.device, context.dtype, context.bfloat16, torch.get_deterministic_debug_mode(), sizes, clients))
    if key not in _verdicts:
        try:
            together = _seconds_per_client(context, workload, stacked, clients)
            alone = _seconds_per_client(context, workload, loop, 2)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return True  # the run will halve its block
        log.info("A client's step takes %.3g ms stacked, and %.3g ms alone", 1e3 * together, 1e3 * alone)
        _verdicts[key] = together <= MARGIN * alone
    return _verdicts[key]


def _finished_at(device: torch.device) -> float:
    """The time at which the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    else:
        torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _seconds_per_client(context: TrainingContext, workload: Workload, engine: Engine, clients: int) -> float:
    """The seconds of a step, divided by its clients."""
    start = context.layout.read().for_clients(clients)
    zeros = np.zeros(clients)
    request = Fit(
        clients=np.arange(clients),
        tables=tables_of(workload.rows, clients),
        plan=Plan(np.tile(workload.sample, (STEPS, 1)), np.zeros(clients, np.int64), np.full(clients, STEPS)),
        start=start,
        keys=np.arange(clients, dtype=np.uint64),
        work=context.work,
        rate=zeros + 1e-12,
        weight_decay=zeros,
        objective=Objective(),
        anchor=start.weights,
        strength=np.zeros((clients, len(context.rate_scales))),
    )
    times = []
    with left_unchanged(context.module):
        for _ in range(1 + TRIALS):
            engine.fit(request)
            times.append(_finished_at(context.device))
    return float(np.diff(times).min()) / STEPS / clients
