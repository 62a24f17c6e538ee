"""Curves over seeds, as inline SVG."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from fl_experiments.records.report.summary import Setting

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#6f4bb8", "#8c6d31", "#a6b800", "#222b38")
GREY = "#c9ced6"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fl_experiments",  # The same runs give the same page.
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef2",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def mean_curve(setting: Setting, x_name: str, y_name: str | None) -> Curve | None:
    """Over the rounds that every finished seed recorded, so that a seed's early stop is no jump in the mean."""
    if y_name is None or not setting.finished:
        return None
    seeds = [
        {row["round"]: point for row in run.history if None not in (point := (row.get(x_name), row.get(y_name)))}
        for run in setting.finished
    ]
    rounds = [number for number in seeds[0] if all(number in seed for seed in seeds)]
    if not rounds:
        return None
    x, y = np.array([[seed[number] for number in rounds] for seed in seeds], dtype=float).transpose(2, 0, 1)
    y = y.clip(-1e30, 1e30)  # An exploding perplexity would overflow the deviation and the axis.
    return Curve(x.mean(0), y.mean(0), y.std(0, ddof=1) if len(seeds) > 1 else np.zeros(len(rounds)))


def curves_svg(curves: Mapping[Setting, Curve], colours: Mapping[Setting, str], x_name: str) -> str:
    """Settings that have a colour get a line and a band, the earliest on top; the rest are grey lines."""
    with matplotlib.style.context(["default", STYLE]):  # A user's matplotlibrc may ask for LaTeX or a dark theme.
        figure = Figure(figsize=(4.8, 3.2))
        axes = figure.add_axes((0.125, 0.135, 0.845, 0.845))  # A layout engine would draw everything twice.
        others = [np.column_stack(curve[:2]) for setting, curve in curves.items() if setting not in colours]
        axes.add_collection(LineCollection(others, colors=GREY, linewidths=0.7, zorder=1))
        if others:
            axes.plot(*np.array([line[-1] for line in others]).T, ".", color=GREY, markersize=4, zorder=1)
        for setting, colour in reversed(list(colours.items())):
            if curve := curves.get(setting):
                x, mean, std = curve
                axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.14, linewidth=0)
                axes.plot(x, mean, color=colour, linewidth=1.4, marker="o", markersize=3.5, markevery=[-1])
        axes.set_xlabel({"bytes/up": "bytes sent by clients", "privacy/epsilon": "ε"}.get(x_name, x_name))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_name == "round", steps=[1, 2, 5, 10], min_n_ticks=1))
        ends = np.array([curve.x[-1] for curve in curves.values()])
        means = np.concatenate([curve.mean for curve in curves.values()])
        wide_x = x_name != "round" and _is_wide(ends, 10)
        for axis, is_wide, set_scale in (
            (axes.xaxis, wide_x, axes.set_xscale),
            (axes.yaxis, _is_wide(means, 100), axes.set_yscale),
        ):
            if is_wide:
                set_scale("log")
                axis.set_major_locator(LogLocator(numticks=6))
                axis.set_minor_locator(NullLocator())
                axis.set_major_formatter("{x:g}")
        if x_name == "bytes/up":
            axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _is_wide(values: np.ndarray, ratio: float) -> bool:
    return bool(values.min() > 0 and values.max() > ratio * values.min())
