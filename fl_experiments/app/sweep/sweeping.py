"""A sweep from start to end: what is left to run, running it, and the comparison."""

import json
import logging
import shlex
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from fl_experiments.app.config.comparison import extends
from fl_experiments.app.config.composer import Composer, target_key
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.config.nodes import as_plain
from fl_experiments.app.planning import PlannedSweep, is_packed, is_search, without_swept
from fl_experiments.app.results import check_report, read_runs, write_report
from fl_experiments.app.run.again import ENDED
from fl_experiments.app.run.changes import forget_files
from fl_experiments.app.run.execution import Execution, Result
from fl_experiments.app.run.given import keep_initial_weights
from fl_experiments.app.sweep.jobs import Caller, run_launched, run_packed
from fl_experiments.app.sweep.launchers import launch
from fl_experiments.app.sweep.repeating import still_to_run
from fl_experiments.app.sweep.searching import search
from fl_experiments.app.terminal import Stop, logged
from fl_experiments.errors import InputError
from fl_experiments.records import claims
from fl_experiments.records.results import StoredRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EndedSweep:
    """How a sweep ended."""

    folder: Path
    results: Mapping[str, Result]
    """Of the jobs that were left to run, by their folders relative to the sweep's."""
    report: Config
    """The rows, columns and baseline of its table."""
    signal: int
    """The number of the signal that stopped it, or 0."""


def run(sweep: PlannedSweep, composer: Composer) -> int:
    """Run a sweep for the command line, and give the exit code."""
    ended = run_for(Caller(), sweep, composer)
    if ended.signal:
        return 128 + ended.signal
    return int(any(result.get("status") not in ENDED for result in ended.results.values()))


def run_for(caller: Caller, sweep: PlannedSweep, composer: Composer) -> EndedSweep:
    """Run the jobs that are left, and write the comparison."""
    root, place, command = sweep.root, sweep.destination, _command(sweep, composer)
    swept, report = [target_key(each) for each in sweep.overrides if each.is_sweep_override()], command["report"]
    if is_search(root) and report["columns"] is None:  # a searched number would make a column for each trial
        report = report | {"columns": []}
    check_report(swept, **report, jobs=[job.settings for job in sweep.jobs.values()])
    forget_files()
    remaining = sweep.jobs
    if place.chosen:
        remaining = still_to_run(sweep.jobs, place.path, command, composer.own_folders, caller)
    _try_building(remaining, caller)
    folder, own_loop = place.folder(), is_packed(root) and not is_search(root)
    with claims.lock(folder), Stop().listening() if own_loop else nullcontext(Stop()) as stop:
        results = {}
        try:
            if is_search(root):
                search(sweep, composer, folder, report)
                results = {run.folder.relative_to(folder).as_posix(): run.result for run in _runs_in(folder)}
            elif remaining and own_loop:
                log.info("Running %d jobs in %s", len(remaining), folder)
                keep_initial_weights(caller.given.model, folder)
                results = run_packed(remaining, folder, root.hydra.launcher.at_once, stop, caller)
            elif remaining:
                places = [(job, (folder / name).absolute(), folder.absolute()) for name, job in remaining.items()]
                launch([*remaining.values()], root, folder, composer, lambda number: run_launched(*places[number]))
        except KeyboardInterrupt:
            stop.signal = stop.signal or 2
        results = results or {name: _result_of(job, folder / name) for name, job in remaining.items()}
        report = _conclude(folder, results, report, caller.shown)
    if stop():
        log.warning("Interrupted. To continue, repeat the command with %s=%s", caller.folder_key, folder)
    return EndedSweep(folder, results, report, stop.signal)


def _try_building(jobs: Mapping[str, Job], caller: Caller) -> None:
    """Refuse the sweep if any job would be refused. One seed stands for the others."""
    first_of_its_kind: dict[str, tuple[str, Job]] = {}
    for name, job in jobs.items():
        first_of_its_kind.setdefault(json.dumps(job.config | {"seed": 0}), (name, job))
    for name, job in first_of_its_kind.values():
        try:
            with logged(logging.ERROR):
                Execution(job, caller.given)
        except InputError as error:
            raise InputError(f"Job {name}: {error}") from error
        except Exception:  # not the config's fault: the job will fail by itself, with the traceback in its log
            log.debug("Job %s cannot be built", name, exc_info=True)


def _command(sweep: PlannedSweep, composer: Composer) -> Config:
    """The command's `allow_changed`, `trust` and `report`."""
    if sweep.jobs:
        return next(iter(sweep.jobs.values())).config
    composed = composer.compose(without_swept(sweep.overrides))  # a search has no jobs yet
    return {key: as_plain(composed[key], resolve=True) for key in ("allow_changed", "trust", "report")}


def _result_of(job: Job, folder: Path) -> Result:
    """The result that a launcher's process left. A job that could not be extended still has its earlier one."""
    result = _read_result(folder)
    if extends(job, result.get("settings", {})):
        return {"status": "failed", "error": "It was not extended. See its run.log."}
    return result


def _read_result(folder: Path) -> Result:
    return read_runs([folder])[0].result if (folder / "result.json").exists() else {}


def _runs_in(folder: Path) -> list[StoredRun]:
    """The runs at any depth, since `hydra.sweep.subdir` may nest them."""
    return read_runs([folder]) if any(folder.glob("**/result.json")) else []


def _conclude(folder: Path, results: Mapping[str, Result], report: Config, shown: bool) -> Config:
    """Write and print the comparison, list what went wrong, and give the `report` keys that were used."""
    text = ""
    if runs := _runs_in(folder):
        try:
            text = write_report([folder], folder, **report)
        except InputError as error:  # such as a baseline whose jobs an interrupted sweep has not reached
            text, report = write_report([folder], folder), {}
            log.warning("The table does without the report keys: %s", error)
        log.info("\n%s", text)
        log.info("Results are in %s: see report.html, table.csv, table.md, table.tex and figures/.", folder)
        log.info("For the curves:\n  %s", shlex.join(["tensorboard", "--logdir", str(folder)]))
    for remark, count in Counter(run.result["inactive"] for run in runs if run.result.get("inactive")).items():
        if not shown or remark not in " ".join(text.split()):  # the table marks only the settings that tuning chose
            log.warning("In %d of the %d jobs, %s They say nothing about the method.", count, len(runs), remark)
    for name, result in results.items():
        if result.get("status") == "failed":
            log.error("Failed: %s: %s", folder / name, result["error"])
    return report
