"""The label and client columns of a training table and any test table."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files import cells
from fl_experiments.data.files.features import moments
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.table import Table, as_names, brief, lookalikes
from fl_experiments.data.keys import ColumnRoles
from fl_experiments.data.targets import check_task, infer_task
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
    return [table.find(name, "data.label") for name in as_names(label)] or [table.find(None, "data.label")]


def labelled_rows(table: Table, roles: ColumnRoles, skip: bool = True) -> Table:
    """The rows that have a label. The others are skipped with a count, or else refused."""
    names = label_columns(table, roles.label)
    if len(names) == 1 and (roles.task == "multilabel" or cells.is_list(table.columns[names[0]].type)):
        return table  # An empty list of labels is a label.
    gaps = pa.array(cells.GAPS, pa.large_string())
    lacking = np.any([cells.mask(pc.is_in(cells.texts(table, name), gaps)) for name in names], axis=0)
    if lacking.all() or (lacking.any() and not skip):
        raise table.error(lacking.argmax(), f"the label {brief(names)} is missing. Fill it in, or remove the row.")
    if lacking.any():
        first = table.rows[lacking.argmax()]
        log.warning("%s: %d rows without a label are skipped (first: row %d).", table.file, lacking.sum(), first)
    return table.take(np.flatnonzero(~lacking)) if lacking.any() else table


def read_labels(tables: Sequence[Table], roles: ColumnRoles) -> Labels:
    """The labels of all tables end to end. Only the first, the training table, decides the task and the classes."""
    check_task(roles.task)
    columns = [label_columns(table, roles.label) for table in tables]
    names = columns[0]
    task = roles.task or _task_of_columns(tables[0], names)
    if task == "class" and len(names) > 1:
        raise InputError(f"data.task=class takes one label column, but data.label names {len(names)}.")
    if task == "class":
        labels = _classes(tables, [found[0] for found in columns])
    elif task == "multilabel" and len(names) == 1 and np.isnan(_as_flags(tables[0], names[0])).any():
        labels = _label_lists(tables, [found[0] for found in columns])
    else:
        read = _checked_flags if task == "multilabel" else _regression_targets
        parts = [[read(table, name) for name in found] for table, found in zip(tables, columns, strict=True)]
        labels = Labels(task, tuple(names), np.concatenate([np.stack(part, axis=1) for part in parts]))
    log.info("Label %s: task=%s, %d outputs (%s).", brief(names), task, len(labels.names), brief(labels.names))
    return labels


def _task_of_columns(table: Table, names: list[str]) -> str:
    """Tells lists from words by how the cells are written. Numbers and yes-or-no columns go to `infer_task`."""
    if len(names) > 1:
        return infer_task(np.stack([_as_flags(table, name) for name in names], axis=1), "table")
    if cells.is_list(table.columns[names[0]].type):
        return "multilabel"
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


def _classes(tables: Sequence[Table], columns: list[str]) -> Labels:
    parts = [cells.categories(table, name) for table, name in zip(tables, columns, strict=True)]
    names = _in_order(cells.distinct(parts[0]), tables[0])
    if len(names) < 2:
        raise InputError(f"{tables[0].file}: every label is '{names[0]}'. Training needs at least two classes.")
    if alike := lookalikes(names):
        log.warning("%s: classes that look alike are kept apart: %s.", tables[0].file, brief(alike))
    codes = [_known(table, part, names, np.arange(len(part))) for table, part in zip(tables, parts, strict=True)]
    return Labels("class", names, np.concatenate(codes))


def _label_lists(tables: Sequence[Table], columns: list[str]) -> Labels:
    parts: list[np.ndarray] = []
    for table, name in zip(tables, columns, strict=True):
        lists = table.columns[name]
        if not cells.is_list(lists.type):
            lists = pa.array(map(_split, cells.categories(table, name).to_pylist()), pa.list_(pa.large_string()))
        items, rows = lists.flatten().cast(pa.large_string()).fill_null(""), pc.list_parent_indices(lists).to_numpy()
        if not parts:
            names = _in_order(cells.distinct(items), table)
            if not names:
                raise InputError(f"{table.file}: the column '{name}' lists no labels. Check data.label.")
        check_limit(len(table) * len(names), "values", table.file)
        parts.append(np.zeros((len(table), len(names)), np.float32))
        parts[-1][rows, _known(table, items, names, rows)] = 1
    return Labels("multilabel", names, np.concatenate(parts))


def _split(cell: str) -> list[str]:
    return [item for part in re.split("[|;,]", cell) if (item := part.strip(" []'\""))]


def _in_order(names: list[str], table: Table) -> tuple[str, ...]:
    check_limit(len(names), "classes", table.file, "Check data.label, or set data.task=regression.")
    return tuple(sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in names) else names)


def _known(table: Table, labels: pa.Array, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
    codes = cells.positions(labels, names)
    if codes.min(initial=0) < 0:
        raise table.error(
            rows[codes.argmin()],
            f"the label '{labels[int(codes.argmin())]}' is outside the model's range, since the training file has "
            f"only {brief(names)}. Correct it, or add such rows to training.",
        )
    return codes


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
    """Ids are text as written, so that 007 and 7 stay apart and NA can be a place."""
    found = table.find(name, key)
    ids = cells.texts(table, found)
    if (empty := cells.mask(pc.equal(ids, ""))).any():
        raise table.error(empty.argmax(), f"the column '{found}' ({key}) is empty. Fill it in, or remove the row.")
    return ids


def read_clients(tables: Sequence[Table], client: object) -> dict[str, Any]:
    """`is_test`, `client` and `client_names` of a `Dataset`. A test table need not have the client column."""
    found = {"is_test": np.repeat([False, True], [len(table) for table in tables])} if len(tables) > 1 else {}
    if client is None:
        return found
    names = tuple(cells.distinct(read_ids(tables[0], client, "data.client")))
    check_limit(len(names), "clients", tables[0].file)
    log.info("Column '%s': %d clients (%s).", tables[0].lookup(client), len(names), brief(names))
    if alike := lookalikes(names):
        log.info("%s: clients that look alike are kept apart: %s.", tables[0].file, brief(alike))
    numbered = np.concatenate([client_numbers(table, client, names) for table in tables])
    if strangers := (numbered < 0).sum():
        log.info("%s: %d rows belong to no client of the training file.", tables[-1].file, strangers)
    return {**found, "client": numbered, "client_names": names}


def client_numbers(table: Table, client: object, names: Sequence[str]) -> np.ndarray:
    column = None if client is None else table.lookup(client)
    return np.full(len(table), -1) if column is None else cells.positions(cells.texts(table, column), names)
