"""From the command line's overrides to a run or a sweep that has passed the config's checks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from fl_experiments.app.config.composer import Composer, as_line, parse
from fl_experiments.app.config.job import Destination, Job
from fl_experiments.app.sweep.grid import sweep_jobs
from fl_experiments.errors import InputError, no_effect


@dataclass(frozen=True)
class PlannedRun:
    job: Job
    destination: Destination
    root: DictConfig


@dataclass(frozen=True)
class PlannedSweep:
    jobs: dict[str, Job]
    """By their folders' names; none in a search, whose sweeper proposes them."""
    destination: Destination
    root: DictConfig
    given: Sequence[Override]
    overrides: Sequence[Override]
    """The given ones, and the sweeper's `params`."""


def resumed_folder(overrides: Sequence[Override]) -> Path | None:
    named = [override.value() for override in overrides if override.key_or_group == "resume"]
    return Path(str(named[-1])).expanduser() if named and named[-1] is not None else None


def without_swept(overrides: Sequence[Override]) -> list[Override]:
    return [override for override in overrides if not override.is_sweep_override()]


def is_multirun(root: DictConfig) -> bool:
    return str(root.hydra.mode) == "RunMode.MULTIRUN"


def is_packed(root: DictConfig) -> bool:
    return root.hydra.runtime.choices["hydra/launcher"] == "packed"


def is_search(root: DictConfig) -> bool:
    return not root.hydra.sweeper._target_.endswith(".BasicSweeper")


def needs_hydra(root: DictConfig) -> bool:
    """Whether the config uses something of Hydra's that only its own launchers carry out."""
    own = root.hydra
    logs = own.runtime.choices["hydra/job_logging"] != "none" or own.verbose
    return bool(own.callbacks or own.job.env_set or own.job.chdir or logs)


def plan_run(composer: Composer, overrides: Sequence[Override]) -> PlannedRun:
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(f"{as_line(override)} lists several values. Add -m to sweep, or write a list as [a,b].")
    _refuse_key(overrides, "hydra.sweep.dir", "this is one run. Use hydra.run.dir, or add -m")
    job = composer.job(root := composer.compose(overrides))
    for key, reason in composer.idle_settings(job, overrides).items():
        raise no_effect(key, reason)
    if job.config["resume"]:
        raise InputError("resume is set in a file. Give it on the command line: resume=FOLDER.")
    return PlannedRun(job, composer.destination(root, "run"), root)


def plan_sweep(composer: Composer, given: Sequence[Override]) -> PlannedSweep:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("torchrun shares one run among processes. To spread a sweep, use hydra/launcher=joblib.")
    _refuse_key(given, "hydra.run.dir", "this is a sweep. Use hydra.sweep.dir")
    params = composer.base(without_swept(given)).hydra.sweeper.params or {}
    from_file, keys = parse([f"{key}={value}" for key, value in params.items()]), {e.get_key_element() for e in given}
    overrides = [*(override for override in from_file if override.get_key_element() not in keys), *given]
    fixed = without_swept(overrides)
    root = composer.compose(
        [each for each in fixed if composer.shapes(each) or composer.has_key(fixed, each.key_or_group)]
    )
    if is_packed(root) and needs_hydra(root) and not is_search(root):
        raise InputError(
            "Hydra's callbacks, logging, chdir and env_set need one of its launchers. Add hydra/launcher=basic."
        )
    if is_packed(root) and not (isinstance(root.hydra.launcher.at_once, int) and root.hydra.launcher.at_once >= 1):
        raise InputError("hydra.launcher.at_once must be a whole number of at least 1.")
    jobs = {} if is_search(root) else sweep_jobs(composer, overrides)
    return PlannedSweep(jobs, composer.destination(root, "sweep"), root, given, overrides)


def _refuse_key(overrides: Sequence[Override], key: str, reason: str) -> None:
    if any(override.key_or_group == key for override in overrides):
        raise InputError(f"{key} has no effect, because {reason}.")
