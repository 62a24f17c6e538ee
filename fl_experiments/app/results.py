"""Stored runs as data frames and as a report, whichever release wrote them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.records import results
from fl_experiments.records.results import StoredRun

if TYPE_CHECKING:
    from pandas import DataFrame


def read_runs(folders: Iterable[str | Path]) -> list[StoredRun]:
    """Every run in or below `folders`, with its settings upgraded."""
    return results.read_runs(folders, upgrade)


def write_report(folders: Sequence[Path], output: Path, target: float | None = None) -> str:
    """Compare the runs in `folders`, write the report's files into `output`, and return the terminal's table."""
    from fl_experiments.records.report import page

    return page.write_report(read_runs(folders), ", ".join(folder.resolve().name for folder in folders), output, target)


def load_results(*folders: str | Path) -> "DataFrame":
    """A row per run: its folder, status, settings, last metrics and, under `best/`, those of its best round."""
    import pandas

    return pandas.DataFrame([_result_row(run) for run in read_runs(folders)])


def load_metrics(*folders: str | Path) -> "DataFrame":
    """A row per run and round. Merge with `load_results` on `folder` for the settings."""
    import pandas

    rows = [{"folder": str(run.folder), **metrics} for run in read_runs(folders) for metrics in run.history]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=["folder", "round"])


def _result_row(run: StoredRun) -> dict[str, Any]:
    best = run.section("best")
    return {
        "folder": str(run.folder),
        "status": run.status,
        "rounds_done": run.result.get("rounds"),  # `rounds` and `engine` are settings too.
        "engine_used": run.result.get("engine"),
        "error": run.result.get("error"),
        **run.settings,
        **run.section("metrics"),
        "best/round": best.get("round"),
        **{f"best/{name}": value for name, value in best.get("metrics", {}).items()},
        **{f"seconds/{name}": value for name, value in run.section("seconds").items()},
    }
