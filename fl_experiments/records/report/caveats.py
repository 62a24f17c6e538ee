"""What would lead a reader of the table to a wrong conclusion, and what its author can do about that."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from fl_experiments.records.report import comparability
from fl_experiments.records.report.notes import join_names, name_cells
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.table import Cell, Column, ResultsTable
from fl_experiments.records.results import StoredRun

FEWEST_SEEDS = 3
SIGNIFICANCE = 0.05
_LOGGED_WARNING = re.compile(r"^\S+ \S+ WARNING (.*)", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w'/.])[-+]?\d[\d.,e+-]*")
_MARKED_IN_TABLE = ("Interrupted after", "So this run says nothing")
"""Words of the warnings that are not repeated, since the table has marks for them."""


class Caveat(NamedTuple):
    """`fact` qualifies the numbers, and is printed with them in every form. `advice` is for the author."""

    fact: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.fact} {self.advice}".strip()


def caveats(table: ResultsTable) -> list[Caveat]:
    """Each reason to doubt the table, once."""
    reasons = [
        *_unfinished(table),
        *map(Caveat, table.warnings),
        *_not_comparable(table),
        *_edges(table),
        *_excluded_from_tuning(table),
        *_weak_evidence(table),
        *_missing_baseline(table),
        *(Caveat("", advice) for advice in table.advice),
    ]
    return list(dict.fromkeys(reasons))


def warnings_of_jobs(runs: Sequence[StoredRun]) -> list[str]:
    """Each distinct warning in the runs' logs, once. Warnings that differ only in their numbers count as one."""
    by_pattern: dict[str, tuple[str, set[StoredRun]]] = {}
    for run in runs:
        for text in _logged_warnings(run):
            pattern = _NUMBER.sub("#", text.replace(run.folder.name, ""))
            _, warned = by_pattern.setdefault(pattern, (text, set()))
            warned.add(run)
    if len(runs) == 1:
        return [text for text, _ in by_pattern.values()]
    return [f"In {len(warned)} of the {len(runs)} jobs: {text}" for text, warned in by_pattern.values()]


def _logged_warnings(run: StoredRun) -> list[str]:
    try:
        log = (run.folder / "run.log").read_text("utf-8", errors="replace")
    except OSError:
        return []
    return [text for text in _LOGGED_WARNING.findall(log) if not any(words in text for words in _MARKED_IN_TABLE)]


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
    mismatches: dict[comparability.Mismatch, list[Column]] = {}
    for column in table.columns:
        scored = [setting for setting in column.chosen if setting.test.seeds]
        if mismatch := comparability.mismatch_among(scored):
            mismatches.setdefault(mismatch, []).append(column)
        if len({frozenset(run.seed for run in setting.runs) for setting in scored}) > 1:
            yield Caveat("The settings were not all run with the same seeds.")
        if len({setting.moment for setting in scored}) > 1:
            yield Caveat("Differences from settings without validation data are those of the last round.")
    for mismatch, columns in mismatches.items():
        subject = "The cells"
        if columns != table.columns:
            subject += f" under {join_names([table.names.label(column.label) for column in columns])}"
        yield Caveat(f"{subject} {mismatch.fact}. Only like ones are compared.", mismatch.advice)


def _edges(table: ResultsTable) -> Iterator[Caveat]:
    """The chosen values that are the lowest or the highest of those tried, so that a better one may lie beyond."""
    for key in table.hyperparameters:
        is_tuned = key in table.layout.tuned
        if is_tuned:
            choices = {cell: cell.candidates for cell in table.cells}
        else:  # the key makes rows, so its best value is the winner's
            choices = {cell: column.settings for column in table.columns for cell in column.winners}
        at_edge: dict[tuple[str, str], list[Cell]] = {}
        for cell, candidates in choices.items():
            if side := _edge(cell.chosen, candidates, key):
                at_edge.setdefault((side, cell.chosen.text(key)), []).append(cell)
        for (side, value), cells in at_edge.items():
            best = table.names.label(((key, value),))
            where = f" for {name_cells(table, cells)}" if is_tuned or len(table.columns) > 1 else ""
            yield Caveat(f"{best} is at the {side} edge of its grid{where}.", f"Widen {key}.")


def _edge(chosen: Setting, candidates: Sequence[Setting], key: str) -> str | None:
    """`lower` or `upper`, if the chosen setting's value of a key is at that end of the candidates' values."""
    tried = {value for setting in candidates if (value := setting.numeric(key)) is not None}
    best = chosen.numeric(key)
    if len(tried) < 2 or not chosen.val.seeds or not best:  # Nothing lies beyond a strength of 0.
        return None
    return {min(tried): "lower", max(tried): "upper"}.get(best)


def _excluded_from_tuning(table: ResultsTable) -> Iterator[Caveat]:
    def has_better(cell: Cell) -> bool:
        if not cell.chosen.val.seeds:
            return False
        flawed = [other for other in cell.candidates if other is not cell.chosen and not other.is_sound]
        return any(_score_of_finished(other) > cell.chosen.merit.validation for other in flawed)

    if cells := [cell for cell in table.cells if has_better(cell)]:
        yield Caveat(
            f"For {name_cells(table, cells)}, tuning ignored a better validation score, "
            "because that setting lost a seed or its method was inactive."
        )


def _missing_baseline(table: ResultsTable) -> Iterator[Caveat]:
    names = table.names
    if without := [names.label(column.label) for column in table.columns if table.baseline not in column.cells]:
        yield Caveat(f"The baseline {names.label(table.baseline)} has no run under {join_names(without)}.")


def _score_of_finished(setting: Setting) -> float:
    """The signed validation score of the seeds that finished."""
    scores = [run.score(f"val/{setting.tuning_metric}", setting.moment) for run in setting.finished]
    known = [setting.tuning_sign * score for score in scores if score is not None]
    return fmean(known) if known else -math.inf


def _weak_evidence(table: ResultsTable) -> Iterator[Caveat]:
    compared = [cell for cell in table.cells if cell.difference.seeds]
    if few := [cell for cell in compared if cell.difference.seeds < FEWEST_SEEDS]:
        which = "" if len(few) == len(compared) else f" for {name_cells(table, few)}"
        advice = f"Run at least {FEWEST_SEEDS} that the baseline has too."
        yield Caveat(f"Too few seeds support a claim{which}.", advice)
    if equal := [cell for cell in compared if cell.difference.seeds > 1 and cell.test is None]:
        yield Caveat(f"Every seed gives the same difference for {name_cells(table, equal)}, so there is no t-test.")
    doubtful = [
        cell
        for cell in compared
        if cell.is_best and cell not in few and cell.p_holm is not None and cell.p_holm >= SIGNIFICANCE
    ]
    if doubtful:
        leaders = name_cells(table, doubtful)
        yield Caveat(
            f"The lead of {leaders} over the baseline is not significant (Holm's p ≥ {SIGNIFICANCE}).",
            "More seeds would show whether there is one.",
        )
