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
        settings = tuple(recipe.settings.items())
        self.entries = [_entries(recipe.make, _Settings(settings), each.shape, each.dtype) for each in tensors]
        self.sizes = [[1, *(entry.shape.numel() for entry in entries)] for entries in self.entries]
        self.size = sum(map(sum, self.sizes))

    def split(self, flat: Tensor) -> list[tuple[Tensor, dict[str, Tensor]]]:
        """For each tensor its flag, and its entries by name. They are views, after any leading axes of `flat`."""
        found = []
        whole = flat.split([sum(sizes) for sizes in self.sizes], -1)
        for own, sizes, entries in zip(whole, self.sizes, self.entries, strict=True):
            flag, *parts = own.split(sizes, -1)
            shaped = [part.view(flat.shape[:-1] + entry.shape) for part, entry in zip(parts, entries, strict=True)]
            found.append((flag[..., 0], {entry.name: part for entry, part in zip(entries, shaped, strict=True)}))
        return found

    def load(self, flat: Tensor, optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
        """Give a fresh torch optimizer of these tensors one client's state."""
        for tensor, (flag, values), entries in zip(tensors, self.split(flat), self.entries, strict=True):
            for name, shape, kind in entries if flag else ():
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
    tensor.grad = torch.ones_like(tensor).to_sparse() if make is torch.optim.SparseAdam else torch.ones_like(tensor)
    optimizer = OptimizerRecipe(make, dict(settings))([tensor])
    optimizer.step()
    return [
        _Entry(name, value.shape, value.dtype) if isinstance(value, Tensor) else _Entry(name, torch.Size(), type(value))
        for name, value in optimizer.state[tensor].items()
        if value is not None
    ]
