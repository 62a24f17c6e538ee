"""A table as it was read, before any column is given a meaning."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import listed, unless_hidden
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError, suggest

log = logging.getLogger(__name__)


class DecimalMark(NamedTuple):
    """What is known about one file's decimal mark. Each mark is "." or ",", or "" if it is not known."""

    usual: str = "."
    """The mark that such a file can be taken to have."""
    proven: str = ""
    """The mark that its cells prove."""
    is_typed: bool = True
    """Whether the format stores numbers as such, so that they have points whatever its texts prove."""

    @property
    def likely(self) -> str:
        """The mark to assume for a column of bare numbers, such as 1.234."""
        return "." if self.is_typed else self.proven or self.usual


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of cells. `file` says in messages where they came from."""

    file: str
    columns: dict[str, pa.Array]
    rows: np.ndarray
    """The number of each row in the file, as a spreadsheet would show it."""
    file_format: FileFormat = FileFormat()  # noqa: RUF009 (it is frozen)
    """What the user set about the file. It is saved with a model, to read new files in the same way."""
    decimal_marks: tuple[DecimalMark, ...] = (DecimalMark(),)
    """One for each file, since sites differ in how they write numbers."""
    split: str | None = None
    """train, val, test or server. Without one, the first table of a source trains and any other is for testing."""
    files: Sequence[str] = ()
    """If the rows come from several files, their names. `origin` then holds each row's position among them."""
    origin: np.ndarray | None = None
    clients: Sequence[str] | None = None
    """The client of each of `files`, for data that has no client column."""
    label: str | None = None
    """The label's column, if the file's format says which it is."""
    categorical: frozenset[str] = frozenset()
    """The columns that the file's format declares to hold categories."""
    is_sparse: bool = False
    """Whether the file's format leaves out zeros, so that a column which it lacks is 0."""
    indices: np.ndarray | None = None
    """Each row's index from 0 among all rows of the source's files, also those that are skipped or marked."""
    rows_in_files: int = 0
    """How many rows the source's files have in all."""
    totals: frozenset[str] = frozenset()
    """The `place` of each row that starts with a word such as Total."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def file_numbers(self) -> np.ndarray:
        """`origin`, or zeros if all rows come from one file."""
        return np.zeros(len(self), np.int64) if self.origin is None else self.origin

    def lookup(self, name: object) -> str | None:
        """The column of that name. Letter case, spaces and underscores matter only where they tell two apart."""
        if str(name) in self.columns:
            return str(name)
        matches = [column for column in self.columns if name_key(column) == name_key(name)]
        if len(matches) > 1:
            raise InputError(f"{self.file}: '{name}' could be any of the columns {matches}. Spell one exactly.")
        return matches[0] if matches else None

    def find(self, name: object, key: str) -> str:
        """Like `lookup`, but a missing column is refused. `key` is the config key that named it."""
        if name is None:
            names = unless_hidden(", ".join([*self.columns][:30])[:2000])  # a wrong header holds cells
            raise InputError(f"{key} is not set. It names a column of {self.file}: {names}.")
        if (column := self.lookup(name)) is None:
            raise InputError(f"{self.file} has no column '{name}' ({key}). {suggest(str(name), self.columns)}")
        return column

    def place(self, position: Any) -> str:
        """The file and the row of a position in the table, for a message."""
        file = self.file if self.origin is None else self.files[self.origin[position]]
        return f"{file}, row {self.rows[position]}"

    def error(self, position: Any, message: str) -> InputError:
        """An error whose message starts with the file and the row of this position."""
        return InputError(f"{self.place(position)}: {message}")

    def take(self, positions: np.ndarray) -> "Table":
        """The rows at these positions, in their order."""
        columns = {name: column.take(positions) for name, column in self.columns.items()}
        origin = None if self.origin is None else self.origin[positions]
        indices = None if self.indices is None else self.indices[positions]
        return replace(self, columns=columns, rows=self.rows[positions], origin=origin, indices=indices)

    def name_unused_columns(self, *used: object) -> None:
        """Log the columns that are not among the `used`, each of which is None, a name or a list of names."""
        taken = {self.lookup(name) for names in used for name in as_names(names)}
        if unused := [name for name in self.columns if name not in taken]:
            log.info("%s: columns that are not used: %s.", self.file, listed(unused, 30))

    def with_zero_columns(self, names: Iterable[str]) -> "Table":
        """A sparse table with a column of zeros for each of `names` that it lacks; any other as it is."""
        if not self.is_sparse:
            return self
        return replace(self, columns=dict.fromkeys(names, pa.array(np.zeros(len(self)))) | self.columns)


def with_indices(tables: Sequence[Table]) -> list[Table]:
    """The tables of one source as they were read, with `indices` that number their rows end to end."""
    ends = np.cumsum([len(table) for table in tables]).tolist()
    return [
        replace(table, indices=np.arange(end - len(table), end), rows_in_files=ends[-1])
        for table, end in zip(tables, ends, strict=True)
    ]


def indices_of(tables: Sequence[Table]) -> np.ndarray | None:
    """The `indices` of the tables' rows, end to end; None if any table lacks them."""
    parts = [table.indices for table in tables if table.indices is not None]
    return np.concatenate(parts) if len(parts) == len(tables) else None


def from_arrow(arrow: pa.Table, place: str) -> Table:
    """An Arrow table as ours, with nested fields as columns named `outer.inner`."""
    depth = 0
    while any(pa.types.is_struct(field.type) for field in arrow.schema):
        depth += 1
        check_limit(depth, "levels of nesting", place)
        arrow = arrow.flatten()
    columns = {}
    for name, column in zip(arrow.column_names, arrow.columns, strict=True):
        if name in columns:
            raise InputError(f"{place}: the column '{name}' appears twice. Rename one.")
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if kind in (pa.string(), pa.string_view()):
            kind = pa.large_string()
        columns[name] = column.cast(kind).combine_chunks()
    return Table(place, columns, np.arange(1, len(arrow) + 1))


def name_key(name: object) -> str:
    """A column's name for matching: without letter case, spaces, hyphens, underscores and a comment's mark."""
    return re.sub(r"[\s_-]+|^#(?=.)", "", unicodedata.normalize("NFKC", str(name))).casefold()


def name_keys(names: Sequence[str]) -> set[str]:
    """The `name_key` of each name, in one pass, since a row may have thousands."""
    keys = name_key("\0" + "\0".join(names)).split("\0")[1:]
    return {key.removeprefix("#") or key for key in keys}


def look_of(name: str) -> str:
    """A name without letter case, surplus spaces and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def lookalikes(names: Iterable[str]) -> list[str]:
    """Names that differ only in letter case, spacing or a full stop: likely one thing, typed in two ways."""
    groups = defaultdict(list)
    for name in names:
        groups[look_of(name)].append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]


def as_names(names: object) -> list[str]:
    """The value of a key that takes nothing, one name or a list of names, as a list."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return [str(name) for name in names if name is not None]
    return [] if names is None else [str(names)]
