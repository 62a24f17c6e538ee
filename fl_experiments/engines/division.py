"""Divides a request's clients among workers, and puts their results together again."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_experiments.core.requests import Fit, Fitted, join, select
from fl_experiments.tasks.context import TrainingContext


def by_work(work: np.ndarray, parts: int) -> list[np.ndarray]:
    """Deal clients out, the largest first and each to the part with the least so far."""
    loads = [(0, number) for number in range(parts)]
    dealt: list[list[int]] = [[] for _ in range(parts)]
    for client in np.argsort(-work, kind="stable"):
        load, number = heapq.heappop(loads)
        dealt[number].append(client)
        heapq.heappush(loads, (load + int(work[client]), number))
    return [np.array(clients, np.int64) for clients in dealt]


def divided(context: TrainingContext, request: Fit, workers: int) -> list[np.ndarray]:
    """The clients of each worker, with about equal work for all. A worker may get none."""
    return by_work(request.plan.samples(context.task.units(request.tables[0])), workers)


def reunited(parts: Sequence[np.ndarray], results: Sequence[Fitted]) -> Fitted:
    """The results of the parts that have clients, in the request's order."""
    names = {name: None for result in results for name in result.metric_sums}
    filled = []
    for each in results:
        nothing = each.steps.new_zeros(len(each.steps), 2)  # a worker whose clients took no step has measured nothing
        filled.append(replace(each, metric_sums={name: each.metric_sums.get(name, nothing) for name in names}))
    return select(join(filled), np.argsort(np.concatenate(parts)))
