"""Read tables in any format, from a file, a folder or a pattern."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.arrays.names import meaning_of
from fl_experiments.data.files.folders import File, as_clients, files_by_split, walk, with_suffix, without_split
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.other_formats import refuse_other_format
from fl_experiments.data.files.reading import Paths, is_pattern, plain, read_text, reading, stem_of, suffix_of
from fl_experiments.data.files.tables.cells import filled_rows, is_filled, is_list, is_text, with_proven_marks
from fl_experiments.data.files.tables.column_marks import by_split_column
from fl_experiments.data.files.tables.delimited import read_as_one, read_delimited
from fl_experiments.data.files.tables.grids import read_spreadsheet
from fl_experiments.data.files.tables.joining import concat_tables, matching_rows, side_by_side
from fl_experiments.data.files.tables.json_rows import read_json
from fl_experiments.data.files.tables.table import Table, from_arrow, with_indices
from fl_experiments.data.files.tables.totals import with_totals_noted, without_totals
from fl_experiments.data.files.tables.typed_text import is_libsvm, read_arff, read_libsvm, read_time_series
from fl_experiments.data.keys import ColumnRoles, FileFormat, refuse_set
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

_ROW_INDEX = re.compile(r"Unnamed: 0|__index_level_\d+__|")
"""The names under which pandas and R save a row index."""
FORMS = {
    **dict.fromkeys((".csv", ".tsv"), "delimited text"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "a spreadsheet"),
    ".arff": "ARFF",
}
"""The extensions of tables that may have a column of texts."""
_ALL_FORMS = FORMS | dict.fromkeys((".svm", ".libsvm", ".svmlight"), "LIBSVM") | {".ts": "time series"}
_LAYOUT_KEYS = {"quotes", "delimiter", "header_row", "sheet", "decimal", "comment"}
_KEYS_WITHOUT_EFFECT = {
    "delimited text": {"sheet"},
    "Parquet": {"quotes", "delimiter", "encoding", "header_row", "sheet", "comment"},
    "JSON": {"quotes", "delimiter", "header_row", "sheet", "comment"},
    "a spreadsheet": {"quotes", "delimiter", "encoding"},
    "LIBSVM": _LAYOUT_KEYS,
    "ARFF": _LAYOUT_KEYS,
    "time series": _LAYOUT_KEYS,
}
_pick_tables = with_suffix(
    [suffix for suffix in _ALL_FORMS if suffix not in (".json", ".ts", ".arff")],
    (".ts",),  # These three often lie beside other tables, as a description or a copy.
    (".arff",),
    (".json",),
    (".data", ".dat", ".tab", ".train", ".val", ".test"),
    (".txt",),
)
_NO_ROLES = ColumnRoles()


def read_tables(
    paths: Paths,
    file_format: FileFormat,
    wanted: Sequence[str],
    ordinary: Sequence[str] = (),
    roles: ColumnRoles = _NO_ROLES,
) -> list[Table]:
    """The training table, then any for validation, for testing and for the server.

    Args:
        paths: What the user gave for each split. Each is a file, a folder or a pattern.
        file_format: What the user set about the files. A key that applies to none of them is refused.
        wanted: Names of columns, which show which row is the header.
        ordinary: Names of columns that do not mark the split, whatever they hold.
        roles: The label's column and the task, if the source has them.
    """
    by_split = files_by_split(paths, _pick_tables, "tables")
    forms = [_form(file.path) for files in by_split.values() for file in files]
    if idle_keys := set.intersection(*(_KEYS_WITHOUT_EFFECT[form] for form in forms)):
        refuse_set(file_format, f"{paths['train']} is read as {forms[0]}", *idle_keys)

    clients_by_split = as_clients(by_split)
    tables = []
    for split, files in by_split.items():
        place = paths.get(split, paths["train"])
        folders = _by_folder(files)
        if all(map(_hold_inputs_and_labels, folders.values())):
            pieces = [_read_side_by_side(folder, file_format, wanted, roles.check_rows) for folder in folders.values()]
            table = concat_tables(pieces, str(place), ())
            are_clients = len(_by_folder(by_split["train"])) > 1 and list(folders) != [""]
            clients = list(folders) if are_clients else None
        else:
            table = _only_data(_read_files(files, place, file_format, wanted))
            clients = clients_by_split[split]
        table = with_proven_marks(table, roles.possible_lists)
        tables.append(replace(table, split=split, clients=clients))
    if all(table.is_sparse for table in tables):  # Without an extension, only its content shows that a file is LIBSVM.
        refuse_set(file_format, f"{paths['train']} is read as LIBSVM", *_KEYS_WITHOUT_EFFECT["LIBSVM"])

    names = dict.fromkeys(name for table in tables if table.split != "server" for name in table.columns)
    tables = with_indices([table.with_zero_columns(names) for table in tables])
    if roles.check_rows:
        tables = [without_totals(table) for table in tables]
    tables = by_split_column(tables, wanted, ordinary, paths.marks)
    return [table for table in tables if table.split not in paths.unwanted]


def read_table(path: Path, file_format: FileFormat, wanted: Sequence[str], lists: Sequence[str] = ()) -> Table:
    """All rows of a file, a folder or a pattern as one table, whatever split their names mark.

    `wanted` names columns that show which row is the header, and `lists` any that may hold lists of labels.
    """
    files = walk(path)
    if path.is_dir():
        files = _pick_tables(files)
    if not files:
        raise InputError(f"{path} holds no tables. Name a CSV, TSV, Parquet, JSON Lines or spreadsheet file.")
    table = _only_data(_read_files(files, path, file_format, wanted))
    return with_proven_marks(table, lists).with_zero_columns(wanted)


def _by_folder(files: list[File]) -> dict[str, list[File]]:
    """The files by the name of their folder, without its split."""
    folders: dict[str, list[File]] = {}
    for file in files:
        name = "/".join(filter(None, map(without_split, file.names[:-1])))
        folders.setdefault(name, []).append(file)
    return folders


def _hold_inputs_and_labels(files: list[File]) -> bool:
    """Whether the files are columns of the same rows, as X_train.csv and y_train.csv are."""
    if not 2 <= len(files) <= 4 or len({file.path.parent for file in files}) > 1:
        return False
    meanings = [meaning_of(stem_of(file.path)) for file in files]
    return {"x", "y"} <= {meaning.key for meaning in meanings if not meaning.rest}


def _read_side_by_side(files: list[File], file_format: FileFormat, wanted: Sequence[str], check_rows: bool) -> Table:
    tables = [_read_files([file], file.path, file_format, wanted) for file in files]
    if check_rows:  # They are matched first, since a saved row index tells an example from a blank line.
        tables = [_without_row_index(table) for table in matching_rows(tables)]
    else:
        tables = [_only_data(table) for table in tables]
    names = [without_split(stem_of(file.path)) for file in files]
    return _without_empty_rows(side_by_side(dict(zip(names, tables, strict=True))))


def _read_files(files: list[File], place: Path, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """The rows of the files end to end, empty ones included, with their cells trimmed. `place` names the whole."""
    forms = {file.path: _form(file.path) for file in files}
    for path in forms:
        refuse_other_format(path, "table")
    texts = {path: read_text(path, file_format.encoding) for path, form in forms.items() if form == "delimited text"}
    forms |= {path: "LIBSVM" for path, text in texts.items() if suffix_of(path) not in FORMS and is_libsvm(text)}

    is_delimited = set(forms.values()) == {"delimited text"}
    table = read_as_one(texts, place, file_format, wanted) if is_delimited and len(files) > 1 else None
    if table is None:
        tables = [_read_file(path, form, texts.pop(path, None), file_format, wanted) for path, form in forms.items()]
    else:
        tables = [table]
        texts.clear()  # to free their memory, as `pop` does above
    table = concat_tables(tables, str(place), wanted)
    return with_totals_noted(_trim_cells(replace(table, file_format=file_format)))


def _read_file(path: Path, form: str, text: str | None, file_format: FileFormat, wanted: Sequence[str]) -> Table:
    """Read one file in the given form. `text` is its content, if that has been read already."""
    if form == "Parquet":
        return _read_parquet(path)
    if form == "JSON":
        return read_json(path, file_format.encoding)
    if form == "a spreadsheet":
        return read_spreadsheet(path, file_format, wanted)
    text = text or read_text(path, file_format.encoding)
    if form == "LIBSVM":
        return read_libsvm(text, path)
    if form == "ARFF":
        return read_arff(text, path)
    if form == "time series":
        return read_time_series(text, path)
    return read_delimited(text, path, file_format, wanted)


def _form(path: Path) -> str:
    return _ALL_FORMS.get(suffix_of(path), "delimited text")


def holds_tables(path: Path) -> bool:
    """Whether the file, or a file of the folder or pattern, has the extension of a table."""
    return any(suffix_of(file.path) in FORMS for file in walk(path))


def read_lines_by_split(paths: Paths, file_format: FileFormat, column: str) -> list[Table]:
    """The lines of the text files of train, then of any other split. Each of several files is a client."""
    by_split = files_by_split(paths, with_suffix((".txt",)), "text files")
    clients = as_clients(by_split)
    tables = []
    for split, files in by_split.items():
        pieces = [read_lines(file.path, file_format, column) for file in files]
        table = concat_tables(pieces, str(paths.get(split, paths["train"])), [column])
        tables.append(replace(table, split=split, clients=clients[split]))
    return with_indices(tables)


def read_lines(path: Path, file_format: FileFormat, column: str) -> Table:
    """A file's lines, empty ones included, as a table with one column."""
    refuse_other_format(path, "table")
    if path.is_dir() or is_pattern(path):
        raise InputError(f"{path} stands for several files, but only one file of lines can be read here. Name one.")
    lines = [plain(line) for line in read_text(path, file_format.encoding).removesuffix("\n").split("\n")]
    return Table(str(path), {column: pa.array(lines, pa.large_string())}, np.arange(1, len(lines) + 1), file_format)


def tidy(table: Table, lists: Sequence[str]) -> Table:
    """A table from memory as `read_table` would give it from a file. This changes the columns of `table`."""
    return with_proven_marks(_only_data(_trim_cells(table)), lists)


def _trim_cells(table: Table) -> Table:
    for name, column in table.columns.items():  # In place, so that the table is never in memory twice.
        if is_text(column.type):
            table.columns[name] = _plain_cells(column)
    return table


def _only_data(table: Table) -> Table:
    """The table without empty rows, empty unnamed columns and a saved row index."""
    return _without_empty_rows(_without_row_index(table))


def _without_empty_rows(table: Table) -> Table:
    rows = filled_rows(table)
    return table if len(rows) == len(table) else table.take(rows)


def _without_row_index(table: Table) -> Table:
    """The table without a saved row index, and without empty unnamed columns."""
    columns = {}
    for name, column in table.columns.items():
        if name.startswith("Unnamed: ") and not is_filled(column).any():
            continue
        if _ROW_INDEX.fullmatch(name) and _is_unique_in_each_file(column, table.file_numbers):
            log.info("%s: an unnamed column is a row index, and is left out.", table.file)
            continue
        columns[name] = column
    return replace(table, columns=columns)


def _is_unique_in_each_file(column: pa.Array, file_numbers: np.ndarray) -> bool:
    """Whether no file repeats a filled cell, as in a row index."""
    if is_list(column.type):
        return False
    filled = is_filled(column)
    codes = column.filter(filled).dictionary_encode().indices.to_numpy().astype(np.int64)
    codes += file_numbers[filled] * len(codes)
    return len(np.unique(codes)) == len(codes)


def _plain_cells(column: pa.Array) -> pa.Array:
    """`plain` of each cell, with fast paths for ASCII."""
    characters = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    if characters.min(initial=127) > ord(" ") and characters.max(initial=0) < 128:  # Nothing to trim or to compose.
        return column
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
