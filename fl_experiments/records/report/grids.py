"""The table as text in rows and columns, for the terminal, Markdown, LaTeX and the page to format."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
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
    """The text in one place of a grid, and whether it is marked as the best."""

    text: str
    is_best: bool = False


class GridColumn(NamedTuple):
    """A column of a grid. Neighbours with one `group` share a heading above their own."""

    heading: str
    entries: Sequence[str | Entry]
    group: str = ""


class Grid(NamedTuple):
    """Rows of text under headings."""

    headings: list[str]
    rows: list[list[Entry]]
    labels: int
    """How many of the first columns name a row. The others hold numbers."""
    groups: list[str]
    """The upper heading of each column. Mostly there is none."""

    @classmethod
    def of(cls, labels: Sequence[tuple[str, Sequence[str]]], numbers: Sequence[GridColumn]) -> "Grid":
        """From the columns that name the rows, each with its heading, and those of `numbers` that are not empty."""
        columns = [GridColumn(heading, texts) for heading, texts in labels]
        columns += [column for column in numbers if any(column.entries)]
        rows = [
            [entry if isinstance(entry, Entry) else Entry(entry or "-") for entry in row]
            for row in zip(*(column.entries for column in columns), strict=True)
        ]
        return cls([column.heading for column in columns], rows, len(labels), [column.group for column in columns])

    @property
    def joined_headings(self) -> list[str]:
        """Each heading after its upper heading, for a format that has one line of headings."""
        pairs = zip(self.groups, self.headings, strict=True)
        return [f"{group}: {heading}" if group else heading for group, heading in pairs]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper headings, each with the number of its columns; an empty list if no column has one."""
        if not any(self.groups):
            return []
        spans: list[tuple[str, int]] = []
        for group, members in groupby(self.groups):
            width = len(list(members))
            if group:
                spans.append((group, width))
            else:
                spans.extend([("", 1)] * width)
        return spans


def overview(table: ResultsTable, columns: Sequence[Column] | None = None) -> Grid:
    """Methods by conditions, with each cell's scores. The averages follow the table's last column."""
    columns = columns or table.columns
    numbers = [scores for column in columns for scores in _scores(table, column)]
    if columns[-1] is table.columns[-1]:
        numbers += _averages(table)
    return Grid.of(_labels(table, table.layout.rows, table.rows), numbers)


def _scores(table: ResultsTable, column: Column) -> list[GridColumn]:
    """A condition's scores, with a column for each metric that it has. A single one is headed by the condition."""
    title = table.names.label(column.label)
    scores = []
    for metric in shown_metrics(table):
        entries = [_entry(table, column, column.cells.get(row), metric) for row in table.rows]
        if any(entries):
            scores.append(GridColumn(_heading(table, metric), entries, title))
    if len(scores) == 1 and title:
        return [GridColumn(title, scores[0].entries)]
    return scores


def _averages(table: ResultsTable) -> Iterator[GridColumn]:
    for label, by_row in averages(table).items():
        title = ", ".join(filter(None, (table.names.custom.get("average", "Average"), table.names.label(label))))
        means = [_average(table, by_row.get(row), has_rivals=len(by_row) > 1) for row in table.rows]
        if len(shown_metrics(table)) == 1:
            yield GridColumn(title, means)
        else:
            yield GridColumn(_heading(table, SCORE), means, title)


def details(table: ResultsTable, with_scores: bool) -> Grid:
    """A line for each cell: its tuned values, and its difference from the baseline."""

    def metric_column(metric: str) -> GridColumn:
        entries = [_entry(table, column, cell, metric) for column in table.columns for cell in column.cells.values()]
        return GridColumn(_heading(table, metric), entries)

    shown = shown_metrics(table)
    numbers = [metric_column(metric) for metric in shown] if with_scores else []
    numbers += _comparison(table)
    if "seconds_to_target" not in shown and table.request.metrics is None:
        numbers.append(metric_column("seconds_to_target"))
    layout = table.layout
    labels = [(*cell.column, *cell.row, *cell.chosen.label(layout.tuned)) for cell in table.cells]
    return Grid.of(_labels(table, [*layout.columns, *layout.rows, *layout.tuned], labels), numbers)


def _comparison(table: ResultsTable) -> list[GridColumn]:
    """Each cell's difference from the baseline, and its paired test."""
    percent = in_percent(table)

    def difference(cell: Cell) -> str:
        return "" if cell.difference.mean is None else signed_text(cell.difference.mean, percent)

    def interval(cell: Cell) -> str:
        if cell.test is None:
            return ""
        return f"[{signed_text(cell.test.low, percent)}, {signed_text(cell.test.high, percent)}]"

    cells = table.cells
    return [
        GridColumn("Difference", [difference(cell) for cell in cells]),
        GridColumn(f"{CONFIDENCE:.0%} interval", [interval(cell) for cell in cells]),
        GridColumn("p", [_p_text(cell.test.p_value) if cell.test else "" for cell in cells]),
        GridColumn("Holm's p", ["" if cell.p_holm is None else _p_text(cell.p_holm) for cell in cells]),
    ]


def grids(table: ResultsTable) -> list[Grid]:
    """The overview and the details; with one condition, the details say it all."""
    if not table.columns:
        return []
    if len(table.columns) == 1:
        return [details(table, with_scores=True)]
    if has_details(table):
        return [overview(table), details(table, with_scores=False)]
    return [overview(table)]


def has_details(table: ResultsTable) -> bool:
    """Whether the details say more than the overview."""
    return bool(table.layout.tuned) or any(cell.difference.seeds or is_timed(cell.chosen) for cell in table.cells)


def shown_metrics(table: ResultsTable) -> list[str]:
    """`report.metrics`, with SCORE in the place of the compared one; by default SCORE and the usual extras."""
    chosen = [cell.chosen for cell in table.cells]
    if table.request.metrics is None:
        return [SCORE, *dict.fromkeys(name for setting in chosen for name in measures.usual_extras(setting))]
    shown = []
    for metric in table.request.metrics:
        is_compared = any(measures.full_name(metric, setting) == setting.test_metric for setting in chosen)
        shown.append(SCORE if is_compared else metric)
    if SCORE not in shown:
        shown.insert(0, SCORE)
    return list(dict.fromkeys(shown))


def in_percent(table: ResultsTable, metric: str = SCORE) -> bool:
    """Whether a metric is written in percent."""
    scored = [setting for setting in table.settings if setting.scored]
    if table.request.percent is False or not scored:
        return False
    names = {metric or setting.test_metric for setting in scored}
    return all(measures.is_share(name, scored) for name in names)


def measure_names(table: ResultsTable) -> str:
    """What the cells' scores measure, as a paper would write it."""
    return " or ".join(dict.fromkeys(table.names.of(setting.measure) for setting in table.settings if setting.measure))


def printable(text: str) -> str:
    """The text with `?` for line breaks and control characters, which a terminal or a document would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _heading(table: ResultsTable, metric: str) -> str:
    custom = table.names.custom
    bare = metric.removeprefix("test/")
    shown_names = {setting.shown_name(bare) for setting in table.settings}
    if bare != "accuracy" and len(shown_names) == 1:
        bare = shown_names.pop()
    default = measure_names(table) if metric == SCORE else table.names.of(bare)
    name = custom.get(metric) or default or "score"

    has_holdout = any(setting.test_rows == "holdout" for setting in table.settings)
    if has_holdout and metric.startswith("test/") and metric not in custom:
        name += " of the other clients"
    keeps_case = metric in custom or bare in custom or "/" in name or not name.partition(" ")[0].islower()
    if not keeps_case:
        name = name[0].upper() + name[1:]
    return f"{name} (%)" if in_percent(table, metric) else name


def _labels(table: ResultsTable, keys: Sequence[str], labels: Sequence[Label]) -> list[tuple[str, list[str]]]:
    """The columns that name the rows: for each key, its heading and its value in each label."""
    columns = []
    for key in keys:
        values = [table.names.value(key, dict(label).get(key, "")) for label in labels]
        short = [shorten(value) for value in values]
        name = table.names.of(key)
        is_phrase = " " in name and name.isascii() and key not in table.names.custom
        heading = name[0].upper() + name[1:] if is_phrase else name
        stay_distinct = len(set(short)) == len(set(values))
        columns.append((heading, short if stay_distinct else values))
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
    if not scored:
        return ""
    remarks = [remark for setting, column in scored for remark in comparability.qualifiers(setting, column.chosen)]
    if privacy := _privacy_remark(scored):
        remarks.append(privacy)

    signs = ""
    if any(setting.inactive for setting, _ in scored):
        signs += INACTIVE_MARK
    has_lost_seeds = any(len(setting.finished) < len(setting.runs) for setting, _ in scored)
    if has_lost_seeds or not all(cell.is_tuned for cell, _ in places):
        signs += LOST_SEEDS_MARK

    text = f" ({', '.join(dict.fromkeys(remarks))})" if remarks else ""
    return f"{text} {signs}" if signs else text


def _privacy_remark(scored: Sequence[tuple[Setting, Column]]) -> str:
    """The ε of these settings, unless their column's heading shows it; or that only their neighbours are private."""
    spent = [epsilon for setting, _ in scored if (epsilon := comparability.epsilon(setting)) is not None]
    if not spent:
        neighbours = [other for _, column in scored for other in column.chosen]
        return "not private" if any(comparability.epsilon(other) is not None for other in neighbours) else ""
    budgets = {dict(column.label).get("privacy.epsilon") for _, column in scored}
    if len(budgets) == 1 and budgets.isdisjoint({None, "null"}):
        return ""
    relation = "=" if len(scored) == 1 else "≤"
    return f"ε {relation} {comparability.epsilon_text(max(spent))}"


def _p_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
