"""Files that hold the rows of each user: the JSON and HDF5 of LEAF and FLUTE, and TensorFlow Federated's HDF5."""

import logging
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.files import HDF5, open_hdf5
from fl_experiments.data.files.arrays.names import MEANINGS
from fl_experiments.data.files.arrays.rows import ArrayPart
from fl_experiments.data.files.folders import File, warn_unused, with_suffix
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.other_formats import refuse_other_format
from fl_experiments.data.files.quoting import quoted, unless_hidden
from fl_experiments.data.files.reading import json_values, plain, read_text, reading, suffix_of
from fl_experiments.data.files.tables.cells import NUMERIC_GAPS
from fl_experiments.data.files.tables.headers import is_number
from fl_experiments.data.tensors import check_sizes
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

user_files = with_suffix((".json", *HDF5), (".txt",))
_INPUTS = (*MEANINGS["x"], "tokens", "snippets", "text")
_ROOT_KEYS = ("users", "num_samples", "user_data", "user_data_label", "examples")
_SPECIAL_TOKENS = ("<BOS>", "<EOS>", "<PAD>")
"""LEAF's Reddit has these among its words. The tokenizers add their own."""


@dataclass
class UserReader:
    """Reads the users of one or more files.

    Attributes:
        input: `data.input`: the name of the inputs, or the number of the field that holds the text.
        label: `data.label`.
        unused: The entries that were not read, as an ordered set.
        notes: Lines for the log, as an ordered set.
    """

    input: str | None = None
    label: str | None = None
    with_labels: bool = True
    unused: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    text_field: int | None = None
    """Which of a row's fields is its text, from 1; 0 if all are. The first row of several texts decides."""

    def read(self, files: list[File], place: Path) -> list[ArrayPart]:
        """The users that have rows, in the order of the files. Their `x` holds numbers, or one text for each row."""
        users = [user for file in files for user in self._users(file.path)]
        check_limit(len(users), "clients", place)
        with_rows = [user for user in users if len(user.x)]
        if not with_rows:
            raise InputError(f"{place} has no user with rows. Name a LEAF file in JSON or HDF5, or a folder of them.")
        if len(with_rows) < len(users):
            log.warning("%s: %d users without rows are skipped.", place, len(users) - len(with_rows))
        return with_rows

    def announce(self, place: Path) -> None:
        """Log how texts were made from lists, and which entries were not used."""
        for note in self.notes:
            log.info("%s: %s", place, note)
        warn_unused(place, "entries", [*self.unused], "data.input and data.label name the ones to use.")

    def _users(self, file: Path) -> Iterator[ArrayPart]:
        refuse_other_format(file, "leaf")
        if suffix_of(file) in HDF5:
            roots = [open_hdf5(file)]
        else:
            roots = [root for _, root in json_values(unicodedata.normalize("NFC", read_text(file)), file)]
        for root in roots:
            data = root.get("user_data", root.get("examples")) if isinstance(root, Mapping) else None
            if not isinstance(data, Mapping):
                source = "arrays" if suffix_of(file) in HDF5 else "table"
                raise InputError(
                    f"{file} is not in LEAF's form: it needs 'user_data', or TFF's 'examples', with an entry for each "
                    f"user. For other files, use data={source}."
                )
            self.unused |= dict.fromkeys(key for key in root if key not in _ROOT_KEYS)
            with reading(file, "LEAF data"):
                labels = root.get("user_data_label") or {}
                names = [name.decode() if isinstance(name, bytes) else str(name) for name in root.get("users", ())]
            for name in dict.fromkeys([*names, *data]):
                place = f"{file}, user {quoted(name)}"
                if name not in data:
                    raise InputError(f"{place} is in 'users' but not in 'user_data'. Add the data, or remove the name.")
                with reading(place, "LEAF data"):
                    user = self._user(data[name], labels.get(name), name, place)
                yield user

    def _user(self, entry: Any, separate_labels: Any, name: str, place: str) -> ArrayPart:
        """One user, from its `entry` in `user_data` and any in `user_data_label`."""
        if not isinstance(entry, Mapping):
            entry = {"x": entry}
        keys = list(entry)
        x_names = _INPUTS if self.input is None or self.input.isdigit() else (self.input,)
        x_key = next((key for key in x_names if key in keys), None)
        if x_key is None:
            raise InputError(f"{place} has no '{x_names[0]}', only {keys}. Name the inputs in data.input.")
        y_key = next((key for key in (self.label, *MEANINGS["y"]) if key in keys), None)
        self.unused |= dict.fromkeys(key for key in keys if key not in (x_key, y_key))

        x = self._inputs(entry[x_key], place)
        if not len(x):
            return ArrayPart(place, x, None, name)
        y = None
        if self.with_labels:
            y = self._labels(separate_labels if y_key is None else entry[y_key], y_key, place)
        check_sizes(place, x=x, y=y)
        return ArrayPart(place, x, y, name)

    def _labels(self, y: Any, key: str | None, place: str) -> np.ndarray | None:
        """The labels in `y`, or None if it holds none. `key` is its name, or None for `user_data_label`."""
        if isinstance(y, Mapping):  # FLUTE keeps the labels of `user_data_label` under x.
            if "x" not in y and "y" not in y:
                raise InputError(f"{place}: the labels are no list, but have the keys {list(y)}. Save them as a list.")
            y = y["x"] if "x" in y else y["y"]
        first = y[0] if isinstance(y, list) and y else None
        if isinstance(first, dict):  # Reddit's y holds each comment's metadata.
            self.unused |= dict.fromkeys(f"y.{name}" for name in first if name != self.label)
            if self.label in first:
                return _as_array([row[self.label] for row in y], place, "y")
            y = None
            key = None
        elif isinstance(first, list) and self.text_field == 0 and _has_words(y):
            # These are the next words, which a language model takes from the text itself.
            self.unused[key or "user_data_label"] = None
            y = None
        if self.label not in (None, key):
            raise InputError(f"{place} has no '{self.label}' (data.label). Correct the name, or remove the key.")
        return None if y is None else _as_array(_in_memory(y), place, "y")

    @property
    def _chosen_field(self) -> int | None:
        """The number in `data.input`, if it is one."""
        return int(self.input) if self.input is not None and self.input.isdigit() else None

    def _inputs(self, x: Any, place: str) -> Any:
        """An array of numbers, or one of objects with a text for each row. HDF5's numbers stay on disk."""
        is_on_disk = hasattr(x, "dtype") and x.dtype.kind in "biuf"
        rows = x if is_on_disk else _in_memory(x)
        if not len(rows):
            return rows
        if not is_on_disk and isinstance(rows[0], list) and _has_words(rows):
            return np.array([self._text(row, place) for row in rows], object)
        if self._chosen_field is not None:
            raise InputError(
                f"data.input={self.input} picks one of several texts in a row, and {place} has no such rows."
            )
        if is_on_disk:
            return rows
        if all(isinstance(row, str) for row in rows):
            return np.array(rows, object)  # Texts of a fixed width would each take the room of the longest.
        return _as_array(rows, place, "x")

    def _text(self, row: Any, place: str) -> str:
        """One text from a row of fields, of sentences or of words."""
        items = list(_flat_items(row))
        if self.text_field is None:
            self.text_field = 5 if _is_tweet(items) else 0
        if self._chosen_field is None and not self.text_field:
            note = "the texts in each row are joined by spaces. To read only one, set data.input to its number."
            self.notes[note] = None
            return " ".join(item for item in items if item not in _SPECIAL_TOKENS)
        number = self.text_field if self._chosen_field is None else self._chosen_field
        if not 0 < number <= len(items):
            raise InputError(f"{place}: a row has no field {number}, only 1 to {len(items)}. Check data.input.")
        self.notes[f"field {number} of each row is the text, and the others are not used (data.input)."] = None
        return items[number - 1]


def _is_tweet(fields: list[str]) -> bool:
    """Whether these are Sent140's fields: the id, date, query, user, text and perhaps origin."""
    if len(fields) not in (5, 6) or not fields[0].isdigit():
        return False
    return fields[2] == "NO_QUERY" or fields[-1] == "training" or " " in plain(fields[1])


def _in_memory(values: Any) -> Any:
    """The values of JSON as they are, and those of HDF5 in memory."""
    if not hasattr(values, "dtype"):
        return values
    if values.dtype.kind not in "OS":
        return values[()]
    return values.asstr("utf-8")[()].tolist()


def _flat_items(value: Any) -> Iterator[str]:
    """The items of nested lists, as texts."""
    if isinstance(value, list):
        for item in value:
            yield from _flat_items(item)
    else:
        yield str(value)


def _has_words(rows: list[Any]) -> bool:
    """Whether the first rows are mostly texts. Numbers may stand in quotes too, and a gap among them is no word."""
    first = rows[0]
    while isinstance(first, list) and first and isinstance(first[0], list):
        first = first[0]
    if first and not any(isinstance(item, str) for item in first):
        return False
    items = list(_flat_items(rows[:20]))
    words = sum(not is_number(item) and item not in NUMERIC_GAPS for item in items)
    return words > 0 and 2 * words >= len(items)


def _as_array(values: Any, place: str, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype == object or (array.dtype.kind == "U" and array.ndim > 1):
            return array.astype(float)  # A null becomes NaN, and is reported by its row.
        return array
    except (ValueError, TypeError) as error:
        if "inhomogeneous" in str(error):
            problem = "rows of different lengths. Pad the rows to one length, or save sequences for data=sequences"
        else:
            problem = f"something else ({unless_hidden(str(error)[:300])}). Correct it"
        raise InputError(
            f"{place}: {name} must hold numbers in rows of one shape, or texts, but has {problem}."
        ) from None
