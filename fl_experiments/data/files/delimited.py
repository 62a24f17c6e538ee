"""Delimited text, such as CSV and TSV. Arrow parses it; this file finds the delimiter and checks the quotes."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fl_experiments.data.files.cells import decimal_mark
from fl_experiments.data.files.grids import HEADER_WITHIN, Block, best_header, from_grid, usual_width
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import read_text, reading
from fl_experiments.data.files.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
LONGEST_ROW = 1 << 26
"""In bytes. Arrow parses this much at a time."""
QUOTED = '"[^"]*(?:""[^"]*)*"'
"""The pattern of a cell in quotes, inside which a quote is doubled."""


def read_delimited(path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read a file as a table of texts. `wanted` are names of columns, which show the delimiter and the header."""
    given = DELIMITERS.get(file_format.delimiter or "", file_format.delimiter)
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise InputError(f"data.delimiter must be one character, or tab, space, comma or semicolon, not '{given}'.")
    text = read_text(path, file_format.encoding).removesuffix("\n") + "\n"
    usual = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    with reading(path, "delimited text"):
        delimiter = given or max(usual, key=lambda each: best_header(_head(text, each, HEADER_WITHIN, path), wanted))
        text = _with_sound_quotes(_without_leading_spaces(text, delimiter), delimiter, path)
        head = _head(text, delimiter, max(HEADER_WITHIN, file_format.header_row or 0), path)
        table = from_grid(head, _blocks(text, delimiter, usual_width(head), path), path, file_format, wanted)
    return replace(table, likely_decimal=decimal_mark(table) or (None if delimiter == ";" else "."))


def _row_texts(text: str, delimiter: str) -> Iterator[str]:
    """The text of each row, which may span lines where a cell is in quotes."""
    cell = f"(?: *{QUOTED})?[^{re.escape(delimiter)}\n]*"
    return (row[0] for row in re.finditer(f"{cell}(?:{re.escape(delimiter)}{cell})*\n", text))


def _without_leading_spaces(text: str, delimiter: str) -> str:
    """Arrow would not see a quote after a space, and would take a run of spaces for empty cells."""
    if delimiter != " " and ' "' not in text:
        return text
    return re.sub(f"(?<![^{re.escape(delimiter)}\n])(?: *({QUOTED})| +)", r"\1", text)


def _with_sound_quotes(text: str, delimiter: str, path: Path) -> str:
    """Refuses a quote that does not end its cell, at which Arrow would merge rows without a sign."""
    ends = re.escape(delimiter) + "\n"
    sound = f'^(?:(?:{QUOTED}|[^"{ends}][^{ends}]*)?[{ends}])*$'
    if '"' not in text or pc.match_substring_regex(pa.scalar(text, pa.large_string()), sound).as_py():
        return text
    if delimiter == "\t":  # TSV is often written without quoting, so each cell is put in quotes as it is.
        log.warning("%s: quotes do not pair up, so they are read as ordinary characters.", path)
        return '"' + text[:-1].replace('"', '""').replace("\t", '"\t"').replace("\n", '"\n"') + '"\n'
    row = next(number for number, row in enumerate(_row_texts(text, delimiter), 1) if not re.match(sound, row))
    raise InputError(
        f"{path}, row {row}: a quoted cell does not end properly. "
        'The file is cut short, or a quote inside a cell must be doubled ("").'
    )


def _head(text: str, delimiter: str, count: int, path: Path) -> list[list[str]]:
    """The cells of the first rows."""
    first = _without_leading_spaces("".join(islice(_row_texts(text, delimiter), count)), delimiter)
    rows: dict[int, list[str]] = {}
    for numbers, columns in _blocks(first, delimiter, 1, path):
        for number, *row in zip(numbers, *(column.to_pylist() for column in columns), strict=True):
            rows[number] = [cell.lstrip(" ") for cell in row]
    return [rows[number] for number in sorted(rows)]


def _blocks(text: str, delimiter: str, width: int, path: Path) -> Iterator[Block]:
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

    table = csv.read_csv(
        pa.BufferReader(text.encode()),
        csv.ReadOptions(column_names=names, block_size=LONGEST_ROW, use_threads=False),  # threads lose row numbers
        csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    skipped = np.fromiter(chain.from_iterable(others.values()), np.int64)
    yield np.delete(np.arange(1, len(table) + len(skipped) + 1), skipped - 1), table.columns
    for other_width, rows in others.items():
        yield np.array(list(rows)), next(_blocks("".join(rows.values()), delimiter, other_width, path))[1]
