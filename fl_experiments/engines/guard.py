"""Keeps a trial on odd values from ending the process's use of its accelerator.

An index out of range is an ordinary error on a CPU. On CUDA it is a device-side assert, after which every call fails.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_CHECKED_ARGUMENTS = {"index", "indices", "target", "targets"}
"""What torch calls an index, or the labels of a loss. BCE also asserts that its input lies between 0 and 1."""
_CHECKED_DRAWS = (torch.ops.aten.bernoulli, torch.ops.aten.multinomial, torch.ops.aten.poisson)


def checked_on_host(device: torch.device) -> AbstractContextManager[Any]:
    """Within this, an operation that asserts something about its values raises the CPU's error. It is slow."""
    return nullcontext() if device.type == "cpu" else _HostFirst()


@cache
def _may_assert(operation: Any) -> bool:
    tensors = (each.name for each in operation._schema.arguments if "Tensor" in str(each.type))
    return operation.overloadpacket in _CHECKED_DRAWS or not _CHECKED_ARGUMENTS.isdisjoint(tensors)


class _HostFirst(TorchDispatchMode):
    """Runs each operation that may assert on a CPU copy of its arguments first."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():  # the trials' own watchers must not see these calls
            if _may_assert(func):
                copies, named = tree_map_only(Tensor, lambda each: each.to("cpu", copy=True), (args, kwargs))
                # The CPU lacks some of cuDNN's operations.
                with suppress(NotImplementedError), torch.random.fork_rng(devices=[]):
                    func(*copies, **{name: each for name, each in named.items() if name != "generator"})
            return func(*args, **kwargs)
