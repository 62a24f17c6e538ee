"""What the figures show, as plain numbers. `pdf` and the page each draw them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np

from fl_experiments.records.outcome import GENERATED
from fl_experiments.records.report import comparability
from fl_experiments.records.report.grids import measure_names
from fl_experiments.records.report.request import Label
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.table import ResultsTable
from fl_experiments.records.report.targets import SECONDS, is_timed, target_of

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#6f4bb8", "#8c6d31", "#a6b800", "#222b38")
DASHES = dict(zip(PALETTE, cycle([(), (5, 1.5), (), (2.5, 1.2), (6, 1.5, 1.5, 1.5)])))
"""Each colour's lengths of line and gap. They show curves that coincide, and survive printing in grey."""
MOST_PANELS = 12
MOST_POINTS = 1000
COSTS = {"bytes": ("bytes/up", "bytes sent by clients"), "epsilon": ("privacy/epsilon", "ε")}
RATES = {"train/rate": "clients", "train/server_rate": "server"}


@dataclass(frozen=True)
class Series:
    """A mean over seeds with its standard deviation. Series with one label share a colour and a legend entry."""

    label: str
    x: list[float]
    y: list[float]
    std: list[float]
    style: str = "curve"
    """`curve` and `level` have a band, `points` has error bars, `steps` holds each value, and `dotted` is faint."""


@dataclass(frozen=True)
class Figure:
    """Panels that share a legend and the names of their axes."""

    file: str
    title: str
    note: str
    x_label: str
    y_label: str
    panels: dict[str, list[Series]]
    log_x: bool = False
    log_y: bool = False
    ticks: list[tuple[float, str]] = field(default_factory=list)
    """Places on the x axis with their text; empty leaves them to the library."""
    colours: dict[str, str] = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(series.label for panel in self.panels.values() for series in panel))


Curve = tuple[list[float], list[float], list[float]]
Lines = Mapping[str, Mapping[str, Setting]]
"""For each panel, the setting behind each of its lines."""


def curve_figures(table: ResultsTable) -> Iterator[Figure]:
    """The figures over rounds, costs and clients. Some may have no panel."""
    tuned = {
        table.names.label(column.label): {
            row_name(table, cell.row, cell.chosen): cell.chosen for cell in column.cells.values()
        }
        for column in table.columns
    }
    measure = measure_names(table)
    bands = "Means over the finished seeds, ± one standard deviation."
    if any(setting.drawn and not setting.finished for setting in table.settings):
        bands += " A setting that has none is drawn as far as all its seeds have come."
    note = f"Each method at its tuned values. {bands}" if table.layout.tuned else bands

    def figure(file: str, title: str, axes: tuple[str, str], lines: Lines, note: str, curve: _CurveOf) -> Figure:
        panels = _panels(lines, curve)
        every = [series for panel in panels.values() for series in panel]
        log_x = file in (*COSTS, "seconds", "time_to_target") and is_wide([series.x[-1] for series in every], 10)
        log_y = is_wide([y for series in every for y in series.y], 100) and "accuracy" not in axes[1]
        return Figure(file, title, note, *axes, panels, log_x, log_y)

    def over(x_name: str, rows: str) -> _CurveOf:
        return lambda setting: mean_curve(
            setting, x_name, setting.test_metric if rows == "test" else f"val/{setting.metric}"
        )

    test = f"test {measure}"
    validation = f"validation {measure}"
    yield figure("curves", f"Test {measure}", ("round", test), tuned, note, over("round", "test"))
    yield figure("validation", f"Validation {measure}", ("round", validation), tuned, note, over("round", "val"))
    if any(len(cell.candidates) > 1 for cell in table.cells):
        keys = [*table.layout.rows, *table.layout.tuned]
        every = {
            table.names.label(column.label): {row_name(table, each.label(keys), each): each for each in column.settings}
            for column in table.columns
        }
        if len({label for lines in every.values() for label in lines}) <= len(PALETTE):
            title = f"Validation {measure} of every setting"
            yield figure("settings", title, ("round", validation), every, bands, over("round", "val"))
    axes = ("round", "training loss")
    yield figure("loss", "Training loss", axes, tuned, note, lambda each: mean_curve(each, "round", "train/loss"))
    for file, (metric, cost) in COSTS.items():
        if metric == "privacy/epsilon":
            units = sorted({comparability.epsilon_unit(cell.chosen) or "" for cell in table.cells} - {""})
            cost += " per " + " or per ".join(units) + ", as its privacy says" * (len(units) > 1)
        totals = [cell.chosen.spread(metric, "last").mean for cell in table.cells]
        if len({None if total is None else f"{total:.3g}" for total in totals}) > 1:
            yield figure(file, f"Test {measure} against {cost}", (cost, test), tuned, note, over(metric, "test"))
    seconds = "simulated seconds"
    yield figure("seconds", f"Test {measure} against {seconds}", (seconds, test), tuned, note, over(SECONDS, "test"))
    timed = figure("time_to_target", "Time to the target", (seconds, validation), tuned, note, over(SECONDS, "val"))
    yield _with_targets(timed, table)
    kind = "accuracy" if "accuracy" in measure or any(_has_accuracy(cell.chosen) for cell in table.cells) else "loss"
    kind = "map" if any(setting.measure == "map" for setting in table.settings) else kind
    kind = next((each.measure for each in table.settings if each.measure in ("entity_f1", *GENERATED)), kind)
    axes = ("percentile of the clients", f"a client's test {kind if kind == 'map' else table.names.of(kind)}")
    note = f"After the last round. {note}"
    yield figure("clients", "The spread over clients", axes, tuned, note, lambda each: _client_curve(each, kind))
    yield _rates(table)


def _with_targets(figure: Figure, table: ResultsTable) -> Figure:
    """With a level line in each panel, at the target of its condition."""
    panels = dict(figure.panels)
    for column in table.columns:
        targets = {target_of(table, column, cell.chosen) for cell in column.cells.values() if is_timed(cell.chosen)}
        if panel := panels.get(table.names.label(column.label)):
            ends = [min(series.x[0] for series in panel), max(series.x[-1] for series in panel)]
            levels = [Series("target", ends, [each] * 2, [0.0] * 2, "level") for each in targets if each is not None]
            panels[table.names.label(column.label)] = [*panel, *levels]
    return replace(figure, panels=panels)


def row_name(table: ResultsTable, label: Label, setting: Setting) -> str:
    """A line's name in a legend."""
    return (table.names.label(label) or "all runs") + f" ({setting.model_kind})" * bool(setting.model_kind)


def mean_curve(setting: Setting, x_name: str, y_name: str) -> Curve | None:
    """Over the rounds that every drawn seed recorded, so that a seed's early stop is no jump in the mean."""
    seeds = [
        {row["round"]: point for row in run.history if None not in (point := (row.get(x_name), row.get(y_name)))}
        for run in setting.drawn
    ]
    rounds = [number for number in (seeds[0] if seeds else ()) if all(number in seed for seed in seeds)]
    if not rounds:
        return None
    x, y = np.array([[seed[number] for number in rounds] for seed in seeds], dtype=float).transpose(2, 0, 1)
    return _over_seeds(x.mean(0), y)


def is_wide(values: Sequence[float], ratio: float) -> bool:
    """Whether a log axis suits these values."""
    return bool(values) and min(values) > 0 and max(values) >= ratio * min(values)


def colours(figure: Figure, usual: Iterable[str]) -> dict[str, str]:
    """A colour for each label. Those among `usual` keep theirs from figure to figure."""
    fixed = {label: colour for label, colour in zip(usual, PALETTE, strict=False) if label in figure.labels}
    free = cycle([colour for colour in PALETTE if colour not in fixed.values()] or PALETTE)
    return {label: fixed.get(label) or next(free) for label in figure.labels}


_CurveOf = Callable[[Setting], Curve | None]


def _panels(lines: Lines, curve_of: _CurveOf) -> dict[str, list[Series]]:
    """More lines than colours cannot be told apart, so a panel keeps its first and its best on validation data."""
    panels = {}
    for title, settings in lines.items():
        first, *rest = settings
        kept = {first, *sorted(rest, key=lambda label: settings[label].merit, reverse=True)[: len(PALETTE) - 1]}
        curves = {label: curve_of(setting) for label, setting in settings.items() if label in kept}
        if len(kept) < len(settings):
            title = f"{title} (the first and the best {len(kept) - 1} of {len(settings)})".strip()
        if series := [Series(label, *curve) for label, curve in curves.items() if curve]:
            panels[title] = series
    return panels


def _over_seeds(x: np.ndarray, y: np.ndarray) -> Curve:
    """`y` has a row for each seed. A long curve is thinned evenly."""
    kept = np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).round().astype(int))
    y = y[:, kept].clip(-1e30, 1e30)  # An exploding perplexity would overflow the deviation and the axis.
    return x[kept].tolist(), y.mean(0).tolist(), (y.std(0, ddof=1) if len(y) > 1 else np.zeros(len(kept))).tolist()


def _has_accuracy(setting: Setting) -> bool:
    return bool(setting.by_seed("test/accuracy", "last"))


def _client_curve(setting: Setting, kind: str) -> Curve | None:
    """The score at each percentile of the clients, from the lowest score to the highest."""
    metric = re.sub(r"[^/]*$", kind, setting.test_metric, count=1)
    seeds = [scores for run in setting.scored if len(scores := run.client_scores(metric)) > 1]
    seeds = [scores for scores in seeds if np.isfinite(scores).all()]
    percentiles = np.linspace(0, 100, 21)
    return _over_seeds(percentiles, np.array([np.percentile(each, percentiles) for each in seeds])) if seeds else None


def _rates(table: ResultsTable) -> Figure:
    """Each distinct course of a learning rate, named by the swept values that its settings share."""
    panels = {}
    for metric, title in RATES.items():
        courses: dict[tuple[tuple[float, ...], ...], list[Setting]] = {}
        for setting in table.settings:
            if curve := mean_curve(setting, "round", metric):
                rates = tuple(float(f"{rate:.9g}") for rate in curve[1])  # A mean's rounding must not tell them apart.
                courses.setdefault((tuple(curve[0]), rates), []).append(setting)
        if any(len(set(rates)) > 1 for _, rates in courses):
            shown = list(courses.items())[: len(PALETTE)]
            title += f" (the first {len(shown)} of {len(courses)})" * (len(shown) < len(courses))
            panels[title] = [
                Series(_shared(settings, table), list(rounds), list(rates), [0.0] * len(rates), "steps")
                for (rounds, rates), settings in shown
            ]
    log_y = is_wide([rate for panel in panels.values() for series in panel for rate in series.y], 10)
    note = "The rate that each round used, as a mean over seeds."
    return Figure("rates", "Learning rates", note, "round", "learning rate", panels, log_y=log_y)


def _shared(settings: Sequence[Setting], table: ResultsTable) -> str:
    keys = [key for key in table.layout.keys if len({setting.text(key) for setting in settings}) == 1]
    return (
        table.names.label(settings[0].label(keys))
        or "the other settings" * (len(settings) < len(table.settings))
        or "all runs"
    )
