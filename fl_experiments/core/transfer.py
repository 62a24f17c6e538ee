"""Copies to the device that do not wait for the work queued there."""

import numpy as np
import torch
from torch import Tensor


def uploaded(values: np.ndarray | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The values as a tensor on the device, perhaps of another type. It may share the memory of values that are there.

    CUDA copies from ordinary memory only once its queue is empty, so the values pass through pinned memory.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device, dtype)
    if device.type == "mps":  # it has no pinned memory, and may read the values after they have been freed
        return tensor.to(dtype or tensor.dtype).to(device)
    staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=device.type == "cuda")
    return staged.copy_(tensor).to(device, non_blocking=True)
