"""What would lead a reader of the table to a wrong conclusion, and what its author can do about that."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from fl_experiments.records.report import comparability
from fl_experiments.records.report.notes import listed, named
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.table import Cell, Column, ResultsTable
from fl_experiments.records.results import StoredRun

FEWEST_SEEDS = 3
SIGNIFICANCE = 0.05
_LOGGED_WARNING = re.compile(r"^\S+ \S+ WARNING (.*)", re.MULTILINE)
_SAID_OTHERWISE = ("Interrupted after", "So this run says nothing")
"""The table has its own marks for these."""


class Caveat(NamedTuple):
    """`fact` qualifies the numbers, and is printed with them in every form. `advice` is for the author."""

    fact: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.fact} {self.advice}".strip()


def caveats(table: ResultsTable) -> list[Caveat]:
    """Each reason to doubt the table."""
    found = [*_unfinished(table), *map(Caveat, table.warnings), *_not_comparable(table)]
    found += [*_edges(table), *_excluded_from_tuning(table), *_weak_evidence(table)]
    names = table.names
    if without := [names.label(column.label) for column in table.columns if table.baseline not in column.cells]:
        found.append(Caveat(f"The baseline {names.label(table.baseline)} has no run under {listed(without)}."))
    return list(dict.fromkeys([*found, *(Caveat("", each) for each in table.advice)]))


def warnings_of_jobs(runs: Sequence[StoredRun]) -> list[str]:
    """Each distinct warning in the runs' logs, once. Warnings that differ only in their numbers count as one."""
    found: dict[str, tuple[str, set[StoredRun]]] = {}
    for run in runs:
        with suppress(OSError):
            for text in _LOGGED_WARNING.findall((run.folder / "run.log").read_text("utf-8", errors="replace")):
                if not any(words in text for words in _SAID_OTHERWISE):
                    kind = re.sub(r"(?<![\w'/.])[-+]?\d[\d.,e+-]*", "#", text.replace(run.folder.name, ""))
                    found.setdefault(kind, (text, set()))[1].add(run)
    return [f"In {len(own)} of the {len(runs)} jobs: " * (len(runs) > 1) + text for text, own in found.values()]


def _unfinished(table: ResultsTable) -> Iterator[Caveat]:
    runs = table.runs
    if running := sum(run.status == "running" for run in runs):
        ended = sum(run.status in ("finished", "diverged") for run in runs)
        yield Caveat(f"This table is provisional: {running} jobs are running, and {ended} have ended.")
    elif table.request.is_provisional:
        fact = "This table is provisional: the sweep was interrupted, so seeds and settings may be missing."
        yield Caveat(fact, "Repeat its command.")
    if lost := sum(run.status in ("failed", "interrupted") for run in runs):
        yield Caveat(f"Of the {len(runs)} jobs, {lost} failed or did not finish.")
    if stopped := sum(run.status == "finished" and "stopped" in run.result for run in runs):
        yield Caveat(f"A callback stopped {stopped} of the {len(runs)} runs. They count as far as they got.")


def _not_comparable(table: ResultsTable) -> Iterator[Caveat]:
    unlike: dict[comparability.Unlike, list[Column]] = {}
    for column in table.columns:
        scored = [setting for setting in column.chosen if setting.test.seeds]
        if reason := comparability.unlike_among(scored):
            unlike.setdefault(reason, []).append(column)
        if len({frozenset(run.seed for run in setting.runs) for setting in scored}) > 1:
            yield Caveat("The settings were not all run with the same seeds.")
        if len({setting.moment for setting in scored}) > 1:
            yield Caveat("Differences from settings without validation data are those of the last round.")
    for reason, columns in unlike.items():
        where = f" under {listed([table.names.label(each.label) for each in columns])}"
        fact, advice = reason.value
        yield Caveat(f"The cells{where * (columns != table.columns)} {fact}. Only like ones are compared.", advice)


def _edges(table: ResultsTable) -> Iterator[Caveat]:
    winners = {cell: column.settings for column in table.columns for cell in column.winners}
    for key in table.hyperparameters:
        at_edge: dict[tuple[str, str], list[Cell]] = {}
        choices = {cell: cell.candidates for cell in table.cells} if key in table.layout.tuned else winners
        for cell, candidates in choices.items():
            tried = {value for each in candidates if (value := each.numeric(key)) is not None}
            chosen = cell.chosen.numeric(key)
            if len(tried) > 1 and cell.chosen.val.seeds and chosen:  # Nothing lies beyond a strength of 0.
                for side, edge in (("lower", min(tried)), ("upper", max(tried))):
                    if chosen == edge:
                        at_edge.setdefault((side, cell.chosen.text(key)), []).append(cell)
        for (side, typed), cells in at_edge.items():
            best = table.names.label(((key, typed),))
            where = f" for {named(table, cells)}" * (key in table.layout.tuned or len(table.columns) > 1)
            yield Caveat(f"{best} is at the {side} edge of its grid{where}.", f"Widen {key}.")


def _excluded_from_tuning(table: ResultsTable) -> Iterator[Caveat]:
    def has_better(cell: Cell) -> bool:
        flawed = [each for each in cell.candidates if each.finished and not each.is_sound and each is not cell.chosen]
        return bool(cell.chosen.val.seeds) and any(_survivors(each) > cell.chosen.merit.validation for each in flawed)

    if cells := [cell for cell in table.cells if has_better(cell)]:
        yield Caveat(
            f"For {named(table, cells)}, tuning ignored a better validation score, "
            "because that setting lost a seed or its method was inactive."
        )


def _survivors(setting: Setting) -> float:
    """The signed validation score of the seeds that finished."""
    scores = [run.score(f"val/{setting.tuning_metric}", setting.moment) for run in setting.finished]
    known = [setting.tuning_sign * score for score in scores if score is not None]
    return fmean(known) if known else -math.inf


def _weak_evidence(table: ResultsTable) -> Iterator[Caveat]:
    compared = [cell for cell in table.cells if cell.difference.seeds]
    if few := [cell for cell in compared if cell.difference.seeds < FEWEST_SEEDS]:
        which = "" if len(few) == len(compared) else f" for {named(table, few)}"
        advice = f"Run at least {FEWEST_SEEDS} that the baseline has too."
        yield Caveat(f"Too few seeds support a claim{which}.", advice)
    if equal := [cell for cell in compared if cell.difference.seeds > 1 and cell.test is None]:
        yield Caveat(f"Every seed gives the same difference for {named(table, equal)}, so there is no t-test.")
    doubtful = [
        cell
        for cell in compared
        if cell.is_best and cell not in few and cell.p_holm is not None and cell.p_holm >= SIGNIFICANCE
    ]
    if doubtful:
        yield Caveat(
            f"The lead of {named(table, doubtful)} over the baseline is not significant (Holm's p ≥ {SIGNIFICANCE}).",
            "More seeds would show whether there is one.",
        )
