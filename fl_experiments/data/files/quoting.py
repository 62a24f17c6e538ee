"""How messages quote a user's data: briefly, and under differential privacy not at all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fl_experiments.errors import suggest

HIDDEN = "<private>"
LONGEST = 60
"""The characters of one text that a message shows."""
_hidden = False  # not a context variable, since the readers' threads must see it too


@contextmanager
def cells_hidden(hidden: bool) -> Iterator[None]:
    """While this holds, no message or log line shows a cell of the data."""
    global _hidden
    before = _hidden
    _hidden = hidden
    try:
        yield
    finally:
        _hidden = before


def are_cells_hidden() -> bool:
    """Whether the data that is being read is private."""
    return _hidden


def listed(names: Sequence[object], count: int = 8) -> str:
    """The first few names of files, columns or arrays, in quotes."""
    return ", ".join(f"'{str(name)[:LONGEST]}'" for name in names[:count]) + (", ..." if len(names) > count else "")


def brief(cells: Sequence[object], count: int = 8) -> str:
    """The first few cells in quotes, such as labels or the ids of clients."""
    return unless_hidden(listed(cells, count))


def quoted(cell: object) -> str:
    """One cell in quotes."""
    return brief([cell])


def unless_hidden(text: str) -> str:
    """A text that may hold cells, such as a parser's message."""
    return HIDDEN if _hidden else text


def suggest_cell(given: str, cells: Iterable[str]) -> str:
    """A sentence that offers the cell nearest to what the user gave."""
    return "Check its spelling." if _hidden else suggest(given, (cell[: 10 * LONGEST] for cell in cells))
