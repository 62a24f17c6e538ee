"""A table as it was read, before any column is given a meaning."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError, suggest


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of cells. `file` names their origin in messages."""

    file: str
    columns: dict[str, pa.Array]
    rows: np.ndarray
    """The number of each row in the file, as a spreadsheet would show it."""
    file_format: FileFormat = FileFormat()  # noqa: RUF009 (it is frozen)
    """What the user set about the file. It is saved with a model, to read new files in the same way."""
    likely_decimal: str | None = "."
    """The decimal mark to assume for a column that can be read with either, such as one of 1.234."""

    def __len__(self) -> int:
        return len(self.rows)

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
            raise InputError(f"{key} is not set. It names a column of {self.file}: {', '.join([*self.columns][:30])}.")
        if (found := self.lookup(name)) is None:
            raise InputError(f"{self.file} has no column '{name}' ({key}). {suggest(str(name), self.columns)}")
        return found

    def error(self, position: Any, message: str) -> InputError:
        return InputError(f"{self.file}, row {self.rows[position]}: {message}")

    def take(self, positions: np.ndarray) -> "Table":
        columns = {name: column.take(positions) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[positions])


def name_key(name: object) -> str:
    """A column's name without letter case, spaces, hyphens and underscores, for matching."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def lookalikes(names: Iterable[str]) -> list[str]:
    """Names that differ only in letter case, spacing or a full stop: likely one thing, typed in two ways."""
    groups = defaultdict(list)
    for name in names:
        groups[" ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())].append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]


def as_names(names: object) -> list[str]:
    """The value of a key that takes nothing, one name or a list of names, as a list."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return [str(name) for name in names if name is not None]
    return [] if names is None else [str(names)]


def brief(names: Sequence[object], count: int = 8) -> str:
    """The first few names in quotes, for a message."""
    return ", ".join(f"'{str(name)[:40]}'" for name in names[:count]) + (", ..." if len(names) > count else "")
