"""Delimited text, such as CSV and TSV. Arrow parses it; this file finds the delimiter and prepares the text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
from fl_experiments.data.files.tables.csv_quotes import QUOTED, row_texts, with_valid_quotes, without_surplus_spaces
from fl_experiments.data.files.tables.grids import RowGroup, from_grid
from fl_experiments.data.files.tables.headers import (
    HEADER_WITHIN,
    Head,
    best_header,
    data_rows,
    find_header,
    is_number,
    usual_width,
)
from fl_experiments.data.files.tables.table import DecimalMark, Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
LONGEST_ROW = 1 << 26
"""The most bytes that a row may have."""
BYTES_AT_ONCE = 1 << 22
"""The bytes that one thread parses at a time."""
HEAD_CHARACTERS = 1 << 19
"""The delimiter and the header are looked for in about this many characters."""
_UNIT_SEPARATOR = "\x1f"


def read_delimited(text: str, path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read a file's text as a table of texts. The `wanted` names of columns show the delimiter and the header."""
    if not text.endswith("\n"):
        text += "\n"
    if file_format.comment and not file_format.header_row:
        text = _blank_leading_comments(text, file_format.comment)
    _require_short_lines(text, path)
    with reading(path, "delimited text"):
        delimiter = _given_delimiter(file_format) or _detect_delimiter(text, path, file_format, wanted)
        _refuse_double_colons(text, delimiter, path, wanted)
        text = with_valid_quotes(text, delimiter, file_format.quotes, path)
        head = _head(text, delimiter, max(HEADER_WITHIN, file_format.header_row or 0), path)
        header = find_header(head, path, file_format, wanted)
        groups = _row_groups(text, delimiter, len(header.names), path)
        table = from_grid(header, groups, path, file_format.comment)
    usual_mark = "" if delimiter == ";" else "."  # Semicolons are common where commas are decimal marks.
    return replace(table, decimal_marks=(DecimalMark(usual_mark, is_typed=False),))


def read_as_one(texts: dict[Path, str], place: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table | None:
    """Read several files in one pass, which is far quicker than one by one.

    That needs files with the same lines above their data, and with a row on each line. For others it gives None.
    """
    first_path, first_text = next(iter(texts.items()))
    first = read_delimited(first_text, first_path, file_format, wanted)
    if not len(first):
        return None
    lines_above = int(first.rows[0]) - 1
    top = "".join(f"{line}\n" for line in first_text.split("\n", lines_above)[:lines_above])
    if not all(text.startswith(top) for text in texts.values()):
        return None

    bodies = [text.removeprefix(top).rstrip("\n") + "\n" for text in texts.values()]
    lines_before_body = np.cumsum([lines_above, *(body.count("\n") for body in bodies)])
    try:
        table = read_delimited("".join([top, *bodies]), place, file_format, wanted)
    except InputError:  # Reading the files one by one finds the file and the row.
        return None
    if list(table.columns) != list(first.columns):
        return None
    if table.rows[0] != lines_above + 1 or table.rows[-1] != lines_before_body[-1]:  # as when a cell spans lines
        return None

    origin = np.searchsorted(lines_before_body, table.rows) - 1
    rows = table.rows - lines_before_body[origin] + lines_above
    files = [str(path) for path in texts]
    return replace(table, rows=rows, files=files, origin=origin, decimal_marks=table.decimal_marks * len(files))


def _blank_leading_comments(text: str, mark: str) -> str:
    """The text with empty lines for the comments at its top, so that the rows keep their numbers."""
    return re.sub(f"\\A(?:(?:{re.escape(mark)}.*)?\n)+", lambda lines: "\n" * lines[0].count("\n"), text)


def _require_short_lines(text: str, path: Path) -> None:
    """Refuse a line beyond the limit. It looks at one line in each stretch of half that length."""
    for position in range(0, len(text), LONGEST_ROW // 2):
        start = text.rfind("\n", 0, position) + 1
        if text.find("\n", position) - start > LONGEST_ROW:
            row = text.count("\n", 0, start) + 1
            raise InputError(f"{path}, row {row}: the row is over the limit of 64 MB. Shorten it, or save JSON Lines.")


def _given_delimiter(file_format: FileFormat) -> str | None:
    """The character that `data.delimiter` means, if it is set."""
    if file_format.delimiter is None:
        return None
    delimiter = DELIMITERS.get(file_format.delimiter, file_format.delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(
            f"data.delimiter must be one character, or tab, space, comma or semicolon, not '{delimiter}'. Replace a "
            "longer delimiter in the file by a comma or a tab."
        )
    return delimiter


def _detect_delimiter(text: str, path: Path, file_format: FileFormat, wanted: Sequence[str]) -> str:
    """The delimiter that finds the `wanted` names in a row, or else the one that finds most numbers."""
    if file_format.quotes is False:
        text = text.replace('"', "'")
    names = [] if file_format.header_row == 0 else [name for name in wanted if not is_number(name)]

    def score(delimiter: str) -> tuple[float, ...]:
        head = _head(text, delimiter, HEADER_WITHIN, path)
        header = best_header(head, names)
        rows = data_rows(head)
        width = usual_width(head)
        is_table = width > 1 and sum(len(row) == width for row in rows) >= 0.75 * (len(rows) - 1)
        is_space = delimiter == " "

        # Spaces also separate words. So a space must give a header as wide as the rows, and loses any tie.
        if header.matches and (not is_space or (is_table and len(head[header.position]) >= max(2, width - 1))):
            return header.matches, header.is_no_comment, not is_space, header.is_full

        cells = [cell for row in rows[:20] for cell in row[:50]]
        share_of_numbers = sum(map(is_number, cells)) / len(cells) if is_table else 0
        if is_space and share_of_numbers < 0.5:  # Lines of text may happen to have equally many words.
            return 0, is_table and list(wanted) != ["1"], -1
        return 0, is_table, share_of_numbers

    candidates = "\t,;| " if ".tsv" in path.name.lower() else ",;\t| "  # the first wins a tie
    return max(candidates, key=score)


def _refuse_double_colons(text: str, delimiter: str, path: Path, wanted: Sequence[str]) -> None:
    first_line = text[: text.find("\n")]
    wants_whole_lines = set(wanted) <= {"1", first_line}
    if first_line.count("::") > first_line.count(delimiter) and not wants_whole_lines:
        raise InputError(
            f"{path} has '::' between its cells, as MovieLens has, which is not supported. Replace each by a tab. "
            "If the file has no header, also set data.header_row=0, and name columns by their number, from 1."
        )


def _head(text: str, delimiter: str, count: int, path: Path) -> Head:
    """The cells of the first `count` rows. Of very long rows five are enough, unless the user named a later header."""
    if count == HEADER_WITHIN:
        end = text.rfind("\n", 0, HEAD_CHARACTERS) + 1
        if five_lines := re.match(r"(?:[^\n]*\n){1,5}", text):
            end = max(end, five_lines.end())
        text = text[:end]
    text = "".join(islice(row_texts(text, delimiter), count))
    rows: dict[int, list[str]] = {}
    for numbers, columns in _row_groups(without_surplus_spaces(text, delimiter), delimiter, 1, path):
        for number, *row in zip(numbers, *(column.to_pylist() for column in columns), strict=True):
            rows[number] = [cell.lstrip(" ") for cell in row]
    return [rows[number] for number in sorted(rows)]


def _row_groups(text: str, delimiter: str, width: int, path: Path) -> Iterator[RowGroup]:
    """The rows of `width` cells, then those of each other width. Arrow parses rows of one width at a time."""
    if not delimiter.isascii():  # Arrow's delimiter is one byte.
        quoted_cell = f"(?<![^{delimiter}\n]){QUOTED}"
        text = re.sub(f"({quoted_cell})|{delimiter}", lambda match: match[1] or _UNIT_SEPARATOR, text)
        delimiter = _UNIT_SEPARATOR
    check_limit(width, "columns", path)
    table, other_widths = _parse(text.encode(), delimiter, width)

    other_numbers = np.fromiter(chain.from_iterable(other_widths.values()), np.int64)
    all_numbers = np.arange(1, len(table) + len(other_numbers) + 1)
    yield np.delete(all_numbers, other_numbers - 1), table.columns
    for other_width, rows in other_widths.items():
        check_limit(other_width, "columns", path)
        table, _ = _parse("".join(rows.values()).encode(), delimiter, other_width)
        yield np.array(list(rows)), table.columns


def _parse(content: bytes, delimiter: str, width: int) -> tuple[pa.Table, dict[int, dict[int, str]]]:
    """The rows of `width` cells as a table of texts; and the text of each other row, by its width and its number."""
    names = [str(position) for position in range(width)]
    as_texts = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False)

    with suppress(pa.ArrowInvalid):  # Threads need rows of one width, each on a line of its own.
        table = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(column_names=names, block_size=BYTES_AT_ONCE),
            csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            as_texts,
        )
        if len(table) == content.count(b"\n"):
            return table, {}

    other_widths: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        other_widths[row.actual_columns][row.number] = row.text + "\n"
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, block_size=LONGEST_ROW, use_threads=False),
        csv.ParseOptions(
            delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=True, invalid_row_handler=set_aside
        ),
        as_texts,
    )
    return table, other_widths
