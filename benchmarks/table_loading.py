"""Time and peak memory of loading and encoding a table of 20 columns, each form in a fresh process.

It fails if checking a million rows for copies and ids adds more than a fifth to their loading.

Run: python benchmarks/table_loading.py
"""

import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fl_experiments.data.files.tables import features
from fl_experiments.data.repeats import repeats_in
from fl_experiments.data.sources.table import table

FORMS = [
    ("csv", 100_000, 1, 0),
    ("csv", 1_000_000, 1, 0),
    ("csv", 1_000_000, 1, 100_000),
    ("csv", 1_000_000, 1000, 0),
    ("jsonl", 1_000_000, 1, 0),
    ("jsonl", 1_000_000, 1000, 0),
]
"""The extension, the rows in all, the number of files, and the rows that are copies."""


def write_table(folder: Path, extension: str, rows: int, files: int, copies: int) -> None:
    """A client, a label, a running number, three columns of categories, and 14 of numbers with 1% gaps."""
    rng = np.random.default_rng(0)
    columns = {"site": rng.integers(1000, size=rows), "label": rng.integers(5, size=rows)}
    columns |= {f"kind{at}": rng.choice(["red", "green", "blue", "grey"], rows) for at in range(3)}
    columns |= {f"x{at}": pa.array(rng.normal(size=rows).round(5), mask=rng.random(rows) < 0.01) for at in range(14)}
    whole = pa.table(columns).take(rng.permutation(np.arange(rows) % (rows - copies)))
    whole, each = whole.append_column("number", pa.array(np.arange(rows))), rows // files
    folder.mkdir()
    for number in range(files):
        part, path = whole.slice(number * each, each), folder / f"{number}.{extension}"
        if extension == "csv":
            pyarrow.csv.write_csv(part, path)
        else:
            part.to_pandas().to_json(path, orient="records", lines=True)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path: Path) -> tuple[float, float, float, float]:
    """The seconds, CPU seconds and megabytes of loading; and the seconds of the checks for ids and copies."""
    logging.disable(logging.WARNING)
    checks = time_running_numbers()
    memory, wall, processor = peak_megabytes(), time.perf_counter(), time.process_time()
    dataset = table(path, test_path=None, val_path=None, server_path=None, marks=None, label="label", client="site")
    assert dataset.client is not None
    dataset.encode(np.arange(dataset.size * 4 // 5), dataset.client)
    loaded = time.perf_counter()
    spent = loaded - wall - sum(checks), time.process_time() - processor, peak_megabytes() - memory
    assert repeats_in(dataset).doubt is None
    return *spent, sum(checks) + time.perf_counter() - loaded


def time_running_numbers() -> list[float]:
    """The list that will hold the seconds of each check for a running number, which happens as a table is loaded."""
    seconds, check = [], features.is_running_number

    def timed(*arguments: Any) -> bool:
        began = time.perf_counter()
        found = check(*arguments)
        seconds.append(time.perf_counter() - began)
        return found

    features.is_running_number = timed
    return seconds


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    print(
        "| Form | Rows | Copies | Files | Size (MB) | Seconds | CPU seconds | Memory above imports (MB) | Checks add |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    missed = False
    for extension, rows, files, copies in FORMS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "table"
            # A child starts from its parent's peak, so that must stay low.
            in_fresh_process(write_table, folder, extension, rows, files, copies)
            size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
            wall, processor, memory, checks = in_fresh_process(measure, folder)
        print(
            f"| {extension} | {rows:,} | {copies:,} | {files:,} | {size:.0f} | {wall:.1f} | {processor:.1f} | "
            f"{memory:.0f} | {checks / wall:.0%} |"
        )
        missed |= rows >= 1_000_000 and checks > wall / 5
    sys.exit(missed)


if __name__ == "__main__":
    main()
