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
        by_seed = (sorted(setting.runs, key=lambda run: run.seed) for setting in planned.settings)
        names = [[run.folder.as_posix() for run in runs] for runs in by_seed]
        self.siblings = {name: own for own in names for name in own}
        """For each job, the jobs of its setting in the order of their seeds."""

    def budget(self) -> int:
        """The rounds that will be trained, if no job diverges or stops by itself."""
        rounds: dict[str, int] = {}
        for cell in self.planned.cells:
            # The winner runs to the end, the second to the last rung, the next two to the one before, and so on.
            for place, setting in enumerate(cell.candidates):
                names = self.siblings[setting.runs[0].folder.as_posix()]
                rung = self.rungs + 1 - place.bit_length()
                for name in names if place == 0 else names[: self.seeds]:
                    rounds[name] = max(rounds.get(name, 0), self._round(name, rung))
        return sum(rounds.values())

    def stages(self, folder: Path, tabulate: Callable[[Sequence[StoredRun]], ResultsTable]) -> Iterator[Stage]:
        """Each stage in turn. The caller trains one before it asks for the next."""
        self.folder = folder
        first = [name for name, own in self.siblings.items() if name in own[: self.seeds]]
        yield self._stage(first, 1)
        # Only now is it known which methods are personal, and which keys change ε and so must not be tuned.
        runs = self._runs(first, 1)
        if any(run.status == "finished" and not run.section("select").get("metric") for run in runs):
            raise InputError(NEEDS_VALIDATION)
        cells = [cell.candidates for cell in tabulate(runs).cells] if runs else []
        for rung in range(1, self.rungs + 1):
            alive = 2 ** (self.rungs + 1 - rung)
            if rung > 1:
                names = [name for cell in cells for each in cell[:alive] for name in self._names(each)[: self.seeds]]
                yield self._stage(names, rung)
            ranked = [self._ranked(cell[:alive], rung) for cell in cells]
            cells = [[*own, *cell[alive:]] for own, cell in zip(ranked, cells, strict=True) if own]
        yield from self._finals(cells)

    def _ranked(self, settings: Sequence[Setting], rung: int) -> list[Setting]:
        """The best first. It is empty if a job has failed: its cell then waits for the command to be repeated."""
        left = [replace(each, runs=self._runs(self._names(each)[: self.seeds], rung)) for each in settings]
        if any(
            self._is_lacking(each, len(self._names(own)[: self.seeds]))
            for each, own in zip(left, settings, strict=True)
        ):
            return []
        for each in left:  # One evaluation on few seeds is noisy, so the later half of them counts.
            if self._round(name := self._names(each)[0], rung) < self.jobs[name].config["rounds"]:
                each.wished_moment = max(1, len(each.runs[0].evaluations_of(f"val/{each.tuning_metric}")) // 2)
        ranked = []
        while left:
            ranked.append(best_on_validation(left))
            left.remove(ranked[-1])
        return [replace(each, wished_moment=settings[0].wished_moment) for each in ranked]

    def _finals(self, cells: Sequence[Sequence[Setting]]) -> Iterator[Stage]:
        """Each cell's winner runs to the end. If it diverges on the way, the next in rank takes its place."""
        tried: list[list[Setting]] = [[] for _ in cells]
        while picks := [(own, pick) for cell, own in zip(cells, tried, strict=True) if (pick := self._next(cell, own))]:
            yield self._stage([name for _, pick in picks for name in self._names(pick)], self.rungs + 1)
            for own, pick in picks:
                own.append(pick)

    def _next(self, ranked: Sequence[Setting], tried: Sequence[Setting]) -> Setting | None:
        """The setting of a cell that must still run to the end on all seeds, if any."""
        if not tried:
            return None if ranked[0].counts["diverged"] else ranked[0]
        now = {each: replace(each, runs=self._runs(self._names(each))) for each in ranked}
        if self._is_lacking(now[tried[-1]], len(self._names(tried[-1]))):
            return None
        # A setting that was beaten at a rung may have finished early. The table must not choose it on few seeds.
        if whole := {own: each for each, own in now.items() if own.scored and len(own.finished) == len(own.runs)}:
            best = whole[best_on_validation([*whole])]
            return None if best in tried else best
        return next((each for each in ranked if each not in tried and not now[each].counts["diverged"]), None)

    def _is_lacking(self, setting: Setting, jobs: int) -> bool:
        return setting.counts["finished"] + setting.counts["diverged"] < jobs

    def _names(self, setting: Setting) -> list[str]:
        return self.siblings[setting.runs[0].folder.relative_to(self.folder).as_posix()]

    def _round(self, name: str, rung: int) -> int:
        """The rungs divide a job's rounds evenly. Each lies on a round that is evaluated anyway."""
        config = self.jobs[name].config
        rounds = config["rounds"]
        every = config["eval"]["every"]
        if is_generated(config["select"]["metric"] or ""):
            every = config["eval"]["generate_every"] or every
        return min(rounds, every * math.ceil(rounds * rung / ((self.rungs + 1) * every)))

    def _stage(self, names: Sequence[str], rung: int) -> Stage:
        until = {name: self._round(name, rung) for name in names}
        return {
            name: replace(job, until=until[name]) if until[name] < job.config["rounds"] else job
            for name, job in self.jobs.items()
            if name in until
        }

    def _runs(self, names: Sequence[str], rung: int | None = None) -> list[StoredRun]:
        """The jobs that have started, as they stood at a rung or else as they stand."""
        runs = {name: read_runs([path])[0] for name in names if ((path := self.folder / name) / "result.json").exists()}
        return [run if rung is None else run.as_of(self._round(name, rung)) for name, run in runs.items()]
