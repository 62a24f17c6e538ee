"""Runs a sweep's jobs: side by side in this process, or one in a launcher's."""

import logging
import math
import os
import platform
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from greenlet import getcurrent, greenlet

from fl_experiments.app.config.comparison import job_differences, settings_of
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.again import checkpoint_to_continue
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.callbacks import Callback
from fl_experiments.app.run.execution import Execution, Result, identity, log_failure
from fl_experiments.app.terminal import Progress, Stop, logged
from fl_experiments.engines.packing import run_together
from fl_experiments.errors import InputError, StorageError, closed_output_ignored, describe
from fl_experiments.records import claims
from fl_experiments.records.run_folder import write_failure_to_start

log = logging.getLogger(__name__)


@dataclass
class Caller:
    """What `fl_experiments.sweep` adds to a sweep. The defaults are those of the command line."""

    given: PythonParts = field(default_factory=PythonParts)
    callbacks: Sequence[Callback] = ()
    shown: bool = True
    folder_key: str = "hydra.sweep.dir"
    """How this caller names the sweep's folder."""
    first_error: BaseException | None = None
    """That of the first job that failed in this process."""


def run_job(
    job: Job, folder: Path, stop: Stop, caller: Caller, progress: Callable[[int], None] = lambda round: None
) -> Result:
    """Start or resume a job. Whatever goes wrong stays in its folder."""
    if stop():
        return {"status": "interrupted"}
    with logged(logging.ERROR) as job_log, ExitStack() as held:
        try:
            held.enter_context(claims.lock(folder))
        except (InputError, StorageError) as error:
            return {"status": "failed", "error": str(error)}
        job_log.attach(folder / "run.log")
        try:
            checkpoint = checkpoint_to_continue(folder)
            if checkpoint and (changed := job_differences(job, settings_of(checkpoint))):
                raise InputError(f"Its checkpoint has another config: {'; '.join(changed[:5])}.")
            execution = Execution(job, caller.given, checkpoint, caller.callbacks)
        except Exception as error:
            log_failure(error)
            caller.first_error = caller.first_error or error
            write_failure_to_start(folder, result := {"status": "failed", "error": describe(error), **identity(job)})
            return result
        result = execution.run(folder, stop, lambda round, _: progress(round))
        if result["status"] == "failed":
            caller.first_error = caller.first_error or execution.error
        if result["status"] == "interrupted":  # a KeyboardInterrupt in one job is meant for all
            stop.signal = stop.signal or signal.SIGINT
        return result


def run_packed(jobs: Mapping[str, Job], folder: Path, at_once: int, stop: Stop, caller: Caller) -> dict[str, Result]:
    """Run the jobs side by side in this process, each in the subfolder of its name, and give their results."""
    results: dict[str, Result] = {}
    done, started = dict.fromkeys(jobs, 0), list[greenlet]()

    def reached(name: str, round: int) -> None:
        progress.advance(round - done[name], f"{len(results)} of {len(jobs)} jobs done")
        done[name] = round

    def run(name: str) -> None:
        started.append(getcurrent())
        results[name] = run_job(jobs[name], folder / name, stop, caller, partial(reached, name))
        if not stop():
            reached(name, jobs[name].config["rounds"])

    rounds = sum(job.config["rounds"] for job in jobs.values())
    with closing(Progress(rounds, shown=caller.shown, label="Rounds of all jobs:")) as progress:
        try:
            if (merged := run_together((partial(run, name) for name in jobs), at_once)) > 1:
                log.info("Up to %d jobs trained as one computation", merged)
        finally:  # After a second Ctrl-C, jobs are still waiting. A notebook lives on, so they must free their folders.
            for waiting in started:
                if not waiting.dead:
                    waiting.throw(KeyboardInterrupt)
    return results


def run_launched(job: Job, folder: Path, sweep_folder: Path | None = None) -> float:
    """Run a job in one of Hydra's launchers, and give its best validation score, or NaN if it has none."""
    with closed_output_ignored(), Stop().listening() as stop, _free_gpu(job, sweep_folder or folder.parent) as index:
        if index is not None:
            os.environ["LOCAL_RANK"] = str(index)  # what device.index=null reads
        result = run_job(job, folder, stop, Caller())
    if stop():
        raise KeyboardInterrupt
    if result["status"] == "finished" and "best" in result:
        return result["best"]["metrics"][result["select"]["metric"]]
    return math.nan


@contextmanager
def _free_gpu(job: Job, sweep: Path) -> Iterator[int | None]:
    """Jobs that run at the same time on one machine each take a GPU of their own, while there are enough."""
    for index in range(torch.cuda.device_count() if job.config["device"].get("index", 0) is None else 0):
        lock = FileLock(sweep / f".gpu-{platform.node()}-{index}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            continue
        try:
            yield index
        finally:
            lock.release()
        return
    yield None
