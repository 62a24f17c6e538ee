"""The input columns of a table: which are numbers and which categories, and how they become one matrix."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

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
"""A column that becomes more inputs than this gives a warning."""
Column = dict[str, Any]
"""How one input column is encoded, as JSON.

It has its `name`, and in `within` that of the file's column, which differs for an item of a list. Then come either
`categories`, or `words_are_gaps`, `mean`, `shift` and `scale`.
"""
Saved = dict[str, Any]
"""How all columns are encoded, as JSON. It becomes part of `Spec.encoding`."""


class _Candidate(NamedTuple):
    """A column that may become an input. A column of lists gives one for each position, all `within` it."""

    name: str
    within: str
    tables: list[Table]
    is_categorical: bool
    """Whether the user or the file's format says so."""

    def parse(self) -> cells.Numbers | None:
        """The training cells as numbers, unless they are declared to be categories."""
        return None if self.is_categorical else cells.numbers(self.tables[0], self.name)


class InputColumns:
    """The input columns of a training table and any other tables, typed but not yet fitted.

    Attributes:
        columns: What is known about each input column before fitting.
        values: The cells of each, of all tables end to end: a NumPy array of numbers, or an Arrow array of categories.
        public: The table of `data.fit_path`, on which to fit in place of the training rows; or None.
    """

    def __init__(self, tables: Sequence[Table], roles: ColumnRoles, choices: ColumnChoices, *others: str) -> None:
        """`others` are columns that are no inputs, beside those of `roles`."""
        train = tables[0]
        self.tables = tables
        self.scale = choices.scale
        self.file = train.file
        self.client = None if roles.client is None else train.find(roles.client, "data.client")
        reserved = [*others, *(train.find(name, "data.label") for name in roles.names)]
        chosen, dropped, numeric, categorical = (
            [train.find(name, f"data.{key}") for name in as_names(getattr(choices, key))]
            for key in ("columns", "drop", "numeric", "categorical")
        )
        if both := sorted(set(numeric) & set(categorical)):
            raise InputError(f"The column '{both[0]}' is in data.numeric and data.categorical. Remove it from one.")
        if both := [name for name in chosen if name in reserved]:
            raise InputError(f"data.columns: '{both[0]}' is the label, client, group or sequence column. Remove it.")
        self._named_as_inputs = {*chosen, *numeric, *categorical}
        self._settled = {*reserved, *numeric, *categorical}
        """The columns that are not suspected of naming subjects."""

        self.columns: list[Column] = []
        self.values: list[Any] = []
        no_inputs = {*reserved, *dropped}
        names = [name for name in dict.fromkeys(chosen or train.columns) if name not in no_inputs]
        self._add_all(names, set(numeric), set(categorical) | (train.categorical - set(numeric)))
        if not self.columns:
            raise InputError(
                f"{self.file}: no column is left as an input. Check data.columns, data.drop and any warning."
            )

        used = [column["within"] for column in self.columns]
        self.public: Table | None = None
        if choices.fit_path is not None:
            fit_path = existing(choices.fit_path, "data.fit_path")
            self.public = read_table(fit_path, train.file_format, used, roles.possible_lists)
        self._log_columns()
        for table in tables:
            table.name_unused_columns(used, reserved)

    def _add_all(self, names: list[str], numeric: set[str], categorical: set[str]) -> None:
        train = self.tables[0]
        candidates = []
        for within in names:
            tables = [_unpack_lists(table, within) for table in self.tables]
            items = list(tables[0].columns) if cells.is_list(train.columns[within].type) else [within]
            candidates += [_Candidate(name, within, tables, within in categorical) for name in items]

        with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow parses without Python's lock.
            map_columns: Any = pool.map if len(train) > ROWS_FOR_THREADS else map
            for candidate, parsed in zip(candidates, map_columns(_Candidate.parse, candidates), strict=True):
                self._add(candidate, parsed, is_numeric=candidate.within in numeric)

    def _add(self, candidate: _Candidate, parsed: cells.Numbers | None, is_numeric: bool) -> None:
        """Add the column as numbers or as categories, or leave it out. `is_numeric` is the user's word."""
        if parsed is None:
            self._add_categories(candidate)
            return
        name = candidate.name
        values, is_word = parsed
        number_count = int((~np.isnan(values)).sum())
        word_count = int(is_word.sum())
        if not number_count and not word_count:
            log.warning("%s: the column '%s' is empty, and is left out.", self.file, name)
        elif not word_count and name not in self._named_as_inputs and is_running_number(name, values, self._sites):
            log.warning(
                "%s: the column '%s' is left out: it numbers the rows. If it is a measurement, add it to data.numeric.",
                self.file,
                name,
            )
            if not is_named_as_id(name):  # an id may still repeat for a few patients
                self._settled.add(name)
        elif is_numeric or number_count >= word_count:
            if is_numeric and word_count:
                log.warning("%s: %d words in the column '%s' are read as gaps.", self.file, word_count, name)
            self._add_numbers(candidate, parsed, words_are_gaps=is_numeric)
        else:
            self._add_categories(candidate)

    @cached_property
    def _sites(self) -> np.ndarray | None:
        """Each training row's client, or else its file."""
        if self.client is None:
            return self.tables[0].origin
        return cells.texts(self.tables[0], self.client).dictionary_encode().indices.to_numpy()

    def _add_numbers(self, candidate: _Candidate, parsed: cells.Numbers, words_are_gaps: bool) -> None:
        column = {"name": candidate.name, "within": candidate.within, "words_are_gaps": words_are_gaps}
        train, *others = candidate.tables
        pieces = [_read_column(train, column, parsed), *(_read_column(table, column) for table in others)]
        self.columns.append(column)
        self.values.append(np.concatenate(pieces) if others else pieces[0])

    def _add_categories(self, candidate: _Candidate) -> None:
        """Add the column as categories, unless it is undeclared and most rows have their own."""
        name = candidate.name
        texts = cells.texts(candidate.tables[0], name)
        count = len(pc.unique(texts))
        if not candidate.is_categorical and count > max(20, len(texts) / 2):
            log.warning(
                "%s: the column '%s' is left out: most rows have their own text in it, such as %s. "
                "To keep it as categories, add it to data.categorical. To learn from the texts, set data.text=%s, "
                "with data=text or data=hf.",
                self.file,
                name,
                brief(texts[:2].to_pylist()),
                name,
            )
            return
        check_limit(count, "categories", f"{self.file}, column '{name}'", "Leave the column out with data.drop.")
        if not candidate.is_categorical and count > MANY_CATEGORIES:
            log.warning(
                "%s: the column '%s' becomes %d inputs, one for each text. Add dates and ids to data.drop.",
                self.file,
                name,
                count,
            )
        column = {"name": name, "within": candidate.within, "categories": []}
        self.columns.append(column)
        self.values.append(pa.concat_arrays([_read_column(table, column) for table in candidate.tables]))

    def _log_columns(self) -> None:
        gaps = Counter[str]()
        for position, (column, values) in enumerate(zip(self.columns, self.values, strict=True)):
            if "categories" in column:
                categories = cells.distinct(values)
                if self.public is not None:
                    categories = self._fitted_on_public[position]["categories"]
                    self._warn_of_other_categories(column["name"], values, categories)
                log.info(
                    "Column '%s': %d categories, one-hot (%s).", column["name"], len(categories), brief(categories)
                )
                if alike := lookalikes(categories):
                    log.warning("%s: categories that look alike are kept apart: %s.", self.file, brief(alike))
            else:
                gaps[column["within"]] += int(np.isnan(values).sum())
        if gaps:
            numeric = [f"{name} ({count:,} gaps)" if count else name for name, count in gaps.items()]
            shown = ", ".join(numeric[:100])
            if len(numeric) > 100:
                shown += f" and {len(numeric) - 100:,} more"
            log.info("Numeric columns (scale: %s; gaps take the training mean): %s.", self.scale, shown)

    def _warn_of_other_categories(self, name: str, values: Any, public: list[str]) -> None:
        if count := int((cells.positions(values, public) < 0).sum()):
            log.warning(
                "%d cells of the column '%s' become all zeros, since data.fit_path lacks their category. "
                "Add each to that table, also the empty cell if values are missing.",
                count,
                name,
            )

    def contents(self) -> Contents:
        """The hashes of the rows' inputs, before any scaling."""
        return of_columns([_comparable(values) for values in self.values])

    def doubt(self, rows: np.ndarray, labels: np.ndarray) -> str | None:
        """The message about a column that seems to name patients or the like, judged by these rows; or None."""
        pairs = zip(self.columns, self.values, strict=True)
        numbers = {column["name"]: values for column, values in pairs if "categories" not in column}
        inputs = {column["name"] for column in self.columns}
        return undeclared_group(self.tables, rows, labels, numbers, inputs, self._settled)

    def fingerprint_parts(self) -> list[Any]:
        """What `fingerprint` needs to tell these columns from any others."""
        parts: list[Any] = [self.scale]
        if self.public is not None:
            parts.append(repr(self._fitted_on_public))
        for values in self.values:
            if not isinstance(values, np.ndarray):
                categories = cells.distinct(values)
                parts.append(repr(categories))
                values = cells.positions(values, categories)
            parts.append(_with_unique_bits(values))
        return parts

    def encode(self, train: np.ndarray, client: np.ndarray, per_row: dict[str, Any]) -> tuple[torch.Tensor, Saved]:
        """Rows × inputs, fitted on the rows `train`, and what a model must save to encode new rows alike.

        `client` is each row's client after the split, and `per_row` the file's own clients, from `read_clients`.
        A private run gives no rows in `train`.
        """
        if self.public is not None:
            if not len(train):
                self._refuse_private_rows_in_public()
            fitted = self._fitted_on_public
        else:
            if not len(train):
                self._require_nothing_to_fit()
            clients = client[train] if self.scale == "client" else None
            pairs = zip(self.columns, self.values, strict=True)
            fitted = [self._fit(column, values.take(train), clients) for column, values in pairs]
        matrix = to_matrix(fitted, self.values, client, self.file)

        # A new file can name only the file's own clients. After another partition it gets the pooled moments.
        client_names = []
        if self.scale == "client" and self.client and np.array_equal(client[train], per_row["client"][train]):
            client_names = list(per_row["client_names"])
        layout = asdict(self.tables[0].file_format)
        return matrix, {"columns": fitted, "client": self.client, "clients": client_names, "layout": layout}

    def _fit(self, column: Column, values: Any, client: np.ndarray | None) -> Column:
        if "categories" in column:
            return column | {"categories": cells.distinct(values)}
        mean, deviation = _moments(values, client)
        if self.scale == "none":
            return column | {"mean": mean, "shift": [0.0], "scale": [1.0]}
        return column | {"mean": mean, "shift": mean, "scale": deviation}

    @cached_property
    def _fitted_on_public(self) -> list[Column]:
        assert self.public is not None
        if self.scale == "client":
            raise InputError("data.fit_path gives one scale for all clients. Remove it, or data.scale=client.")
        pairs = zip(self.columns, read_columns(self.public, self.columns), strict=True)
        return [self._fit(column, values, None) for column, values in pairs]

    def _refuse_private_rows_in_public(self) -> None:
        """Under privacy, refuse a `data.fit_path` that is the data itself, or has its rows beyond chance."""
        assert self.public is not None
        data = self.contents()
        public = of_columns([_comparable(values) for values in read_columns(self.public, self.columns)])
        private_rows = sum(len(table) for table in self.tables if table.split != "server")  # the server's come last
        is_copy = np.isin(public.hashes, data.hashes[:private_rows])
        is_detailed = data.bits[0] > math.log2(len(data.bits) * len(public.bits)) + 10
        is_beyond_chance = (is_copy.any() and is_detailed) or (is_copy.all() and len(is_copy) > 50)
        if self.public.file == self.file or is_beyond_chance:
            raise InputError(
                f"data.fit_path={self.public.file} holds rows of the private data, so ε would not cover the scales and "
                "categories in config.json. Name a table of public or invented rows. If the data needs no protection, "
                "set data.public=true."
            )

    def _require_nothing_to_fit(self) -> None:
        """A private run has no rows to fit on. Unscaled numbers do without, and their gaps are then 0."""
        advice = "Set data.fit_path to a public table with the same columns; a few invented rows will do"
        if categorical := [column["name"] for column in self.columns if "categories" in column]:
            raise not_private(f"the categories in {listed(categorical)}", f"{advice}, if they hold every category")
        if self.scale != "none":
            raise not_private(
                "the columns' means and deviations", f"{advice}. Or, if they are scaled, set data.scale=none"
            )


def _with_unique_bits(values: np.ndarray) -> np.ndarray:
    """A copy as floats that can be hashed. Zero and NaN each have several bit patterns, and here get one."""
    values = values + 0.0  # -0.0 becomes 0.0
    values[np.isnan(values)] = np.inf
    return values


def _comparable(values: Any) -> np.ndarray:
    """A column as 64-bit numbers that are equal where its cells are, in this table and in any other."""
    if isinstance(values, np.ndarray):
        with np.errstate(over="ignore"):  # A copy may have been saved as float32.
            values = values.astype(np.float32)
        return _with_unique_bits(values).astype(float)
    coded = values.dictionary_encode()
    return pd.util.hash_array(np.array(coded.dictionary.to_pylist(), object))[coded.indices.to_numpy()]


def read_columns(table: Table, columns: Sequence[Column]) -> list[Any]:
    """The cells of another table, in the columns that training reads and as it reads them."""
    unpacked = {name: _unpack_lists(table, name) for name in dict.fromkeys(column["within"] for column in columns)}
    return [_read_column(unpacked[column["within"]], column) for column in columns]


def named_columns(choices: ColumnChoices) -> list[str]:
    """The columns that the user named as inputs or dropped."""
    keys = (choices.columns, choices.drop, choices.numeric, choices.categorical)
    return [name for names in keys for name in as_names(names)]


def _moments(values: np.ndarray, client: np.ndarray | None) -> tuple[list[float], list[float]]:
    """Means and standard deviations: pooled, then each client's. One with too few values gets the pooled ones."""
    is_known = ~np.isnan(values)
    values = values[is_known]
    if not len(values):
        return [0.0], [1.0]
    mean = float(values.mean())
    deviation = float(values.std()) if np.ptp(values) > 0 else 1.0
    if client is None:
        return [mean], [deviation]

    group = client[is_known] + 1  # Group 0 holds the rows without a client.
    count = np.bincount(group)
    means = np.where(count, np.bincount(group, values) / count.clip(1), mean)
    deviations = np.sqrt(np.bincount(group, (values - means[group]) ** 2) / count.clip(1))
    deviations = np.where(deviations > 1e-9 * deviation, deviations, deviation)
    return [mean, *means[1:].tolist()], [deviation, *deviations[1:].tolist()]


def _unpack_lists(table: Table, name: str) -> Table:
    """The table as it is or, if that column holds lists, a table with a column for each position in them."""
    spelling = table.find(name, "an input of training")
    column = table.columns[spelling]
    if not cells.is_list(column.type):
        return table
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (is_uneven := lengths != lengths[0]).any():
        raise table.error(
            is_uneven.argmax(),
            f"the list in '{spelling}' has {lengths[is_uneven.argmax()]} items, but the first has {lengths[0]}. "
            "Make them agree, or leave the column out with data.drop.",
        )
    check_limit(lengths[0], "columns", table.file)
    return replace(table, columns={f"{name}[{item}]": pc.list_element(column, item) for item in range(lengths[0])})


def _read_column(table: Table, column: Column, parsed: cells.Numbers | None = None) -> Any:
    """The column's cells as categories or as numbers. `parsed` is the result of `cells.numbers`, if at hand."""
    name = table.find(column["name"], "an input of training")
    if "categories" in column:
        return cells.categories(table, name)
    fix = f"Correct it, or add '{name}' to data.numeric (words become gaps), data.categorical or data.drop."
    return cells.checked_numbers(table, name, None if column["words_are_gaps"] else fix, parsed)


def to_matrix(columns: Sequence[Column], values: Sequence[Any], client: np.ndarray, place: str) -> torch.Tensor:
    """Rows × inputs, as float32, from fitted columns and their cells. An unknown category is all zeros.

    `client` is each row's client, or -1, and `place` names the data in a message.
    """
    widths = [len(column["categories"]) if "categories" in column else 1 for column in columns]
    check_limit(len(client) * sum(widths), "values", place, "Leave out columns of many categories with data.drop.")
    matrix = np.zeros((len(client), sum(widths)), np.float32)
    starts = np.cumsum(widths) - widths
    for column, column_values, start in zip(columns, values, starts, strict=True):
        if "categories" in column:
            codes = cells.positions(column_values, column["categories"])
            is_known = codes >= 0
            matrix[is_known, start + codes[is_known]] = 1
        else:
            matrix[:, start] = _standardise(column, column_values, client)
    return torch.from_numpy(matrix)


def _standardise(column: Column, values: np.ndarray, client: np.ndarray) -> np.ndarray:
    """Fill the gaps and scale, with the moments of each row's client if it has any, and else the pooled ones."""
    groups = len(column["mean"])
    group = np.where(client + 1 < groups, client + 1, 0) if groups > 1 else 0
    scaled = np.where(np.isnan(values), np.array(column["mean"])[group], values)
    scaled -= np.array(column["shift"])[group]
    scaled /= np.array(column["scale"])[group]
    return scaled
