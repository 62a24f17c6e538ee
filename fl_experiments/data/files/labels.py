"""The label and client columns of a training table, and of any for validation and testing."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data import targets
from fl_experiments.data.files import cells
from fl_experiments.data.files.features import moments
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.table import Table, as_names, brief, lookalikes
from fl_experiments.data.keys import ColumnRoles
from fl_experiments.data.targets import infer_task
from fl_experiments.data.tensors import per_row_fields
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

YES, NO = ["1", "true", "yes", "y"], ["0", "false", "no", "n"]


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of all rows, with their task (`target`) and the names of the outputs."""

    target: str
    names: tuple[str, ...]
    values: np.ndarray
    """One class for each row, or rows × names."""

    @property
    def classes(self) -> np.ndarray | None:
        return self.values if self.target == "class" else None

    def encode(self, train: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """`y` and its fields of `Spec`. Regression targets are standardised by the training rows."""
        label_spec = {"target": self.target, "outputs": len(self.names), "names": self.names}
        if self.target != "regression":
            return self.values, label_spec
        shift, scale = np.array([moments(column[train]) for column in self.values.T])[:, :, 0].T
        label_spec |= {"target_shift": tuple(shift.tolist()), "target_scale": tuple(scale.tolist())}
        return ((self.values - shift) / scale).astype(np.float32), label_spec


def label_columns(table: Table, label: object) -> list[str]:
    """The table's names for the columns in `data.label`, which is refused if it is not set."""
    return [table.find(name, "data.label") for name in as_names(label)] or [table.find(None, "data.label")]


def labelled_rows(table: Table, roles: ColumnRoles, skip: bool = True) -> Table:
    """The rows that have a label. The others are skipped with a count, or else refused."""
    if table.split in ("val", "test") and not all(map(table.lookup, as_names(roles.label))):
        raise _unlabelled(table, as_names(roles.label))
    names = label_columns(table, roles.label)
    if len(names) == 1 and (roles.task == "multilabel" or cells.is_list(table.columns[names[0]].type)):
        return table  # An empty list of labels is a label.
    gaps = pa.array(cells.GAPS, pa.large_string())
    lacking = np.any([cells.mask(pc.is_in(cells.texts(table, name), gaps)) for name in names], axis=0)
    if lacking.all() and table.split in ("val", "test"):
        raise _unlabelled(table, names)
    if lacking.all() or (lacking.any() and not skip):
        raise table.error(lacking.argmax(), f"the label {brief(names)} is missing. Fill it in, or remove the row.")
    if lacking.any():
        log.warning("%d rows without a label are skipped (first: %s).", lacking.sum(), table.place(lacking.argmax()))
    return table.take(np.flatnonzero(~lacking)) if lacking.any() else table


def _unlabelled(table: Table, names: list[str]) -> InputError:
    return InputError(
        f"{table.file} has no column {brief(names)} with labels, so its {table.split} rows cannot be scored. Add the "
        "labels or, to hold out a share of the training rows, name only the training file in data.path."
    )


def read_labels(tables: Sequence[Table], roles: ColumnRoles) -> Labels:
    """The labels of all tables end to end. Only the first, the training table, decides the task and the classes."""
    columns = [label_columns(table, roles.label) for table in tables]
    names = columns[0]
    holds_lists = cells.is_list(tables[0].columns[names[0]].type)
    task = targets.given_task(roles) or _task_of_columns(tables[0], names)
    task = "multilabel" if holds_lists and not roles.task and len(names) == 1 else task
    if task == "class":
        labels = _classes(tables, columns, roles)
    elif task == "multilabel" and len(names) == 1 and np.isnan(_as_flags(tables[0], names[0])).any():
        labels = _label_lists(tables, [found[0] for found in columns], roles)
    else:
        targets.refuse_class_keys(roles, task)
        read = _checked_flags if task == "multilabel" else _regression_targets
        parts = [[read(table, name) for name in found] for table, found in zip(tables, columns, strict=True)]
        labels = Labels(task, tuple(names), np.concatenate([np.stack(part, axis=1) for part in parts]))
    targets.announce_labels(f"Label {brief(names)}", task, labels.names, len(labels.names), roles)
    return labels


def _task_of_columns(table: Table, names: list[str]) -> str:
    """The task that the label columns suggest. Words are classes or lists of labels, and numbers go to `infer_task`."""
    if len(names) > 1:
        return infer_task(np.stack([_as_flags(table, name) for name in names], axis=1), "table")
    if cells.is_list(table.columns[names[0]].type):
        return "multilabel"
    if names[0] in table.categorical:
        return "class"
    values, stray = cells.numbers(table, names[0])
    if stray.sum() > (~np.isnan(values)).sum():
        found = cells.distinct(cells.categories(table, names[0]))
        items = {item for cell in found for item in _split(cell)}
        # "a", "b" and "a|b" are lists. "Paris, France" is one class, as its parts never stand alone.
        alone = set(found)
        combined = any(len(parts := _split(cell)) > 1 and alone.intersection(parts) for cell in found)
        return "multilabel" if combined and len(items) < len(found) else "class"
    fix = "Correct it or, if it is a class, set data.task=class."
    return infer_task(cells.checked_numbers(table, names[0], fix, (values, stray))[:, None], "table")


def _classes(tables: Sequence[Table], columns: list[list[str]], roles: ColumnRoles) -> Labels:
    """The labels of a classification, from one column of classes or from a one-hot column for each class."""
    if is_one_hot := len(columns[0]) > 1:
        parts = [(columns[0], _hot_column(table, found)) for table, found in zip(tables, columns, strict=True)]
    else:
        parts = [_coded(cells.categories(table, found[0])) for table, found in zip(tables, columns, strict=True)]
    order = (lambda _: columns[0]) if is_one_hot and not roles.label_map else targets.numbers_in_order
    names, numbered = targets.number_classes(parts, roles, order, lambda part, row: tables[part].place(row))
    targets.require_two_classes(names, numbered[0], tables[0].file)
    if alike := lookalikes(names):
        log.warning(
            "%s: classes that look alike stay apart, unless data.label_map merges them: %s.",
            tables[0].file,
            brief(alike),
        )
    return Labels("class", names, np.concatenate(numbered))


def _coded(labels: pa.Array) -> targets.Coded:
    coded = labels.dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _hot_column(table: Table, names: list[str]) -> np.ndarray:
    flags = np.stack([_as_flags(table, name) for name in names], axis=1)
    if not (valid := targets.is_one_hot(flags)).all():
        raise table.error(
            valid.argmin(), f"as classes, the columns {brief(names)} need a single 1 among zeros. Check data.task."
        )
    return flags.argmax(axis=1)


def _label_lists(tables: Sequence[Table], columns: list[str], roles: ColumnRoles) -> Labels:
    parts, rows = [], []
    for table, name in zip(tables, columns, strict=True):
        lists = table.columns[name]
        if not cells.is_list(lists.type):
            lists = pa.array(map(_split, cells.categories(table, name).to_pylist()), pa.list_(pa.large_string()))
        parts.append(_coded(lists.flatten().cast(pa.large_string()).fill_null("")))
        rows.append(pc.list_parent_indices(lists).to_numpy())
    if not len(rows[0]):
        raise InputError(f"{tables[0].file}: the column '{columns[0]}' lists no labels. Check data.label.")
    names, numbered = targets.number_classes(
        parts, roles, targets.numbers_in_order, lambda part, item: tables[part].place(rows[part][item])
    )
    check_limit(sum(map(len, tables)) * len(names), "values", tables[0].file)
    flags = [np.zeros((len(table), len(names)), np.float32) for table in tables]
    for matrix, owners, items in zip(flags, rows, numbered, strict=True):
        matrix[owners[items >= 0], items[items >= 0]] = 1
    return Labels("multilabel", names, np.concatenate(flags))


def _split(cell: str) -> list[str]:
    return [item for part in re.split("[|;,]", cell) if (item := part.strip(" []'\""))]


def _as_flags(table: Table, name: str) -> np.ndarray:
    """1 for yes, 0 for no, and NaN for any other cell."""
    if cells.is_list(table.columns[name].type):
        return np.full(len(table), np.nan, np.float32)
    codes = cells.positions(pc.utf8_lower(cells.categories(table, name)), YES + NO)
    return np.where(codes < 0, np.nan, codes < len(YES)).astype(np.float32)


def _checked_flags(table: Table, name: str) -> np.ndarray:
    if (wrong := np.isnan(flags := _as_flags(table, name))).any():
        raise table.error(wrong.argmax(), f"the label '{name}' must be 0 or 1. Correct it, or check data.task.")
    return flags


def _regression_targets(table: Table, name: str) -> np.ndarray:
    values = cells.checked_numbers(table, name, "Correct it, or check data.label and data.task.")
    if (lacking := np.isnan(values)).any():
        raise table.error(lacking.argmax(), f"the label '{name}' is missing. Fill it in, or remove the row.")
    return values


def read_ids(table: Table, name: object, key: str) -> pa.Array:
    """A column of ids as they are written, so that 007 and 7 differ, and NA can be a name. No cell may be empty."""
    found = table.find(name, key)
    ids = cells.texts(table, found)
    if (empty := cells.mask(pc.equal(ids, ""))).any():
        raise table.error(empty.argmax(), f"the column '{found}' ({key}) is empty. Fill it in, or remove the row.")
    return ids


def read_clients(tables: Sequence[Table], client: object) -> dict[str, Any]:
    """The fields of a `Dataset` that give each row's client and split. Without a `client` column, files are clients."""
    sizes, splits = [*map(len, tables)], ["train", *(table.split or "test" for table in tables[1:])]
    if client is not None:
        names = tuple(cells.distinct(read_ids(tables[0], client, "data.client")))
        log.info("Column '%s': %d clients (%s).", tables[0].lookup(client), len(names), brief(names))
    elif names := tuple(sorted(set(tables[0].clients or ()))):
        log.info("%s: the files are %d clients (%s).", tables[0].file, len(names), brief(names))
    check_limit(len(names), "clients", tables[0].file)
    if alike := lookalikes(names):
        log.info("%s: clients that look alike are kept apart: %s.", tables[0].file, brief(alike))
    return per_row_fields(sizes, splits, [client_numbers(table, client, names) for table in tables], names)


def client_numbers(table: Table, client: object, names: Sequence[str]) -> np.ndarray | None:
    """Each row's position in `names`, or -1; None if the table names no clients."""
    if client is not None:
        column = table.lookup(client)
        return None if column is None else cells.positions(cells.texts(table, column), names)
    if table.clients is None:
        return None
    numbers = cells.positions(pa.array(table.clients, pa.large_string()), names)
    return numbers[np.zeros(len(table), np.int64) if table.origin is None else table.origin]
