"""Divides a request's clients among workers, and puts their results together again."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_experiments.core.requests import Fit, Fitted, join, select
from fl_experiments.tasks.context import TrainingContext


def by_work(work: np.ndarray, parts: int) -> list[np.ndarray]:
    """The clients of each part, given each client's `work`. The largest go first, each to the lightest part so far."""
    loads = [(0, number) for number in range(parts)]
    members: list[list[int]] = [[] for _ in range(parts)]
    for client in np.argsort(-work, kind="stable"):
        load, number = heapq.heappop(loads)
        members[number].append(client)
        heapq.heappush(loads, (load + int(work[client]), number))
    return [np.array(clients, np.int64) for clients in members]


def split_clients(context: TrainingContext, request: Fit, workers: int) -> list[np.ndarray]:
    """The clients of each worker, with about equal work for all. A worker may get none."""
    return by_work(request.plan.samples(context.task.units(request.tables[0])), workers)


def merge_results(parts: Sequence[np.ndarray], results: Sequence[Fitted]) -> Fitted:
    """One result in the request's order. `parts` has each worker's clients, and `results` omits workers with none."""
    names = {name: None for result in results for name in result.metric_sums}
    filled = []
    for result in results:
        zeros = result.steps.new_zeros(len(result.steps), 2)  # a worker whose clients took no step has measured nothing
        filled.append(replace(result, metric_sums={name: result.metric_sums.get(name, zeros) for name in names}))
    return select(join(filled), np.argsort(np.concatenate(parts)))
