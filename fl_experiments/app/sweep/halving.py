"""`tuning=halving`: in each cell of the table, the settings that validate worse stop early.

All settings start on a few seeds. At each rung, the better half of a cell goes on. The last one left runs to the end on
all seeds. Decisions read only the validation scores that the jobs recorded at a rung, so a repeated command makes the
same ones, however far the jobs have come since.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fl_experiments.app.config.job import Job
from fl_experiments.app.results import read_runs
from fl_experiments.errors import InputError, no_effect
from fl_experiments.records.outcome import is_generated
from fl_experiments.records.report.settings import Setting, best_on_validation
from fl_experiments.records.report.table import ResultsTable
from fl_experiments.records.results import StoredRun

Stage = dict[str, Job]
"""Jobs to train, by their folders' names. Each says `until` which round."""
NEEDS_VALIDATION = "tuning=halving chooses by validation scores, and there are none. Raise data.val_fraction."


def grid() -> None:
    """`tuning=grid`, which needs no plan."""


@dataclass(frozen=True)
class Halving:
    """`tuning=halving`. The settings compete on so many `seeds`."""

    seeds: int


class Tournament:
    """The stages of one sweep."""

    def __init__(self, halving: Halving, jobs: Mapping[str, Job], planned: ResultsTable) -> None:
        """`planned` is the table of the jobs before they have run, in which each run's folder is its job's name."""
        self.jobs = jobs
        self.planned = planned
        self.seeds = halving.seeds
        self.rungs = math.ceil(math.log2(max(len(cell.candidates) for cell in planned.cells)))
        if not self.rungs:
            raise no_effect("tuning=halving", "no cell of the table has several settings. Sweep a key such as a rate")
        self.siblings: dict[str, list[str]] = {}
        """For each job, the jobs of its setting in the order of their seeds."""
        for setting in planned.settings:
            names = [run.folder.as_posix() for run in sorted(setting.runs, key=lambda run: run.seed)]
            self.siblings |= dict.fromkeys(names, names)

    def eliminated(self, stage: Stage) -> set[str]:
        """The jobs of the settings that have no part in a stage."""
        return {name for name, siblings in self.siblings.items() if siblings[0] not in stage}

    def budget(self) -> int:
        """The rounds that will be trained, if no job diverges or stops by itself."""
        rounds: dict[str, int] = {}
        for cell in self.planned.cells:
            # The winner runs to the end, the second to the last rung, the next two to the one before, and so on.
            for place, setting in enumerate(cell.candidates):
                names = self.siblings[setting.runs[0].folder.as_posix()]
                if place > 0:
                    names = names[: self.seeds]
                rung = self.rungs + 1 - place.bit_length()
                for name in names:
                    rounds[name] = max(rounds.get(name, 0), self._rung_round(name, rung))
        return sum(rounds.values())

    def stages(self, folder: Path, tabulate: Callable[[Sequence[StoredRun]], ResultsTable]) -> Iterator[Stage]:
        """Each stage in turn. The caller trains one in the sweep's `folder` before it asks for the next."""
        self.folder = folder
        first = [name for name, siblings in self.siblings.items() if name in siblings[: self.seeds]]
        yield self._stage(first, 1)
        # Only now is it known which methods are personal, and which keys change ε and so must not be tuned.
        runs = self._runs(first, 1)
        if any(run.status == "finished" and not run.section("select").get("metric") for run in runs):
            raise InputError(NEEDS_VALIDATION)
        cells = [cell.candidates for cell in tabulate(runs).cells] if runs else []
        for rung in range(1, self.rungs + 1):
            alive = 2 ** (self.rungs + 1 - rung)
            if rung > 1:
                survivors = [setting for cell in cells for setting in cell[:alive]]
                yield self._stage([name for setting in survivors for name in self._competing(setting)], rung)
            cells = [[*ranked, *cell[alive:]] for cell in cells if (ranked := self._rank(cell[:alive], rung))]
        yield from self._finals(cells)

    def _rank(self, settings: Sequence[Setting], rung: int) -> list[Setting]:
        """The settings as they stood at a rung, the best first.

        The list is empty if a job has failed. Its cell then waits for the command to be repeated.
        """
        unranked = []
        for setting in settings:
            names = self._competing(setting)
            at_rung = replace(setting, runs=self._runs(names, rung))
            if _count_ended(at_rung) < len(names):
                return []
            if self._rung_round(names[0], rung) < self.jobs[names[0]].config["rounds"]:
                # One evaluation on few seeds is noisy, so the later half of them counts.
                evaluations = at_rung.runs[0].evaluations_of(f"val/{at_rung.tuning_metric}")
                at_rung = replace(at_rung, requested_moment=max(1, len(evaluations) // 2))
            unranked.append(at_rung)
        ranked = []
        while unranked:
            best = best_on_validation(unranked)
            unranked.remove(best)
            ranked.append(replace(best, requested_moment=settings[0].requested_moment))
        return ranked

    def _finals(self, cells: Sequence[Sequence[Setting]]) -> Iterator[Stage]:
        """Each cell's winner runs to the end. If it diverges on the way, the next in rank takes its place."""
        tried_by_cell: list[list[Setting]] = [[] for _ in cells]
        while True:
            names = []
            for ranked, tried in zip(cells, tried_by_cell, strict=True):
                if finalist := self._next_finalist(ranked, tried):
                    tried.append(finalist)
                    names += self._names(finalist)
            if not names:
                return
            yield self._stage(names, self.rungs + 1)

    def _next_finalist(self, ranked: Sequence[Setting], tried: Sequence[Setting]) -> Setting | None:
        """The setting of a cell that must still run to the end on all seeds, if any."""
        if not tried:
            return None if ranked[0].counts["diverged"] else ranked[0]
        now = {setting: replace(setting, runs=self._runs(self._names(setting))) for setting in ranked}
        if _count_ended(now[tried[-1]]) < len(self._names(tried[-1])):
            return None
        # A setting that was beaten at a rung may have finished early. The table must not choose it on few seeds.
        complete = {
            current: setting
            for setting, current in now.items()
            if current.scored and len(current.finished) == len(current.runs)
        }
        if complete:
            best = complete[best_on_validation(list(complete))]
            return None if best in tried else best
        untried = (setting for setting in ranked if setting not in tried and not now[setting].counts["diverged"])
        return next(untried, None)

    def _names(self, setting: Setting) -> list[str]:
        """The names of all of a setting's jobs."""
        return self.siblings[setting.runs[0].folder.relative_to(self.folder).as_posix()]

    def _competing(self, setting: Setting) -> list[str]:
        """The names of the jobs with which a setting competes: those of its first seeds."""
        return self._names(setting)[: self.seeds]

    def _rung_round(self, name: str, rung: int) -> int:
        """The round of a job's rung. The rungs divide its rounds evenly, and lie on rounds that are evaluated."""
        config = self.jobs[name].config
        rounds = config["rounds"]
        every = config["eval"]["every"]
        if is_generated(config["select"]["metric"] or ""):
            every = config["eval"]["generate_every"] or every
        return min(rounds, every * math.ceil(rounds * rung / ((self.rungs + 1) * every)))

    def _stage(self, names: Sequence[str], rung: int) -> Stage:
        """These jobs in the sweep's order, each to be trained up to a rung."""
        until = {name: self._rung_round(name, rung) for name in names}
        stage = {}
        for name, job in self.jobs.items():
            if name in until:
                stage[name] = replace(job, until=until[name]) if until[name] < job.config["rounds"] else job
        return stage

    def _runs(self, names: Sequence[str], rung: int | None = None) -> list[StoredRun]:
        """The jobs that have started, as they stood at a rung or else as they stand."""
        runs = []
        for name in names:
            if (self.folder / name / "result.json").exists():
                run = read_runs([self.folder / name])[0]
                runs.append(run if rung is None else run.as_of(self._rung_round(name, rung)))
        return runs


def _count_ended(setting: Setting) -> int:
    return setting.counts["finished"] + setting.counts["diverged"]
