"""Layers that run many clients at once.

Every value is clients × rows × ..., and every tensor of a layer has a leading client axis. Images keep that shape but
lie in memory as rows × height × width × clients × channels: the clients are then the groups of one channels-last
convolution, and pass from layer to layer without a copy.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_experiments.core import randomness
from fl_experiments.core.transfer import to_device


class Unstackable(Exception):
    """The stacked engine cannot run this. The message gives the reason, as a clause that can follow "because"."""


def refuse_second_derivative() -> None:
    """Call this in a backward pass that is written by hand, which autograd cannot differentiate again."""
    if torch.is_grad_enabled():
        raise Unstackable("the loss holds a gradient, and this model's stacked form has no second derivative")


@dataclass
class Mode:
    """What a stacked forward pass needs beside its inputs and tensors, and what it notes on the way."""

    clients: int
    real: Tensor | None = None
    """Clients × rows: True for real rows and False for padding. None if there is no padding."""
    keys: Tensor | None = None
    """Clients × rows: each row's random key, for dropout."""
    draws: int = 0
    """The masks that this step has drawn so far."""
    drops: bool = True
    """False makes dropout keep every value, so that it can be compared with torch's."""
    head: nn.Module | None = None
    """A layer whose input is wanted. The pass leaves it in `features`."""
    features: Tensor | None = None
    lengths: Tensor | None = None
    """If recurrent layers may skip padding: each row's real steps, as clients × rows."""
    time_and_rows: tuple[int, int] = (0, 0)
    """With `lengths`: the padded sizes of a client's batch."""


Params = Mapping[str, Tensor]
"""A layer's parameters and buffers, by their names in the layer. Each has a leading client axis."""
Rule = Callable[[Any, Mode, Params, Tensor], Tensor]
"""The stacked form of a layer: from the layer, the mode, its params and its input to its output."""


class _BatchedLinear(torch.autograd.Function):
    """x · weightᵀ + bias. Autograd's own gradient for the weight comes transposed, and copying it is slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = torch.bmm(x, weight.mT)
        return y if bias is None else y.add_(bias[:, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)  # they differ in mixed precision
        for_x, for_weight, for_bias = ctx.needs_input_grad
        gradient = gradient.contiguous()
        return (
            torch.bmm(gradient, weight) if for_x else None,
            torch.bmm(gradient.mT, x) if for_weight else None,
            gradient.sum(1) if for_bias else None,
        )


def linear(layer: Any, mode: Mode | None, params: Params, x: Tensor) -> Tensor:
    if x.dim() == 4 and not x.is_contiguous() and x.transpose(1, 2).is_contiguous():  # time and rows are swapped
        return linear(layer, mode, params, x.transpose(1, 2)).transpose(1, 2)
    y = _BatchedLinear.apply(x.reshape(len(x), -1, x.shape[-1]), params["weight"], params.get("bias"))
    return y.view(*x.shape[:-1], -1)


def as_groups(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of rows × channels × ... with each client's channels side by side."""
    clients, rows, _, *space = x.shape
    if len(space) == 2:
        grouped = x.permute(1, 3, 4, 0, 2).contiguous().view(rows, *space, -1).permute(0, 3, 1, 2)
    else:
        grouped = x.transpose(0, 1).reshape(rows, -1, *space)
    y = function(grouped)
    if y.dim() == 4:  # through the same permutations, so that the gradient comes back channels-last too
        return y.permute(0, 2, 3, 1).unflatten(3, (clients, -1)).permute(3, 0, 4, 1, 2)
    return y.unflatten(1, (clients, -1)).transpose(0, 1)


def convolution(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    convolve = F.conv2d if x.dim() == 5 else F.conv1d
    weight = params["weight"].flatten(0, 1)
    bias = params["bias"].flatten() if "bias" in params else None
    settings = layer.stride, layer.padding, layer.dilation, layer.groups * len(x)
    return as_groups(lambda grouped: convolve(grouped, weight, bias, *settings), x)


def effective_convolution(layer: Any) -> nn.Conv2d:
    """A 2-d convolution without weights whose attributes all say what `layer` does.

    torch reads only a layer's weight, stride, padding and dilation. If a user has replaced one, the others are stale.
    """
    stride, dilation = (tuple(np.broadcast_to(each, 2).tolist()) for each in (layer.stride, layer.dilation))
    padding = layer.padding if isinstance(layer.padding, str) else tuple(np.broadcast_to(layer.padding, 2).tolist())
    outputs, inputs, *size = layer.weight.shape
    return nn.Conv2d(inputs, outputs, tuple(size), stride, padding, dilation, device="meta")


def has_small_patches(layer: Any) -> bool:
    """Whether a 2-d convolution reads so few values for an output, as a first layer does, that a copy is cheap."""
    return layer.in_channels * math.prod(layer.kernel_size) <= 32


def convolution_by_patches(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    """A 2-d convolution without groups, as one matrix product for each client."""
    patches = F.pad(x, layer._reversed_padding_repeated_twice)
    for axis, size, stride, gap in zip((3, 4), layer.kernel_size, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    clients, rows, _, height, width = patches.shape[:5]
    patches = patches.permute(0, 2, 5, 6, 1, 3, 4).reshape(clients, -1, rows * height * width)
    weight = params["weight"].flatten(2)
    if "bias" in params:  # as one more weight, which spares a pass over the output in each direction
        patches = F.pad(patches, (0, 0, 0, 1), value=1)
        weight = torch.cat([weight, params["bias"][..., None]], 2)
    return torch.bmm(patches.mT, weight.mT).view(clients, rows, height, width, -1).movedim(4, 2)


def pooling(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    return as_groups(layer, x)


def elementwise(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    return layer(x.clone() if getattr(layer, "inplace", False) else x)


def relu(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    return x.relu()


def flatten(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    return x.flatten(*(axis + (axis >= 0) for axis in (layer.start_dim, layer.end_dim)))


def softmax(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    function = torch.log_softmax if type(layer) is nn.LogSoftmax else torch.softmax
    return function(x, layer.dim + (layer.dim >= 0))


def embedding(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    offsets = torch.arange(len(x), device=x.device).view(-1, *[1] * (x.dim() - 1)) * layer.num_embeddings
    is_known = (x >= 0) & (x < layer.num_embeddings)  # any other must fail, and not read the next client's table
    y = F.embedding((x + offsets).where(is_known, -1), params["weight"].flatten(0, 1))
    return y if layer.padding_idx is None else y.where((x != layer.padding_idx)[..., None], y.detach())


def _masks(keys: Tensor, purpose: str, chance: float, scale: float, count: int, dtype: torch.dtype) -> Tensor:
    return randomness.keeps(keys, purpose, chance, count).to(dtype).mul_(scale)


def dropout(layer: Any, mode: Mode, params: Params, x: Tensor, masks: Callable[..., Tensor] = _masks) -> Tensor:
    """Masks come from each row's key, so they do not depend on which clients share the block."""
    if not layer.training or not layer.p or mode.keys is None:
        return x
    mode.draws += 1
    channels, *space = x.shape[2:] or (1,)
    if type(layer) is not nn.Dropout:  # whole channels are dropped
        space = [1] * len(space)
    chance = layer.p if mode.drops else 0.0
    scale = 1 / (1 - layer.p) if layer.p < 1 else float(not mode.drops)
    mask = masks(mode.keys, f"dropout {mode.draws}", chance, scale, channels * math.prod(space), x.dtype)
    mask = mask.view(*x.shape[:2], *space, channels).movedim(-1, 2)  # channels last, as images lie
    return x * (mask if x.dim() > 2 else mask[..., 0])


def dropout_by_position(mode: Mode, x: Tensor, chance: float, kernels: Any = None, axes: int | None = None) -> Tensor:
    """Dropout for values whose axis of rows is unknown. With `axes`, only that many leading axes get separate draws.

    A draw comes from the key of the client's first row and from the value's index along each axis. So padding, which
    only lengthens axes, changes no mask.
    """
    if not mode.drops:
        return x / ((1 - chance) or 1)
    if mode.keys is None:
        raise Unstackable("the model has dropout that its trial did not show")
    mode.draws += 1
    *leading, count = x.shape[1:][:axes] or (1,)
    keys = mode.keys[:, :1] + _places(tuple(leading), x.device)
    masks = kernels.masks if kernels else _masks
    scale = 1 / (1 - chance) if chance < 1 else 0.0
    mask = masks(keys, f"dropout {mode.draws}", chance, scale, count, x.dtype)
    drawn = x.shape[: axes + 1] if axes else x.shape
    return x * mask.view(*drawn, *[1] * (x.dim() - len(drawn)))


@lru_cache(64)
def _places(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """For each index into this shape, a hash that does not depend on the shape."""
    hashes = np.zeros(1, np.uint64)
    for size in shape:
        hashes = randomness.mix(hashes[:, None], np.arange(1, size + 1)).reshape(-1)
    return to_device(hashes.view(np.int64), device)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(len(x), 1, -1, *[1] * (x.dim() - 3))


def _affine(params: Params, x: Tensor, shaped: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if "weight" in params:
        x = x * shaped(params["weight"], x)
    return x + shaped(params["bias"], x) if "bias" in params else x


def layer_norm(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    shape = (len(x), *[1] * (x.dim() - 1 - len(layer.normalized_shape)), *layer.normalized_shape)
    return _affine(params, F.layer_norm(x, layer.normalized_shape, eps=layer.eps), lambda values, _: values.view(shape))


def group_norm(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    normal = torch.group_norm(x.flatten(0, 1).contiguous(), layer.num_groups, eps=layer.eps)
    return _affine(params, normal.view(x.shape), _per_channel)


def takes_batch_statistics(layer: Any, params: Params) -> bool:
    """Whether a BatchNorm normalises by the batch. A frozen one uses its running statistics, as in eval mode."""
    affine = [params[name] for name in ("weight", "bias") if name in params]
    return layer.training and (not affine or any(each.requires_grad for each in affine))


def batch_norm(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    """Padding stays out of the statistics, and a client with one value for a channel uses the running ones."""
    training = takes_batch_statistics(layer, params)
    running_mean = params["running_mean"]
    running_var = params["running_var"]
    batches = params["num_batches_tracked"]
    per_row = x[0, 0, 0].numel()
    if not training or (mode.real is None and x.shape[1] * per_row > 1 and layer.momentum is not None):
        if training:
            batches += 1
        statistics: dict[str, Any] = {
            name: values.flatten() for name, values in params.items() if name != "num_batches_tracked"
        }
        settings = {"training": training, "momentum": layer.momentum or 0, "eps": layer.eps}
        return as_groups(partial(F.batch_norm, **statistics, **settings), x)

    real = x.new_ones(x.shape[:2]) if mode.real is None else mode.real.to(x.dtype)
    count = real.sum(1, keepdim=True) * per_row
    share = (real / count.clamp(min=1)).view(*real.shape, *[1] * (x.dim() - 2))
    axes = (1, *range(3, x.dim()))
    mean = (x * share).sum(axes)
    variance = ((x - _per_channel(mean, x)).square() * share).sum(axes)
    enough = count > 1
    used_mean = mean.where(enough, running_mean)
    used_variance = variance.where(enough, running_var)
    with torch.no_grad():
        batches += enough[:, 0]
        momentum = layer.momentum
        if momentum is None:  # a cumulative average
            momentum = 1 / batches[:, None].clamp(min=1).to(x.dtype)
        momentum = enough.to(x.dtype) * momentum
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (variance * count / (count - 1).clamp(min=1) - running_var)
    normal = (x - _per_channel(used_mean, x)) * _per_channel((used_variance + layer.eps).rsqrt(), x)
    return _affine(params, normal, _per_channel)


_RULES: dict[Rule, tuple[type[nn.Module], ...]] = {
    linear: (nn.Linear,),
    convolution: (nn.Conv1d, nn.Conv2d),
    pooling: (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    relu: (nn.ReLU,),
    elementwise: (
        *(nn.Identity, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
        *(nn.LeakyReLU, nn.ELU, nn.SELU, nn.ReLU6, nn.Hardswish, nn.Hardtanh),
    ),
    flatten: (nn.Flatten,),
    softmax: (nn.Softmax, nn.LogSoftmax),
    embedding: (nn.Embedding,),
    dropout: (nn.Dropout, nn.Dropout2d),
    layer_norm: (nn.LayerNorm,),
    group_norm: (nn.GroupNorm,),
    batch_norm: (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
}


def rule_for(layer: nn.Module) -> Rule | None:
    """The layer's stacked form. None for a subclass, a replaced `forward`, or a setting that the rule leaves out."""
    unusual = (
        "forward" in vars(layer)
        or getattr(layer, "padding_mode", "zeros") != "zeros"
        or getattr(layer, "dim", 0) is None
        or not getattr(layer, "track_running_stats", True)
        or any(getattr(layer, name, None) for name in ("return_indices", "max_norm", "scale_grad_by_freq"))
    )
    if unusual:
        return None
    return next((rule for rule, types in _RULES.items() if type(layer) in types), None)
