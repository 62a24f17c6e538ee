"""A running sweep's progress: the rounds, the time left, and who leads in each cell of the table."""

import time
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from tqdm import tqdm

from fl_experiments.app.config.job import Job
from fl_experiments.app.terminal import Progress
from fl_experiments.records.report.layout import words
from fl_experiments.records.report.table import ResultsTable

MOST_LEADERS = 20
"""The lines about leaders that are printed at a time."""
SECONDS_BETWEEN_LINES = 60.0


class JobProgress(NamedTuple):
    """A job's latest round, and its latest validation score if it has one."""

    round: int
    metric: str = ""
    score: float | None = None
    sign: int = 1

    @classmethod
    def of(cls, result: Mapping[str, Any]) -> "JobProgress":
        """From a result, or the same entries of a job that is running."""
        select = result.get("select") or {}
        metric = select.get("metric") or ""
        score = None if result.get("status") == "diverged" else (result.get("metrics") or {}).get(metric)
        return cls(result.get("rounds", 0), metric, score, -1 if select.get("mode") == "min" else 1)


class SweepProgress:
    """Shows the progress of all jobs: as a bar on a terminal, and anywhere as a few lines from time to time."""

    def __init__(
        self, planned: ResultsTable, stored: Mapping[str, JobProgress], total: int, done: int, shown: bool
    ) -> None:
        """`planned` is the sweep's table, in which each run's folder is its job's name.

        `stored` has what the jobs reached earlier. Of the `total` rounds, so many are `done` already.
        """
        self.planned = planned
        self.jobs = dict(stored)
        self.shown = shown
        self.progress = Progress(total, min(done, total), shown, "Rounds of all jobs:", SECONDS_BETWEEN_LINES)
        self.began, self.done_before, self.finished = time.monotonic(), self.progress.done, 0
        self.leaders: dict[str, str] = {}
        self.beaten: set[str] = set()
        """The jobs that tuning has not taken into the present stage."""

    def reached(self, name: str, now: JobProgress) -> None:
        """Note that a job has completed a round."""
        before = self.jobs.get(name, JobProgress(0))
        self.jobs[name] = now if now.score is not None else before._replace(round=now.round)
        self._advance(now.round - before.round)

    def ended(self, name: str, job: Job, result: Mapping[str, Any]) -> None:
        """Note a job's result. It may have ended before its last round."""
        last = job.until or job.config["rounds"]
        before = self.jobs.get(name, JobProgress(0))
        self.jobs[name] = JobProgress.of(result)._replace(round=last)
        self.finished += result["status"] != "paused"
        self._advance(last - before.round)

    def close(self) -> None:
        self.progress.close()

    def _advance(self, rounds: int) -> None:
        progress = self.progress
        rounds = max(0, min(rounds, progress.total - progress.done))
        trained = progress.done + rounds - self.done_before
        left = progress.total - progress.done - rounds
        notes = [f"{self.finished} jobs done"] if self.finished else []
        if trained and left and progress.bar is None:  # the bar has its own estimate
            notes.append(f"about {tqdm.format_interval((time.monotonic() - self.began) * left / trained)} left")
        if progress.advance(rounds, ", ".join(notes)) and self.shown and left:
            changed = [(place, line) for place, line in self._leaders() if self.leaders.get(place) != line[0]]
            for place, (leader, score) in changed[:MOST_LEADERS]:
                self.leaders[place] = leader
                tqdm.write(f"  {place + ': ' if place else ''}{leader} leads, with {score}")
            print(end="", flush=True)

    def _leaders(self) -> Iterator[tuple[str, tuple[str, str]]]:
        """The setting with the best latest validation score: in each cell, or without tuning in each column."""
        layout = self.planned.layout
        if layout.tuned:
            contests = [((*cell.row, *cell.column), cell.candidates) for cell in self.planned.cells]
        else:
            contests = [(column.label, column.settings) for column in self.planned.columns]
        for label, settings in (contest for contest in contests if len(contest[1]) > 1):
            reached = {
                each: [self.jobs.get(run.folder.as_posix(), JobProgress(0)) for run in each.runs] for each in settings
            }
            scores = {each: [job for job in own if job.score is not None] for each, own in reached.items()}
            scores = {each: own for each, own in scores.items() if each.runs[0].folder.as_posix() not in self.beaten}
            if len({job.metric for own in scores.values() for job in own}) != 1:
                continue
            means = {each: fmean(job.score or 0 for job in own) for each, own in scores.items() if own}
            best = max(means, key=lambda each: scores[each][0].sign * means[each])
            round = max(job.round for job in scores[best])
            leader = words(best.label(layout.tuned or layout.rows))
            yield words(label), (leader, f"{scores[best][0].metric} {means[best]:.4g} by round {round}")
