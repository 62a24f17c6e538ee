"""Compiled Winograd convolutions and fused normalisation as operations on stacked images. Importing this needs Numba.

Both take one client after another, each as rows × height × width × channels.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels import arrays
from fl_experiments.engines.stacked.kernels.arrays import array, empty
from fl_experiments.engines.stacked.kernels.compiled import normalisation, winograd
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES
from fl_experiments.engines.stacked.layers import Mode, Own, refuse_second_derivative


def winograd_convolution(layer: Any, mode: Mode, own: Own, x: Tensor) -> Tensor:
    """A layer that `geometry.suits_winograd`. Few or tiny images would not repay evaluating the filters."""
    outputs, inputs, size, _ = own["weight"].shape[1:]
    padding = layer._reversed_padding_repeated_twice[0]
    sides = [side + 2 * padding - size + 1 for side in x.shape[3:]]
    fits = x.dim() == 5 and x.shape[2] == inputs and not inputs % LANES and not outputs % LANES
    if not fits or min(sides) < 4 or x.shape[1] * sides[0] * sides[1] < min(inputs, outputs):
        return layers.convolution(layer, mode, own, x)
    return _Winograd.apply(x, own["weight"], own.get("bias"), padding)


def _convolved(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, padding: int, transposed: bool) -> Tensor:
    outputs, size = weight.shape[1 + transposed], weight.shape[3]
    y = empty(*x.shape[:2], *(side + 2 * padding - size + 1 for side in x.shape[2:4]), outputs)
    bias = np.zeros((len(x), outputs), np.float32) if bias is None else bias
    room = winograd.room_for(x.shape[4], outputs, size)
    for client in range(len(x)):
        winograd.convolve(x[client], weight[client], bias[client], y[client], padding, transposed, room)
    return arrays.from_images(y)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        images, filters = arrays.images(x), array(weight)
        ctx.saved = images, filters, padding
        return _convolved(images, filters, None if bias is None else array(bias), padding, transposed=False)

    @staticmethod
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        images, filters, padding = ctx.saved
        clients, outputs, inputs, size, _ = filters.shape
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        at_y = arrays.images(at_output)
        at_weight = empty(*filters.shape)
        room = winograd.room_for(inputs, outputs, size)
        for client in range(clients * for_weight):
            winograd.weight_gradient(images[client], at_y[client], at_weight[client], padding, room)
        del room  # the next one takes its place in the cache
        return (
            _convolved(at_y, filters, None, size - 1 - padding, transposed=True) if for_x else None,
            torch.from_numpy(at_weight) if for_weight else None,
            at_output.sum((1, 3, 4)) if for_bias else None,
            None,
        )


def normalised(layer: Any, relu: bool, mode: Mode, own: Own, x: Tensor, shortcut: Any = None) -> Tensor:
    """An nn.BatchNorm2d or nn.GroupNorm with both of its weights, then perhaps a sum, then perhaps ReLU."""
    is_batch = not isinstance(layer, nn.GroupNorm)
    fits = x.dim() == 5 and x.shape[2] == own["weight"].shape[1] and not x.shape[2] % LANES and x.shape[3:] != (1, 1)
    if not fits or (shortcut is not None and getattr(shortcut, "shape", None) != x.shape):
        y = (layers.batch_norm if is_batch else layers.group_norm)(layer, mode, own, x)
        if shortcut is not None:  # it may be a number, or have fewer axes
            y = torch.vmap(torch.add, (0, 0 if isinstance(shortcut, Tensor) else None))(y, shortcut)
        return y.relu() if relu else y
    images = arrays.images(x).reshape(*x.shape[:2], -1, x.shape[2])
    groups = 0 if is_batch else layer.num_groups
    mean, variance, room = empty(3, *x.shape[:3])
    if is_batch and not layers.takes_batch_statistics(layer, own):
        shares = np.empty((len(x), 0))
        mean[:], variance[:] = (own[name].numpy()[:, None] for name in ("running_mean", "running_var"))
    else:
        real = np.ones(x.shape[:2]) if mode.real is None or groups else mode.real.numpy().astype(float)
        shares = real / real.sum(1, keepdims=True).clip(min=1)
        for client in range(len(x)):
            normalisation.measure(images[client], shares[client], groups, mean[client], variance[client], room[client])
        if is_batch:
            _track(own, layer.momentum, mean[:, 0], variance[:, 0], real.sum(1, keepdims=True) * images.shape[2])
    statistics = images, mean, (variance + np.float32(layer.eps)) ** -0.5, shares, groups
    return _Normalised.apply(x, shortcut, own["weight"], own["bias"], statistics, 0.0 if relu else -np.inf)


def _track(own: Own, momentum: float, mean: np.ndarray, variance: np.ndarray, count: np.ndarray) -> None:
    """Move the running statistics of the clients that have rows."""
    own["num_batches_tracked"].numpy()[:] += count[:, 0] > 0
    for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
        running = own[name].numpy()
        running += momentum * (count > 0) * (value - running)


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, statistics: tuple, floor: float
    ) -> Tensor:
        images, mean, scale, _, _ = statistics
        added = images[:, :0] if shortcut is None else arrays.images(shortcut).reshape(images.shape)
        settings = list(zip(mean, scale, array(weight), array(bias), strict=True))
        y = empty(*images.shape)
        for client, own in enumerate(settings):
            normalisation.forward(images[client], added[client], own, floor, y[client])
        ctx.saved = statistics, settings, floor, y
        return arrays.from_images(y.reshape(*x.shape[:2], *x.shape[3:], -1))

    @staticmethod
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (images, mean, _, shares, groups), settings, floor, y = ctx.saved
        at_y = arrays.images(at_output)
        at_x = empty(*at_y.shape)
        at_shortcut = empty(*at_y.shape) if ctx.needs_input_grad[1] else at_x[:, :0]
        at_weight, at_bias = np.zeros((2, len(y), y.shape[3]), np.float32)
        room = empty(2, *mean.shape[1:])
        for client, own in enumerate(settings):
            found = at_x[client], at_shortcut[client], at_weight[client], at_bias[client], *room
            normalisation.backward((images[client], y[client], at_y[client]), own, floor, shares[client], groups, found)
        for_shortcut = arrays.from_images(at_shortcut) if ctx.needs_input_grad[1] else None
        return (
            arrays.from_images(at_x),
            for_shortcut,
            torch.from_numpy(at_weight),
            torch.from_numpy(at_bias),
            None,
            None,
        )
