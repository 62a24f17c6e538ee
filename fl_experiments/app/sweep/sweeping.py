"""A sweep from start to end: what is left to run, running it, and the comparison."""

import json
import logging
import shlex
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from fl_experiments.app.config.comparison import extends
from fl_experiments.app.config.composer import Composer
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.planning import PlannedSweep, is_packed, is_search, without_swept
from fl_experiments.app.results import read_runs, write_report
from fl_experiments.app.run.changes import forget_files
from fl_experiments.app.run.execution import Execution, Result
from fl_experiments.app.sweep.jobs import ENDED, run_launched, run_packed
from fl_experiments.app.sweep.launchers import launch
from fl_experiments.app.sweep.repeating import still_to_run
from fl_experiments.app.sweep.searching import search
from fl_experiments.app.terminal import Stop, logged
from fl_experiments.errors import InputError
from fl_experiments.records import claims

log = logging.getLogger(__name__)


def run(sweep: PlannedSweep, composer: Composer) -> int:
    """Run the jobs that are left, write the comparison, and give the exit code."""
    root, place = sweep.root, sweep.destination
    forget_files()
    remaining = (
        still_to_run(sweep.jobs, place.path, _permissions(sweep, composer), composer.own_folders)
        if place.chosen
        else sweep.jobs
    )
    _try_building(remaining)
    folder, own_loop = place.folder(), is_packed(root) and not is_search(root)
    with claims.lock(folder), Stop().listening() if own_loop else nullcontext(Stop()) as stop:
        results = {}
        try:
            if is_search(root):
                search(sweep, composer, folder)
                results = {path.parent.name: _read_result(path.parent) for path in folder.glob("*/result.json")}
            elif own_loop:
                log.info("Running %d jobs in %s", len(remaining), folder)
                results = run_packed(remaining, folder, root.hydra.launcher.at_once, stop)
            elif remaining:
                places = [(job, (folder / name).absolute(), folder.absolute()) for name, job in remaining.items()]
                launch([*remaining.values()], root, folder, composer, lambda number: run_launched(*places[number]))
        except KeyboardInterrupt:
            stop.signal = stop.signal or 2
        code = _conclude(folder, results or {name: _result_of(job, folder / name) for name, job in remaining.items()})
    if stop():
        log.warning("Interrupted. To continue, repeat the command with hydra.sweep.dir=%s", folder)
    return 128 + stop.signal if stop() else code


def _try_building(jobs: Mapping[str, Job]) -> None:
    """Refuse the sweep if any job would be refused. One seed stands for the others."""
    first_of_its_kind: dict[str, tuple[str, Job]] = {}
    for name, job in jobs.items():
        first_of_its_kind.setdefault(json.dumps(job.config | {"seed": 0}), (name, job))
    for name, job in first_of_its_kind.values():
        try:
            with logged(logging.ERROR):
                Execution(job)
        except InputError as error:
            raise InputError(f"Job {name}: {error}") from error
        except Exception:  # not the config's fault: the job will fail by itself, with the traceback in its log
            log.debug("Job %s cannot be built", name, exc_info=True)


def _permissions(sweep: PlannedSweep, composer: Composer) -> Config:
    """The command's `allow_changed` and `trust`."""
    if sweep.jobs:
        return next(iter(sweep.jobs.values())).config
    composed = composer.compose(without_swept(sweep.overrides))  # a search has no jobs yet
    return {key: list(composed[key]) for key in ("allow_changed", "trust")}


def _result_of(job: Job, folder: Path) -> Result:
    """The result that a launcher's process left. A job that could not be extended still has its earlier one."""
    result = _read_result(folder)
    if extends(job, result.get("settings", {})):
        return {"status": "failed", "error": "It was not extended. See its run.log."}
    return result


def _read_result(folder: Path) -> Result:
    return read_runs([folder])[0].result if (folder / "result.json").exists() else {}


def _conclude(folder: Path, results: Mapping[str, Result]) -> int:
    """Print the comparison and the failures, and give the exit code."""
    if any(folder.glob("**/result.json")):
        log.info("\n%s", write_report([folder], folder))
        log.info("Results are in %s: see summary.csv and report.html. For the curves:", folder)
        log.info("  %s", shlex.join(["tensorboard", "--logdir", str(folder)]))
    failed = {name: result for name, result in results.items() if result.get("status") == "failed"}
    for name, result in failed.items():
        log.error("Failed: %s: %s", folder / name, result["error"])
    return int(any(result.get("status") not in ENDED for result in results.values()))
