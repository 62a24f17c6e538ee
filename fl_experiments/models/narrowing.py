"""A narrower copy of a module, which keeps a window of the units of each hidden layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.errors import InputError, first_line
from fl_experiments.models.copying import faithful_copy

_LINEAR_OR_CONV = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm)
_FIX = "Use a model of linear layers, convolutions, normalisation and residual sums, such as mlp, cnn, vgg or resnet."
Forward = Callable[[nn.Module], Any]
"""Applies a module to some rows."""
Spans = Mapping[tuple[int, int], int]
"""By a tensor's id and an axis, the entries that one unit takes there. A flattened channel takes one for each pixel."""


class Scaler(nn.Module):
    """Divides by the width in training, so that a narrow layer's sums are as large as the full layer's."""

    def __init__(self, width: float) -> None:
        super().__init__()
        self.factor = 1 / width

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor if self.training else x


class Scaled(nn.Sequential):
    """A layer and its `Scaler`. The model's code may go on reading the layer's attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not len(self):
                raise
            return getattr(self[0], name)


def narrowed(module: nn.Module, head: nn.Module | None, width: float, scaled: bool, run: Forward) -> nn.Module:
    """A copy with ⌈width × d⌉ of each layer's d outputs, except in the `head`. Its tensors keep their order.

    Each tensor holds the first entries of the full one along every axis. If `scaled`, hidden layers get a `Scaler`.
    """
    for name, layer in module.named_modules():
        has_tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        is_supported = type(layer) in _LINEAR_OR_CONV + _NORMS and getattr(layer, "groups", 1) == 1
        if has_tensors and not is_supported:
            raise InputError(f"The model's layer '{name}', a {type(layer).__name__}, cannot be narrowed. {_FIX}")
    if head is None:
        raise InputError(f"The model cannot be narrowed, since it has no last linear layer. {_FIX}")
    if not any(isinstance(layer, _LINEAR_OR_CONV) and layer is not head for layer in module.modules()):
        raise InputError(f"The model cannot be narrowed, since it has no hidden layer. {_FIX}")
    copy = faithful_copy(module)
    copied_head = dict(zip(module.modules(), copy.modules(), strict=True))[head]
    try:
        _cut(copy, copied_head, width, run)
        positions = positions_in([*module.parameters()], [*copy.parameters()])
        agrees = _is_a_slice(copy, module, run, positions)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"The model fails once it is narrowed: {first_line(error)}. {_FIX}") from error
    if not agrees:
        raise InputError(f"The model's first units do not form a model, as where layers are concatenated. {_FIX}")
    if scaled:
        _add_scalers(copy, copied_head, width)
    return copy


def _add_scalers(module: nn.Module, head: nn.Module, width: float) -> None:
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, _LINEAR_OR_CONV) and layer is not head:
                setattr(parent, name, Scaled(layer, Scaler(width)))


def positions_in(full: list[Tensor], narrow: list[Tensor], offset: int = 0, spans: Spans | None = None) -> Tensor:
    """For each value of the narrow tensors, end to end, its position among the full ones.

    Each layer's window of units begins at the `offset`, and wraps around.
    """
    parts = [torch.zeros(0, dtype=torch.long)]
    start = 0
    for whole, part in zip(full, narrow, strict=True):
        positions = torch.arange(start, start + whole.numel()).view(whole.shape)
        for axis, (size, kept) in enumerate(zip(whole.shape, part.shape, strict=True)):
            if kept < size:
                first = offset * (spans or {}).get((id(whole), axis), 1)
                positions = positions.index_select(axis, (first + torch.arange(kept)) % size)
        parts.append(positions.flatten())
        start += whole.numel()
    return torch.cat(parts)


def spans_for_rolling(full: nn.Module, narrow: nn.Module, layers: Sequence[nn.Module], run: Forward) -> Spans:
    """The `Spans` of a module's tensors, given its `layers` in the order of their use.

    Raises an InputError unless a window that begins at another unit than the first forms a model too.
    """
    if not all(tensor.requires_grad for tensor in full.parameters()):
        raise InputError(
            "A window of units cannot move over frozen layers. Remove params.freeze, or use algo=heterofl."
        )
    pairs = zip(full.parameters(), narrow.parameters(), strict=True)
    narrow_shapes = {id(whole): part.shape for whole, part in pairs}
    spans: dict[tuple[int, int], int] = {}
    # The full and the narrow number of channels of the last convolution, until a linear layer has taken them in.
    channels = 0
    narrow_channels = 0
    layer: Any
    for layer in layers:
        weight = layer.weight
        narrow_shape = narrow_shapes[id(weight)]
        axis = 1 if isinstance(layer, nn.Linear) else 0  # that of the layer's inputs
        takes_vectors = isinstance(layer, nn.Linear | nn.BatchNorm1d | nn.LayerNorm) and weight.dim() == axis + 1
        if channels and takes_vectors:
            span = weight.shape[axis] // channels
            if weight.shape[axis] == span * channels and narrow_shape[axis] == span * narrow_channels:
                spans |= {(id(tensor), axis): span for tensor in (*layer.parameters(), *layer.buffers())}
        if isinstance(layer, nn.Linear):
            channels = 0
        elif isinstance(layer, _LINEAR_OR_CONV):
            channels = len(weight)
            narrow_channels = narrow_shape[0]
    shifted = positions_in([*full.parameters()], [*narrow.parameters()], 1, spans)
    if not _is_a_slice(narrow, full, run, shifted):
        raise InputError(f"The model's units cannot be shifted, since they depend on their places. {_FIX}")
    return spans


@torch.no_grad()
def _cut(module: nn.Module, head: nn.Module, width: float, run: Forward) -> None:
    """Cut each layer just before its first call, when the width of its input is known."""
    done = set()

    def cut(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if layer in done:
            return
        done.add(layer)
        shape: tuple[int, ...]
        sizes: dict[str, Any]
        unit_axis = -1 if isinstance(layer, nn.Linear | nn.LayerNorm) else 1
        arriving = inputs[0].shape[unit_axis]
        if isinstance(layer, _LINEAR_OR_CONV):
            outputs = len(layer.weight) if layer is head else math.ceil(width * len(layer.weight) - 1e-9)
            kind = "features" if isinstance(layer, nn.Linear) else "channels"
            shape = (outputs, arriving)
            sizes = {f"in_{kind}": arriving, f"out_{kind}": outputs}
        elif isinstance(layer, nn.GroupNorm):
            shape = (arriving,)
            sizes = {"num_channels": arriving, "num_groups": _groups(layer.num_groups, arriving)}
        elif isinstance(layer, nn.LayerNorm):
            shape = inputs[0].shape[-len(layer.normalized_shape) :]
            sizes = {"normalized_shape": tuple(shape)}
        else:
            shape = (arriving,)
            sizes = {"num_features": arriving}
        vars(layer).update(sizes)
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            first_entries = tuple(slice(size) for size in shape[: tensor.dim()])
            kept = tensor[first_entries].clone(memory_format=torch.contiguous_format)
            if isinstance(tensor, nn.Parameter):
                kept = nn.Parameter(kept, tensor.requires_grad)
            setattr(layer, name, kept)

    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, _LINEAR_OR_CONV + _NORMS):
                hooks.enter_context(layer.register_forward_pre_hook(cut))
        run(module)


def _groups(groups: int, channels: int) -> int:
    """The largest number of groups, up to `groups`, that divides the channels and leaves each group at least two."""
    fitting = [count for count in range(2, groups + 1) if channels % count == 0 and channels > count]
    return max(fitting, default=1)


@torch.no_grad()
def _is_a_slice(narrow: nn.Module, full: nn.Module, run: Forward, positions: Tensor) -> bool:
    """Whether `narrow` computes what `full` does with the narrow weights at these positions, and zeros elsewhere.

    Both are tried as copies, with random weights and without their normalisation.
    """
    narrow = faithful_copy(narrow)
    full = faithful_copy(full)
    generator = torch.Generator().manual_seed(0)
    for part in narrow.parameters():
        spread = part[0].numel() ** -0.5
        part.copy_(spread * torch.randn(part.shape, generator=generator))
    values = torch.cat([part.flatten() for part in narrow.parameters()])
    sizes = [whole.numel() for whole in full.parameters()]
    placed = values.new_zeros(sum(sizes)).index_copy(0, positions.to(values.device), values)
    for whole, flat in zip(full.parameters(), placed.split(sizes), strict=True):
        whole.copy_(flat.view(whole.shape))
    for layer in (*narrow.modules(), *full.modules()):
        if isinstance(layer, _NORMS):
            layer.register_forward_hook(lambda layer, inputs, output: inputs[0])
    output = run(narrow)
    expected = run(full)
    return output.shape == expected.shape and bool((output - expected).norm() <= 1e-3 * expected.norm())
