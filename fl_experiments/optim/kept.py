"""A client's optimizer state as one flat vector, so that it can outlast a fit and pass between engines."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fl_experiments.optim.optimizers import OptimizerRecipe


class _Entry(NamedTuple):
    """One value of a tensor's state, such as Adam's `exp_avg`. `kind` is a torch dtype or a Python number's type."""

    name: str
    shape: torch.Size
    kind: Any


class KeptState:
    """Where each tensor's state lies in the vector: a flag that it has one, and then its entries in torch's order.

    A vector of zeros is the state of a fresh optimizer.
    """

    def __init__(self, recipe: OptimizerRecipe, tensors: Sequence[Tensor]) -> None:
        settings = _Settings(recipe.settings.items())
        self.entries = [_entries(recipe.make, settings, tensor.shape, tensor.dtype) for tensor in tensors]
        self.sizes = [[1, *(entry.shape.numel() for entry in entries)] for entries in self.entries]
        self.size = sum(map(sum, self.sizes))

    def split(self, flat: Tensor) -> list[tuple[Tensor, dict[str, Tensor]]]:
        """For each tensor its flag, and its entries by name. They are views, after any leading axes of `flat`."""
        states = []
        by_tensor = flat.split([sum(sizes) for sizes in self.sizes], -1)
        for segment, sizes, entries in zip(by_tensor, self.sizes, self.entries, strict=True):
            flag, *parts = segment.split(sizes, -1)
            values = {
                entry.name: part.view(flat.shape[:-1] + entry.shape) for entry, part in zip(entries, parts, strict=True)
            }
            states.append((flag[..., 0], values))
        return states

    def load(self, flat: Tensor, optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
        """Give a fresh torch optimizer of these tensors one client's state."""
        for tensor, (flag, values), entries in zip(tensors, self.split(flat), self.entries, strict=True):
            if not flag:
                continue
            for name, shape, kind in entries:
                if not isinstance(kind, torch.dtype):
                    optimizer.state[tensor][name] = kind(values[name])
                else:  # torch counts its steps on the CPU
                    device = "cpu" if name == "step" and not shape else tensor.device
                    optimizer.state[tensor][name] = values[name].to(device, kind, copy=True)

    def save(self, flat: Tensor, optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
        """Write a torch optimizer's state into one client's vector of zeros."""
        for tensor, (flag, values) in zip(tensors, self.split(flat), strict=True):
            if state := optimizer.state.get(tensor):
                flag.fill_(1)
                for name, value in values.items():
                    value.copy_(torch.as_tensor(state[name]))


class _Settings(tuple[tuple[str, Any], ...]):
    """An optimizer's settings as a key of a cache, although some may be lists."""

    def __hash__(self) -> int:
        return hash(repr(self))


@lru_cache(maxsize=4096)
def _entries(make: Any, settings: _Settings, shape: torch.Size, dtype: torch.dtype) -> list[_Entry]:
    """What the optimizer holds for a tensor of this shape after a step."""
    tensor = torch.zeros(shape, dtype=dtype, requires_grad=True)
    gradient = torch.ones_like(tensor)
    tensor.grad = gradient.to_sparse() if make is torch.optim.SparseAdam else gradient
    optimizer = OptimizerRecipe(make, dict(settings))([tensor])
    optimizer.step()
    entries = []
    for name, value in optimizer.state[tensor].items():
        if isinstance(value, Tensor):
            entries.append(_Entry(name, value.shape, value.dtype))
        elif value is not None:
            entries.append(_Entry(name, torch.Size(), type(value)))
    return entries
