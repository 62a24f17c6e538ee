"""How messages quote a user's data: briefly, and under differential privacy not at all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fl_experiments.errors import suggest

HIDDEN = "<private>"
LONGEST = 60
"""A message shows at most this many characters of one text."""
_hidden = False  # not a context variable, since the readers' threads must see it too


@contextmanager
def cells_hidden(hidden: bool) -> Iterator[None]:
    """If `hidden`, no message or log line within this context shows a cell of the data."""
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
    """The first few names of files, columns or arrays, in quotes. Names are shown even if the data is private."""
    shown = [f"'{str(name)[:LONGEST]}'" for name in names[:count]]
    if len(names) > count:
        shown.append("...")
    return ", ".join(shown)


def brief(cells: Sequence[object], count: int = 8) -> str:
    """The first few cells in quotes, such as labels or the ids of clients; or HIDDEN if the data is private."""
    return unless_hidden(listed(cells, count))


def quoted(cell: object) -> str:
    """One cell in quotes, or HIDDEN if the data is private."""
    return brief([cell])


def unless_hidden(text: str) -> str:
    """A text that may hold cells, such as a parser's message; or HIDDEN if the data is private."""
    return HIDDEN if _hidden else text


def suggest_cell(given: str, cells: Iterable[str]) -> str:
    """A sentence that offers the cell nearest to what the user gave."""
    return "Check its spelling." if _hidden else suggest(given, (cell[: 10 * LONGEST] for cell in cells))
