"""The label and client columns of a training table, and of any for validation and testing."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data import targets
from fl_experiments.data.dataset import Doubt
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, listed
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.ids import is_named_as_id, undeclared_group
from fl_experiments.data.files.tables.table import Table, as_names, indices_of
from fl_experiments.data.keys import ColumnRoles
from fl_experiments.data.targets import infer_task
from fl_experiments.data.tensors import per_row_fields
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

YES, NO = ["1", "true", "yes", "y"], ["0", "false", "no", "n"]
GAPS_OR_CLASSES = ["NA", "na", "N/A", "n/a", "NULL"]
"""Among labels that are words, these may be North America or "not applicable" as well as a missing label."""


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of all rows, with their task (`target`) and the names of the outputs."""

    target: str
    names: tuple[str, ...]
    values: np.ndarray
    """One class for each row, or rows × names."""
    is_scaled: bool = False
    """Whether these are regression targets that `encode` standardises."""

    @property
    def classes(self) -> np.ndarray | None:
        return self.values if self.target == "class" else None

    def encode(self, train: np.ndarray, public: np.ndarray | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """`y` and its fields of `Spec`. Targets are standardised by the `public` ones, or else the training rows'."""
        label_spec = {"target": self.target, "outputs": len(self.names), "names": self.names}
        if not self.is_scaled:
            return (self.values if self.target == "class" else self.values.astype(np.float32)), label_spec
        y, undo = targets.standardised(self.values, self.values[train] if public is None else public)
        return y, label_spec | undo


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
    lacking = np.any([_lacks_label(table, name, roles) for name in names], axis=0)
    if lacking.all() and table.split in ("val", "test"):
        raise _unlabelled(table, names)
    if lacking.all() or (lacking.any() and not skip):
        raise table.error(lacking.argmax(), f"the label {listed(names)} is missing. Fill it in, or remove the row.")
    if lacking.any():
        log.warning("%d rows without a label are skipped (first: %s).", lacking.sum(), table.place(lacking.argmax()))
    return table.take(np.flatnonzero(~lacking)) if lacking.any() else table


def _gaps(roles: ColumnRoles) -> list[str]:
    """The cells that are no class. Those that may be either are classes here, unless the user says otherwise."""
    return [gap for gap in cells.GAPS if gap not in GAPS_OR_CLASSES] + as_names(roles.missing_labels)


def _lacks_label(table: Table, name: str, roles: ColumnRoles) -> np.ndarray:
    found = cells.texts(table, name)
    lacking = cells.positions(found, _gaps(roles)) >= 0
    doubtful = cells.positions(found, GAPS_OR_CLASSES) >= 0
    if roles.missing_labels is not None or name in table.categorical or not doubtful.any():
        return lacking
    numbers, words = cells.numbers(table, name)
    if words.sum() > (~np.isnan(numbers)).sum():
        spelled = ",".join(f"'{each}'" for each in cells.distinct(found.filter(doubtful)))
        raise table.error(
            doubtful.argmax(),
            f"the label {found[int(doubtful.argmax())]} may be a class, or say that the label is missing. For a class, "
            f"set 'data.missing_labels=[]'. To skip such rows, set \"data.missing_labels=[{spelled}]\".",
        )
    return lacking | doubtful


def _unlabelled(table: Table, names: list[str]) -> InputError:
    return InputError(
        f"{table.file} has no column {listed(names)} with labels, so its {table.split} rows cannot be scored. Add the "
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
        values = np.concatenate([np.stack(part, axis=1) for part in parts])
        labels = Labels(task, tuple(names), values, task == "regression" and roles.scale_targets)
    targets.announce_labels(f"Label {listed(names)}", task, labels.names, len(labels.names), roles)
    return labels


def _task_of_columns(table: Table, names: list[str]) -> str:
    """The task that the label columns suggest. Words are classes or lists of labels, and numbers go to `infer_task`."""
    if len(names) > 1:
        return infer_task(np.stack([_as_flags(table, name) for name in names], axis=1), table.file)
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
    return infer_task(cells.checked_numbers(table, names[0], fix, (values, stray))[:, None], table.file)


def _classes(tables: Sequence[Table], columns: list[list[str]], roles: ColumnRoles) -> Labels:
    """The labels of a classification, from one column of classes or from a one-hot column for each class."""
    if is_one_hot := len(columns[0]) > 1:
        parts = [(columns[0], _hot_column(table, found)) for table, found in zip(tables, columns, strict=True)]
    else:
        parts = [_coded(cells.categories(table, found[0], ())) for table, found in zip(tables, columns, strict=True)]
    order = (lambda _: columns[0]) if is_one_hot and not roles.label_map else targets.numbers_in_order
    if columns[0][0] in tables[0].categorical:  # the format itself lists them as different classes
        roles = replace(roles, lookalikes="keep") if roles.lookalikes == "refuse" else roles
    names, numbered = targets.number_classes(parts, roles, order, lambda part, row: tables[part].place(row))
    targets.require_two_classes(names, numbered[0], tables[0].file)
    return Labels("class", names, np.concatenate(numbered))


def _coded(labels: pa.Array) -> targets.Coded:
    coded = labels.dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _hot_column(table: Table, names: list[str]) -> np.ndarray:
    flags = np.stack([_as_flags(table, name) for name in names], axis=1)
    if not (valid := targets.is_one_hot(flags)).all():
        raise table.error(
            valid.argmin(), f"as classes, the columns {listed(names)} need a single 1 among zeros. Check data.task."
        )
    return flags.argmax(axis=1)


def _label_lists(tables: Sequence[Table], columns: list[str], roles: ColumnRoles) -> Labels:
    parts = []
    rows = []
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


def public_targets(public: Table | None, roles: ColumnRoles, labels: Labels) -> np.ndarray | None:
    """The regression targets in the table of `data.fit_path`, if there is one and they are to be standardised."""
    if public is None or not labels.is_scaled:
        return None
    return np.stack([_regression_targets(public, name) for name in label_columns(public, roles.label)], axis=1)


def read_ids(table: Table, name: object, key: str) -> pa.Array:
    """A column of ids as they are written, so that 007 and 7 differ, and NA can be a name. No cell may be empty."""
    found = table.find(name, key)
    ids = cells.texts(table, found)
    if (empty := cells.mask(pc.equal(ids, ""))).any():
        raise table.error(empty.argmax(), f"the column '{found}' ({key}) is empty. Fill it in, or remove the row.")
    return ids


def read_clients(tables: Sequence[Table], roles: ColumnRoles) -> dict[str, Any]:
    """The fields of a `Dataset` that give each row's client, group, split and index.

    Without a column of clients, the files are the clients.
    """
    sizes = [*map(len, tables)]
    splits = ["train", *(table.split or "test" for table in tables[1:])]
    client = roles.client
    merged = {}
    if client is not None:
        trained = cells.distinct(read_ids(tables[0], client, "data.client"))
        scored = [table for table in tables[1:] if table.split != "server"]
        held = [cells.distinct(cells.texts(table, name)) for table in scored if (name := table.lookup(client))]
        merged = targets.spellings([*trained, *chain.from_iterable(held)], roles, "clients", tables[0].file)
        names = tuple(sorted({merged.get(name, name) for name in trained}))
        log.info("Column '%s': %d clients (%s).", tables[0].lookup(client), len(names), brief(names))
    elif names := tuple(sorted(set(tables[0].clients or ()))):
        log.info("%s: the files are %d clients (%s).", tables[0].file, len(names), listed(names))
    check_limit(len(names), "clients", tables[0].file)
    found = per_row_fields(sizes, splits, [client_numbers(table, client, names, merged) for table in tables], names)
    if roles.group is not None:
        groups = pa.concat_arrays([read_ids(table, roles.group, "data.group") for table in tables])
        if roles.lookalikes != "keep":  # P7 and p7, or 7 and 7.0. To join two groups can leak nothing.
            groups = pc.replace_substring_regex(pc.utf8_lower(groups), r"\s|\.0*$", "")
        found["group"] = groups.dictionary_encode().indices.to_numpy().astype(np.int64)
        log.info("Column '%s': %d groups, whose rows stay together.", roles.group, found["group"].max() + 1)
    return found | {"indices": indices_of(tables), "rows_in_files": tables[0].rows_in_files}


def client_numbers(
    table: Table, client: object, names: Sequence[str], merged: Mapping[str, str] | None = None
) -> np.ndarray | None:
    """Each row's position in `names`, or -1; None if the table names no clients. `merged` respells some names."""
    if client is not None:
        if (column := table.lookup(client)) is None:
            return None
        found, codes = _coded(cells.texts(table, column))
        return cells.positions(pa.array([(merged or {}).get(name, name) for name in found], pa.large_string()), names)[
            codes
        ]
    if table.clients is None:
        return None
    numbers = cells.positions(pa.array(table.clients, pa.large_string()), names)
    return numbers[np.zeros(len(table), np.int64) if table.origin is None else table.origin]


def doubt_about(tables: Sequence[Table], roles: ColumnRoles, labels: Labels | None) -> Doubt | None:
    """The `Dataset.doubt` of texts or images, whose table may have a column of patients that nothing uses."""
    if labels is None:
        return None
    first = tables[0]
    named = [name for name in first.columns if is_named_as_id(name) and name not in map(first.lookup, roles.names)]
    tables = [replace(first, columns={name: first.columns[name] for name in named}), *tables[1:]]
    return lambda rows: undeclared_group(tables, rows, labels.values, {}, (), ())
