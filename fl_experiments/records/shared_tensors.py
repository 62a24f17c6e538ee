"""A sweep keeps each large frozen tensor once, in a file named by its hash. Its jobs save only the hash.

A job looks for the file in the folders above its own, so the sweep may be moved or copied. Without the file, the hash
is checked against the tensor that the model is built with.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from fl_experiments.records import checkpoints
from fl_experiments.records.outcome import SHARED
from fl_experiments.records.references import SUFFIX, by_reference, digest
from fl_experiments.records.storage import retried, write_atomically

SMALLEST_BASE = 4 << 20
"""With fewer frozen bytes, a job's folder is small anyway, and stands alone."""
SMALLEST_TENSOR = 16 << 10
"""A tensor of fewer bytes is not worth a file."""


def is_worth_sharing(frozen: Mapping[str, Tensor], trained_bytes: int) -> bool:
    """Whether the frozen tensors are large, and the greater part of the model."""
    return sum(tensor.nbytes for tensor in frozen.values()) > max(SMALLEST_BASE, trained_bytes)


def shared(tensors: Mapping[str, Tensor], sweep: Path) -> dict[str, Tensor]:
    """The tensors with hashes in place of the large ones, which are now in the sweep's folder."""
    folder = sweep / SHARED
    retried(folder, lambda: folder.mkdir(exist_ok=True))
    digests = {}
    with FileLock(folder / ".lock"):  # jobs in other processes bring the same tensors
        for name, tensor in tensors.items():
            if tensor.nbytes >= SMALLEST_TENSOR and _store(tensor, _file(sweep, value := digest(tensor))):
                digests[name] = value
    return by_reference(tensors, digests)


def _store(tensor: Tensor, file: Path) -> bool:
    """Write the file unless it is there and whole. False if it has the same bytes in another shape or type."""
    with suppress(checkpoints.Damaged):
        stored = checkpoints.read_weights(file)["values"]
        return stored.shape == tensor.shape and torch.equal(stored.to(tensor.dtype), tensor.cpu())
    write_atomically(file, checkpoints.encode_weights({"values": tensor}), durable=True)
    return True


def with_shared(saved: Mapping[str, Tensor], job: Path) -> dict[str, Tensor]:
    """A job's saved tensors, with each hash replaced by the sweep's tensor, if that is there and whole."""
    found = dict(saved)
    sweeps = [folder for folder in job.resolve().parents if (folder / SHARED).is_dir()]
    for key in filter(lambda key: key.endswith(SUFFIX), saved):
        value = bytes(saved[key].tolist())
        for sweep in sweeps:
            with suppress(checkpoints.Damaged, KeyError):
                if digest(tensor := checkpoints.read_weights(_file(sweep, value))["values"]) == value:
                    found[key.removesuffix(SUFFIX)] = tensor
                    del found[key]
                    break
    return found


def _file(sweep: Path, value: bytes) -> Path:
    return sweep / SHARED / f"{value.hex()}.safetensors"
