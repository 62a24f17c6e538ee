"""Grids of cells, from a spreadsheet or from delimited text, in which the header must first be found."""

import datetime
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.folders import warn_unused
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
_DATA_WITH_HASH = r"^#(-?[\d.]|#+$|[A-Z/0]+[!?]?$)"
"""Cells that start as a comment does: an id such as #12, and a spreadsheet's #### or error in any language."""


def read_spreadsheet(path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read the sheet that has the `wanted` columns, or that the user named, as a table of texts."""
    grids = _read_sheets(path, file_format.sheet)
    sheet = _choose_sheet(grids, path, wanted)
    log.info("%s: reading the sheet '%s'.", path, sheet)
    others = [name for name, grid in grids.items() if name != sheet and grid]
    warn_unused(path, "sheets", others, "data.sheet chooses the one to read.")

    grid = grids[sheet]
    head = grid[: max(HEADER_WITHIN, file_format.header_row or 0)]
    header = find_header(head, path, file_format, wanted)
    columns = [pa.chunked_array([column], pa.large_string()) for column in zip(*grid, strict=True)]
    return from_grid(header, [(np.arange(1, len(grid) + 1), columns)], path, file_format.comment)


def _read_sheets(path: Path, sheet: str | None) -> dict[str, list[list[str]]]:
    """The cells of the named sheet, or of all, by the sheet's name."""
    calamine = import_extra("python_calamine", "xlsx", f"Reading {path.name}")
    with reading(path, "a spreadsheet"), calamine.CalamineWorkbook.from_path(str(path)) as book:
        if suffix_of(path) != ".xls":
            check_archive(path)
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet '{sheet}'. {suggest(sheet, book.sheet_names)}")
        names = book.sheet_names if sheet is None else [sheet]
        grids = {}
        for name in names:
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            grids[name] = [[_cell_text(cell) for cell in row] for row in rows]
    return grids


def _cell_text(cell: object) -> str:
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _choose_sheet(grids: dict[str, list[list[str]]], path: Path, wanted: Sequence[str]) -> str:
    """The sheet with the best header. Several that have the `wanted` columns alike are refused."""
    scores = {}
    for name, grid in grids.items():
        header = best_header(grid[:HEADER_WITHIN], wanted)
        scores[name] = header.matches, header.is_plausible, header.is_full
    top_score = max(scores.values())
    best = [name for name, score in scores.items() if score == top_score]
    if len(best) > 1 and top_score[0]:
        raise InputError(f"{path}: each of the sheets {best} has the named columns. Choose one with data.sheet.")
    return best[0]


def from_grid(header: Header, groups: Iterable[RowGroup], path: Path, comment: str | None) -> Table:
    """The table below the header. `groups` hold all rows of the file. Those that start with `comment` are skipped."""
    width = len(header.names)
    pieces = []
    misfits = []  # the number and the width of rows that do not fit the header
    comments = []
    for numbers, columns in groups:
        check_limit(numbers.max(initial=0), "rows", path)
        first = np.searchsorted(numbers, header.row, side="right")
        numbers = numbers[first:]
        columns = [column[first:] for column in columns]

        is_comment = _are_comments(columns[0], comment, len(columns) == width, header)
        if is_comment.any():
            comments += numbers[is_comment].tolist()
            numbers = numbers[~is_comment]
            columns = [column.filter(~is_comment) for column in columns]

        if len(columns) >= width:
            pieces.append(pa.table([numbers, *columns[:width]], ["", *header.names]))
            must_be_blank = columns[width:]
        else:
            must_be_blank = columns
        for column in must_be_blank:
            is_filled = mask(pc.not_equal(pc.utf8_trim_whitespace(column), ""))
            if is_filled.any():
                misfits.append((numbers[is_filled.argmax()], len(columns)))

    if misfits:
        row, cells = min(misfits)
        raise InputError(
            f"{path}, row {row}: {cells} cells, but the header (row {header.row}) names "
            f"{width}. The file is cut short, a cell needs quotes, or data.delimiter, data.header_row or "
            "data.comment must be set."
        )
    if comments:
        log.info("%s: %d comment lines are skipped (first: row %d).", path, len(comments), min(comments))

    table = pa.concat_tables(pieces)  # Its first column holds the rows' numbers.
    if sum(len(piece) > 0 for piece in pieces) > 1:
        table = table.take(pc.sort_indices(table[0]))
    return Table(str(path), dict(zip(header.names, table.columns[1:], strict=True)), table[0].to_numpy())


def _are_comments(firsts: pa.ChunkedArray, given_mark: str | None, fits_header: bool, header: Header) -> np.ndarray:
    """Which rows are comments, by their first cells. Without a `given_mark`, only rows that cannot be data are."""
    if given_mark:
        return mask(pc.starts_with(firsts, given_mark))
    if fits_header and not header.starts_with_numbers:
        return np.zeros(len(firsts), bool)
    marks = ("#",) if fits_header else COMMENT_MARKS
    is_comment = np.any([mask(pc.starts_with(firsts, mark)) for mark in marks], axis=0)
    if is_comment.any():
        is_comment &= ~mask(pc.is_in(firsts, pa.array(SPREADSHEET_ERRORS, firsts.type)))
        if fits_header:
            is_comment &= ~mask(pc.match_substring_regex(firsts, _DATA_WITH_HASH))
    return is_comment
