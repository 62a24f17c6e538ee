"""The table as text in rows and columns, which the terminal, Markdown, LaTeX and the page each set in their way."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fl_experiments.records.report import comparability, measures
from fl_experiments.records.report.averages import Average, averages
from fl_experiments.records.report.measures import BYTES, TO_TARGET, signed_text, spread_text
from fl_experiments.records.report.names import shorten
from fl_experiments.records.report.request import Label
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import CONFIDENCE
from fl_experiments.records.report.table import Cell, Column, ResultsTable
from fl_experiments.records.report.targets import cost_text, cost_to_target, has_curve, is_timed

INACTIVE_MARK = "†"
LOST_SEEDS_MARK = "‡"
SCORE = ""
"""Among the metrics to show, the score by which the cells are compared."""


class Entry(NamedTuple):
    text: str
    is_best: bool = False


class Numbers(NamedTuple):
    """A column of a grid. Neighbours with one `group` share a heading above their own."""

    heading: str
    entries: Sequence[str | Entry]
    group: str = ""


class Grid(NamedTuple):
    headings: list[str]
    rows: list[list[Entry]]
    labels: int
    """How many of the first columns name a row. The others hold numbers."""
    groups: list[str]
    """The upper heading of each column. Mostly there is none."""

    @classmethod
    def of(cls, labels: Sequence[tuple[str, Sequence[str]]], numbers: Sequence[Numbers]) -> "Grid":
        """From headings, each with its column. A column of numbers with nothing in it is left out."""
        kept = [*(Numbers(*each) for each in labels), *(each for each in numbers if any(each.entries))]
        columns = [[each if isinstance(each, Entry) else Entry(each or "-") for each in own.entries] for own in kept]
        rows = [list(row) for row in zip(*columns, strict=True)]
        return cls([each.heading for each in kept], rows, len(labels), [each.group for each in kept])

    @property
    def joined_headings(self) -> list[str]:
        """For a format that has one line of headings."""
        return [f"{group}: " * bool(group) + own for group, own in zip(self.groups, self.headings, strict=True)]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper headings, each with the number of its columns; none if there are none."""
        starts = [at for at, group in enumerate(self.groups) if not (at and group and group == self.groups[at - 1])]
        widths = [end - start for start, end in zip(starts, [*starts[1:], len(self.groups)], strict=True)]
        return [(self.groups[start], width) for start, width in zip(starts, widths, strict=True)] * any(self.groups)


def overview(table: ResultsTable, columns: Sequence[Column] | None = None) -> Grid:
    """Methods by conditions, with each cell's scores. The averages follow the table's last column."""
    columns = columns or table.columns
    shown = shown_metrics(table)
    numbers = list[Numbers]()
    for column in columns:
        title = table.names.label(column.label)
        entries = {
            metric: [_entry(table, column, column.cells.get(row), metric) for row in table.rows] for metric in shown
        }
        filled = [Numbers(_heading(table, metric), own, title) for metric, own in entries.items() if any(own)]
        numbers += [Numbers(title, filled[0].entries)] if len(filled) == 1 and title else filled
    for label, by_row in averages(table).items() if columns[-1] is table.columns[-1] else ():
        title = ", ".join(filter(None, (table.names.wished.get("average", "Average"), table.names.label(label))))
        means = [_average(table, by_row.get(row), len(by_row) > 1) for row in table.rows]
        numbers.append(Numbers(title, means) if len(shown) == 1 else Numbers(_heading(table, SCORE), means, title))
    return Grid.of(_labels(table, table.layout.rows, table.rows), numbers)


def details(table: ResultsTable, with_scores: bool) -> Grid:
    """A line for each cell: its tuned values, and its difference from the baseline."""
    cells = table.cells
    layout = table.layout
    percent = in_percent(table)
    labels = [(*cell.column, *cell.row, *cell.chosen.label(layout.tuned)) for cell in cells]
    places = [(column, cell) for column in table.columns for cell in column.cells.values()]
    shown = shown_metrics(table)
    timed = ["seconds_to_target"] if "seconds_to_target" not in shown and table.request.metrics is None else []

    def of(metrics: Sequence[str]) -> Iterator[Numbers]:
        for metric in metrics:
            yield Numbers(_heading(table, metric), [_entry(table, *place, metric) for place in places])

    means = [cell.difference.mean for cell in cells]
    intervals = [", ".join(signed_text(end, percent) for end in cell.test[:2]) if cell.test else "" for cell in cells]
    numbers = [
        *of(shown if with_scores else ()),
        Numbers("Difference", ["" if mean is None else signed_text(mean, percent) for mean in means]),
        Numbers(f"{CONFIDENCE:.0%} interval", [interval and f"[{interval}]" for interval in intervals]),
        Numbers("p", [_p_text(cell.test.p_value) if cell.test else "" for cell in cells]),
        Numbers("Holm's p", ["" if cell.p_holm is None else _p_text(cell.p_holm) for cell in cells]),
        *of(timed),
    ]
    return Grid.of(_labels(table, [*layout.columns, *layout.rows, *layout.tuned], labels), numbers)


def grids(table: ResultsTable) -> list[Grid]:
    """The overview and the details; with one condition, the details say it all."""
    if len(table.columns) < 2:
        return [details(table, with_scores=True)] if table.columns else []
    return [overview(table), details(table, with_scores=False)] if has_details(table) else [overview(table)]


def has_details(table: ResultsTable) -> bool:
    """Whether the details say more than the overview."""
    return bool(table.layout.tuned) or any(cell.difference.seeds or is_timed(cell.chosen) for cell in table.cells)


def shown_metrics(table: ResultsTable) -> list[str]:
    """`report.metrics`, with SCORE in the place of the compared one; by default that, answers and named test sets."""
    chosen = [cell.chosen for cell in table.cells]
    if table.request.metrics is None:
        return [SCORE, *dict.fromkeys(name for each in chosen for name in measures.usual_extras(each))]
    wishes = [
        SCORE if any(measures.full_name(wish, each) == each.test_metric for each in chosen) else wish
        for wish in table.request.metrics
    ]
    return list(dict.fromkeys(wishes if SCORE in wishes else [SCORE, *wishes]))


def in_percent(table: ResultsTable, metric: str = SCORE) -> bool:
    """Whether a metric is written in percent."""
    scored = [setting for setting in table.settings if setting.scored]
    names = {metric or setting.test_metric for setting in scored}
    return table.request.percent is not False and bool(names) and all(measures.is_share(n, scored) for n in names)


def measure_names(table: ResultsTable) -> str:
    """What the cells' scores measure, as a paper would write it."""
    return " or ".join(dict.fromkeys(table.names.of(each.measure) for each in table.settings if each.measure))


def printable(text: str) -> str:
    """Without line breaks and control characters, which a terminal or a document would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _heading(table: ResultsTable, metric: str) -> str:
    bare = metric.removeprefix("test/")
    if bare != "accuracy" and len(shown := {each.shown_name(bare) for each in table.settings}) == 1:
        bare = shown.pop()
    name = table.names.wished.get(metric) or (table.names.of(bare) if metric else measure_names(table)) or "score"
    if (
        metric.startswith("test/")
        and metric not in table.names.wished
        and any(each.test_rows == "holdout" for each in table.settings)
    ):
        name += " of the other clients"
    is_named = {metric, bare} & table.names.wished.keys() or "/" in name or not name.partition(" ")[0].islower()
    return (name if is_named else name[0].upper() + name[1:]) + " (%)" * in_percent(table, metric)


def _labels(table: ResultsTable, keys: Sequence[str], labels: Sequence[Label]) -> list[tuple[str, list[str]]]:
    columns = []
    for key in keys:
        values = [table.names.value(key, dict(label).get(key, "")) for label in labels]
        short = [shorten(value) for value in values]
        name = table.names.of(key)
        is_phrase = " " in name and name.isascii() and key not in table.names.wished
        heading = name[0].upper() + name[1:] if is_phrase else name
        columns.append((heading, short if len(set(short)) == len(set(values)) else values))
    return columns


def _entry(table: ResultsTable, column: Column, cell: Cell | None, metric: str) -> str | Entry:
    if cell is None:
        return Entry("-") if metric == SCORE else ""
    setting = cell.chosen
    if metric == SCORE:
        text = spread_text(setting.test, in_percent(table)) or _instead_of_a_score(setting)
        return Entry(text + _marks([(cell, column)]), cell.is_best and len(column.cells) > 1)
    if metric in TO_TARGET:
        is_counted = is_timed(setting) if metric == "seconds_to_target" else has_curve(setting)
        return cost_text(cost_to_target(table, column, setting, TO_TARGET[metric]), setting) if is_counted else ""
    spread = measures.spread_of(metric, setting)
    if spread.mean is not None and metric.partition("/")[0] == BYTES:
        return measures.bytes_text(spread.mean)
    return spread_text(spread, in_percent(table, metric))


def _average(table: ResultsTable, average: Average | None, has_rivals: bool) -> Entry:
    if average is None or average.spread.mean is None:
        return Entry("-")
    columns: Mapping[Label, Column] = {column.label: column for column in table.columns}
    marks = _marks([(cell, columns[cell.column]) for cell in average.cells])
    return Entry(spread_text(average.spread, in_percent(table)) + marks, average.is_best and has_rivals)


def _instead_of_a_score(setting: Setting) -> str:
    if diverged := setting.counts["diverged"]:
        return f"diverged ({diverged}/{len(setting.runs)})"
    if setting.finished or not setting.drawn:
        return "running" if setting.counts["running"] else "-"
    state = "running" if setting.counts["running"] else "stopped"
    return f"{state} at round {min(run.history[-1]['round'] for run in setting.drawn)}"


def _marks(places: Sequence[tuple[Cell, Column]]) -> str:
    """What follows a score of these cells: what qualifies it, and the signs that the notes explain."""
    scored = [(cell.chosen, column) for cell, column in places if cell.chosen.test.seeds]
    words = list(
        dict.fromkeys(word for setting, column in scored for word in comparability.qualifiers(setting, column.chosen))
    )
    if spent := [each for setting, _ in scored if (each := comparability.epsilon(setting)) is not None]:
        budgets = {dict(column.label).get("privacy.epsilon") for _, column in scored}
        if len(budgets) > 1 or budgets & {None, "null"}:  # otherwise the heading shows it
            words.append(f"ε {'=' if len(scored) == 1 else '≤'} {comparability.epsilon_text(max(spent))}")
    elif any(comparability.epsilon(other) is not None for _, column in scored for other in column.chosen):
        words.append("not private")
    signs = INACTIVE_MARK * any(setting.inactive for setting, _ in scored)
    has_lost_seeds = any(len(setting.finished) < len(setting.runs) for setting, _ in scored)
    signs += LOST_SEEDS_MARK * bool(has_lost_seeds or (scored and not all(cell.is_tuned for cell, _ in places)))
    return f" ({', '.join(words)})" * bool(words) + f" {signs}" * bool(signs)


def _p_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
