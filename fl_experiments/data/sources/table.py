"""A user's table, with one example in each row."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files.cells import distinct
from fl_experiments.data.files.features import Features, read_column, to_matrix, unpack
from fl_experiments.data.files.formats import read_table, read_tables
from fl_experiments.data.files.labels import client_numbers, label_columns, labelled_rows, read_clients, read_labels
from fl_experiments.data.files.reading import PathLike, given_paths
from fl_experiments.data.files.table import Table, as_names, brief
from fl_experiments.data.keys import Choices, Layout, Roles, flat_keys
from fl_experiments.data.rows import Rows, TensorRows

log = logging.getLogger(__name__)


@flat_keys
def table(
    path: PathLike | None = None, test_path: PathLike | None = None, *, roles: Roles, choices: Choices, layout: Layout
) -> Dataset:
    named = as_names(roles.label) + as_names(roles.client)
    return from_tables(read_tables(given_paths(path, test_path), layout, named), roles, choices, layout)


def from_tables(tables: Sequence[Table], roles: Roles, choices: Choices, layout: Layout) -> Dataset:
    tables = [labelled_rows(part, roles) for part in tables]
    labels, per_row = read_labels(tables, roles), read_clients(tables, roles.client)
    inputs = Inputs(tables, choices, layout, label_columns(tables[0], roles.label), roles.client, per_row)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        x, saved = inputs.encode(train, owner)
        y, about = labels.encode(train)
        spec = Spec(shape=(x.shape[1],), encoding={"source": "table", **saved}, **about)
        return TensorRows({"x": x, "y": torch.from_numpy(y)}), spec

    mark = fingerprint(*inputs.features.fingerprint_parts(), labels.values, *per_row.values())
    return Dataset(len(labels.values), encode, mark, labels.classes, **per_row)


class Inputs:
    """The columns that become `x`, with all that `encode_new` needs to repeat that."""

    def __init__(
        self,
        tables: Sequence[Table],
        choices: Choices,
        layout: Layout,
        reserved: list[str],
        client: str | None,
        per_row: dict[str, Any],
    ) -> None:
        self.client = None if client is None else tables[0].find(client, "data.client")
        self.features = Features(tables, choices, reserved + as_names(self.client))
        self.layout, self.natural, self.names = layout, per_row.get("client", ()), per_row.get("client_names", ())

    def encode(self, train: np.ndarray, owner: np.ndarray) -> tuple[torch.Tensor, dict[str, Any]]:
        columns = self.features.fit(train, owner)
        x = to_matrix(columns, self.features.values, owner, self.features.file)
        # A new file can name only the file's own clients. After another partition it gets the pooled moments.
        named = self.features.scale == "client" and self.client and np.array_equal(owner[train], self.natural[train])
        saved = {"columns": columns, "client": self.client, "clients": list(self.names) if named else []}
        return torch.from_numpy(x), saved | {"layout": asdict(self.layout)}


def read_new_table(path: Any, encoding: dict[str, Any], *also_wanted: str) -> Table:
    wanted = [column["within"] for column in encoding["columns"]]
    return read_table(path, Layout(**encoding["layout"]), [*wanted, *also_wanted])


def encode_new(new: Table, encoding: dict[str, Any]) -> torch.Tensor:
    columns = encoding["columns"]
    unpacked = {name: unpack(new, name) for name in dict.fromkeys(column["within"] for column in columns)}
    values = [read_column(unpacked[column["within"]], column) for column in columns]
    for column, found in zip(columns, values, strict=True):
        if "categories" in column and (unseen := sorted(set(distinct(found)) - set(column["categories"]))):
            log.warning("%s: training saw no %s in the column '%s'.", new.file, brief(unseen), column["name"])
    owner = client_numbers(new, encoding["client"], encoding["clients"])
    return torch.from_numpy(to_matrix(columns, values, owner, new.file))
