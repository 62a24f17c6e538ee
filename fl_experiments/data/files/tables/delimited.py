"""Delimited text, such as CSV and TSV. Arrow parses it; this file finds the delimiter and checks the quotes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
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
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
LONGEST_ROW = 1 << 26
"""The most bytes that a row may have."""
BYTES_AT_ONCE = 1 << 22
"""The bytes that one thread parses at a time."""
HEAD_CHARACTERS = 1 << 19
"""The delimiter and the header are looked for in about so much of a file."""
QUOTED = '"[^"]*(?:""[^"]*)*"'
"""The pattern of a cell in quotes, inside which a quote is doubled."""


def read_delimited(text: str, path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read a file's text as a table of texts. The `wanted` names of columns show the delimiter and the header."""
    text = text if text.endswith("\n") else text + "\n"
    if file_format.comment and not file_format.header_row:  # They are emptied, so that the rows keep their numbers.
        mark = re.escape(file_format.comment)
        text = re.sub(f"\\A(?:(?:{mark}.*)?\n)+", lambda lines: "\n" * lines[0].count("\n"), text)
    _require_short_lines(text, path)
    with reading(path, "delimited text"):
        plain = text.replace('"', "'") if file_format.quotes is False else text
        delimiter = _delimiter(plain, path, file_format, wanted)
        first = text[: text.find("\n")]
        if first.count("::") > first.count(delimiter) and set(wanted) - {"1", first}:
            raise InputError(
                f"{path} has '::' between its cells, as MovieLens has, which is not supported. Replace each by a tab. "
                "If the file has no header, also set data.header_row=0, and name columns by their number, from 1."
            )
        text = _with_sound_quotes(text, delimiter, file_format.quotes, path)
        head = _head(text, delimiter, max(HEADER_WITHIN, file_format.header_row or 0), path)
        header = find_header(head, path, file_format, wanted)
        table = from_grid(header, _row_groups(text, delimiter, len(header.names), path), path, file_format.comment)
    return replace(table, likely_decimal=None if delimiter == ";" else ".")


def read_as_one(texts: dict[Path, str], place: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table | None:
    """Read files that start alike and have a row on each line in one pass, which is far quicker. Else give None."""
    (path, first), *_ = texts.items()
    alone = read_delimited(first, path, file_format, wanted)
    rows = alone.rows
    above = int(rows[0]) - 1 if len(rows) else 0
    start = "".join(f"{line}\n" for line in first.split("\n", above)[:above])
    if not len(rows) or not all(text.startswith(start) for text in texts.values()):
        return None
    bodies = [text[len(start) :].rstrip("\n") + "\n" for text in texts.values()]
    starts = np.cumsum([above, *(body.count("\n") for body in bodies)])
    try:
        table = read_delimited("".join([start, *bodies]), place, file_format, wanted)
    except InputError:  # Reading the files one by one finds the file and the row.
        return None
    if [*table.columns] != [*alone.columns] or (table.rows[0], table.rows[-1]) != (above + 1, starts[-1]):
        return None
    origin = np.searchsorted(starts, table.rows) - 1
    files = [*map(str, texts)]
    return replace(table, rows=table.rows - starts[origin] + above, files=files, origin=origin)


def _delimiter(text: str, path: Path, file_format: FileFormat, wanted: Sequence[str]) -> str:
    """The user's delimiter, or the one that finds the `wanted` names in a row, or the one that finds most numbers."""
    if (given := DELIMITERS.get(file_format.delimiter or "", file_format.delimiter)) is not None:
        if len(given) != 1 or given in '"\r\n':
            raise InputError(
                f"data.delimiter must be one character, or tab, space, comma or semicolon, not '{given}'. Replace a "
                "longer delimiter in the file by a comma or a tab."
            )
        return given
    words = [] if file_format.header_row == 0 else [name for name in wanted if not is_number(name)]

    def fit(delimiter: str) -> tuple[float, ...]:
        head = _head(text, delimiter, HEADER_WITHIN, path)
        matches, _, is_full, is_plain, position = best_header(head, words)
        rows, width = data_rows(head), usual_width(head)
        cells = [cell for row in rows[:20] for cell in row[:50]]
        is_table = width > 1 and 4 * sum(len(row) == width for row in rows) >= 3 * min(len(rows), len(rows) - 1)
        # Spaces also separate words. So a space must give a header as wide as the rows, and loses any tie.
        if matches and (delimiter != " " or (is_table and len(head[-position]) >= max(2, width - 1))):
            return matches, is_plain, delimiter != " ", is_full
        numbers = sum(map(is_number, cells)) / len(cells) if is_table else 0
        if delimiter == " " and numbers < 0.5:  # Lines of text may happen to have equally many words.
            return 0, is_table and [*wanted] != ["1"], -1
        return 0, is_table, numbers

    return max("\t,;| " if ".tsv" in path.name.lower() else ",;\t| ", key=fit)


def _row_texts(text: str, delimiter: str) -> Iterator[str]:
    """The text of each row, which may span lines where a cell is in quotes."""
    cell = f"(?: *{QUOTED})?[^{re.escape(delimiter)}\n]*"
    return (row[0] for row in re.finditer(f"{cell}(?:{re.escape(delimiter)}{cell})*\n", text))


def _without_surplus_spaces(text: str, delimiter: str) -> str:
    """Remove the spaces that would hide a quote from Arrow, or that it would take for empty cells."""
    if delimiter == " " and '"' not in text:
        return "\n".join(" ".join(filter(None, line.split(" "))) for line in text.replace("\t", " ").split("\n"))
    if delimiter == " ":
        cells = f"(?<![^ \t\n])({QUOTED})|(?<![^\n])[ \t]+|[ \t]+(?=\n)|([ \t]+)"
        return re.sub(cells, lambda found: found[1] or " " * bool(found[2]), text)
    if " " not in text or ' "' not in text:  # The first is far quicker to rule out.
        return text
    return re.sub(f"(?<![^{re.escape(delimiter)}\n])(?: *({QUOTED})| +)", r"\1", text)


def _require_short_lines(text: str, path: Path) -> None:
    """Refuse a line beyond the limit. It looks at one line in each stretch of half that length."""
    for place in range(0, len(text), LONGEST_ROW // 2):
        start = text.rfind("\n", 0, place) + 1
        if text.find("\n", place) - start > LONGEST_ROW:
            row = text.count("\n", 0, start) + 1
            raise InputError(f"{path}, row {row}: the row is over the limit of 64 MB. Shorten it, or save JSON Lines.")


def _with_sound_quotes(text: str, delimiter: str, quotes: bool | None, path: Path) -> str:
    """The text as Arrow needs it. It would silently merge rows at a quote that opens no cell."""
    if quotes is False:
        return _quoted_as_it_is(text, delimiter)
    tidied = _without_surplus_spaces(text, delimiter)
    if '"' not in tidied:
        return tidied
    ends = re.escape(delimiter) + "\n"
    sound = f'^(?:(?:{QUOTED}|[^"{ends}][^{ends}]*)?[{ends}])*$'
    content = tidied[: tidied.find("\n", tidied.rfind('"')) + 1].encode()
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    as_cell = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(content)])  # without a copy
    if pc.match_substring_regex(as_cell, sound.replace(QUOTED, QUOTED.replace('[^"]', '[^"\n]')))[0].as_py():
        return tidied  # No quoted cell spans lines.
    if pc.match_substring_regex(as_cell, sound)[0].as_py():
        if quotes is None:
            _refuse_merged_lines(tidied, delimiter, path)
        return tidied
    if delimiter == "\t" and quotes is None:  # TSV is often written without quoting.
        log.info("%s: quotes do not pair up, so they are read as ordinary characters.", path)
        return _quoted_as_it_is(text, delimiter)
    row = next(number for number, row in enumerate(_row_texts(tidied, delimiter), 1) if not re.match(sound, row))
    raise InputError(
        f"{path}, row {row}: a quoted cell does not end properly. The file is cut short, or a quote inside a cell "
        'must be doubled (""). If its quotes are ordinary characters, set data.quotes=false.'
    )


def _quoted_as_it_is(text: str, delimiter: str) -> str:
    """The text with each cell put in quotes, so that its own quotes are ordinary characters."""
    if delimiter == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    return '"' + text[:-1].replace('"', '""').replace(delimiter, f'"{delimiter}"').replace("\n", '"\n"') + '"\n'


def _refuse_merged_lines(text: str, delimiter: str, path: Path) -> None:
    """Refuse a quoted cell that spans several lines, each of which could be a whole row by itself."""
    rows = list(_row_texts(text, delimiter))
    on_one_line = [row for row in rows if row.count("\n") == 1 and row.strip()]
    usual = Counter(row.count(delimiter) for row in on_one_line or rows[0].split("\n")).most_common(1)[0][0]
    merged = [(number, row) for number, row in enumerate(rows, 1) if row.count("\n") > 1]
    lines = [line for _, row in merged for line in row.split("\n") if line]
    # Files with commas or semicolons do quote their cells. There, only a quote that could be a whole cell is in doubt.
    opening = '"' if delimiter in "\t " else f'(?:^|{re.escape(delimiter)})"[{re.escape(delimiter)}\n]'
    merged = merged if all(re.search(opening, row) for _, row in merged) else []
    if usual and merged and all(line.count(delimiter) == usual for line in lines):
        raise InputError(
            f"{path}, row {merged[0][0]}: a quote may open a cell of several lines, or be an ordinary character in a "
            "row of its own. For the first, set data.quotes=true. For the second, set data.quotes=false."
        )


def _head(text: str, delimiter: str, count: int, path: Path) -> Head:
    """The cells of the first rows. Of very long ones, a few are enough."""
    if count == HEADER_WITHIN:
        few_lines = re.match(r"(?:[^\n]*\n){0,5}", text)
        text = text[: max(text.rfind("\n", 0, HEAD_CHARACTERS) + 1, few_lines.end() if few_lines else 0)]
    first = _without_surplus_spaces("".join(islice(_row_texts(text, delimiter), count)), delimiter)
    rows: dict[int, list[str]] = {}
    for numbers, columns in _row_groups(first, delimiter, 1, path):
        for number, *row in zip(numbers, *(column.to_pylist() for column in columns), strict=True):
            rows[number] = [cell.lstrip(" ") for cell in row]
    return [rows[number] for number in sorted(rows)]


def _row_groups(text: str, delimiter: str, width: int, path: Path) -> Iterator[RowGroup]:
    """The rows of `width` cells, then those of each other width. Arrow parses rows of one width at a time."""
    if not delimiter.isascii():  # Arrow's delimiter is one byte.
        text = re.sub(f"((?<![^{delimiter}\n]){QUOTED})|{delimiter}", lambda found: found[1] or "\x1f", text)
        delimiter = "\x1f"
    check_limit(width, "columns", path)
    names = [str(position) for position in range(width)]
    others: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        others[row.actual_columns][row.number] = row.text + "\n"
        return "skip"

    def parse(options: csv.ReadOptions, handler: Any) -> pa.Table:
        return csv.read_csv(
            pa.BufferReader(content),
            options,
            csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=bool(handler),
                ignore_empty_lines=False,
                invalid_row_handler=handler,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )

    content = text.encode()
    table = None
    with suppress(pa.ArrowInvalid):  # Threads need rows of one width, each on a line of its own.
        table = parse(csv.ReadOptions(column_names=names, block_size=BYTES_AT_ONCE), None)
    if table is None or len(table) != content.count(b"\n"):
        table = parse(csv.ReadOptions(column_names=names, block_size=LONGEST_ROW, use_threads=False), set_aside)
    skipped = np.fromiter(chain.from_iterable(others.values()), np.int64)
    yield np.delete(np.arange(1, len(table) + len(skipped) + 1), skipped - 1), table.columns
    for other_width, rows in others.items():
        yield np.array(list(rows)), next(_row_groups("".join(rows.values()), delimiter, other_width, path))[1]
