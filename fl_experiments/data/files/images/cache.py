"""Decodes images once, on all cores, into a file of bytes that every process maps."""

import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from filelock import FileLock
from tqdm import tqdm

from fl_experiments.data.files.download import cache_folder
from fl_experiments.data.files.quoting import are_cells_hidden
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

BUDGET_VARIABLE = "FL_EXPERIMENTS_IMAGE_CACHE_GB"
DEFAULT_GB = 8
IMAGES_IN_A_TASK = 128

Decode = Callable[[range], np.ndarray]
"""Gives the bytes of these rows."""
_decode_in_worker: Decode


def decoded_once(decode: Decode, shape: tuple[int, ...], identity: Callable[[], tuple[str, str]]) -> np.ndarray:
    """The bytes of as many of the first rows as the budget holds. `shape` is that of all rows.

    `identity` gives two hashes: one of which images these are, and one that changes when any of them does.
    """
    budget = _budget()
    row_bytes = math.prod(shape[1:])
    count = min(shape[0], budget // row_bytes)
    pixels = None
    if count and not are_cells_hidden():  # a private run leaves no copy of its images behind
        try:
            pixels = _on_disk(decode, (count, *shape[1:]), *identity(), budget)
        except OSError as error:
            log.warning("Decoded images stay in memory, since the cache cannot hold them: %s", error)
    if pixels is None:
        count = min(count, psutil.virtual_memory().available // 4 // row_bytes)
        pixels = np.empty((count, *shape[1:]), np.uint8)
        for rows, part in _decode_on_all_cores(decode, count):
            pixels[rows] = part
    if count < shape[0]:
        log.info(
            "%s of %s images are decoded anew whenever they are used. All would take %.3g GB, and %s is %.3g.",
            f"{shape[0] - count:,}",
            f"{shape[0]:,}",
            math.prod(shape) / 1e9,
            BUDGET_VARIABLE,
            budget / 1e9,
        )
    return pixels


def _budget() -> int:
    """The bytes that the cache may hold."""
    text = os.environ.get(BUDGET_VARIABLE) or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return round(float(text) * 1e9)
    raise InputError(f"{BUDGET_VARIABLE}={text} is no number of gigabytes. Set it to one such as 8, or to 0.")


def _on_disk(decode: Decode, shape: tuple[int, ...], name: str, version: str, budget: int) -> np.ndarray:
    """The images, mapped from their file in the cache. It is written first if it is missing."""
    folder = cache_folder() / "decoded_images"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = folder / f"{name}-{version}.pixels"
    size = math.prod(shape)
    if not _is_complete(file, size):
        with FileLock(folder / "lock"):  # of jobs that start together, one decodes and the others wait
            if not _is_complete(file, size):
                _make_room(folder, name, budget - size)
                _write(decode, shape[0], file)
    with suppress(OSError):  # the cache may be read-only
        now = time.time_ns()  # the system's own stamp is too coarse to order two quick uses
        os.utime(file, ns=(now, now))
    return np.asarray(np.memmap(file, np.uint8, "r", shape=shape))


def _is_complete(file: Path, size: int) -> bool:
    return file.exists() and file.stat().st_size >= size


def _make_room(folder: Path, name: str, room: int) -> None:
    """Remove earlier versions of these images, and the sets that were used longest ago. Mapped files stay readable."""
    for file in sorted(folder.glob("*.pixels"), key=lambda file: -file.stat().st_mtime_ns):
        if file.name.startswith(name) or file.stat().st_size > room:
            file.unlink()
        else:
            room -= file.stat().st_size


def _write(decode: Decode, count: int, file: Path) -> None:
    partial = file.with_name("part")
    try:
        with partial.open("wb") as out:
            for _, part in _decode_on_all_cores(decode, count):
                out.write(part.data)
            out.flush()
            os.fsync(out.fileno())  # or a crash could leave a file of the right size that holds zeros
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _decode_on_all_cores(decode: Decode, count: int) -> Iterator[tuple[range, np.ndarray]]:
    """The first `count` rows in order, a few at a time.

    Small images spend most of their time in Python, so processes decode them where forking is safe.
    """
    tasks = [range(start, min(start + IMAGES_IN_A_TASK, count)) for start in range(0, count, IMAGES_IN_A_TASK)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = max(1, min(cores, len(tasks)))
    pool: Executor
    if workers > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (decode,))
        decode = _in_worker
    else:
        pool = ThreadPoolExecutor(workers)
    try:
        parts = tqdm(pool.map(decode, tasks), "Decoding images", len(tasks), leave=False, disable=None, delay=1)
        yield from zip(tasks, parts, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(decode: Decode) -> None:
    global _decode_in_worker
    _decode_in_worker = decode
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The worker of a killed run would otherwise wait for ever, and hold the cache's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _in_worker(rows: range) -> np.ndarray:
    return _decode_in_worker(rows)
