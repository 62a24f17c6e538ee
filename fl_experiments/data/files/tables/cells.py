"""The cells of one column as text, categories or numbers."""

import re
from collections.abc import Collection
from contextlib import suppress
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
SPACERS = " '’\u00a0\u202f"
NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{other}{SPACERS}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?%?$"
    r"|^(?i:[+-]?inf(inity)?)$"
    for mark, other in (".,", ",.")
}
"""The pattern of a number for each decimal mark. The other mark, or a space, may group thousands."""


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as NumPy's, with False for a null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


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
    spellings = ["" if cell in gaps else _plain_spelling(cell) for cell in cells.dictionary.to_pylist()]
    return pa.array(spellings, pa.large_string()).take(cells.indices)


def _plain_spelling(cell: str) -> str:
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell):
        return whole[1]
    return cell.lower() if cell in BOOLEANS else cell


def positions(cells: pa.Array, known: Any) -> np.ndarray:
    """Where each cell stands among the known texts, or -1."""
    return pc.index_in(cells, pa.array(known, pa.large_string())).fill_null(-1).to_numpy().astype(np.int64)


def distinct(cells: pa.Array) -> list[str]:
    """The different cells, sorted."""
    return sorted(pc.unique(cells).to_pylist())


def numbers(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The cells as float64 with NaN where there is no number, and which of those are words rather than gaps."""
    column = table.columns[name]
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), np.zeros(len(column), bool)
    cells = texts(table, name)
    given = DECIMAL_MARKS[table.file_format.decimal]
    likely = given or table.likely_decimal
    if (gaps := pc.is_in(cells, pa.array(NUMERIC_GAPS, cells.type))).true_count:
        cells = _without(cells, gaps)
    if likely == "." or not pc.match_substring(cells, ".").true_count:
        with suppress(pa.ArrowInvalid):
            bare = pc.replace_substring(cells, ",", ".") if likely == "," else cells
            bare[:100].cast(pa.float64())  # Arrow fails slowly on a whole column of words.
            return bare.cast(pa.float64()).to_numpy(zero_copy_only=False), np.zeros(len(cells), bool)
    coded = cells.dictionary_encode()  # Patterns are slow, so each spelling is parsed once.
    spellings = pc.replace_substring_regex(coded.dictionary, r"^(-?)[$€£¥]\s?|[ \x{a0}]?[$€£¥]$", r"\1")
    spellings = pc.replace_substring_regex(pc.replace_substring(spellings, "−", "-"), r"[ \x{a0}]%$", "%")
    parsed = {mark: _parse(spellings, mark).take(coded.indices) for mark in given or ".,"}
    values = _choose_reading(table, name, {mark: each.to_numpy(zero_copy_only=False) for mark, each in parsed.items()})
    return values, mask(cells.is_valid()) & np.isnan(values)


def _without(cells: pa.Array, gaps: pa.Array) -> pa.Array:
    """The cells with a null for each gap. Where it can, this shares their memory."""
    if cells.offset:
        return pc.if_else(gaps, None, cells)
    return pa.Array.from_buffers(cells.type, len(cells), [pc.invert(gaps).buffers()[1], *cells.buffers()[1:]])


def _parse(cells: pa.Array, mark: str) -> pa.Array:
    valid = pc.if_else(pc.match_substring_regex(cells, NUMBER[mark]), cells, None)
    digits = pc.replace_substring_regex(valid, f"[{'.,'.replace(mark, '')}{SPACERS}%]", "")
    values = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    return pc.if_else(pc.ends_with(valid, "%"), pc.divide(values, 100.0), values)


def _choose_reading(table: Table, name: str, readings: dict[str, np.ndarray]) -> np.ndarray:
    """Choose between the readings with a decimal point and with a decimal comma."""
    unread = {mark: np.isnan(values).sum() for mark, values in readings.items()}
    if len(readings) == 1 or unread["."] != unread[","]:
        return readings[min(unread, key=unread.__getitem__)]
    differs = np.nan_to_num(readings["."]) != np.nan_to_num(readings[","])
    if not differs.any():
        return readings["."]
    cell = texts(table, name)[int(differs.argmax())].as_py()
    # 1,234 needs evidence from another column. 1.234 needs it only where decimal commas are usual.
    if mark := decimal_mark(table) or ("," not in cell and table.likely_decimal):
        return readings[mark]
    raise table.error(
        differs.argmax(),
        f"{quoted(cell)} in the column '{name}' may have decimals or thousands. Set data.decimal to point or comma.",
    )


def decimal_mark(table: Table) -> str | None:
    """The mark that the first rows prove, by numbers such as 2.5 or 2,5 that can be read in one way only."""
    starts = [column[:1000].cast(pa.large_string()) for column in table.columns.values() if is_text(column.type)]
    cells = pc.utf8_trim_whitespace(pc.unique(pa.concat_arrays([pa.array([], pa.large_string()), *starts])))
    point, comma = (mask(pc.match_substring_regex(cells, NUMBER[mark])) for mark in ".,")
    proven = [mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()]
    return proven[0] if len(proven) == 1 else None


def checked_numbers(table: Table, name: str, fix: str | None, parsed: Any = None) -> np.ndarray:
    """The cells as numbers that fit float32, with NaN for gaps and for infinite cells.

    A word is refused with the advice `fix` or, if that is None, read as a gap. `parsed` is the result of `numbers`, if
    the caller has it.
    """
    values, stray = parsed or numbers(table, name)
    if fix and stray.any():
        cell = texts(table, name)[int(stray.argmax())]
        raise table.error(stray.argmax(), f"{quoted(cell)} in the numeric column '{name}' is not a number. {fix}")
    largest = np.finfo(np.float32).max
    if (outside := (values > largest) | (values < -largest)).any():
        if (huge := outside & np.isfinite(values)).any():
            raise table.error(
                huge.argmax(),
                f"the column '{name}' holds {quoted(values[huge.argmax()])}, which is infinite as a 32-bit number. "
                "Correct the cell, or leave it empty.",
            )
        return np.where(outside, np.nan, values)
    return values
