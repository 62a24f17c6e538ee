"""Arrays that mark the split of each row: `split` of words, flags such as `is_test`, or indices such as `test_idx`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.array_files import as_array
from fl_experiments.data.files.arrays import Part
from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, name_unused, split_of, without_split
from fl_experiments.data.files.reading import suffix_of
from fl_experiments.errors import InputError

_FLAGS, _INDICES = re.compile("is|mask", re.IGNORECASE), re.compile("idxs?|index|indices|ind", re.IGNORECASE)


def with_marks_joined(arrays: dict[str, Any]) -> dict[str, Any]:
    """A file's arrays, with any flags and indices of splits as one dict under `split`."""
    names = [name for name in arrays if split_of(name) and _kind(name)]
    if not names or "split" in arrays:
        return arrays
    return {name: arrays[name] for name in arrays if name not in names} | {"split": {n: arrays[n] for n in names}}


def _kind(name: str) -> re.Pattern[str] | None:
    return next((kind for kind in (_FLAGS, _INDICES) if kind.fullmatch(without_split(name))), None)


def marks_of_rows(given: Any, count: int, file: Path) -> np.ndarray | None:
    """The split of each of `count` rows, from words or from the dict of `with_marks_joined`; None for other values."""
    if not isinstance(given, dict):
        words, codes = np.unique(as_array(given, str(file)).astype(str), return_inverse=True)
        marks = np.array([SPLIT_WORDS.get(word.lower(), "") for word in words])[codes.ravel()]
        if "" in marks or "train" not in marks or len(marks) != count:
            name_unused(file, "arrays", ["split"], "To mark rows, it must hold the words train, val and test.")
            return None
        return marks
    # Rows without a mark are for the split that the file leaves unsaid.
    marks = np.full(count, "test" if {*map(split_of, given)} == {"train"} else "train", "U5")
    for name in sorted(given, key=lambda name: split_of(name) != "train"):  # A row with two marks does not train.
        values = as_array(given[name], str(file)).ravel()
        if _kind(name) is _FLAGS and len(values) == count and np.isin(values, (0, 1)).all():
            marks[values.astype(bool)] = split_of(name)
        elif _kind(name) is _INDICES and np.isin(values, np.arange(count) + (suffix_of(file) == ".mat")).all():
            marks[values.astype(np.int64) - (suffix_of(file) == ".mat")] = split_of(name)  # MATLAB counts from 1.
        else:
            raise InputError(f"{file}: '{name}' does not mark rows of the {count:,} that x has. Correct or rename it.")
    if "train" not in marks:
        raise InputError(f"{file}: {', '.join(given)} leave no row to train on. Correct them.")
    return marks


def by_marks(parts: list[Part]) -> list[Part]:
    """The parts, with the first one divided by its marks if it has any."""
    train, marks = parts[0], parts[0].marks
    if marks is None:
        return parts
    found = {}
    for split in PATH_KEYS:
        if (chosen := marks == split).any():
            arrays = {key: getattr(train, key) for key in ("x", "y", "client", "length")}
            found[split] = replace(train, split=split, **{k: a[chosen] for k, a in arrays.items() if a is not None})
    for part in parts[1:]:
        name_unused(
            train.place, "rows", [f"split={part.split}"] * (part.split in found), f"{part.place} replaces them."
        )
        found[part.split] = part
    return [found[split] for split in PATH_KEYS if split in found]
