"""A user's images: in a folder for each class, optionally below one for each client, or listed in a table."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.contents import of_rows
from fl_experiments.data.dataset import Dataset, Spec, content_of, with_encoding
from fl_experiments.data.files.folders import walk, words_of
from fl_experiments.data.files.images.folders import read_image_folders
from fl_experiments.data.files.images.pictures import IMAGE_ENCODING, SUFFIXES, ImageRows, Locate
from fl_experiments.data.files.quoting import quoted
from fl_experiments.data.files.reading import PathLike, Paths, existing, paths_by_split
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table, read_tables
from fl_experiments.data.files.tables.labels import doubt_about, labelled_rows, read_clients, read_labels
from fl_experiments.data.files.tables.table import Table, as_names
from fl_experiments.data.keys import ColumnRoles, FileFormat, ImageKeys, key_groups, refuse_set
from fl_experiments.data.rows import Rows
from fl_experiments.data.tensors import membership, read_targets
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)

_LABEL_WORDS = {"label", "class", "target", "category", "y"}
_CLIENT_WORDS = {"client", "user"}


@key_groups
def images(
    path: PathLike | None,
    test_path: PathLike | None,
    val_path: PathLike | None,
    image: str | None,
    image_dir: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
    *,
    roles: ColumnRoles,
    image_keys: ImageKeys,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=images`. Its arguments are the keys in conf/data/images.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    if not paths["train"].is_dir() and not any(is_image_name(file.path.name) for file in walk(paths["train"])):
        named = as_names(image) + roles.names
        tables = read_tables(paths, file_format, named, roles=roles)
        return _from_list(tables, image, image_dir, roles, image_keys)
    reason = f"{path} is a folder of images, not a table that lists them"
    refuse_set(file_format, reason)
    refuse_set(roles, reason, "label", "client", "group", "task", "missing_labels")
    if image or image_dir:
        raise no_effect("data.image" if image else "data.image_dir", reason)
    return _from_folders(paths, roles, image_keys)


def _from_folders(paths: Paths, roles: ColumnRoles, image_keys: ImageKeys) -> Dataset:
    by_split = read_image_folders(paths)
    places = [paths.get(split, f"{paths['train']} ({split})") for split in by_split]
    levels = [np.array([picture.levels for picture in pictures]) for pictures in by_split.values()]
    if {name.lower() for name in levels[0][:, -1]} == {"images", "masks"}:
        raise InputError(f"{places[0]} holds images and their masks, not two classes. Use data=masks.")
    if len(classes := set(levels[0][:, -1])) == 1:
        raise InputError(
            f"{places[0]}: all images lie in {quoted(classes.pop())}, but training needs at least two classes. Put "
            "each class in a folder of its own or, if a table lists the images and labels, name that in data.path."
        )
    y, label_spec = read_targets([names[:, -1] for names in levels], places, replace(roles, task="class"))
    clients = [names[:, 0] if names.shape[1] == 2 else None for names in levels]
    per_row = membership([*map(len, levels)], clients, places[0], roles, [*by_split])
    files = [picture.path for pictures in by_split.values() for picture in pictures]
    shape = _shape(len(files) - len(by_split.get("server", ())), _locate_in(files), image_keys)
    rows = image_files(files, y, shape[1:], shape[0]).cached()
    counts = ", ".join(f"{len(pictures):,} {split}" for split, pictures in by_split.items())
    log.info("%s: images are read as %s (%s).", places[0], rows.shape, counts)
    spec = Spec(shape=rows.shape, mirror=image_keys.mirror, encoding=IMAGE_ENCODING, **label_spec)
    sizes = np.array([file.lstat().st_size for file in files])
    return Dataset.of(rows, spec, rows.fingerprint(sizes, y, *content_of(per_row)), classes=y, **per_row)


def _shape(count: int, locate: Locate, image_keys: ImageKeys) -> tuple[int, ...]:
    """The shape that the first `count` images suggest. The server's own follow them, and must not change it."""
    return ImageRows(count, locate, None, image_keys.size, image_keys.channels).shape


def image_files(files: list[Path], y: np.ndarray | None, size: Any, channels: int | None) -> ImageRows:
    """Rows that open these files when they are taken."""
    return ImageRows(len(files), _locate_in(files), y, size, channels)


def _locate_in(files: list[Path]) -> Locate:
    return lambda row: (str(files[row]), files[row])


def is_image_name(name: str) -> bool:
    """Whether a text ends as the name of an image file does."""
    return name.lower().endswith(SUFFIXES)


def _from_list(
    tables: list[Table], image: str | None, image_dir: PathLike | None, roles: ColumnRoles, image_keys: ImageKeys
) -> Dataset:
    """A table with an image's file in each row. The columns that the user did not name are told by their names."""
    first = tables[0]
    if any(map(is_image_name, first.columns)):
        raise InputError(f"{first.file} starts with an image, not with a header. Set data.header_row=0.")
    texts = (name for name, column in first.columns.items() if cells.is_text(column.type))
    image = image or next((name for name in texts if is_image_name(cells.texts(first, name)[0].as_py())), None)
    image = first.find(image, "data.image")
    client = roles.client or _named_like(first, _CLIENT_WORDS, image)
    rest = [name for name in first.columns if name not in (image, *map(first.lookup, as_names([client, roles.group])))]
    label = roles.label or _named_like(first, _LABEL_WORDS, image)
    if not label and len(rest) == 1:
        label = rest[0]
    roles = replace(roles, label=label, client=client)
    dataset = from_listed_images(tables, image, image_dir, folder_of_table, roles, image_keys)
    folder = image_dir and str(existing(image_dir).absolute())
    return with_encoding(dataset, image=image, image_dir=folder, layout=asdict(first.file_format))


def folder_of_table(table: str) -> list[Path]:
    """Where to look for the images that a table lists, by default."""
    return [Path(table).parent]


def read_new_list(path: Path, spec: Spec) -> Rows:
    """The images that a new table lists: beside it, or in the folder of the training images."""
    column = spec.encoding["image"]
    folder = spec.encoding["image_dir"]
    table = read_table(path, FileFormat(**spec.encoding["layout"]), [column])
    training_folders = [Path(folder)] if folder else []
    files = listed_files(table, column, lambda name: folder_of_table(name) + training_folders)
    return image_files(files, None, spec.shape[1:], spec.shape[0])


def _named_like(table: Table, words: set[str], image: str) -> str | None:
    return next((name for name in table.columns if name != image and words & {*words_of(name.lower())}), None)


def from_listed_images(
    tables: Sequence[Table],
    column: str,
    image_dir: PathLike | None,
    usual_folders: Callable[[str], list[Path]],
    roles: ColumnRoles,
    image_keys: ImageKeys,
) -> Dataset:
    """A dataset of the image files that a column names: in `image_dir`, or else in the `usual_folders` of the list."""
    tables = [labelled_rows(table, roles) for table in tables]
    given = None if image_dir is None else [existing(image_dir, "data.image_dir")]
    files: list[Path] = []
    for table in tables:
        files += listed_files(table, column, lambda name: given or usual_folders(name))
    tables[0].name_unused_columns(column, roles.names)
    sizes = np.array([file.stat().st_size for file in files])
    return from_images(tables, _locate_in(files), roles, image_keys, sizes)


def listed_files(table: Table, column: str, folders_of: Callable[[str], list[Path]]) -> list[Path]:
    """The file of each row. `folders_of` takes the name of a list, and gives the folders to look in."""
    files = []
    folders = [folders_of(name) for name in table.files or [table.file]]
    for position, name in enumerate(cells.texts(table, table.find(column, "data.image")).to_pylist()):
        searched = folders[0 if table.origin is None else table.origin[position]]
        file = _image_file(name.replace("\\", "/"), searched)
        if file is None:
            fix = "Put it there, or train with data.image_dir set to the folder that holds the images."
            raise table.error(position, f"{quoted(name)} names an image file, which is not in {searched[0]}. {fix}")
        files.append(file)
    return files


def _image_file(name: str, folders: list[Path]) -> Path | None:
    """The file of that name in the first folder that has one. The name may lack its extension."""
    endings = [""] if is_image_name(name) else [*SUFFIXES, *map(str.upper, SUFFIXES), ""]
    candidates = (folder / (name + ending) for folder in folders for ending in endings)
    return next(filter(Path.is_file, candidates), None)


def from_images(
    tables: Sequence[Table], locate: Locate, roles: ColumnRoles, image_keys: ImageKeys, *more: Any
) -> Dataset:
    """A dataset of labelled tables, whose images `locate` finds as `ImageRows` asks. `more` joins the fingerprint."""
    labels = read_labels(tables, roles)
    per_row = read_clients(tables, roles)
    shape = _shape(sum(len(table) for table in tables if table.split != "server"), locate, image_keys)
    unlabelled = ImageRows(len(labels.values), locate, None, shape[1:], shape[0]).cached()
    log.info("%s: images are read as %s.", tables[0].file, unlabelled.shape)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        y, label_spec = labels.encode(train)
        rows = unlabelled.with_labels(y)
        return rows, Spec(shape=rows.shape, mirror=image_keys.mirror, encoding=IMAGE_ENCODING, **label_spec)

    mark = unlabelled.fingerprint(labels.values, *content_of(per_row), *more)
    per_row |= {"contents": partial(of_rows, unlabelled), "doubt": doubt_about(tables, roles, labels)}
    return Dataset(len(unlabelled), encode, mark, labels.classes, **per_row)
