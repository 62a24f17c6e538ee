"""A running sweep's progress: the rounds, the time left, and who leads in each cell of the table."""

import time
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from tqdm import tqdm

from fl_experiments.app.config.job import Job
from fl_experiments.app.terminal import Progress
from fl_experiments.records.report.layout import label_text
from fl_experiments.records.report.settings import Setting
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
    """Multiplies the score so that more is better."""

    @classmethod
    def of(cls, result: Mapping[str, Any]) -> "JobProgress":
        """From a result, or the same entries of a job that is running."""
        select = result.get("select") or {}
        metric = select.get("metric") or ""
        score = None if result.get("status") == "diverged" else (result.get("metrics") or {}).get(metric)
        sign = -1 if select.get("mode") == "min" else 1
        return cls(result.get("rounds", 0), metric, score, sign)

    def updated(self, now: "JobProgress") -> "JobProgress":
        """The progress after a later round. If that round was not scored, the earlier score stays."""
        return now if now.score is not None else self._replace(round=now.round)


class _Leader(NamedTuple):
    """The setting that leads in a cell or a column, and its score, as text."""

    contest: str
    setting: str
    score: str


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
        self.began = time.monotonic()
        self.done_before = self.progress.done
        self.finished = 0
        self.leaders: dict[str, str] = {}
        """The setting that was last printed as leading, by the name of its cell or column."""
        self.beaten: set[str] = set()
        """The jobs that tuning has not taken into the present stage."""

    def reached(self, name: str, now: JobProgress) -> None:
        """Note that a job has completed a round."""
        before = self.jobs.get(name, JobProgress(0))
        self.jobs[name] = before.updated(now)
        self._advance(now.round - before.round)

    def ended(self, name: str, job: Job, result: Mapping[str, Any]) -> None:
        """Note a job's result. It may have ended before its last round."""
        last = job.until or job.config["rounds"]
        before = self.jobs.get(name, JobProgress(0))
        self.jobs[name] = JobProgress.of(result)._replace(round=last)
        if result["status"] != "paused":
            self.finished += 1
        self._advance(last - before.round)

    def close(self) -> None:
        """End the progress bar."""
        self.progress.close()

    def _advance(self, rounds: int) -> None:
        progress = self.progress
        rounds = max(0, min(rounds, progress.total - progress.done))
        trained = progress.done + rounds - self.done_before
        left = progress.total - progress.done - rounds
        notes = [f"{self.finished} jobs done"] if self.finished else []
        if trained and left and progress.bar is None:  # the bar has its own estimate
            notes.append(f"about {tqdm.format_interval((time.monotonic() - self.began) * left / trained)} left")
        is_time_for_lines = progress.advance(rounds, ", ".join(notes))
        if is_time_for_lines and self.shown and left:
            self._print_new_leaders()

    def _print_new_leaders(self) -> None:
        changed = [leader for leader in self._leaders() if self.leaders.get(leader.contest) != leader.setting]
        for contest, setting, score in changed[:MOST_LEADERS]:
            self.leaders[contest] = setting
            prefix = f"{contest}: " if contest else ""
            tqdm.write(f"  {prefix}{setting} leads, with {score}")
        print(end="", flush=True)

    def _leaders(self) -> Iterator[_Leader]:
        """The setting with the best latest validation score: in each cell, or without tuning in each column."""
        layout = self.planned.layout
        if layout.tuned:
            contests = [((*cell.row, *cell.column), cell.candidates) for cell in self.planned.cells]
        else:
            contests = [(column.label, column.settings) for column in self.planned.columns]
        for label, settings in contests:
            scored = {setting: jobs for setting in settings if (jobs := self._scored_jobs(setting))}
            metrics = {job.metric for jobs in scored.values() for job in jobs}
            if len(settings) < 2 or len(metrics) != 1:
                continue
            means = {setting: fmean(job.score or 0 for job in jobs) for setting, jobs in scored.items()}
            best = max(means, key=lambda setting: scored[setting][0].sign * means[setting])
            round = max(job.round for job in scored[best])
            name = label_text(best.label(layout.tuned or layout.rows))
            yield _Leader(label_text(label), name, f"{metrics.pop()} {means[best]:.4g} by round {round}")

    def _scored_jobs(self, setting: Setting) -> list[JobProgress]:
        """The progress of a setting's jobs that have a score; none if tuning has dropped the setting."""
        names = [run.folder.as_posix() for run in setting.runs]
        if names[0] in self.beaten:
            return []
        return [self.jobs[name] for name in names if name in self.jobs and self.jobs[name].score is not None]
