"""A sweep whose jobs a sweeper such as Optuna's proposes."""

import copy
import glob
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fl_experiments.app.config import hydra_keys, runtime
from fl_experiments.app.config.composer import Composer, DictConfig, Override, as_line, parse, target_key
from fl_experiments.app.config.hydra_keys import is_packed, is_slurm
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.config.overrides import without_swept
from fl_experiments.app.planning import PlannedSweep, checked_job
from fl_experiments.app.run.again import FolderState, folder_state
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.execution import Execution
from fl_experiments.app.sweep.folders import chosen_folder, folder_name, swept_values
from fl_experiments.app.sweep.launched import run_launched
from fl_experiments.app.sweep.launchers import as_task
from fl_experiments.app.terminal import collect_log
from fl_experiments.errors import InputError
from fl_experiments.records.claims import new_folder
from fl_experiments.records.outcome import read_result
from fl_experiments.records.run_folder import write_result


def search(sweep: PlannedSweep, composer: Composer, folder: Path, report: Config) -> None:
    """Run the trials that the sweeper proposes, each in a subfolder of `folder`. They store these `report` keys."""
    swept = [target_key(each) for each in sweep.overrides if each.is_sweep_override()]
    for_hydra = [each for each in sweep.overrides if each.is_hydra_override()]
    direction = _direction(sweep, composer)
    root = copy.deepcopy(sweep.root)
    worst = -math.inf if direction == "maximize" else math.inf
    if "direction" in root.hydra.sweeper:
        root.hydra.sweeper.direction = direction
    if is_packed(root):  # the sweeper waits for each batch's scores, which only Hydra's launchers give it
        root.hydra.launcher = composer.base(parse(["hydra/launcher=basic"])).hydra.launcher

    def trial_config(lines: list[str], number: int = 0) -> DictConfig:
        proposed = parse(lines)
        config = composer.compose([*for_hydra, *proposed])
        hydra_keys.number_job(config, root, number)
        if chosen_folder(composer, config) is None:
            config.hydra.sweep.subdir = "${hydra.job.num}_" + folder_name(swept_values(proposed, swept), swept)
        return config

    def trial(hydra: DictConfig) -> float:
        lines = runtime.overrides_of(hydra)
        number = int(hydra.job.num)
        place = Path(hydra.runtime.output_dir)
        config = trial_config(lines, number)
        proposed = parse(lines)
        position = {"index": number, "keys": swept}

        def job_in(folder: Path) -> Job:
            config.hydra.runtime.output_dir = hydra_keys.literal(str(folder))
            return checked_job(composer, config, [*for_hydra, *proposed])

        if (place / "result.json").exists():  # of an earlier search in the same folder, or of a requeued trial
            place = _interrupted_folder(place, job_in) or new_folder(place)
        try:
            job = job_in(place)
        except InputError as error:
            values = swept_values(proposed, swept)
            write_result(place, {"status": "failed", "error": str(error), "settings": values, "sweep": position})
            return worst
        score = run_launched(replace(job, config=job.config | {"report": report}, sweep=position), place)
        return worst if math.isnan(score) else score

    space = [as_line(each) for each in sweep.overrides if not each.is_hydra_override()]
    runtime.run_search(root, folder, composer, trial_config, as_task(trial), space)


def _interrupted_folder(wanted: Path, job_in: Callable[[Path], Job]) -> Path | None:
    """The folder in which this same trial was interrupted: the `wanted` one, or one with a number added."""
    for folder in (wanted, *sorted(wanted.parent.glob(f"{glob.escape(wanted.name)}-*"))):
        with suppress(InputError):  # the trial reports what is wrong with its config
            is_interrupted = read_result(folder).get("status") == "interrupted"
            if is_interrupted and folder_state(job_in(folder), folder, PythonParts()) is not FolderState.DONE:
                return folder
    return None


def _direction(sweep: PlannedSweep, composer: Composer) -> str:
    """Whether to maximize or minimize a run's score. Building one run also checks the keys that are not searched."""
    fixed = without_swept(sweep.overrides)
    searched = [override for override in sweep.overrides if _is_swept_value(override, composer)]
    if lacking := composer.lacking([*fixed, *searched]):
        raise composer.no_such_key(fixed, lacking[0].key_or_group)
    config = composer.compose(fixed)
    folders = []
    for number in (1, 0):
        hydra_keys.number_job(config, sweep.root, number)
        folders.append(chosen_folder(composer, config))
    if folders[0] is not None and folders[0] == folders[1]:
        raise InputError("A search may propose the same values twice, so put '${hydra.job.num}' in hydra.sweep.subdir.")

    config.hydra.runtime.output_dir = hydra_keys.literal(str(sweep.destination.path.absolute()))
    hydra_keys.run_by_hydra(config, composer.hydra_keys_set(fixed))  # refuses what would have no effect
    job = checked_job(composer, config, fixed)
    if is_slurm(sweep.root):  # a login node may have no GPU
        job = replace(job, config=job.config | {"device": {"_target_": "fl_experiments/device/cpu"}})
    with collect_log(logging.ERROR):
        loop = Execution(job).loop
    if loop.metric is None:
        raise InputError("A search needs a validation score. Raise data.val_fraction.")

    direction = {"max": "maximize", "min": "minimize"}[loop.mode]
    if "hydra.sweeper.direction" in composer.hydra_keys_set(fixed):
        wanted = sweep.root.hydra.sweeper.direction
        if str(wanted).rpartition(".")[2] != direction:
            raise InputError(
                f"A run returns {loop.metric}, which a search must {direction}. Remove hydra.sweeper.direction."
            )
    return direction


def _is_swept_value(override: Override, composer: Composer) -> bool:
    return override.is_sweep_override() and not composer.options(override.key_or_group)
