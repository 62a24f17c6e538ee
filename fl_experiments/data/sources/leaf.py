"""The JSON and HDF5 files of LEAF and FLUTE."""

import logging
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fl_experiments.data.dataset import Dataset, Spec
from fl_experiments.data.files.arrays import ArrayRows, Part
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import PathLike, given_paths, json_values, read_text, reading, suffix_of
from fl_experiments.data.files.table import Table
from fl_experiments.data.keys import ColumnRoles, TokenKeys, key_groups
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.text import encode_texts, from_texts
from fl_experiments.data.tensors import check_shapes, check_sizes, membership, read_targets
from fl_experiments.errors import InputError, import_extra

log = logging.getLogger(__name__)

HDF5 = (".hdf5", ".h5", ".hdf")


@key_groups
def leaf(
    path: PathLike | None = None,
    test_path: PathLike | None = None,
    task: str | None = None,
    classes: int | None = None,
    shape: Sequence[int] | None = None,
    *,
    tokens: TokenKeys,
) -> Dataset:
    """The source `data=leaf`. Its arguments are the keys in conf/data/leaf.yaml."""
    places = given_paths(path, test_path)
    splits = [read_users(place) for place in places]
    if splits[0][0].x.dtype.kind == "U":
        if classes or shape:
            raise InputError(f"{path} holds texts, to which data.classes and data.shape do not apply. Remove them.")
        return _from_texts(splits, places, task, tokens)
    tokens.refuse(f"{path} holds no texts")
    ys = [_labels(users) for users in splits]
    y, label_spec = read_targets(ys, places, task, classes)
    clients = [np.repeat([user.client for user in users], [len(user.x) for user in users]) for users in splits]
    per_row = membership([len(part) for part in ys], clients, places[0])
    rows = _rows([user for users in splits for user in users], y, shape)
    spec = Spec(shape=rows.shape, encoding={"source": "arrays"}, **label_spec)
    row_classes = y if spec.target == "class" else None
    return Dataset.of(rows.loaded(), spec, rows.fingerprint(*per_row.values()), classes=row_classes, **per_row)


def read_users(place: Path, labels: bool = True) -> list[Part]:
    """The users that have rows, in the order of the files."""
    files = sorted(place.glob("[!.]*")) if place.is_dir() else [place]
    files = [file for file in files if file == place or suffix_of(file) in (".json", *HDF5)]
    users = [user for file in files for user in _read_file(file, labels)]
    check_limit(len(users), "clients", place)
    filled = [user for user in users if len(user.x)]
    if not filled:
        raise InputError(f"{place} has no user with rows. Name a LEAF file in JSON or HDF5, or a folder of them.")
    if len(filled) < len(users):
        log.warning("%s: %d users without rows are skipped.", place, len(users) - len(filled))
    return filled


def _read_file(file: Path, labels: bool) -> Iterator[Part]:
    if suffix_of(file) in HDF5:
        with reading(file, "HDF5"):
            roots = [import_extra("h5py", "hdf5", f"Reading {file.name}").File(file, "r")]
    else:
        roots = [root for _, root in json_values(unicodedata.normalize("NFC", read_text(file)), file)]
    for root in roots:
        if not hasattr(root, "keys") or not hasattr(root.get("user_data"), "keys"):
            raise InputError(f"{file} is not in LEAF's form: it needs 'user_data', with an entry for each user.")
        with reading(file, "LEAF data"):
            data, apart = root["user_data"], root.get("user_data_label") or {}
            listed = [name.decode() if isinstance(name, bytes) else str(name) for name in root.get("users", ())]
        for name in dict.fromkeys([*listed, *data]):
            place = f"{file}, user '{name}'"
            if name not in data:
                raise InputError(f"{place} is in 'users' but not in 'user_data'. Add the data, or remove the name.")
            with reading(place, "numbers in rows of one shape, or one text for each row"):
                entry = data[name] if hasattr(data[name], "keys") else {"x": data[name]}
                if "x" not in entry:
                    raise InputError(f"{place} has no 'x', only {list(entry)}. Store the inputs under 'x'.")
                y = entry.get("y", apart.get(name)) if labels else None
                x = entry["x"] if getattr(entry["x"], "dtype", np.dtype("O")).kind in "biuf" else _array(entry["x"])
                user = Part(place, x, None if y is None else _array(y), name)
                if len(x):
                    check_sizes(place, x=x, y=user.y)
            yield user


def _array(values: Any) -> np.ndarray:
    if getattr(values, "dtype", np.dtype(float)).kind in "OS":  # HDF5's strings.
        values = values.asstr("utf-8")[()].tolist()
    array = np.asarray(values)
    if array.dtype.kind == "U" and array.ndim > 1:
        return array.astype(float)  # Numbers in quotes. For any other word, NumPy's message names it.
    return array.astype(float) if array.dtype == object else array  # A null becomes NaN, and is reported by its row.


def _labels(users: list[Part]) -> np.ndarray:
    for user in users:
        if user.y is None:
            raise InputError(f"{user.place} has no labels. Store them under 'y', or in 'user_data_label'.")
    check_shapes([user.y.shape[1:] for user in users], [user.place for user in users])
    return np.concatenate([user.y for user in users])


@dataclass(frozen=True)
class _Shaped:
    """One user's rows, in memory or in HDF5, which reads a slice far faster than scattered rows."""

    x: Any
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.x[rows[0] : rows[-1] + 1][rows - rows[0]].reshape(-1, *self.shape[1:])


def _rows(users: list[Part], y: np.ndarray | None, shape: Sequence[int] | None) -> ArrayRows:
    stored, places = users[0].x.shape[1:], [user.place for user in users]
    check_shapes([user.x.shape[1:] for user in users], places)
    shape = tuple(shape or ((1, *stored) if len(stored) in (0, 2) else stored))
    if math.prod(shape) != math.prod(stored):
        raise InputError(f"{places[0]}: rows of {stored} cannot take the shape {shape}. Check the file and data.shape.")
    lazy = not isinstance(users[0].x, np.ndarray)
    return ArrayRows([_Shaped(user.x, (len(user.x), *shape)) for user in users], places, y, lazy=lazy)


def _texts(users: list[Part]) -> list[str]:
    for user in users:
        if user.x.dtype.kind != "U" or user.x.ndim != 1:
            raise InputError(f"{user.place}: x must hold only numbers, or one text for each row. Remove the rest.")
    return [text for user in users for text in user.x.tolist()]


def _from_texts(splits: list[list[Part]], places: list[Path], task: str | None, tokens: TokenKeys) -> Dataset:
    label, tables = None if splits[0][0].y is None else "y", []
    for users, place in zip(splits, places, strict=True):
        columns = {"text": _texts(users), "user": [user.client for user in users for _ in range(len(user.x))]}
        if label:  # Quoted, because a space or a question mark is a class where the next character is predicted.
            columns["y"] = [repr(y) if isinstance(y, str) else y for y in _labels(users).tolist()]
        arrays = {name: pa.array(column) for name, column in columns.items()}
        tables.append(Table(str(place), arrays, np.arange(1, len(columns["text"]) + 1)))
    return from_texts(tables, "text", ColumnRoles(label, "user", task), tokens, "leaf")


def read_new_users(path: Path, spec: Spec) -> Rows:
    users = read_users(path, labels=False)
    return encode_texts(_texts(users), spec.encoding) if spec.vocabulary else _rows(users, None, spec.shape)
