"""The row of totals with which a spreadsheet often ends. It is no example, whatever stands in its label's cell."""

import logging
from dataclasses import replace
from itertools import islice

import numpy as np

from fl_experiments.data.files.tables.cells import is_text, positions
from fl_experiments.data.files.tables.table import Table

log = logging.getLogger(__name__)

_WORDS = [
    spell(word) + colon
    for word in ("total", "totals", "grand total", "sum")
    for spell in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
]


def with_totals_noted(table: Table) -> Table:
    """The table with its `totals`. The word may stand in a row index, so call this before that is left out."""
    if len(table.columns) < 2:
        return table
    totals: set[str] = set()
    for column in islice(table.columns.values(), 2):
        if not is_text(column.type):
            continue
        rows = np.flatnonzero(positions(column, _WORDS) >= 0)
        is_once_in_each_file = len(np.unique(table.file_numbers[rows])) == len(rows)
        if is_once_in_each_file and 2 * len(rows) < len(table):  # Otherwise the word is a category.
            totals.update(map(table.place, rows))
    return replace(table, totals=frozenset(totals))


def without_totals(table: Table) -> Table:
    """The table without those of its `totals` that are the last row of their file."""
    if not table.totals:
        return table
    last_rows = np.flatnonzero(np.diff(table.file_numbers, append=-1))
    skipped = [row for row in last_rows if table.place(row) in table.totals]
    if not skipped:
        return table
    log.warning(
        "%d rows of totals are skipped (first: %s). If such a row is an example, move it up from the end of its file.",
        len(skipped),
        table.place(skipped[0]),
    )
    return table.take(np.delete(np.arange(len(table)), skipped))
