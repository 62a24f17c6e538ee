"""Which of a file's first rows is the header, and which are comments."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import unless_hidden
from fl_experiments.data.files.reading import plain
from fl_experiments.data.files.tables.cells import NUMBER, NUMERIC_GAPS
from fl_experiments.data.files.tables.table import name_key, name_keys
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

HEADER_WITHIN = 100
"""The header is looked for in this many rows."""
COMMENT_MARKS = ("#", "%", "//", "|")
Head = list[list[str]]
"""The cells of a file's first rows."""
_NUMBER = re.compile("|".join(NUMBER.values()))
_NO_HEADER = "If the file has no header, set data.header_row=0, and name columns by their number, from 1."


@dataclass(frozen=True)
class Header:
    """The names of the columns, and the number of the row after which the data starts."""

    row: int
    names: list[str]
    starts_with_numbers: bool
    """Whether the first column holds numbers, so that a row which starts with a comment mark cannot be data."""


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare by their fields, in order."""

    matches: int = 0
    """How many of the wanted names the row has."""
    is_plausible: bool = False
    """Whether it has any of them, or else is as wide as the rows of data."""
    is_full: bool = False
    """Whether it has over half as many filled cells as the fullest row."""
    is_no_comment: bool = False
    """A comment may mention the names too. It is the header only if no other row has as many of them."""
    minus_position: int = 0
    """Among equals, the first row wins."""

    @property
    def position(self) -> int:
        return -self.minus_position


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return bool(_NUMBER.match(cell.strip()))


def _starts_as_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith(COMMENT_MARKS)


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def data_rows(head: Head) -> Head:
    """The rows that are not empty and, unless all are, do not start as a comment does."""
    filled = [row for row in head if any(row)]
    return [row for row in filled if not _starts_as_comment(row)] or filled


def usual_width(head: Head) -> int:
    """The commonest number of cells among the rows of data."""
    widths = Counter(map(len, data_rows(head)))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def best_header(head: Head, wanted: Sequence[str]) -> HeaderScore:
    """The score of the row that looks most like a header with the `wanted` names."""
    keys = {name_key(name) for name in wanted}
    width = usual_width(head)
    fullest = max(map(_count_filled, data_rows(head)), default=0)

    def score(position: int, row: list[str]) -> HeaderScore:
        matches = len(keys & name_keys(row)) if keys else 0
        is_no_comment = not _starts_as_comment(row)
        is_plausible = matches > 0 or (len(row) == width > 1 and is_no_comment)
        is_full = 2 * _count_filled(row) > fullest
        return HeaderScore(matches, is_plausible, is_full, is_no_comment, -position)

    return max((score(position, row) for position, row in enumerate(head)), default=HeaderScore())


def find_header(head: Head, path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Header:
    """The header that the user set, or else the row that holds the `wanted` names."""
    row = file_format.header_row
    if row is None:
        row = best_header(head, wanted).position + 1
    if row > len(head) or not any(map(any, head)):
        raise InputError(f"{path} is empty, or ends before its header. Check the file and data.header_row.")
    below = data_rows(head[row:])
    starts_with_numbers = _are_mostly_numbers([cells[0] for cells in below])
    if row == 0:
        width = max(map(len, below))
        names = [str(number) for number in range(1, width + 1)]
        return Header(_count_title_rows(head, width, path), names, starts_with_numbers)

    above = head[: row - 1]
    names = [plain(name) for name in head[row - 1]]
    if file_format.header_row is None:
        _require_header(names, data_rows(above), below, f"{path}, row {row}", wanted)
    names = _aligned_with_data(names, below)
    check_limit(len(names), "columns", path)
    if skipped := sum(map(any, above)):
        log.info("%s: the header is row %d; %d rows of text above it are skipped.", path, row, skipped)

    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    keys = {name_key(name) for name in wanted}
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name_key(name) in keys]:
        raise InputError(f"{path}, row {row}: the column '{repeated[0]}' appears twice. Rename one. {_NO_HEADER}")
    return Header(row, _number_repeats(names), starts_with_numbers)


def _are_mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, cells)) > len(cells)


def _count_title_rows(head: Head, width: int, path: Path) -> int:
    """The rows above the data of a file without a header. A title fills one cell, which is no sign in a narrow file."""
    if width < 3:
        return 0
    count = next((position for position, row in enumerate(head) if _count_filled(row) > 1), 0)
    if skipped := sum(map(any, head[:count])):
        log.info("%s: %d rows of text above the data are skipped.", path, skipped)
    return count


def _aligned_with_data(cells: list[str], below: Head) -> list[str]:
    """The header's cells as one name for each column of the rows `below`, with "" for a column that has none."""
    names = list(cells)
    if names[0] == "#" and len(names) > usual_width(below) > 1:  # as in "# a b c"
        del names[0]
    while names and not names[-1]:
        names.pop()
    if _has_row_names(len(names), len(cells), below):
        names.insert(0, "")
    return names


def _has_row_names(named: int, width: int, below: Head) -> bool:
    """R writes each row's name before its cells, and leaves that column out of the header.

    The header has `width` cells, of which the first `named` are names.
    """
    firsts = [row[0] for row in below]
    is_shifted = all(len(row) > width for row in below) and any(row[named].strip() for row in below)
    are_names = all(re.fullmatch(r"\d+(\.0)?", cell) or not is_number(cell) for cell in firsts)
    return is_shifted and are_names and len(set(firsts)) == len(firsts) > 1


def _number_repeats(names: list[str]) -> list[str]:
    """The names, with the repeats of `size` as `size.1`, `size.2` and so on, as pandas has them."""
    taken = set(names)
    last_number: dict[str, int] = {}
    unique = []
    for name in names:
        new = name
        if name in last_number:
            while new in taken:
                last_number[name] += 1
                new = f"{name}.{last_number[name]}"
        else:
            last_number[name] = 0
        taken.add(new)
        unique.append(new)
    return unique


def _require_header(names: list[str], above: Head, below: Head, place: str, wanted: Sequence[str]) -> None:
    """Refuse a row that was taken for the header, but looks like the rows of data around it."""
    rows = [row for row in above + below if len(row) == len(names) and row != names]
    if not rows:
        return
    keys = {name_key(name) for name in wanted}
    matched = [name for name in names if name_key(name) in keys]

    is_value_too = False  # whether a wanted name recurs in its own column, as a label does
    for name, *column in zip(names, *rows, strict=True):
        if name in NUMERIC_GAPS or is_number(name):
            continue
        if _are_mostly_numbers(column):  # A word above numbers is a name.
            return
        if name in matched and name in map(str.strip, column):
            is_value_too = True

    if not is_value_too:
        has_wanted_word = not all(map(is_number, matched))
        involves_numbers = any(map(is_number, [*names, *wanted]))
        if has_wanted_word or not involves_numbers:
            return
        is_first_row = not any(len(row) == len(names) for row in above)
        if is_first_row and _are_numbers_as_names(names, matched):
            log.warning("%s is taken for the header, although it holds numbers. %s", place, _NO_HEADER)
            return
    raise InputError(
        f"{place} looks like data, not like a header: {unless_hidden(', '.join(names)[:80])}. {_NO_HEADER} "
        "Otherwise, set data.header_row to the header's row."
    )


def _are_numbers_as_names(names: list[str], matched: list[str]) -> bool:
    """Whether the numbers count up as pandas names columns, or the wanted ones are too large to number a column."""
    numbers = [name for name in names if is_number(name)]
    counting = [str(number) for number in range(len(numbers) + 1)]
    counts_up = len(numbers) >= min(3, len(names)) and numbers in (counting[:-1], counting[1:])
    are_years = bool(matched) and all(name.isdigit() and int(name) > len(names) for name in matched)
    return counts_up or are_years
