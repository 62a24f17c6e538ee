"""A sweep from start to end: what is left to run, running it, and the comparison."""

import json
import logging
import shlex
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from fl_experiments.app.config.comparison import differences, extends
from fl_experiments.app.config.composer import Composer
from fl_experiments.app.config.job import Job
from fl_experiments.app.planning import PlannedSweep, is_packed, is_search
from fl_experiments.app.results import read_runs, write_report
from fl_experiments.app.run.build_data import forget_data
from fl_experiments.app.run.execution import Execution, Result
from fl_experiments.app.sweep.jobs import run_launched, run_packed
from fl_experiments.app.sweep.launchers import launch
from fl_experiments.app.sweep.searching import search
from fl_experiments.app.terminal import Stop, logged
from fl_experiments.errors import InputError
from fl_experiments.records import claims

log = logging.getLogger(__name__)

ENDED = ("finished", "diverged")


def run(sweep: PlannedSweep, composer: Composer) -> int:
    """Gives the exit code."""
    root, place = sweep.root, sweep.destination
    remaining = _still_to_run(sweep.jobs, place.path) if place.chosen else sweep.jobs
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
                places = [(job, (folder / name).absolute()) for name, job in remaining.items()]
                launch([*remaining.values()], root, folder, composer, lambda number: run_launched(*places[number]))
        except KeyboardInterrupt:
            stop.signal = stop.signal or 2
        code = _conclude(folder, results or {name: _read_result(folder / name) for name in remaining})
    if stop():
        log.warning("Interrupted. To continue, repeat the command with hydra.sweep.dir=%s", folder)
    return 128 + stop.signal if stop() else code


def _try_building(jobs: Mapping[str, Job]) -> None:
    """Refuse the sweep if any job would be refused. One seed stands for the others."""
    forget_data()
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


def _still_to_run(jobs: Mapping[str, Job], folder: Path) -> dict[str, Job]:
    """The jobs that have not ended in this folder yet. One that was started there must be the same job."""
    if (folder / "result.json").exists():
        claims.require_unused(folder)
    remaining = {}
    for name, job in jobs.items():
        result = _read_result(folder / name)
        extended = extends(job, result.get("settings", {}))
        if result and not extended and (changed := [*differences(job, result.get("settings", {})).values()]):
            raise InputError(
                f"{folder / name} holds a job with another config: {'; '.join(changed[:5])}. "
                "Repeat the earlier command, or choose another hydra.sweep.dir."
            )
        if extended or result.get("status") not in ENDED:
            remaining[name] = job
    if len(remaining) < len(jobs):
        log.info("Skipping %d jobs that have ended already", len(jobs) - len(remaining))
    return remaining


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
