"""A sweep whose jobs a sweeper such as Optuna's proposes."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from fl_experiments.app.config.composer import Composer, as_line, parse, quoted, target_key
from fl_experiments.app.planning import PlannedSweep, is_packed, plan_run, without_swept
from fl_experiments.app.run.execution import Execution
from fl_experiments.app.sweep.grid import folder_name, swept_values
from fl_experiments.app.sweep.jobs import run_launched
from fl_experiments.app.sweep.launchers import call_hydra
from fl_experiments.app.terminal import logged
from fl_experiments.errors import InputError
from fl_experiments.records.claims import new_folder
from fl_experiments.records.run_folder import write_result


def search(sweep: PlannedSweep, composer: Composer, folder: Path) -> None:
    swept = [target_key(each) for each in sweep.overrides if each.is_sweep_override()]
    direction, folder = _direction(sweep, composer), folder.absolute()
    worst, user_dir, name = -math.inf if direction == "maximize" else math.inf, composer.user_dir, composer.name

    def trial(_: DictConfig) -> float:
        own = HydraConfig.get()
        number, proposed = int(own.job.num), parse(list(own.overrides.task))
        values, position = swept_values(proposed, swept), {"index": number, "keys": swept}
        place = new_folder(folder / f"{number}_{folder_name(values, swept)}")
        try:
            job = plan_run(Composer(user_dir, name), proposed).job
        except InputError as error:
            write_result(place, {"status": "failed", "error": str(error), "settings": values, "sweep": position})
            return worst
        score = run_launched(replace(job, sweep=position), place)
        return worst if math.isnan(score) else score

    lines = [as_line(each) for each in sweep.given if each.key_or_group != "hydra.sweep.dir"]
    lines += [f"hydra.sweep.dir={quoted(str(folder))}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"]
    lines += [f"hydra.sweeper.direction={direction}"] * ("direction" in sweep.root.hydra.sweeper)
    lines += ["hydra/launcher=basic"] * is_packed(sweep.root)
    call_hydra(trial, composer, name, ["-m", *lines])


def _direction(sweep: PlannedSweep, composer: Composer) -> str:
    """That of the score which a run returns. Building one run also checks the keys that are not searched."""
    fixed = [each for each in without_swept(sweep.overrides) if each.key_or_group != "hydra.sweep.dir"]
    for each in sweep.overrides:
        if not composer.shapes(each) and not composer.has_key(fixed, each.key_or_group):
            raise composer.no_such_key(fixed, each.key_or_group)
    with logged(logging.ERROR):
        loop = Execution(plan_run(composer, fixed).job).loop
    if loop.metric is None:
        raise InputError("A search needs a validation score. Raise data.val_fraction.")
    direction = {"max": "maximize", "min": "minimize"}[loop.mode]
    if any(each.key_or_group == "hydra.sweeper.direction" and each.value() != direction for each in sweep.given):
        raise InputError(
            f"A run returns {loop.metric}, which a search must {direction}. Remove hydra.sweeper.direction."
        )
    return direction
