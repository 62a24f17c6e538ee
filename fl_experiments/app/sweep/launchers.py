"""Runs jobs under Hydra's own launchers and callbacks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fl_experiments.app.config import runtime
from fl_experiments.app.config.composer import Composer, DictConfig
from fl_experiments.app.config.job import Job
from fl_experiments.app.terminal import beside_hydra


def launch(jobs: Sequence[Job], root: DictConfig, folder: Path, composer: Composer, run: Callable[[int], Any]) -> None:
    """Call `run` with each job's position in `jobs`, wherever and however the launcher in `root` does that.

    `folder` is the sweep's. Callbacks get what `run` returns.
    """
    positions = {tuple(job.overrides): position for position, job in enumerate(jobs)}
    runtime.run_many(
        root,
        folder,
        composer,
        configs=lambda overrides: runtime.job_config(jobs[positions[tuple(overrides)]], root),
        task=as_task(lambda hydra: run(positions[tuple(runtime.overrides_of(hydra))])),
        jobs=[job.overrides for job in jobs],
    )


def launch_one(job: Job, root: DictConfig, folder: Path, composer: Composer, run: Callable[[], Any]) -> None:
    """Call `run` as a single run in `folder`, with the callbacks, logging and environment that `root` asks for."""
    runtime.run_one(runtime.job_config(job, root), folder, composer, as_task(lambda _: run()))


def as_task(run: runtime.JobFunction) -> runtime.JobFunction:
    """`run`, with each of its log lines shown once although Hydra has set up logging too."""

    def task(hydra: DictConfig) -> Any:
        with beside_hydra(hydra_shows=hydra.job_logging.root is not None):
            return run(hydra)

    return task
