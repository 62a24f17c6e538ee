"""Lists of row indices for each client, as the code of other papers saves them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.files import read_numpy
from fl_experiments.data.files.folders import name_unused, split_of, walk, without_split
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.pickles import unpickle
from fl_experiments.data.files.reading import json_values, read_bytes, read_text, reading, stem_of, suffix_of
from fl_experiments.data.files.tables.table import name_key
from fl_experiments.errors import InputError

COLUMNS = {
    "row": ("row", "index", "idx", "sample_index", "sample_id"),
    "client": ("client", "client_id", "user", "user_id"),
    "role": ("role", "split"),
}
"""The names that the columns of a table of rows may have."""
_PICKLES = (".pkl", ".pickle", ".p")
_SUFFIXES = (".json", ".jsonl", ".npy", ".npz", ".txt", ".csv", *_PICKLES)
_CONTAINER = re.compile(r"(data|all|sample)?_?(indices|indexes|index|idxs?|idcs|ids|rows|samples|data|arr_0|)", re.I)
"""Keys such as "indices", which name no client."""
_NUMBER = re.compile(r"-?\d{1,18}(\.\d*(e\+0\d)?)?")
"""As typed, or as numpy.savetxt writes it."""
Lists = dict[tuple[str, ...], np.ndarray | None]
"""What a file holds, by the keys that lead to it. None stands for anything but a list of whole numbers."""


@dataclass(frozen=True, eq=False)
class IndexList:
    """The rows that a client has for train, val or test. `client` is "" for a list that all clients share."""

    client: str
    split: str
    rows: np.ndarray


def is_table_of_rows(path: Path) -> bool:
    """Whether the file has a line for each row under a header, rather than a list for each client."""
    if not path.is_file() or suffix_of(path) in (".json", ".npy", ".npz", *_PICKLES):
        return False
    if suffix_of(path) in (".parquet", ".pq", ".xlsx", ".xls", ".ods"):
        return True
    names = {*map(name_key, COLUMNS["client"])}
    lines = read_text(path)[:10_000].split("\n")[:10]
    has_lists = any(re.search(r"\[\s*\d+\s*,", line) for line in lines[:2])
    return not has_lists and any(
        names & {name_key(cell.strip(' "{')) for cell in re.split("[,;\t:]", line)} for line in lines
    )


def read_index_lists(path: Path) -> list[IndexList]:
    """The lists in a file, or in a folder or pattern with a file for each client."""
    files = [file for file in walk(path) if not file.names or suffix_of(file.path) in _SUFFIXES]
    name_unused(path, "files", [file.path.name for file in walk(path) if file not in files])
    found: Lists = {}
    for file in files:
        names = (*file.names[:-1], stem_of(file.path)) if len(files) > 1 else ()
        found |= dict(_lists_in(_content(file.path), names, file.path))
    lists = _main_entry(found, path)
    shared = {keys: rows for keys, rows in found.items() if rows is not None and _is_shared(keys)}
    unused = ["/".join(keys[:2]) for keys in found if keys not in lists and keys not in shared]
    name_unused(path, "entries", list(dict.fromkeys(unused)))
    if len(lists) == 1 and not _owner(next(iter(lists))):
        lists = _one_client_for_each_row(lists.popitem()[1])
    lists |= shared
    if not any(_owner(keys) and len(rows) for keys, rows in lists.items()):
        raise InputError(
            f'{path} holds no list of row indices for each client. Save them as {{"CLIENT": [0, 5, 7], ...}} in JSON, '
            "or as a table with the columns row and client."
        )
    return [IndexList("".join(_owner(keys)[-1:]), split_of(*keys) or "train", rows) for keys, rows in lists.items()]


def _main_entry(found: Lists, path: Path) -> dict[tuple[str, ...], np.ndarray]:
    """The lists of the entry with most indices. Beside it, a file may hold settings and counts."""
    entries: dict[tuple[str, ...], Lists] = {}
    for keys, rows in found.items():
        last = max((depth for depth, key in enumerate(keys) if _owner((key,))), default=0)
        entries.setdefault(tuple(key for key in keys[:last] if not split_of(key)), {})[keys] = rows

    def size(entry: Lists) -> int:
        return len(np.unique(np.concatenate([[], *(rows for rows in entry.values() if rows is not None)])))

    if sum(size(entry) > 0 for keys, entry in entries.items() if keys and keys[-1].isdigit()) > 1:
        raise InputError(
            f"{path} holds several sets of lists, and does not say which are for training. Name their splits, as in "
            '{"train": {"CLIENT": [0, 5], ...}, "test": {"CLIENT": [7], ...}}.'
        )
    entry = max(entries.values(), key=size, default={})
    for keys, rows in entry.items():
        if rows is None and any(name.isdigit() for name in _owner(keys)[-1:]):
            raise InputError(f"{path}: the entry '{'/'.join(keys)}' is not a list of whole numbers. Correct it.")
    return {keys: rows for keys, rows in entry.items() if rows is not None}


def _owner(keys: tuple[str, ...]) -> tuple[str, ...]:
    """The keys that lead to a list, without those that only name a split or say that these are indices."""
    return tuple(name for key in keys if not _CONTAINER.fullmatch(name := without_split(key)))


def _is_shared(keys: tuple[str, ...]) -> bool:
    """Whether the keys lead to one list of test or validation rows for all clients."""
    return not _owner(keys) and split_of(*keys) in ("val", "test")


def _one_client_for_each_row(owners: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
    """Each client's rows, from a single list that gives each row's client, with -1 for none."""
    if len(np.unique(owners)) == len(owners):
        return {}
    return {(str(owner),): np.flatnonzero(owners == owner) for owner in np.unique(owners[owners >= 0]).tolist()}


def _content(path: Path) -> Any:
    if (suffix := suffix_of(path)) in (".npy", ".npz"):
        arrays = read_numpy(path)
        return arrays.popitem()[1] if len(arrays) == 1 else arrays
    if suffix in _PICKLES:
        with reading(path, "a pickle"):
            return unpickle(read_bytes(path), path)
    if suffix in (".pt", ".pth"):
        raise InputError(
            f"{path} is a PyTorch file, which is not supported. Load it, and save its lists with json.dump."
        )
    text = read_text(path)
    if re.match(r"\s*\{\s*(\d|')", text):
        raise InputError(
            f"{path} holds a Python dict as text, which is not supported. Read it with ast.literal_eval, and save it "
            "with json.dump as a .json file."
        )
    if suffix in (".json", ".jsonl"):
        values = [value for _, value in json_values(text, path)]
        return values[0] if len(values) == 1 else values
    return _lines(text, path)


def _lines(text: str, path: Path) -> Any:
    """A line for each client, perhaps after `NAME:`; or one number on each line."""
    lists: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        name, _, rest = line.partition("#")[0].rpartition(":")
        words = re.findall(r"[^\s,;\[\]]+", rest)
        if not all(_NUMBER.fullmatch(word) and float(word).is_integer() for word in words):
            raise InputError(f"{path}, row {number}: '{line[:40]}' is not a list of whole numbers. Correct it.")
        if name or rest.strip():
            indices = [int(float(word)) for word in words]
            lists.setdefault(name.strip(" \"'") or str(len(lists)), []).extend(indices)
    is_column = ":" not in text and (len(lists) == 1 or all(len(rows) == 1 for rows in lists.values()))
    return [row for rows in lists.values() for row in rows] if is_column else lists


def _lists_in(value: Any, keys: tuple[str, ...], path: Path) -> Iterator[tuple[tuple[str, ...], np.ndarray | None]]:
    """Each list of whole numbers with the keys or positions that lead to it; None for any other value."""
    check_limit(len(keys), "levels of nesting", path)
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if isinstance(value, Mapping) or (is_list and len(value) and isinstance(value[0], Mapping | list | np.ndarray)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _lists_in(item, (*keys, str(key)), path)
    elif is_list:
        with reading(f"{path}: the entry '{'/'.join(keys)}'", "a list"):
            rows = np.asarray(value)
            rows = rows.astype(float) if rows.dtype.kind == "U" and np.char.isdecimal(rows).all() else rows
        are_whole = rows.dtype.kind in "iuf" and (np.isfinite(rows) & (rows == np.floor(rows))).all()
        if not are_whole and _has_gaps(value):
            raise InputError(f"{path}: the entry '{'/'.join(keys)}' has a gap among its whole numbers. Correct it.")
        yield keys, rows.astype(float).clip(-1, 2**53).astype(np.int64) if are_whole else None
    else:
        yield keys, None


def _has_gaps(items: Any) -> bool:
    """Whether a list holds whole numbers but for a few nulls, NaNs or words. A list of settings has fractions."""
    numbers = [float(item) for item in items if isinstance(item, int | float | np.number) and np.isfinite(float(item))]
    return len(items) > len(numbers) >= len(items) / 2 and all(number.is_integer() for number in numbers)
