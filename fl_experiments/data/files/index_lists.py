"""Lists of row indices for each client, as the code of other papers saves them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.files import read_numpy
from fl_experiments.data.files.folders import split_of, walk, warn_unused, without_split
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.pickles import unpickle
from fl_experiments.data.files.quoting import listed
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
_GENERIC_KEY = re.compile(
    r"(data|all|sample)?_?(indices|indexes|index|idxs?|idcs|ids|rows|samples|data|arr_0|)", re.IGNORECASE
)
"""Keys such as "indices", which name no client."""
_NUMBER = re.compile(r"-?\d{1,18}(\.\d*(e\+0\d)?)?")
"""As typed, or as numpy.savetxt writes it."""
Keys = tuple[str, ...]
"""The keys, positions and file names that lead to a value, such as ("train", "client_3")."""
Leaves = dict[Keys, np.ndarray | None]
"""What a file holds. None stands for anything but a list of whole numbers."""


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
    lines = read_text(path)[:10_000].split("\n")[:10]
    if any(re.search(r"\[\s*\d+\s*,", line) for line in lines[:2]):  # a list in brackets
        return False
    cells = {name_key(cell.strip(' "{')) for line in lines for cell in re.split("[,;\t:]", line)}
    return any(name_key(name) in cells for name in COLUMNS["client"])


def read_index_lists(path: Path) -> list[IndexList]:
    """The lists in a file, or in a folder or pattern with a file for each client."""
    leaves = _read_leaves(path)
    lists = _main_entry(leaves, path)
    shared = {keys: rows for keys, rows in leaves.items() if rows is not None and _is_shared(keys)}
    unused = ["/".join(keys[:2]) for keys in leaves if keys not in lists and keys not in shared]
    warn_unused(path, "entries", list(dict.fromkeys(unused)))

    if len(lists) == 1 and not _client_of(next(iter(lists))):
        lists = _rows_by_client(lists.popitem()[1])
    lists |= shared
    if not any(_client_of(keys) and len(rows) for keys, rows in lists.items()):
        raise InputError(
            f'{path} holds no list of row indices for each client. Save them as {{"CLIENT": [0, 5, 7], ...}} in JSON, '
            "or as a table with the columns row and client."
        )
    return [IndexList(_client_of(keys), split_of(*keys) or "train", rows) for keys, rows in lists.items()]


def _read_leaves(path: Path) -> Leaves:
    """All that the file holds. Among several files, the keys start with each file's name."""
    files = []
    unused = []
    for file in walk(path):
        if not file.names or suffix_of(file.path) in _SUFFIXES:
            files.append(file)
        else:
            unused.append(file.path.name)
    warn_unused(path, "files", unused)

    leaves: Leaves = {}
    for file in files:
        keys = (*file.names[:-1], stem_of(file.path)) if len(files) > 1 else ()
        leaves.update(_leaves_in(_read_content(file.path), keys, file.path))
    return leaves


def _main_entry(leaves: Leaves, path: Path) -> dict[Keys, np.ndarray]:
    """The lists of the entry with most indices. Beside it, a file may hold settings and counts.

    An entry is what lies under the same keys above the client's, not counting those that name a split.
    """
    entries: dict[Keys, Leaves] = {}
    for keys, rows in leaves.items():
        client_depth = max((depth for depth, key in enumerate(keys) if _client_of((key,))), default=0)
        name = tuple(key for key in keys[:client_depth] if not split_of(key))
        entries.setdefault(name, {})[keys] = rows
    sizes = {name: _count_distinct_rows(entry) for name, entry in entries.items()}

    numbered = [name for name, size in sizes.items() if size and name and name[-1].isdigit()]
    if len(numbered) > 1:
        raise InputError(
            f"{path} holds several sets of lists, and does not say which are for training. Name their splits, as in "
            '{"train": {"CLIENT": [0, 5], ...}, "test": {"CLIENT": [7], ...}}.'
        )
    if not entries:
        return {}
    main = max(sizes, key=sizes.__getitem__)
    equals = ["/".join(name) for name, size in sizes.items() if name and size == sizes[main] > 0]
    if len(equals) > 1:
        raise InputError(f"{path}: each of the entries {listed(equals)} may be the partition. Keep only one of them.")

    for keys, rows in entries[main].items():
        if rows is None and _client_of(keys).isdigit():
            raise InputError(f"{path}: the entry '{'/'.join(keys)}' is not a list of whole numbers. Correct it.")
    return {keys: rows for keys, rows in entries[main].items() if rows is not None}


def _count_distinct_rows(entry: Leaves) -> int:
    lists = [rows for rows in entry.values() if rows is not None]
    return len(np.unique(np.concatenate(lists))) if lists else 0


def _client_of(keys: Keys) -> str:
    """The last key that does more than name a split or say that these are indices; "" if there is none."""
    names = map(without_split, reversed(keys))
    return next((name for name in names if not _GENERIC_KEY.fullmatch(name)), "")


def _is_shared(keys: Keys) -> bool:
    """Whether the keys lead to one list of test or validation rows for all clients."""
    return not _client_of(keys) and split_of(*keys) in ("val", "test")


def _rows_by_client(clients: np.ndarray) -> dict[Keys, np.ndarray]:
    """Each client's rows, from a single list that gives each row's client, with -1 for none."""
    if len(np.unique(clients)) == len(clients):  # Numbers that never repeat are indices, not clients.
        return {}
    return {(str(client),): np.flatnonzero(clients == client) for client in np.unique(clients[clients >= 0]).tolist()}


def _read_content(path: Path) -> Any:
    """The file's content as nested dicts, lists and arrays."""
    suffix = suffix_of(path)
    if suffix in (".npy", ".npz"):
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
    return _parse_lines(text, path)


def _parse_lines(text: str, path: Path) -> dict[str, list[int]] | list[int]:
    """The list on each line, by the `NAME:` before it or else by its position.

    A single line, or one number on each line, is a single list.
    """
    lists: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        name, _, rest = line.partition("#")[0].rpartition(":")
        words = re.findall(r"[^\s,;\[\]]+", rest)
        if not all(_NUMBER.fullmatch(word) and float(word).is_integer() for word in words):
            raise InputError(f"{path}, row {number}: '{line[:40]}' is not a list of whole numbers. Correct it.")
        if name or rest.strip():
            client = name.strip(" \"'") or str(len(lists))
            lists.setdefault(client, []).extend(int(float(word)) for word in words)
    if ":" not in text and (len(lists) == 1 or all(len(rows) == 1 for rows in lists.values())):
        return [row for rows in lists.values() for row in rows]
    return lists


def _leaves_in(value: Any, keys: Keys, path: Path) -> Iterator[tuple[Keys, np.ndarray | None]]:
    """Each list of whole numbers with the keys or positions that lead to it; None for any other value."""
    check_limit(len(keys), "levels of nesting", path)
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if is_list and len(value) and isinstance(value[0], Mapping | list | np.ndarray):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves_in(item, (*keys, str(key)), path)
    elif is_list:
        yield keys, _whole_numbers(value, f"{path}: the entry '{'/'.join(keys)}'")
    else:
        yield keys, None


def _whole_numbers(items: Any, place: str) -> np.ndarray | None:
    """The list as int64, or None if it holds something else. Numbers may stand in quotes."""
    with reading(place, "a list"):
        rows = np.asarray(items)
        if rows.dtype.kind == "U" and np.char.isdecimal(rows).all():
            rows = rows.astype(float)
    if rows.dtype.kind in "iuf" and (np.isfinite(rows) & (rows == np.floor(rows))).all():
        return rows.astype(float).clip(-1, 2**53).astype(np.int64)
    if _has_gaps(items):
        raise InputError(f"{place} has a gap among its whole numbers. Correct it.")
    return None


def _has_gaps(items: Any) -> bool:
    """Whether a list holds whole numbers but for a few nulls, NaNs or words. A list of settings has fractions."""
    numbers = [float(item) for item in items if isinstance(item, int | float | np.number) and np.isfinite(float(item))]
    return len(items) > len(numbers) >= len(items) / 2 and all(number.is_integer() for number in numbers)
