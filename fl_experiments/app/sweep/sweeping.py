"""A sweep from start to end: what is left to run, running it, and the comparison."""

import logging
import shlex
import signal
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from fl_experiments.app.config.composer import Composer, target_key
from fl_experiments.app.config.hydra_keys import is_packed, is_search, is_slurm
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.config.nodes import as_plain
from fl_experiments.app.config.overrides import keys_set, without_swept
from fl_experiments.app.config.targets import make
from fl_experiments.app.planning import PlannedSweep
from fl_experiments.app.results import check_report, planned_table, runs_in, table_as_asked, write_report_of
from fl_experiments.app.run.again import FolderState, folder_state, record_of
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.changes import forget_files
from fl_experiments.app.run.execution import Result
from fl_experiments.app.run.given import keep_initial_weights
from fl_experiments.app.sweep.alike import ALLOW_REPEATS, make_comparable, overrides_for_stored_split
from fl_experiments.app.sweep.halving import NEEDS_VALIDATION, Halving, Stage, Tournament
from fl_experiments.app.sweep.handover import require_own_recipe, write_recipe
from fl_experiments.app.sweep.launched import run_launched
from fl_experiments.app.sweep.launchers import launch
from fl_experiments.app.sweep.matching import assign_folders
from fl_experiments.app.sweep.packs import Division, Resources, divide, try_building
from fl_experiments.app.sweep.processes import run_divided
from fl_experiments.app.sweep.repeating import StoredData, require_same_origin
from fl_experiments.app.sweep.searching import search
from fl_experiments.app.sweep.watching import JobProgress, SweepProgress
from fl_experiments.app.terminal import Stop
from fl_experiments.errors import InputError, no_effect
from fl_experiments.records import claims
from fl_experiments.records.outcome import ENDED
from fl_experiments.records.recipe import FOLDER as RECIPE
from fl_experiments.records.report.caveats import warnings_of_jobs
from fl_experiments.records.report.ownership import require_own_report
from fl_experiments.records.report.request import TableRequest
from fl_experiments.records.results import StoredRun

log = logging.getLogger(__name__)

_EXPECTED_STATUSES = (*ENDED, "paused")


@dataclass(frozen=True)
class EndedSweep:
    """How a sweep ended."""

    folder: Path
    results: Mapping[str, Result]
    """The results of the jobs that were left to run, by their folders relative to the sweep's."""
    report: Config
    """The `report` keys of its table."""
    signal: int
    """The number of the signal that stopped it, or 0."""


def run(sweep: PlannedSweep, composer: Composer) -> int:
    """Run a sweep for the command line, and give the exit code."""
    ended = run_for(Caller(), sweep, composer)
    if ended.signal:
        return 128 + ended.signal
    return int(any(result.get("status") not in _EXPECTED_STATUSES for result in ended.results.values()))


def run_for(caller: Caller, sweep: PlannedSweep, composer: Composer) -> EndedSweep:
    """Run the jobs that are left, and write the comparison."""
    study = _Study(sweep, composer, caller)
    root = sweep.root
    folder = sweep.destination.folder()
    listening = Stop().listening() if study.in_packs else nullcontext(Stop())  # launched jobs listen for themselves
    with claims.lock(folder), listening as stop:
        has_others = bool(study.records.keys() - study.jobs.keys())
        recipe = write_recipe(sweep, composer, caller.given, folder, has_others, study.added)
        recipe = replace(recipe, report=study.report)
        recipe.write(folder / RECIPE)
        try:
            if is_search(root):
                search(sweep, composer, folder, study.report)
                study.results = {run.folder.relative_to(folder).as_posix(): run.result for run in runs_in(folder)}
            elif study.remaining:
                study.train(folder, stop)
        except KeyboardInterrupt:
            stop.signal = stop.signal or signal.SIGINT
            if is_slurm(root):
                log.warning("The submitted jobs go on. To end them: scancel --me --name %s", root.hydra.launcher.name)
        results = study.results
        unfinished = sum(result.get("status") not in (*_EXPECTED_STATUSES, "failed") for result in results.values())
        replace(recipe, has_ended=not (stop() or unfinished)).write(folder / RECIPE)
        runs = runs_in(folder) if results or stop() else study.stored
        report = _write_report(folder, runs, study.report, caller.shown)
    for name, result in results.items():
        if result.get("status") == "failed":
            log.error("Failed: %s: %s", folder / name, result["error"])
    if stop() or unfinished:
        why = "Interrupted" if stop() else f"{unfinished} of the {len(results)} jobs did not finish"
        log.warning("%s. To continue, repeat the command with %s=%s", why, caller.folder_key, folder)
    return EndedSweep(folder, results, report, stop.signal)


class _Study:
    """A sweep's jobs in their folders. The constructor makes every check, and writes nothing."""

    def __init__(self, sweep: PlannedSweep, composer: Composer, caller: Caller) -> None:
        self.root = sweep.root
        self.composer = composer
        self.caller = caller
        self.in_packs = is_packed(sweep.root) and not is_search(sweep.root)
        command = _command_config(sweep, composer)
        folder = sweep.destination.path
        halving = _halving(command, sweep)
        self.report = _report_keys(command["report"], sweep)
        forget_files()

        self.stored = _stored_runs(folder) if sweep.destination.chosen else []
        by_name = {run.folder.relative_to(folder).as_posix(): run for run in self.stored}
        records = {name: run.result if run.settings else record_of(run.folder) for name, run in by_name.items()}
        # A job that was killed as it began, as while it wrote a large base, has left nothing to keep.
        self.records = {name: record for name, record in records.items() if record or by_name[name].history}
        self.jobs = assign_folders(self._comparable_jobs(sweep, halving), self.records, folder, caller.given)

        self.remaining = dict(self.jobs)
        if sweep.destination.chosen:
            for name, job in self.jobs.items():
                if folder_state(job, folder / name, caller.given, self.records.get(name)) is FolderState.DONE:
                    del self.remaining[name]
        self.unchecked = StoredData(folder, command)
        if self.records:
            is_remote = is_slurm(self.root) and bool(self.remaining)
            self.unchecked = require_same_origin(
                self.jobs, self.remaining, self.records, self.unchecked, composer, caller, is_remote
            )
        if skipped := len(self.jobs) - len(self.remaining):
            log.info("Skipping %d jobs that have ended already", skipped)
        if self.jobs and (others := len(self.records.keys() - self.jobs.keys())):
            log.warning("%s holds %d jobs of other configs too. They stay, and are in the table.", folder, others)

        self.resources: dict[str, Resources] = {}
        if not is_slurm(self.root):  # a login node has no GPU, and little memory
            run_elsewhere = not self.in_packs or (self.root.hydra.launcher.get("processes") or 1) > 1
            self.resources = try_building(self.remaining, caller, run_elsewhere)
        if halving and not all(needs.validates for needs in self.resources.values()):
            raise InputError(NEEDS_VALIDATION)
        if self.remaining:
            self.planned = planned_table(self.jobs, self.report)
            self.tournament = Tournament(halving, self.jobs, self.planned) if halving else None
        if self.in_packs:
            self._divide(self.remaining)  # refuses a number of processes that cannot be had
        self.results: dict[str, Result] = {}

    def _comparable_jobs(self, sweep: PlannedSweep, halving: Halving | None) -> dict[str, Job]:
        """The jobs with the values that make them comparable, with each other and with the stored ones."""
        given_keys = {key for each in sweep.overrides for key in keys_set(each)}
        jobs = make_comparable(sweep.jobs, self.records, given_keys, self.caller.given)
        self.added = overrides_for_stored_split(jobs, self.records, self.caller.given)
        if self.added:
            jobs = {name: job.with_values({ALLOW_REPEATS: True}) for name, job in jobs.items()}
        if halving:  # for the table's statement of the budget
            about = {"grid_seeds": len({job.config["seed"] for job in jobs.values()})}
            jobs = {name: replace(job, sweep=(job.sweep or {}) | about) for name, job in jobs.items()}
        return jobs

    def train(self, folder: Path, stop: Stop) -> None:
        """Train what is left, stage by stage. A grid has one stage."""
        stages: Iterable[Stage] = [self.remaining]
        reached = {name: JobProgress.of(record) for name, record in self.records.items() if name in self.jobs}
        total = sum(job.config["rounds"] for job in self.remaining.values())
        done = sum(reached[name].round for name in self.remaining if name in reached)
        if self.tournament:
            request = TableRequest.parse(**self.report | {"baseline": None, "metrics": None})
            stages = self.tournament.stages(folder, lambda runs: table_as_asked(runs, request))
            total = self.tournament.budget()
            done = sum(each.round for each in reached.values())
        keep_initial_weights(self.caller.given.model, folder)
        progress = SweepProgress(self.planned, reached, total, done, self.caller.shown and self.in_packs)
        with closing(progress):
            for stage in stages:
                if self.tournament:
                    progress.beaten = self.tournament.eliminated(stage)
                    stage = {name: job for name, job in stage.items() if not self._is_done(job, folder / name)}
                if stage:
                    self.results |= {name: {"status": "interrupted"} for name in stage}  # should Ctrl-C come twice
                    if self.in_packs:
                        self.results |= self._run_in_packs(stage, folder, stop, progress)
                    else:
                        self.results |= self._launch(stage, folder)
                if stop():
                    break

    def _is_done(self, job: Job, folder: Path) -> bool:
        return folder_state(job, folder, self.caller.given) is FolderState.DONE

    def _divide(self, jobs: Stage) -> Division:
        launcher = self.root.hydra.launcher
        return divide(jobs, self.resources, launcher.at_once, launcher.get("processes"), self.caller)

    def _run_in_packs(self, jobs: Stage, folder: Path, stop: Stop, progress: SweepProgress) -> dict[str, Result]:
        division = self._divide(jobs)
        pauses = {job.until for job in jobs.values()}
        count = "1 job" if len(jobs) == 1 else f"{len(jobs)} jobs"
        until = f" up to round {pauses.pop()}" if len(pauses) == 1 and None not in pauses else ""
        processes = f", on {division.processes} processes" if division.processes > 1 else ""
        log.info("Running %s%s in %s%s", count, until, folder, processes)
        return run_divided(jobs, division, folder, self.root, stop, self.caller, progress)

    def _launch(self, jobs: Stage, folder: Path) -> dict[str, Result]:
        """Run the jobs through Hydra's launcher, and wait for them."""
        sweep_folder = folder.absolute()
        named_jobs = list(jobs.items())
        unchecked = self.unchecked  # launchers pickle `run_one`, so it must not refer to `self`

        def run_one(number: int) -> float:
            name, job = named_jobs[number]
            unchecked.require_same_for(job, is_first=number == 0)
            return run_launched(job, sweep_folder / name, sweep_folder)

        if is_slurm(self.root):
            times = self.root.hydra.launcher.max_num_timeout
            log.info(
                "A job that reaches its time limit is requeued up to %d times (hydra.launcher.max_num_timeout)", times
            )
        launch([*jobs.values()], self.root, folder, self.composer, run_one)
        results = {name: record_of(folder / name) for name in jobs}
        for name, result in results.items():
            if result.get("status") in _EXPECTED_STATUSES and not self._is_done(jobs[name], folder / name):
                results[name] = {"status": "failed", "error": "It was not extended. See its run.log."}
        return results


def _command_config(sweep: PlannedSweep, composer: Composer) -> Config:
    """The keys that hold for the whole command."""
    if sweep.jobs:
        return next(iter(sweep.jobs.values())).config
    composed = composer.compose(without_swept(sweep.overrides))  # a search has no jobs yet
    return {key: as_plain(composed[key], resolve=True) for key in ("allow_changed", "trust", "report", "tuning")}


def _halving(command: Config, sweep: PlannedSweep) -> Halving | None:
    tuning = make(command["tuning"], "tuning")
    if not isinstance(tuning, Halving | None):
        raise InputError("tuning takes no options of your own. Choose grid or halving.")
    if tuning and is_search(sweep.root):
        raise no_effect("tuning=halving", "the sweeper proposes the jobs")
    return tuning


def _report_keys(report: Config, sweep: PlannedSweep) -> Config:
    """The command's `report` keys, checked, and completed for a search."""
    swept = [target_key(each) for each in sweep.overrides if each.is_sweep_override()]
    if is_search(sweep.root) and report["columns"] is None:  # a searched number would make a column for each trial
        report = report | {"columns": []}
    check_report(swept, [job.settings for job in sweep.jobs.values()], **report)
    return report


def _stored_runs(folder: Path) -> list[StoredRun]:
    """The jobs in a folder that the user has chosen. One that holds a single run, or files to lose, is refused."""
    if (folder / "result.json").exists():
        claims.require_unused(folder)
    require_own_report(folder)
    require_own_recipe(folder)
    return runs_in(folder)


def _write_report(folder: Path, runs: Sequence[StoredRun], report: Config, shown: bool) -> Config:
    """Write and print the comparison, and give the `report` keys that were used."""
    text = ""
    if runs:
        try:
            text = write_report_of(runs, [folder], folder, **report)
        except InputError as error:  # such as a baseline whose jobs an interrupted sweep has not reached
            report = {key: value for key, value in report.items() if key in ("round", "names", "percent")}
            text = write_report_of(runs, [folder], folder, **report)
            log.warning("The table does without some of the report keys: %s", error)
        log.info("\n%s", text)
        log.info("Results are in %s: see report.html, table.csv, table.md, table.tex and figures/.", folder)
        log.info("For the curves:\n  %s", shlex.join(["tensorboard", "--logdir", str(folder)]))
    if not shown:  # otherwise they were printed with the table
        for warning in warnings_of_jobs(runs):
            log.warning("%s", warning)
    for remark, count in Counter(run.result["inactive"] for run in runs if _was_inactive(run)).items():
        if not shown or remark not in " ".join(text.split()):  # the table marks only the settings that tuning chose
            log.warning("In %d of the %d jobs, %s They say nothing about the method.", count, len(runs), remark)
    return report


def _was_inactive(run: StoredRun) -> bool:
    return run.status == "finished" and bool(run.result.get("inactive"))
