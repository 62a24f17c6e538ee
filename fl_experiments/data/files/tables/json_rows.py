"""JSON Lines, or one array of objects, as a table."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import json_values, read_text
from fl_experiments.data.files.tables.cells import is_list
from fl_experiments.data.files.tables.table import Table, from_arrow
from fl_experiments.errors import InputError

ROWS_AT_ONCE = 2_000
"""A Python string is ten times an Arrow cell's size, so few are held at a time."""
TEXT = pa.large_string()
_PLAIN = {str, type(None)}


def read_json(path: Path, encoding: str | None) -> Table:
    """Read a JSON file as a table with a column for each key. Nested keys are named `outer.inner`."""
    text = read_text(path, encoding)
    table = _with_arrow(text, path)
    return _row_by_row(text, path) if table is None else table


def _with_arrow(text: str, path: Path) -> Table | None:
    """Read quickly with Arrow, if each line holds one object and each key has one type. Otherwise give None."""
    content = pa.py_buffer((text.rstrip() if text.endswith("\n\n") else text).encode())
    if not _has_shallow_lines(content):
        return None
    try:
        arrow = pyarrow.json.read_json(pa.BufferReader(content))
        if dates := [field.with_type(TEXT) for field in arrow.schema if pa.types.is_timestamp(field.type)]:
            as_texts = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
            arrow = pyarrow.json.read_json(pa.BufferReader(content), parse_options=as_texts).select(arrow.column_names)
    except pa.ArrowException:
        return None
    table = from_arrow(arrow, str(path))
    if any(name != name.strip() for name in table.columns):
        return None
    for name, column in table.columns.items():
        is_rounded = pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53
        if is_rounded or is_list(column.type) or pa.types.is_timestamp(column.type):
            return None
        if pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
            table.columns[name] = column.cast(TEXT)
    check_limit(len(table.columns), "columns", path)
    check_limit(len(table.columns) * len(table), "values", path)
    return table


def _has_shallow_lines(content: pa.Buffer) -> bool:
    """Whether each line is an object with few brackets. Arrow's stack overflows on deep nesting."""
    codes = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero(codes[:-1] == ord("\n"))
    brackets = np.concatenate([np.flatnonzero(codes == ord(bracket)) for bracket in "{["])
    are_objects = codes[0] == ord("{") and (codes[ends - 1] == ord("}")).all() and (codes[ends + 1] == ord("{")).all()
    return bool(are_objects and np.bincount(np.searchsorted(ends, brackets)).max() <= 100)


def _row_by_row(text: str, path: Path) -> Table:
    """Read with Python's parser. Numbers stay text here, and are later parsed like those of a CSV file."""
    chunks: dict[str, list[pa.Array]] = {}
    numbers: list[int] = []
    rows = _flat_rows(text, path)
    while some := list(islice(rows, ROWS_AT_ONCE)):
        records = [record for _, record in some]
        for name in dict.fromkeys(chain.from_iterable(records)):
            if name not in chunks:
                chunks[name] = [pa.nulls(len(numbers), TEXT)]
                check_limit(len(chunks), "columns", path)
                check_limit(len(chunks) * (len(numbers) + len(some)), "values", path)
        for name, column in chunks.items():
            column.append(_cells([record.get(name) for record in records]))
        numbers += [number for number, _ in some]
    return Table(str(path), {name: _joined(chunks.pop(name)) for name in list(chunks)}, np.array(numbers))


def _flat_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    names: set[str] = set()
    for line, value in json_values(text, path, parse_int=str, parse_float=str, parse_constant=str):
        for number, record in enumerate(value, 1) if isinstance(value, list) else [(line, value)]:
            if not isinstance(record, dict):
                raise InputError(f'{path}, row {line}: each row must be an object, such as {{"age": 63}}.')
            if not (names.issuperset(record) and _PLAIN.issuperset(map(type, record.values()))):  # else it is flat
                pairs = _flatten(record, path)
                record = {}
                for name, cell in pairs:
                    if name in record:
                        raise InputError(f"{path}, row {number}: the column '{name}' appears twice. Rename one.")
                    record[name] = cell
                names.update(record)
            yield number, record


def _cells(cells: list[Any], as_lists: bool = False) -> pa.Array:
    """The cells as texts or, if any is a list, as lists. A single value then becomes a list of one."""
    if not as_lists and _PLAIN.issuperset(map(type, cells)):
        return pa.array(cells, TEXT)
    return pa.array([[cell] if isinstance(cell, str) else cell for cell in cells], pa.list_(TEXT))


def _joined(chunks: list[pa.Array]) -> pa.Array:
    if any(chunk.type != TEXT for chunk in chunks):
        chunks = [_cells(chunk.to_pylist(), as_lists=True) if chunk.type == TEXT else chunk for chunk in chunks]
    return pa.concat_arrays(chunks)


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
