"""Every setting, whether tuning chose it or not: summary.csv, and the same for the eye."""

import math
from dataclasses import dataclass
from typing import Any

from fl_experiments.errors import InputError
from fl_experiments.records.report import comparability
from fl_experiments.records.report.grids import Entry, Grid, Numbers, in_percent
from fl_experiments.records.report.layout import words
from fl_experiments.records.report.measures import spread_text
from fl_experiments.records.report.names import shorten
from fl_experiments.records.report.notes import listed
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.table import ResultsTable
from fl_experiments.records.report.targets import SECONDS, cost_text, cost_to_target, is_timed, target_notes, target_of
from fl_experiments.records.results import as_typed

CSV_COLUMNS = (
    "finished,diverged,failed,interrupted,metric,val_mean,val_std,test_mean,test_std,last_test_mean,last_test_std,"
    "finetuned_test_mean,finetuned_test_std,epsilon,"
    "target,rounds_to_target_mean,rounds_to_target_std,seeds_at_target,test_diff_mean,test_diff_std,paired_seeds,winner"
)


@dataclass(frozen=True)
class Line:
    """A setting with what is measured within its condition."""

    setting: Setting
    target: float | None
    rounds: Spread
    """The rounds that its seeds took to reach the target."""
    seconds: Spread
    """And the simulated time."""
    difference: Spread
    """From the first setting of its condition."""
    is_winner: bool

    def scores(self) -> dict[str, Spread]:
        setting = self.setting
        metric = setting.tuning_metric if setting.test_rows == "holdout" else setting.own_metric
        return {
            "val": setting.spread(f"val/{metric}"),
            "test": setting.spread(f"{setting.test_rows}/{metric}"),
            "last test": setting.spread(f"{setting.test_rows}/{metric}", "last"),
            "fine-tuned test": setting.spread(f"test/finetuned/{metric.rpartition('/')[2]}"),
        }

    @property
    def metric(self) -> str:
        own = self.setting.shown_name(self.setting.own_metric)
        return own and f"{'val' if self.setting.select.get('metric') else 'test'}/{own}"


@dataclass(frozen=True)
class Summary:
    keys: list[str]
    lines: list[Line]
    notes: list[str]
    percent: bool
    """Whether the grid gives the scores in percent."""

    def rows(self) -> list[list[Any]]:
        """The content of summary.csv, headings first. What was not measured is None."""
        rows: list[list[Any]] = [["setting", *self.keys, *CSV_COLUMNS.split(",")]]
        has_time = any(is_timed(line.setting) for line in self.lines)
        has_units = any(comparability.epsilon_unit(line.setting) for line in self.lines)
        more = [status for status in ("running", "paused") if any(line.setting.counts[status] for line in self.lines)]
        rows[0] += ["seconds_to_target_mean", "seconds_to_target_std"] * has_time + ["epsilon_unit"] * has_units
        rows[0] += more
        for line in self.lines:
            setting = line.setting
            row = [setting.number, *(stored_value(setting, key) for key in self.keys)]
            row += [*(setting.counts[status] for status in CSV_COLUMNS.split(",")[:4]), line.metric]
            row += [each for spread in line.scores().values() for each in spread[:2]]
            row += [comparability.epsilon(setting), line.target, *([None] * 3 if line.target is None else line.rounds)]
            row += line.difference if line.difference.seeds else [None] * 3
            row += [line.is_winner, *line.seconds[:2] * has_time, *[comparability.epsilon_unit(setting)] * has_units]
            rows.append([*row, *(setting.counts[status] for status in more)])
        return rows

    def grid(self) -> Grid:
        lines = self.lines
        settings = [line.setting for line in self.lines]
        labels = {"#": [str(setting.number) for setting in settings]}
        labels |= {key: [shorten(setting.text(key)) for setting in settings] for key in self.keys}
        labels["seeds"] = [
            ", ".join(f"{n} {status}" for status, n in each.counts.items() if n) + ", inactive" * bool(each.inactive)
            for each in settings
        ]
        if len({line.metric for line in lines} - {""}) > 1:
            labels["metric"] = [line.metric for line in lines]
        columns: dict[str, list[str | Entry]] = {}
        for line in lines:
            texts = {heading: spread_text(spread, self.percent) for heading, spread in line.scores().items()}
            if line.setting.moment == "last":
                texts["last test"] = ""
            spent = comparability.epsilon(line.setting)
            unit = comparability.epsilon_unit(line.setting)
            texts["epsilon"] = "" if spent is None else f"{comparability.epsilon_text(spent)} per {unit}"
            texts["rounds to target"] = "" if line.target is None else cost_text(line.rounds, line.setting)
            texts["seconds to target"] = cost_text(line.seconds, line.setting) if is_timed(line.setting) else ""
            for heading, text in texts.items():
                columns.setdefault(heading, []).append(text)
        return Grid.of(list(labels.items()), [Numbers(*each) for each in columns.items()])


def summarise(table: ResultsTable) -> Summary:
    """A line for each of the table's settings."""
    if table.target is not None and not math.isfinite(table.target):
        raise InputError(f"The target must be a finite validation score, not {table.target}.")
    winners = {cell.chosen for cell in table.cells if cell.is_best}
    lines: dict[Setting, Line] = {}
    for column in table.columns:
        for setting in column.settings:
            rounds, seconds = (cost_to_target(table, column, setting, cost) for cost in ("round", SECONDS))
            target = target_of(table, column, setting)
            difference = comparability.difference(setting, column.settings[0])
            lines.setdefault(setting, Line(setting, target, rounds, seconds, difference, setting in winners))
    notes = [*target_notes(table)]
    if inactive := [f"#{setting.number}" for setting in table.settings if setting.inactive]:
        notes.append(f"Inactive: in {', '.join(inactive)}, the method had no effect in some or all seeds.")
    percent = in_percent(table) and not any(setting.wished_score for setting in table.settings)
    return Summary(table.layout.keys, [lines[setting] for setting in table.settings], notes, percent)


def verdicts(table: ResultsTable) -> list[str]:
    """For each condition, the winner or why there is none."""
    if not table.columns:
        return ["No winner: no run finished."]
    found = []
    for column in table.columns:
        place = f" for {table.names.label(column.label)}" if column.label else ""
        if not column.winners:
            found.append(f"No winner{place}: {column.why_no_winner}.")
        elif len(column.settings) > 1:
            names = []
            for cell in column.winners:
                tuned = words(cell.chosen.label(table.layout.tuned))
                names.append(" with ".join(filter(None, (table.names.label(cell.row), tuned))))
            found.append(f"Winner{place}: {listed(names)}{', which tie' * (len(names) > 1)}.")
    return found


def stored_value(setting: Setting, key: str) -> Any:
    """A key's value for a CSV file: a number as it is, anything else as it is typed, and None if it is absent."""
    value = setting.values.get(key)
    return None if key not in setting.values else value if type(value) in (int, float) else as_typed(value)
