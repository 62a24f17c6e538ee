"""The table for the terminal, as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from fl_experiments.records.report import notes
from fl_experiments.records.report.grids import Grid, details, grids, printable
from fl_experiments.records.report.ownership import SIGNATURE
from fl_experiments.records.report.summary import Summary, stored_value, verdicts
from fl_experiments.records.report.table import Table
from fl_experiments.records.report.targets import SECONDS, cost_to_target, is_timed, target_of
from fl_experiments.records.storage import inert

"""Stands in a comment at the top of a document, and tells it from a user's own file of that name."""
CSV_COLUMNS = (
    "metric,seeds,lost_seeds,val_mean,val_std,test_mean,test_std,"
    "diff_mean,diff_low,diff_high,p_value,p_holm,paired_seeds,baseline,best,winner,inactive"
)
TIME_COLUMNS = ["target", "seconds_to_target_mean", "seconds_to_target_std", "seeds_at_target"]
WIDEST_OVERVIEW = 160


def table_rows(table: Table) -> list[list[Any]]:
    """The content of table.csv, headings first. What was not measured is None."""
    layout = table.layout
    rows: list[list[Any]] = [[*layout.rows, *layout.columns, *layout.tuned, *CSV_COLUMNS.split(",")]]
    has_time = any(is_timed(cell.chosen) for cell in table.cells)
    rows[0] += TIME_COLUMNS * has_time
    named = list(dict.fromkeys(name for cell in table.cells for name in cell.chosen.named_tests))
    rows[0] += [f"{name}_{statistic}" for name in named for statistic in ("mean", "std")]
    for row in table.rows:
        for column in table.columns:
            if (cell := column.cells.get(row)) is None:
                continue
            chosen = cell.chosen
            # A setting that a column's key does not touch takes the column's value from one that it does touch.
            owners = [chosen] * len(layout.rows)
            owners += [next((each for each in column.settings if each.has(key)), chosen) for key in layout.columns]
            owners += [chosen] * len(layout.tuned)
            values = [
                stored_value(owner, key) if owner.has(key) else None
                for owner, key in zip(owners, rows[0], strict=False)
            ]
            values += [chosen.metric or None, len(chosen.finished), len(chosen.runs) - len(chosen.finished)]
            values += [*chosen.val[:2], *chosen.test[:2], cell.difference.mean, *(cell.test or [None] * 3), cell.p_holm]
            values += [cell.difference.seeds or None, row == table.baseline, cell.is_best, cell is column.winner]
            values.append(next(iter(chosen.inactive), None))
            if is_timed(chosen):
                values += target_of(table, column, chosen), *cost_to_target(table, column, chosen, SECONDS)
            elif has_time:
                values += [None] * len(TIME_COLUMNS)
            rows.append(values + [each for name in named for each in chosen.named_tests.get(name, [None] * 2)[:2]])
    return rows


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """None is an empty cell, and text cannot become a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([inert(each) if isinstance(each, str) else each for each in row] for row in rows)
    return text.getvalue()


def terminal_text(table: Table, summary: Summary | None) -> str:
    """Every setting if there is a `summary`; then the table, its notes, and last the winners."""
    blocks = [[*_aligned(summary.grid()), *summary.notes]] if summary else []
    shown = [_aligned(grid) for grid in grids(table)]
    if shown and len(table.columns) > 1 and max(map(len, shown[0])) > WIDEST_OVERVIEW:
        shown = [_aligned(details(table, with_scores=True))]
    blocks += [[notes.caption(table)], *shown] if shown else []
    warnings = [f"Warning: {warning}" for warning in notes.warnings(table)]
    blocks.append([*notes.explanations(table, "*"), *warnings, *verdicts(table)])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def markdown_text(table: Table) -> str:
    """The table in GitHub's flavour of Markdown."""
    blocks = [f"<!-- {SIGNATURE} -->", _markdown(notes.caption(table))]
    for grid in grids(table):
        rows = [[_markdown(heading) for heading in grid.headings]]
        rows.append(["---" if position < grid.labels else "--:" for position in range(len(grid.headings))])
        rows += [[f"**{_markdown(text)}**" if best else _markdown(text) for text, best in row] for row in grid.rows]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    remarks = [*notes.explanations(table, "Bold"), *(f"Warning: {warning}" for warning in notes.warnings(table))]
    return "\n\n".join([*blocks, "".join(f"- {_markdown(remark)}\n" for remark in remarks)])


def _aligned(grid: Grid) -> list[str]:
    rows = [grid.headings, *([printable(text) + " *" * best for text, best in row] for row in grid.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _markdown(text: str) -> str:
    """Escape what Markdown would act on. An underscore inside a word is safe."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
