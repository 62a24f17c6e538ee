"""Taking a folder for one run, so that no other run writes to it."""

import contextlib
import itertools
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from fl_experiments.errors import InputError
from fl_experiments.records.storage import retried

_SIGNS_OF_A_RUN = ("result.json", "metrics.jsonl", "checkpoints", "model.safetensors", ".hydra", "summary.csv")


def new_folder(wanted: Path) -> Path:
    """Make the folder, or one with a number added. `mkdir` is atomic, so runs that start at once get one each."""
    retried(wanted.parent, lambda: wanted.parent.mkdir(parents=True, exist_ok=True))
    candidates = itertools.chain([wanted], (wanted.with_name(f"{wanted.name}-{n}") for n in itertools.count(2)))
    return next(candidate for candidate in candidates if _made(candidate))


def _made(folder: Path) -> bool:
    """Make the folder, and say whether it is new."""

    def make() -> bool:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return True
        return False

    return retried(folder, make)


def lock(folder: Path) -> BaseFileLock:
    """Lock the folder, or refuse it if another process has. The system releases the lock when its process dies."""
    held = FileLock(folder / ".lock", timeout=0)

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held.acquire()
        except Timeout:
            raise InputError(f"Another process is writing to {folder}. Wait for it, or stop it.") from None

    retried(folder, acquire)
    return held


def require_unused(folder: Path) -> None:
    """Refuse a folder that holds a run or a sweep."""
    if any((folder / name).exists() for name in _SIGNS_OF_A_RUN):
        raise InputError(f"{folder} already holds a run. Continue it with resume={folder}, or choose another folder.")
