"""Grids of cells, from a spreadsheet or from delimited text, in which the header must first be found."""

import datetime
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.folders import name_unused
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import check_archive, reading, suffix_of
from fl_experiments.data.files.tables.cells import SPREADSHEET_ERRORS, mask
from fl_experiments.data.files.tables.headers import COMMENT_MARKS, HEADER_WITHIN, Header, best_header, find_header
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError, import_extra, suggest

log = logging.getLogger(__name__)

RowGroup = tuple[np.ndarray, list[pa.ChunkedArray]]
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
    if sheet is None:
        others = [name for name in grids if name != best[0] and grids[name]]
        name_unused(path, "sheets", others, "data.sheet chooses the one to read.")
    columns = [pa.chunked_array([column], pa.large_string()) for column in zip(*grid, strict=True)]
    head = grid[: max(HEADER_WITHIN, file_format.header_row or 0)]
    header = find_header(head, path, file_format, wanted)
    return from_grid(header, [(np.arange(1, len(grid) + 1), columns)], path, file_format.comment)


def _cell_text(cell: object) -> str:
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def from_grid(header: Header, groups: Iterable[RowGroup], path: Path, comment: str | None) -> Table:
    """The table below the header. `groups` hold all rows of the file. Those that start with `comment` are skipped."""
    names = header.names
    kept = []
    faults = []
    comments = []
    for numbers, columns in groups:
        check_limit(numbers.max(initial=0), "rows", path)
        first = np.searchsorted(numbers, header.row, side="right")
        numbers = numbers[first:]
        columns = [column[first:] for column in columns]
        is_whole = len(columns) >= len(names)
        if (is_comment := _comments(columns[0], comment, len(columns) == len(names), header)).any():
            comments += numbers[is_comment].tolist()
            numbers = numbers[~is_comment]
            columns = [column.filter(~is_comment) for column in columns]
        if is_whole:
            kept.append(pa.table([numbers, *columns[: len(names)]], ["", *names]))
        for column in columns[len(names) if is_whole else 0 :]:  # Short rows and surplus cells must be blank.
            filled = numbers[mask(pc.not_equal(pc.utf8_trim_whitespace(column), ""))]
            faults += [(row, len(columns)) for row in filled[:1]]
    if faults:
        raise InputError(
            f"{path}, row {min(faults)[0]}: {min(faults)[1]} cells, but the header (row {header.row}) names "
            f"{len(names)}. The file is cut short, a cell needs quotes, or data.delimiter, data.header_row or "
            "data.comment must be set."
        )
    if comments:
        log.info("%s: %d comment lines are skipped (first: row %d).", path, len(comments), min(comments))
    whole = pa.concat_tables(kept)
    whole = whole.take(pc.sort_indices(whole[0])) if sum(map(bool, kept)) > 1 else whole
    return Table(str(path), dict(zip(names, whole.columns[1:], strict=True)), whole[0].to_numpy())


def _comments(firsts: pa.ChunkedArray, given: str | None, fits: bool, header: Header) -> np.ndarray:
    """Which rows are comments, by their first cells. Without a `given` mark, only rows that cannot be data are."""
    if given:
        return mask(pc.starts_with(firsts, given))
    if fits and not header.starts_with_numbers:
        return np.zeros(len(firsts), bool)
    marked = np.any([mask(pc.starts_with(firsts, mark)) for mark in ("#" if fits else COMMENT_MARKS)], axis=0)
    if marked.any():  # A row may start with an error cell, or with an id such as #12.
        marked &= ~mask(pc.is_in(firsts, pa.array(SPREADSHEET_ERRORS, firsts.type)))
        marked &= ~mask(pc.match_substring_regex(firsts, r"^#(-?[\d.]|#+$|[A-Z/0]+[!?]?$)")) if fits else True
    return marked
