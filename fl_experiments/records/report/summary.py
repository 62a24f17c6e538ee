"""Every setting, whether tuning chose it or not: summary.csv, and the same for the terminal and the page."""

import math
from dataclasses import dataclass
from typing import Any

from fl_experiments.errors import InputError
from fl_experiments.records.report import comparability
from fl_experiments.records.report.grids import Grid, GridColumn, in_percent
from fl_experiments.records.report.layout import label_text
from fl_experiments.records.report.measures import spread_text
from fl_experiments.records.report.names import shorten
from fl_experiments.records.report.notes import join_names
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.table import ResultsTable
from fl_experiments.records.report.targets import SECONDS, cost_text, cost_to_target, is_timed, target_notes, target_of
from fl_experiments.records.results import as_typed

CSV_COLUMNS = (
    "finished",
    "diverged",
    "failed",
    "interrupted",
    "metric",
    "val_mean",
    "val_std",
    "test_mean",
    "test_std",
    "last_test_mean",
    "last_test_std",
    "finetuned_test_mean",
    "finetuned_test_std",
    "epsilon",
    "target",
    "rounds_to_target_mean",
    "rounds_to_target_std",
    "seeds_at_target",
    "test_diff_mean",
    "test_diff_std",
    "paired_seeds",
    "winner",
)
"""The columns that summary.csv always has, after those of the keys."""


@dataclass(frozen=True)
class SummaryLine:
    """A setting with what is measured within its condition."""

    setting: Setting
    target: float | None
    rounds: Spread
    """The rounds that its seeds took to reach the target."""
    seconds: Spread
    """The simulated time that they took to reach it."""
    difference: Spread
    """Its test score less that of the first setting of its condition."""
    is_winner: bool

    def scores(self) -> dict[str, Spread]:
        """Its scores, by their headings in the terminal."""
        setting = self.setting
        metric = setting.tuning_metric if setting.test_rows == "holdout" else setting.selection_metric
        return {
            "val": setting.spread(f"val/{metric}"),
            "test": setting.spread(f"{setting.test_rows}/{metric}"),
            "last test": setting.spread(f"{setting.test_rows}/{metric}", "last"),
            "fine-tuned test": setting.spread(f"test/finetuned/{metric.rpartition('/')[2]}"),
        }

    @property
    def metric(self) -> str:
        """The full name of the metric that the scores are of."""
        name = self.setting.shown_name(self.setting.selection_metric)
        if not name:
            return ""
        return f"val/{name}" if self.setting.select.get("metric") else f"test/{name}"

    def values(self) -> dict[str, Any]:
        """Its value in each column that summary.csv may have, other than those of the keys."""
        setting = self.setting
        scores = self.scores()
        return {
            **setting.counts,
            "metric": self.metric,
            **scores["val"].columns("val"),
            **scores["test"].columns("test"),
            **scores["last test"].columns("last_test"),
            **scores["fine-tuned test"].columns("finetuned_test"),
            "epsilon": comparability.epsilon(setting),
            "epsilon_unit": comparability.epsilon_unit(setting),
            "target": self.target,
            **self.rounds.columns("rounds_to_target"),
            **self.seconds.columns("seconds_to_target"),
            "seeds_at_target": None if self.target is None else self.rounds.seeds,
            **self.difference.columns("test_diff"),
            "paired_seeds": self.difference.seeds or None,
            "winner": self.is_winner,
        }

    def texts(self, percent: bool) -> dict[str, str]:
        """Its numbers as text, by their headings in the terminal."""
        setting = self.setting
        texts = {heading: spread_text(spread, percent) for heading, spread in self.scores().items()}
        if setting.moment == "last":
            texts["last test"] = ""
        spent = comparability.epsilon(setting)
        unit = comparability.epsilon_unit(setting)
        texts["epsilon"] = "" if spent is None else f"{comparability.epsilon_text(spent)} per {unit}"
        texts["rounds to target"] = "" if self.target is None else cost_text(self.rounds, setting)
        texts["seconds to target"] = cost_text(self.seconds, setting) if is_timed(setting) else ""
        return texts


@dataclass(frozen=True)
class Summary:
    """A line for each setting, with its values of the swept `keys`."""

    keys: list[str]
    lines: list[SummaryLine]
    notes: list[str]
    percent: bool
    """Whether the grid gives the scores in percent."""

    def rows(self) -> list[list[Any]]:
        """The content of summary.csv, headings first. What was not measured is None."""
        settings = [line.setting for line in self.lines]
        columns = list(CSV_COLUMNS)
        if any(map(is_timed, settings)):
            columns += ["seconds_to_target_mean", "seconds_to_target_std"]
        if any(map(comparability.epsilon_unit, settings)):
            columns.append("epsilon_unit")
        columns += [status for status in ("running", "paused") if any(setting.counts[status] for setting in settings)]

        rows: list[list[Any]] = [["setting", *self.keys, *columns]]
        for line in self.lines:
            swept = [stored_value(line.setting, key) for key in self.keys]
            values = line.values()
            rows.append([line.setting.number, *swept, *(values[name] for name in columns)])
        return rows

    def grid(self) -> Grid:
        """The lines as text, for the terminal and the page."""
        settings = [line.setting for line in self.lines]
        labels = {"#": [str(setting.number) for setting in settings]}
        labels |= {key: [shorten(setting.text(key)) for setting in settings] for key in self.keys}
        labels["seeds"] = [_seeds_text(setting) for setting in settings]
        metrics = [line.metric for line in self.lines]
        if len(set(metrics) - {""}) > 1:
            labels["metric"] = metrics
        columns: dict[str, list[str]] = {}
        for line in self.lines:
            for heading, text in line.texts(self.percent).items():
                columns.setdefault(heading, []).append(text)
        return Grid.of(list(labels.items()), [GridColumn(heading, texts) for heading, texts in columns.items()])


def summarise(table: ResultsTable) -> Summary:
    """A line for each of the table's settings."""
    if table.target is not None and not math.isfinite(table.target):
        raise InputError(f"The target must be a finite validation score, not {table.target}.")
    winners = {cell.chosen for cell in table.cells if cell.is_best}
    lines: dict[Setting, SummaryLine] = {}
    for column in table.columns:
        for setting in column.settings:
            rounds = cost_to_target(table, column, setting, "round")
            seconds = cost_to_target(table, column, setting, SECONDS)
            target = target_of(table, column, setting)
            difference = comparability.difference(setting, column.settings[0])
            lines.setdefault(setting, SummaryLine(setting, target, rounds, seconds, difference, setting in winners))
    notes = [*target_notes(table)]
    if inactive := [f"#{setting.number}" for setting in table.settings if setting.inactive]:
        notes.append(f"Inactive: in {', '.join(inactive)}, the method had no effect in some or all seeds.")
    percent = in_percent(table) and not any(setting.requested_score for setting in table.settings)
    return Summary(table.layout.keys, [lines[setting] for setting in table.settings], notes, percent)


def verdicts(table: ResultsTable) -> list[str]:
    """For each condition, a sentence with the winner or with why there is none."""
    if not table.columns:
        return ["No winner: no run finished."]
    sentences = []
    for column in table.columns:
        place = f" for {table.names.label(column.label)}" if column.label else ""
        if not column.winners:
            sentences.append(f"No winner{place}: {column.why_no_winner}.")
        elif len(column.settings) > 1:
            names = []
            for cell in column.winners:
                tuned = label_text(cell.chosen.label(table.layout.tuned))
                names.append(" with ".join(filter(None, (table.names.label(cell.row), tuned))))
            tie = ", which tie" if len(names) > 1 else ""
            sentences.append(f"Winner{place}: {join_names(names)}{tie}.")
    return sentences


def stored_value(setting: Setting, key: str) -> Any:
    """A key's value for a CSV file: a number as it is, anything else as it is typed, and None if it is absent."""
    if key not in setting.values:
        return None
    value = setting.values[key]
    return value if type(value) in (int, float) else as_typed(value)


def _seeds_text(setting: Setting) -> str:
    """Such as `2 finished, 1 diverged`."""
    parts = [f"{count} {status}" for status, count in setting.counts.items() if count]
    if setting.inactive:
        parts.append("inactive")
    return ", ".join(parts)
