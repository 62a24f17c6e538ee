"""Quotes in delimited text. Arrow silently merges rows at a quote that opens no cell, so they are checked first."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

QUOTED = '"[^"]*(?:""[^"]*)*"'
"""The pattern of a cell in quotes, inside which a quote is doubled."""
_QUOTED_ON_ONE_LINE = '"[^"\n]*(?:""[^"\n]*)*"'


def with_valid_quotes(text: str, delimiter: str, quotes: bool | None, path: Path) -> str:
    """The text in a form that Arrow reads rightly, or a refusal. `quotes` is `data.quotes`."""
    if quotes is False:
        return _quote_every_cell(text, delimiter)
    tidied = without_surplus_spaces(text, delimiter)
    if '"' not in tidied:
        return tidied

    up_to_last_quote = tidied[: tidied.find("\n", tidied.rfind('"')) + 1].encode()
    if _matches(up_to_last_quote, _cells_pattern(delimiter, _QUOTED_ON_ONE_LINE)):
        return tidied
    valid_cells = _cells_pattern(delimiter, QUOTED)
    if _matches(up_to_last_quote, valid_cells):
        if quotes is None:
            _refuse_merged_lines(tidied, delimiter, path)
        return tidied
    if delimiter == "\t" and quotes is None:  # TSV is often written without quoting.
        log.info("%s: quotes do not pair up, so they are read as ordinary characters.", path)
        return _quote_every_cell(text, delimiter)

    rows = enumerate(row_texts(tidied, delimiter), 1)
    number = next(number for number, row in rows if not re.match(valid_cells, row))
    raise InputError(
        f"{path}, row {number}: a quoted cell does not end properly. The file is cut short, or a quote inside a cell "
        'must be doubled (""). If its quotes are ordinary characters, set data.quotes=false.'
    )


def row_texts(text: str, delimiter: str) -> Iterator[str]:
    """The text of each row, which may span lines where a cell is in quotes."""
    escaped = re.escape(delimiter)
    cell = f"(?: *{QUOTED})?[^{escaped}\n]*"
    return (row[0] for row in re.finditer(f"{cell}(?:{escaped}{cell})*\n", text))


def without_surplus_spaces(text: str, delimiter: str) -> str:
    """Remove the spaces that would hide a quote from Arrow, or that it would take for empty cells."""
    if delimiter == " ":
        return _with_single_spaces(text)
    if " " not in text or ' "' not in text:  # The first is far quicker to rule out.
        return text
    at_start_of_cell = f"(?<![^{re.escape(delimiter)}\n])"
    return re.sub(f"{at_start_of_cell}(?: *({QUOTED})| +)", r"\1", text)


def _with_single_spaces(text: str) -> str:
    """The text with one space between cells, and none at either end of a line. Quoted cells stay as they are."""
    if '"' not in text:
        lines = text.replace("\t", " ").split("\n")
        return "\n".join(" ".join(filter(None, line.split(" "))) for line in lines)
    quoted_cell = f"(?<![^ \t\n])(?P<cell>{QUOTED})"
    at_either_end = "(?<![^\n])[ \t]+|[ \t]+(?=\n)"
    between_cells = "(?P<between>[ \t]+)"
    return re.sub(
        f"{quoted_cell}|{at_either_end}|{between_cells}",
        lambda match: " " if match["between"] else match["cell"] or "",
        text,
    )


def _cells_pattern(delimiter: str, quoted_cell: str) -> str:
    """The pattern of a text in which each cell is a `quoted_cell`, or else does not start with a quote."""
    ends = re.escape(delimiter) + "\n"
    return f'^(?:(?:{quoted_cell}|[^"{ends}][^{ends}]*)?[{ends}])*$'


def _matches(content: bytes, pattern: str) -> bool:
    """Match with Arrow, which takes linear time on a large file. The bytes become one Arrow string without a copy."""
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    string = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(content)])
    return pc.match_substring_regex(string, pattern)[0].as_py()


def _quote_every_cell(text: str, delimiter: str) -> str:
    """The text with each cell put in quotes, so that the quotes which it has are ordinary characters."""
    if delimiter == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    inner = text[:-1].replace('"', '""').replace(delimiter, f'"{delimiter}"').replace("\n", '"\n"')
    return f'"{inner}"\n'


def _refuse_merged_lines(text: str, delimiter: str, path: Path) -> None:
    """Refuse a quoted cell that spans several lines, each of which could be a whole row by itself."""
    rows = list(row_texts(text, delimiter))
    merged = {number: row for number, row in enumerate(rows, 1) if row.count("\n") > 1}
    if delimiter not in "\t ":
        # Files with commas or semicolons do quote their cells. Only a quote that could be a whole cell is in doubt.
        escaped = re.escape(delimiter)
        if not all(re.search(f'(?:^|{escaped})"[{escaped}\n]', row) for row in merged.values()):
            return

    single_lines = [row for row in rows if row.count("\n") == 1 and row.strip()] or rows[0].split("\n")
    usual_delimiters = Counter(line.count(delimiter) for line in single_lines).most_common(1)[0][0]
    merged_lines = [line for row in merged.values() for line in row.split("\n") if line]
    if usual_delimiters and merged and all(line.count(delimiter) == usual_delimiters for line in merged_lines):
        raise InputError(
            f"{path}, row {min(merged)}: a quote may open a cell of several lines, or be an ordinary character in a "
            "row of its own. For the first, set data.quotes=true. For the second, set data.quotes=false."
        )
