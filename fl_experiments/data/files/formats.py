"""Read a table in any format."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.cells import is_list, is_text
from fl_experiments.data.files.grids import read_delimited, read_spreadsheet
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import json_values, plain, read_text, reading, suffix_of
from fl_experiments.data.files.table import DECIMAL_MARKS, Layout, Table
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

ROW_INDEX = re.compile(r"Unnamed: 0|__index_level_\d+__|")


def read_table(path: Path, layout: Layout, wanted: Sequence[str]) -> Table:
    """`wanted` are names of columns that should exist. They show which row is the header."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV, TSV, Parquet, JSON Lines or spreadsheet file.")
    if suffix_of(path) in (".parquet", ".pq"):
        table = _read_parquet(path)
    elif suffix_of(path) in (".jsonl", ".ndjson", ".json"):
        table = _read_json(path, layout)
    elif suffix_of(path) in (".xlsx", ".xlsm", ".xls", ".ods"):
        table = read_spreadsheet(path, layout, wanted)
    else:
        table = read_delimited(path, layout, wanted)
    return tidy(replace(table, decimal=DECIMAL_MARKS[layout.decimal]))


def read_lines(path: Path, encoding: str | None) -> Table:
    """One column, `text`. Empty lines are kept."""
    lines = [plain(line) for line in read_text(path, encoding).removesuffix("\n").split("\n")]
    return Table(str(path), {"text": pa.array(lines, pa.large_string())}, np.arange(1, len(lines) + 1))


def from_arrow(arrow: pa.Table, place: str) -> Table:
    depth = 0
    while any(pa.types.is_struct(field.type) for field in arrow.schema):
        check_limit(depth := depth + 1, "levels of nesting", place)
        arrow = arrow.flatten()
    columns = {}
    for name, column in zip(arrow.column_names, arrow.columns, strict=True):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        columns[name] = column.cast(pa.large_string() if is_text(kind) else kind).combine_chunks()
    return Table(place, columns, np.arange(1, len(arrow) + 1))


def tidy(table: Table) -> Table:
    """Trim cells, and leave out empty rows, empty unnamed columns and a saved row index."""
    columns, filled = {}, np.zeros(len(table), bool)
    for name in list(table.columns):
        column = table.columns.pop(name)  # One at a time, so that the table is never in memory twice.
        column = _plain_cells(column) if is_text(column.type) else column
        present = pc.not_equal(column, "").fill_null(False) if is_text(column.type) else column.is_valid()
        if name.startswith("Unnamed: ") and not present.true_count:
            continue
        cells = pc.filter(column, present) if ROW_INDEX.fullmatch(name) and not is_list(column.type) else None
        if cells is not None and len(pc.unique(cells)) == len(cells):
            log.info("%s: an unnamed column is a row index, and is left out.", table.file)
            continue
        columns[name] = column
        filled |= present.to_numpy(zero_copy_only=False)
    if not filled.any():
        raise InputError(f"{table.file} has no rows of data. Name a file with a header and rows below it.")
    table = replace(table, columns=columns)
    return table if filled.all() else table.take(np.flatnonzero(filled))


def _plain_cells(column: pa.Array) -> pa.Array:
    if not pc.string_is_ascii(column).false_count:
        return pc.utf8_trim_whitespace(column)
    coded = column.dictionary_encode()
    return pa.array(map(plain, coded.dictionary.to_pylist()), column.type).take(coded.indices)


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        check_limit(file.metadata.num_rows, "rows", path)
        check_limit(file.metadata.num_columns, "columns", path)
        check_limit(file.metadata.num_rows * file.metadata.num_columns, "values", path)
        return from_arrow(file.read(), str(path))


def _read_json(path: Path, layout: Layout) -> Table:
    """JSON Lines, or one array of objects. Numbers stay text, to be typed by the same rules as in any other table."""
    cells: dict[str, list[Any]] = {}
    rows: list[int] = []
    text = read_text(path, layout.encoding)
    for line, value in json_values(text, path, parse_int=str, parse_float=str, parse_constant=str):
        for number, record in enumerate(value, 1) if isinstance(value, list) else [(line, value)]:
            if not isinstance(record, dict):
                raise InputError(f'{path}, row {line}: each row must be an object, such as {{"age": 63}}.')
            for name, cell in _flatten(record, path):
                if (column := cells.get(name)) is None:
                    column = cells[name] = []
                    check_limit(len(cells), "columns", path)
                    check_limit(len(cells) * len(rows), "values", path)
                if len(column) > len(rows):
                    raise InputError(f"{path}, row {number}: the column '{name}' appears twice. Rename one.")
                if len(column) < len(rows):
                    column += [None] * (len(rows) - len(column))
                column.append(cell)
            rows.append(number)
    table = Table(str(path), {}, np.array(rows))
    for name, column in cells.items():
        lists = [isinstance(cell, list) for cell in column]
        kind = pa.list_(pa.large_string()) if any(lists) else pa.large_string()
        if any(lists):
            column = [[cell] if isinstance(cell, str) else cell for cell in column]
        table.columns[name] = pa.array(column + [None] * (len(rows) - len(column)), kind)
    return table


def _flatten(record: dict[str, Any], path: Path, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    check_limit(depth, "levels of nesting", path)
    for key, cell in record.items():
        if cell.__class__ is str:
            yield prefix + key.strip(), cell
        elif isinstance(cell, dict):
            yield from _flatten(cell, path, f"{prefix}{key.strip()}.", depth + 1)
        elif isinstance(cell, list):
            yield prefix + key.strip(), [None if item is None else str(item) for item in cell]
        elif cell is not None:
            yield prefix + key.strip(), str(cell).lower()
        elif depth == 1:
            yield key.strip(), None
