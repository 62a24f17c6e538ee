"""report.html: the table and the figures in one file that loads nothing else."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from fl_experiments.records.recipe import Recipe
from fl_experiments.records.report import notes
from fl_experiments.records.report.caveats import caveats
from fl_experiments.records.report.figures import DASHES, Figure
from fl_experiments.records.report.grids import grids
from fl_experiments.records.report.names import shorten
from fl_experiments.records.report.summary import Summary, verdicts
from fl_experiments.records.report.table import ResultsTable
from fl_experiments.records.results import StoredRun

TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def page_text(
    title: str,
    table: ResultsTable,
    summary: Summary,
    figures: Sequence[Figure],
    runs: Sequence[StoredRun],
    recipe: Recipe | None,
) -> str:
    """The content of report.html."""
    return TEMPLATES.get_template("page.html").render(
        title=shorten(title, 80),
        runs=runs,
        recipe=recipe,
        table=table,
        caption=notes.caption(table),
        grids=grids(table),
        explanations=notes.explanations(table, "Bold"),
        warnings=caveats(table),
        verdicts=verdicts(table),
        summary=summary,
        figures=figures,
        plots=[_plot(figure) for figure in figures],
        plotly=get_plotlyjs() if figures else "",
    )


def _plot(figure: Figure) -> dict[str, Any]:
    """A figure as the page's script reads it."""
    panels = [
        [vars(series) | {"y": _rounded(series.y), "std": _rounded(series.std)} for series in panel]
        for panel in figure.panels.values()
    ]
    colours = list(figure.colours.values())
    dashes = [",".join(f"{2 * length:g}px" for length in DASHES[colour]) or "solid" for colour in colours]
    return vars(figure) | {"panels": panels, "labels": figure.labels, "colours": colours, "dashes": dashes}


def _rounded(values: Sequence[float]) -> list[float]:
    """To six digits, which keeps the page small and is more than it shows."""
    return [float(f"{value:.6g}") for value in values]
