"""Read a table in any format."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.cells import is_list, is_text
from fl_experiments.data.files.delimited import read_delimited
from fl_experiments.data.files.grids import read_spreadsheet
from fl_experiments.data.files.json_rows import read_json
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import plain, read_text, reading, suffix_of
from fl_experiments.data.files.table import Table
from fl_experiments.data.keys import FileFormat, refuse_set
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

ROW_INDEX = re.compile(r"Unnamed: 0|__index_level_\d+__|")
FORMS = {
    **dict.fromkeys((".csv", ".tsv"), "delimited text"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "a spreadsheet"),
}
_KEYS_WITHOUT_EFFECT = {
    "delimited text": {"sheet"},
    "Parquet": {"delimiter", "encoding", "header_row", "sheet"},
    "JSON": {"delimiter", "header_row", "sheet"},
    "a spreadsheet": {"delimiter", "encoding"},
}


def read_tables(files: Sequence[Path], file_format: FileFormat, wanted: Sequence[str]) -> list[Table]:
    """The training file and any test file. A key of `file_format` that applies to neither is refused."""
    forms = [_form(file) for file in files]
    if idle := set.intersection(*(_KEYS_WITHOUT_EFFECT[form] for form in forms)):
        refuse_set(file_format, f"{files[0]} is read as {forms[0]}", *idle)
    return [read_table(file, file_format, wanted) for file in files]


def read_table(path: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read a file by its extension. `wanted` are names of columns, which show which row is the header."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV, TSV, Parquet, JSON Lines or spreadsheet file.")
    if (form := _form(path)) == "Parquet":
        table = _read_parquet(path)
    elif form == "JSON":
        table = read_json(path, file_format.encoding)
    else:
        table = (read_spreadsheet if form == "a spreadsheet" else read_delimited)(path, file_format, wanted)
    return tidy(replace(table, file_format=file_format))


def _form(path: Path) -> str:
    return FORMS.get(suffix_of(path), "delimited text")


def read_lines(path: Path, file_format: FileFormat, column: str) -> Table:
    """A file's lines, empty ones included, as a table with one column."""
    lines = [plain(line) for line in read_text(path, file_format.encoding).removesuffix("\n").split("\n")]
    return Table(str(path), {column: pa.array(lines, pa.large_string())}, np.arange(1, len(lines) + 1), file_format)


def from_arrow(arrow: pa.Table, place: str) -> Table:
    """An Arrow table as ours, with nested fields as columns named `outer.inner`."""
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
