"""The ids and clients that a file to predict on gives its rows, in the order in which `read_unseen` gives those."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.dataset import Spec
from fl_experiments.data.files.arrays.files import read_arrays
from fl_experiments.data.files.arrays.names import MEANINGS
from fl_experiments.data.files.images.pictures import ImageRows
from fl_experiments.data.files.reading import PathLike, existing
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import holds_tables, read_table
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.sequences import read_new_steps
from fl_experiments.data.sources.series import LastWindows
from fl_experiments.data.sources.table import read_new_table
from fl_experiments.data.sources.text import read_new_text_table
from fl_experiments.errors import InputError, suggest

_KEY = "the id column"
_ARRAY_FILES = (".npz", ".mat", ".h5", ".hdf5")


@dataclass(frozen=True)
class RowIds:
    """Ids as text: one for each row, or in a table of sequences one for each step. `lengths` counts a row's steps."""

    name: str
    values: np.ndarray
    lengths: np.ndarray

    def of_steps(self) -> np.ndarray:
        """An id for each step."""
        return np.repeat(self.values, self.lengths) if len(self.values) == len(self.lengths) else self.values

    def of_rows(self) -> np.ndarray:
        """An id for each row. Refuses one that changes within a sequence."""
        if len(self.values) == len(self.lengths):
            return self.values
        firsts = self.values[np.cumsum(self.lengths) - self.lengths]
        if (np.repeat(firsts, self.lengths) != self.values).any():
            raise InputError(f"The id '{self.name}' changes within a sequence, which has one prediction. Name another.")
        return firsts


def read_row_ids(path: PathLike, spec: Spec, rows: Rows, name: str) -> RowIds:
    """The column or the array of this name, or the images' files. `rows` is what `read_unseen` gave for the file."""
    file = existing(path, "The file to predict on")
    if isinstance(rows, LastWindows):
        raise InputError("A forecast is for a row that the file lacks, and names its series itself. Give no id column.")
    if isinstance(rows, ImageRows):
        if name != "file":
            raise InputError(f"{file} holds images, which have no column '{name}'. Their id column is called 'file'.")
        values = [rows.locate(row)[0] for row in range(len(rows))]
    elif (table := _table(file, spec, name)) is not None:
        values = _column(table, name)
    elif _is_array_file(file):
        values = _array(file, read_arrays(file), name, len(rows))
    else:
        raise InputError(f"{file} has no ids. They can come from a table, or from one npz, HDF5 or MATLAB file.")
    return _row_ids(name, values, rows)


def read_row_clients(path: PathLike, spec: Spec, rows: Rows, column: str | None) -> np.ndarray | None:
    """The name of each row's client, or None if the file does not say. `column` is the run's `data.client`."""
    file = existing(path, "The file to predict on")
    if isinstance(rows, LastWindows):
        return rows.clients
    if spec.encoding.get("source") == "arrays" and _is_array_file(file):
        arrays = read_arrays(file)
        candidates = [column] if column else MEANINGS["client"]
        for name in candidates:
            if name in arrays:
                return np.array(_array(file, arrays, name, len(rows)), object)
        return None
    if column is None:
        return None
    table = _table(file, spec, column)
    if table is None or table.lookup(column) is None:
        return None
    return _row_ids(column, _column(table, column), rows).of_rows()


def _row_ids(name: str, values: list[str], rows: Rows) -> RowIds:
    lengths = np.ones(len(rows), np.int64) if rows.lengths is None else rows.lengths
    return RowIds(name, np.array(values, object), lengths)


def _table(file: Path, spec: Spec, column: str) -> Table | None:
    """The file as the table from which the model's rows are read, or None if they come from no table."""
    encoding = spec.encoding
    source = encoding.get("source")
    if source == "table":
        return read_new_table(file, encoding, column)
    if source == "sequences":
        return read_new_steps(file, encoding)[0]
    if source == "text":
        return read_new_text_table(file, encoding)
    if "image" in encoding and file.is_file() and holds_tables(file):
        return read_table(file, FileFormat(**encoding["layout"]), [encoding["image"]])
    return None


def _column(table: Table, name: str) -> list[str]:
    return cells.texts(table, table.find(name, _KEY)).to_pylist()


def _is_array_file(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in _ARRAY_FILES


def _array(file: Path, arrays: Mapping[str, Any], name: str, count: int) -> list[str]:
    if name not in arrays:
        raise InputError(f"{file} has no array '{name}' ({_KEY}). {suggest(name, arrays)}")
    values = np.asarray(arrays[name])
    if values.size != count:
        raise InputError(f"{file}: '{name}' has {values.size} values, but there are {count} rows. Name another array.")
    return [each.decode() if isinstance(each, bytes) else str(each) for each in values.reshape(-1).tolist()]
