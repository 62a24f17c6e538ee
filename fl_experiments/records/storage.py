"""Writes that leave either the old file or the new one, and JSON and CSV that stay valid."""

import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fl_experiments.errors import InputError, StorageError

FORMAT = 3
"""The version of everything in a run's folder."""
PAUSES = (0.05, 0.5)
"""The seconds between the tries of a write."""
Returned = TypeVar("Returned")


def require_known_format(version: int, path: Path) -> None:
    """Refuse a file or folder that a later release wrote."""
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer fl_experiments; this one reads up to format {FORMAT}. "
            "Upgrade fl_experiments."
        )


def retry_write(path: Path, write: Callable[[], Returned]) -> Returned:
    """Call `write` up to three times, since network file systems fail now and then. Raises StorageError."""
    for pause in PAUSES:
        try:
            return write()
        except OSError:
            time.sleep(pause)
    try:
        return write()
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or make the folder writable. "
            "What was written before is intact."
        ) from error


def write_atomically(
    path: Path, content: bytes, keep_old_as: Path | None = None, durable: bool = False, mode: int = 0o666
) -> None:
    """Replace a file in one step, and move the old one to `keep_old_as` if that is given. Raises StorageError.

    A `durable` file is flushed to the disk before it replaces the old one. `mode` sets its permissions.
    """
    partial = path.with_name(f".{path.name}.partial")

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if keep_old_as is not None and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    retry_write(path, write)


class Journal:
    """A file that grows by whole entries. It is unbuffered, so that a failed write is seen at once."""

    def __init__(self, path: Path, content: bytes) -> None:
        write_atomically(path, content)
        self.path = path
        self.file = path.open("r+b", buffering=0)
        self.size = len(content)

    def append(self, entry: bytes) -> None:
        """Add an entry at the end. Raises StorageError."""

        def write() -> None:
            self.file.seek(self.size)  # a failed try may have left a part of the entry
            done = 0
            while done < len(entry):
                done += self.file.write(entry[done:])

        retry_write(self.path, write)
        self.size += len(entry)


def to_json(value: Any, indent: int | None = None) -> bytes:
    """A value as JSON with a line ending. A number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def escape_formula(text: str) -> str:
    """The text for a CSV cell. If a spreadsheet would run it as a formula, it gets a leading apostrophe."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text
