"""A job in the process of one of Hydra's launchers, which a cluster may stop and start again."""

import math
import os
import platform
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import torch
from filelock import FileLock, Timeout

from fl_experiments.app.config import hydra_keys
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.execution import Result
from fl_experiments.app.sweep.jobs import run_job
from fl_experiments.app.terminal import Stop
from fl_experiments.errors import closed_output_ignored
from fl_experiments.records.report.request import as_moment
from fl_experiments.records.results import validation_score


def run_launched(job: Job, folder: Path, sweep_folder: Path | None = None) -> float:
    """Run a job, and give its validation score, or NaN if it has none."""
    with closed_output_ignored(), _free_gpu(job, sweep_folder or folder.parent) as index:
        if index is not None:
            os.environ["LOCAL_RANK"] = str(index)  # what device.index=null reads
        if (notice := hydra_keys.submitit_notice()) is not None:
            result = _run_under_submitit(job, folder, notice)
        else:
            with Stop().listening() as stop:
                result = run_job(job, folder, stop, Caller())
            if stop():
                raise KeyboardInterrupt
    if result["status"] != "finished":
        return math.nan
    return validation_score(folder, as_moment(job.config["report"]["round"]))


def _run_under_submitit(job: Job, folder: Path, notice: int) -> Result:
    """Hold the cluster's signals back until a checkpoint is written, and then let submitit answer them.

    A warning comes `notice` seconds before the time limit, or with a pre-emption. submitit answers it by requeueing the
    job, and exits. It ignores SIGTERM, which may come before the warning. So after SIGTERM the job goes on from its
    checkpoint, until it is warned or killed.
    """
    from submitit import JobEnvironment
    from submitit.core.utils import UncompletedJobError

    warning = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    requeue = signal.getsignal(warning)
    while True:
        result: Result = {"status": "interrupted"}
        # Half the notice is for ending the round, and half for requeueing.
        with suppress(KeyboardInterrupt), _ClusterStop(warning, max(notice // 2, 1)).listening() as stop:
            result = run_job(job, folder, stop, Caller())
        if result["status"] != "interrupted":
            return result
        if stop.warned and callable(requeue):
            with suppress(UncompletedJobError):  # it has been requeued too often, and stays interrupted
                requeue(warning, None)
            return result
        if stop.signal != signal.SIGTERM:
            raise KeyboardInterrupt


class _ClusterStop(Stop):
    """Also stops for a cluster's warning. A round that then takes over `patience` seconds is given up."""

    def __init__(self, warning: signal.Signals, patience: int) -> None:
        self.warning = warning
        self.patience = patience
        self.warned = False
        self.signals = (*self.signals, warning, signal.SIGALRM)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGALRM:
            raise KeyboardInterrupt
        if number == self.warning and not self.warned:
            self.warned = True
            signal.alarm(self.patience)
        self.signal = number

    @contextmanager
    def listening(self) -> Iterator["_ClusterStop"]:
        with super().listening():
            try:
                yield self
            finally:
                signal.alarm(0)


@contextmanager
def _free_gpu(job: Job, sweep: Path) -> Iterator[int | None]:
    """Jobs that run at the same time on one machine each take a GPU of their own, while there are enough."""
    may_choose = job.config["device"].get("index", 0) is None
    gpus = torch.cuda.device_count() if may_choose else 0
    for index in range(gpus):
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
