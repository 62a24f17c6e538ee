"""The files of LEAF, FLUTE and TensorFlow Federated, in which each user is a client."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fl_experiments.data.dataset import Dataset, Spec, with_encoding
from fl_experiments.data.files.arrays.rows import ArrayPart, ArrayRows, has_channels_last
from fl_experiments.data.files.arrays.users import UserReader, user_files
from fl_experiments.data.files.folders import files_by_split, walk
from fl_experiments.data.files.reading import PathLike, paths_by_split
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import ColumnRoles, ImageKeys, LabelKeys, TokenKeys, key_groups, refuse_set
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.arrays import from_array_rows
from fl_experiments.data.sources.images import from_listed_images, is_image_name
from fl_experiments.data.sources.text import encode_texts, from_texts
from fl_experiments.data.tensors import check_shapes, membership, read_targets
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)


@key_groups
def leaf(
    path: PathLike | None,
    test_path: PathLike | None,
    val_path: PathLike | None,
    input: str | None,
    label: str | None,
    classes: int | None,
    shape: Sequence[int] | None,
    image_dir: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
    *,
    label_keys: LabelKeys,
    tokens: TokenKeys,
    image_keys: ImageKeys,
) -> Dataset:
    """The source `data=leaf`. Its arguments are the keys in conf/data/leaf.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    reader = UserReader(input, label)
    if label_keys.lookalikes == "refuse":  # Programs write these files, and a next letter may be 'a' or 'A'.
        label_keys = replace(label_keys, lookalikes="keep")
    files = files_by_split(paths, user_files, "files of users")
    places = {split: paths.get(split, paths["train"]) for split in files}
    splits = {split: reader.read(files[split], places[split]) for split in files}
    reader.announce(paths["train"])
    first = splits["train"][0]
    holds_texts = first.x.dtype == object
    holds_images = holds_texts and all(map(is_image_name, first.x))
    if not holds_images:
        reason = f"{path} names no image files"
        refuse_set(image_keys, reason, "size", "channels")
        if holds_texts:  # numbers may be pixels
            refuse_set(image_keys, reason, "mirror")
        if image_dir is not None:
            raise no_effect("data.image_dir", reason)
    if holds_images or not holds_texts:
        tokens.refuse(f"{path} holds no texts")
    if not holds_texts:
        return with_encoding(_from_numbers(splits, places, label_keys, classes, shape, image_keys.mirror), input=input)
    if classes or shape:
        raise InputError(f"{path} holds texts, to which data.classes and data.shape do not apply. Remove them.")
    roles = ColumnRoles("y" if holds_images or first.y is not None else None, "user", **asdict(label_keys))
    tables = [_as_table(splits[split], places[split], split, roles, not holds_images) for split in splits]
    if holds_images:
        return from_listed_images(tables, "text", image_dir, _image_folders, roles, image_keys)
    return with_encoding(from_texts(tables, "text", roles, tokens, "leaf"), input=input)


def _image_folders(place: str) -> list[Path]:
    """Where to look for images: beside the file, and in raw/img_align_celeba, where LEAF keeps CelebA's."""
    folder = Path(place) if Path(place).is_dir() else Path(place).parent
    return [folder, *(each / "raw/img_align_celeba" for each in (folder, folder.parent))]


def _from_numbers(
    splits: dict[str, list[ArrayPart]],
    places: dict[str, Path],
    keys: LabelKeys,
    classes: int | None,
    shape: Sequence[int] | None,
    mirror: bool,
) -> Dataset:
    ys = [_labels(users) for users in splits.values()]
    y, label_spec = read_targets(ys, [*places.values()], keys, classes)
    clients = [np.repeat([user.client for user in users], [len(user.x) for user in users]) for users in splits.values()]
    per_row = membership([len(part) for part in ys], clients, places["train"], keys, [*splits])
    first = splits["train"][0]
    encoding: dict[str, Any] = {"source": "arrays"}
    if stored := _channels_last(first.x.shape[1:], shape, first.place):
        encoding |= {"channels_last": list(stored), "white": 255 if first.x.dtype == np.uint8 else 1}
        log.info("x has its channels last %s; they are moved to the front, and bytes are divided by 255.", stored)
    rows = _rows([user for users in splits.values() for user in users], y, shape, encoding)
    spec = Spec(shape=rows.shape, mirror=mirror, encoding=encoding, **label_spec)
    return from_array_rows(rows, spec, keys.scale_targets, per_row)


def _channels_last(stored: tuple[int, ...], wanted: Sequence[int] | None, place: str) -> tuple[int, ...] | None:
    """Height × width × channels, if the rows are such pictures by their own shape or by the `wanted` one."""
    shape = tuple(wanted or stored)
    if len(stored) == 3 and shape != stored and shape == (stored[2], *stored[:2]):
        return stored
    stored_sides = [side for side in stored if side > 1]
    wanted_sides = [side for side in shape if side > 1]
    if len(stored_sides) == 3 and len(shape) > 1 and stored_sides != wanted_sides:
        raise InputError(
            f"{place}: pictures of {stored} cannot take the shape {shape}, which would mix their pixels. "
            "Remove data.shape."
        )
    return shape if has_channels_last(shape) else None


def _labels(users: list[ArrayPart]) -> np.ndarray:
    for user in users:
        if user.y is None:
            raise InputError(
                f"{user.place} has no labels. Store them under 'y' or in 'user_data_label', or name them in data.label."
            )
    check_shapes([user.y.shape[1:] for user in users], [user.place for user in users])
    return np.concatenate([user.y for user in users])


@dataclass(frozen=True)
class _ReshapedRows:
    """One user's rows, in memory or in HDF5, which reads a slice far faster than scattered rows."""

    x: Any
    row_shape: tuple[int, ...]
    has_channels_last: bool

    @property
    def shape(self) -> tuple[int, ...]:
        if self.has_channels_last:
            height, width, channels = self.row_shape
            return len(self.x), channels, height, width
        return len(self.x), *self.row_shape

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = self.x[rows[0] : rows[-1] + 1][rows - rows[0]].reshape(-1, *self.row_shape)
        return np.moveaxis(values, -1, 1) if self.has_channels_last else values


def _rows(
    users: list[ArrayPart], y: np.ndarray | None, shape: Sequence[int] | None, encoding: dict[str, Any]
) -> ArrayRows:
    stored = users[0].x.shape[1:]
    places = [user.place for user in users]
    check_shapes([user.x.shape[1:] for user in users], places)
    is_moved = "channels_last" in encoding
    default_shape = (1, *stored) if len(stored) in (0, 2) else stored  # one feature, or one channel
    shape = tuple(encoding.get("channels_last") or shape or default_shape)
    if math.prod(shape) != math.prod(stored):
        raise InputError(f"{places[0]}: rows of {stored} cannot take the shape {shape}. Check the file and data.shape.")
    xs = [_ReshapedRows(user.x, shape, is_moved) for user in users]
    lazy = not isinstance(users[0].x, np.ndarray)
    return ArrayRows(xs, places, y, white=encoding["white"] if is_moved else 1, lazy=lazy)


def _texts(users: list[ArrayPart]) -> list[str]:
    for user in users:
        if user.x.dtype != object:
            raise InputError(f"{user.place}: x must hold only numbers, or one text for each row. Remove the rest.")
    return [text for user in users for text in user.x.tolist()]


def _as_table(users: list[ArrayPart], place: Path, split: str, roles: ColumnRoles, quoted: bool) -> Table:
    """The users' texts as a table. With `quoted`, labels get quotes, so that a space or "?" is a class and no gap."""
    columns = {"text": _texts(users), "user": [user.client for user in users for _ in range(len(user.x))]}
    if roles.label:
        quoted = quoted and roles.label_map is None
        columns["y"] = [repr(y) if quoted and isinstance(y, str) else y for y in _labels(users).tolist()]
    arrays = {name: pa.array(column) for name, column in columns.items()}
    return Table(str(place), arrays, np.arange(1, len(columns["text"]) + 1), split=split)


def read_new_users(path: Path, spec: Spec) -> Rows:
    """The rows of all users in a file to predict on."""
    files = user_files(walk(path)) if path.is_dir() else walk(path)
    users = UserReader(spec.encoding.get("input"), with_labels=False).read(files, path)
    if spec.vocabulary:
        return encode_texts(_texts(users), spec.encoding)
    encoding = spec.encoding
    if "channels_last" not in encoding:
        stored = _channels_last(users[0].x.shape[1:], spec.shape, str(path))
        if stored and stored != spec.shape:
            encoding = {"channels_last": stored, "white": encoding.get("white", 1)}
    return _rows(users, None, spec.shape, encoding)
