"""The table: methods by conditions, each cell tuned on validation data and compared with the baseline's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fl_experiments.records.report.grouping import group_seeds
from fl_experiments.records.report.layout import (
    CONDITIONS,
    RoleOf,
    TableLayout,
    TableRequest,
    find_baseline,
    lay_out,
    words,
)
from fl_experiments.records.report.personal import SCORED, set_apart
from fl_experiments.records.report.roles import KeyRole
from fl_experiments.records.report.settings import Label, Setting
from fl_experiments.records.report.statistics import PairedTest, Spread, holm, paired_test
from fl_experiments.records.results import StoredRun

IdleKeys = Callable[[StoredRun], set[str]]
"""Gives the keys that have no effect in a run."""


@dataclass(eq=False)
class Cell:
    """One method under one condition."""

    row: Label
    column: Label
    candidates: list[Setting]
    """They differ in the tuned keys."""
    chosen: Setting
    """The best of them on validation data; the first, if several are equal."""
    difference: Spread = field(default_factory=lambda: Spread.of([]))
    """Its test score less the baseline's, seed by seed."""
    test: PairedTest | None = None
    p_holm: float | None = None
    is_best: bool = False
    """Whether it has its column's best mean test score. That is for the eye only: it chooses nothing."""

    @property
    def name(self) -> str:
        return words((*self.row, *self.column)) or "the only setting"


@dataclass(eq=False)
class Column:
    """One condition. Winners, targets and differences exist only within it."""

    label: Label
    settings: list[Setting]
    cells: dict[Label, Cell] = field(default_factory=dict)
    winner: Cell | None = None
    """The best cell on validation data."""
    why_no_winner: str = ""


@dataclass(frozen=True)
class Table:
    settings: list[Setting]
    layout: TableLayout
    rows: list[Label]
    columns: list[Column]
    baseline: Label
    hyperparameters: list[str]
    """The keys whose best value is sought: the tuned ones, and those that make rows although their role is tuned."""
    warnings: list[str]
    """What came up in building it. `notes.warnings` has these and more."""
    target: float | None = None
    """The validation score to which rounds and time are counted; by default each condition has its own."""

    @property
    def cells(self) -> list[Cell]:
        """Column by column."""
        return [cell for column in self.columns for cell in column.cells.values()]


def build_table(runs: Sequence[StoredRun], role_of: RoleOf, idle_keys: IdleKeys, request: TableRequest) -> Table:
    """Compare `runs`. Raises InputError if the request does not fit them."""
    if request.personal_apart:
        runs, role_of = set_apart(runs), partial(_role_with_scored, role_of)
    groups, warnings = group_seeds(runs)
    settings = [Setting(number, group) for number, group in enumerate(groups, 1)]
    known = frozenset(key for setting in settings for key in setting.values)
    for setting in settings:
        setting.idle = frozenset(key for run in setting.runs for key in idle_keys(run))
        if not setting.finished:  # A trial that was refused records only its searched values.
            setting.idle |= known - setting.values.keys()
    layout, unshown = lay_out(settings, role_of, request)
    columns = _columns(settings, layout.columns, role_of)
    for column in columns:
        if any(setting.own_metric.startswith("personal/") for setting in column.settings):
            for setting in column.settings:
                setting.meets_personal = True
    if reason := _why_no_tuning(columns, layout):
        warnings.append(f"The values of {', '.join(layout.tuned)} are rows instead of tuned, because {reason}.")
        layout = replace(layout, rows=[*layout.rows, *layout.tuned])
    if unshown:
        warnings.append(f"The settings also differ in {', '.join(unshown)}.")
    warnings += [
        f"{key} stays a column: it changes the problem, so it cannot be tuned."
        for key in layout.columns
        if request.columns is not None and key not in (*request.columns, SCORED)
    ]
    warnings += [
        f"{key} is tuned, as asked, so the methods may be compared at different values of it."
        for key in layout.tuned
        if role_of(key) is KeyRole.RESOURCE
    ]
    rows = list(dict.fromkeys(setting.label(layout.rows) for setting in settings))
    baseline = find_baseline(rows, layout.rows, request.baseline) if rows else ()
    for column in columns:
        _fill(column, rows, layout, baseline)
    hyperparameters = [*layout.tuned, *(key for key in layout.rows if role_of(key) is KeyRole.TUNED)]
    table = Table(settings, layout, rows, columns, baseline, hyperparameters, warnings)
    tested = {cell: cell.test.p_value for cell in table.cells if cell.test}
    for cell, adjusted in zip(tested, holm(list(tested.values())), strict=True):
        cell.p_holm = adjusted
    return table


def _role_with_scored(role_of: RoleOf, key: str) -> KeyRole:
    return KeyRole.CONDITION if key == SCORED else role_of(key)


def _columns(settings: Sequence[Setting], keys: Sequence[str], role_of: RoleOf) -> list[Column]:
    """A setting that a key does not touch, as faults do not touch centralized training, is in each of its columns."""

    def condition(setting: Setting) -> frozenset[tuple[str, str]]:
        touching = (key for key in keys if setting.has(key) or (role_of(key) in CONDITIONS and key not in setting.idle))
        return frozenset((key, setting.text(key)) for key in touching)

    conditions = {setting: condition(setting) for setting in settings}
    distinct = {own: setting.label(keys) for setting, own in conditions.items()}
    return [
        Column(label, [setting for setting in settings if conditions[setting] <= own])
        for own, label in distinct.items()
        if not any(own < other for other in distinct)
    ]


def _by_row(column: Column, layout: TableLayout) -> dict[Label, list[Setting]]:
    found: dict[Label, list[Setting]] = {}
    for setting in column.settings:
        found.setdefault(setting.label(layout.rows), []).append(setting)
    return found


def _why_no_tuning(columns: Sequence[Column], layout: TableLayout) -> str:
    for column in columns:
        for candidates in _by_row(column, layout).values():
            finished = [setting for setting in candidates if setting.finished]
            if finished and len(candidates) > 1 and not any(setting.val.seeds for setting in finished):
                return "there is no validation score, and test scores never choose"
            if len({setting.scale for setting in finished}) > 1:
                return "they change what the validation score measures"
    return ""


def _fill(column: Column, rows: Sequence[Label], layout: TableLayout, baseline: Label) -> None:
    by_row = _by_row(column, layout)
    for row in filter(by_row.__contains__, rows):
        column.cells[row] = Cell(row, column.label, by_row[row], max(by_row[row], key=lambda setting: setting.merit))
    cells = list(column.cells.values())
    for cell in cells if baseline in column.cells else ():
        cell.difference = cell.chosen.difference_from(column.cells[baseline].chosen)
        cell.test = paired_test(cell.difference)

    scores = {cell: cell.chosen.sign * mean for cell in cells if (mean := cell.chosen.test.mean) is not None}
    if len(cells) > 1 and len({(cell.chosen.scale, cell.chosen.subject) for cell in scores}) == 1:
        sound = {cell: score for cell, score in scores.items() if cell.chosen.is_sound}
        for cell, score in sound.items():
            cell.is_best = math.isclose(score, max(sound.values()), rel_tol=1e-12)

    column.why_no_winner = _why_no_winner([cell.chosen for cell in cells])
    if not column.why_no_winner:
        column.winner = max(cells, key=lambda cell: cell.chosen.merit)


def _why_no_winner(settings: Sequence[Setting]) -> str:
    validated = [setting for setting in settings if setting.val.seeds]
    if not any(setting.finished for setting in settings):
        return "no run finished"
    if not validated:
        return "there is no validation score, and test scores never choose"
    if len({setting.scale for setting in validated}) > 1:
        names = " and ".join(sorted({setting.measure for setting in validated}))
        return f"the settings are selected by metrics that cannot be compared ({names})"
    if len({setting.subject for setting in validated}) > 1:
        return "the settings learn from different data"
    if not any(setting.val.seeds == len(setting.runs) for setting in validated):
        return "every setting with a validation score has a seed that diverged, failed or did not finish"
    if not any(setting.is_sound for setting in validated):
        return "the method's own part never acted in the settings that could win"
    return ""
