"""Which of a file's first rows is the header, and which are comments."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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


def is_number(cell: str) -> bool:
    return bool(_NUMBER.match(cell.strip()))


def data_rows(head: Head) -> Head:
    """The rows that are not empty and, unless all are, do not start as a comment does."""
    filled = [row for row in head if any(row)]
    return [row for row in filled if not row[0].startswith(COMMENT_MARKS)] or filled


def usual_width(head: Head) -> int:
    """The commonest number of cells among the rows of data."""
    widths = Counter(map(len, data_rows(head)))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def best_header(head: Head, wanted: Sequence[str]) -> tuple[int, ...]:
    """The score of the row that looks most like a header. Its last entry is minus the row's position."""
    names, usual = {name_key(name) for name in wanted}, usual_width(head)
    fullest = max((sum(map(bool, row)) for row in data_rows(head)), default=0)

    def score(position: int, row: list[str]) -> tuple[int, ...]:
        matches = len(names & name_keys(row)) if names else 0
        is_plain = not "".join(row[:1]).startswith(COMMENT_MARKS)
        is_table = len(row) == usual > 1 and is_plain
        is_full = 2 * sum(map(bool, row)) > fullest
        # A comment may mention the names too. It is the header only if no plain row has as many of them.
        return matches, bool(matches) or is_table, is_full, is_plain, -position

    return max((score(position, row) for position, row in enumerate(head)), default=(0, 0, 0, 0, 0))


def find_header(head: Head, path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Header:
    """The header that the user set, or else the row that holds the `wanted` names."""
    row = 1 - best_header(head, wanted)[-1] if file_format.header_row is None else file_format.header_row
    if row > len(head) or not any(map(any, head)):
        raise InputError(f"{path} is empty, or ends before its header. Check the file and data.header_row.")
    below = data_rows(head[row:])
    numbers = sum(is_number(cells[0]) for cells in below)
    if not row:
        width = max(map(len, below))
        titles = next(position for position, cells in enumerate(head) if sum(map(bool, cells)) > 1 or width < 3)
        if skipped := sum(map(any, head[:titles])):
            log.info("%s: %d rows of text above the data are skipped.", path, skipped)
        return Header(titles, [str(number) for number in range(1, width + 1)], 2 * numbers > len(below))
    names = [plain(name) for name in head[row - 1]]
    if file_format.header_row is None:
        _require_header(names, data_rows(head[: row - 1]), below, f"{path}, row {row}", wanted)
    names = names[1:] if names[0] == "#" and len(names) > usual_width(below) > 1 else names
    while names and not names[-1]:
        names.pop()
    names = ["", *names] if _has_row_names(len(names), len(head[row - 1]), below) else names
    check_limit(len(names), "columns", path)
    if above := sum(map(any, head[: row - 1])):
        log.info("%s: the header is row %d; %d rows of text above it are skipped.", path, row, above)
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    keys = {name_key(name) for name in wanted}
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name_key(name) in keys]:
        raise InputError(f"{path}, row {row}: the column '{repeated[0]}' appears twice. Rename one. {_NO_HEADER}")
    return Header(row, _numbered(names), 2 * numbers > len(below))


def _numbered(names: list[str]) -> list[str]:
    """The names, with the repeats of `size` as `size.1`, `size.2` and so on, as pandas has them."""
    taken = set(names)
    seen = Counter[str]()
    found = []
    for name in names:
        new = name
        while seen[name] and new in taken:
            new = f"{name}.{seen[name]}"
            seen[name] += new in taken
        seen[name] += 1
        taken.add(new)
        found.append(new)
    return found


def _has_row_names(named: int, width: int, below: Head) -> bool:
    """R writes each row's name before its cells, and leaves that column out of the header.

    The header has `width` cells, of which the first `named` are names.
    """
    firsts = [row[0] for row in below]
    is_shifted = all(len(row) > width for row in below) and any(row[named].strip() for row in below)
    are_names = all(re.fullmatch(r"\d+(\.0)?", cell) or not is_number(cell) for cell in firsts)
    return is_shifted and are_names and len(set(firsts)) == len(firsts) > 1


def _require_header(names: list[str], above: Head, below: Head, place: str, wanted: Sequence[str]) -> None:
    """Refuse a row that was taken for the header, but looks like the rows of data around it."""
    rows = [row for row in above + below if len(row) == len(names) and row != names]
    keys = {name_key(name) for name in wanted}
    found = [name for name in names if name_key(name) in keys]
    repeats = False
    for name, *column in zip(names, *rows, strict=True):
        is_word = name not in NUMERIC_GAPS and not is_number(name)
        if is_word and 2 * sum(map(is_number, column)) > len(column):
            return
        repeats |= is_word and name in found and name in map(str.strip, column)
    numbers = [name for name in names if is_number(name)]
    is_named = any(not is_number(name) for name in found)
    if not rows or (not repeats and (is_named or not (numbers or any(map(is_number, wanted))))):
        return
    # pandas names columns 0, 1, 2, ..., and years cannot be meant as the numbers of columns.
    counts_up = len(numbers) >= min(3, len(names)) and any(
        numbers == [str(start + step) for step in range(len(numbers))] for start in (0, 1)
    )
    are_years = bool(found) and all(name.isdigit() and int(name) > len(names) for name in found)
    if repeats or not (counts_up or are_years) or any(len(row) == len(names) for row in above):
        raise InputError(
            f"{place} looks like data, not like a header: {unless_hidden(', '.join(names)[:80])}. {_NO_HEADER} "
            "Otherwise, set data.header_row to the header's row."
        )
    log.warning("%s is taken for the header, although it holds numbers. %s", place, _NO_HEADER)
