"""Makes the engine that the config asks for, sizes its blocks, and gives it its cores."""

import logging
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np
import torch

from fl_experiments.core.device_memory import Share, budget
from fl_experiments.core.ranks import from_all, from_first
from fl_experiments.core.requests import Engine
from fl_experiments.engines.cores import AcrossCores, Divisible
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.gain import CPU_STACKING_LIMIT, require_gain_on_cpu
from fl_experiments.engines.guard import checked_on_host
from fl_experiments.engines.loop.copies import CopyingLoop, copying_loop
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.engines.machine import use_threads
from fl_experiments.engines.stacked import optimizers
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.engines.stacked.kernels.availability import (
    KernelChoice,
    can_have_kernels,
    choose_kernels,
    operations,
)
from fl_experiments.engines.stacked.layers import Unstackable
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.stacked.pure import PureSteps
from fl_experiments.engines.stacked.tracing import trace_program
from fl_experiments.engines.stacked.trial import agree, proven_programs
from fl_experiments.engines.timing import stacking_is_faster
from fl_experiments.engines.workload import Workload
from fl_experiments.errors import InputError, no_effect
from fl_experiments.models.state import left_unchanged
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

CPU_BLOCK_BYTES = 24 << 20
"""The bytes of a block's weights and activations that still fit a CPU's last-level cache."""
LARGEST_BLOCK = 2048
REQUEST_BYTES = 128 << 20
"""The bytes of weights in a request for several cores. They wait for each other at its end, so it should be large."""
MOST_TURNS = 8
"""The most parts of such a request for each core. More would gain nothing."""
COPIED_BYTES = 512 << 20
"""Each core gets a copy of the module only if a client's weights and activations take at most this many bytes."""
PYTHON_PRODUCTS = {"stacked": 8_000_000, "loop": 5_000_000}
"""The multiply-adds in a forward pass that take as long as Python's part of a step, which only one thread can run."""
PRODUCTS_WORTH_A_CHUNK = 50_000_000
"""Multiply-adds on padding that take longer than beginning a narrower chunk."""
FEWEST_TIMED_PRODUCTS = 1_000_000
"""On an accelerator a smaller step is all launches, of which stacking spares the most. It needs no timing."""
MOST_UNTIMED_PRODUCTS = 2_000_000_000
"""With more multiply-adds, one client may keep an accelerator busy."""
# Keys of `Workload.verdicts`, which checkpoints store
STACKING_IS_FASTER = "stacking is faster"
TWO_FIT = "two clients fit"


def loop(
    context: TrainingContext,
    workload: Workload,
    block: int | None = None,
    kernels: bool | None = None,
    compile: bool = False,
) -> Engine:
    """The reference engine. Centralized training hands it the keys of `engine=auto`."""
    if compile:
        raise no_effect("engine.compile", "algo=centralized has no stacked step to compile")
    log.info("Engine: loop, as configured")
    return LoopEngine(context, block)


def stacked(
    context: TrainingContext, workload: Workload, block: int | None, kernels: bool | None, compile: bool
) -> Engine:
    """The stacked engine, or a refusal with the reason."""
    try:
        return _stacked(context, workload, block, kernels, compile, only_if_faster=False)
    except Unstackable as reason:
        raise InputError(f"engine=stacked cannot run this: {reason}. Use engine=auto or engine=loop.") from reason


def auto(
    context: TrainingContext, workload: Workload, block: int | None, kernels: bool | None, compile: bool
) -> Engine:
    """The stacked engine where that is safe and faster, and else the loop engine."""
    try:
        return _stacked(context, workload, block, kernels, compile, only_if_faster=not compile)
    except Unstackable as reason:
        log.info("Engine: loop, because %s", reason)
        if compile:
            log.warning("engine.compile has no effect, because %s.", reason)
    return _loop_for_cores(context, workload, block)


def _loop_for_cores(context: TrainingContext, workload: Workload, block: int | None) -> LoopEngine:
    """A loop engine, which can give each core a copy of the module where that is safe and pays."""
    copies_pay = _most_workers("loop", workload.products) > 1 and workload.footprint <= COPIED_BYTES
    if context.device.type != "cpu" or not copies_pay:
        return LoopEngine(context, block)
    batch = sample_batch(context, workload.rows, np.resize(workload.sample, 2))
    return copying_loop(context, batch, block) or LoopEngine(context, block)


def _stacked(
    context: TrainingContext,
    workload: Workload,
    block: int | None,
    kernels: bool | None,
    compile: bool,
    only_if_faster: bool,
) -> Engine:
    """The stacked engine, with the kernels if they are chosen. Raises Unstackable."""
    if compile and kernels:
        raise InputError("torch.compile cannot take Numba's kernels. Remove engine.kernels or engine.compile.")
    _require_stackable_settings(context, workload)
    block_bytes = _block_bytes(context.device, workload)
    fitting = block_bytes // workload.footprint
    is_on_cpu = context.device.type == "cpu"
    if only_if_faster and workload.began_with == "loop":
        raise Unstackable("the run began with it")
    if only_if_faster and not is_on_cpu:
        _require_device_memory(workload, block_bytes)

    must_gain = only_if_faster and is_on_cpu and workload.began_with is None
    has_kernels = kernels is not False and can_have_kernels(context)
    is_large = workload.products > CPU_STACKING_LIMIT or fitting < 2
    if must_gain:  # proving a large model is slow, so first see whether stacking it could pay
        require_gain_on_cpu(context, workload, is_large, has_kernels, partial(_unproven_program, context))
    training, scoring, chosen = _programs(context, workload, False if compile else kernels)
    if must_gain and training.path != "layers":
        if workload.is_private:
            raise Unstackable("DP-SGD needs the model's single layers")
        require_gain_on_cpu(context, workload, is_large, has_kernels, lambda: None)

    chosen.announce()
    if chosen.is_taken:  # compile now, so that it does not count as the first round's time
        operations().compile_kernels(chosen.files)
    block = block or int(np.clip(fitting, 1 if chosen.is_taken else 2, LARGEST_BLOCK))
    # Scoring keeps no gradient and frees each value after its last use, so four times the rows fit.
    scored_rows = 4 * block_bytes // workload.row_bytes
    engine = StackedEngine(context, training, scoring, block, scored_rows, workload.verdicts)
    if only_if_faster and not is_on_cpu:
        _require_gain_on_device(context, workload, engine)
    engine.has_kernels = chosen.is_taken
    if context.task.spec.sequential:  # all of its scoring falls to the loop engine
        engine.loop = _loop_for_cores(context, workload, block)
    if compile:
        engine.pure = PureSteps(context, min(block, workload.cohort), len(workload.sample), workload.verdicts)
    elif is_on_cpu:
        rows = PRODUCTS_WORTH_A_CHUNK * len(workload.sample) // max(workload.products, 1)
        engine.rows_worth_a_chunk = int(np.clip(rows, 1, engine.rows_worth_a_chunk))
    log.info("Engine: stacked, through vmap" if training.path == "vmap" else "Engine: stacked")
    return engine


def _require_stackable_settings(context: TrainingContext, workload: Workload) -> None:
    if context.bptt.length:
        raise Unstackable("truncated BPTT has no stacked form")
    if workload.is_private and context.task.spec.sequential:
        raise Unstackable("DP-SGD reads each sequence alone")
    if not optimizers.supports(context.optimizer):
        raise Unstackable("only SGD, Adam and AdamW (without maximize) are stacked")


def _require_device_memory(workload: Workload, block_bytes: int) -> None:
    """Raise Unstackable if an accelerator has too little memory. A resumed run keeps the answer of its start."""
    if not workload.verdicts.get(TWO_FIT, block_bytes >= 2 * workload.footprint):
        workload.verdicts[TWO_FIT] = False
        raise Unstackable("two clients do not fit the device's memory")
    if workload.frozen_bytes > 2 * block_bytes and workload.began_with is None:
        raise Unstackable("the device has no room for the copy of the frozen weights that the proof needs")


def _programs(
    context: TrainingContext, workload: Workload, kernels: bool | None
) -> tuple[Program, Program, KernelChoice]:
    """The proven programs for training and for scoring. They use the kernels if the returned choice takes those."""
    with checked_on_host(context.device):
        training, scoring = proven_programs(context, workload.rows, workload.sample, workload.products)
    chosen = choose_kernels(context, workload, training, kernels)
    if not chosen.is_taken:
        training.skips_padding = False  # only the kernels gain by it
        return training, scoring, chosen
    compiled = operations().with_kernels(scoring)
    if not agree(context, (scoring, compiled), workload.rows, workload.sample):
        return training, scoring, KernelChoice(message="torch's, because Numba's gave this model other outputs")
    return operations().with_kernels(training), compiled, chosen


def _unproven_program(context: TrainingContext) -> Program | None:
    """The training program as it is traced, or None if the model cannot be traced."""
    with suppress(Exception), left_unchanged(context.module):  # a user's forward may raise anything on a proxy
        return trace_program(context, training=True)
    return None


def _require_gain_on_device(context: TrainingContext, workload: Workload, engine: StackedEngine) -> None:
    """Raise Unstackable if a timing, now or at the run's start, has found the loop engine faster.

    The engines draw different masks for dropout, so there a timing would decide the result, and none is made.
    """
    verdicts = workload.verdicts
    verdicts[TWO_FIT] = True
    may_be_slower = workload.recurrent_products or workload.products > MOST_UNTIMED_PRODUCTS
    if engine.training.may_draw and engine.training.is_mapped and may_be_slower and workload.began_with is None:
        raise Unstackable("torch's own kernels may be faster for this model, and its dropout rules out a timing")
    if (
        STACKING_IS_FASTER not in verdicts
        and not engine.training.may_draw
        and workload.products >= FEWEST_TIMED_PRODUCTS
    ):
        verdicts[STACKING_IS_FASTER] = from_first(stacking_is_faster(context, workload, engine, engine.loop))
    if not verdicts.get(STACKING_IS_FASTER, True):
        raise Unstackable("a timing on this device found stacked clients slower")


def _most_workers(engine: str, products: int) -> int:
    """How many threads a step of this many multiply-adds can keep busy, given that only one at a time runs Python."""
    return products // PYTHON_PRODUCTS[engine]


def _part_size(engine: Engine, workload: Workload, workers: int) -> int:
    """The most clients that one of this many workers trains at once."""
    block_bytes = CPU_BLOCK_BYTES // min(workers, 4) + workload.frozen_bytes
    if isinstance(engine, StackedEngine) and engine.training.is_mapped:
        block_bytes *= 2  # Python's part of a step is larger there
    fitting = max(1, block_bytes // workload.footprint) if engine.name == "stacked" else 1
    return fitting + fitting // 2  # parts come out smaller than that, and fewer parts need less of Python


def _part_products(engine: Engine, workload: Workload, workers: int, cohort: int) -> int:
    """The multiply-adds of one worker's forward pass."""
    return workload.products * min(_part_size(engine, workload, workers), -(-cohort // workers))


def workers_for(engine: Engine, context: TrainingContext, workload: Workload, threads: int, cohort: int) -> int:
    """The number of worker threads that each train their own clients. It is 1 where several would not be faster."""
    if context.device.type != "cpu" or workload.rows.random or not isinstance(engine, StackedEngine | CopyingLoop):
        return 1
    if isinstance(engine, StackedEngine) and engine.pure and not engine.pure.obstacle:  # its graph is not thread-safe
        return 1
    for workers in range(min(threads, cohort), 1, -1):
        if workers <= _most_workers(engine.name, _part_products(engine, workload, workers, cohort)):
            return workers
    return 1


def on_cores(engine: Engine, context: TrainingContext, workload: Workload, threads: int, cohort: int) -> Engine:
    """The engine with a block of clients on each of the run's threads, as far as that pays. Sets torch's threads."""
    workers = workers_for(engine, context, workload, threads, cohort)
    use_threads(threads if workers == 1 else 1)
    if workers == 1:
        return engine
    useful_threads = _part_products(engine, workload, workers, cohort) // CPU_STACKING_LIMIT
    worker_threads = max(1, min(threads // workers, useful_threads))
    return AcrossCores(cast(Divisible, engine), workers, threads, _part_size(engine, workload, workers), worker_threads)


def request_size(context: TrainingContext, engine: AcrossCores) -> int:
    """The clients in a request for several cores."""
    by_memory = REQUEST_BYTES // (context.layout.weights.size * context.dtype.itemsize)
    for_a_worker = int(np.clip(by_memory // engine.workers, engine.part, MOST_TURNS * engine.part))
    return min(engine.workers * for_a_worker, LARGEST_BLOCK)


def _block_bytes(device: torch.device, workload: Workload) -> int:
    """The bytes for the weights and activations of a block. All ranks get the same, so that they choose one engine.

    On a CPU frozen weights pass through the cache in every step, so a block may be as large as they are.
    """
    if device.type == "cpu":
        return CPU_BLOCK_BYTES + workload.frozen_bytes
    return min(from_all(budget(device, Share.BLOCK)))
