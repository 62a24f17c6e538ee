"""Copying to and from the device, so that the host waits as seldom as possible for the work queued there."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Form = tuple[tuple[int, ...], torch.dtype]
"""A tensor's shape and type."""


def to_device(values: np.ndarray | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The values as a tensor on the device, perhaps of another type. It may share the memory of values that are there.

    CUDA copies from ordinary memory only once its queue is empty, so the values pass through pinned memory.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.device == device and dtype in (None, tensor.dtype):  # `to` takes microseconds to find that out
        return tensor
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device, dtype)
    if device.type == "mps":  # it has no pinned memory, and may read the values after they have been freed
        return tensor.to(dtype or tensor.dtype).to(device)
    staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=device.type == "cuda")
    return staged.copy_(tensor).to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU. Those on a device come in one copy, so the host waits only once."""
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    if len(remote) < 2:
        return [tensor if tensor.is_cpu else tensor.cpu() for tensor in tensors]
    forms = forms_of(remote)
    arrived = iter(unpacked(packed(remote, remote[0].device).cpu(), forms))
    return [tensor if tensor.is_cpu else next(arrived) for tensor in tensors]


def forms_of(tensors: Sequence[Tensor]) -> list[Form]:
    """Each tensor's shape and type."""
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def packed_size(forms: Sequence[Form]) -> int:
    """The bytes that `packed` needs. Each tensor begins at a multiple of 16, so that it can be viewed in any type."""
    return sum(-(-math.prod(shape) * dtype.itemsize // 16) * 16 for shape, dtype in forms)


def packed(tensors: Sequence[Tensor], device: torch.device, size: int | None = None) -> Tensor:
    """The tensors' values as one vector of bytes on the device, of at least `packed_size`."""
    forms = forms_of(tensors)
    vector = torch.zeros(packed_size(forms) if size is None else size, dtype=torch.uint8, device=device)
    for place, tensor in zip(unpacked(vector, forms), tensors, strict=True):
        place.copy_(tensor.detach())
    return vector


def unpacked(vector: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    """The tensors in a packed vector, as views of it."""
    tensors = []
    start = 0
    for shape, dtype in forms:
        tensors.append(vector[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape))
        start += packed_size([(shape, dtype)])
    return tensors


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as Apple's GPUs do."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32
