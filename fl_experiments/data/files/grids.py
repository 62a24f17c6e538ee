"""Grids of cells, from a spreadsheet or from delimited text, in which the header must first be found."""

import datetime
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.cells import mask
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import check_archive, plain, reading, suffix_of
from fl_experiments.data.files.table import Table, name_key
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError, import_extra, suggest

log = logging.getLogger(__name__)

HEADER_WITHIN = 100
"""The header is looked for in this many rows."""
Block = tuple[np.ndarray, list[pa.ChunkedArray]]
"""Rows that have the same number of cells: their numbers in the file, from 1, and their columns of texts."""


def read_spreadsheet(path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read the sheet that has the `wanted` columns, or that the user named, as a table of texts."""
    calamine = import_extra("python_calamine", "xlsx", f"Reading {path.name}")
    with reading(path, "a spreadsheet"), calamine.CalamineWorkbook.from_path(str(path)) as book:
        if suffix_of(path) != ".xls":
            check_archive(path)
        if (sheet := file_format.sheet) is not None and sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet '{sheet}'. {suggest(sheet, book.sheet_names)}")
        grids = {}
        for name in book.sheet_names if sheet is None else [sheet]:
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            grids[name] = [[_cell_text(cell) for cell in row] for row in rows]
    fits = {name: best_header(grid[:HEADER_WITHIN], wanted)[:3] for name, grid in grids.items()}
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and fits[best[0]][0]:
        raise InputError(f"{path}: each of the sheets {best} has the named columns. Choose one with data.sheet.")
    log.info("%s: reading the sheet '%s'.", path, best[0])
    grid = grids[best[0]]
    columns = [pa.chunked_array([column], pa.large_string()) for column in zip(*grid, strict=True)]
    head = grid[: max(HEADER_WITHIN, file_format.header_row or 0)]
    return from_grid(head, [(np.arange(1, len(grid) + 1), columns)], path, file_format, wanted)


def _cell_text(cell: object) -> str:
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def usual_width(head: list[list[str]]) -> int:
    """The commonest number of cells among the rows that are not empty."""
    widths = Counter(len(row) for row in head if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def best_header(head: list[list[str]], wanted: Sequence[str]) -> tuple[int, ...]:
    """The score of the row that looks most like a header. Its last entry is minus the row's position."""
    names, usual = {name_key(name) for name in wanted}, usual_width(head)
    fullest = max((sum(map(bool, record)) for record in head), default=0)
    scores = (
        (len(names & set(map(name_key, row))), len(row) == usual > 1, 2 * sum(map(bool, row)) > fullest, -position)
        for position, row in enumerate(head)
    )
    # The usual width counts only where no name matches: a header must win even above rows of another width.
    return max(scores, default=(0, 0, 0, 0), key=lambda score: (score[0], score[0] or score[1], *score[2:]))


def from_grid(
    head: list[list[str]], blocks: Iterable[Block], path: Path, file_format: FileFormat, wanted: Sequence[str]
) -> Table:
    """The table below the header, which is one of the first rows, `head`. `blocks` hold all rows, those included."""
    start = 1 - best_header(head, wanted)[-1] if file_format.header_row is None else file_format.header_row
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
    kept, faults = [], []
    for numbers, columns in blocks:
        check_limit(numbers.max(initial=0), "rows", path)
        first = np.searchsorted(numbers, start, side="right")
        numbers, columns = numbers[first:], [column[first:] for column in columns]
        if is_whole := len(columns) >= len(names):
            kept.append(pa.table([numbers, *columns[: len(names)]], ["", *names]))
        for column in columns[len(names) if is_whole else 0 :]:  # A short row must be blank, like any surplus cell.
            filled = numbers[mask(pc.not_equal(pc.utf8_trim_whitespace(column), ""))]
            faults += [(row, len(columns)) for row in filled[:1]]
    if faults:
        raise InputError(
            f"{path}, row {min(faults)[0]}: {min(faults)[1]} cells, but the header (row {start}) names {len(names)}. "
            "The file is cut short, a cell needs quotes, or data.delimiter or data.header_row must be set."
        )
    whole = pa.concat_tables(kept)
    whole = whole.take(pc.sort_indices(whole[0])) if sum(map(bool, kept)) > 1 else whole
    return Table(str(path), {name: whole[name].combine_chunks() for name in names}, whole[0].to_numpy())
