"""Arrays that mark the split of each row: `split` of words, flags such as `is_test`, or indices such as `test_idx`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.files import as_array
from fl_experiments.data.files.arrays.names import meaning_of
from fl_experiments.data.files.arrays.rows import Part
from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, name_unused, split_of, without_split
from fl_experiments.data.files.quoting import quoted
from fl_experiments.data.files.reading import suffix_of
from fl_experiments.data.files.tables.column_marks import combined_flags
from fl_experiments.errors import InputError

_FLAGS = re.compile("is|mask|flags?|", re.IGNORECASE)
_INDICES = re.compile("idxs?|index|indices|ind", re.IGNORECASE)


def with_marks_joined(arrays: dict[str, Any]) -> dict[str, Any]:
    """A file's arrays, with any flags and indices of splits as one dict under `split`.

    Beside `x_test`, an array `test_idx` tells where the test rows came from, and marks nothing.
    """
    apart = {split_of(name) for name in arrays if meaning_of(name)[::2] == ("x", "")}
    names = [name for name in arrays if split_of(name) not in {None, *apart} and _kind(name)]
    names = [name for name in names if without_split(name) or np.ndim(arrays[name]) == 1]  # a bare `train` of flags
    if not names or "split" in arrays:
        return arrays
    return {name: arrays[name] for name in arrays if name not in names} | {"split": {n: arrays[n] for n in names}}


def _kind(name: str) -> re.Pattern[str] | None:
    return next((kind for kind in (_FLAGS, _INDICES) if kind.fullmatch(without_split(name))), None)


def marks_of_rows(given: Any, count: int, file: Path, trusted: bool | None) -> np.ndarray | None:
    """The split of each of `count` rows, from words or from the dict of `with_marks_joined`; None for other values.

    `trusted` is `data.marks`. With None, an array that only might mark rows is refused.
    """
    if trusted is False:
        return None
    if not isinstance(given, dict):
        words, codes = np.unique(as_array(given, str(file)).astype(str), return_inverse=True)
        marks = np.array([SPLIT_WORDS.get(word.lower(), "") for word in words])[codes.ravel()]
        if "" in marks and {"val", "test"} & set(marks) and len(marks) == count:
            stray = words[codes.ravel()[(marks == "").argmax()]]
            raise InputError(
                f"{file}: {quoted(stray)} in the array 'split' is not train, val or test. Correct or rename it."
            )
        if "" in marks or "train" not in marks or len(marks) != count:
            if trusted is None and len(marks) == count and len(words) > 1:
                raise InputError(
                    f"{file}: the array 'split' may mark test rows. If it does, write the words train, val and test in "
                    "it. If it does not, set data.marks=false."
                )
            name_unused(file, "arrays", ["split"], "To mark rows, it must hold the words train, val and test.")
            return None
        return marks
    flags, rows = [], np.arange(count) + (suffix_of(file) == ".mat")  # MATLAB counts from 1.
    for name in given:
        values = as_array(given[name], str(file)).ravel()
        split = split_of(name) or ""
        if _kind(name) is _FLAGS and len(values) == count and np.isin(values, (0, 1)).all():
            flags.append((split, values.astype(bool)))
        elif _kind(name) is _INDICES and np.isin(values, rows).all():
            flags.append((split, np.isin(rows, values)))
        else:
            raise InputError(f"{file}: '{name}' does not mark rows of the {count:,} that x has. Correct or rename it.")
    if "train" not in (marks := combined_flags(flags)):
        raise InputError(f"{file}: {', '.join(given)} leave no row to train on. Correct them.")
    name_unused(file, "rows", rows[marks == ""].tolist(), f"None of {', '.join(given)} marks them.")
    return marks


def by_marks(parts: list[Part]) -> list[Part]:
    """The parts, with the first one divided by its marks if it has any."""
    train = parts[0]
    marks = parts[0].marks
    if marks is None:
        return parts
    found = {}
    for split in PATH_KEYS:
        if (chosen := marks == split).any():
            arrays = {key: getattr(train, key) for key in ("x", "y", "client", "length", "group")}
            own = {key: array[chosen] for key, array in arrays.items() if array is not None}
            found[split] = replace(train, split=split, indices=np.flatnonzero(chosen), **own)
    start = len(marks)
    for part in parts[1:]:
        name_unused(
            train.place, "rows", [f"split={part.split}"] * (part.split in found), f"{part.place} replaces them."
        )
        found[part.split] = replace(part, indices=start + np.arange(len(part.x)))
        start += len(part.x)
    return [found[split] for split in PATH_KEYS if split in found]
