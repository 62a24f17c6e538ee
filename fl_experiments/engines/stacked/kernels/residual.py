"""Compiled Winograd convolutions and fused normalisation as operations on stacked images. Importing this needs Numba.

Both take one client after another, each as rows × height × width × channels.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels import arrays
from fl_experiments.engines.stacked.kernels.arrays import array, empty
from fl_experiments.engines.stacked.kernels.compiled import normalisation, winograd
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES
from fl_experiments.engines.stacked.kernels.geometry import pooling_windows
from fl_experiments.engines.stacked.layers import Mode, Params, refuse_second_derivative

Size = tuple[int, int]
NO_POOLING = (1, 1)


def winograd_convolution(layer: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    """Run a layer for which `geometry.suits_winograd` holds. Few or tiny images take torch's convolution instead."""
    outputs, inputs, size, _ = params["weight"].shape[1:]
    padding = layer._reversed_padding_repeated_twice[0]
    sides = [side + 2 * padding - size + 1 for side in x.shape[3:]]
    fits = x.dim() == 5 and x.shape[2] == inputs and not inputs % LANES and not outputs % LANES
    if not fits or min(sides) < 4 or x.shape[1] * sides[0] * sides[1] < min(inputs, outputs):
        return layers.convolution(layer, mode, params, x)
    return _Winograd.apply(x, params["weight"], params.get("bias"), padding)


def _convolve(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, padding: int, transposed: bool) -> Tensor:
    outputs = weight.shape[2] if transposed else weight.shape[1]
    size = weight.shape[3]
    y = empty(*x.shape[:2], *(side + 2 * padding - size + 1 for side in x.shape[2:4]), outputs)
    if bias is None:
        bias = np.zeros((len(x), outputs), np.float32)
    scratch = winograd.scratch_for(x.shape[4], outputs, size)
    for client in range(len(x)):
        winograd.convolve(x[client], weight[client], bias[client], y[client], padding, transposed, scratch)
    return arrays.from_images(y)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        images = arrays.images(x)
        filters = array(weight)
        ctx.saved = images, filters, padding
        return _convolve(images, filters, None if bias is None else array(bias), padding, transposed=False)

    @staticmethod
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        images, filters, padding = ctx.saved
        clients, outputs, inputs, size, _ = filters.shape
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        at_y = arrays.images(at_output)
        at_weight = empty(*filters.shape)
        scratch = winograd.scratch_for(inputs, outputs, size)
        if for_weight:
            for client in range(clients):
                winograd.weight_gradient(images[client], at_y[client], at_weight[client], padding, scratch)
        del scratch  # the next one takes its place in the cache
        return (
            _convolve(at_y, filters, None, size - 1 - padding, transposed=True) if for_x else None,
            torch.from_numpy(at_weight) if for_weight else None,
            at_output.sum((1, 3, 4)) if for_bias else None,
            None,
        )


def fused_normalisation(
    layer: Any, relu: bool, mode: Mode, params: Params, x: Tensor, shortcut: Any = None, window: Size = NO_POOLING
) -> Tensor:
    """An nn.BatchNorm2d or nn.GroupNorm with both of its weights, then perhaps a sum or max-pooling, then perhaps ReLU.

    The pooling's `window` is also its stride.
    """
    is_batch = not isinstance(layer, nn.GroupNorm)
    fits = x.dim() == 5 and x.shape[2] == params["weight"].shape[1] and not x.shape[2] % LANES and x.shape[3:] != (1, 1)
    fits = fits and x.shape[3] >= window[0] and x.shape[4] >= window[1]
    if not fits or (shortcut is not None and getattr(shortcut, "shape", None) != x.shape):
        return _unfused_normalisation(layer, relu, mode, params, x, shortcut, window)

    images = arrays.images(x).reshape(*x.shape[:2], -1, x.shape[2])
    groups = 0 if is_batch else layer.num_groups
    mean, variance, scratch = empty(3, *x.shape[:3])
    if is_batch and not layers.takes_batch_statistics(layer, params):
        shares = np.empty((len(x), 0))
        mean[:], variance[:] = (params[name].numpy()[:, None] for name in ("running_mean", "running_var"))
    else:
        real = np.ones(x.shape[:2]) if mode.real is None or groups else mode.real.numpy().astype(float)
        real_rows = real.sum(1, keepdims=True)
        shares = real / real_rows.clip(min=1)
        for client in range(len(x)):
            normalisation.measure(
                images[client], shares[client], groups, mean[client], variance[client], scratch[client]
            )
        if is_batch:
            _update_running_statistics(params, layer.momentum, mean[:, 0], variance[:, 0], real_rows * images.shape[2])
    scale = (variance + np.float32(layer.eps)) ** -0.5
    statistics = images, mean, scale, shares, groups
    floor = 0.0 if relu else -np.inf
    return _FusedNormalisation.apply(x, shortcut, params["weight"], params["bias"], statistics, floor, window)


def _unfused_normalisation(
    layer: Any, relu: bool, mode: Mode, params: Params, x: Tensor, shortcut: Any, window: Size
) -> Tensor:
    """The same in torch's operations, for shapes that the kernels do not take."""
    rule = layers.group_norm if isinstance(layer, nn.GroupNorm) else layers.batch_norm
    y = rule(layer, mode, params, x)
    if shortcut is not None:  # it may be a number, or have fewer axes
        client_axis = 0 if isinstance(shortcut, Tensor) else None
        y = torch.vmap(torch.add, (0, client_axis))(y, shortcut)
    if window != NO_POOLING:
        y = layers.pooling(nn.MaxPool2d(window), mode, {}, y)
    return y.relu() if relu else y


def _update_running_statistics(
    params: Params, momentum: float, mean: np.ndarray, variance: np.ndarray, count: np.ndarray
) -> None:
    """Move the running statistics of the clients that have rows."""
    params["num_batches_tracked"].numpy()[:] += count[:, 0] > 0
    for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
        running = params[name].numpy()
        running += momentum * (count > 0) * (value - running)


@lru_cache(64)
def _pixel_windows(image: Size, window: Size) -> tuple[np.ndarray, np.ndarray]:
    """The pixels of each window, and each pixel's window. One that is left over at an edge gets the first."""
    pixels = np.arange(image[0] * image[1]).reshape(image)
    windows = pooling_windows(nn.MaxPool2d(window), pixels)
    windows = np.ascontiguousarray(windows.reshape(-1, windows.shape[2]))
    outputs = np.zeros(image[0] * image[1], np.int64)
    outputs[windows] = np.arange(len(windows))[:, None]
    return windows, outputs


class _FusedNormalisation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        statistics: tuple,
        floor: float,
        window: Size,
    ) -> Tensor:
        images, mean, scale, _, _ = statistics
        clients, rows, channels, height, width = x.shape
        windows, outputs = _pixel_windows((height, width), window)
        settings = list(zip(mean, scale, array(weight), array(bias), strict=True))
        y = empty(clients, rows, len(windows), channels)
        if window == NO_POOLING:
            winners = y[:, :0]
            won = images
            added = images[:, :0] if shortcut is None else arrays.images(shortcut).reshape(images.shape)
            for client, setting in enumerate(settings):
                normalisation.forward(images[client], added[client], setting, floor, y[client])
        else:
            winners, won = empty(2, *y.shape)
            for client, setting in enumerate(settings):
                results = y[client], winners[client], won[client]
                normalisation.forward_pooled(images[client], windows, setting, floor, results)
        ctx.saved = statistics, settings, floor, y, winners, won, outputs
        ctx.shape = clients, rows, height, width, channels
        return arrays.from_images(y.reshape(clients, rows, height // window[0], width // window[1], channels))

    @staticmethod
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (images, mean, _, shares, groups), settings, floor, y, winners, won, outputs = ctx.saved
        at_y = arrays.images(at_output)
        at_x = empty(*ctx.shape)
        at_shortcut = empty(*ctx.shape) if ctx.needs_input_grad[1] else at_x[:, :0]
        at_weight, at_bias = np.zeros((2, len(y), y.shape[3]), np.float32)
        scratch = empty(2, *mean.shape[1:])
        for client, setting in enumerate(settings):
            inputs = images[client], y[client], at_y[client], winners[client], won[client], outputs
            results = at_x[client], at_shortcut[client], at_weight[client], at_bias[client], *scratch
            normalisation.backward(inputs, setting, floor, shares[client], groups, results)
        for_shortcut = arrays.from_images(at_shortcut) if ctx.needs_input_grad[1] else None
        for_weights = torch.from_numpy(at_weight), torch.from_numpy(at_bias)
        return arrays.from_images(at_x), for_shortcut, *for_weights, None, None, None
