"""The cells of one column as text, categories or numbers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.data.files.quoting import quoted
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import DECIMAL_MARKS
from fl_experiments.errors import InputError

SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"]
GAPS = ["", "NA", "na", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "?", "<NA>", "\\N", *SPREADSHEET_ERRORS]
NUMERIC_GAPS = [*GAPS, "null", "Null", "None", "none", "-", "--", "–", "—", "."]
"""The spellings of a missing value among numbers. They are more than GAPS, since "none" is a common category."""
BOOLEANS = ["TRUE", "True", "FALSE", "False"]
_THOUSANDS_SPACERS = " '’\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}
NUMBER = {
    mark: (
        rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{other}{_THOUSANDS_SPACERS}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][+-]?\d+)?%?$"
        r"|^(?i:[+-]?inf(inity)?)$"
    )
    for mark, other in _OTHER_MARK.items()
}
"""The pattern of a number for each decimal mark. The other mark, or a space, may group thousands."""
Numbers = tuple[np.ndarray, np.ndarray]
"""What `numbers` gives: the values, and which cells are words."""


def is_text(kind: pa.DataType) -> bool:
    """Whether this is any of Arrow's string types."""
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    """Whether this is any of Arrow's list types."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as NumPy's, with False for a null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def is_filled(column: pa.Array) -> np.ndarray:
    """Which cells are neither null nor an empty text."""
    return mask(pc.not_equal(column, "") if is_text(column.type) else column.is_valid())


def filled_rows(table: Table) -> np.ndarray:
    """The positions of the rows that have any filled cell. A table without one is refused."""
    has_data = np.zeros(len(table), bool)
    for column in table.columns.values():
        has_data |= is_filled(column)
        if has_data.all():
            break
    if not has_data.any():
        raise InputError(f"{table.file} has no rows of data. Name a file with a header and rows below it.")
    return np.flatnonzero(has_data)


def has_comma(column: pa.Array) -> bool:
    """A quick test of a column's bytes. If the column is a slice, the comma may lie outside it."""
    return is_text(column.type) and ord(",") in np.frombuffer(column.buffers()[2] or b"", np.uint8)


def texts(table: Table, name: str) -> pa.Array:
    """The cells as written, with "" for an empty one."""
    column = table.columns[name]
    try:
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        return column.cast(pa.large_string()).fill_null("")
    except pa.ArrowException:
        raise InputError(
            f"{table.file}: the column '{name}' holds {column.type}, not one number or text per row. "
            "Name another column, or leave it out with data.drop."
        ) from None


def categories(table: Table, name: str, gaps: Collection[str] = GAPS) -> pa.Array:
    """The cells as categories, with "" for each of the `gaps`. 1 and 1.0 are the same; 007 and 7 are not."""
    cells = texts(table, name).dictionary_encode()
    spellings = ["" if cell in gaps else category_name(cell) for cell in cells.dictionary.to_pylist()]
    return pa.array(spellings, pa.large_string()).take(cells.indices)


def category_name(cell: str) -> str:
    """The one spelling of a category: `1` for `1.0`, and `true` for `TRUE`."""
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell):
        return whole[1]
    return cell.lower() if cell in BOOLEANS else cell


def positions(cells: pa.Array, known: Any) -> np.ndarray:
    """Where each cell stands among the known texts, or -1."""
    return pc.index_in(cells, pa.array(known, pa.large_string())).fill_null(-1).to_numpy().astype(np.int64)


def distinct(cells: pa.Array) -> list[str]:
    """The different cells, sorted."""
    return sorted(pc.unique(cells).to_pylist())


def numbers(table: Table, name: str) -> Numbers:
    """The cells as float64, with NaN where there is no number; and which cells are words rather than gaps."""
    column = table.columns[name]
    no_words = np.zeros(len(column), bool)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), no_words

    cells = _with_null_gaps(texts(table, name))
    given_mark = DECIMAL_MARKS[table.file_format.decimal]
    likely_marks = {mark.likely for mark in set(table.decimal_marks)}
    shared_mark = likely_marks.pop() if len(likely_marks) == 1 else ""
    if (values := _parse_plain(cells, given_mark or shared_mark)) is not None:
        return values, no_words

    coded = cells.dictionary_encode()  # Patterns are slow, so each spelling is parsed once.
    spellings = _without_currency(coded.dictionary)
    readings = {
        mark: _parse_formatted(spellings, mark).take(coded.indices).to_numpy(zero_copy_only=False)
        for mark in given_mark or ".,"
    }
    values = readings[given_mark] if given_mark else _choose_reading(table, name, readings["."], readings[","])
    return values, mask(cells.is_valid()) & np.isnan(values)


def _with_null_gaps(cells: pa.Array) -> pa.Array:
    """The cells with a null for each gap. Where it can, this shares their memory."""
    is_gap = pc.is_in(cells, pa.array(NUMERIC_GAPS, cells.type))
    if not is_gap.true_count:
        return cells
    if cells.offset:
        cells = pa.concat_arrays([cells])  # `if_else` would damage a slice's last text in pyarrow before 24
    validity = pc.invert(is_gap).buffers()[1]
    return pa.Array.from_buffers(cells.type, len(cells), [validity, *cells.buffers()[1:]])


def _parse_plain(cells: pa.Array, mark: str) -> np.ndarray | None:
    """The fast path: the values if all cells are bare numbers with this decimal mark, and otherwise None."""
    if mark != "." and pc.match_substring(cells, ".").true_count:
        return None
    if mark == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        cells[:100].cast(pa.float64())  # Arrow fails slowly on a whole column of words.
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _without_currency(cells: pa.Array) -> pa.Array:
    """The cells without a currency sign or a space before `%`, and with a hyphen for a typographic minus."""
    cells = pc.replace_substring_regex(cells, r"^(-?)[$€£¥]\s?|[ \x{a0}]?[$€£¥]$", r"\1")
    cells = pc.replace_substring(cells, "−", "-")
    return pc.replace_substring_regex(cells, r"[ \x{a0}]%$", "%")


def _parse_formatted(cells: pa.Array, mark: str) -> pa.Array:
    """The values of the cells that fit `NUMBER[mark]`, and null for the others."""
    valid = pc.if_else(pc.match_substring_regex(cells, NUMBER[mark]), cells, None)
    digits = pc.replace_substring_regex(valid, f"[{_OTHER_MARK[mark]}{_THOUSANDS_SPACERS}%]", "")
    values = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    return pc.if_else(pc.ends_with(valid, "%"), pc.divide(values, 100.0), values)


def _choose_reading(table: Table, name: str, with_point: np.ndarray, with_comma: np.ndarray) -> np.ndarray:
    """For each file, the reading that makes numbers of more of its cells, or else the one that the file proves."""
    file = table.file_numbers
    comma_lead = np.bincount(file, np.isnan(with_point).astype(int) - np.isnan(with_comma))[file]
    proven = np.array([mark.proven for mark in table.decimal_marks])[file]
    marks = np.select([comma_lead > 0, comma_lead < 0], [",", "."], proven)

    # 1,234 always needs proof. 1.234 needs it only where decimal commas are usual.
    is_open = (marks == "") & (np.nan_to_num(with_point) != np.nan_to_num(with_comma))
    if is_open.any():
        cells = texts(table, name)
        has_usual_mark = np.array([bool(mark.usual) for mark in table.decimal_marks])[file]
        is_ambiguous = is_open & (mask(pc.match_substring(cells, ",")) | ~has_usual_mark)
        if is_ambiguous.any():
            position = int(is_ambiguous.argmax())
            fix = "Set data.decimal to point or comma."
            if table.files:
                fix += " That applies to all files, so if they differ, first save them with the same mark."
            cell = quoted(cells[position].as_py())
            raise table.error(position, f"{cell} in the column '{name}' may have decimals or thousands. {fix}")
    return np.where(marks == ",", with_comma, with_point)


def with_proven_marks(table: Table, lists: Sequence[str]) -> Table:
    """The table with the decimal mark that each file's first rows prove, by numbers such as 2.5 or 2,5.

    The columns `lists` may hold lists of labels such as 2,5, and so prove no comma. Nor does one that holds 2,5,7.
    """
    columns = {name: column for name, column in table.columns.items() if is_text(column.type)}
    all_have_usual_marks = all(mark.usual for mark in table.decimal_marks)
    if not columns or (all_have_usual_marks and not any(map(has_comma, columns.values()))):
        return table

    file = table.file_numbers
    starts = np.searchsorted(file, np.arange(len(table.decimal_marks) + 1))
    rows_of_each = np.clip(10_000 // len(table.decimal_marks), 20, 1000)
    sample = np.concatenate([np.arange(start, min(start + rows_of_each, end)) for start, end in pairwise(starts)])
    cells = pa.concat_arrays([column.take(sample).cast(pa.large_string()) for column in columns.values()])
    coded = cells.fill_null("").dictionary_encode()
    codes = coded.indices.to_numpy().reshape(len(columns), len(sample))
    fits_point = mask(pc.match_substring_regex(coded.dictionary, NUMBER["."]))[codes]
    fits_comma = mask(pc.match_substring_regex(coded.dictionary, NUMBER[","]))[codes]

    list_columns = {table.lookup(name) for name in lists}
    long_lists = mask(pc.match_substring_regex(coded.dictionary, r"^\d+(, ?\d+){2,}$"))[codes] & ~fits_point
    is_no_list = np.array([name not in list_columns for name in columns]) & ~long_lists.any(axis=1)
    need_point = set(file[sample][(fits_point & ~fits_comma).any(axis=0)])
    need_comma = set(file[sample][(fits_comma & ~fits_point)[is_no_list].any(axis=0)])
    proven = dict.fromkeys(need_point - need_comma, ".") | dict.fromkeys(need_comma - need_point, ",")
    marks = [mark._replace(proven=proven.get(number, "")) for number, mark in enumerate(table.decimal_marks)]
    if "," in proven.values():  # Beside a file of decimal commas, a point needs proof too.
        marks = [mark._replace(usual="") for mark in marks]
    return replace(table, decimal_marks=tuple(marks))


def checked_numbers(table: Table, name: str, fix: str | None, parsed: Numbers | None = None) -> np.ndarray:
    """The cells as numbers that fit float32, with NaN for gaps and for infinite cells.

    A word is refused with the advice `fix` or, if that is None, read as a gap. `parsed` is the result of `numbers`, if
    the caller has it.
    """
    values, is_word = parsed or numbers(table, name)
    if fix and is_word.any():
        position = int(is_word.argmax())
        cell = texts(table, name)[position]
        raise table.error(position, f"{quoted(cell)} in the numeric column '{name}' is not a number. {fix}")

    largest = np.finfo(np.float32).max
    overflows = (values > largest) | (values < -largest)
    if not overflows.any():
        return values
    if (is_huge := overflows & np.isfinite(values)).any():
        raise table.error(
            is_huge.argmax(),
            f"the column '{name}' holds {quoted(values[is_huge.argmax()])}, which is infinite as a 32-bit number. "
            "Correct the cell, or leave it empty.",
        )
    return np.where(overflows, np.nan, values)
