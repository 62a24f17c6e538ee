"""A sweep from start to end: what is left to run, running it, and the comparison."""

import logging
import shlex
import signal
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from fl_experiments.app.config.comparison import extends
from fl_experiments.app.config.composer import Composer, DictConfig, target_key
from fl_experiments.app.config.hydra_keys import is_packed, is_search, is_slurm
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.config.nodes import as_plain
from fl_experiments.app.config.overrides import without_swept
from fl_experiments.app.planning import PlannedSweep
from fl_experiments.app.results import check_report, read_runs, runs_in, write_report
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.changes import forget_files
from fl_experiments.app.run.execution import Result
from fl_experiments.app.run.given import keep_initial_weights
from fl_experiments.app.sweep.launched import run_launched
from fl_experiments.app.sweep.launchers import launch
from fl_experiments.app.sweep.packs import divide, try_building
from fl_experiments.app.sweep.processes import run_divided
from fl_experiments.app.sweep.repeating import StoredData, still_to_run
from fl_experiments.app.sweep.searching import search
from fl_experiments.app.terminal import Stop
from fl_experiments.errors import InputError
from fl_experiments.records import claims
from fl_experiments.records.outcome import ENDED
from fl_experiments.records.report.ownership import require_own_report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EndedSweep:
    """How a sweep ended."""

    folder: Path
    results: Mapping[str, Result]
    """The results of the jobs that were left to run, by their folders relative to the sweep's."""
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
    remaining, unchecked = sweep.jobs, StoredData(place.path, command)
    if place.chosen:
        require_own_report(place.path)
        remaining, unchecked = still_to_run(
            sweep.jobs, place.path, command, composer.own_folders, caller, is_slurm(root)
        )
    demands = {} if is_slurm(root) else try_building(remaining, caller)  # a login node has no GPU, and little memory
    if in_packs := is_packed(root) and not is_search(root):
        division = divide(remaining, demands, root.hydra.launcher.at_once, root.hydra.launcher.get("processes"), caller)
    folder = place.folder()
    with claims.lock(folder), Stop().listening() if in_packs else nullcontext(Stop()) as stop:
        results = {}
        try:
            if is_search(root):
                search(sweep, composer, folder, report)
                results = {run.folder.relative_to(folder).as_posix(): run.result for run in runs_in(folder)}
            elif remaining and in_packs:
                spread = f", on {division.processes} processes" * (division.processes > 1)
                log.info("Running %d job%s in %s%s", len(remaining), "s" * (len(remaining) > 1), folder, spread)
                keep_initial_weights(caller.given.model, folder)
                results = run_divided(remaining, division, folder, root, stop, caller)
            elif remaining:
                _launch(remaining, unchecked, root, folder, composer)
        except KeyboardInterrupt:
            stop.signal = stop.signal or signal.SIGINT
            if is_slurm(root):
                log.warning("The submitted jobs go on. To end them: scancel --me --name %s", root.hydra.launcher.name)
        results = results or {name: _result_of(job, folder / name) for name, job in remaining.items()}
        report = _conclude(folder, results, report, caller.shown)
    unfinished = sum(result.get("status") not in (*ENDED, "failed") for result in results.values())
    if stop() or unfinished:
        why = "Interrupted" if stop() else f"{unfinished} of the {len(results)} jobs did not finish"
        log.warning("%s. To continue, repeat the command with %s=%s", why, caller.folder_key, folder)
    return EndedSweep(folder, results, report, stop.signal)


def _launch(jobs: Mapping[str, Job], unchecked: StoredData, root: DictConfig, folder: Path, composer: Composer) -> None:
    """Run the jobs through Hydra's launcher, and wait for them."""
    places = [(job, (folder / name).absolute(), folder.absolute()) for name, job in jobs.items()]

    def run_one(number: int) -> float:
        unchecked.require_same_for(places[number][0], is_first=number == 0)
        return run_launched(*places[number])

    if is_slurm(root):
        limit = root.hydra.launcher.max_num_timeout
        log.info("A job that reaches its time limit is requeued up to %d times (hydra.launcher.max_num_timeout)", limit)
    launch([*jobs.values()], root, folder, composer, run_one)


def _command(sweep: PlannedSweep, composer: Composer) -> Config:
    """The command's `allow_changed`, `trust` and `report`."""
    if sweep.jobs:
        return next(iter(sweep.jobs.values())).config
    composed = composer.compose(without_swept(sweep.overrides))  # a search has no jobs yet
    return {key: as_plain(composed[key], resolve=True) for key in ("allow_changed", "trust", "report")}


def _result_of(job: Job, folder: Path) -> Result:
    """The result that a launcher's process left. A job that could not be extended still has its earlier one."""
    result = read_runs([folder])[0].result if (folder / "result.json").exists() else {}
    if extends(job, result.get("settings", {})):
        return {"status": "failed", "error": "It was not extended. See its run.log."}
    return result


def _conclude(folder: Path, results: Mapping[str, Result], report: Config, shown: bool) -> Config:
    """Write and print the comparison, list what went wrong, and give the `report` keys that were used."""
    text = ""
    if runs := runs_in(folder):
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
