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
        """The legend's entries."""
        return list(dict.fromkeys(series.label for panel in self.panels.values() for series in panel))


Curve = tuple[list[float], list[float], list[float]]
"""The x values, and at each the mean and the standard deviation over seeds."""
CurveOf = Callable[[Setting], Curve | None]
Lines = Mapping[str, Mapping[str, Setting]]
"""For each panel's title, the setting behind each of its lines."""


def curve_figures(table: ResultsTable) -> Iterator[Figure]:
    """The figures over rounds, costs and clients. Some may have no panel."""
    chosen = {
        table.names.label(column.label): {
            row_name(table, cell.row, cell.chosen): cell.chosen for cell in column.cells.values()
        }
        for column in table.columns
    }
    bands = "Means over the finished seeds, ± one standard deviation."
    if any(setting.drawn and not setting.finished for setting in table.settings):
        bands += " A setting that has none is drawn as far as all its seeds have come."
    note = f"Each method at its tuned values. {bands}" if table.layout.tuned else bands
    measure = measure_names(table)
    test = f"test {measure}"
    validation = f"validation {measure}"
    seconds = "simulated seconds"

    def of_chosen(file: str, title: str, x_label: str, y_label: str, curve_of: CurveOf) -> Figure:
        return _figure(file, title, note, x_label, y_label, _panels(chosen, curve_of))

    yield of_chosen("curves", f"Test {measure}", "round", test, _test_against("round"))
    yield of_chosen("validation", f"Validation {measure}", "round", validation, _validation_against("round"))
    if lines := _all_settings(table):
        title = f"Validation {measure} of every setting"
        yield _figure("settings", title, bands, "round", validation, _panels(lines, _validation_against("round")))
    yield of_chosen("loss", "Training loss", "round", "training loss", _training_loss)
    for file, metric, cost in _varying_costs(table):
        yield of_chosen(file, f"Test {measure} against {cost}", cost, test, _test_against(metric))
    yield of_chosen("seconds", f"Test {measure} against {seconds}", seconds, test, _test_against(SECONDS))
    timed = of_chosen("time_to_target", "Time to the target", seconds, validation, _validation_against(SECONDS))
    yield _with_targets(timed, table)
    yield _clients(table, chosen, note)
    yield _rates(table)


def _figure(file: str, title: str, note: str, x_label: str, y_label: str, panels: dict[str, list[Series]]) -> Figure:
    """A figure with log axes where its values span a wide range."""
    all_series = [series for panel in panels.values() for series in panel]
    x_is_cost = file in (*COSTS, "seconds", "time_to_target")
    log_x = x_is_cost and is_wide([series.x[-1] for series in all_series], 10)
    log_y = "accuracy" not in y_label and is_wide([y for series in all_series for y in series.y], 100)
    return Figure(file, title, note, x_label, y_label, panels, log_x, log_y)


def _test_against(x_name: str) -> CurveOf:
    return lambda setting: mean_curve(setting, x_name, setting.test_metric)


def _validation_against(x_name: str) -> CurveOf:
    return lambda setting: mean_curve(setting, x_name, f"val/{setting.metric}")


def _training_loss(setting: Setting) -> Curve | None:
    return mean_curve(setting, "round", "train/loss")


def _all_settings(table: ResultsTable) -> Lines:
    """A line for every setting; none if nothing was tuned, or if there are more settings than colours."""
    if all(len(cell.candidates) <= 1 for cell in table.cells):
        return {}
    keys = [*table.layout.rows, *table.layout.tuned]
    lines = {
        table.names.label(column.label): {
            row_name(table, setting.label(keys), setting): setting for setting in column.settings
        }
        for column in table.columns
    }
    labels = {label for panel in lines.values() for label in panel}
    return lines if len(labels) <= len(PALETTE) else {}


def _varying_costs(table: ResultsTable) -> Iterator[tuple[str, str, str]]:
    """The file's name, the metric and the axis label of each cost whose total differs between cells."""
    for file, (metric, label) in COSTS.items():
        if metric == "privacy/epsilon":
            units = sorted({unit for cell in table.cells if (unit := comparability.epsilon_unit(cell.chosen))})
            label += " per " + " or per ".join(units)
            if len(units) > 1:
                label += ", as its privacy says"
        totals = [cell.chosen.spread(metric, "last").mean for cell in table.cells]
        if len({None if total is None else f"{total:.3g}" for total in totals}) > 1:
            yield file, metric, label


def _with_targets(figure: Figure, table: ResultsTable) -> Figure:
    """The figure with a horizontal line in each panel, at the target of its condition."""
    panels = dict(figure.panels)
    for column in table.columns:
        title = table.names.label(column.label)
        if panel := panels.get(title):
            targets = dict.fromkeys(target_of(table, column, setting) for setting in filter(is_timed, column.chosen))
            ends = [min(series.x[0] for series in panel), max(series.x[-1] for series in panel)]
            levels = [Series("target", ends, [y, y], [0.0, 0.0], "level") for y in targets if y is not None]
            panels[title] = [*panel, *levels]
    return replace(figure, panels=panels)


def row_name(table: ResultsTable, label: Label, setting: Setting) -> str:
    """A line's name in a legend."""
    name = table.names.label(label) or "all runs"
    return f"{name} ({setting.model_kind})" if setting.model_kind else name


def mean_curve(setting: Setting, x_name: str, y_name: str) -> Curve | None:
    """One metric against another, averaged over seeds; None if no round has both.

    It covers the rounds that every drawn seed recorded, so that a seed's early stop makes no jump in the mean.
    """
    seeds = []
    for run in setting.drawn:
        points = {row["round"]: (row.get(x_name), row.get(y_name)) for row in run.history}
        seeds.append({round: point for round, point in points.items() if None not in point})
    if not seeds:
        return None
    rounds = [round for round in seeds[0] if all(round in seed for seed in seeds)]
    if not rounds:
        return None
    x, y = np.array([[seed[round] for round in rounds] for seed in seeds], dtype=float).transpose(2, 0, 1)
    return _over_seeds(x.mean(0), y)


def is_wide(values: Sequence[float], ratio: float) -> bool:
    """Whether a log axis suits these values."""
    return bool(values) and min(values) > 0 and max(values) >= ratio * min(values)


def assign_colours(figure: Figure, methods: Iterable[str]) -> dict[str, str]:
    """A colour for each of the figure's labels. Those among `methods` keep theirs from figure to figure."""
    fixed = {label: colour for label, colour in zip(methods, PALETTE, strict=False) if label in figure.labels}
    free = cycle([colour for colour in PALETTE if colour not in fixed.values()] or PALETTE)
    return {label: fixed.get(label) or next(free) for label in figure.labels}


def _panels(lines: Lines, curve_of: CurveOf) -> dict[str, list[Series]]:
    """More lines than colours cannot be told apart, so a panel keeps its first and its best on validation data."""
    panels = {}
    for title, settings in lines.items():
        first, *rest = settings
        rest.sort(key=lambda label: settings[label].merit, reverse=True)
        kept = {first, *rest[: len(PALETTE) - 1]}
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
    std = y.std(0, ddof=1) if len(y) > 1 else np.zeros(len(kept))
    return x[kept].tolist(), y.mean(0).tolist(), std.tolist()


def _clients(table: ResultsTable, lines: Lines, note: str) -> Figure:
    """The distribution of the clients' test scores."""
    score = _client_score(table)
    y_label = f"a client's test {score if score == 'map' else table.names.of(score)}"
    panels = _panels(lines, lambda setting: _client_curve(setting, score))
    note = f"After the last round. {note}"
    return _figure("clients", "The spread over clients", note, "percentile of the clients", y_label, panels)


def _client_score(table: ResultsTable) -> str:
    """The name of the score whose distribution over clients is shown."""
    measures = [setting.measure for setting in table.settings]
    for measure in measures:
        if measure in ("entity_f1", *GENERATED):
            return measure
    if "map" in measures:
        return "map"
    if "accuracy" in measure_names(table) or any(cell.chosen.by_seed("test/accuracy", "last") for cell in table.cells):
        return "accuracy"
    return "loss"


def _client_curve(setting: Setting, score: str) -> Curve | None:
    """The score at each percentile of the clients, from the lowest score to the highest."""
    metric = re.sub(r"[^/]*$", score, setting.test_metric, count=1)
    seeds = [run.client_scores(metric) for run in setting.scored]
    seeds = [scores for scores in seeds if len(scores) > 1 and np.isfinite(scores).all()]
    if not seeds:
        return None
    percentiles = np.linspace(0, 100, 21)
    return _over_seeds(percentiles, np.array([np.percentile(scores, percentiles) for scores in seeds]))


def _rates(table: ResultsTable) -> Figure:
    """Each distinct schedule of a learning rate, named by the swept values that its settings share."""
    panels = {}
    for metric, title in RATES.items():
        schedules: dict[tuple[tuple[float, ...], ...], list[Setting]] = {}
        for setting in table.settings:
            if curve := mean_curve(setting, "round", metric):
                rates = tuple(float(f"{rate:.9g}") for rate in curve[1])  # A mean's rounding must not tell them apart.
                schedules.setdefault((tuple(curve[0]), rates), []).append(setting)
        if any(len(set(rates)) > 1 for _, rates in schedules):
            shown = list(schedules.items())[: len(PALETTE)]
            if len(shown) < len(schedules):
                title += f" (the first {len(shown)} of {len(schedules)})"
            panels[title] = [
                Series(_common_name(settings, table), list(rounds), list(rates), [0.0] * len(rates), "steps")
                for (rounds, rates), settings in shown
            ]
    log_y = is_wide([rate for panel in panels.values() for series in panel for rate in series.y], 10)
    note = "The rate that each round used, as a mean over seeds."
    return Figure("rates", "Learning rates", note, "round", "learning rate", panels, log_y=log_y)


def _common_name(settings: Sequence[Setting], table: ResultsTable) -> str:
    """A name for some of the table's settings, from the swept values that they have in common."""
    keys = [key for key in table.layout.keys if len({setting.text(key) for setting in settings}) == 1]
    if name := table.names.label(settings[0].label(keys)):
        return name
    return "the other settings" if len(settings) < len(table.settings) else "all runs"
