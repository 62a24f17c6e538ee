"""From the command line's overrides to a run or a sweep that has passed the config's checks."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fl_experiments.app.config import hydra_keys, runtime
from fl_experiments.app.config.checks import refuse_passwords
from fl_experiments.app.config.composer import Composer, DictConfig, Override, as_line, parse
from fl_experiments.app.config.hydra_keys import is_multirun, is_packed, is_search, is_slurm
from fl_experiments.app.config.job import Destination, Job
from fl_experiments.app.config.nodes import as_plain
from fl_experiments.app.config.overrides import keys_set, without_swept
from fl_experiments.app.sweep.grid import MOST_JOBS, require_few_jobs, sweep_jobs, sweep_root, without_globs
from fl_experiments.app.sweep.leaving_out import with_each_left_out
from fl_experiments.core.nested import is_within
from fl_experiments.errors import InputError, no_effect

if TYPE_CHECKING:
    from fl_experiments.data.dataset import Dataset

REQUEUES = 10
"""How often a job on Slurm is requeued at its time limit. Hydra's default is 0, as it cannot know that jobs resume."""


@dataclass(frozen=True)
class PlannedRun:
    """One run that is ready to start. `root` is its unresolved config, with the `hydra` section."""

    job: Job
    destination: Destination
    root: DictConfig
    for_hydra: Sequence[str] = ()
    """The settings, such as `hydra.callbacks`, for which Hydra's own code must run the job."""


@dataclass(frozen=True)
class PlannedSweep:
    """A sweep that is ready to start. `root` is its config without the swept values, with the `hydra` section."""

    jobs: dict[str, Job]
    """The jobs by their folders, relative to the sweep's. A search has none yet, since its sweeper proposes them."""
    destination: Destination
    root: DictConfig
    given: Sequence[Override]
    overrides: Sequence[Override]
    """The `given` overrides, together with those in `hydra.sweeper.params`."""


def resumed_folder(overrides: Sequence[Override]) -> Path | None:
    """The folder that `resume=` names, if any."""
    values = [override.value() for override in overrides if override.key_or_group == "resume"]
    if not values or values[-1] is None:
        return None
    return Path(str(values[-1])).expanduser()


def plan_run(composer: Composer, overrides: Sequence[Override], with_hydra: bool = False) -> PlannedRun:
    """Compose and check one run. Settings that need Hydra to start the job are refused, unless `with_hydra` is set."""
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(f"{as_line(override)} lists several values. Add -m to sweep, or write a list as [a,b].")
    root = composer.compose(overrides)
    _refuse_keys(overrides, "this is one run. Use hydra.run.dir, or add -m", "hydra.sweep")
    _refuse_keys(overrides, "this is one run, which keeps its frozen tensors itself", "checkpoint.share_frozen")
    _refuse_keys(overrides, "this is one run. Add -m", "hydra.launcher", "hydra.sweeper", "hydra/sweeper")
    _refuse_keys(overrides, "one run has no table. Remove it, or add -m", "report")
    _refuse_keys(overrides, "one run has nothing to tune. Remove it, or add -m", "tuning")
    if not is_packed(root):
        raise InputError("hydra/launcher applies to sweeps only. Add -m.")
    if is_multirun(root):
        _refuse_keys(overrides, "this is one run. Remove it", "hydra.mode")
    for_hydra = hydra_keys.run_by_hydra(root, composer.hydra_keys_set(overrides))
    if for_hydra and not with_hydra:
        raise InputError(f"{for_hydra[0]} works only on the command line, where Hydra starts the job. Remove it.")
    runtime.require_callbacks(root)

    destination = composer.destination(root, "run")
    root.hydra.mode = "RUN"
    root.hydra.runtime.output_dir = hydra_keys.literal(str(destination.path.absolute()))
    job = checked_job(composer, root, overrides)
    destination = _fixed_if_named(destination, [job])
    if not destination.chosen:
        root.hydra.runtime.output_dir = "???"  # the folder may yet get a number
    return PlannedRun(job, destination, root, for_hydra)


def checked_job(composer: Composer, config: DictConfig, overrides: Sequence[Override]) -> Job:
    """The job of a config that is no part of a grid. A setting that has no effect in it is refused."""
    job = composer.job(config, overrides)
    if idle := composer.idle_settings(job, overrides):
        key = next(iter(idle))
        raise no_effect(key, idle[key])
    if job.config["resume"]:
        raise InputError("resume is set in a file or a preview. Give it on a run's command line: resume=FOLDER.")
    return job


def plan_sweep(composer: Composer, given: Sequence[Override], data: "Dataset | None" = None) -> PlannedSweep:
    """Compose and check every job of a sweep, from the given overrides and those in `hydra.sweeper.params`.

    `data` is a dataset from Python that stands in for the config's.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("torchrun shares one run among processes. To spread a sweep, use hydra/launcher=joblib.")
    _refuse_keys(given, "this is a sweep. Use hydra.sweep.dir", "hydra.run")
    may_choose_sweeper = ("hydra/sweeper", "hydra.sweeper._target_", "hydra.searchpath", "experiment")
    if composer.name == "config" and not any(override.key_or_group in may_choose_sweeper for override in given):
        require_few_jobs(given)  # it is a grid, so no config needs composing to refuse it
    base = composer.base(given)
    if not is_multirun(base) and base.hydra.mode is not None:
        _refuse_keys(given, "-m makes this a sweep. Remove one of them", "hydra.mode")

    overrides = without_globs(composer, _with_sweeper_params(base, given))
    for override in overrides:
        if override.is_sweep_override() and is_within(override.key_or_group, "report", "tracker", "tuning"):
            raise InputError(f"{as_line(override)} cannot be swept, since it does not change a run. Give it one value.")
    overrides = with_each_left_out(composer, overrides, data)

    root = sweep_root(composer, overrides)
    refuse_passwords(as_plain(root, resolve=False))
    _check_launcher_and_sweeper(root)
    runtime.require_callbacks(root)
    destination = composer.destination(root, "sweep")
    jobs = {} if is_search(root) else sweep_jobs(composer, overrides, root)
    if is_packed(root) and (batch := root.hydra.sweeper.get("max_batch_size")):
        root.hydra.launcher.at_once = min(root.hydra.launcher.at_once, batch)
    if is_slurm(root) and "hydra.launcher.max_num_timeout" not in composer.hydra_keys_set(without_swept(overrides)):
        root.hydra.launcher.max_num_timeout = REQUEUES
    return PlannedSweep(jobs, _fixed_if_named(destination, jobs.values()), root, given, overrides)


def _with_sweeper_params(base: DictConfig, given: Sequence[Override]) -> list[Override]:
    """The overrides in `hydra.sweeper.params` whose keys are not given, followed by the given ones."""
    params = base.hydra.sweeper.get("params") or {}
    from_file = parse([f"{key}={value}" for key, value in params.items()])
    given_keys = {override.get_key_element() for override in given}
    return [*(override for override in from_file if override.get_key_element() not in given_keys), *given]


def _check_launcher_and_sweeper(root: DictConfig) -> None:
    """Refuse unknown keys and impossible counts. The plugins that Hydra builds refuse unknown keys themselves."""
    launcher = root.hydra.launcher
    sweeper = root.hydra.sweeper
    counts = {f"hydra.sweeper.{name}": sweeper.get(name) for name in ("max_batch_size", "n_trials", "n_jobs")}
    if not is_search(root):
        _require_known_keys(root, "sweeper", "max_batch_size", "params")
    if is_packed(root):
        _require_known_keys(root, "launcher", "at_once", "processes")
        if is_search(root) and launcher.get("processes") is not None:
            raise no_effect("hydra.launcher.processes", "a search runs its trials through Hydra's launchers")
        counts["hydra.launcher.at_once"] = launcher.get("at_once") or 0  # the only one that may not be null
        counts["hydra.launcher.processes"] = launcher.get("processes")
    if is_slurm(root) and launcher.signal_delay_s >= 60 * launcher.timeout_min:
        raise InputError(
            f"Slurm would stop each job as it starts: hydra.launcher.signal_delay_s={launcher.signal_delay_s} seconds "
            f"before a time limit of {launcher.timeout_min} min. Lower that, or raise hydra.launcher.timeout_min."
        )
    for key, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise InputError(f"{key} must be a whole number of at least 1.")
    if (counts["hydra.sweeper.n_trials"] or 0) > MOST_JOBS:
        raise InputError(f"hydra.sweeper.n_trials is {sweeper.n_trials:,}, and the limit is {MOST_JOBS:,}. Lower it.")


def _require_known_keys(root: DictConfig, section: str, *known: str) -> None:
    if unknown := sorted(set(root.hydra[section]) - {"_target_", *known}):
        raise no_effect(f"hydra.{section}.{unknown[0]}", f"this {section} takes only {' and '.join(known)}")


def _fixed_if_named(destination: Destination, jobs: Iterable[Job]) -> Destination:
    """Treat a default folder as chosen if a setting holds its name, so that no number is added to it later."""
    named = destination.chosen or any(destination.path.name in str(job.config) for job in jobs)
    return replace(destination, chosen=named)


def _refuse_keys(overrides: Sequence[Override], reason: str, *sections: str) -> None:
    for override in overrides:
        for key in keys_set(override):
            if is_within(key, *sections):
                raise InputError(f"{key} has no effect, because {reason}.")
