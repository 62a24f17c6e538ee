"""Tables joined from several files."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.folders import warn_unused
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.files.reading import reading
from fl_experiments.data.files.tables.cells import filled_rows
from fl_experiments.data.files.tables.table import Table, name_key
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


def concat_tables(tables: Sequence[Table], place: str, wanted: Sequence[str]) -> Table:
    """The rows of all tables end to end, in the columns that all have. `place` names the whole.

    This may empty the `tables`. Each must have the `wanted` columns if the first has them.
    """
    if tables[0].is_sparse:
        names = dict.fromkeys(name for table in tables for name in table.columns)
        tables = [table.with_zero_columns(names) for table in tables]
    first = tables[0]
    shared = _shared_columns(tables, place, wanted)
    row_count = sum(map(len, tables))
    check_limit(row_count, "rows", place)
    check_limit(row_count * len(first.columns), "values", place)

    columns = {}
    for name in list(shared[0]):  # One at a time, so that the table is never in memory twice.
        with reading(f"{place}: the column '{name}'", "one kind of value in all files"):
            columns[name] = _concat_column([table_columns.pop(name) for table_columns in shared])
    if len(tables) == 1:
        return replace(first, columns=columns)
    files, origin = _origins(tables)
    rows = np.concatenate([table.rows for table in tables])
    marks = tuple(mark for table in tables for mark in table.decimal_marks)
    totals = frozenset(row for table in tables for row in table.totals)
    return replace(
        first, file=place, columns=columns, rows=rows, files=files, origin=origin, decimal_marks=marks, totals=totals
    )


def _concat_column(pieces: list[pa.Array | pa.ChunkedArray]) -> pa.Array:
    """One array of the pieces. If their types differ, it holds them as texts."""
    if len({piece.type for piece in pieces}) > 1:
        pieces = [piece.cast(pa.large_string()) for piece in pieces]
    chunks = [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])]
    if len(chunks) == 1:
        return chunks[0]
    return pa.chunked_array(chunks, pieces[0].type).combine_chunks()


def _origins(tables: Sequence[Table]) -> tuple[list[str], np.ndarray]:
    """The files of all tables, and the position among them of each row's file."""
    files = list(dict.fromkeys(file for table in tables for file in table.files or [table.file]))
    position_of = {file: position for position, file in enumerate(files)}
    origins = []
    for table in tables:
        if table.origin is None:
            origins.append(np.full(len(table), position_of[table.file]))
        else:
            origins.append(np.array([position_of[file] for file in table.files])[table.origin])
    return files, np.concatenate(origins)


def _shared_columns(tables: Sequence[Table], place: str, wanted: Sequence[str]) -> list[dict[str, pa.Array]]:
    """Each table's columns under the first one's names. A file must have the `wanted` ones, and most of the others."""
    first = tables[0]
    if all(table.columns.keys() == first.columns.keys() for table in tables):
        return [table.columns for table in tables]

    named = [name for name in first.columns if not name.startswith("Unnamed: ")]
    matched = []
    for table in tables:
        columns = {name: table.columns[spelling] for name in first.columns if (spelling := table.lookup(name))}
        differing = [name for name in wanted if (table.lookup(name) is None) != (first.lookup(name) is None)]
        lacking = [name for name in named if name not in columns]
        if differing or 2 * len(lacking) >= len(named):
            raise InputError(
                f"{table.file} has other columns than {first.file}: only one has {listed(differing or lacking)}. Make "
                "them agree, or pick the files with a pattern, such as 'data.path=FOLDER/site_*.csv'."
            )
        matched.append(columns)

    shared = [name for name in first.columns if all(name in columns for columns in matched)]
    keys = {name_key(name) for name in shared}
    others = dict.fromkeys(name for table in tables for name in table.columns if name_key(name) not in keys)
    warn_unused(place, "columns", list(others), "Some of the files lack them.")
    return [{name: columns[name] for name in shared} for columns in matched]


def matching_rows(tables: Sequence[Table]) -> list[Table]:
    """The rows that belong side by side. An empty row may be a blank line, or an example whose cells are missing."""
    filled = [filled_rows(table) for table in tables]
    in_any = reduce(np.union1d, filled)
    end_together = len({rows[-1] for rows in filled}) == 1
    if end_together and len(set(map(len, filled))) > 1:  # The files agree only if their empty rows count.
        return [table.take(in_any) for table in tables]

    may_pair_by_position = in_any[-1] < min(map(len, tables))
    for table, rows in zip(tables, filled, strict=True):
        if may_pair_by_position and len(rows) < len(in_any):
            names = listed([Path(other.file).name for other in tables])
            raise table.error(
                np.setdiff1d(in_any, rows)[0],
                f"the row is empty, but not in all of {names}, so it is unclear "
                "which rows belong together. In each file, write ? into the cells of an empty row that is an example, "
                "and remove any other.",
            )
    return [table.take(rows) if len(rows) < len(table) else table for table, rows in zip(tables, filled, strict=True)]


def side_by_side(tables: dict[str, Table]) -> Table:
    """The columns of tables that hold the same rows. A single column without a header is named by its table's key."""
    widest = max(tables.values(), key=lambda table: len(table.columns))
    columns = dict(widest.columns)
    for key, table in tables.items():
        if table is widest:
            continue
        if len(table) != len(widest):
            raise InputError(
                f"{table.file} has {len(table):,} rows, but {widest.file} has {len(widest):,}. Make them agree. "
                "If the files have no header, set data.header_row=0."
            )
        is_unnamed = list(table.columns) in (["0"], ["1"])
        for name, column in table.columns.items():
            name = key if is_unnamed else name
            if not columns.setdefault(name, column).equals(column):
                raise InputError(
                    f"{table.file} and {widest.file} differ in the column '{name}'. Sort their rows alike."
                )
    log.info("The columns of %s are joined row by row.", listed([table.file for table in tables.values()]))
    return replace(widest, columns=columns)
