"""Work shared among the processes of `torchrun`.

Every rank runs the whole algorithm and holds all its state. Only the engine's requests are divided, and every rank
gets the whole answer. So client memory, reducers and noise need no code of their own.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fl_experiments.core.plan import Plan
from fl_experiments.core.requests import Engine, Fit, Score, Trained, join_columns, moved, select
from fl_experiments.engines.division import divided, reunited
from fl_experiments.engines.loop.engine import ModuleLearner
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.task import Columns

Value = TypeVar("Value")


def connect(device: torch.device) -> None:
    """Join the other ranks, if `torchrun` started this process."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def disconnect() -> None:
    if ranks() > 1:
        dist.destroy_process_group()


def ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if ranks() > 1 else 0


def from_all(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class AcrossRanks:
    """An engine that divides each request among the ranks."""

    def __init__(self, engine: Engine, context: TrainingContext) -> None:
        self.engine, self.context, self.name, self.block = engine, context, engine.name, engine.block * ranks()

    def fit(self, request: Fit) -> Trained:
        parts = divided(self.context, request, ranks())
        mine = moved(self.engine.fit(select(request, parts[rank()])), "cpu") if len(parts[rank()]) else None
        return moved(reunited(parts, [result for result in from_all(mine) if result is not None]), self.context.device)

    def score(self, request: Score) -> Columns:
        """Each rank takes a run of every client's batches, so each row counts once."""
        plan = request.plan
        start, stop = (plan.steps * number // ranks() for number in (rank(), rank() + 1))
        mine = self.engine.score(replace(request, plan=Plan(plan.batches, plan.first + start, stop - start)))
        return join_columns(from_all(mine))


class ParallelLearner(ModuleLearner):
    """Centralized training under DistributedDataParallel: each rank takes a part of every batch."""

    pools_ranks = True

    def __init__(self, context: TrainingContext, unused_tensors: bool) -> None:
        super().__init__(context)
        self.parallel = DistributedDataParallel(
            context.module, find_unused_parameters=unused_tensors, broadcast_buffers=False
        )
        self.net = self.parallel
        # DDP averages the ranks' gradients, and the step wants their sum.
        self.parallel.register_comm_hook(None, _summed)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.parallel.no_sync()

    def pooled(self, denominator: Tensor) -> Tensor:
        dist.all_reduce(total := denominator.clone())
        return total


def _summed(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
