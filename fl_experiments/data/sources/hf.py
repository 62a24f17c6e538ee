"""A data set of the Hugging Face `datasets` library."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.files.folders import SPLIT_WORDS, split_of, warn_unused
from fl_experiments.data.files.reading import PathLike, existing, reading
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.column_marks import by_split_column
from fl_experiments.data.files.tables.features import named_columns
from fl_experiments.data.files.tables.formats import tidy
from fl_experiments.data.files.tables.labels import labelled_rows
from fl_experiments.data.files.tables.table import Table, as_names, from_arrow, with_indices
from fl_experiments.data.keys import ColumnChoices, ColumnRoles, ImageKeys, TokenKeys, key_groups, refuse_set
from fl_experiments.data.sources.images import from_images
from fl_experiments.data.sources.instructions import ConversationKeys
from fl_experiments.data.sources.table import from_tables
from fl_experiments.data.sources.text import from_text_columns
from fl_experiments.errors import InputError, as_one_line, import_extra, suggest

log = logging.getLogger(__name__)

VAL_SPLITS = [word for word, split in SPLIT_WORDS.items() if split == "val"]


@key_groups
def hf(
    path: PathLike | None,
    subset: str | None,
    split: str,
    test_split: str | None,
    text: str | None,
    image: str | None,
    val_split: str | None,
    marks: bool | None,
    *,
    roles: ColumnRoles,
    choices: ColumnChoices,
    tokens: TokenKeys,
    conversation: ConversationKeys,
    image_keys: ImageKeys,
) -> Dataset:
    """The source `data=hf`. Its arguments are the keys in conf/data/hf.yaml."""
    splits = _load(path, subset, split)
    names = _split_names(path, [*splits], split, val_split, test_split)
    others = [name for name in splits if name not in names.values()]
    kinds = {name: type(feature).__name__ for name, feature in splits[split].features.items()}
    pictures = [name for name, kind in kinds.items() if kind == "Image"]
    classes = [name for name, kind in kinds.items() if kind == "ClassLabel"]
    if named := conversation.columns(text):
        text = next(iter(named.values()))[0]
        classes = []
    if roles.label is None and len(classes) == 1:
        roles = replace(roles, label=classes[0])
    if roles.task is None and roles.label in classes:
        roles = replace(roles, task="class")
    texts_are_lists = hasattr(splits[split].features.get(text), "feature")
    word_labels = as_names(roles.label) if texts_are_lists else []
    tables = [
        replace(_as_table(splits[name], pictures, f"{path} ({name})", word_labels), split=role)
        for role, name in names.items()
    ]
    _require_test_labels(tables[-1], roles, [*splits])
    if text is None and image is None and choices == ColumnChoices():
        if pictures:
            image = pictures[0]
        else:
            text = _column_of_texts(tables[0], roles)
    elif sum((text is not None, image is not None, choices != ColumnChoices())) > 1:
        raise InputError("The input is texts (data.text), images (data.image) or columns. Set the keys of only one.")
    if image is None:
        refuse_set(image_keys, f"{path} is not read as images")
    if text is None:
        tokens.refuse(f"{path} is not read as texts")
        refuse_set(conversation, f"{path} is not read as texts")
    warn_unused(path, "splits", others, "data.val_split and data.test_split name the ones to score on.")
    tables = by_split_column(with_indices(tables), roles.names, named_columns(choices), marks)
    if image is not None:
        if image not in pictures:
            raise InputError(f"{path} has no column of images '{image}' (data.image). {suggest(image, pictures)}")
        warn_unused(path, "columns of images", [name for name in pictures if name != image])
        files = {f"{path} ({name})": splits[name].with_format("arrow")[:][image] for name in names.values()}
        return _from_images(tables, files, roles, image_keys)
    tables = [tidy(table, roles.possible_lists) for table in tables]
    if text is not None:
        return from_text_columns(tables, [text], roles, tokens, conversation)
    return from_tables(tables, roles, choices)


def _split_names(
    path: PathLike | None, available: list[str], train: str, val: str | None, test: str | None
) -> dict[str, str]:
    """The names of the data set's splits that serve as "train", "val" and "test". With None, one is looked for."""
    if test is None and train != "test" and "test" in available:
        test = "test"
    if val is None:
        val = next((name for name in available if name in VAL_SPLITS and name not in (train, test)), None)
    names = {}
    for role, key, name in (("train", "split", train), ("val", "val_split", val), ("test", "test_split", test)):
        if not name:
            continue
        if name not in available:
            raise InputError(f"{path} has no split '{name}' (data.{key}). {suggest(name, available)}")
        names[role] = name
    return names


def _require_test_labels(table: Table, roles: ColumnRoles, available: list[str]) -> None:
    """Refuse a test split without labels, as benchmarks such as GLUE have."""
    if table.split != "test":
        return
    names = [table.lookup(name) for name in as_names(roles.label)]
    if any(name is None or table.columns[name].null_count == len(table) for name in names):
        instead = next((name for name in available if split_of(name) == "val"), None)
        fix = "To hold out training rows instead, set data.test_split=''"
        if instead:
            fix = f"Set data.test_split={instead}"
        raise InputError(f"{table.file} has no labels, so it cannot be scored. {fix}.")


def _column_of_texts(table: Table, roles: ColumnRoles) -> str | None:
    """The column `text`, or else the only column of sentences, if no other input is there but a row number."""
    if "text" in table.columns:
        return "text"
    reserved = {table.lookup(name) for name in roles.names}
    inputs = [name for name in table.columns if name not in reserved and name.lower() not in ("idx", "id", "index")]
    if not inputs or not all(cells.is_text(table.columns[name].type) for name in inputs):
        return None
    varied = [name for name in inputs if len(pc.unique(table.columns[name])) > max(20, len(table) / 2)]
    if varied and len(inputs) > 1:
        raise InputError(f"{table.file} has the texts {inputs}. Name the input, as in data.text={varied[0]}.")
    return varied[0] if varied else None


def _load(path: PathLike | None, subset: str | None, split: str) -> dict[str, Any]:
    on_hub = path is not None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(path)) and not Path(path).exists()
    folder = None if on_hub else existing(path)
    datasets = import_extra("datasets", "datasets", "data=hf")
    if folder is not None and not any((folder / name).exists() for name in ("dataset_dict.json", "state.json")):
        with reading(folder, "a folder from the hub or from save_to_disk"), _no_download_count(datasets):
            return datasets.load_dataset(str(folder.resolve()), subset)
    if folder is not None:
        if subset is not None:
            raise InputError(f"data.subset applies to the hub, but save_to_disk wrote {path}. Remove it.")
        with reading(folder, "a folder from save_to_disk"):
            loaded = datasets.load_from_disk(str(folder.resolve()))
        return loaded if isinstance(loaded, dict) else {split: loaded}
    try:
        return datasets.load_dataset(str(path), subset)
    except Exception as error:  # The hub's client and each file format raise their own types of error.
        raise InputError(
            f"data.path: '{path}' is not a folder here, and the hub did not give it ({as_one_line(error)}). "
            "Check the name and data.subset or, without a network, name a folder from save_to_disk."
        ) from error


@contextmanager
def _no_download_count(datasets: Any) -> Iterator[None]:
    """Keep the library from reporting the load to its server, as it does even for a local folder."""
    before = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = before


def _as_table(split: Any, pictures: list[str], place: str, word_labels: list[str]) -> Table:
    """A split as a table, without its images and with class labels by name. The library's -1 is a missing label.

    `word_labels` names the columns that have a list with a class for each word.
    """
    arrow = split.with_format("arrow")[:]
    table = from_arrow(arrow.drop_columns([name for name in pictures if name in arrow.column_names]), place)
    for name, feature in split.features.items():
        if type(feature).__name__ == "ClassLabel":
            codes = table.columns[name]
            with reading(place, "class labels"):
                known = pc.if_else(pc.less(codes, 0), None, codes)
                table.columns[name] = pa.array(feature.names, pa.large_string()).take(known)
            table = replace(table, categorical=table.categorical | {name})
        elif type(getattr(feature, "feature", None)).__name__ == "ClassLabel" and name in word_labels:
            names = dict(enumerate(feature.feature.names))
            lists = [[names.get(code) for code in cell or ()] for cell in table.columns[name].to_pylist()]
            table.columns[name] = pa.array(lists, pa.list_(pa.large_string()))
            table = replace(table, categorical=table.categorical | {name})
    return table


def _from_images(tables: list[Table], files: dict[str, Any], roles: ColumnRoles, image_keys: ImageKeys) -> Dataset:
    tables = [labelled_rows(table, roles) for table in tables]
    starts = np.cumsum([0, *map(len, tables)])
    tables[0].name_unused_columns(roles.names)

    def locate(row: int) -> tuple[str, Path | bytes]:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        table = tables[part]
        position = row - starts[part]
        place = table.place(position)
        cell = files[table.file][int(table.rows[position]) - 1].as_py()
        if not cell or not (cell["bytes"] or cell["path"]):
            raise InputError(f"{place}: the image is missing. Remove the row.")
        return place, cell["bytes"] or Path(cell["path"])

    return from_images(tables, locate, roles, image_keys)
