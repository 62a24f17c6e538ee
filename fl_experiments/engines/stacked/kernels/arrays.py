"""Converts between tensors and the kernels' arrays. NumPy does the work, since each torch call releases the GIL."""

import math

import numpy as np
import torch
from torch import Tensor


def array(tensor: Tensor, *axes: int) -> np.ndarray:
    """The tensor as a contiguous array, perhaps with its axes in another order."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.detach()
    values = tensor.numpy()
    return np.ascontiguousarray(values.transpose(axes) if axes else values)


def images(x: Tensor) -> np.ndarray:
    """Stacked images as clients × rows × height × width × channels."""
    return array(x, 0, 1, 3, 4, 2)


def from_images(values: np.ndarray) -> Tensor:
    """The inverse of `images`."""
    return torch.from_numpy(values.transpose(0, 1, 4, 2, 3))


def empty(*shape: int) -> np.ndarray:
    """An array of float32 that begins on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    values = np.empty(size + 16, np.float32)
    start = -values.__array_interface__["data"][0] // 4 % 16
    return values[start : start + size].reshape(shape)


def zeros(*shape: int) -> np.ndarray:
    """As `empty`, filled with zeros."""
    values = empty(*shape)
    values.fill(0)
    return values
