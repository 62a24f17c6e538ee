"""A user's images with their masks: paired by their names, or listed in a table."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.dataset import Dataset, Spec, content_of
from fl_experiments.data.files.folders import File, files_by_split, walk
from fl_experiments.data.files.images.masks import is_mask, pair_with_masks, read_masks
from fl_experiments.data.files.images.pictures import IMAGE_ENCODING
from fl_experiments.data.files.reading import PathLike, Paths, paths_by_split
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_tables
from fl_experiments.data.files.tables.ids import alike_within, is_named_as_id
from fl_experiments.data.files.tables.labels import read_clients
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import ColumnRoles, FileFormat, key_groups, refuse_set
from fl_experiments.data.masks import MaskKeys, WithMasks, number_pixels
from fl_experiments.data.sources.images import folder_of_table, image_files, is_image_name, listed_files
from fl_experiments.data.tensors import membership
from fl_experiments.errors import InputError, no_effect

Pairs = list[list[tuple[Path, Path]]]
"""For each split, its images with their masks."""


@key_groups
def masks(
    path: PathLike | None,
    test_path: PathLike | None,
    val_path: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
    image: str | None,
    mask: str | None,
    client: str | None,
    group: str | None,
    lookalikes: str,
    size: Any,
    channels: int | None,
    *,
    mask_keys: MaskKeys,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=masks`. Its arguments are the keys in conf/data/masks.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    roles = ColumnRoles(client=client, group=group, lookalikes=lookalikes)
    encoding: dict[str, Any] = dict(IMAGE_ENCODING)
    doubt = None
    if paths["train"].is_dir() or _pictures(walk(paths["train"])):
        reason = f"{path} is a folder of images, not a table that lists them"
        refuse_set(file_format, reason)
        refuse_set(roles, reason, "client", "group")
        if image or mask:
            raise no_effect("data.image" if image else "data.mask", reason)
        pairs, per_row = _from_folders(paths, roles)
    else:
        columns = (image or "image", mask or "mask")
        pairs, per_row, doubt = _from_list(paths, columns, roles, file_format)
        encoding |= {"image": columns[0], "image_dir": None, "layout": asdict(file_format)}
    image_paths = [file for split in pairs for file, _ in split]
    mask_paths = [file for split in pairs for _, file in split]
    shape = image_files(image_paths[: len(pairs[0])], None, size, channels).shape
    pixels = read_masks(image_paths, mask_paths, shape[1:])
    numbered, label_spec = number_pixels(pixels, len(pairs[0]), mask_paths.__getitem__, mask_keys)
    rows = image_files(image_paths, None, shape[1:], shape[0]).cached()
    sizes = np.array([file.stat().st_size for file in image_paths])
    mark = rows.fingerprint(sizes, numbered, *content_of(per_row))
    spec = Spec(shape=shape, encoding=encoding, **label_spec)
    return Dataset.of(WithMasks(rows, numbered), spec, mark, doubt=lambda _: doubt, **per_row)


def _pictures(files: list[File]) -> list[File]:
    return [file for file in files if is_image_name(file.path.name)]


def _from_folders(paths: Paths, roles: ColumnRoles) -> tuple[Pairs, dict[str, Any]]:
    by_split = {split: pair_with_masks(files) for split, files in files_by_split(paths, _pictures, "images").items()}
    names = [np.array([client for *_, client in pairs]) for pairs in by_split.values()]
    clients = [of_split if all(of_split) else None for of_split in names]
    if clients[0] is None and any(names[0]):
        raise InputError(f"{paths['train']}: only some images lie in the folder of a client. Move the others into one.")
    per_row = membership([*map(len, names)], clients, paths["train"], roles, [*by_split])
    return [[pair[:2] for pair in pairs] for pairs in by_split.values()], per_row


def _from_list(
    paths: Paths, columns: Sequence[str], roles: ColumnRoles, file_format: FileFormat
) -> tuple[Pairs, dict[str, Any], str | None]:
    tables = read_tables(paths, file_format, [*columns, *roles.names])
    pairs = []
    for table in tables:
        image_paths = listed_files(table, table.find(columns[0], "data.image"), folder_of_table)
        mask_paths = listed_files(table, table.find(columns[1], "data.mask"), folder_of_table)
        pairs.append(list(zip(image_paths, mask_paths, strict=True)))
    tables[0].name_unused_columns(columns, roles.names)
    doubt = _undeclared_group(tables[0], [*columns, *roles.names]) if roles.group is None else None
    return pairs, read_clients(tables, roles), doubt


def _undeclared_group(table: Table, used: Sequence[str]) -> str | None:
    """The message about an unused column of ids that repeat, such as the patient of each slice."""
    for name in table.columns:
        is_unused_id = is_named_as_id(name) and name not in map(table.lookup, used)
        if is_unused_id and 1 < len(cells.distinct(cells.texts(table, name))) < 0.9 * len(table):
            return alike_within(name, table.file)
    return None


def images_to_segment(folder: Path) -> list[Path]:
    """The images under a folder, without any masks among them."""
    images = [file.path for file in _pictures(walk(folder)) if not (file.names and is_mask(file))]
    if not images:
        raise InputError(f"{folder} holds no images, or only masks. Name the folder of the images.")
    return images
