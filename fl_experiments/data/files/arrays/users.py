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
from fl_experiments.data.files.arrays.rows import Part
from fl_experiments.data.files.folders import File, name_unused, with_suffix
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
_TOKEN_MARKS = ("<BOS>", "<EOS>", "<PAD>")
"""LEAF's Reddit has these among its words. The tokenizers add their own."""


@dataclass
class UserReader:
    """Reads users, and remembers what it left aside. `input` and `label` are the keys of `data=leaf`."""

    input: str | None = None
    label: str | None = None
    with_labels: bool = True
    unused: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    text_field: int | None = None
    """Which of a row's fields is its text, from 1; 0 if all are. The first row of several texts decides."""

    def read(self, files: list[File], place: Path) -> list[Part]:
        """The users that have rows, in the order of the files. Their `x` holds numbers, or one text for each row."""
        users = [user for file in files for user in self._users(file.path)]
        check_limit(len(users), "clients", place)
        filled = [user for user in users if len(user.x)]
        if not filled:
            raise InputError(f"{place} has no user with rows. Name a LEAF file in JSON or HDF5, or a folder of them.")
        if len(filled) < len(users):
            log.warning("%s: %d users without rows are skipped.", place, len(users) - len(filled))
        return filled

    def announce(self, place: Path) -> None:
        """Log how texts were made from lists, and which entries were not used."""
        for note in self.notes:
            log.info("%s: %s", place, note)
        name_unused(place, "entries", [*self.unused], "data.input and data.label name the ones to use.")

    def _users(self, file: Path) -> Iterator[Part]:
        refuse_other_format(file, "leaf")
        if suffix_of(file) in HDF5:
            roots = [open_hdf5(file)]
        else:
            roots = [root for _, root in json_values(unicodedata.normalize("NFC", read_text(file)), file)]
        for root in roots:
            data = root.get("user_data", root.get("examples")) if isinstance(root, Mapping) else None
            if not isinstance(data, Mapping):
                raise InputError(
                    f"{file} is not in LEAF's form: it needs 'user_data', or TFF's 'examples', with an entry for each "
                    f"user. For other files, use data={'arrays' if suffix_of(file) in HDF5 else 'table'}."
                )
            self.unused |= dict.fromkeys(key for key in root if key not in _ROOT_KEYS)
            with reading(file, "LEAF data"):
                apart = root.get("user_data_label") or {}
                listed = [name.decode() if isinstance(name, bytes) else str(name) for name in root.get("users", ())]
            for name in dict.fromkeys([*listed, *data]):
                place = f"{file}, user {quoted(name)}"
                if name not in data:
                    raise InputError(f"{place} is in 'users' but not in 'user_data'. Add the data, or remove the name.")
                with reading(place, "LEAF data"):
                    user = self._user(data[name], apart.get(name), name, place)
                yield user

    def _user(self, entry: Any, apart: Any, name: str, place: str) -> Part:
        entry = entry if isinstance(entry, Mapping) else {"x": entry}
        keys = list(entry)
        wanted = _INPUTS if self.input is None or self.input.isdigit() else [self.input]
        if (x_key := next((key for key in wanted if key in keys), None)) is None:
            raise InputError(f"{place} has no '{wanted[0]}', only {keys}. Name the inputs in data.input.")
        y_key = next((key for key in ([self.label] if self.label else []) + [*MEANINGS["y"]] if key in keys), None)
        self.unused |= dict.fromkeys(key for key in keys if key not in (x_key, y_key))
        x = self._inputs(entry[x_key], place)
        if not len(x):
            return Part(place, x, None, name)
        y = self._labels(apart if y_key is None else entry[y_key], y_key, place) if self.with_labels else None
        check_sizes(place, x=x, y=y)
        return Part(place, x, y, name)

    def _labels(self, y: Any, key: str | None, place: str) -> np.ndarray | None:
        if isinstance(y, Mapping):  # FLUTE keeps the labels of `user_data_label` under x.
            y = y.get("x", y.get("y"))
        if isinstance(y, list) and y and isinstance(y[0], dict):  # Reddit's y holds each comment's metadata.
            self.unused |= dict.fromkeys(f"y.{each}" for each in y[0] if each != self.label)
            y, key = ([row[self.label] for row in y], self.label) if self.label in y[0] else (None, None)
        elif isinstance(y, list) and y and isinstance(y[0], list) and self.text_field == 0 and _has_words(y):
            # These are the next words, which a language model takes from the text itself.
            self.unused[key or "user_data_label"] = None
            y = None
        if self.label not in (None, key):
            raise InputError(f"{place} has no '{self.label}' (data.label). Correct the name, or remove the key.")
        return None if y is None else _array(_values(y), place, "y")

    def _inputs(self, x: Any, place: str) -> Any:
        is_numeric = getattr(x, "dtype", np.dtype("O")).kind in "biuf"  # HDF5's numbers stay on disk.
        rows = x if is_numeric else _values(x)
        if not is_numeric and len(rows) and isinstance(rows[0], list) and _has_words(rows):
            return np.array([self._text(row, place) for row in rows], object)
        if self.input is not None and self.input.isdigit() and len(rows):
            raise InputError(
                f"data.input={self.input} picks one of several texts in a row, and {place} has no such rows."
            )
        if not is_numeric and len(rows) and all(isinstance(row, str) for row in rows):
            return np.array(rows, object)  # Texts of a fixed width would each take the room of the longest.
        return x if is_numeric else _array(rows, place, "x")

    def _text(self, row: Any, place: str) -> str:
        """One text from a row of fields, of sentences or of words."""
        items = list(_items_of(row))
        if self.text_field is None:  # Sent140's fields are the id, date, query, user, text and perhaps origin.
            has_tweets_form = len(items) in (5, 6) and items[0].isdigit()
            is_tweet = has_tweets_form and (items[2] == "NO_QUERY" or items[-1] == "training" or " " in plain(items[1]))
            self.text_field = 5 if is_tweet else 0
        if (is_chosen := (self.input or "").isdigit()) or self.text_field:
            number = int(self.input or 0) if is_chosen else self.text_field
            if not 0 < number <= len(items):
                raise InputError(f"{place}: a row has no field {number}, only 1 to {len(items)}. Check data.input.")
            self.notes[f"field {number} of each row is the text, and the others are not used (data.input)."] = None
            return items[number - 1]
        self.notes["the texts in each row are joined by spaces. To read only one, set data.input to its number."] = None
        return " ".join(item for item in items if item not in _TOKEN_MARKS)


def _values(values: Any) -> Any:
    """The values of JSON as they are, and those of HDF5 in memory."""
    if not hasattr(values, "dtype"):
        return values
    if values.dtype.kind not in "OS":
        return values[()]
    return values.asstr("utf-8")[()].tolist()


def _items_of(row: Any) -> Iterator[str]:
    for item in row if isinstance(row, list) else [row]:
        yield from _items_of(item) if isinstance(item, list) else [str(item)]


def _has_words(rows: list[Any]) -> bool:
    """Whether the first rows are mostly texts. Numbers may stand in quotes too, and a gap among them is a word."""
    first = rows[0]
    while isinstance(first, list) and first and isinstance(first[0], list):
        first = first[0]
    if first and not any(isinstance(item, str) for item in first):
        return False
    items = [item for row in rows[:20] for item in _items_of(row)]
    words = sum(not is_number(item) and item not in NUMERIC_GAPS for item in items)
    return words > 0 and 2 * words >= len(items)


def _array(values: Any, place: str, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype == object or (array.dtype.kind == "U" and array.ndim > 1):
            return array.astype(float)  # A null becomes NaN, and is reported by its row.
        return array
    except (ValueError, TypeError) as error:
        is_uneven = "inhomogeneous" in str(error)
        found = "rows of different lengths" if is_uneven else f"something else ({unless_hidden(str(error)[:300])})"
        raise InputError(
            f"{place}: {name} must hold numbers in rows of one shape, or texts, but has {found}. "
            + ("Pad the rows to one length, or save sequences for data=sequences." if is_uneven else "Correct it.")
        ) from None
