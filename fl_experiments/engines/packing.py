"""Steps several jobs side by side, and merges their requests into one computation.

Each job is an ordinary function on a greenlet. It runs until it asks its engine for something, and waits there until
the others have asked too. All of it happens on one thread, so jobs need no locks and run in a fixed order.
"""

import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent

from fl_experiments.core.clock import TimedGreenlet
from fl_experiments.core.loss import Columns
from fl_experiments.core.requests import CLIENT, Engine, Fit, Fitted, Request, Score, Wrapper, join, select
from fl_experiments.engines import numerics
from fl_experiments.engines.machine import use_threads
from fl_experiments.errors import is_out_of_memory


class PackedJob(TimedGreenlet):
    """One job of a sweep. Its time includes its clients' part of the merged requests."""

    waiting: "Waiting | None" = None


def _switches_if_changed() -> numerics.Switches | None:
    return numerics.Switches.now() if numerics.original_switches else None


@dataclass(frozen=True, eq=False)
class Waiting:
    """A job's request that has not been served yet."""

    engine: Engine
    signature: Hashable
    request: Request
    threads: int = field(default_factory=torch.get_num_threads)
    switches: numerics.Switches | None = field(default_factory=_switches_if_changed)

    def set_up_torch(self) -> None:
        """Give the process this job's settings."""
        use_threads(self.threads)
        if switches := self.switches or numerics.original_switches:
            switches.apply()


class Packed(Wrapper):
    """An engine whose requests may be served by any engine with the same signature."""

    def __init__(self, engine: Engine, signature: Hashable, merges_scores: bool = True) -> None:
        """Scores can be merged only if each of their columns has one entry for each row."""
        super().__init__(engine)
        self.signature = signature
        self.merges_scores = merges_scores

    def fit(self, request: Fit) -> Fitted:
        return self._wait_for(request)

    def score(self, request: Score) -> Columns:
        return self._wait_for(request) if self.merges_scores else self.engine.score(request)

    def _wait_for(self, request: Request) -> Any:
        """The request's answer. Inside `run_together`, the other jobs run until they have made theirs."""
        job = getcurrent()
        if not isinstance(job, PackedJob) or job.parent is None:
            return _serve(self.engine, [request])[0]
        job.waiting = waiting = Waiting(self.engine, self.signature, request)
        with torch.enable_grad():  # the mode belongs to the thread, and must not leak into other jobs
            answer = job.parent.switch()
        waiting.set_up_torch()
        if isinstance(answer, Exception):
            raise answer
        return answer


def run_together(functions: Iterable[Callable[[], None]], at_once: int) -> int:
    """Run the functions, at most `at_once` at a time. One that never uses a packed engine runs through by itself.

    Returns the most jobs whose training was merged into one request.
    """
    pending = iter(functions)
    jobs: list[PackedJob] = []
    most = 1
    while True:
        jobs = [job for job in jobs if not job.dead]
        if not jobs:  # new jobs start only together, so that they stay in step and their requests merge
            while len(jobs) < at_once and (function := next(pending, None)):
                job = PackedJob(function)
                _resume(job)
                if not job.dead:
                    jobs.append(job)
            if not jobs:
                return most
        # Jobs that are evaluating go first, so that they meet the others again at their next fit.
        scoring = [job for job in jobs if job.waiting and not isinstance(job.waiting.request, Fit)]
        for group in _mergeable_groups(scoring or jobs):
            if not scoring:
                most = max(most, len(group))
            _answer(group)


def _mergeable_groups(jobs: Sequence[PackedJob]) -> Iterator[list[tuple[PackedJob, Waiting]]]:
    """The waiting jobs in groups whose requests can be merged, each with no more clients than a block."""
    alike: dict[Hashable, list[tuple[PackedJob, Waiting]]] = {}
    for job in jobs:
        if waiting := job.waiting:
            alike.setdefault((waiting.signature, waiting.threads, waiting.request.kind()), []).append((job, waiting))
    for members in alike.values():
        group: list[tuple[PackedJob, Waiting]] = []
        for job, waiting in members:
            clients = len(waiting.request) + sum(len(other.request) for _, other in group)
            if group and clients > waiting.engine.block:
                yield group
                group = []
            group.append((job, waiting))
        yield group


def _answer(group: Sequence[tuple[PackedJob, Waiting]]) -> None:
    """Serve the group's requests as one, and let each job go on with its answer or its error."""
    first = group[0][1]
    requests = [waiting.request for _, waiting in group]
    clients = sum(map(len, requests))
    first.set_up_torch()
    began = time.perf_counter()
    try:
        answers = _serve(first.engine, requests)
    except Exception as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
            for _, waiting in group:
                waiting.engine.block = -(-clients // 2)
        if len(group) > 1:  # each is tried alone, so that only the job at fault fails
            for member in group:
                _answer([member])
            return
        answers = [error]
    per_client = (time.perf_counter() - began) / clients
    for (job, waiting), answer in zip(group, answers, strict=True):
        job.seconds += per_client * len(waiting.request)
        _resume(job, answer)


def _serve(engine: Engine, requests: Sequence[Any]) -> list[Any]:
    """Join the requests, carry them out as one, and give each one's part of the result."""
    merged = join(requests)
    result = engine.fit(merged) if isinstance(merged, Fit) else engine.score(merged)
    if len(requests) == 1:
        return [result]
    bounds = np.cumsum([0, *map(len, requests)]).tolist()
    spans = list(pairwise(bounds))
    if isinstance(result, Fitted):
        return [select(result, slice(start, stop)) for start, stop in spans]
    return [_columns_of(result, start, stop) for start, stop in spans]


def _columns_of(columns: Columns, start: int, stop: int) -> Columns:
    if not columns:
        return {}
    rows = ((columns[CLIENT] >= start) & (columns[CLIENT] < stop)).nonzero()[:, 0]
    selected = {name: column[rows] for name, column in columns.items()}
    return selected | {CLIENT: selected[CLIENT] - start}


def _resume(job: PackedJob, *answer: Any) -> None:
    job.waiting = None
    job.resumed_at = time.perf_counter()
    job.switch(*answer)
    job.seconds += time.perf_counter() - job.resumed_at
