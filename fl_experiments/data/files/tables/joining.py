"""Tables joined from several files."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.folders import name_unused
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.files.reading import reading
from fl_experiments.data.files.tables.table import Table, name_key
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


def joined(tables: Sequence[Table], place: str, wanted: Sequence[str]) -> Table:
    """The rows of all tables end to end, in the columns that all have. `place` names the whole."""
    if tables[0].is_sparse:
        names = dict.fromkeys(name for table in tables for name in table.columns)
        tables = [table.padded(names) for table in tables]
    first = tables[0]
    parts = _shared_columns(tables, place, wanted)
    check_limit(sum(map(len, tables)), "rows", place)
    check_limit(sum(map(len, tables)) * len(first.columns), "values", place)
    columns = {}
    for name in list(parts[0]):
        pieces = [part.pop(name) for part in parts]  # One at a time, so that the table is never in memory twice.
        with reading(f"{place}: the column '{name}'", "one kind of value in all files"):
            if len({piece.type for piece in pieces}) > 1:
                pieces = [piece.cast(pa.large_string()) for piece in pieces]
            chunks = [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])]
            columns[name] = chunks[0] if len(chunks) == 1 else pa.chunked_array(chunks, pieces[0].type).combine_chunks()
    if len(tables) == 1:
        return replace(first, columns=columns)
    files = list(dict.fromkeys(file for table in tables for file in table.files or [table.file]))
    number = {file: position for position, file in enumerate(files)}
    origins = [
        np.full(len(table), number[table.file])
        if table.origin is None
        else np.array([number[file] for file in table.files])[table.origin]
        for table in tables
    ]
    rows = np.concatenate([table.rows for table in tables])
    return replace(first, file=place, columns=columns, rows=rows, files=files, origin=np.concatenate(origins))


def _shared_columns(tables: Sequence[Table], place: str, wanted: Sequence[str]) -> list[dict[str, pa.Array]]:
    """Each table's columns under the first one's names. A file must have the `wanted` ones, and most of the others."""
    first = tables[0]
    if all(table.columns.keys() == first.columns.keys() for table in tables):
        return [table.columns for table in tables]
    own = [{name: table.lookup(name) for name in first.columns} for table in tables]
    named = [name for name in first.columns if not name.startswith("Unnamed: ")]
    for table, found in zip(tables, own, strict=True):
        differing = [name for name in wanted if (table.lookup(name) is None) != (first.lookup(name) is None)]
        lacking = [name for name in named if found[name] is None]
        if differing or 2 * len(lacking) >= len(named):
            raise InputError(
                f"{table.file} has other columns than {first.file}: only one has {listed(differing or lacking)}. Make "
                "them agree, or pick the files with a pattern, such as 'data.path=FOLDER/site_*.csv'."
            )
    shared = [name for name in first.columns if all(found[name] for found in own)]
    keys = {name_key(name) for name in shared}
    rest = (name for table in tables for name in table.columns if name_key(name) not in keys)
    name_unused(place, "columns", [*dict.fromkeys(rest)], "Some of the files lack them.")
    return [
        {name: table.columns[found[name] or ""] for name in shared} for table, found in zip(tables, own, strict=True)
    ]


def side_by_side(tables: dict[str, Table]) -> Table:
    """The columns of tables that hold the same rows. A single column without a header is named by its table's key."""
    first = max(tables.values(), key=lambda table: len(table.columns))
    columns = dict(first.columns)
    for key, table in tables.items():
        if len(table) != len(first):
            raise InputError(
                f"{table.file} has {len(table):,} rows, but {first.file} has {len(first):,}. Make them agree. "
                "If the files have no header, set data.header_row=0."
            )
        for name, column in table.columns.items() if table is not first else ():
            name = key if [*table.columns] in (["0"], ["1"]) else name
            if not columns.setdefault(name, column).equals(column):
                raise InputError(f"{table.file} and {first.file} differ in the column '{name}'. Sort their rows alike.")
    log.info("The columns of %s are joined row by row.", listed([table.file for table in tables.values()]))
    return replace(first, columns=columns)
