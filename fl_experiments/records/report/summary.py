"""Every setting, whether tuning chose it or not: summary.csv, and the same for the eye."""

import math
from dataclasses import dataclass
from typing import Any

from fl_experiments.errors import InputError
from fl_experiments.records.report.grids import Entry, Grid, name, shorten, spread_text
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.table import Column, Table
from fl_experiments.records.results import as_typed

DEFAULT_TARGET_MARGIN = 0.05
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
    difference: Spread
    """From the first setting of its condition."""
    is_winner: bool

    def scores(self) -> dict[str, Spread]:
        setting, metric = self.setting, self.setting.own_metric
        return {
            "best val": setting.spread(f"val/{metric}", "best"),
            "test at best": setting.spread(f"test/{metric}", "best"),
            "last test": setting.spread(f"test/{metric}", "last"),
            "fine-tuned test": setting.spread(f"test/{setting.finetuned_metric}", setting.moment),
        }

    @property
    def epsilon(self) -> float | None:
        return max(self.setting.by_seed("privacy/epsilon", "last").values(), default=None)

    @property
    def metric(self) -> str:
        own = self.setting.own_metric
        return own and f"{'val' if self.setting.select.get('metric') else 'test'}/{own}"


@dataclass(frozen=True)
class Summary:
    keys: list[str]
    lines: list[Line]
    notes: list[str]

    def rows(self) -> list[list[Any]]:
        """The content of summary.csv, headings first. What was not measured is None."""
        rows: list[list[Any]] = [["setting", *self.keys, *CSV_COLUMNS.split(",")]]
        for line in self.lines:
            setting = line.setting
            row = [setting.number, *(stored_value(setting, key) for key in self.keys)]
            row += [*setting.counts.values(), line.metric]
            row += [each for spread in line.scores().values() for each in spread[:2]]
            row += [line.epsilon, line.target, *([None] * 3 if line.target is None else line.rounds)]
            rows.append([*row, *(line.difference if line.difference.seeds else [None] * 3), line.is_winner])
        return rows

    def grid(self) -> Grid:
        lines, settings = self.lines, [line.setting for line in self.lines]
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
            texts = {heading: spread_text(spread) for heading, spread in line.scores().items()}
            texts["epsilon"] = "" if line.epsilon is None else f"{line.epsilon:.3g}"
            reached = "never" if line.rounds.mean is None else f"{line.rounds.mean:.1f}"
            share = f"{line.rounds.seeds}/{len(line.setting.runs)}"
            texts["rounds to target"] = "" if line.target is None else f"{reached} ({share})"
            for heading, text in texts.items():
                columns.setdefault(heading, []).append(text)
        return Grid.of(labels, list(columns.items()))


def summarise(table: Table, target: float | None = None) -> Summary:
    """`target` is the validation score to which rounds are counted; by default each condition has its own."""
    if target is not None and not math.isfinite(target):
        raise InputError(f"The target must be a finite validation score, not {target}.")
    winners = {column.winner.chosen for column in table.columns if column.winner}
    lines: dict[Setting, Line] = {}
    sources: dict[str, list[str]] = {}
    for column in table.columns:
        for setting in column.settings:
            own, rounds = None, Spread.of([])
            if setting.val.seeds:
                own, source = _target(setting, column, target)
                rounds = setting.rounds_to(own)
                place = f" for {name(column.label)}" if column.label and target is None else ""
                sources.setdefault(source, []).append(f"a validation {setting.measure} of {own:.4g}{place}")
            difference = setting.difference_from(column.settings[0])
            lines.setdefault(setting, Line(setting, own, rounds, difference, setting in winners))
    notes = [f"The target is {'; '.join(dict.fromkeys(found))} ({source})." for source, found in sources.items()]
    if inactive := [f"#{setting.number}" for setting in table.settings if setting.inactive]:
        notes.append(f"Inactive: in {', '.join(inactive)}, the method's own part never acted in some or all seeds.")
    return Summary(table.layout.keys, [lines[setting] for setting in table.settings], notes)


def verdicts(table: Table) -> list[str]:
    """For each condition, the winner or why there is none."""
    if not table.columns:
        return ["No winner: no run finished."]
    found = []
    for column in table.columns:
        place = f" for {name(column.label)}" if column.label else ""
        if column.winner is None:
            found.append(f"No winner{place}: {column.why_no_winner}.")
        elif len(column.settings) > 1 or len(table.columns) == 1:
            winner = column.winner.chosen
            which = f"#{winner.number} {name(winner.label([*table.layout.rows, *table.layout.tuned]))}".strip()
            scores = [f"val/{winner.metric} {spread_text(winner.val)}"]
            scores += [f"test/{winner.metric} {spread_text(winner.test)}"] if winner.test.seeds else []
            found.append(f"Winner{place}: {which}, with {' and '.join(scores)}.")
    return found


def stored_value(setting: Setting, key: str) -> Any:
    """A key's value for a CSV file: a number as it is, anything else as it is typed, and None if it is absent."""
    value = setting.values.get(key)
    return None if key not in setting.values else value if type(value) in (int, float) else as_typed(value)


def _target(setting: Setting, column: Column, given: float | None) -> tuple[float, str]:
    if given is not None:
        return given, "as requested"
    if setting.select.get("target") is not None:
        return setting.select["target"], "select.target"
    rivals = (each for each in column.settings if (each.scale, each.subject) == (setting.scale, setting.subject))
    best = max(rival.merit for rival in rivals)[-1]
    source = f"within {DEFAULT_TARGET_MARGIN:.0%} of the best mean; set select.target to change it"
    return setting.sign * (best - DEFAULT_TARGET_MARGIN * abs(best)), source
