"""Taking a folder for one run, so that no other run writes to it and no file of the user's is replaced."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from fl_experiments.errors import InputError
from fl_experiments.records import outcome
from fl_experiments.records.storage import retry_write, to_json, write_atomically

_FILES_OF_A_RUN = (
    ".hydra",
    "run.log",
    "config.json",
    "result.json",
    "metrics.jsonl",
    "tensorboard",
    "tracker.json",
    "checkpoints",
    "split.csv",
    "split.parquet",
    "split.json",
    *outcome.FINAL_FILES,
    outcome.SET_ASIDE,
)
LOCK_SECONDS = 0.5
"""How long a run waits for its folder, which `is_locked` may hold for a moment."""
PREVIEW_RECORD = ".preview.json"
"""The hashes of the files that a preview wrote. A run or another preview may replace them."""


def new_folder(wanted: Path) -> Path:
    """Make the folder, or one with a number added. `mkdir` is atomic, so runs that start at once get one each."""
    retry_write(wanted.parent, lambda: wanted.parent.mkdir(parents=True, exist_ok=True))
    candidates = itertools.chain([wanted], (wanted.with_name(f"{wanted.name}-{n}") for n in itertools.count(2)))
    return next(candidate for candidate in candidates if _make_if_new(candidate))


def _make_if_new(folder: Path) -> bool:
    """Make the folder, and say whether it is new."""

    def make() -> bool:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return True
        return False

    return retry_write(folder, make)


def lock(folder: Path) -> BaseFileLock:
    """Lock the folder, or refuse it if another process has. The system releases the lock when its process dies."""
    file_lock = FileLock(folder / ".lock", timeout=LOCK_SECONDS)

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            file_lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing to {folder}. Wait for it, or stop it.") from None

    retry_write(folder, acquire)
    return file_lock


def is_locked(folder: Path) -> bool:
    """Whether a process is writing to the folder."""
    with contextlib.suppress(OSError):
        try:
            if (folder / ".lock").exists():
                FileLock(folder / ".lock", timeout=0).acquire().lock.release()
        except Timeout:
            return True
    return False


def holds_run(folder: Path) -> bool:
    """Whether a run has trained in the folder, or could be resumed there. One that never started does not count."""
    if outcome.read_result(folder) and outcome.has_trained(folder):
        return True
    return (folder / outcome.LATEST).exists() or (folder / outcome.PREVIOUS).exists()


def require_unused(folder: Path) -> None:
    """Refuse a folder that holds a run or a sweep, or a file of the user's that a run would replace."""
    if holds_run(folder):
        raise InputError(f"{folder} already holds a run. Continue it with resume={folder}, or choose another folder.")
    if (folder / "summary.csv").exists() and any(folder.glob("*/**/result.json")):
        raise InputError(f"{folder} already holds a sweep. Choose another folder.")
    was_claimed = (folder / ".lock").exists() and (folder / "run.log").exists()
    if was_claimed or "status" in outcome.read_result(folder):  # a run failed here before it could start
        require_replaceable(folder, outcome.FINAL_FILES)
    else:
        summaries = [file.name for file in folder.glob("summaries_*.npz")]
        require_replaceable(folder, [*_FILES_OF_A_RUN, *summaries])


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that has a file of one of these names, unless a preview wrote it and it is unchanged."""
    try:
        previewed = json.loads((folder / PREVIEW_RECORD).read_bytes())
    except (OSError, ValueError):
        previewed = {}
    for name in names:
        path = folder / name
        if not os.path.lexists(path):
            continue
        if name not in previewed or _hash(path.read_bytes()) != previewed[name]:
            raise InputError(
                f"{path} would be replaced, and may be a file of yours. Move it, or choose another folder."
            )


def write_preview(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a preview's files, and note them as replaceable."""
    require_replaceable(folder, files)
    for name, content in files.items():
        write_atomically(folder / name, content)
    write_atomically(folder / PREVIEW_RECORD, to_json({name: _hash(content) for name, content in files.items()}))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
