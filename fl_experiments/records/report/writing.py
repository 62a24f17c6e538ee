"""Write all of a report's files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fl_experiments.records.recipe import Recipe
from fl_experiments.records.report.caveats import warnings_of_jobs
from fl_experiments.records.report.figures import MOST_PANELS, Figure, assign_colours, curve_figures, row_name
from fl_experiments.records.report.latex import latex_text
from fl_experiments.records.report.ownership import is_own_figure, require_own_report
from fl_experiments.records.report.page import page_text
from fl_experiments.records.report.pdf import pdf_bytes
from fl_experiments.records.report.plain_text import csv_text, markdown_text, table_rows, terminal_text
from fl_experiments.records.report.sensitivity import sensitivity_figures
from fl_experiments.records.report.summary import summarise
from fl_experiments.records.report.table import ResultsTable
from fl_experiments.records.results import StoredRun
from fl_experiments.records.storage import write_atomically

MOST_PRINTED_SETTINGS = 12


def write_files(
    table: ResultsTable,
    runs: Sequence[StoredRun],
    title: str,
    output: Path,
    target: float | None,
    recipe: Recipe | None,
) -> str:
    """Write the report into `output`, and return the text for the terminal.

    `target` is the validation score to which rounds are counted, and `recipe` is shown on the page.
    """
    table = replace(table, target=target, advice=[*table.advice, *warnings_of_jobs(runs)])
    summary = summarise(table)
    figures = plan_figures(table)
    pdfs = {output / "figures" / f"{figure.file}.pdf": figure for figure in figures}
    require_own_report(output, pdfs)
    texts = {
        "summary.csv": csv_text(summary.rows()),
        "table.csv": csv_text(table_rows(table)),
        "table.md": markdown_text(table),
        "table.tex": latex_text(table, title),
        "report.html": page_text(title, table, summary, figures, runs, recipe),
    }
    for name, text in texts.items():
        write_atomically(output / name, text.encode(errors="replace"))
    for path, figure in pdfs.items():
        write_atomically(path, pdf_bytes(figure))
    for path in (output / "figures").glob("*.pdf"):
        if path not in pdfs and is_own_figure(path):
            path.unlink()  # it is left from an earlier report, and would be mistaken for one of these runs
    shows_settings = table.settings and (len(table.settings) <= MOST_PRINTED_SETTINGS or target is not None)
    return terminal_text(table, summary if shows_settings else None)


def plan_figures(table: ResultsTable) -> list[Figure]:
    """Every figure that has something to show, the main ones first."""
    curves, *others = curve_figures(table)
    methods = dict.fromkeys(row_name(table, cell.row, cell.chosen) for cell in table.cells)
    figures = []
    for figure in (curves, *sensitivity_figures(table), *others):
        if len(figure.panels) > MOST_PANELS:
            note = f"{figure.note} The first {MOST_PANELS} of {len(figure.panels)} conditions."
            figure = replace(figure, panels=dict(list(figure.panels.items())[:MOST_PANELS]), note=note)
        if figure.panels:
            figures.append(replace(figure, colours=assign_colours(figure, methods)))
    return figures
