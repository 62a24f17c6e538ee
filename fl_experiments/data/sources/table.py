"""A user's table, with one example in each row."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.quoting import brief
from fl_experiments.data.files.reading import PathLike, paths_by_split
from fl_experiments.data.files.tables.cells import distinct
from fl_experiments.data.files.tables.features import InputColumns, named_columns, read_columns, to_matrix
from fl_experiments.data.files.tables.formats import read_table, read_tables
from fl_experiments.data.files.tables.labels import (
    client_numbers,
    labelled_rows,
    public_targets,
    read_clients,
    read_labels,
)
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import ColumnChoices, ColumnRoles, FileFormat, key_groups
from fl_experiments.data.rows import Rows, TensorRows

log = logging.getLogger(__name__)


@key_groups
def table(
    path: PathLike | None,
    test_path: PathLike | None,
    val_path: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
    *,
    roles: ColumnRoles,
    choices: ColumnChoices,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=table`. Its arguments are the keys in conf/data/table.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    tables = read_tables(paths, file_format, roles.names, named_columns(choices), roles)
    if roles.label is None:  # some formats name their label's column
        roles = replace(roles, label=tables[0].label)
    return from_tables(tables, roles, choices)


def from_tables(tables: Sequence[Table], roles: ColumnRoles, choices: ColumnChoices) -> Dataset:
    """A dataset of the labelled rows of a training table, and of any for validation and testing."""
    tables = [labelled_rows(part, roles) for part in tables]
    labels = read_labels(tables, roles)
    per_row = read_clients(tables, roles)
    features = InputColumns(tables, roles, choices)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        x, saved = features.encode(train, owner, per_row)
        y, label_spec = labels.encode(train, public_targets(features.public, roles, labels))
        spec = Spec(shape=(x.shape[1],), encoding={"source": "table", **saved, **labels.encoding}, **label_spec)
        return TensorRows({"x": x, "y": torch.from_numpy(y)}), spec

    mark = fingerprint(*features.fingerprint_parts(), labels.values, *content_of(per_row))
    doubt = partial(features.doubt, labels=labels.values)
    return Dataset(len(labels.values), encode, mark, labels.classes, contents=features.contents, doubt=doubt, **per_row)


def read_new_table(path: Any, encoding: dict[str, Any], *also_wanted: str) -> Table:
    """Read a file to predict on. `encoding` is that of the model's `Spec`."""
    wanted = [column["within"] for column in encoding["columns"]]
    return read_table(path, FileFormat(**encoding["layout"]), [*wanted, *also_wanted], encoding.get("label_lists", ()))


def encode_new(new: Table, encoding: dict[str, Any]) -> torch.Tensor:
    """Rows × inputs of a new table, with the categories and scales of training."""
    columns = encoding["columns"]
    values = read_columns(new, columns)
    for column, cells in zip(columns, values, strict=True):
        if "categories" in column and (unseen := sorted(set(distinct(cells)) - set(column["categories"]))):
            log.warning("%s: the model knows no %s in the column '%s'.", new.file, brief(unseen), column["name"])
    owner = client_numbers(new, encoding["client"], encoding["clients"])
    if owner is None:
        owner = np.full(len(new), -1)
    return to_matrix(columns, values, owner, new.file)
