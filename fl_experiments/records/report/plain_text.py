"""The table for the terminal, as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fl_experiments.records.report import comparability, notes
from fl_experiments.records.report.averages import averages
from fl_experiments.records.report.caveats import caveats
from fl_experiments.records.report.grids import SCORE, Grid, details, grids, printable, shown_metrics
from fl_experiments.records.report.measures import TO_TARGET, spread_of
from fl_experiments.records.report.ownership import SIGNATURE
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.summary import Summary, stored_value, verdicts
from fl_experiments.records.report.table import Column, ResultsTable
from fl_experiments.records.report.targets import cost_to_target, is_timed, target_of
from fl_experiments.records.storage import inert

CSV_COLUMNS = (
    "metric,seeds,lost_seeds,val_mean,val_std,test_mean,test_std,"
    "diff_mean,diff_low,diff_high,p_value,p_holm,paired_seeds,baseline,best,winner,inactive"
)
WIDEST_OVERVIEW = 160


def table_rows(table: ResultsTable) -> list[list[Any]]:
    """The content of table.csv, headings first. What was not measured is None."""
    layout = table.layout
    shown = shown_metrics(table)
    average_of = {cell: each.spread for own in averages(table).values() for each in own.values() for cell in each.cells}
    costs = [name for name in TO_TARGET if name in shown]
    if any(is_timed(cell.chosen) for cell in table.cells):
        costs = list(dict.fromkeys([*costs, "seconds_to_target"]))
    lines = []
    for column, cell in (
        (column, column.cells[row]) for row in table.rows for column in table.columns if row in column.cells
    ):
        chosen = cell.chosen
        # A setting that a column's key does not touch takes the column's value from one that it does touch.
        owners = {key: next((each for each in column.settings if each.has(key)), chosen) for key in layout.columns}
        owners = dict.fromkeys(layout.rows, chosen) | owners | dict.fromkeys(layout.tuned, chosen)
        values: list[Any] = [chosen.shown_name(chosen.metric) or None]
        values += [len(chosen.finished), len(chosen.runs) - len(chosen.finished)]
        values += [*chosen.spread(f"val/{chosen.metric}")[:2], *chosen.test[:2]]
        values += [cell.difference.mean, *(cell.test or [None] * 3), cell.p_holm, cell.difference.seeds or None]
        values += [cell.row == table.baseline, cell.is_best, cell.is_best, next(iter(chosen.inactive), None)]
        line = {key: stored_value(owner, key) if owner.has(key) else None for key, owner in owners.items()}
        line |= zip(CSV_COLUMNS.split(","), values, strict=True)
        spreads = {name: spread_of(name, chosen) for name in shown if name not in (SCORE, *TO_TARGET)}
        for name in costs:
            spread = cost_to_target(table, column, chosen, TO_TARGET[name])
            line |= {"target": target_of(table, column, chosen), **_spread_columns({name: spread})}
            line["seeds_at_target"] = None if line["target"] is None else spread.seeds
        if average_of:
            spreads["average"] = average_of.get(cell, Spread.of([]))
        lines.append(line | _spread_columns(spreads) | _qualifier_columns(column, chosen))
    headings = dict.fromkeys([*layout.rows, *layout.columns, *layout.tuned, *CSV_COLUMNS.split(",")])
    headings |= dict.fromkeys(name for line in lines for name in line)
    return [list(headings), *([line.get(name) for name in headings] for line in lines)]


def _spread_columns(spreads: Mapping[str, Spread]) -> dict[str, float | None]:
    return {f"{name}_{kind}": getattr(spread, kind) for name, spread in spreads.items() for kind in ("mean", "std")}


def _qualifier_columns(column: Column, setting: Setting) -> dict[str, Any]:
    """The columns that only some tables have."""
    found = {
        "test_rows": setting.test_rows if setting.test_rows != "test" else None,
        "diverged": setting.counts["diverged"] or None,
        "epsilon": comparability.epsilon(setting),
        "epsilon_unit": comparability.epsilon_unit(setting),
        "qualifiers": ", ".join(comparability.qualifiers(setting, column.chosen)) or None,
    }
    return {name: value for name, value in found.items() if value is not None}


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """None is an empty cell, and text cannot become a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([inert(each) if isinstance(each, str) else each for each in row] for row in rows)
    return text.getvalue()


def terminal_text(table: ResultsTable, summary: Summary | None) -> str:
    """Every setting if there is a `summary`; then the table, its notes, and last the winners."""
    blocks = [[*_aligned(summary.grid()), *summary.notes]] if summary else []
    shown = [_aligned(grid) for grid in grids(table)]
    if shown and len(table.columns) > 1 and max(map(len, shown[0])) > WIDEST_OVERVIEW:
        shown = [_aligned(details(table, with_scores=True))]
    blocks += [[notes.caption(table)], *shown] if shown else []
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
    rows = [grid.joined_headings, *([printable(text) + " *" * best for text, best in row] for row in grid.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _markdown(text: str) -> str:
    """Escape what Markdown would act on. An underscore inside a word is safe."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
