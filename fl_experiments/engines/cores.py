"""A block of clients on each core.

torch's threads share out one operation and wait for each other at its end, so one busy core slows them all. Here each
worker thread trains its own clients from start to end. How a request is cut depends only on the request and the run's
settings, and the parts are put together in order, so the result does not depend on which worker was quicker.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Plan
from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.core.requests import (
    CLIENT,
    Engine,
    Fit,
    Fitted,
    LazyUpdates,
    Request,
    Score,
    Updates,
    Weights,
    Wrapper,
    computed,
    join_columns,
    select,
    updates_from,
)
from fl_experiments.engines.division import by_work, merge_results
from fl_experiments.engines.machine import use_threads, with_threads

Result = TypeVar("Result")


class Divisible(Engine, Protocol):
    """An engine of which several can work at once."""

    def for_workers(self, count: int) -> Sequence[Engine]:
        """An engine for each worker thread."""

    def is_divisible(self, request: Request) -> bool:
        """Whether the workers' engines can serve this request side by side."""


class AcrossCores(Wrapper):
    """An engine that cuts each request into parts of at most `part` clients, for its workers to take in turn.

    Each worker has `worker_threads` inside its operations. A request that cannot be cut gets all the run's `threads`.
    """

    engine: Divisible

    def __init__(self, engine: Divisible, workers: int, threads: int, part: int, worker_threads: int) -> None:
        super().__init__(engine)
        self.workers = workers
        self.threads = threads
        self.part = part
        self.worker_threads = worker_threads
        self.idle: SimpleQueue[Engine] = SimpleQueue()
        for each in engine.for_workers(workers):
            self.idle.put(each)
        self.is_serial = False
        """Whether parts are served one after another, since the user's code draws from a generator that all share."""

    def fit(self, request: Fit) -> Fitted:
        if len(request) == 1 or not self.engine.is_divisible(request):
            with with_threads(self.threads):
                return self.engine.fit(request)
        has_sequences = request.tables[0].lengths is not None
        if has_sequences and self.part > 1:
            fitted = self._fit_balanced_by_rows(request)
        else:
            fitted = self._fit_balanced_by_steps(request)
        return fitted if self.is_serial else replace(fitted, path=f"{fitted.path}, on {self.workers} cores")

    def _fit_balanced_by_rows(self, request: Fit) -> Fitted:
        """Each part gets about as many rows. For sequences, an even load matters more than equal step counts."""
        groups = by_work(request.plan.samples(None) + 1, self._count_of_parts(request))
        parts = [group[first : first + self.part] for group in groups for first in range(0, len(group), self.part)]
        return merge_results(parts, self._fit_parts(request, parts))

    def _fit_balanced_by_steps(self, request: Fit) -> Fitted:
        """Each part gets neighbours in the request, which take about as many steps."""
        spans = self._spans(request)
        results = self._fit_parts(request, spans)
        start = request.start.weights
        weights: Weights
        if start.stride(0) == 0:  # one model, expanded for all clients
            weights = _PartUpdates(start[0], results, self._map)
        else:
            weights = torch.cat([computed(each.weights) for each in results])
        # The rest is merged without the weights, which may not have been computed.
        others = [replace(each, weights=start[span, :0]) for each, span in zip(results, spans, strict=True)]
        return replace(merge_results([np.arange(len(request))], others), weights=weights)

    def _fit_parts(self, request: Fit, parts: Sequence[np.ndarray | slice]) -> list[Fitted]:
        return self._serve(lambda engine, part: engine.fit(part), [select(request, clients) for clients in parts])

    def score(self, request: Score) -> Columns:
        """The workers divide the clients or, if the request has only one model, its batches."""
        plan = request.plan
        if plan.steps.sum() < 2 or not self.engine.is_divisible(request):
            with with_threads(self.threads):
                return self.engine.score(request)
        if len(request) == 1:
            bounds = np.unique(plan.steps[0] * np.arange(2 * self.workers + 1) // (2 * self.workers))
            parts = [
                replace(request, plan=Plan(plan.batches, plan.first + start, np.array([stop - start])))
                for start, stop in pairwise(bounds)
            ]
            firsts = [0] * len(parts)
        else:
            spans = self._spans(request)
            parts = [select(request, span) for span in spans]
            firsts = [span.start for span in spans]
        results = self._serve(lambda engine, part: engine.score(part), parts)
        pairs = zip(results, firsts, strict=True)
        return join_columns([columns | {CLIENT: columns[CLIENT] + first} for columns, first in pairs if columns])

    def _count_of_parts(self, request: Request) -> int:
        """The fewest parts that are small enough, and of which each worker gets equally many."""
        return self.workers * -(-len(request) // (self.workers * self.part))

    def _spans(self, request: Request) -> list[slice]:
        """Slices of the clients with about equal numbers of steps."""
        count = self._count_of_parts(request)
        work = request.plan.steps + 0.01
        middles = (work.cumsum() - work / 2) / work.sum()
        bounds = np.unique(np.searchsorted(middles, np.arange(count + 1) / count)).tolist()
        return [
            slice(first, min(first + self.part, stop))
            for start, stop in pairwise(bounds)
            for first in range(start, stop, self.part)
        ]

    def _serve(self, call: Callable[[Engine, Any], Result], parts: Sequence[Request]) -> list[Result]:
        """The `call`'s result for each part. If a worker drew from a global generator, all is done again in turn."""

        def serve(part: Request) -> Result:
            engine = self.idle.get()
            try:
                return call(engine, part)
            finally:
                self.idle.put(engine)

        generators = GlobalGenerators()
        if not self.is_serial:
            longest_first = np.argsort([-part.plan.steps.sum() for part in parts], kind="stable")
            served = self._map(serve, [parts[number] for number in longest_first])
            results = [served[place] for place in np.argsort(longest_first)]
            if not generators.have_moved():
                return results
            self.is_serial = True
            generators.restore()
        results = [self._map(lambda part: call(self.engine, part), [part])[0] for part in parts]
        if self.name == "loop":  # this engine seeds them for each client, and the workers' engines do not
            generators.restore()
        return results

    def _map(self, function: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
        """The function of each item, computed by the workers. An error is raised once all have ended."""
        with_gradients = torch.is_grad_enabled()

        def work(item: Any) -> Result:
            use_threads(self.worker_threads)
            with torch.set_grad_enabled(with_gradients):
                return function(item)

        futures = [_pool(self.workers).submit(copy_context().run, work, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "fl_experiments")


if hasattr(os, "register_at_fork"):  # a forked process has the pools, but not their threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


@dataclass(eq=False)
class _PartUpdates(LazyUpdates):
    """The updates of a request's parts, each left in its engine's form. The workers compute with them."""

    start: Tensor
    results: Sequence[Fitted]
    map: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

    @cached_property
    def weights(self) -> Tensor:
        return torch.cat([computed(each.weights) for each in self.results])

    @cached_property
    def _updates_and_norms(self) -> list[tuple[Updates, Tensor]]:
        def measure(result: Fitted) -> tuple[Updates, Tensor]:
            updates = updates_from(self.start, result.weights)
            return updates, updates.norms()

        return self.map(measure, self.results)

    def norms(self) -> Tensor:
        return torch.cat([norms for _, norms in self._updates_and_norms])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        updates = [part for part, _ in self._updates_and_norms]
        shares = weights.split([len(norms) for _, norms in self._updates_and_norms])
        first, *others = self.map(lambda n: updates[n].weighted_sum(shares[n]), range(len(shares)))
        for part in others:
            first += part
        return first
