"""Saved weights may hold the hash of a pretrained model's tensor in place of its values."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fl_experiments.errors import InputError
from fl_experiments.records.outcome import SHARED

SUFFIX = "#sha256"
"""Ends the name under which a tensor's hash is saved."""


def digest(tensor: Tensor) -> bytes:
    """The SHA-256 of a tensor's values. Floats count as float32 if that holds them, so a float64 copy has the same."""
    values = tensor.detach().cpu()
    if values.dtype != torch.float32 and values.is_floating_point() and torch.equal(values.float().to(values), values):
        values = values.float()
    return hashlib.sha256(values.reshape(-1).contiguous().view(torch.uint8).numpy().data).digest()


def by_reference(tensors: Mapping[str, Tensor], digests: Mapping[str, bytes]) -> dict[str, Tensor]:
    """The tensors, with those in `digests` replaced by their hashes."""
    hashes = {name + SUFFIX: torch.tensor(list(value), dtype=torch.uint8) for name, value in digests.items()}
    return {name: tensor for name, tensor in tensors.items() if name not in digests} | hashes


def resolve_hashes(saved: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """The saved tensors, with each hash replaced by the module's tensor. Raises InputError if that does not match."""
    present = module.state_dict()
    tensors = {}
    for key, tensor in saved.items():
        if not key.endswith(SUFFIX):
            tensors[key] = tensor
            continue
        name = key.removesuffix(SUFFIX)
        if name not in present or digest(present[name]) != bytes(tensor.tolist()):
            problem = "has other values there" if name in present else "lacks it"
            raise InputError(
                f"The run saved only a hash of its base model's tensor '{name}', and the present model {problem}. "
                f"For a job of a sweep, copy the sweep's whole {SHARED}/ into its folder. After model.save_base=false, "
                "use the run's own model.name and model.lora.targets, with the files that the base model had then."
            )
        tensors[name] = present[name]
    return tensors
