"""Files of client state. A shard is never changed, so any number of checkpoints can refer to it."""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fl_experiments.records import checkpoints
from fl_experiments.records.storage import retry_write, write_atomically

read_shard = checkpoints.read
"""A shard has the file format of a checkpoint."""


class Shard:
    """A file of `count` values. Unless a checkpoint refers to it, it is deleted when nothing in memory does."""

    def __init__(self, path: Path, count: int, kept: bool = False) -> None:
        self.path = path
        self.count = count
        self.deletion = None if kept else weakref.finalize(self, path.unlink, missing_ok=True)


class ShardFolder:
    """Where new shards go: a temporary folder, until the run has its own."""

    def __init__(self) -> None:
        self.path: Path | None = None

    def move_to(self, path: Path) -> None:
        """Write later shards into this folder. Earlier ones move there when they are kept."""
        self.path = path.absolute()

    def write(self, content: Mapping[str, Any]) -> Shard:
        """Write a new shard. `content` has the stacked values under `values`."""
        if self.path is None:
            self.path = Path(tempfile.mkdtemp(prefix="fl_experiments_"))
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        path = self.path / f"{secrets.token_hex(8)}.safetensors"
        write_atomically(path, checkpoints.encode(content))
        return Shard(path, len(content["values"]))

    def keep(self, shard: Shard) -> str:
        """Make the shard last through a crash, for a checkpoint that is about to refer to it. Gives its file's name."""
        if shard.deletion is not None and self.path is not None:
            target = self.path / shard.path.name
            if shard.path != target:
                write_atomically(target, shard.path.read_bytes())
                shard.deletion()
            retry_write(target, partial(_flush_to_disk, target))
            shard.deletion.detach()
            shard.path = target
            shard.deletion = None
        return shard.path.name


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
