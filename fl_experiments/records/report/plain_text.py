"""The table for the terminal, as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import product
from typing import Any

from fl_experiments.records.report import comparability, notes
from fl_experiments.records.report.averages import averages
from fl_experiments.records.report.caveats import caveats
from fl_experiments.records.report.grids import SCORE, Grid, details, grids, printable, shown_metrics
from fl_experiments.records.report.layout import TableLayout
from fl_experiments.records.report.measures import TO_TARGET, spread_of
from fl_experiments.records.report.ownership import SIGNATURE
from fl_experiments.records.report.request import Label
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.summary import Summary, stored_value, verdicts
from fl_experiments.records.report.table import Cell, Column, ResultsTable
from fl_experiments.records.report.targets import cost_to_target, is_timed, target_of
from fl_experiments.records.storage import escape_formula

CSV_COLUMNS = (
    "metric",
    "seeds",
    "lost_seeds",
    "val_mean",
    "val_std",
    "test_mean",
    "test_std",
    "diff_mean",
    "diff_low",
    "diff_high",
    "p_value",
    "p_holm",
    "paired_seeds",
    "baseline",
    "best",
    "winner",
    "inactive",
)
"""The columns that table.csv always has, after those of the keys."""
WIDEST_OVERVIEW = 160


def table_rows(table: ResultsTable) -> list[list[Any]]:
    """The content of table.csv, headings first. What was not measured is None."""
    shown = shown_metrics(table)
    extras = [metric for metric in shown if metric not in (SCORE, *TO_TARGET)]
    costs = [name for name in TO_TARGET if name in shown]
    if "seconds_to_target" not in costs and any(is_timed(cell.chosen) for cell in table.cells):
        costs.append("seconds_to_target")
    average_of: dict[Cell, Spread] = {}
    for by_row in averages(table).values():
        average_of |= {cell: average.spread for average in by_row.values() for cell in average.cells}

    lines = []
    for row, column in product(table.rows, table.columns):
        if row not in column.cells:
            continue
        cell = column.cells[row]
        line = _key_columns(table.layout, column, cell.chosen) | _score_columns(cell, table.baseline)
        for name in costs:
            line |= _cost_columns(table, column, cell.chosen, name)
        for metric in extras:
            line |= spread_of(metric, cell.chosen).columns(metric)
        if average_of:
            line |= average_of.get(cell, Spread.of([])).columns("average")
        lines.append(line | _qualifier_columns(column, cell.chosen))

    layout = table.layout
    headings = dict.fromkeys([*layout.rows, *layout.columns, *layout.tuned, *CSV_COLUMNS])
    headings |= dict.fromkeys(name for line in lines for name in line)
    return [list(headings), *([line.get(name) for name in headings] for line in lines)]


def _key_columns(layout: TableLayout, column: Column, setting: Setting) -> dict[str, Any]:
    values = {key: stored_value(setting, key) for key in (*layout.rows, *layout.tuned) if setting.has(key)}
    for key in layout.columns:  # from the column, since its key may have no effect in this setting
        if source := next((other for other in column.settings if other.has(key)), None):
            values[key] = stored_value(source, key)
    return values


def _score_columns(cell: Cell, baseline: Label) -> dict[str, Any]:
    chosen = cell.chosen
    low, high, p_value = cell.test or (None, None, None)
    return {
        "metric": chosen.shown_name(chosen.metric) or None,
        "seeds": len(chosen.finished),
        "lost_seeds": len(chosen.runs) - len(chosen.finished),
        **chosen.spread(f"val/{chosen.metric}").columns("val"),
        **chosen.test.columns("test"),
        "diff_mean": cell.difference.mean,
        "diff_low": low,
        "diff_high": high,
        "p_value": p_value,
        "p_holm": cell.p_holm,
        "paired_seeds": cell.difference.seeds or None,
        "baseline": cell.row == baseline,
        "best": cell.is_best,
        "winner": cell.is_best,
        "inactive": chosen.inactive[0] if chosen.inactive else None,
    }


def _cost_columns(table: ResultsTable, column: Column, setting: Setting, name: str) -> dict[str, Any]:
    target = target_of(table, column, setting)
    cost = cost_to_target(table, column, setting, TO_TARGET[name])
    return {"target": target, **cost.columns(name), "seeds_at_target": None if target is None else cost.seeds}


def _qualifier_columns(column: Column, setting: Setting) -> dict[str, Any]:
    """The columns that only some tables have."""
    values = {
        "test_rows": setting.test_rows if setting.test_rows != "test" else None,
        "diverged": setting.counts["diverged"] or None,
        "epsilon": comparability.epsilon(setting),
        "epsilon_unit": comparability.epsilon_unit(setting),
        "qualifiers": ", ".join(comparability.qualifiers(setting, column.chosen)) or None,
    }
    return {name: value for name, value in values.items() if value is not None}


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """The rows as CSV. None is an empty cell, and text cannot become a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue()


def terminal_text(table: ResultsTable, summary: Summary | None) -> str:
    """Every setting if there is a `summary`; then the table, its notes, and last the winners."""
    blocks = []
    if summary:
        blocks.append([*_aligned(summary.grid()), *summary.notes])
    if shown := [_aligned(grid) for grid in grids(table)]:
        if len(table.columns) > 1 and max(map(len, shown[0])) > WIDEST_OVERVIEW:
            shown = [_aligned(details(table, with_scores=True))]
        blocks += [[notes.caption(table)], *shown]
    warnings = [f"Warning: {warning}" for warning in caveats(table)]
    blocks.append([*notes.explanations(table, "*"), *warnings, *verdicts(table)])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def markdown_text(table: ResultsTable) -> str:
    """The table in GitHub's flavour of Markdown."""
    blocks = [f"<!-- {SIGNATURE} -->", _markdown(notes.caption(table))]
    for grid in grids(table):
        rows = [[_markdown(heading) for heading in grid.joined_headings]]
        rows.append(["---" if position < grid.labels else "--:" for position in range(len(grid.headings))])
        rows += [[f"**{_markdown(text)}**" if best else _markdown(text) for text, best in row] for row in grid.rows]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    remarks = [*notes.explanations(table, "Bold"), *(f"Warning: {warning}" for warning in caveats(table))]
    return "\n\n".join([*blocks, "".join(f"- {_markdown(remark)}\n" for remark in remarks)])


def _aligned(grid: Grid) -> list[str]:
    rows = [grid.joined_headings]
    for entries in grid.rows:
        rows.append([printable(f"{text} *" if is_best else text) for text, is_best in entries])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _markdown(text: str) -> str:
    """Escape what Markdown would act on. An underscore inside a word is safe."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
