"""How an accelerator's memory is shared out, and the values that stay on it between rounds."""

from enum import Enum
from functools import cache
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

_SMALLEST_ALLOCATION = 512


class Share(Enum):
    """Each purpose's part of the free memory. The rest is for gradients, optimizer state, uploads and teachers."""

    DATA = 1 / 4
    CLIENT_STATE = 1 / 4
    BLOCK = 1 / 16
    FRONT = 1 / 8


def free_bytes(device: torch.device) -> int:
    """What an accelerator has free now, with what torch's allocator holds but does not use."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


_first_free_bytes = cache(free_bytes)


def budget(device: torch.device, share: Share) -> int:
    """A share's bytes. The free memory is read once, since a sweep's jobs merge only if their blocks are equal."""
    return int(_first_free_bytes(device) * share.value)


def has_own_memory(device: torch.device) -> bool:
    """Whether keeping values on the device spares the host's memory and a transfer. Apple's GPUs share the host's."""
    return device.type not in ("cpu", "mps")


class Kept:
    """A copy of a value on its device. All of a process's share one budget, since a sweep's jobs share the device."""

    __slots__ = ("__weakref__", "_size", "_values", "dtype", "nbytes", "shape")
    used = 0
    is_evicted = False
    """Whether training has needed the room, after which nothing is kept any more."""
    _all: ClassVar["WeakSet[Kept]"] = WeakSet()

    def __init__(self, value: Tensor) -> None:
        self._size = 0  # for `__del__`, should the copy fail
        self._values = value.clone(memory_format=torch.contiguous_format)
        self._size = max(value.nbytes, _SMALLEST_ALLOCATION)
        self.shape = tuple(value.shape)
        self.dtype = value.dtype
        self.nbytes = value.nbytes
        Kept.used += self._size
        Kept._all.add(self)

    def __del__(self) -> None:
        type(self).used -= self._size

    def tensor(self) -> Tensor:
        """The values, which must not be changed."""
        return self._values

    @classmethod
    def room_for(cls, value: Tensor) -> int:
        """How many more values like this one its device may keep."""
        if cls.is_evicted or not has_own_memory(value.device):
            return 0
        return max(0, budget(value.device, Share.CLIENT_STATE) - cls.used) // max(value.nbytes, _SMALLEST_ALLOCATION)

    @classmethod
    def evict(cls) -> bool:
        """Move all values to the host. Says whether that has freed anything."""
        if not cls.used:
            return False
        for each in cls._all:
            each._values = each._values.cpu()
            each._size = 0
        cls.used = 0
        cls.is_evicted = True
        return True


def forget_budgets() -> None:
    """Read the free memory anew. Each command begins with this, since other programs may share the device."""
    _first_free_bytes.cache_clear()
    Kept.is_evicted = False
