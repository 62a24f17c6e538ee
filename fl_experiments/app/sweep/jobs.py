"""Runs a sweep's jobs in this process: one, or a pack of them side by side."""

import logging
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from greenlet import getcurrent, greenlet

from fl_experiments.app.config.job import Job
from fl_experiments.app.run.again import FolderState, checkpoint_to_continue, folder_state
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.execution import Execution, Result, identity, log_failure
from fl_experiments.app.run.scores import log_scores
from fl_experiments.app.sweep.watching import JobProgress
from fl_experiments.app.terminal import Stop, collect_log
from fl_experiments.engines import machine
from fl_experiments.engines.packing import run_together
from fl_experiments.errors import InputError, StorageError, describe
from fl_experiments.records import claims, outcome
from fl_experiments.records.run_folder import write_failure_to_start, write_result

log = logging.getLogger(__name__)


def run_job(
    job: Job, folder: Path, stop: Stop, caller: Caller, progress: Callable[[JobProgress], None] = lambda reached: None
) -> Result:
    """Start or resume a job, and give its result. An error is recorded in the job's folder, and is not raised."""
    if stop():
        return {"status": "interrupted"}
    with collect_log(logging.ERROR) as job_log, ExitStack() as stack:
        try:
            stack.enter_context(claims.lock(folder))
        except (InputError, StorageError) as error:
            return {"status": "failed", "error": str(error)}
        job_log.attach(folder / "run.log")
        try:
            # A cluster may start a job again that has just finished.
            if folder_state(job, folder, caller.given) is FolderState.DONE:
                return outcome.read_result(folder)
            execution = _build_or_resume(job, folder, caller)
        except Exception as error:
            log_failure(error)
            caller.first_error = caller.first_error or error
            result = {"status": "failed", "error": describe(error), **identity(job)}
            write_failure_to_start(folder, result)
            return result

        def after_round(round: int, scores: Mapping[str, float]) -> None:
            select = {"metric": execution.loop.metric, "mode": execution.loop.mode}
            progress(JobProgress.of({"rounds": round, "metrics": scores, "select": select}))

        result = execution.run(folder, stop, after_round)
        if result["status"] == "paused":
            log.info("Paused after round %d, for tuning=halving to decide whether it goes on", result["rounds"])
        if result["status"] == "finished":
            log_scores(execution, result)
        if result["status"] == "failed":
            caller.first_error = caller.first_error or execution.error
        if result["status"] == "interrupted":  # a KeyboardInterrupt in one job is meant for all
            log.info("Interrupted after round %d", result["rounds"])
            stop.signal = stop.signal or signal.SIGINT
        return result


def _build_or_resume(job: Job, folder: Path, caller: Caller) -> Execution:
    """The job, built at its newest checkpoint or else at its start."""
    if checkpoint := checkpoint_to_continue(folder):
        if not job.config["device"].get("threads"):  # it may have begun in a process with more cores
            checkpoint["fixed"]["threads"] = min(checkpoint["fixed"]["threads"], machine.ALL_THREADS)
        log.info("Resuming after round %d", checkpoint["round"])
    return Execution(job, caller.given, checkpoint, caller.callbacks)


def run_pack(
    jobs: Mapping[str, Job],
    folder: Path,
    at_once: int,
    stop: Stop,
    caller: Caller,
    reached: Callable[[str, JobProgress], None],
    ended: Callable[[str, Result], None],
) -> int:
    """Run the jobs side by side, each in the subfolder of its name, and give the most that trained as one.

    `reached` gets a job's name and progress after each round, and `ended` gets its name and result.
    """
    started: list[greenlet] = []

    def run(name: str) -> None:
        started.append(getcurrent())
        ended(name, run_job(jobs[name], folder / name, stop, caller, partial(reached, name)))

    try:
        return run_together((partial(run, name) for name in jobs), at_once)
    finally:  # After a second Ctrl-C, jobs are still waiting. A notebook lives on, so they must free their folders.
        for waiting in started:
            if not waiting.dead:
                waiting.throw(KeyboardInterrupt)


def record_lost_job(job: Job, folder: Path, cause: str, caller: Caller) -> Result:
    """Mark a job as failed whose process died, unless it had ended before that. Gives its result."""
    result = {"status": "failed", "error": f"{cause} Repeat the sweep to resume it.", **identity(job)}
    with suppress(InputError, StorageError), claims.lock(folder), collect_log(logging.CRITICAL) as job_log:
        job_log.attach(folder / "run.log")
        stored = outcome.read_result(folder)
        if folder_state(job, folder, caller.given) is FolderState.DONE:
            return stored
        log.error("%s", result["error"])
        if stored.get("status") == "interrupted":
            write_result(folder, stored | result)
        else:
            write_failure_to_start(folder, result)
    return result
