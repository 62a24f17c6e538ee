"""Columns that mark the split of each row: words such as train and test, or flags such as `is_test`."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, warn_unused, words_of
from fl_experiments.data.files.quoting import listed, quoted
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.table import Table, name_key
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "fold", "usage", "phase")
_SPLIT_CELLS = SPLIT_WORDS | {"publictest": "val", "privatetest": "test"}
"""The cells that mark a row. The last two are FER2013's."""
_FLAG_WORDS = SPLIT_WORDS | {"holdout": "test", "heldout": "test"}
"""The words in the name of a column of flags."""
LEAST_TRAINING_SHARE = 0.55
"""Flags that leave fewer rows to train may mean something else, as `is_valid` or a one-hot `train` may."""
_YES = ("1", "true", "yes", "t")
_NO = ("0", "false", "no", "f")
Marks = tuple[list[str], np.ndarray]
"""The names of the columns that mark the split, and each row's split. It is "" for a row that is not to be used."""


def by_split_column(
    tables: list[Table], reserved: Sequence[str], ordinary: Sequence[str] = (), use_marks: bool | None = None
) -> list[Table]:
    """Divide the first table by the columns that mark its rows as train, val or test, if it has any.

    Args:
        tables: The training table, and any others.
        reserved: The columns with another role, such as the label's.
        ordinary: The columns that the user named as inputs or dropped, which mark nothing.
        use_marks: `data.marks`. With None, a column that only might mark rows is refused.
    """
    if use_marks is False:
        return tables
    table, *others = tables
    taken = {name_key(name) for name in (*reserved, *ordinary)}
    candidates = [
        name for name, column in table.columns.items() if name_key(name) not in taken and not cells.is_list(column.type)
    ]
    marks = _find_marks(table, candidates, use_marks)
    if marks is None:
        if use_marks is None and all(other.split == "server" for other in others):
            _refuse_doubtful_columns(table, candidates)
        return tables

    names, splits = marks
    table = replace(table, columns={name: column for name, column in table.columns.items() if name not in names})
    by_split = {split: replace(table.take(np.flatnonzero(splits == split)), split=split) for split in PATH_KEYS}
    counts = ", ".join(f"{len(by_split[split]):,} {split}" for split in ("train", "val", "test"))
    log.info("Column %s marks the split: %s.", listed(names), counts)

    for other in others:  # A split that has a table of its own takes its rows from there.
        split = other.split or "test"
        if len(by_split[split]) and other.file != table.file:
            warn_unused(table.file, "rows", [f"{names[0]}={split}"], f"The {split} rows are those of {other.file}.")
        by_split[split] = other
        # It may be the same file, of which only the rows with that mark are meant.
        other_marks = _find_marks(other, [name for name in names if name in other.columns], use_marks)
        if other_marks is not None and split in other_marks[1]:
            by_split[split] = other.take(np.flatnonzero(other_marks[1] == split))
    return [piece for piece in by_split.values() if len(piece)]


def combined_flags(flags: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """Each row's split, given the rows that are flagged for some splits. A row with two flags does not train.

    Rows without a flag train. If flags say which rows train, the others test, or get "" if flags say that too.
    """
    flagged = {split for split, _ in flags}
    if "train" not in flagged:
        default = "train"
    elif "test" not in flagged:
        default = "test"
    else:
        default = ""
    splits = np.full(len(flags[0][1]), default, "U5")
    for split, is_flagged in sorted(flags, key=lambda flag: list(PATH_KEYS).index(flag[0])):
        splits[is_flagged] = split
    return splits


def _find_marks(table: Table, names: list[str], use_marks: bool | None) -> Marks | None:
    """The marks in the columns `names`, or None if they have none."""
    return _marks_from_words(table, names) or _marks_from_flags(table, names, is_confirmed=bool(use_marks))


def _marks_from_words(table: Table, names: list[str]) -> Marks | None:
    for name in names:
        if not cells.is_text(table.columns[name].type):
            continue
        if not _is_split_name(name) and _first_word(table, name) not in _SPLIT_CELLS:
            continue
        words, codes = _words(table, name)
        splits = np.array([_SPLIT_CELLS.get(word, "") for word in words])[codes]
        if not _divides(splits):
            continue
        if "" not in splits:
            return [name], splits
        if _is_split_name(name):
            raise _bad_cell(table, name, splits == "", "train, val or test")
    return None


def _marks_from_flags(table: Table, names: list[str], is_confirmed: bool) -> Marks | None:
    """With `is_confirmed`, the user has said that flags are marks. Otherwise only those that leave no doubt are."""
    flags = {}
    for name in names:
        split = _flagged_split(name)
        if split is None or not (is_confirmed or _is_clear_flag_name(name)):
            continue
        words, codes = _words(table, name)
        is_yes = np.isin(words, _YES)[codes]
        is_no = np.isin(words, _NO)[codes]
        is_flag = is_yes | is_no
        if is_flag.all():
            flags[name] = split, is_yes
        elif is_yes.any() and is_no.any() and is_flag.mean() > 0.5:
            raise _bad_cell(table, name, ~is_flag, "1 or 0")
    if not flags:
        return None

    splits = combined_flags(list(flags.values()))
    if not _divides(splits):
        return None
    if not is_confirmed and (splits == "train").mean() < LEAST_TRAINING_SHARE:
        return None
    warn_unused(table.file, "rows", table.rows[splits == ""].tolist(), f"None of {listed(list(flags))} marks them.")
    return list(flags), splits


def _flagged_split(name: str) -> str | None:
    """The split that a column's name speaks of, as `is_test`, `in_holdout` and `is_training_image` do."""
    if split := _FLAG_WORDS.get(name_key(name).removeprefix("is")):
        return split
    words = [word.lower() for word in words_of(name)]
    if len(words) > 1 and words[0] in ("is", "in") and words[1] not in ("valid", "dev"):  # not is_valid_email
        return _FLAG_WORDS.get(words[1])
    return None


def _is_clear_flag_name(name: str) -> bool:
    """Whether it is `train` or like `is_test`. A column `test` or `training` may as well say who had one."""
    key = name_key(name)
    return key == "train" or (key.startswith("is") and key.removeprefix("is") in SPLIT_WORDS)


def _is_split_name(name: str) -> bool:
    return name_key(name) in _SPLIT_COLUMNS or "split" in words_of(name.lower())


def _first_word(table: Table, name: str) -> str:
    """The column's first cell in lower case, or "" if it is no text."""
    column = table.columns[name]
    return (column[0].as_py() or "").lower() if cells.is_text(column.type) else ""


def _words(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    """The column's distinct cells in lower case, and each row's position among them."""
    coded = pc.utf8_lower(cells.categories(table, name)).dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _divides(splits: np.ndarray) -> bool:
    """Whether some rows are marked for training, and some for validation or testing."""
    return "train" in splits and ("val" in splits or "test" in splits)


def _bad_cell(table: Table, name: str, is_wrong: np.ndarray, allowed: str) -> InputError:
    position = int(is_wrong.argmax())
    return table.error(
        position,
        f"{quoted(table.columns[name][position])} in the column '{name}' is not {allowed}. Correct it. If the column "
        "does not mark the split, set data.marks=false.",
    )


def _refuse_doubtful_columns(table: Table, names: list[str]) -> None:
    if doubtful := [name for name in names if _resembles_marks(table, name)]:
        raise InputError(
            f"{table.file}: the column {listed(doubtful)} may mark test rows. If it does not, set data.marks=false. "
            "If it does, set data.marks=true for flags, or else write the words train, val and test in it."
        )


def _resembles_marks(table: Table, name: str) -> bool:
    """Whether the column looks meant to mark the split: `split` of a few codes, or `train` of true and false."""
    column = table.columns[name]
    is_flag_name = _flagged_split(name) is not None
    if not (is_flag_name or _is_split_name(name) or _first_word(table, name) in _FLAG_WORDS):
        return False
    if pa.types.is_nested(column.type) or len(pc.unique(column)) > 8:
        return False
    words = set(_words(table, name)[0])
    if len(words) < 2:
        return False
    if is_flag_name:
        return words <= {*_YES, *_NO}
    if _is_split_name(name):
        return name_key(name) in ("split", "partition") or not words.isdisjoint(_SPLIT_CELLS)
    return "train" in words and words <= _FLAG_WORDS.keys()
