"""Work shared among the processes of `torchrun`.

Every rank runs the whole algorithm and holds all its state. Only the engine's requests are divided, and every rank
gets the whole answer. So client memory, reducers and noise need no code of their own.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Plan
from fl_experiments.core.ranks import from_all, rank, ranks
from fl_experiments.core.requests import Engine, Fit, Score, Trained
from fl_experiments.core.trees import join_columns, moved, select
from fl_experiments.engines.division import divided, reunited
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.tasks.context import TrainingContext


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
