"""Arrays that mark the split of each row: `split` of words, flags such as `is_test`, or indices such as `test_idx`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.files import as_array
from fl_experiments.data.files.arrays.names import meaning_of
from fl_experiments.data.files.arrays.rows import ROW_FIELDS, ArrayPart
from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, split_of, warn_unused, without_split
from fl_experiments.data.files.quoting import quoted
from fl_experiments.data.files.reading import suffix_of
from fl_experiments.data.files.tables.column_marks import combined_flags
from fl_experiments.errors import InputError

_FLAGS = re.compile("is|mask|flags?|", re.IGNORECASE)
_INDICES = re.compile("idxs?|index|indices|ind", re.IGNORECASE)


def with_marks_gathered(arrays: dict[str, Any]) -> dict[str, Any]:
    """A file's arrays, with any flags and indices of splits as one dict under `split`.

    Beside `x_test`, an array `test_idx` tells where the test rows came from, and marks nothing.
    """
    if "split" in arrays:
        return arrays
    splits_with_inputs = {split_of(name) for name in arrays if _names_inputs(name)}
    marks = {
        name: array
        for name, array in arrays.items()
        if split_of(name) not in {None, *splits_with_inputs} and (_names_flags(name) or _names_indices(name))
    }
    if not marks:
        return arrays
    return {name: array for name, array in arrays.items() if name not in marks} | {"split": marks}


def _names_inputs(name: str) -> bool:
    meaning = meaning_of(name)
    return meaning.key == "x" and not meaning.rest


def _names_flags(name: str) -> bool:
    return bool(_FLAGS.fullmatch(without_split(name)))


def _names_indices(name: str) -> bool:
    return bool(_INDICES.fullmatch(without_split(name)))


def splits_of_rows(marks: Any, count: int, file: Path, use_marks: bool | None) -> np.ndarray | None:
    """The split of each of `count` rows, from words or from the dict of `with_marks_gathered`; None for other values.

    `use_marks` is `data.marks`. With None, an array that only might mark rows is refused.
    """
    if use_marks is False:
        return None
    if isinstance(marks, dict):
        return _splits_from_flags(marks, count, file)
    return _splits_from_words(as_array(marks, str(file)), count, file, refuse_doubtful=use_marks is None)


def _splits_from_words(array: np.ndarray, count: int, file: Path, refuse_doubtful: bool) -> np.ndarray | None:
    if array.size == count:
        words, codes = np.unique(array.astype(str).ravel(), return_inverse=True)
        splits = np.array([SPLIT_WORDS.get(word.lower(), "") for word in words])[codes]
        if "" not in splits and "train" in splits:
            return splits
        if "" in splits and ("val" in splits or "test" in splits):
            word = words[codes[(splits == "").argmax()]]
            raise InputError(
                f"{file}: {quoted(word)} in the array 'split' is not train, val or test. Correct or rename it."
            )
        if refuse_doubtful and len(words) > 1:
            raise InputError(
                f"{file}: the array 'split' may mark test rows. If it does, write the words train, val and test in "
                "it. If it does not, set data.marks=false."
            )
    warn_unused(file, "arrays", ["split"], "To mark rows, it must hold the words train, val and test.")
    return None


def _splits_from_flags(marks: dict[str, Any], count: int, file: Path) -> np.ndarray:
    first_row = 1 if suffix_of(file) == ".mat" else 0  # MATLAB counts from 1.
    rows = first_row + np.arange(count)
    flags = []
    for name, array in marks.items():
        values = as_array(array, str(file)).ravel()
        split = split_of(name) or ""
        if _names_flags(name) and len(values) == count and np.isin(values, (0, 1)).all():
            flags.append((split, values.astype(bool)))
        elif _names_indices(name) and np.isin(values, rows).all():
            flags.append((split, np.isin(rows, values)))
        else:
            raise InputError(f"{file}: '{name}' does not mark rows of the {count:,} that x has. Correct or rename it.")
    splits = combined_flags(flags)
    if "train" not in splits:
        raise InputError(f"{file}: {', '.join(marks)} leave no row to train on. Correct them.")
    warn_unused(file, "rows", rows[splits == ""].tolist(), f"None of {', '.join(marks)} marks them.")
    return splits


def divide_by_marks(parts: list[ArrayPart]) -> list[ArrayPart]:
    """The parts, with the first one divided by its marks if it has any."""
    train, *others = parts
    if train.marks is None:
        return parts
    arrays = {field: array for field in ROW_FIELDS if (array := getattr(train, field)) is not None}
    by_split = {}
    for split in PATH_KEYS:
        is_marked = train.marks == split
        if is_marked.any():
            marked = {field: array[is_marked] for field, array in arrays.items()}
            by_split[split] = replace(train, split=split, indices=np.flatnonzero(is_marked), **marked)

    start = len(train.marks)
    for part in others:
        if part.split in by_split:
            warn_unused(train.place, "rows", [f"split={part.split}"], f"{part.place} replaces them.")
        by_split[part.split] = replace(part, indices=start + np.arange(len(part.x)))
        start += len(part.x)
    return [by_split[split] for split in PATH_KEYS if split in by_split]
