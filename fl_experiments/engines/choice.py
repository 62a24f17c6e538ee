"""Makes the engine that the config asks for, sizes its blocks, and gives it its cores."""

import logging
from contextlib import suppress
from typing import cast

import numpy as np
import torch

from fl_experiments.core.device_memory import Share, budget
from fl_experiments.core.ranks import from_all, from_first
from fl_experiments.core.requests import Engine
from fl_experiments.data.inputs import inputs_of
from fl_experiments.engines.cores import AcrossCores, Divisible
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.guard import checked_on_host
from fl_experiments.engines.loop.copies import CopyingLoop, copying_loop
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.engines.machine import use_threads
from fl_experiments.engines.stacked import layers, optimizers
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.engines.stacked.front import front_length
from fl_experiments.engines.stacked.kernels.availability import KernelChoice, choose_kernels, operations
from fl_experiments.engines.stacked.kernels.geometry import pooled_convolutions
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.stacked.safety import Unstackable
from fl_experiments.engines.stacked.tracing import traced
from fl_experiments.engines.stacked.trial import agree, proven_programs
from fl_experiments.engines.timing import stacking_is_faster
from fl_experiments.engines.workload import Workload
from fl_experiments.errors import InputError
from fl_experiments.models.state import left_unchanged
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

CPU_BLOCK_BYTES = 24 << 20
"""The bytes of a block's weights and activations that still fit a CPU's last-level cache."""
CPU_STACKING_LIMIT = 100_000_000
"""Multiply-adds in a client's forward pass beyond which a CPU is kept busy by one client alone."""
LARGEST_BLOCK = 2048
REQUEST_BYTES = 128 << 20
"""The bytes of weights in a request for several cores. They wait for each other at its end, so it should be large."""
MOST_TURNS = 8
"""The most parts of such a request for each core. More would gain nothing."""
COPIED_BYTES = 512 << 20
"""Each core gets a copy of the module only if a client's weights and activations take at most this many bytes."""
PYTHON_PRODUCTS = {"stacked": 8_000_000, "loop": 5_000_000}
"""The multiply-adds in a forward pass that take as long as Python's part of a step, which only one thread can run."""
FEWEST_TIMED_PRODUCTS = 1_000_000
"""On an accelerator a smaller step is all launches, of which stacking spares the most. It needs no timing."""
STACKING_IS_FASTER = "stacking is faster"
TWO_FIT = "two clients fit"


def loop(context: TrainingContext, workload: Workload, block: int | None = None, kernels: bool | None = None) -> Engine:
    """The reference engine. It has no kernels, but centralized training hands it the keys of `engine=auto`."""
    log.info("Engine: loop, as configured")
    return LoopEngine(context, block)


def stacked(
    context: TrainingContext, workload: Workload, block: int | None = None, kernels: bool | None = None
) -> Engine:
    """The stacked engine, or a refusal with the reason."""
    try:
        return _stacked(context, workload, block, kernels, only_if_faster=False)
    except Unstackable as reason:
        raise InputError(f"engine=stacked cannot run this: {reason}. Use engine=auto or engine=loop.") from reason


def auto(context: TrainingContext, workload: Workload, block: int | None = None, kernels: bool | None = None) -> Engine:
    """The stacked engine where that is safe and faster, and else the loop engine."""
    try:
        return _stacked(context, workload, block, kernels, only_if_faster=True)
    except Unstackable as reason:
        log.info("Engine: loop, because %s", reason)
    copies_pay = _most_workers("loop", workload.products) > 1 and workload.footprint <= COPIED_BYTES
    if context.device.type != "cpu" or not copies_pay:
        return LoopEngine(context, block)
    batch = sample_batch(context, workload.rows, np.resize(workload.sample, 2))
    return copying_loop(context, batch, block) or LoopEngine(context, block)


def _stacked(
    context: TrainingContext, workload: Workload, block: int | None, kernels: bool | None, only_if_faster: bool
) -> Engine:
    """The stacked engine, with the kernels if they are chosen. Raises Unstackable."""
    if context.task.spec.sequential:
        raise Unstackable("sequence models have no stacked form")
    if len(inputs_of(context.task.spec)) > 1:
        raise Unstackable("a model of several inputs has no stacked form")
    if not optimizers.supports(context.optimizer):
        raise Unstackable("only SGD, Adam and AdamW (without maximize) are stacked")
    room = _room(context.device)
    fitting = room // workload.footprint
    if only_if_faster and context.device.type != "cpu" and not workload.verdicts.get(TWO_FIT, fitting >= 2):
        workload.verdicts[TWO_FIT] = False
        raise Unstackable("two clients do not fit the device's memory")
    must_gain = only_if_faster and context.device.type == "cpu"
    must_gain &= workload.products > CPU_STACKING_LIMIT or fitting < 2
    if must_gain:  # proving a large model is slow, so first see whether stacking it could pay
        unproven = _unproven_program(context)
        _require_gain(context, workload, unproven, choose_kernels(context, workload, unproven, kernels))
    training, scoring, chosen = _programs(context, workload, kernels)
    if must_gain:  # the proof may have ruled out the layers or the kernels
        _require_gain(context, workload, unproven if training.path == "layers" else None, chosen)
    chosen.announce()
    block = block or int(np.clip(fitting, 1 if chosen.taken else 2, LARGEST_BLOCK))
    # Scoring keeps no gradient and frees each value after its last use, so four times the rows fit.
    engine = StackedEngine(context, training, scoring, block, 4 * room // workload.row_bytes, workload.verdicts)
    if only_if_faster and context.device.type != "cpu":
        _require_gain_on_device(context, workload, engine)
    engine.has_kernels = chosen.taken
    log.info("Engine: stacked%s", ", through vmap" * (training.path == "vmap"))
    return engine


def _programs(
    context: TrainingContext, workload: Workload, kernels: bool | None
) -> tuple[Program, Program, KernelChoice]:
    """The proven programs for training and for scoring. They use the kernels if the returned choice takes those."""
    with checked_on_host(context.device):
        training, scoring = proven_programs(context, workload.rows, workload.sample)
    can_take_kernels = context.device.type == "cpu" and training.path == "layers"
    chosen = choose_kernels(context, workload, training if can_take_kernels else None, kernels)
    if not chosen.taken:
        return training, scoring, chosen
    compiled = operations().with_kernels(scoring)
    if not agree(context, (scoring, compiled), workload.rows, workload.sample):
        return training, scoring, KernelChoice(words="torch's, because Numba's gave this model other outputs")
    return operations().with_kernels(training), compiled, chosen


def _unproven_program(context: TrainingContext) -> Program | None:
    """The training program as it is traced, or None if the model cannot be traced."""
    with suppress(Exception), left_unchanged(context.module):  # a user's forward may raise anything on a proxy
        return traced(context, training=True)
    return None


def _require_gain(context: TrainingContext, workload: Workload, program: Program | None, chosen: KernelChoice) -> None:
    """Raise Unstackable unless this program of a large model would be faster on a CPU than the loop engine."""
    if program is None or not _gains_when_large(context, workload, program, chosen.taken):
        if not chosen.taken:
            chosen.announce()
        raise Unstackable("one client's step is large enough to keep a CPU busy")


def _require_gain_on_device(context: TrainingContext, workload: Workload, engine: StackedEngine) -> None:
    """Raise Unstackable if a timing, now or at the run's start, has found the loop engine faster.

    The engines draw different masks for dropout, so there a timing would decide the result, and none is made.
    """
    verdicts = workload.verdicts
    verdicts[TWO_FIT] = True
    if STACKING_IS_FASTER not in verdicts and not engine.training.random and workload.products >= FEWEST_TIMED_PRODUCTS:
        verdicts[STACKING_IS_FASTER] = from_first(stacking_is_faster(context, workload, engine, engine.loop))
    if not verdicts.get(STACKING_IS_FASTER, True):
        raise Unstackable("a timing on this device found stacked clients slower")


def _gains_when_large(context: TrainingContext, workload: Workload, program: Program, kernels: bool) -> bool:
    """Whether kernels or a frozen front take over all large convolutions, which torch runs best for one client."""
    taken = {*range(front_length(context, program)), *(pooled_convolutions(program) if kernels else ())}
    left = [op for number, op in enumerate(program.ops) if number not in taken and op.rule is not layers.linear]
    products = sum(workload.layers.get(name, (0, 0))[0] for op in left for name in op.tensors.values())
    return bool(taken) and products <= CPU_STACKING_LIMIT


def _most_workers(engine: str, products: int) -> int:
    """How many threads a step of so many multiply-adds can keep busy, given that only one at a time runs Python."""
    return products // PYTHON_PRODUCTS[engine]


def _part_size(engine: Engine, workload: Workload, workers: int) -> int:
    """The most clients that one of so many workers trains at once."""
    fitting = max(1, CPU_BLOCK_BYTES // min(workers, 4) // workload.footprint) if engine.name == "stacked" else 1
    return fitting + fitting // 2  # parts come out smaller than that, and fewer parts need less of Python


def _part_products(engine: Engine, workload: Workload, workers: int, cohort: int) -> int:
    """The multiply-adds of one worker's forward pass."""
    return workload.products * min(_part_size(engine, workload, workers), -(-cohort // workers))


def workers_for(engine: Engine, context: TrainingContext, workload: Workload, threads: int, cohort: int) -> int:
    """The number of worker threads that each train their own clients. It is 1 where several would not be faster."""
    if context.device.type != "cpu" or workload.rows.random or not isinstance(engine, StackedEngine | CopyingLoop):
        return 1
    counts = range(min(threads, cohort), 1, -1)
    return next((n for n in counts if n <= _most_workers(engine.name, _part_products(engine, workload, n, cohort))), 1)


def on_cores(engine: Engine, context: TrainingContext, workload: Workload, threads: int, cohort: int) -> Engine:
    """The engine with a block of clients on each of the run's threads, as far as that pays. Sets torch's threads."""
    workers = workers_for(engine, context, workload, threads, cohort)
    use_threads(threads if workers == 1 else 1)
    if workers == 1:
        return engine
    inner = max(1, min(threads // workers, _part_products(engine, workload, workers, cohort) // CPU_STACKING_LIMIT))
    return AcrossCores(cast(Divisible, engine), workers, threads, _part_size(engine, workload, workers), inner)


def request_size(context: TrainingContext, engine: AcrossCores) -> int:
    """The clients in a request for several cores."""
    by_memory = REQUEST_BYTES // (context.layout.weights.size * context.dtype.itemsize)
    for_a_worker = int(np.clip(by_memory // engine.workers, engine.part, MOST_TURNS * engine.part))
    return min(engine.workers * for_a_worker, LARGEST_BLOCK)


def _room(device: torch.device) -> int:
    """The bytes for the weights and activations of a block. All ranks get the same, so that they choose one engine."""
    return CPU_BLOCK_BYTES if device.type == "cpu" else min(from_all(budget(device, Share.BLOCK)))
