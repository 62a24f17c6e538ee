"""A sweep keeps each large frozen tensor once, in a file named by its hash. Its jobs save only the hash.

A job looks for the file in its own folder and those above, so the sweep may be moved or copied, and then where its note
says, so the job may be taken out. Without the file, the hash is checked against the built model's own tensor.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from fl_experiments.records import checkpoints
from fl_experiments.records.outcome import SHARED
from fl_experiments.records.references import SUFFIX, by_reference, digest
from fl_experiments.records.storage import retry_write, write_atomically

SMALLEST_BASE = 4 << 20
"""With fewer frozen bytes, a job's folder is small anyway, and stands alone."""
SMALLEST_TENSOR = 16 << 10
"""A tensor of fewer bytes is not worth a file."""
NOTE = "needs_frozen_tensors.txt"
"""Tells whoever copies a job that it is not whole. Its last line is the path of the sweep's tensors."""
_NOTE_TEXT = (
    "This job's frozen tensors are not in its folder. To keep the job without its sweep, copy this folder into it:\n"
)


def is_worth_sharing(frozen: Mapping[str, Tensor], trained_bytes: int) -> bool:
    """Whether the frozen tensors are large, and the greater part of the model."""
    return sum(tensor.nbytes for tensor in frozen.values()) > max(SMALLEST_BASE, trained_bytes)


def store_shared(tensors: Mapping[str, Tensor], sweep: Path, job: Path) -> dict[str, Tensor]:
    """Store a job's large tensors in its sweep's folder, and return the tensors with hashes in their place."""
    folder = sweep / SHARED
    retry_write(folder, lambda: folder.mkdir(exist_ok=True))
    digests = {}
    with FileLock(folder / ".lock"):  # jobs in other processes bring the same tensors
        for name, tensor in tensors.items():
            if tensor.nbytes < SMALLEST_TENSOR:
                continue
            checksum = digest(tensor)
            if _store(tensor, _file(folder, checksum)):
                digests[name] = checksum
    write_atomically(job / NOTE, os.fsencode(f"{_NOTE_TEXT}{folder.resolve()}\n"))
    return by_reference(tensors, digests)


def _store(tensor: Tensor, file: Path) -> bool:
    """Write the file unless it is there and whole. False if it has the same bytes in another shape or type."""
    with suppress(checkpoints.Damaged):
        stored = checkpoints.read_weights(file)["values"]
        return stored.shape == tensor.shape and torch.equal(stored.to(tensor.dtype), tensor.cpu())
    write_atomically(file, checkpoints.encode_weights({"values": tensor}), durable=True)
    return True


def with_shared(saved: Mapping[str, Tensor], job: Path) -> dict[str, Tensor]:
    """A job's saved tensors, with each hash replaced by the sweep's tensor, if that is there and whole.

    `job` is its folder, or a file in that.
    """
    tensors = dict(saved)
    hashed = [key for key in saved if key.endswith(SUFFIX)]
    if not hashed:
        return tensors
    stores = list(filter(os.path.isdir, _stores(job)))
    for key in hashed:
        tensor = _find(bytes(saved[key].tolist()), stores)
        if tensor is not None:
            tensors[key.removesuffix(SUFFIX)] = tensor
            del tensors[key]
    return tensors


def _find(checksum: bytes, stores: Iterable[Path]) -> Tensor | None:
    """The tensor with this hash, from the first of the folders that has it whole."""
    for store in stores:
        with suppress(checkpoints.Damaged, KeyError):
            tensor = checkpoints.read_weights(_file(store, checksum))["values"]
            if digest(tensor) == checksum:
                return tensor
    return None


def _stores(job: Path) -> Iterator[Path]:
    """The folders that may hold a job's tensors. Any that has them will do, since each is checked by its hash."""
    paths = job.resolve(), job.absolute()  # a job's folder may be a link to another disk
    for folder in dict.fromkeys(folder for path in paths for folder in (path, *path.parents)):
        yield folder / SHARED
        with suppress(OSError, IndexError):
            yield Path(os.fsdecode((folder / NOTE).read_bytes()).splitlines()[-1])


def _file(store: Path, checksum: bytes) -> Path:
    return store / f"{checksum.hex()}.safetensors"
