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
    """A figure for each swept key that takes several numbers."""
    for key in table.layout.keys:
        values = sorted({value for setting in table.settings if (value := setting.numeric(key)) is not None})
        if len(values) > 1:
            yield _figure(table, key, values)


def _figure(table: ResultsTable, key: str, values: Sequence[float]) -> Figure:
    by_panel = _points(table, key, table.layout.rows)
    if any(len(lines) > len(PALETTE) for lines in by_panel.values()):  # A search gives each trial a row of its own.
        text_keys = [row for row in table.layout.rows if all(each.numeric(row) is None for each in table.settings)]
        by_panel = _points(table, key, text_keys)
    places, log_x = _axis(values)
    panels = {}
    for title, lines in by_panel.items():
        if panel := [series for label, points in lines.items() for series in _series(label, points, places)]:
            panels[title] = panel

    active = {setting.numeric(key) for setting in table.settings if not setting.inactive}
    ticks = [(place, f"{value:g}{'' if value in active else INACTIVE_MARK}") for value, place in places.items()]
    if len(ticks) > MOST_TICKS:
        has_moved_zero = log_x and values[0] == 0  # the library's own ticks would mislabel it
        ticks = ticks[:: math.ceil(len(ticks) / 4)] if has_moved_zero else []
    x_label = table.names.of(key)
    if any(INACTIVE_MARK in text for _, text in ticks):
        x_label += f" ({INACTIVE_MARK} inactive)"

    measure = measure_names(table)
    file = PREFIX + re.sub(r"[^\w.-]", "_", key, flags=re.ASCII)[:100]
    title = f"{measure[:1].upper()}{measure[1:]} against {table.names.of(key)}"
    note = "Solid: test, ± one standard deviation. Dotted: validation, which chose any other tuned value."
    return Figure(file, title, note, x_label, measure, panels, log_x, ticks=ticks)


def _points(table: ResultsTable, key: str, row_keys: Sequence[str]) -> dict[str, dict[str, _Points]]:
    """The points by the title of their panel and the name of their line."""
    panels: dict[str, dict[str, _Points]] = {}
    for cell in table.cells:
        lines = panels.setdefault(table.names.label(_without(cell.column, key)), {})
        for setting in cell.candidates:
            if not setting.scored:
                continue
            value = setting.numeric(key)
            if value is not None:
                row = _without(setting.label(row_keys), key)
            elif key in row_keys:
                row = setting.label(row_keys)
            else:  # a value that is no number, such as a batch size of null, gets a line of its own
                row = setting.label([*row_keys, key])
            points = lines.setdefault(row_name(table, row, setting), {})
            if value not in points or setting.merit > points[value].merit:
                points[value] = setting
    return panels


def _series(label: str, points: _Points, places: Mapping[float, float]) -> Iterator[Series]:
    """A line's test and validation scores. Those of a setting without a number span the axis."""
    by_style = {"points": [(place, points[value]) for value, place in places.items() if value in points]}
    if None in points:
        by_style["level"] = [(min(places.values()), points[None]), (max(places.values()), points[None])]
    for style, settings in by_style.items():
        yield from _line(label, style, [(place, setting.test) for place, setting in settings])
        validation = [(place, setting.spread(f"val/{setting.metric}")) for place, setting in settings]
        yield from _line(label, "dotted", validation)


def _line(label: str, style: str, scores: Sequence[tuple[float, Spread]]) -> Iterator[Series]:
    """One series through the scores that are known, if any is."""
    if known := [(x, spread.mean, spread.std or 0.0) for x, spread in scores if spread.mean is not None]:
        x, y, std = map(list, zip(*known, strict=True))
        yield Series(label, x, y, [0.0] * len(x) if style == "dotted" else std, style)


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
