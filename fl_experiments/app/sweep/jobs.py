"""Runs a sweep's jobs: side by side in this process, or one in a launcher's."""

import logging
import math
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from fl_experiments.app.config.comparison import differences, extends, settings_of
from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.execution import Execution, Result, describe, identity, log_failure
from fl_experiments.app.terminal import Progress, Stop, logged
from fl_experiments.engines.packing import run_together
from fl_experiments.errors import InputError, StorageError
from fl_experiments.records import checkpoints, claims
from fl_experiments.records.run_folder import write_result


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
            if checkpoint := checkpoints.read_latest(folder):
                stored = settings_of(checkpoint := upgrade(checkpoint))
                if not extends(job, stored) and (changed := [*differences(job, stored).values()]):
                    raise InputError(f"Its checkpoint has another config: {'; '.join(changed[:5])}.")
            execution = Execution(job, checkpoint=checkpoint)
        except Exception as error:
            log_failure(error)
            write_result(folder, result := {"status": "failed", "error": describe(error), **identity(job)})
            return result
        return execution.run(folder, stop, lambda round, _: progress(round))


def run_packed(jobs: Mapping[str, Job], folder: Path, at_once: int, stop: Stop) -> dict[str, Result]:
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


def run_launched(job: Job, folder: Path) -> float:
    """A job in one of Hydra's launchers. It gives its validation score, or the worst possible one."""
    with Stop().listening() as stop, _free_gpu(job, folder.parent) as index:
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
