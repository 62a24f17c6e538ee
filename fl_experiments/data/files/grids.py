"""Delimited text and spreadsheets: grids of cells in which the header must first be found."""

import csv
import datetime
import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.cells import decimal_mark
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import check_archive, plain, read_text, reading, suffix_of
from fl_experiments.data.files.table import Table, fold
from fl_experiments.data.keys import Layout
from fl_experiments.errors import InputError, import_extra, suggest

log = logging.getLogger(__name__)

DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
HEADER_WITHIN = 100
CELLS_AT_ONCE = 50_000
csv.field_size_limit(1 << 30)


def read_delimited(path: Path, layout: Layout, wanted: Sequence[str]) -> Table:
    content = read_text(path, layout.encoding).encode()
    given = DELIMITERS.get(layout.delimiter or "", layout.delimiter)
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise InputError(f"data.delimiter must be one character, or tab, space, comma or semicolon, not '{given}'.")

    def fit(delimiter: str) -> tuple[int, ...]:
        return _best_header(list(islice(_records(content, delimiter), HEADER_WITHIN)), wanted)

    delimiter = given or max("\t,;|" if ".tsv" in path.name.lower() else ",;\t|", key=fit)
    try:
        table = _from_grid(_strict_records(content, delimiter, path), path, layout, wanted)
    except _BrokenQuote:
        if delimiter != "\t":
            raise
        log.warning("%s: quotes do not pair up, so they are read as ordinary characters.", path)
        table = _from_grid(_records(content, delimiter, quoting=csv.QUOTE_NONE), path, layout, wanted)
    return replace(table, likely_decimal=decimal_mark(table) or (None if delimiter == ";" else "."))


class _BrokenQuote(InputError):
    pass


def _records(content: bytes, delimiter: str, **dialect: Any) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def _strict_records(content: bytes, delimiter: str, path: Path) -> Iterator[list[str]]:
    """Strict, because one stray quote would otherwise merge rows without a sign."""
    done = 0
    try:
        for record in _records(content, delimiter, strict=True):
            yield record
            done += 1
    except csv.Error as error:
        raise _BrokenQuote(
            f"{path}, row {done + 1}: a quoted cell does not end properly ({error}). "
            'The file is cut short, or a quote inside a cell must be doubled ("").'
        ) from None


def read_spreadsheet(path: Path, layout: Layout, wanted: Sequence[str]) -> Table:
    calamine = import_extra("python_calamine", "xlsx", f"Reading {path.name}")
    with reading(path, "a spreadsheet"), calamine.CalamineWorkbook.from_path(str(path)) as book:
        if suffix_of(path) != ".xls":
            check_archive(path)
        if layout.sheet is not None and layout.sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet '{layout.sheet}'. {suggest(layout.sheet, book.sheet_names)}")
        grids = {}
        for name in book.sheet_names if layout.sheet is None else [layout.sheet]:
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            grids[name] = [[_cell_text(cell) for cell in row] for row in rows]
    fits = {name: _best_header(grid[:HEADER_WITHIN], wanted)[:3] for name, grid in grids.items()}
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and fits[best[0]][0]:
        raise InputError(f"{path}: each of the sheets {best} has the named columns. Choose one with data.sheet.")
    log.info("%s: reading the sheet '%s'.", path, best[0])
    return _from_grid(iter(grids[best[0]]), path, layout, wanted)


def _cell_text(cell: object) -> str:
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _best_header(head: list[list[str]], wanted: Sequence[str]) -> tuple[int, ...]:
    """The score of the row that looks most like a header. Its last entry is minus the row's position."""
    names = {fold(name) for name in wanted}
    widths = Counter(len(record) for record in head if any(record))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    fullest = max((sum(map(bool, record)) for record in head), default=0)
    scores = (
        (len(names & set(map(fold, row))), len(row) == usual > 1, 2 * sum(map(bool, row)) > fullest, -position)
        for position, row in enumerate(head)
    )
    # The usual width counts only where no name matches: a header must win even above rows of another width.
    return max(scores, default=(0, 0, 0, 0), key=lambda score: (score[0], score[0] or score[1], *score[2:]))


def _from_grid(records: Iterator[list[str]], path: Path, layout: Layout, wanted: Sequence[str]) -> Table:
    head = list(islice(records, max(HEADER_WITHIN, layout.header_row or 0)))
    start = 1 - _best_header(head, wanted)[-1] if layout.header_row is None else layout.header_row
    if start > len(head) or not any(map(any, head)):
        raise InputError(f"{path} is empty, or ends before its header. Check the file and data.header_row.")
    names = [plain(name) for name in head[start - 1]] if start else [*map(str, range(1, max(map(len, head)) + 1))]
    while names and not names[-1]:
        names.pop()
    check_limit(len(names), "columns", path)
    if above := sum(map(any, head[: max(start - 1, 0)])):
        log.info("%s: the header is row %d; %d rows of text above it are skipped.", path, start, above)
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path}, row {start}: the column '{repeated[0]}' appears twice. Rename one or, "
            "if the file has no header, set data.header_row=0 and name columns by their number."
        )
    blocks, rows = [], []
    for numbers, cells in _blocks(chain(head[start:], records), start, len(names), path):
        check_limit(max(numbers, default=0), "rows", path)
        blocks.append(pa.array(cells, pa.large_string()))
        rows.append(np.array(numbers, np.int64))
    flat, numbered = pa.concat_arrays(blocks), np.concatenate(rows)
    del blocks
    columns = {name: flat.take(np.arange(position, len(flat), len(names))) for position, name in enumerate(names)}
    return Table(str(path), columns, numbered)


def _blocks(records: Iterable[list[str]], start: int, width: int, path: Path) -> Iterator[tuple[list[int], list[str]]]:
    """Row numbers and their cells end to end, a few at a time: a Python string is ten times an Arrow cell's size."""
    numbers: list[int] = []
    cells: list[str] = []
    for number, record in enumerate(records, start + 1):
        if len(record) != width:
            if not "".join(record).strip():
                continue
            if len(record) < width or "".join(record[width:]).strip():
                raise InputError(
                    f"{path}, row {number}: {len(record)} cells, but the header (row {start}) names {width}. The file "
                    "is cut short, a cell needs quotes, or data.delimiter or data.header_row must be set."
                )
            record = record[:width]
        numbers.append(number)
        cells += record
        if len(cells) >= CELLS_AT_ONCE:
            yield numbers, cells
            numbers, cells = [], []
    yield numbers, cells
