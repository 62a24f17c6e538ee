"""Keeps a forward pass on an accelerator repeatable, and within the range of the float type that was asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@contextmanager
def forward_settings(device: torch.device, bfloat16: bool, recurrent: bool) -> Iterator[None]:
    """Run a model inside this. `recurrent` says whether it has one of torch's recurrent layers."""
    with ExitStack() as stack:
        if bfloat16:
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        if device.type == "cuda" and torch.is_grad_enabled():
            # The fused attention kernels add up their gradients in an order that differs from run to run.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if device.type == "cuda" and bfloat16 and recurrent:
            stack.enter_context(RecurrenceInFloat32())
        yield


class RecurrenceInFloat32(TorchFunctionMode):
    """Takes recurrent layers out of autocast, which may run cuDNN's in float16, where small gradients become 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RECURRENT:
            return func(*args, **kwargs or {})
        args = tree_map_only(Tensor, lambda part: part.float() if part.is_floating_point() else part, args)
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*args, **kwargs or {})
