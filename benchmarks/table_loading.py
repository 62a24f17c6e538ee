"""Time and peak memory of loading and encoding a table of 20 columns, each form in a fresh process.

Run: python benchmarks/table_loading.py
"""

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

from fl_experiments.data.sources.table import table

FORMS = [
    ("csv", 100_000, 1),
    ("csv", 1_000_000, 1),
    ("csv", 1_000_000, 1000),
    ("jsonl", 1_000_000, 1),
    ("jsonl", 1_000_000, 1000),
]
"""The extension, the rows in all, and the number of files."""


def write_table(folder: Path, extension: str, rows: int, files: int) -> None:
    """A client, a label, three columns of categories, and 15 of numbers with 1% gaps."""
    rng = np.random.default_rng(0)
    columns = {"site": rng.integers(1000, size=rows), "label": rng.integers(5, size=rows)}
    columns |= {f"kind{at}": rng.choice(["red", "green", "blue", "grey"], rows) for at in range(3)}
    columns |= {f"x{at}": pa.array(rng.normal(size=rows).round(5), mask=rng.random(rows) < 0.01) for at in range(15)}
    whole, each = pa.table(columns), rows // files
    folder.mkdir()
    for number in range(files):
        part, path = whole.slice(number * each, each), folder / f"{number}.{extension}"
        if extension == "csv":
            pyarrow.csv.write_csv(part, path)
        else:
            part.to_pandas().to_json(path, orient="records", lines=True)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path: Path) -> tuple[float, float, float]:
    memory, wall, processor = peak_megabytes(), time.perf_counter(), time.process_time()
    dataset = table(path, label="label", client="site")
    assert dataset.client is not None
    dataset.encode(np.arange(dataset.size * 4 // 5), dataset.client)
    return time.perf_counter() - wall, time.process_time() - processor, peak_megabytes() - memory


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    print("| Form | Rows | Files | Size (MB) | Seconds | CPU seconds | Peak memory above imports (MB) |")
    print("|---|---|---|---|---|---|---|")
    for extension, rows, files in FORMS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "table"
            # A child starts from its parent's peak, so that must stay low.
            in_fresh_process(write_table, folder, extension, rows, files)
            size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
            wall, processor, memory = in_fresh_process(measure, folder)
            print(f"| {extension} | {rows:,} | {files:,} | {size:.0f} | {wall:.1f} | {processor:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
