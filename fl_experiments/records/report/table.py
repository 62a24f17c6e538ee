"""The table: methods by conditions, each cell tuned on validation data and compared with the baseline's."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations

from fl_experiments.records.report import comparability
from fl_experiments.records.report.grouping import group_seeds
from fl_experiments.records.report.layout import CONDITIONS, RoleOf, TableLayout, find_baseline, lay_out
from fl_experiments.records.report.measures import BYTES, TO_TARGET, compared_score, require_recorded, ties
from fl_experiments.records.report.names import Names, spellings
from fl_experiments.records.report.personal import SCORED, set_apart
from fl_experiments.records.report.request import Label, TableRequest
from fl_experiments.records.report.roles import KeyRole
from fl_experiments.records.report.settings import Setting, best_on_validation
from fl_experiments.records.report.statistics import PairedTest, Spread, holm, paired_test
from fl_experiments.records.results import StoredRun

IdleKeys = Callable[[StoredRun], set[str]]
"""Gives the keys that have no effect in a run."""
NO_VALIDATION = "there is no validation score, and test scores never choose"


@dataclass(eq=False)
class Cell:
    """One method under one condition."""

    row: Label
    column: Label
    candidates: list[Setting]
    """They differ in the tuned keys."""
    chosen: Setting
    """The best of them on validation data."""
    difference: Spread = field(default_factory=lambda: Spread.of([]))
    """Its test score less the baseline's, seed by seed."""
    test: PairedTest | None = None
    p_holm: float | None = None
    is_rival: bool = False
    """Whether it competes to be its column's winner."""
    is_best: bool = False
    """Whether it is its column's winner, and so printed in bold. Cells that tie all are."""

    @property
    def is_tuned(self) -> bool:
        """Whether every other candidate has had its chance: it ran to its end, diverged, or lost under halving."""
        others = [other for other in self.candidates if other is not self.chosen and not other.counts["diverged"]]
        return not any(other.counts[status] for other in others for status in ("failed", "interrupted", "running"))


@dataclass(eq=False)
class Column:
    """One condition. Winners, targets and differences exist only within it."""

    label: Label
    settings: list[Setting]
    cells: dict[Label, Cell] = field(default_factory=dict)
    why_no_winner: str = ""

    @property
    def winners(self) -> list[Cell]:
        """The best cell, or those that tie for best."""
        return [cell for cell in self.cells.values() if cell.is_best]

    @cached_property
    def chosen(self) -> list[Setting]:
        """The setting of each cell."""
        return [cell.chosen for cell in self.cells.values()]


@dataclass(frozen=True)
class ResultsTable:
    """Methods by conditions, with the scores of each cell."""

    settings: list[Setting]
    layout: TableLayout
    rows: list[Label]
    columns: list[Column]
    baseline: Label
    hyperparameters: list[str]
    """The keys whose best value is sought: the tuned ones, and those that make rows although their role is tuned."""
    warnings: list[str]
    """What came up in building it. `caveats` has these and more."""
    request: TableRequest
    names: Names
    target: float | None = None
    """The validation score to which rounds and time are counted; by default each condition has its own."""
    advice: list[str] = field(default_factory=list)
    """Warnings that are for the author alone, such as those of the jobs."""

    @property
    def cells(self) -> list[Cell]:
        """All cells, column by column."""
        return [cell for column in self.columns for cell in column.cells.values()]

    @property
    def runs(self) -> list[StoredRun]:
        """Each run once, although `personal_apart` may put it in two columns."""
        return list({run.folder: run for setting in self.settings for run in setting.runs}.values())


def build_table(
    runs: Sequence[StoredRun], role_of: RoleOf, idle_keys: IdleKeys, request: TableRequest, declared: Mapping[str, str]
) -> ResultsTable:
    """Compare `runs`, whose options have the `declared` names. Raises InputError if the request does not fit them."""
    if request.personal_apart:
        runs = set_apart(runs)
        role_of = partial(_role_with_scored, role_of)
    groups, warnings = group_seeds(runs)
    settings = _settings(groups, idle_keys, request)
    layout, unshown = lay_out(settings, role_of, request)
    columns = _columns(settings, layout.columns, role_of)
    _choose_scores(settings, columns, layout, request.metrics or ())

    while untunable := _untunable(columns, layout, role_of):
        keys, reason = untunable
        warnings.append(f"The values of {', '.join(keys)} are rows instead of tuned, because {reason}.")
        layout = replace(layout, rows=[*layout.rows, *keys])
    warnings += _layout_warnings(layout, unshown, role_of, request)

    rows = list(dict.fromkeys(setting.label(layout.rows) for setting in settings))
    baseline = find_baseline(rows, layout.rows, request.baseline) if rows else ()
    hyperparameters = [*layout.tuned, *(key for key in layout.rows if role_of(key) is KeyRole.TUNED)]
    for column in columns:
        _fill(column, rows, layout)
        if request.is_provisional:
            column.why_no_winner = "the sweep has not ended"
        else:
            _compare_with_baseline(column, baseline)
            column.why_no_winner = _mark_winners(list(column.cells.values()), hyperparameters)
    _correct_p_values(columns)

    names = Names(_with_token_accuracy(declared, settings), request.names or {}, layout.keys)
    advice = _unused_names(request.names or {}, settings)
    return ResultsTable(
        settings, layout, rows, columns, baseline, hyperparameters, warnings, request, names, advice=advice
    )


def _settings(groups: Sequence[list[StoredRun]], idle_keys: IdleKeys, request: TableRequest) -> list[Setting]:
    """A setting for each group of seeds, which knows the keys that have no effect in it."""
    moment = request.round or "last"
    settings = [Setting(number, group, requested_moment=moment) for number, group in enumerate(groups, 1)]
    all_keys = frozenset(key for setting in settings for key in setting.values)
    for setting in settings:
        most_complete = max(setting.runs, key=lambda run: len(run.result))
        setting.idle = frozenset(idle_keys(most_complete))
        if not setting.finished:  # A trial that was refused records only its searched values.
            setting.idle |= all_keys - setting.values.keys()
    return settings


def _choose_scores(
    settings: Sequence[Setting], columns: Sequence[Column], layout: TableLayout, metrics: Sequence[str]
) -> None:
    """Tell each setting which of its scores stands for it: the fine-tuned one, or one of the requested `metrics`."""
    for column in columns:
        if "eval.finetune_steps" in layout.keys or any(setting.kind == "personal/" for setting in column.settings):
            for setting in column.settings:
                setting.meets_personal = True
    require_recorded(metrics, settings)
    for setting in settings:
        setting.requested_score = compared_score(metrics, setting)


def _correct_p_values(columns: Sequence[Column]) -> None:
    """Apply Holm's correction to all of the table's tests as one family."""
    p_values = {cell: cell.test.p_value for column in columns for cell in column.cells.values() if cell.test}
    for cell, adjusted in zip(p_values, holm(list(p_values.values())), strict=True):
        cell.p_holm = adjusted


def _with_token_accuracy(declared: Mapping[str, str], settings: Sequence[Setting]) -> Mapping[str, str]:
    """The names, with one for `accuracy` that says so if it counts tokens."""
    if not any(setting.scores_tokens for setting in settings):
        return declared
    is_mixed = not all(setting.scores_tokens for setting in settings if setting.recorded)
    return {**declared, "accuracy": "accuracy or token accuracy" if is_mixed else "token accuracy"}


def _unused_names(names: Mapping[str, str], settings: Sequence[Setting]) -> list[str]:
    """A warning for each entry of `report.names` that names nothing."""
    if not names:
        return []
    known = {"average", BYTES, *TO_TARGET}
    for setting in settings:
        for metric in setting.recorded:
            known.update((metric, re.sub("^(test|holdout)/(personal/)?", "", metric)))
        for key in setting.values:
            known.update((key, *spellings(key, setting.text(key))))
    unknown = [name for name in names if name not in known]
    return [f"report.names has '{name}', which is no key, value or metric of these runs." for name in unknown]


def _role_with_scored(role_of: RoleOf, key: str) -> KeyRole:
    return KeyRole.CONDITION if key == SCORED else role_of(key)


def _layout_warnings(layout: TableLayout, unshown: Sequence[str], role_of: RoleOf, request: TableRequest) -> list[str]:
    warnings = []
    if unshown:
        warnings.append(f"The settings also differ in {', '.join(unshown)}.")
    for key in layout.columns:
        if request.columns is not None and key not in (*request.columns, SCORED):
            warnings.append(f"{key} stays a column: it changes the problem, so it cannot be tuned.")
    for key in layout.tuned:
        if role_of(key) is KeyRole.RESOURCE:
            warnings.append(f"{key} is tuned, as asked, so the methods may be compared at different values of it.")
    return warnings


def _columns(settings: Sequence[Setting], keys: Sequence[str], role_of: RoleOf) -> list[Column]:
    """A column for each combination of the keys' values, as yet without cells.

    If a key does not affect a setting, as faults do not affect centralized training, that is in each of its columns.
    """

    def affects(key: str, setting: Setting) -> bool:
        return setting.has(key) or (role_of(key) in CONDITIONS and key not in setting.idle)

    conditions = {
        setting: frozenset((key, setting.text(key)) for key in keys if affects(key, setting)) for setting in settings
    }
    labels = {condition: setting.label(keys) for setting, condition in conditions.items()}
    return [
        Column(label, [setting for setting in settings if conditions[setting] <= condition])
        for condition, label in labels.items()
        if not any(condition < other for other in labels)
    ]


def _grouped(settings: Sequence[Setting], keys: Sequence[str]) -> dict[Label, list[Setting]]:
    groups: dict[Label, list[Setting]] = {}
    for setting in settings:
        groups.setdefault(setting.label(keys), []).append(setting)
    return groups


def _untunable(columns: Sequence[Column], layout: TableLayout, role_of: RoleOf) -> tuple[list[str], str] | None:
    """Tuned keys whose values must not compete for a cell, with the reason."""
    if not layout.tuned:
        return None
    cells = [candidates for column in columns for candidates in _grouped(column.settings, layout.rows).values()]
    for candidates in cells:
        scored = [setting for setting in candidates if setting.scored]
        if scored and len(candidates) > 1 and not any(setting.val.seeds for setting in scored):
            return layout.tuned, NO_VALIDATION
        if len({setting.scale for setting in scored}) > 1:
            return layout.tuned, "they change what the validation score measures"
        if keys := _keys_that_change(scored, layout.tuned, comparability.are_equally_private):
            return keys, "they change ε"
        keys = _keys_that_change(scored, layout.tuned, comparability.have_equal_uploads)
        if unasked := [key for key in keys if role_of(key) is not KeyRole.RESOURCE]:
            return unasked, "they change the number of uploads"
    return None


def _keys_that_change(
    settings: Sequence[Setting], keys: Sequence[str], are_alike: Callable[[Setting, Setting], bool]
) -> list[str]:
    """The keys that each make the settings incomparable by themselves. If only several do so together, all keys."""
    if all(are_alike(settings[0], other) for other in settings[1:]):
        return []
    changing = []
    for key in keys:
        groups = _grouped(settings, [other for other in keys if other != key]).values()
        if not all(are_alike(*pair) for group in groups for pair in combinations(group, 2)):
            changing.append(key)
    return changing or list(keys)


def _fill(column: Column, rows: Sequence[Label], layout: TableLayout) -> None:
    """Make the column's cells, each with the setting that is best on validation data."""
    by_row = _grouped(column.settings, layout.rows)
    for row in rows:
        if row in by_row:
            column.cells[row] = Cell(row, column.label, by_row[row], best_on_validation(by_row[row]))


def _compare_with_baseline(column: Column, baseline: Label) -> None:
    reference = column.cells.get(baseline)
    if reference is None or not reference.is_tuned:
        return
    for cell in column.cells.values():
        if cell.is_tuned:
            cell.difference = comparability.difference(cell.chosen, reference.chosen)
            cell.test = paired_test(cell.difference)


def _mark_winners(cells: Sequence[Cell], hyperparameters: Sequence[str]) -> str:
    """Mark the best of a column's cells. Returns why there is none, or an empty string.

    Methods are judged on test data. Rows that differ only in hyperparameters first compete on validation data.
    """
    if not any(cell.chosen.finished for cell in cells):
        return "no run finished"
    if not any(len(cell.chosen.finished) == len(cell.chosen.runs) for cell in cells):
        return "every setting has a seed that diverged, failed or did not finish"
    if not all(cell.is_tuned for cell in cells):
        return "some of the settings to choose from failed or did not finish"
    sound = [cell for cell in cells if cell.chosen.is_sound]
    if not sound:
        return "the method was inactive in the settings that could win"

    sound = [cell for cell in sound if cell.chosen.test.seeds] or sound
    # Beside private methods, one without privacy is a reference and no rival.
    rivals = [cell for cell in sound if comparability.epsilon(cell.chosen) is not None] or sound
    if mismatch := comparability.mismatch_among([cell.chosen for cell in rivals]):
        return f"the settings {mismatch.fact}"

    methods: dict[Label, dict[Setting, Cell]] = {}
    for cell in rivals:
        cell.is_rival = True
        method = tuple((key, value) for key, value in cell.row if key not in hyperparameters)
        methods.setdefault(method, {})[cell.chosen] = cell
    finalists = []
    for variants in methods.values():
        if len(variants) > 1 and not all(setting.val.seeds for setting in variants):
            return NO_VALIDATION
        finalists.append(variants[best_on_validation(list(variants))])

    scores = {cell: cell.chosen.sign * mean for cell in finalists if (mean := cell.chosen.test.mean) is not None}
    if scores and not finalists[0].chosen.sign:
        return f"the task does not say whether a higher or a lower {finalists[0].chosen.measure} is better"
    scores = scores or {cell: cell.chosen.merit.validation for cell in finalists if cell.chosen.val.seeds}
    for cell, score in scores.items():
        cell.is_best = ties(score, max(scores.values()))
    return "" if scores else "there is no score"
