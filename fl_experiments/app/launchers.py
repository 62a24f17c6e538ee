"""Hands jobs to Hydra's own launchers, sweepers and callbacks."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from fl_experiments.app.composer import Composer, as_line, parse, quoted, target_key
from fl_experiments.app.config_files import BUILT_IN
from fl_experiments.app.job import Job
from fl_experiments.app.planning import folder_name, single_job
from fl_experiments.errors import InputError

_NOT_PASSED_ON = ("mode", "searchpath", "run", "sweep", "sweeper", "overrides", "runtime", "help", "hydra_help")


def call_hydra(task: Callable[[DictConfig], Any], composer: Composer, name: str, arguments: Sequence[str]) -> None:
    """`hydra.main` reads the command line by itself."""
    before = sys.argv
    sys.argv = [before[0], *(f"--config-dir={each}" for each in composer.folders if each != BUILT_IN), *arguments]
    try:
        hydra.main(str(BUILT_IN), name, version_base="1.3")(task)()
    finally:
        sys.argv = before


def launch(jobs: Sequence[Job], root: DictConfig, folder: Path, composer: Composer, run: Callable[[int], Any]) -> None:
    """Call `run` with each job's position, wherever and however the launcher in `root` does that.

    The jobs are no longer a grid, so each becomes an option of one swept group. Their folders are ours to write.
    """
    store, own = ConfigStore.instance(), root.hydra
    settings = {key: each for key, each in OmegaConf.to_container(own).items() if key not in _NOT_PASSED_ON}  # type: ignore[union-attr]
    settings["job"] = {key: settings["job"][key] for key in ("name", "chdir", "env_set", "env_copy")}
    settings |= {"sweep": {"dir": str(folder.absolute()), "subdir": "."}, "output_subdir": None}
    launcher = own.runtime.choices["hydra/launcher"]
    if launcher == "packed":
        launcher, _ = "basic", settings.pop("launcher")
    defaults = ["_self_", {"job": "n0"}, {"override hydra/launcher": launcher}, {"override hydra/job_logging": "none"}]
    store.store("launched", {"defaults": defaults, "hydra": settings})
    for number, job in enumerate(jobs):
        store.store(f"n{number}", job.config, group="job", package="_global_")
    numbers = ",".join(f"n{number}" for number in range(len(jobs)))
    call_hydra(
        lambda _: run(int(HydraConfig.get().runtime.choices["job"][1:])), composer, "launched", ["-m", f"job={numbers}"]
    )


def search(composer: Composer, overrides: Sequence[Override], given: Sequence[Override], folder: Path) -> None:
    """Let a sweeper such as Optuna's propose the jobs. `overrides` include the sweeper's `params`; `given` do not."""
    from fl_experiments.app.execution import Execution
    from fl_experiments.app.sweeping import run_launched
    from fl_experiments.app.terminal import logged
    from fl_experiments.records.claims import new_folder

    fixed = [each for each in overrides if not each.is_sweep_override()]
    swept = [target_key(each) for each in overrides if each.is_sweep_override()]
    for each in overrides:
        if not composer.shapes(each) and not composer.has_key(fixed, each.key_or_group):
            raise composer.no_such_key(fixed, each.key_or_group)
    with logged(shown_from=40):
        loop = Execution(single_job(composer, fixed)).loop
    if loop.metric is None:
        raise InputError("A search needs a validation score. Raise data.val_fraction.")
    direction = {"max": "maximize", "min": "minimize"}[loop.mode]
    if any(each.key_or_group == "hydra.sweeper.direction" and each.value() != direction for each in given):
        raise InputError(
            f"A run returns {loop.metric}, which a search must {direction}. Remove hydra.sweeper.direction."
        )
    folder, worst = folder.absolute(), -math.inf if loop.mode == "max" else math.inf

    def trial(_: DictConfig) -> float:
        own = HydraConfig.get()
        number, proposed = int(own.job.num), parse(list(own.overrides.task))
        values = {target_key(each): each.get_value_element_as_str() for each in proposed if target_key(each) in swept}
        place = new_folder(folder / f"{number}_{folder_name(values, swept)}")
        try:
            job = single_job(Composer(user_dir, name), proposed)
        except InputError as error:
            _refused(place, error, values, {"index": number, "keys": swept})
            return worst
        score = run_launched(replace(job, sweep={"index": number, "keys": swept}), place)
        return worst if math.isnan(score) else score

    user_dir, name = composer.user_dir, composer.name
    lines = [as_line(each) for each in given if each.key_or_group != "hydra.sweep.dir"]
    lines += [f"hydra.sweep.dir={quoted(str(folder))}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"]
    root = composer.base(fixed).hydra
    lines += [f"hydra.sweeper.direction={direction}"] * ("direction" in root.sweeper)
    lines += ["hydra/launcher=basic"] * (root.runtime.choices["hydra/launcher"] == "packed")
    call_hydra(trial, composer, name, ["-m", *lines])


def _refused(folder: Path, error: InputError, values: Mapping[str, str], sweep: Mapping[str, Any]) -> None:
    from fl_experiments.records.run_folder import write_result

    write_result(folder, {"status": "failed", "error": str(error), "settings": dict(values), "sweep": dict(sweep)})
