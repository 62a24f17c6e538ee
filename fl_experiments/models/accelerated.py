"""Keeps training on an accelerator repeatable, and within the range of the float type that was asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.utils._pytree import tree_map_only

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
WARN = 1
REFUSE = 2
"""What torch does about an operation that has no deterministic kernel, as levels of `set_deterministic_debug_mode`."""


@contextmanager
def training_settings(deterministic: bool, under_vmap: bool) -> Iterator[None]:
    """Choose an accelerator's kernels for training.

    Keep a forward pass and its backward pass in one such context, since activation checkpointing repeats the former.
    """
    with ExitStack() as stack:
        if deterministic:  # the fused attention kernels add in a fixed order only at this level
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode(REFUSE)
        if under_vmap:  # as DP-SGD takes several rows at once; only the plain attention is known to work there
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextmanager
def forward_settings(device: torch.device, bfloat16: bool, recurrent: bool) -> Iterator[None]:
    """Set the precision of a forward pass. `recurrent` says whether the model has one of torch's recurrent layers."""
    with ExitStack() as stack:
        if bfloat16:
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        if device.type == "cpu" and bfloat16:  # any mode keeps torch's transformers off a shortcut that fails there
            stack.enter_context(BaseTorchFunctionMode())
        if device.type == "cuda" and bfloat16 and recurrent:
            stack.enter_context(RecurrenceInFloat32())
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turn cuDNN off. torch's `cudnn.flags` would raise once the user has set an `fp32_precision`."""
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


class LengthsOnHost(TorchFunctionMode):
    """Lets `pack_padded_sequence` take lengths that lie on the device, where a model's masks need them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            args = args[0], args[1].cpu(), *args[2:]
        return func(*args, **kwargs or {})


class RecurrenceInFloat32(TorchFunctionMode):
    """Takes recurrent layers out of autocast, which may run cuDNN's in float16, where small gradients become 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RECURRENT:
            return func(*args, **kwargs or {})
        args = tree_map_only(Tensor, lambda part: part.float() if part.is_floating_point() else part, args)
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*args, **kwargs or {})
