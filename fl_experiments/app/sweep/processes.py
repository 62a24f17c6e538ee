"""Runs a sweep's packs of jobs, in this process or in several workers, under one progress display."""

import importlib
import logging
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from tqdm import tqdm

from fl_experiments.app.config.composer import DictConfig
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.execution import Result
from fl_experiments.app.sweep import worker
from fl_experiments.app.sweep.jobs import record_lost_job, run_pack
from fl_experiments.app.sweep.packs import Division
from fl_experiments.app.sweep.watching import SweepProgress
from fl_experiments.app.terminal import Stop
from fl_experiments.engines import machine

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
"""How soon a signal is passed on to the workers."""
PATIENCE_SECONDS = 5.0
"""How long workers may take to end when they are told to, before they are killed."""


class _Outcomes:
    """The results of the jobs, as they come in."""

    def __init__(self, jobs: Mapping[str, Job], stop: Stop, progress: SweepProgress) -> None:
        self.jobs = jobs
        self.stop = stop
        self.progress = progress
        self.results: dict[str, Result] = {}

    def ended(self, name: str, result: Result) -> None:
        self.results[name] = result
        if not self.stop():
            self.progress.ended(name, self.jobs[name], result)


def run_divided(
    jobs: Mapping[str, Job],
    division: Division,
    folder: Path,
    root: DictConfig,
    stop: Stop,
    caller: Caller,
    progress: SweepProgress,
) -> dict[str, Result]:
    """Run the jobs, each in the subfolder of its name, and give their results. `root` is the sweep's config."""
    outcomes = _Outcomes(jobs, stop, progress)
    if division.processes == 1:
        merged = run_pack(jobs, folder, root.hydra.launcher.at_once, stop, caller, progress.reached, outcomes.ended)
    else:
        with closing(_WorkerPool(division, outcomes, folder, root, caller)) as workers:
            merged = workers.run()
    if merged > 1:
        log.info("Up to %d jobs trained as one computation", merged)
    return {name: outcomes.results.get(name, {"status": "interrupted"}) for name in jobs}


class _WorkerPool:
    """The parent's side: it hands packs to idle workers, takes in their reports, and replaces those that die."""

    def __init__(self, division: Division, outcomes: _Outcomes, folder: Path, root: DictConfig, caller: Caller) -> None:
        self.division = division
        self.outcomes = outcomes
        self.stop = outcomes.stop
        self.folder = folder
        self.root = root
        self.caller = caller
        self.pending = deque(division.packs)
        self.merged = 1
        self.alive: dict[int, worker.WorkerHandle] = {}
        self.busy: dict[int, Sequence[str]] = {}
        """The pack of each worker that has one, by the worker's number."""
        self.reports: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def run(self) -> int:
        """Run the packs until all have ended or a signal has come. Gives the most jobs that trained as one."""
        # The report's libraries take a second to import. That is done during the last packs, when no more forks follow.
        importing = threading.Thread(target=importlib.import_module, args=["fl_experiments.records.report.writing"])
        told_to_stop = False
        while self.busy or (self.pending and not self.stop()):
            if not self.stop():
                self._hand_out()
            elif not told_to_stop:
                told_to_stop = True
                for handle in self.alive.values():
                    worker.send(handle.orders, ("stop", self.stop.signal))
            if not self.pending and importing.ident is None:
                importing.start()
            self._take_report()
        if importing.ident is not None:
            importing.join()
        return self.merged

    def _hand_out(self) -> None:
        idle = [number for number in range(self.division.processes) if number not in self.busy]
        idle = idle[: len(self.pending)]
        for number in idle:  # all are started first, since sending waits for a new interpreter's imports
            if number not in self.alive:
                self._start(number)
        for number in idle:
            pack = self.pending.popleft()
            self.busy[number] = pack
            worker.send(self.alive[number].orders, ("run", {name: self.outcomes.jobs[name] for name in pack}))

    def _start(self, number: int) -> None:
        cores = max(machine.ALL_THREADS // self.division.processes, 1)
        assignment = worker.Assignment(number, cores, self.folder, self.root, self.caller)
        handle = worker.fork(assignment) if self.division.fork else worker.spawn(assignment)
        self.alive[number] = handle

        def read() -> None:
            with suppress(Exception), closing(handle.reports):  # a kill can tear the last report
                while True:
                    self.reports.put((number, worker.receive(handle.reports)))
            self.reports.put((number, ("gone",)))

        threading.Thread(target=read, daemon=True).start()

    def _take_report(self) -> None:
        try:
            number, report = self.reports.get(timeout=POLL_SECONDS)
        except Empty:
            return
        match report:
            case ("rounds", rounds):
                for name, reached in rounds.items():
                    self.outcomes.progress.reached(name, reached)
            case ("print", stream, text):
                tqdm.write(text, getattr(sys, stream), end="")
            case ("ended", name, result, error):
                self.caller.first_error = self.caller.first_error or error
                self.outcomes.ended(name, result)
            case ("idle", merged, received):
                del self.busy[number]
                self.merged = max(self.merged, merged)
                self.stop.signal = self.stop.signal or received  # a signal to one worker is meant for all
            case ("gone",):
                self._on_exit(number)

    def _on_exit(self, number: int) -> None:
        """A worker has ended. Unless the sweep is stopping, the jobs that it left unfinished have failed."""
        code = self._release(number)
        for name in self.busy.pop(number, ()):
            if name not in self.outcomes.results and not self.stop():
                job = self.outcomes.jobs[name]
                result = record_lost_job(job, self.folder / name, _cause_of_death(code), self.caller)
                self.outcomes.ended(name, result)

    def _release(self, number: int) -> int:
        """Wait for a worker's end, and give its exit code."""
        ended = self.alive.pop(number)
        with suppress(OSError):
            ended.orders.close()
        return ended.wait()

    def close(self) -> None:
        """End all workers. After a second Ctrl-C, some are busy, and their jobs stop at their last checkpoints."""
        if self.busy and not self.stop.signal:
            self.stop.signal = signal.SIGINT
        try:
            for number, handle in self.alive.items():
                worker.send(handle.orders, ("end", number in self.busy))
            deadline = time.monotonic() + PATIENCE_SECONDS
            while self.alive and time.monotonic() < deadline:
                self._take_report()
        finally:
            for number, handle in list(self.alive.items()):
                handle.kill()
                self._release(number)


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"Its process ended with the exit code {code}."
    cause = f"Its process was ended by signal {-code} ({signal.strsignal(-code)})."
    if code == -9:  # SIGKILL, which Windows does not define
        cause += " If memory ran out, lower hydra.launcher.processes or hydra.launcher.at_once."
    return cause
