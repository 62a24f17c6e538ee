"""Columns that mark the split of each row: words such as train and test, or flags such as `is_test`."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, name_unused, words_of
from fl_experiments.data.files.quoting import listed, quoted
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.table import Table, name_key
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "fold", "usage", "phase")
_SPLIT_CELLS = SPLIT_WORDS | {"publictest": "val", "privatetest": "test"}
_HELD_OUT = SPLIT_WORDS | {"holdout": "test", "heldout": "test"}
LEAST_TRAINING_SHARE = 0.55
"""Flags that leave fewer rows to train may mean something else, as `is_valid` or a one-hot `train` may."""
_YES, _NO = ("1", "true", "yes", "t"), ("0", "false", "no", "f")


def by_split_column(
    tables: list[Table], reserved: Sequence[str], ordinary: Sequence[str] = (), trusted: bool | None = None
) -> list[Table]:
    """Divide the first table by the columns that mark its rows as train, val or test, if it has any.

    Args:
        tables: The training table, and any others.
        reserved: The columns with another role, such as the label's.
        ordinary: The columns that the user named as inputs or dropped, which mark nothing.
        trusted: `data.marks`. With None, a column that only might mark rows is refused.
    """
    if trusted is False:
        return tables
    table = tables[0]
    taken = {*map(name_key, [*reserved, *ordinary])}
    free = [name for name, column in table.columns.items() if not cells.is_list(column.type)]
    free = [name for name in free if name_key(name) not in taken]
    names, marks = _marks(table, free, trusted)
    if marks is None:
        is_alone = all(other.split == "server" for other in tables[1:])
        if trusted is None and is_alone and (alike := [name for name in free if _resembles_marks(table, name)]):
            raise InputError(
                f"{table.file}: the column {listed(alike)} may mark test rows. If it does not, set data.marks=false. "
                "If it does, set data.marks=true for flags, or else write the words train, val and test in it."
            )
        return tables
    table = replace(table, columns={each: column for each, column in table.columns.items() if each not in names})
    parts = {split: replace(table.take(np.flatnonzero(marks == split)), split=split) for split in PATH_KEYS}
    counts = ", ".join(f"{len(part):,} {split}" for split, part in parts.items() if split != "server")
    log.info("Column %s marks the split: %s.", listed(names), counts)
    for other in tables[1:]:
        if len(parts[split := other.split or "test"]) and other.file != table.file:
            name_unused(table.file, "rows", [f"{names[0]}={split}"], f"The {split} rows are those of {other.file}.")
        own = _marks(other, [name for name in names if name in other.columns], trusted)[1]  # It may be the same file.
        parts[split] = other.take(np.flatnonzero(own == split)) if own is not None and split in own else other
    return [part for part in parts.values() if len(part)]


def combined_flags(flags: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """Each row's split, given the rows that are flagged for some splits. A row with two flags does not train.

    Rows without a flag train. If flags say which rows train, the others test, or get "" if flags say that too.
    """
    splits = {split for split, _ in flags}
    marks = np.full(len(flags[0][1]), "train" if "train" not in splits else "" if "test" in splits else "test", "U5")
    for split, chosen in sorted(flags, key=lambda flag: [*PATH_KEYS].index(flag[0])):
        marks[chosen] = split
    return marks


def _marks(table: Table, names: list[str], trusted: bool | None) -> tuple[list[str], np.ndarray | None]:
    """The columns among `names` that mark the split, and each row's split; None if none do."""
    for name in names:
        column = table.columns[name]
        if cells.is_text(column.type) and (_is_split_name(name) or (column[0].as_py() or "").lower() in _SPLIT_CELLS):
            found, codes = _words(table, name)
            marks = np.array([_SPLIT_CELLS.get(word, "") for word in found])[codes]
            if _divides(marks) and "" not in marks:
                return [name], marks
            if _divides(marks) and _is_split_name(name):
                raise _stray(table, name, marks == "", "train, val or test")
    flags = {}
    for name in names:
        # A column such as "test" or "training" may as well say who had a test, or who was trained.
        is_clear = name_key(name).startswith("is") or name_key(name) == "train"
        if (split := _flagged_split(name)) and (
            trusted or (is_clear and name_key(name).removeprefix("is") in SPLIT_WORDS)
        ):
            found, codes = _words(table, name)
            is_yes, is_no = (np.isin(found, words)[codes] for words in (_YES, _NO))
            if (is_yes | is_no).all():
                flags[name] = split, is_yes
            elif is_yes.any() and is_no.any() and (is_yes | is_no).mean() > 0.5:
                raise _stray(table, name, ~(is_yes | is_no), "1 or 0")
    if not flags or not _divides(marks := combined_flags([*flags.values()])):
        return [], None
    if not trusted and (marks == "train").mean() < LEAST_TRAINING_SHARE:
        return [], None
    name_unused(table.file, "rows", table.rows[marks == ""].tolist(), f"None of {listed([*flags])} marks them.")
    return [*flags], marks


def _flagged_split(name: str) -> str | None:
    """The split that a column's name speaks of, as `is_test`, `in_holdout` and `is_training_image` do."""
    first, second, *_ = (*(word.lower() for word in words_of(name)), "", "")
    inner = _HELD_OUT.get(second) if first in ("is", "in") and second not in ("valid", "dev") else None
    return _HELD_OUT.get(name_key(name).removeprefix("is")) or inner


def _words(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    """The column's distinct cells in lower case, and each row's position among them."""
    coded = pc.utf8_lower(cells.categories(table, name)).dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _divides(marks: np.ndarray) -> bool:
    """Whether some rows are marked for training, and some for validation or testing."""
    return "train" in marks and ("val" in marks or "test" in marks)


def _is_split_name(name: str) -> bool:
    return name_key(name) in _SPLIT_COLUMNS or "split" in words_of(name.lower())


def _stray(table: Table, name: str, wrong: np.ndarray, allowed: str) -> Exception:
    row = int(wrong.argmax())
    return table.error(
        row,
        f"{quoted(table.columns[name][row])} in the column '{name}' is not {allowed}. Correct it. If the column "
        "does not mark the split, set data.marks=false.",
    )


def _resembles_marks(table: Table, name: str) -> bool:
    """Whether the column looks meant to mark the split: `split` of a few codes, or `train` of true and false."""
    key = name_key(name)
    column = table.columns[name]
    is_flag = _flagged_split(name) is not None
    begins_as_marks = cells.is_text(column.type) and (column[0].as_py() or "").lower() in _HELD_OUT
    if not (is_flag or begins_as_marks or _is_split_name(name)):
        return False
    if pa.types.is_nested(column.type) or len(pc.unique(column)) > 8:
        return False
    found = set(_words(table, name)[0])
    if is_flag:
        return len(found) > 1 and found <= {*_YES, *_NO}
    if not _is_split_name(name):
        return "train" in found and len(found) > 1 and found <= _HELD_OUT.keys()
    return len(found) > 1 and bool(key in ("split", "partition") or found & _SPLIT_CELLS.keys())
