"""The event queue of asynchronous training: which jobs are under way, and in what order they end.

It needs no result of training, so the clients of a buffer can train together once they have all arrived.
"""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.errors import InputError
from fl_experiments.parts.timing.system import MOST_WAITS, Fleet
from fl_experiments.rounds.cohort import Attendance, ScoreClients, Selector

Timer = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From clients, their keys and their efforts to what `Fleet.jobs` gives."""

LARGE_POPULATION = 20
"""Beyond so many clients for each one at work, drawing among all and skipping the busy beats listing the idle."""
MOST_EMPTY_DRAWS = 10


class ClientJob(NamedTuple):
    """One client's download, training and upload. Jobs sort by their end, and then by the order of their starts."""

    end: float
    number: int
    client: int
    round: int
    """The round in which it started, and whose model it has."""
    key: int
    effort: float
    arrives: bool


@dataclass
class _Shortlist:
    """Idle clients that the sampler has drawn, and that take the next free places. Each round starts a new one."""

    round: int
    score: ScoreClients
    attendance: Attendance = field(default_factory=Attendance)
    jobs: list[ClientJob] = field(default_factory=list)
    """Until a job starts, its `end` holds its length."""
    draws: int = 0
    period: int = 0


class EventQueue:
    """Keeps `selector.size` clients at work. Without a `fleet`, all are always online."""

    def __init__(self, selector: Selector, buffer: int, fleet: Fleet | None, timer: Timer) -> None:
        self.selector = selector
        self.places = selector.size
        self.buffer = buffer
        self.fleet = fleet
        self.timer = timer
        self.now = 0.0
        self.started = 0
        self.jobs: list[ClientJob] = []
        self.is_busy = np.zeros(len(selector.federation.names), bool)

    def fill_buffer(self, round: int, score: ScoreClients = np.zeros_like) -> tuple[list[ClientJob], Attendance]:
        """Let time pass until `buffer` uploads have arrived, and give their jobs in that order."""
        shortlist = _Shortlist(round, score)
        arrived: list[ClientJob] = []
        waits = 0
        while len(arrived) < self.buffer:
            # All jobs that end at one instant do so before any starts, so that those start from the newest model.
            if not self.jobs or self.jobs[0].end > self.now:
                self._start_jobs(shortlist)
            job = self._next_end()
            if job and job.arrives:
                arrived.append(job)
                waits = 0
            else:
                waits += 1
            if waits > MOST_WAITS + 10 * self.places:
                raise InputError(
                    f"Round {round}: no upload arrives, since no client is online, drawn and done in time. "
                    "Raise system.deadline, system.availability or system.period, or lower system.dropout."
                )
            if job:
                shortlist.attendance.ended += 1
        return arrived, shortlist.attendance

    def _next_end(self) -> ClientJob | None:
        """Go on to the next job's end and give that job, unless a free place may be filled before then."""
        has_free_place = len(self.jobs) < self.places
        wake = self.fleet.next_period(self.now) if self.fleet and has_free_place else math.inf
        if not self.jobs or wake < self.jobs[0].end:
            if wake < math.inf:
                self.now = wake
            return None
        job = heapq.heappop(self.jobs)
        self.now = job.end
        self.is_busy[job.client] = False
        return job

    def _start_jobs(self, shortlist: _Shortlist) -> None:
        if self.fleet and shortlist.period != (period := self.fleet.period_at(self.now)):
            shortlist.jobs = []
            shortlist.period = period
        empty_draws = 0
        while len(self.jobs) < self.places and empty_draws < MOST_EMPTY_DRAWS:
            if shortlist.jobs:
                job = shortlist.jobs.pop()
                heapq.heappush(self.jobs, job._replace(end=self.now + job.end, number=self.started))
                self.started += 1
                self.is_busy[job.client] = True
                shortlist.attendance.started += 1
            elif len(population := self._population(idle_only=empty_draws > 0)):
                shortlist.jobs = self._draw(shortlist, population)
                if not shortlist.jobs:
                    empty_draws += 1
            else:
                return

    def _population(self, idle_only: bool) -> np.ndarray:
        """`idle_only` is for a sampler that has drawn only busy clients: it might choose the same ones again."""
        online = self.fleet.online(self.now) if self.fleet else self.selector.federation.trainable
        is_large = len(online) > LARGE_POPULATION * self.places
        return online if is_large and not idle_only else online[~self.is_busy[online]]

    def _draw(self, shortlist: _Shortlist, population: np.ndarray) -> list[ClientJob]:
        """Jobs for a buffer's worth of idle clients, in random order. One call for all is cheaper than one for each."""
        size = min(max(self.places - len(self.jobs), self.buffer), self.places)
        # A round's first draw has the keys of a synchronous round. Later ones differ, as a client may start twice.
        again = randomness.repetition(shortlist.draws)
        cohort = self.selector.draw(shortlist.round, shortlist.score, population, size, shortlist.draws)
        shortlist.draws += 1
        shortlist.attendance.polled += cohort.attendance.polled
        shortlist.attendance.polled_not_selected += cohort.attendance.polled_not_selected

        keys = randomness.mix(randomness.key(self.selector.seed, "batches", shortlist.round, *again), cohort.ids)
        chosen = np.unique(keys, return_index=True)[1]  # each client once, in the order of the random keys
        chosen = chosen[~self.is_busy[cohort.ids[chosen]]]
        if not len(chosen):
            return []
        ids = cohort.ids[chosen]
        keys = keys[chosen]
        effort = np.ones(len(chosen)) if cohort.effort is None else cohort.effort[chosen]
        seconds, arrives = self.timer(ids, keys, effort)
        columns = seconds, ids, keys, effort, arrives
        return [
            ClientJob(length, 0, client, shortlist.round, key, share, succeeds)
            for length, client, key, share, succeeds in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"now": self.now, "started": self.started, "jobs": list(self.jobs)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.now = state["now"]
        self.started = state["started"]
        self.jobs = [ClientJob(*job) for job in state["jobs"]]
        self.is_busy[:] = False
        self.is_busy[[job.client for job in self.jobs]] = True
