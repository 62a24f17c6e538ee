"""The input columns of a table: which are numbers and which categories, and how they become one matrix."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fl_experiments.data.contents import Contents, of_columns
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, listed
from fl_experiments.data.files.reading import existing
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.files.tables.ids import is_named_as_id, is_running_number, undeclared_group
from fl_experiments.data.files.tables.table import Table, as_names, lookalikes
from fl_experiments.data.keys import ColumnChoices, ColumnRoles
from fl_experiments.data.private import not_private
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

ROWS_FOR_THREADS = 5000
"""Shorter columns are parsed faster than they are handed to a thread."""
MANY_CATEGORIES = 100
Column = dict[str, Any]
"""How one column is encoded, as JSON: `name`, then `categories`, or `mean`, `shift` and `scale`."""
Saved = dict[str, Any]
"""How all columns are encoded, as JSON. It becomes part of `Spec.encoding`."""


class InputColumns:
    """The input columns of a training table and any test table, typed but not yet fitted."""

    def __init__(self, tables: Sequence[Table], roles: ColumnRoles, choices: ColumnChoices, *others: str) -> None:
        """`others` are columns that are no inputs, beside those of `roles`."""
        self.scale = choices.scale
        self.file = tables[0].file
        self.file_format = tables[0].file_format
        self.client = None if roles.client is None else tables[0].find(roles.client, "data.client")
        reserved = [*others, *(tables[0].find(name, "data.label") for name in roles.names)]
        chosen, dropped, numeric, categorical = (
            [tables[0].find(name, f"data.{key}") for name in as_names(getattr(choices, key))]
            for key in ("columns", "drop", "numeric", "categorical")
        )
        if both := sorted(set(numeric) & set(categorical)):
            raise InputError(f"The column '{both[0]}' is in data.numeric and data.categorical. Remove it from one.")
        if both := [name for name in chosen if name in reserved]:
            raise InputError(f"data.columns: '{both[0]}' is the label, client, group or sequence column. Remove it.")
        self.table = tables[0]
        self.reserved = {*reserved}
        self.declared = {*numeric, *categorical}
        self.tables = tables
        self.named = {*chosen, *self.declared}
        self.columns: list[Column] = []
        self.values: list[Any] = []
        inputs = []
        no_inputs = {*reserved, *dropped}
        for whole in dict.fromkeys(chosen or tables[0].columns):
            if whole in no_inputs:
                continue
            parts = [unpack(table, whole) for table in tables]
            as_categories = whole in categorical or (whole in tables[0].categorical and whole not in numeric)
            names = parts[0].columns if cells.is_list(tables[0].columns[whole].type) else [whole]
            inputs += [(parts, name, whole, as_categories) for name in names]
        with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow parses without Python's lock.
            each_of = pool.map if len(tables[0]) > ROWS_FOR_THREADS else map
            parsed = each_of(lambda each: None if each[3] else cells.numbers(each[0][0], each[1]), inputs)
            for (parts, name, whole, _), numbers in zip(inputs, parsed, strict=True):
                self._add(parts, {"name": name, "within": whole}, whole in numeric, numbers)
        if not self.columns:
            raise InputError(
                f"{self.file}: no column is left as an input. Check data.columns, data.drop and any warning."
            )
        self._announce()
        self.public = None if choices.fit_path is None else self._read_public(choices.fit_path)
        """A table on which to fit, in place of the training rows."""
        for table in tables:
            table.name_unused_columns([column["within"] for column in self.columns], reserved)

    def _read_public(self, path: str) -> Table:
        wanted = [column["within"] for column in self.columns]
        return read_table(existing(path, "data.fit_path"), self.file_format, wanted)

    @cached_property
    def _sites(self) -> np.ndarray | None:
        """Each training row's client, or else its file."""
        if self.client is None:
            return self.table.origin
        return cells.texts(self.table, self.client).dictionary_encode().indices.to_numpy()

    def _add(self, tables: Sequence[Table], column: Column, numeric: bool, parsed: Any) -> None:
        """`parsed` is the training column as `cells.numbers` gives it, or None if it is to hold categories."""
        name = column["name"]
        train = tables[0]
        categorical = parsed is None
        if not categorical:
            values, stray = parsed
            count = int((~np.isnan(values)).sum())
            if not count and not stray.any():
                log.warning("%s: the column '%s' is empty, and is left out.", self.file, name)
                return
            if name not in self.named and not stray.any() and is_running_number(name, values, self._sites):
                log.warning(
                    "%s: the column '%s' is left out: it numbers the rows. To keep it, add it to data.numeric.",
                    *(self.file, name),
                )
                if not is_named_as_id(name):  # an id may still repeat for a few patients
                    self.reserved.add(name)
                return
            if numeric or count >= stray.sum():
                if numeric and stray.any():
                    log.warning("%s: %d words in the column '%s' are read as gaps.", self.file, stray.sum(), name)
                column["words_are_gaps"] = numeric
                parts = [read_column(table, column, parsed if table is train else None) for table in tables]
                self.columns.append(column)
                self.values.append(np.concatenate(parts) if len(parts) > 1 else parts[0])
                return
        kinds = len(pc.unique(cells.texts(train, name)))
        if not categorical and kinds > max(20, len(train) / 2):
            log.warning(
                "%s: the column '%s' is left out: most rows have their own text in it, such as %s. "
                "To keep it as categories, add it to data.categorical. To learn from the texts, set data.text=%s, "
                "with data=text or data=hf.",
                *(self.file, name, brief(cells.texts(train, name)[:2].to_pylist()), name),
            )
            return
        check_limit(kinds, "categories", f"{self.file}, column '{name}'", "Leave the column out with data.drop.")
        if not categorical and kinds > MANY_CATEGORIES:
            log.warning(
                "%s: the column '%s' becomes %d inputs, one for each text. Add dates and ids to data.drop.",
                *(self.file, name, kinds),
            )
        self.columns.append(column | {"categories": []})
        self.values.append(pa.concat_arrays([read_column(table, self.columns[-1]) for table in tables]))

    def _announce(self) -> None:
        numeric: dict[str, int] = {}
        for column, values in zip(self.columns, self.values, strict=True):
            if "categories" in column:
                found = cells.distinct(values)
                log.info("Column '%s': %d categories, one-hot (%s).", column["name"], len(found), brief(found))
                if alike := lookalikes(found):
                    log.warning("%s: categories that look alike are kept apart: %s.", self.file, brief(alike))
            else:
                numeric[column["within"]] = numeric.get(column["within"], 0) + int(np.isnan(values).sum())
        if numeric:
            listed = ", ".join(f"{name} ({gaps:,} gaps)" if gaps else name for name, gaps in [*numeric.items()][:100])
            listed += f" and {len(numeric) - 100:,} more" if len(numeric) > 100 else ""
            log.info("Numeric columns (scale: %s; gaps take the training mean): %s.", self.scale, listed)

    def contents(self) -> Contents:
        """The hashes of the rows' inputs, before any scaling."""
        return of_columns([_comparable(values) for values in self.values])

    def doubt(self, rows: np.ndarray, labels: np.ndarray) -> str | None:
        """The message about a column that seems to name patients or the like, judged by these rows; or None."""
        pairs = zip(self.columns, self.values, strict=True)
        numbers = {column["name"]: values for column, values in pairs if "categories" not in column}
        inputs = {column["name"] for column in self.columns}
        settled = self.reserved | self.declared
        return undeclared_group(self.tables, rows, labels, numbers, inputs, settled)

    def fingerprint_parts(self) -> list[Any]:
        """What `fingerprint` needs to tell these columns from any others."""
        parts: list[Any] = [self.scale] if self.public is None else [self.scale, repr(self._fitted_in_public)]
        for values in self.values:
            if not isinstance(values, np.ndarray):
                parts.append(repr(known := cells.distinct(values)))
                values = cells.positions(values, known)
            parts.append(values := values + 0.0)  # Zero and NaN each have several bit patterns.
            values[np.isnan(values)] = np.inf
        return parts

    def encode(self, train: np.ndarray, client: np.ndarray, per_row: dict[str, Any]) -> tuple[torch.Tensor, Saved]:
        """Rows × inputs, fitted on the rows `train`, and what a model must save to encode new rows alike.

        `client` is each row's client after the split, and `per_row` the file's own clients, from `read_clients`.
        """
        if self.public is not None:
            if not len(train):
                self._require_other_rows_in_public()
            fitted = self._fitted_in_public
        else:
            if not len(train):
                self._require_nothing_to_fit()
            owners = client[train] if self.scale == "client" else None
            pairs = zip(self.columns, self.values, strict=True)
            fitted = [self._fitted(column, values.take(train), owners) for column, values in pairs]
        # A new file can name only the file's own clients. After another partition it gets the pooled moments.
        named = self.scale == "client" and self.client and np.array_equal(client[train], per_row["client"][train])
        saved = {"columns": fitted, "client": self.client, "clients": list(per_row["client_names"]) if named else []}
        return to_matrix(fitted, self.values, client, self.file), saved | {"layout": asdict(self.file_format)}

    def _fitted(self, column: Column, values: Any, client: np.ndarray | None) -> Column:
        if "categories" in column:
            return column | {"categories": cells.distinct(values)}
        mean, spread = moments(values, client)
        shift, scale = ([0.0], [1.0]) if self.scale == "none" else (mean, spread)
        return column | {"mean": mean, "shift": shift, "scale": scale}

    @cached_property
    def _fitted_in_public(self) -> list[Column]:
        assert self.public is not None
        if self.scale == "client":
            raise InputError("data.fit_path gives one scale for all clients. Remove it, or data.scale=client.")
        found = read_columns(self.public, self.columns)
        return [self._fitted(column, values, None) for column, values in zip(self.columns, found, strict=True)]

    def _require_other_rows_in_public(self) -> None:
        """Under privacy, refuse a `data.fit_path` that is the data itself, or has its rows beyond chance."""
        assert self.public is not None
        own = self.contents()
        public = of_columns([*map(_comparable, read_columns(self.public, self.columns))])
        private = sum(len(table) for table in self.tables if table.split != "server")  # the server's rows come last
        is_copy = np.isin(public.hashes, own.hashes[:private])
        is_detailed = own.bits[0] > math.log2(len(own.bits) * len(public.bits)) + 10
        if self.public.file == self.file or (is_copy.any() and is_detailed) or (is_copy.all() and len(is_copy) > 50):
            raise InputError(
                f"data.fit_path={self.public.file} holds rows of the private data, so ε would not cover the scales and "
                "categories in config.json. Name a table of public or invented rows. If the data needs no protection, "
                "set data.public=true."
            )

    def _require_nothing_to_fit(self) -> None:
        """A private run has no rows to fit on. Unscaled numbers do without, and their gaps are then 0."""
        public = "Set data.fit_path to a public table with the same columns; a few invented rows will do"
        if named := [column["name"] for column in self.columns if "categories" in column]:
            raise not_private(f"the categories in {listed(named)}", f"{public}, if they hold every category")
        if self.scale != "none":
            raise not_private("the columns' means and deviations", f"{public}. Or set data.scale=none")


def _comparable(values: Any) -> np.ndarray:
    """A column as 64-bit numbers that are equal where its cells are, in this table and in any other."""
    if isinstance(values, np.ndarray):
        with np.errstate(over="ignore"):  # A copy may have been saved as float32.
            values = values.astype(np.float32)
        return np.where(np.isnan(values), np.inf, values + 0.0).astype(float)  # Zero and NaN have several bit patterns.
    coded = values.dictionary_encode()
    return pd.util.hash_array(np.array(coded.dictionary.to_pylist(), object))[coded.indices.to_numpy()]


def read_columns(table: Table, columns: Sequence[Column]) -> list[Any]:
    """The cells of another table, in the columns that training reads and as it reads them."""
    unpacked = {name: unpack(table, name) for name in dict.fromkeys(column["within"] for column in columns)}
    return [read_column(unpacked[column["within"]], column) for column in columns]


def named_columns(choices: ColumnChoices) -> list[str]:
    """The columns that the user named as inputs or dropped."""
    keys = (choices.columns, choices.drop, choices.numeric, choices.categorical)
    return [name for names in keys for name in as_names(names)]


def moments(values: np.ndarray, client: np.ndarray | None = None) -> tuple[list[float], list[float]]:
    """Means and standard deviations: pooled, then each client's. One with too few values gets the pooled ones."""
    known = ~np.isnan(values)
    values = values[known]
    mean = float(values.mean()) if len(values) else 0.0
    spread = float(values.std()) if len(values) and np.ptp(values) > 0 else 1.0
    if client is None or not len(values):
        return [mean], [spread]
    group = client[known] + 1
    count = np.bincount(group)
    means = np.where(count, np.bincount(group, values) / count.clip(1), mean)
    spreads = np.sqrt(np.bincount(group, (values - means[group]) ** 2) / count.clip(1))
    return [mean, *means[1:].tolist()], [spread, *np.where(spreads > 1e-9 * spread, spreads, spread)[1:].tolist()]


def unpack(table: Table, name: str) -> Table:
    """The table as it is or, if that column holds lists, a table with a column for each position in them."""
    found = table.find(name, "an input of training")
    column = table.columns[found]
    if not cells.is_list(column.type):
        return table
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (uneven := lengths != lengths[0]).any():
        raise table.error(
            uneven.argmax(),
            f"the list in '{found}' has {lengths[uneven.argmax()]} items, but the first has {lengths[0]}. "
            "Make them agree, or leave the column out with data.drop.",
        )
    check_limit(lengths[0], "columns", table.file)
    return replace(table, columns={f"{name}[{at}]": pc.list_element(column, at) for at in range(lengths[0])})


def read_column(table: Table, column: Column, parsed: Any = None) -> Any:
    """The column's cells as categories or as numbers. `parsed` is the result of `cells.numbers`, if at hand."""
    name = table.find(column["name"], "an input of training")
    if "categories" in column:
        return cells.categories(table, name)
    fix = f"Correct it, or add '{name}' to data.numeric (words become gaps), data.categorical or data.drop."
    return cells.checked_numbers(table, name, None if column["words_are_gaps"] else fix, parsed)


def to_matrix(columns: Sequence[Column], values: Sequence[Any], client: np.ndarray, place: str) -> torch.Tensor:
    """Rows × inputs, as float32. A category that training did not see is all zeros."""
    widths = [len(column["categories"]) if "categories" in column else 1 for column in columns]
    check_limit(len(client) * sum(widths), "values", place, "Leave out columns of many categories with data.drop.")
    matrix = np.zeros((len(client), sum(widths)), np.float32)
    for column, given, start in zip(columns, values, np.cumsum(widths) - widths, strict=True):
        if "categories" in column:
            codes = cells.positions(given, column["categories"])
            matrix[codes >= 0, start + codes[codes >= 0]] = 1
        else:
            group = np.where(client + 1 < len(column["mean"]), client + 1, 0) if len(column["mean"]) > 1 else 0
            mean, shift, scale = (np.array(column[key])[group] for key in ("mean", "shift", "scale"))
            filled = np.where(np.isnan(given), mean, given)
            matrix[:, start] = np.divide(np.subtract(filled, shift, out=filled), scale, out=filled)
    return torch.from_numpy(matrix)
