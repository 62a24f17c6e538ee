"""The label and client columns of a training table, and of any for validation and testing."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data import targets
from fl_experiments.data.dataset import Doubt
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, listed, quoted
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.ids import is_named_as_id, undeclared_group
from fl_experiments.data.files.tables.table import Table, as_names, indices_of
from fl_experiments.data.keys import ColumnRoles
from fl_experiments.data.targets import infer_task
from fl_experiments.data.tensors import per_row_fields
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

_YES = ["1", "true", "yes", "y"]
_NO = ["0", "false", "no", "n"]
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
    list_column: str | None = None
    """The column that lists each row's labels, if they come from one."""

    @property
    def encoding(self) -> dict[str, Any]:
        """The entries of `Spec.encoding` by which a new file's lists of labels are not taken for numbers."""
        return {"label_lists": [self.list_column]} if self.list_column else {}

    @property
    def classes(self) -> np.ndarray | None:
        """Each row's class, or None for another task."""
        return self.values if self.target == "class" else None

    def encode(self, train: np.ndarray, public: np.ndarray | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """`y` and its fields of `Spec`. Targets are standardised by the `public` ones, or else the training rows'."""
        label_spec = {"target": self.target, "outputs": len(self.names), "names": self.names}
        if self.target == "class":
            return self.values, label_spec
        if not self.is_scaled:
            return self.values.astype(np.float32), label_spec
        y, undo = targets.standardised(self.values, self.values[train] if public is None else public)
        return y, label_spec | undo


def label_columns(table: Table, label: object) -> list[str]:
    """The table's names for the columns in `data.label`, which is refused if it is not set."""
    if names := as_names(label):
        return [table.find(name, "data.label") for name in names]
    return [table.find(None, "data.label")]


def labelled_rows(table: Table, roles: ColumnRoles, skip: bool = True) -> Table:
    """The rows that have a label. The others are skipped with a count, or else refused."""
    is_held_out = table.split in ("val", "test")
    if is_held_out and not all(map(table.lookup, as_names(roles.label))):
        raise _unlabelled_error(table, as_names(roles.label))
    names = label_columns(table, roles.label)
    if len(names) == 1 and (roles.task == "multilabel" or cells.is_list(table.columns[names[0]].type)):
        return table  # An empty list of labels is a label.
    lacking = np.any([_lacks_label(table, name, roles) for name in names], axis=0)
    if not lacking.any():
        return table
    if lacking.all() and is_held_out:
        raise _unlabelled_error(table, names)
    if lacking.all() or not skip:
        raise table.error(lacking.argmax(), f"the label {listed(names)} is missing. Fill it in, or remove the row.")
    log.warning("%d rows without a label are skipped (first: %s).", lacking.sum(), table.place(lacking.argmax()))
    return table.take(np.flatnonzero(~lacking))


def _lacks_label(table: Table, name: str, roles: ColumnRoles) -> np.ndarray:
    """Which rows have no label. A cell such as NA is a gap among numbers, and among words needs the user's choice."""
    texts = cells.texts(table, name)
    gaps = [gap for gap in cells.GAPS if gap not in GAPS_OR_CLASSES] + as_names(roles.missing_labels)
    lacking = cells.positions(texts, gaps) >= 0
    doubtful = cells.positions(texts, GAPS_OR_CLASSES) >= 0
    if roles.missing_labels is not None or name in table.categorical or not doubtful.any():
        return lacking
    if _are_mostly_words(cells.numbers(table, name)):
        position = int(doubtful.argmax())
        spellings = ",".join(f"'{cell}'" for cell in cells.distinct(texts.filter(doubtful)))
        raise table.error(
            position,
            f"the label {texts[position]} may be a class, or say that the label is missing. For a class, "
            f"set 'data.missing_labels=[]'. To skip such rows, set \"data.missing_labels=[{spellings}]\".",
        )
    return lacking | doubtful


def _are_mostly_words(parsed: cells.Numbers) -> bool:
    values, is_word = parsed
    return bool(is_word.sum() > (~np.isnan(values)).sum())


def _unlabelled_error(table: Table, names: list[str]) -> InputError:
    return InputError(
        f"{table.file} has no column {listed(names)} with labels, so its {table.split} rows cannot be scored. Add the "
        "labels or, to hold out a share of the training rows, name only the training file in data.path."
    )


def read_labels(tables: Sequence[Table], roles: ColumnRoles) -> Labels:
    """The labels of all tables end to end. Only the first, the training table, decides the task and the classes."""
    columns = [label_columns(table, roles.label) for table in tables]
    train = tables[0]
    names = columns[0]
    is_one_column = len(names) == 1
    task = targets.given_task(roles) or _task_of_columns(train, names)
    if is_one_column and not roles.task and cells.is_list(train.columns[names[0]].type):
        task = "multilabel"

    if task == "class":
        labels = _classes(tables, columns, roles)
    elif task == "multilabel" and is_one_column and np.isnan(_as_flags(train, names[0])).any():
        labels = _label_lists(tables, [name for (name,) in columns], roles)
    else:
        targets.refuse_class_keys(roles, task)
        read = _checked_flags if task == "multilabel" else _regression_targets
        values = np.concatenate([_stack(read, *pair) for pair in zip(tables, columns, strict=True)])
        labels = Labels(task, tuple(names), values, is_scaled=task == "regression" and roles.scale_targets)
    targets.announce_labels(f"Label {listed(names)}", task, labels.names, len(labels.names), roles)
    return labels


def _stack(read: Callable[[Table, str], np.ndarray], table: Table, names: list[str]) -> np.ndarray:
    """Rows × names, with each column as `read` gives it."""
    return np.stack([read(table, name) for name in names], axis=1)


def _task_of_columns(table: Table, names: list[str]) -> str:
    """The task that the label columns suggest. Words are classes or lists of labels, and numbers go to `infer_task`."""
    if len(names) > 1:
        return infer_task(_stack(_as_flags, table, names), table.file)
    name = names[0]
    if cells.is_list(table.columns[name].type):
        return "multilabel"
    if name in table.categorical:
        return "class"
    parsed = cells.numbers(table, name)
    if _are_mostly_words(parsed):
        return "multilabel" if _are_lists(set(cells.distinct(cells.categories(table, name)))) else "class"
    _refuse_lists_of_numbers(table, name)
    values = cells.checked_numbers(table, name, "Correct it or, if it is a class, set data.task=class.", parsed)
    return infer_task(values[:, None], table.file)


def _refuse_lists_of_numbers(table: Table, name: str) -> None:
    """Refuse a label such as `2,0` in a file that gives no other sign of decimal commas."""
    if table.file_format.decimal or not cells.has_comma(table.columns[name]):
        return
    texts = cells.texts(table, name)
    has_points = np.array([(mark.proven or mark.usual) == "." for mark in table.decimal_marks])
    is_list = cells.mask(pc.match_substring_regex(texts, r"^\d+(,\d+)+$"))
    has_thousands = cells.mask(pc.match_substring_regex(texts, cells.NUMBER["."]))
    is_doubtful = has_points[table.file_numbers] & is_list & ~has_thousands
    if is_doubtful.any():
        position = int(is_doubtful.argmax())
        raise table.error(
            position,
            f"the label {quoted(texts[position].as_py())} may be a list of labels, or a number with a decimal comma. "
            "For lists, set data.task=multilabel. For numbers, set data.task to regression or class.",
        )


def _are_lists(labels: set[str]) -> bool:
    """Whether labels are lists, as "a", "b" and "a|b" are. "Paris, France" is a class: its parts never stand alone."""
    lists = [_split_list(label) for label in labels]
    has_combination = any(len(items) > 1 and labels.intersection(items) for items in lists)
    return has_combination and len(set(chain.from_iterable(lists))) < len(labels)


def _split_list(cell: str) -> list[str]:
    """The items of a cell such as `a|b` or `['a', 'b']`."""
    items = (part.strip(" []'\"") for part in re.split("[|;,]", cell))
    return [item for item in items if item]


def _classes(tables: Sequence[Table], columns: list[list[str]], roles: ColumnRoles) -> Labels:
    """The labels of a classification, from one column of classes or from a one-hot column for each class."""
    train_columns = columns[0]
    is_one_hot = len(train_columns) > 1
    pairs = zip(tables, columns, strict=True)
    if is_one_hot:
        coded = [(train_columns, _hot_column(table, names)) for table, names in pairs]
    else:
        coded = [_encode(cells.categories(table, name, gaps=())) for table, (name,) in pairs]

    def order(names: list[str]) -> list[str]:
        return train_columns if is_one_hot and not roles.label_map else targets.numbers_in_order(names)

    if train_columns[0] in tables[0].categorical and roles.lookalikes == "refuse":
        roles = replace(roles, lookalikes="keep")  # the format itself lists them as different classes
    names, numbered = targets.number_classes(coded, roles, order, lambda table, row: tables[table].place(row))
    targets.require_two_classes(names, numbered[0], tables[0].file)
    return Labels("class", names, np.concatenate(numbered))


def _encode(texts: pa.Array) -> targets.Coded:
    """The different texts, and each row's position among them."""
    coded = texts.dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _hot_column(table: Table, names: list[str]) -> np.ndarray:
    """The position among the `names` of each row's single 1."""
    flags = _stack(_as_flags, table, names)
    if not (is_valid := targets.is_one_hot(flags)).all():
        raise table.error(
            is_valid.argmin(), f"as classes, the columns {listed(names)} need a single 1 among zeros. Check data.task."
        )
    return flags.argmax(axis=1)


def _label_lists(tables: Sequence[Table], columns: list[str], roles: ColumnRoles) -> Labels:
    """The labels of a multilabel task, from one column in each table that lists them."""
    coded = []
    rows_of_items = []
    for table, name in zip(tables, columns, strict=True):
        lists = _as_lists(table, name)
        coded.append(_encode(lists.flatten().cast(pa.large_string()).fill_null("")))
        rows_of_items.append(pc.list_parent_indices(lists).to_numpy())
    if not len(rows_of_items[0]):
        raise InputError(f"{tables[0].file}: the column '{columns[0]}' lists no labels. Check data.label.")
    names, numbered = targets.number_classes(
        coded, roles, targets.numbers_in_order, lambda table, item: tables[table].place(rows_of_items[table][item])
    )

    check_limit(sum(map(len, tables)) * len(names), "values", tables[0].file)
    flags = [np.zeros((len(table), len(names)), np.float32) for table in tables]
    for matrix, rows, items in zip(flags, rows_of_items, numbered, strict=True):
        is_kept = items >= 0
        matrix[rows[is_kept], items[is_kept]] = 1
    return Labels("multilabel", names, np.concatenate(flags), list_column=columns[0])


def _as_lists(table: Table, name: str) -> pa.Array:
    """The column as lists of labels. A cell is split before its items are respelled, or `2,0` would be the number 2."""
    if cells.is_list(table.columns[name].type):
        return table.columns[name]
    texts, codes = _encode(cells.texts(table, name))
    lists = [[] if text in cells.GAPS else list(map(cells.category_name, _split_list(text))) for text in texts]
    return pa.array(lists, pa.list_(pa.large_string())).take(codes)


def _as_flags(table: Table, name: str) -> np.ndarray:
    """1 for yes, 0 for no, and NaN for any other cell."""
    if cells.is_list(table.columns[name].type):
        return np.full(len(table), np.nan, np.float32)
    codes = cells.positions(pc.utf8_lower(cells.categories(table, name)), _YES + _NO)
    return np.where(codes < 0, np.nan, codes < len(_YES)).astype(np.float32)


def _checked_flags(table: Table, name: str) -> np.ndarray:
    flags = _as_flags(table, name)
    if (is_wrong := np.isnan(flags)).any():
        raise table.error(is_wrong.argmax(), f"the label '{name}' must be 0 or 1. Correct it, or check data.task.")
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
    return _stack(_regression_targets, public, label_columns(public, roles.label))


def read_ids(table: Table, name: object, key: str) -> pa.Array:
    """A column of ids as they are written, so that 007 and 7 differ, and NA can be a name. No cell may be empty."""
    column = table.find(name, key)
    ids = cells.texts(table, column)
    if (is_empty := cells.mask(pc.equal(ids, ""))).any():
        raise table.error(is_empty.argmax(), f"the column '{column}' ({key}) is empty. Fill it in, or remove the row.")
    return ids


def read_clients(tables: Sequence[Table], roles: ColumnRoles) -> dict[str, Any]:
    """The fields of a `Dataset` that give each row's client, group, split and index.

    Without a column of clients, the files are the clients.
    """
    train = tables[0]
    respelled: dict[str, str] = {}
    if roles.client is not None:
        names, respelled = _client_names(tables, roles)
        log.info("Column '%s': %d clients (%s).", train.lookup(roles.client), len(names), brief(names))
    else:
        names = tuple(sorted(set(train.clients or ())))
        if names:
            log.info("%s: the files are %d clients (%s).", train.file, len(names), listed(names))
    check_limit(len(names), "clients", train.file)

    sizes = [len(table) for table in tables]
    splits = ["train", *(table.split or "test" for table in tables[1:])]
    clients = [client_numbers(table, roles.client, names, respelled) for table in tables]
    fields = per_row_fields(sizes, splits, clients, names)
    if roles.group is not None:
        fields["group"] = _group_numbers(tables, roles)
    return fields | {"indices": indices_of(tables), "rows_in_files": train.rows_in_files}


def _client_names(tables: Sequence[Table], roles: ColumnRoles) -> tuple[tuple[str, ...], dict[str, str]]:
    """The clients in the training table's column, and the one spelling of any ids that `data.lookalikes` merges."""
    in_training = cells.distinct(read_ids(tables[0], roles.client, "data.client"))
    all_ids = list(in_training)
    for table in tables[1:]:
        if table.split != "server" and (column := table.lookup(roles.client)):
            all_ids += cells.distinct(cells.texts(table, column))
    respelled = targets.spellings(all_ids, roles, "clients", tables[0].file)
    return tuple(sorted({respelled.get(name, name) for name in in_training})), respelled


def _group_numbers(tables: Sequence[Table], roles: ColumnRoles) -> np.ndarray:
    ids = pa.concat_arrays([read_ids(table, roles.group, "data.group") for table in tables])
    if roles.lookalikes != "keep":  # P7 and p7, or 7 and 7.0. To join two groups can leak nothing.
        ids = pc.replace_substring_regex(pc.utf8_lower(ids), r"\s|\.0*$", "")
    numbers = ids.dictionary_encode().indices.to_numpy().astype(np.int64)
    log.info("Column '%s': %d groups, whose rows stay together.", roles.group, numbers.max() + 1)
    return numbers


def client_numbers(
    table: Table, client: object, names: Sequence[str], respelled: Mapping[str, str] | None = None
) -> np.ndarray | None:
    """Each row's position in `names`, or -1; None if the table names no clients.

    `client` is `data.client`. Without it, a row belongs to its file's client. `respelled` replaces some ids.
    """
    ids: Sequence[str]
    if client is not None and (column := table.lookup(client)) is not None:
        ids, codes = _encode(cells.texts(table, column))
    elif client is None and table.clients is not None:
        ids = table.clients
        codes = table.file_numbers
    else:
        return None
    if respelled:
        ids = [respelled.get(name, name) for name in ids]
    return cells.positions(pa.array(ids, pa.large_string()), names)[codes]


def doubt_about(tables: Sequence[Table], roles: ColumnRoles, labels: Labels | None) -> Doubt | None:
    """The `Dataset.doubt` of texts or images, whose table may have a column of patients that nothing uses."""
    if labels is None:
        return None
    train = tables[0]
    used = {train.lookup(name) for name in roles.names}
    ids = {name: column for name, column in train.columns.items() if is_named_as_id(name) and name not in used}
    tables = [replace(train, columns=ids), *tables[1:]]
    return lambda rows: undeclared_group(tables, rows, labels.values, numbers={}, inputs=(), settled=())
