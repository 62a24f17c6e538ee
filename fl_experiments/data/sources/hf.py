"""A data set of the Hugging Face `datasets` library."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.dataset import Dataset, Spec
from fl_experiments.data.files.formats import from_arrow, tidy
from fl_experiments.data.files.labels import labelled_rows, read_clients, read_labels
from fl_experiments.data.files.pictures import IMAGE_ENCODING, ImageRows
from fl_experiments.data.files.reading import PathLike, existing, reading
from fl_experiments.data.files.table import Table
from fl_experiments.data.keys import ColumnChoices, ColumnRoles, ImageKeys, TokenKeys, key_groups, refuse_set
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.table import from_tables
from fl_experiments.data.sources.text import from_texts
from fl_experiments.errors import InputError, import_extra, suggest

log = logging.getLogger(__name__)


@key_groups
def hf(
    path: PathLike | None = None,
    subset: str | None = None,
    split: str = "train",
    test_split: str | None = None,
    text: str | None = None,
    image: str | None = None,
    *,
    roles: ColumnRoles,
    choices: ColumnChoices,
    tokens: TokenKeys,
    image_keys: ImageKeys,
) -> Dataset:
    """The source `data=hf`. Its arguments are the keys in conf/data/hf.yaml."""
    splits = _load(path, subset, split)
    if test_split is None and split != "test" and "test" in splits:
        test_split = "test"
    names = [split, test_split] if test_split else [split]
    for key, name in zip(("split", "test_split"), names, strict=False):
        if name not in splits:
            raise InputError(f"{path} has no split '{name}' (data.{key}). {suggest(name, splits)}")
    kinds = {name: type(feature).__name__ for name, feature in splits[split].features.items()}
    pictures, classes = ([name for name in kinds if kinds[name] == kind] for kind in ("Image", "ClassLabel"))
    label = classes[0] if roles.label is None and len(classes) == 1 else roles.label
    roles = replace(roles, label=label, task="class" if roles.task is None and label in classes else roles.task)
    if text is None and image is None and choices == ColumnChoices():
        image, text = (pictures[0], None) if pictures else (None, "text" if "text" in kinds else None)
    elif sum((text is not None, image is not None, choices != ColumnChoices())) > 1:
        raise InputError("The input is texts (data.text), images (data.image) or columns. Set the keys of only one.")
    if image is None:
        refuse_set(image_keys, f"{path} is not read as images")
    if text is None:
        tokens.refuse(f"{path} is not read as texts")
    tables = [_as_table(splits[name], pictures, f"{path} ({name})") for name in names]
    if image is not None:
        if image not in pictures:
            raise InputError(f"{path} has no column of images '{image}' (data.image). {suggest(image, pictures)}")
        files = [splits[name].with_format("arrow")[:][image] for name in names]
        return _from_images(tables, files, roles, image_keys)
    tables = [tidy(table) for table in tables]
    if text is not None:
        return from_texts(tables, text, roles, tokens, "text")
    return from_tables(tables, roles, choices)


def _load(path: PathLike | None, subset: str | None, split: str) -> dict[str, Any]:
    on_hub = path is not None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(path)) and not Path(path).exists()
    folder = None if on_hub else existing(path)
    datasets = import_extra("datasets", "datasets", "data=hf")
    if folder is not None:
        if subset is not None:
            raise InputError(f"data.subset applies to the hub, but {path} is on this machine. Remove it.")
        with reading(folder, "a folder from save_to_disk"):
            loaded = datasets.load_from_disk(str(folder.resolve()))
        return loaded if isinstance(loaded, dict) else {split: loaded}
    try:
        return datasets.load_dataset(str(path), subset)
    except Exception as error:  # The hub's client and each file format have their own.
        raise InputError(
            f"data.path: '{path}' is not a folder here, and the hub did not give it ({' '.join(str(error).split())}). "
            "Check the name and data.subset or, without a network, name a folder from save_to_disk."
        ) from error


def _as_table(split: Any, pictures: list[str], place: str) -> Table:
    """Without the images, and with class labels by name. The library marks a missing label with -1."""
    arrow = split.with_format("arrow")[:]
    table = from_arrow(arrow.drop_columns([name for name in pictures if name in arrow.column_names]), place)
    for name, feature in split.features.items():
        if type(feature).__name__ == "ClassLabel":
            codes = table.columns[name]
            with reading(place, "class labels"):
                known = pc.if_else(pc.less(codes, 0), None, codes)
                table.columns[name] = pa.array(feature.names, pa.large_string()).take(known)
    return table


def _from_images(tables: list[Table], files: list[Any], roles: ColumnRoles, image_keys: ImageKeys) -> Dataset:
    tables = [labelled_rows(table, roles) for table in tables]
    labels, per_row = read_labels(tables, roles), read_clients(tables, roles.client)

    def locate(row: int) -> tuple[str, Path | bytes]:
        part = int(row >= len(tables[0]))
        number = int(tables[part].rows[row - part * len(tables[0])])
        place, cell = f"{tables[part].file}, row {number}", files[part][number - 1].as_py()
        if not cell or not (cell["bytes"] or cell["path"]):
            raise InputError(f"{place}: the image is missing. Remove the row.")
        return place, cell["bytes"] or Path(cell["path"])

    plain = ImageRows(len(labels.values), locate, None, image_keys.size, image_keys.channels)
    log.info("%s: images are read as %s.", tables[0].file, plain.shape)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        y, label_spec = labels.encode(train)
        rows = ImageRows(len(y), locate, y, plain.shape[1:], plain.shape[0])
        return rows, Spec(shape=rows.shape, mirror=image_keys.mirror, encoding=IMAGE_ENCODING, **label_spec)

    mark = plain.fingerprint(labels.values, *per_row.values())
    return Dataset(len(plain), encode, mark, labels.classes, **per_row)
