"""The named arrays in a file of NumPy, MATLAB or HDF5, or in a text file of numbers."""

import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.core.nested import leaves
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.other_formats import refuse_other_format
from fl_experiments.data.files.pickles import unpickle
from fl_experiments.data.files.reading import read_bytes, reading, stem_of, suffix_of
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError, import_extra

HDF5 = (".hdf5", ".h5", ".hdf")
BUNDLES = (".npz", ".mat", *HDF5)
"""Files that hold several arrays. In any other, the file's name is that of its array."""
IDX = ".idx"
TEXTS = (".txt", ".csv", ".tsv", ".dat")


def read_arrays(path: Path) -> dict[str, Any]:
    """The arrays by name, with those in a dict, a struct or a group as `outer/inner`. An npy file is mapped."""
    refuse_other_format(path, "arrays")
    if (suffix := suffix_of(path)) in HDF5:
        return _read_hdf5(path)
    if suffix == IDX:
        return {stem_of(path): read_idx(path)}
    if suffix == ".mat":
        return _read_matlab(path)
    if suffix in (".npy", ".npz") or zipfile.is_zipfile(path):
        return dict(leaves(read_numpy(path), separator="/"))
    return {stem_of(path): _read_text_array(path)}


def read_idx(path: Path) -> np.ndarray:
    """The array of bytes in a file of MNIST's format."""
    return parse_idx(read_bytes(path), path)


def parse_idx(content: bytes | bytearray, path: Path) -> np.ndarray:
    """The array in the content of an idx file."""
    dimensions = int.from_bytes(content[3:4])
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[offset : offset + 4]) for offset in range(4, start, 4)]
    if content[:3] != bytes((0, 0, 8)) or len(content) != start + math.prod(shape):
        raise InputError(f"{path} is cut short, or is not an idx file of bytes. Fetch it again.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_numpy(path: Path) -> dict[str, Any]:
    """The content of an npy or npz file by name. Python objects in it come as dicts and lists."""
    with reading(path, "NumPy arrays"):
        with path.open("rb") as file:
            is_pickle = file.read(1) == pickle.PROTO
        if is_pickle:  # pickle.dump and ndarray.dump write such files, and np.load opens them.
            return {stem_of(path): unpickle(read_bytes(path), path)}
        if suffix_of(path) == ".npy":
            array = _array_or_objects(partial(np.load, path, mmap_mode="r"), partial(path.open, "rb"), path)
            return {stem_of(path): array}
        with np.load(path, allow_pickle=False) as arrays:
            check_limit(sum(entry.file_size for entry in arrays.zip.infolist()), "bytes", f"{path}, once unpacked")
            return {
                name: _array_or_objects(partial(arrays.get, name), partial(arrays.zip.open, f"{name}.npy"), path)
                for name in arrays
            }


def _array_or_objects(load: Callable[[], Any], open_npy: Callable[[], Any], path: Path) -> Any:
    """What NumPy loads or, where it refuses an array of Python objects, the plain data in their pickle."""
    try:
        return load()
    except ValueError:
        with open_npy() as file:
            if np.lib.format.read_magic(file) == (1, 0):
                *_, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                *_, dtype = np.lib.format.read_array_header_2_0(file)
            if not dtype.hasobject:
                raise
            return unpickle(file.read(), path)


def as_array(value: Any, place: str) -> np.ndarray:
    """An array of numbers or texts, from a list, a sparse matrix or an array of objects too."""
    if hasattr(value, "toarray"):
        check_limit(value.shape[0] * value.shape[1], "values", place)
        return value.toarray()
    with suppress(ValueError):  # rows of different shapes
        array = value if isinstance(value, np.ndarray) else np.array(value)
        if array.dtype == object:
            array = np.array(array.tolist())
        if array.dtype != object:
            return array
    raise InputError(
        f"{place} cannot be read as an array. Object arrays must hold numbers or texts, in rows of one shape. "
        "If it has a cell for each client, save each client's x and y in a file of its own, and name their folder. "
        "If it holds sequences, pad them to one length, and give their lengths in an array 'length'."
    )


def open_hdf5(path: Path) -> Any:
    """The file, open for reading."""
    with reading(path, "HDF5"):
        return import_extra("h5py", "hdf5", f"Reading {path.name}").File(path, "r")


def holds_users(path: Path) -> bool:
    """Whether an HDF5 file has a group for each user."""
    with open_hdf5(path) as file:
        return isinstance(file.get("user_data", file.get("examples")), Mapping)


def _read_hdf5(path: Path) -> dict[str, Any]:
    if holds_users(path):
        raise InputError(f"{path} holds the rows of each user, as LEAF, FLUTE and TFF save them. Use data=leaf.")
    with open_hdf5(path) as file, reading(path, "HDF5"):
        # Names that start with # are MATLAB's bookkeeping.
        datasets = {name: dataset for name, dataset in leaves(file, separator="/") if not name.startswith("#")}
        check_limit(sum(dataset.nbytes for dataset in datasets.values()), "bytes", f"{path}, once unpacked")
        return {name: _hdf5_values(dataset) for name, dataset in datasets.items()}


def _hdf5_values(stored: Any) -> Any:
    """The values of an HDF5 dataset. MATLAB stores texts as columns of character codes, and cells as references."""
    kind = stored.attrs.get("MATLAB_class")
    if kind in (b"char", "char"):
        columns = np.atleast_2d(stored[()]).T.astype("<u2")
        return np.array([column.tobytes().decode("utf-16-le").rstrip() for column in columns])
    if kind in (b"cell", "cell"):
        items = (_hdf5_values(stored.file[reference]) for reference in stored[()].ravel())
        return np.array([np.squeeze(item.T) for item in items], object)
    if stored.dtype.kind in "OS":
        return stored.asstr()[()]
    return stored[()]


def _read_matlab(path: Path) -> dict[str, Any]:
    from scipy.io import matlab

    with reading(path, "a MATLAB file"):
        if matlab.matfile_version(path)[0] == 2:  # Version 7.3 is HDF5, with the axes in reverse order.
            return {name: np.squeeze(array.T) for name, array in _read_hdf5(path).items()}
        shapes = [shape for _, shape, kind in matlab.whosmat(path) if kind != "sparse"]
        check_limit(sum(map(math.prod, shapes)), "values", path)
        content = matlab.loadmat(path, simplify_cells=True)
    arrays = {name: array for name, array in leaves(content, separator="/") if not name.startswith("__")}
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "U":  # MATLAB pads texts to one length.
            arrays[name] = np.char.rstrip(array)
    return arrays


def _read_text_array(path: Path) -> np.ndarray:
    """The array in a text file, each line of which holds a row of numbers or a single word."""
    table = read_table(path, FileFormat(header_row=0), [])
    if table.is_sparse:
        raise InputError(f"{path} is a LIBSVM file, which this source does not read. Use data=table.")
    parsed = {name: cells.numbers(table, name) for name in table.columns}
    word_masks = [is_word for _, is_word in parsed.values()]

    first_row = [column[0].as_py() for column in table.columns.values()]
    has_word_above_numbers = any(is_word[0] and not is_word[1:].any() for is_word in word_masks)
    counts_up = len(first_row) > 2 and first_row == [str(number) for number in range(len(first_row))]  # as pandas does
    if has_word_above_numbers or counts_up:
        raise InputError(f"{path} starts with names of columns. Use data=table, and name the label in data.label.")

    if len(parsed) == 1 and word_masks[0].any():
        return cells.texts(table, next(iter(parsed))).to_numpy(zero_copy_only=False).astype(str)
    fix = "Correct it, or use data=table, which reads categories."
    return np.stack([cells.checked_numbers(table, name, fix, parsed[name]) for name in parsed], axis=1)
