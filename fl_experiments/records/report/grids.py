"""The table as text in rows and columns, which the terminal, Markdown, LaTeX and the page each set in their way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fl_experiments.records.report.layout import words
from fl_experiments.records.report.notes import INACTIVE_MARK, LOST_SEEDS_MARK
from fl_experiments.records.report.settings import Label, Setting
from fl_experiments.records.report.statistics import CONFIDENCE, Spread
from fl_experiments.records.report.table import Cell, Column, Table
from fl_experiments.records.report.targets import SECONDS, cost_text, cost_to_target, is_timed

LONGEST_VALUE = 60


class Entry(NamedTuple):
    text: str
    is_best: bool = False


class Grid(NamedTuple):
    headings: list[str]
    rows: list[list[Entry]]
    labels: int
    """How many of the first columns name a row. The others hold numbers."""

    @classmethod
    def of(cls, labels: Mapping[str, Sequence[str]], numbers: Sequence[tuple[str, Sequence[str | Entry]]]) -> "Grid":
        """From headings, each with its column. A column of numbers with nothing in it is left out."""
        kept = [*labels.items(), *((heading, column) for heading, column in numbers if any(column))]
        columns = [[each if isinstance(each, Entry) else Entry(each or "-") for each in column] for _, column in kept]
        return cls([heading for heading, _ in kept], [list(row) for row in zip(*columns, strict=True)], len(labels))


def overview(table: Table, columns: Sequence[Column] | None = None) -> Grid:
    """Methods by conditions, with each cell's test score."""
    numbers: list[tuple[str, Sequence[str | Entry]]] = []
    for column in columns or table.columns:
        cells = [column.cells.get(row) for row in table.rows]
        numbers.append((name(column.label) or "test", [_score(cell) for cell in cells]))
        numbers += _named_tests(cells)
    return Grid.of(_labels(table.layout.rows, table.rows), numbers)


def details(table: Table, with_scores: bool) -> Grid:
    """A line for each cell: its tuned values, and its difference from the baseline."""
    cells, layout = table.cells, table.layout
    labels = [(*cell.column, *cell.row, *cell.chosen.label(layout.tuned)) for cell in cells]
    intervals = [
        f"[{number(cell.test.low, '+')}, {number(cell.test.high, '+')}]" if cell.test else "" for cell in cells
    ]
    differences = ["" if cell.difference.mean is None else number(cell.difference.mean, "+") for cell in cells]
    numbers: list[tuple[str, Sequence[str | Entry]]] = [
        ("test", [_score(cell) for cell in cells] if with_scores else []),
        *(_named_tests(cells) if with_scores else []),
        ("difference", differences),
        (f"{CONFIDENCE:.0%} interval", intervals),
        ("p", [_p_text(cell.test.p_value) if cell.test else "" for cell in cells]),
        ("Holm's p", ["" if cell.p_holm is None else _p_text(cell.p_holm) for cell in cells]),
        (
            "seconds to target",
            [_time(table, column, cell) for column in table.columns for cell in column.cells.values()],
        ),
    ]
    return Grid.of(_labels([*layout.columns, *layout.rows, *layout.tuned], labels), numbers)


def grids(table: Table) -> list[Grid]:
    """The overview and the details; with one condition, the details say it all."""
    if len(table.columns) < 2:
        return [details(table, with_scores=True)] if table.columns else []
    return [overview(table), details(table, with_scores=False)] if has_details(table) else [overview(table)]


def has_details(table: Table) -> bool:
    """Whether the details say more than the overview."""
    return bool(table.layout.tuned) or any(cell.difference.seeds or is_timed(cell.chosen) for cell in table.cells)


def marks(setting: Setting) -> str:
    """What follows a score: whose model it is, and the signs that the notes explain."""
    signs = INACTIVE_MARK * bool(setting.inactive) + LOST_SEEDS_MARK * (len(setting.finished) < len(setting.runs))
    return f" ({setting.model_kind})" * bool(setting.model_kind) + f" {signs}" * bool(signs)


def name(label: Label) -> str:
    """A label in words, with long values cut."""
    return words(tuple((key, shorten(value)) for key, value in label))


def spread_text(spread: Spread, sign: str = "") -> str:
    if spread.mean is None:
        return ""
    return number(spread.mean, sign) + ("" if spread.std is None else f" ± {spread.std:{_style(spread.mean, sign)}}")


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign}{_style(value, sign)}}"


def shorten(text: str, width: int = LONGEST_VALUE) -> str:
    """Cut from the middle: long paths and lists tend to differ at their ends."""
    kept = (width - 3) // 2
    return text if len(text) <= width else f"{text[:kept]}...{text[-kept:]}"


def printable(text: str) -> str:
    """Without line breaks and control characters, which a terminal or a document would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _style(value: float, sign: str) -> str:
    """Four decimals, unless they would hide a small number or swell a large one."""
    smallest = 5e-5 if sign else 1e-3
    return ".4f" if abs(value) < 1e-12 or smallest <= abs(value) < 100 else ".5g"


def _labels(keys: Sequence[str], labels: Sequence[Label]) -> dict[str, list[str]]:
    columns = {}
    for key in keys:
        values = [dict(label).get(key, "") for label in labels]
        short = [shorten(value) for value in values]
        columns[key] = short if len(set(short)) == len(set(values)) else values  # Cut values must still differ.
    return columns


def _named_tests(cells: Sequence[Cell | None]) -> list[tuple[str, list[str]]]:
    """A column of numbers for each score on a named test set."""
    scores = [cell.chosen.named_tests if cell else {} for cell in cells]
    return [
        (metric.removeprefix("test/"), [spread_text(each[metric]) if metric in each else "" for each in scores])
        for metric in dict.fromkeys(metric for each in scores for metric in each)
    ]


def _score(cell: Cell | None) -> Entry:
    if cell is None:
        return Entry("-")
    return Entry((spread_text(cell.chosen.test) or "-") + marks(cell.chosen), cell.is_best)


def _time(table: Table, column: Column, cell: Cell) -> str:
    return cost_text(cost_to_target(table, column, cell.chosen, SECONDS), cell.chosen) if is_timed(cell.chosen) else ""


def _p_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
