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
_TEXT_OR_NULL = {str, type(None)}


def read_json(path: Path, encoding: str | None) -> Table:
    """Read a JSON file as a table with a column for each key. Nested keys are named `outer.inner`."""
    text = read_text(path, encoding)
    table = _with_arrow(text, path)
    return _with_python(text, path) if table is None else table


def _with_arrow(text: str, path: Path) -> Table | None:
    """Read quickly with Arrow, if each line holds one object and each key has one type. Otherwise give None."""
    if text.endswith("\n\n"):
        text = text.rstrip()
    content = pa.py_buffer(text.encode())
    if not _has_shallow_lines(content):
        return None
    try:
        arrow = pyarrow.json.read_json(pa.BufferReader(content))
        dates = [field.with_type(TEXT) for field in arrow.schema if pa.types.is_timestamp(field.type)]
        if dates:  # They are to stay as they were written.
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
    if codes[0] != ord("{") or (codes[ends - 1] != ord("}")).any() or (codes[ends + 1] != ord("{")).any():
        return False
    brackets = np.concatenate([np.flatnonzero(codes == ord(bracket)) for bracket in "{["])
    brackets_in_line = np.bincount(np.searchsorted(ends, brackets))
    return bool(brackets_in_line.max() <= 100)


def _with_python(text: str, path: Path) -> Table:
    """Read with Python's parser. Numbers stay text here, and are later parsed like those of a CSV file."""
    chunks: dict[str, list[pa.Array]] = {}
    numbers: list[int] = []
    rows = _flat_rows(text, path)
    while block := list(islice(rows, ROWS_AT_ONCE)):
        records = [record for _, record in block]
        for name in dict.fromkeys(chain.from_iterable(records)):
            if name not in chunks:
                chunks[name] = [pa.nulls(len(numbers), TEXT)]
                check_limit(len(chunks), "columns", path)
                check_limit(len(chunks) * (len(numbers) + len(block)), "values", path)
        for name, column in chunks.items():
            column.append(_to_arrow([record.get(name) for record in records]))
        numbers += [number for number, _ in block]
    columns = {name: _concat(chunks.pop(name)) for name in list(chunks)}
    return Table(str(path), columns, np.array(numbers))


def _flat_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's number, and its cells by their column. The number is its line, or its place in the array."""
    names: set[str] = set()
    for line, value in json_values(text, path, parse_int=str, parse_float=str, parse_constant=str):
        records = enumerate(value, 1) if isinstance(value, list) else [(line, value)]
        for number, record in records:
            if not isinstance(record, dict):
                raise InputError(f'{path}, row {line}: each row must be an object, such as {{"age": 63}}.')
            if names.issuperset(record) and _TEXT_OR_NULL.issuperset(map(type, record.values())):
                yield number, record  # It is flat already, as most are.
                continue
            flat = {}
            for name, cell in _flatten(record, path):
                if name in flat:
                    raise InputError(f"{path}, row {number}: the column '{name}' appears twice. Rename one.")
                flat[name] = cell
            names.update(flat)
            yield number, flat


def _flatten(record: dict[str, Any], path: Path, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Each column's name with its cell, which is a text, a list of texts or None."""
    check_limit(depth, "levels of nesting", path)
    for key, cell in record.items():
        name = prefix + key.strip()
        if isinstance(cell, str):
            yield name, cell
        elif isinstance(cell, dict):
            yield from _flatten(cell, path, f"{name}.", depth + 1)
        elif isinstance(cell, list):
            yield name, [None if item is None else str(item) for item in cell]
        elif isinstance(cell, bool):
            yield name, str(cell).lower()
        elif depth == 1:
            yield name, None


def _to_arrow(cells: list[Any]) -> pa.Array:
    """The cells as texts or, if any is a list, as lists."""
    if _TEXT_OR_NULL.issuperset(map(type, cells)):
        return pa.array(cells, TEXT)
    return _to_lists(cells)


def _to_lists(cells: list[Any]) -> pa.Array:
    return pa.array([[cell] if isinstance(cell, str) else cell for cell in cells], pa.list_(TEXT))


def _concat(chunks: list[pa.Array]) -> pa.Array:
    if any(chunk.type != TEXT for chunk in chunks):
        chunks = [_to_lists(chunk.to_pylist()) if chunk.type == TEXT else chunk for chunk in chunks]
    return pa.concat_arrays(chunks)
