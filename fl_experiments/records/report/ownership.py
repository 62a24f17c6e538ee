"""Tells a report's own files from a user's of the same names, which are never replaced."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fl_experiments.errors import InputError

SIGNATURE = "Written by fl_experiments.report"
MARKS = {
    "summary.csv": ",finished,diverged,failed,",
    "table.csv": "p_holm",
    "table.md": SIGNATURE,
    "table.tex": SIGNATURE,
    "report.html": "font: 15px/1.5 system-ui, sans-serif; color: #222b38",
    "multirun.yaml": "_target_: fl_experiments",
}
"""Text that each file has held in every format."""


def require_own_report(folder: Path, figures: Iterable[Path] = ()) -> None:
    """Refuse a folder in which a report, with these figures, would replace a file that no report wrote."""
    foreign = [folder / name for name, mark in MARKS.items() if not _holds(folder / name, mark)]
    foreign += [path for path in figures if not is_own_figure(path)]
    for path in foreign:
        if path.exists():
            raise InputError(
                f"{path} was not written by a report, and would be replaced. Move it, or choose another folder."
            )


def is_own_figure(path: Path) -> bool:
    """Whether a report wrote this figure under this name. A copy that the user has renamed is theirs to keep."""
    return _holds(path, f"{SIGNATURE} as {path.name}")


def _holds(path: Path, text: str) -> bool:
    with suppress(OSError):
        return text.encode() in path.read_bytes()
    return False
