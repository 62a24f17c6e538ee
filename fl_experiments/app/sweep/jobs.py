"""Runs a sweep's jobs: side by side in this process, or one in a launcher's."""

import logging
import math
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from fl_experiments.app.config.comparison import job_differences, settings_of
from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.execution import Execution, Result, identity, log_failure
from fl_experiments.app.terminal import Progress, Stop, logged
from fl_experiments.engines.packing import run_together
from fl_experiments.errors import InputError, StorageError, closed_output_ignored, describe
from fl_experiments.records import checkpoints, claims, outcome
from fl_experiments.records.run_folder import write_failure_to_start

ENDED = ("finished", "diverged")


def checkpoint_to_continue(folder: Path) -> dict[str, Any] | None:
    """A job's newest checkpoint, upgraded, or None if the job starts at round 0.

    A job that never got past its checkpoint of round 0 starts anew, so that the code which failed it may be mended.
    """
    checkpoint = checkpoints.read_latest(folder)
    if checkpoint is None:
        outcome.require_no_progress(folder)
        return None
    has_ended = outcome.read_result(folder).get("status") in ENDED or (folder / outcome.MODEL).exists()
    return upgrade(checkpoint) if checkpoint["round"] or has_ended or (folder / outcome.SET_ASIDE).exists() else None


def run_job(job: Job, folder: Path, stop: Stop, progress: Callable[[int], None] = lambda round: None) -> Result:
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
            execution = Execution(job, checkpoint=checkpoint)
        except Exception as error:
            log_failure(error)
            write_failure_to_start(folder, result := {"status": "failed", "error": describe(error), **identity(job)})
            return result
        return execution.run(folder, stop, lambda round, _: progress(round))


def run_packed(jobs: Mapping[str, Job], folder: Path, at_once: int, stop: Stop) -> dict[str, Result]:
    """Run the jobs side by side in this process, each in the subfolder of its name, and give their results."""
    results: dict[str, Result] = {}
    done = dict.fromkeys(jobs, 0)

    def reached(name: str, round: int) -> None:
        progress.advance(round - done[name], f"{len(results)} of {len(jobs)} jobs done")
        done[name] = round

    def run(name: str) -> None:
        results[name] = run_job(jobs[name], folder / name, stop, partial(reached, name))
        if not stop():
            reached(name, jobs[name].config["rounds"])

    with closing(Progress(sum(job.config["rounds"] for job in jobs.values()))) as progress:
        run_together((partial(run, name) for name in jobs), at_once)
    return results


def run_launched(job: Job, folder: Path, sweep_folder: Path | None = None) -> float:
    """Run a job in one of Hydra's launchers, and give its best validation score, or NaN if it has none."""
    with closed_output_ignored(), Stop().listening() as stop, _free_gpu(job, sweep_folder or folder.parent) as index:
        if index is not None:
            os.environ["LOCAL_RANK"] = str(index)  # what device.index=null reads
        result = run_job(job, folder, stop)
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
