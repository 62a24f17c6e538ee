"""The ids that a file to predict on gives its rows, in the order in which `read_unseen` gives those."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_experiments.data.dataset import Spec
from fl_experiments.data.files import cells
from fl_experiments.data.files.array_files import read_arrays
from fl_experiments.data.files.pictures import ImageRows
from fl_experiments.data.files.reading import PathLike, existing
from fl_experiments.data.files.table import Table
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.sequences import read_new_steps
from fl_experiments.data.sources.table import read_new_table
from fl_experiments.data.sources.text import read_new_text_table
from fl_experiments.errors import InputError, suggest

_KEY = "the id column"


@dataclass(frozen=True)
class RowIds:
    """Ids as text: one for each row, or in a table of sequences one for each step. `lengths` counts a row's steps."""

    name: str
    values: np.ndarray
    lengths: np.ndarray

    def of_steps(self) -> np.ndarray:
        return np.repeat(self.values, self.lengths) if len(self.values) == len(self.lengths) else self.values

    def of_rows(self) -> np.ndarray:
        if len(self.values) == len(self.lengths):
            return self.values
        firsts = self.values[np.cumsum(self.lengths) - self.lengths]
        if (np.repeat(firsts, self.lengths) != self.values).any():
            raise InputError(f"The id '{self.name}' changes within a sequence, which has one prediction. Name another.")
        return firsts


def read_row_ids(path: PathLike, spec: Spec, rows: Rows, name: str) -> RowIds:
    """The column or the array of this name, or the images' files. `rows` is what `read_unseen` gave for the file."""
    file, source = existing(path, "The file to predict on"), spec.encoding.get("source")
    if isinstance(rows, ImageRows):
        if name != "file":
            raise InputError(f"{file} holds images, which have no column '{name}'. Their id column is called 'file'.")
        values = [rows.locate(row)[0] for row in range(len(rows))]
    elif source == "table":
        values = _column(read_new_table(file, spec.encoding, name), name)
    elif source == "sequences":
        values = _column(read_new_steps(file, spec.encoding)[0], name)
    elif source == "text":
        values = _column(read_new_text_table(file, spec.encoding), name)
    else:
        values = _array(file, name, len(rows))
    lengths = np.ones(len(rows), np.int64) if rows.lengths is None else rows.lengths
    return RowIds(name, np.array(values, object), lengths)


def _column(table: Table, name: str) -> list[str]:
    return cells.texts(table, table.find(name, _KEY)).to_pylist()


def _array(file: Path, name: str, count: int) -> list[str]:
    if not file.is_file() or file.suffix.lower() not in (".npz", ".mat", ".h5", ".hdf5"):
        raise InputError(f"{file} has no ids. They can come from a table, or from one npz, HDF5 or MATLAB file.")
    if name not in (arrays := read_arrays(file)):
        raise InputError(f"{file} has no array '{name}' ({_KEY}). {suggest(name, arrays)}")
    values = np.asarray(arrays[name])
    if values.size != count:
        raise InputError(f"{file}: '{name}' has {values.size} values, but there are {count} rows. Name another array.")
    return [each.decode() if isinstance(each, bytes) else str(each) for each in values.reshape(-1).tolist()]
