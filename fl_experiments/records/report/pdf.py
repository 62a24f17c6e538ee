"""Draw a figure as a PDF file for a paper."""

import io
import math
import textwrap
import warnings

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from fl_experiments.records.report.figures import DASHES, Figure, Series, is_wide
from fl_experiments.records.report.grids import printable
from fl_experiments.records.report.ownership import SIGNATURE

STYLE = {
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # Both come with matplotlib. The first is quicker to embed.
    "font.size": 9.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef2",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
# In inches. A layout engine would draw everything twice.
WIDTH = 3.3
HEIGHT = 1.85
LEFT = 0.62
RIGHT = 0.16
BELOW = 0.45
LINE = 0.2
LETTER = 0.064
PANELS_ACROSS = 3
TITLE_LETTERS = 40


def pdf_bytes(figure: Figure) -> bytes:
    """The figure as a PDF file. The same figure gives the same bytes."""
    metadata = {"Creator": f"{SIGNATURE} as {figure.file}.pdf", "Title": printable(figure.title), "CreationDate": None}
    content = io.BytesIO()
    # A user's matplotlibrc may ask for LaTeX or a dark theme.
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _page(figure).savefig(content, format="pdf", metadata=metadata)
    return content.getvalue()


def _page(figure: Figure) -> matplotlib.figure.Figure:
    """The panels in a grid, with one legend below them."""
    titles = [textwrap.wrap(printable(title), TITLE_LETTERS) for title in figure.panels]
    labels = [printable(label) for label in figure.labels]
    handles = [Line2D([], [], color=colour, dashes=DASHES[colour]) for colour in figure.colours.values()]
    if any(series.style == "dotted" for panel in figure.panels.values() for series in panel):
        labels.append("validation")
        handles.append(Line2D([], [], color="grey", linestyle=":"))

    across = 2 if len(titles) == 4 else min(len(titles), PANELS_ACROSS)
    entry_width = 0.55 + LETTER * max(map(len, labels))
    width = max(across * WIDTH, entry_width)
    legend_columns = min(len(labels), int(width / entry_width))
    legend_height = 0.1 + LINE * math.ceil(len(labels) / legend_columns)
    panel_height = BELOW + HEIGHT + 0.1 + LINE * max(map(len, titles))
    height = legend_height + panel_height * math.ceil(len(titles) / across)

    page = matplotlib.figure.Figure(figsize=(width, height))
    for number, (title, panel) in enumerate(zip(titles, figure.panels.values(), strict=True)):
        row, column = divmod(number, across)
        left = column * width / across + LEFT
        bottom = height - (row + 1) * panel_height + BELOW
        axes = page.add_axes((left / width, bottom / height, 1 / across - (LEFT + RIGHT) / width, HEIGHT / height))
        axes.set_title("\n".join(title), y=1)  # A given place saves measuring the axes.
        for series in panel:
            _draw(axes, series, figure.colours[series.label])
        _set_axes(axes, figure, panel)
    legend = page.legend(handles, ["-"] * len(labels), loc="lower center", ncols=legend_columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):  # legend() hides a label that starts with _
        text.set_text(label)
    return page


def _draw(axes: Axes, series: Series, colour: str) -> None:
    x, y, std = np.array([series.x, series.y, series.std])
    if series.style == "dotted":
        axes.plot(x, y, ":", color=colour, linewidth=0.9, marker="." if len(x) == 1 else "")
        return
    shape = "steps-post" if series.style == "steps" else "default"
    marker = "o" if series.style == "points" or len(x) == 1 else ""
    axes.plot(x, y, color=colour, dashes=DASHES[colour], linewidth=1.2, drawstyle=shape, marker=marker, markersize=3)
    if series.style == "points":
        axes.vlines(x, y - std, y + std, color=colour, linewidth=0.7)
    elif std.any():
        axes.fill_between(x, y - std, y + std, color=colour, alpha=0.13, linewidth=0)


def _set_axes(axes: Axes, figure: Figure, panel: list[Series]) -> None:
    axes.set_xlabel(printable(figure.x_label))
    axes.set_ylabel(printable(figure.y_label))
    axes.xaxis.set_label_coords(0.5, -0.13)
    axes.yaxis.set_label_coords(-0.18 * (WIDTH - LEFT - RIGHT) / (axes.bbox.width / axes.figure.dpi), 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=figure.x_label == "round", steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
    for axis, is_log, set_scale, values in (
        (axes.xaxis, figure.log_x, axes.set_xscale, [x for series in panel for x in series.x]),
        (axes.yaxis, figure.log_y, axes.set_yscale, [y for series in panel for y in series.y]),
    ):
        if is_log:
            set_scale("log")
            axis.set_major_locator(LogLocator(subs=(1,) if is_wide(values, 100) else (1, 3), numticks=7))
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter("{x:g}")
    if figure.ticks:
        axes.set_xticks(*zip(*figure.ticks, strict=True))
    elif figure.file == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
