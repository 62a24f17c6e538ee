"""The figures of the score against a numeric swept key."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from fl_experiments.records.report.figures import PALETTE, Figure, Series, is_wide, row_name
from fl_experiments.records.report.grids import INACTIVE_MARK, measure_names
from fl_experiments.records.report.request import Label
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.table import ResultsTable

PREFIX = "score_by_"
MOST_TICKS = 8

_Points = dict[float | None, Setting]
"""The best setting at each value of the key. A method that lacks the key has its one setting under None."""


def sensitivity_figures(table: ResultsTable) -> Iterator[Figure]:
    """One for each swept key that takes several numbers."""
    for key in table.layout.keys:
        values = sorted({value for setting in table.settings if (value := setting.numeric(key)) is not None})
        if len(values) < 2:
            continue
        panels = _points(table, key, table.layout.rows)
        if any(len(lines) > len(PALETTE) for lines in panels.values()):  # A search gives each trial a row of its own.
            named = [row for row in table.layout.rows if all(each.numeric(row) is None for each in table.settings)]
            panels = _points(table, key, named)
        places, log_x = _axis(values)
        acting = {setting.numeric(key) for setting in table.settings if not setting.inactive}
        ticks = [(place, f"{value:g}" + INACTIVE_MARK * (value not in acting)) for value, place in places.items()]
        if len(ticks) > MOST_TICKS:
            ticks = ticks[:: math.ceil(len(ticks) / 4)] if log_x and values[0] == 0 else []
        series = {
            title: [each for label, points in lines.items() for each in _series(label, points, places)]
            for title, lines in panels.items()
        }
        measure = measure_names(table)
        note = "Solid: test, ± one standard deviation. Dotted: validation, which chose any other tuned value."
        file = PREFIX + re.sub(r"[^\w.-]", "_", key, flags=re.ASCII)[:100]
        drawn = {title: panel for title, panel in series.items() if panel}
        x_label = table.names.of(key) + f" ({INACTIVE_MARK} inactive)" * any(INACTIVE_MARK in text for _, text in ticks)
        title = f"{measure[:1].upper()}{measure[1:]} against {table.names.of(key)}"
        yield Figure(file, title, note, x_label, measure, drawn, log_x, ticks=ticks)


def _points(table: ResultsTable, key: str, row_keys: Sequence[str]) -> dict[str, dict[str, _Points]]:
    """By panel and line."""
    panels: dict[str, dict[str, _Points]] = {}
    for cell in table.cells:
        lines = panels.setdefault(table.names.label(_without(cell.column, key)), {})
        for setting in cell.candidates:
            if setting.scored:
                row = setting.label(row_keys if setting.numeric(key) is None else [k for k in row_keys if k != key])
                if setting.numeric(key) is None and setting.has(key) and key not in row_keys:
                    row = (*row, *setting.label([key]))  # such as a batch size of null
                points = lines.setdefault(row_name(table, row, setting), {})
                rival = points.setdefault(setting.numeric(key), setting)
                if setting.merit > rival.merit:
                    points[setting.numeric(key)] = setting
    return panels


def _series(label: str, points: _Points, places: Mapping[float, float]) -> Iterator[Series]:
    def line(style: str, scores: Sequence[tuple[float, Spread]]) -> Iterator[Series]:
        if known := [(x, spread.mean, spread.std or 0.0) for x, spread in scores if spread.mean is not None]:
            x, y, std = map(list, zip(*known, strict=True))
            yield Series(label, x, y, [0.0] * len(x) if style == "dotted" else std, style)

    along = [(place, points[value]) for value, place in places.items() if value in points]
    across = [(place, points[None]) for place in (min(places.values()), max(places.values())) if None in points]
    for style, settings in (("points", along), ("level", across)):
        yield from line(style, [(place, setting.test) for place, setting in settings])
        yield from line("dotted", [(place, setting.spread(f"val/{setting.metric}")) for place, setting in settings])


def _axis(values: Sequence[float]) -> tuple[dict[float, float], bool]:
    """Each value's place, and whether the axis is logarithmic: it is, if that spreads the values more evenly.

    On a log axis, 0 stands one step to the left of the smallest other value.
    """

    def widest_gap(places: Sequence[float]) -> float:
        return max(right - left for left, right in pairwise(places)) / (places[-1] - places[0])

    positive = [value for value in values if value > 0]
    linear = {value: value for value in values}
    if values[0] < 0 or not is_wide(positive, 10 if len(positive) == 2 else 4):
        return linear, False
    step = (positive[-1] / positive[0]) ** (1 / (len(positive) - 1))
    places = {value: value or positive[0] / step for value in values}
    if len(values) > 2 and widest_gap([math.log(place) for place in places.values()]) >= widest_gap(values):
        return linear, False
    return places, True


def _without(label: Label, key: str) -> Label:
    return tuple(item for item in label if item[0] != key)
