"""A user's images, in a folder for each class, and optionally for each client above those."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.dataset import Dataset, Spec
from fl_experiments.data.files.pictures import IMAGE_ENCODING, ImageRows, find_images
from fl_experiments.data.files.reading import PathLike, given_paths
from fl_experiments.data.keys import ImageKeys, key_groups
from fl_experiments.data.tensors import membership, read_targets
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@key_groups
def images(path: PathLike | None = None, test_path: PathLike | None = None, *, image_keys: ImageKeys) -> Dataset:
    """The source `data=images`. Its arguments are the keys in conf/data/images.yaml."""
    folders = given_paths(path, test_path)
    found = [find_images(folder) for folder in folders]
    levels = [_levels(folder, files) for folder, files in zip(folders, found, strict=True)]
    y, label_spec = read_targets([names[:, -1] for names in levels], folders, "class")
    clients = [names[:, 0] if names.shape[1] == 2 else None for names in levels]
    per_row = membership([len(files) for files in found], clients, folders[0])
    files = [file for part in found for file in part]
    rows = image_files(files, y, image_keys.size, image_keys.channels)
    log.info("%s: %d images in %d classes, read as %s.", folders[0], len(found[0]), label_spec["outputs"], rows.shape)
    spec = Spec(shape=rows.shape, mirror=image_keys.mirror, encoding=IMAGE_ENCODING, **label_spec)
    sizes = np.array([file.lstat().st_size for file in files])
    return Dataset.of(rows, spec, rows.fingerprint(sizes, y, *per_row.values()), classes=y, **per_row)


def image_files(files: list[Path], y: np.ndarray | None, size: Any, channels: int | None) -> ImageRows:
    return ImageRows(len(files), lambda row: (str(files[row]), files[row]), y, size, channels)


def _levels(folder: Path, files: list[Path]) -> np.ndarray:
    """The names of the folders between `folder` and each file."""
    names = [file.relative_to(folder).parts[:-1] for file in files]
    for file, parents in zip(files, names, strict=True):
        if len(parents) not in (1, 2) or len(parents) != len(names[0]):
            raise InputError(f"{file} is misplaced. Put all images in {folder}/CLASS, or all in {folder}/CLIENT/CLASS.")
    if "train" in (tops := {parents[0].lower() for parents in names}) and tops & {"test", "val", "valid", "validation"}:
        raise InputError(f"{folder} holds splits. Set data.path to its train folder, and data.test_path to another.")
    return np.array(names)
