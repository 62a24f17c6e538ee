"""Requests divided among the processes of `torchrun`. Every rank makes the same request, and gets the whole answer.

That serves evaluation, centralized training, and rounds whose reducer needs every upload. For the mean, an exchange
divides the cohort itself, and each rank's requests are its own.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Plan
from fl_experiments.core.ranks import is_connected, on_each, rank, ranks, reaching_others, summed, tensor_group
from fl_experiments.core.requests import Engine, Fit, Fitted, Score, Wrapper, join_columns, select
from fl_experiments.engines.division import merge_results, split_clients
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.tasks.context import TrainingContext


class AcrossRanks(Wrapper):
    """An engine that divides each request among the ranks. Its `block` counts the clients of one rank."""

    def __init__(self, engine: Engine, context: TrainingContext) -> None:
        super().__init__(engine)
        self.context = context

    def fit(self, request: Fit) -> Fitted:
        if not is_connected():
            return self.engine.fit(request)
        parts = split_clients(self.context, request, ranks())
        mine = parts[rank()]

        def fit_mine() -> Fitted | None:
            if not len(mine):
                return None
            fitted = self.engine.fit(select(request, mine))
            return select(fitted, slice(None))  # this computes any lazy weights, which could not be sent

        return merge_results(parts, [result for result in on_each(fit_mine) if result is not None])

    def score(self, request: Score) -> Columns:
        """Each rank scores a slice of every client's batches, so each row counts once."""
        if not is_connected():
            return self.engine.score(request)
        plan = request.plan
        # Clients begin at different ranks, or the last rank would get all of those that have a single batch.
        turn = (rank() + np.arange(len(request))) % ranks()
        start = plan.steps * turn // ranks()
        stop = plan.steps * (turn + 1) // ranks()
        mine = replace(request, plan=Plan(plan.batches, plan.first + start, stop - start))
        return join_columns(on_each(lambda: self.engine.score(mine)))


class PoolingLearner(ModuleLearner):
    """Centralized training in which each rank takes a part of every batch. DP-SGD needs no more than this."""

    pools_ranks = True

    def pooled(self, tensors: list[Tensor]) -> list[Tensor]:
        return summed(tensors)


class ParallelLearner(PoolingLearner):
    """The same under DistributedDataParallel, which sums ordinary gradients during the backward pass."""

    def __init__(self, context: TrainingContext, unused_tensors: bool) -> None:
        super().__init__(context)
        self.parallel = DistributedDataParallel(
            context.module, process_group=tensor_group(), find_unused_parameters=unused_tensors, broadcast_buffers=False
        )
        self.net = self.parallel
        # DDP averages the ranks' gradients, and the step wants their sum.
        self.parallel.register_comm_hook(tensor_group(), _sum_bucket)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.parallel.no_sync()


def _sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    def total(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        with reaching_others():
            return done.value()[0]

    return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(total)
