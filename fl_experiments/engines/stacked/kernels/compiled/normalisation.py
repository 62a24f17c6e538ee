"""Batch or group normalisation, a shortcut's sum or max-pooling, and ReLU in one kernel for each direction.

Images are one client's rows × pixels × channels, and channels are a multiple of LANES. Each pass over them works with
a few numbers for each row and channel. `_average` turns those into the statistics of either kind: `groups` is that of
GroupNorm, or 0 for BatchNorm, whose statistics take each row by its share.

Max-pooling's windows do not overlap. For each of its outputs, `winners` has the pixel that won, and `won` its x.
"""

import numpy as np

from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    Vector,
    filled,
    helper,
    kernel,
    load,
    store,
    where_larger,
    zeros,
)


@helper
def _average(values: np.ndarray, shares: np.ndarray, groups: int) -> None:
    """Replace each of rows × channels by the mean over all that are normalised together with it."""
    rows, channels = values.shape
    if not groups:
        for channel in range(channels):
            total = 0.0
            for row in range(rows):
                total += shares[row] * values[row, channel]
            for row in range(rows):
                values[row, channel] = total
        return
    size = channels // groups
    for row in range(rows):
        for first in range(0, channels, size):
            total = 0.0
            for channel in range(first, first + size):
                total += values[row, channel]
            for channel in range(first, first + size):
                values[row, channel] = total / size


@kernel
def measure(
    x: np.ndarray, shares: np.ndarray, groups: int, mean: np.ndarray, variance: np.ndarray, row_mean: np.ndarray
) -> None:
    """Fill `mean` and `variance`, of rows × channels. `row_mean` is scratch space of that shape."""
    rows, pixels, channels = x.shape
    zero = zeros(LANES)
    for row in range(rows):
        for channel in range(0, channels, LANES):
            start = row * pixels * channels + channel
            total = squares = zero
            for pixel in range(pixels):
                total = total + load(x, start + pixel * channels, zero)
            middle = total / filled(pixels, zero)
            for pixel in range(pixels):  # around the mean, since raw squares would cancel
                away = load(x, start + pixel * channels, zero) - middle
                squares = squares + away * away
            store(mean, row * channels + channel, middle)
            store(row_mean, row * channels + channel, middle)
            store(variance, row * channels + channel, squares / filled(pixels, zero))
    _average(mean, shares, groups)
    for row in range(rows):
        for channel in range(channels):
            variance[row, channel] += (row_mean[row, channel] - mean[row, channel]) ** 2
    _average(variance, shares, groups)


@kernel
def forward(x: np.ndarray, shortcut: np.ndarray, settings: tuple, floor: float, y: np.ndarray) -> None:
    """y = max((x − mean) · scale · weight + bias + shortcut, floor). An empty shortcut is none."""
    mean, scale, weight, bias = settings
    rows, pixels, channels = x.shape
    lowest = filled(floor, zeros(LANES))
    for row in range(rows):
        for start in range(row * pixels * channels, (row + 1) * pixels * channels, channels):
            for channel in range(0, channels, LANES):
                entry = row * channels + channel
                factor = load(scale, entry, lowest) * load(weight, channel, lowest)
                centred = load(x, start + channel, lowest) - load(mean, entry, lowest)
                value = centred * factor + load(bias, channel, lowest)
                if len(shortcut):
                    value = value + load(shortcut, start + channel, lowest)
                store(y, start + channel, where_larger(value, lowest, value, lowest))


@kernel
def forward_pooled(x: np.ndarray, windows: np.ndarray, settings: tuple, floor: float, results: tuple) -> None:
    """As `forward`, with the largest value of each of the `windows` of pixels. `results` is y, `winners` and `won`."""
    mean, scale, weight, bias = settings
    y, winners, won = results
    rows, pixels, channels = x.shape
    lowest = filled(floor, zeros(LANES))
    for row in range(rows):
        for window in range(len(windows)):
            for channel in range(0, channels, LANES):
                entry = row * channels + channel
                factor = load(scale, entry, lowest) * load(weight, channel, lowest)
                best = filled(-np.inf, lowest)
                winner = best_x = best
                for pixel in windows[window]:
                    given = load(x, (row * pixels + pixel) * channels + channel, lowest)
                    value = (given - load(mean, entry, lowest)) * factor + load(bias, channel, lowest)
                    winner = where_larger(value, best, filled(pixel, lowest), winner)
                    best_x = where_larger(value, best, given, best_x)
                    best = where_larger(value, best, value, best)
                place = (row * len(windows) + window) * channels + channel
                store(y, place, where_larger(best, lowest, best, lowest))
                store(winners, place, winner)
                store(won, place, best_x)


@helper
def _past_relu(at_y: np.ndarray, y: np.ndarray, place: int, lowest: Vector) -> Vector:
    return where_larger(load(y, place, lowest), lowest, load(at_y, place, lowest), zeros(LANES))


@kernel
def backward(images: tuple, settings: tuple, floor: float, shares: np.ndarray, groups: int, results: tuple) -> None:
    """Fill the gradients at x, at any shortcut, at the weight and at the bias. The last two must hold zeros.

    Without max-pooling, `won` is x and `winners` is empty. `outputs` has each pixel's place in y; one that
    lies in no window may have any, since it won none.
    `results` ends with two scratch arrays of rows × channels. With no `shares`, the statistics were constants.
    """
    x, y, at_y, winners, won, outputs = images
    mean, scale, weight, _ = settings
    at_x, at_shortcut, at_weight, at_bias, plain, aligned = results
    rows, pixels, channels = x.shape
    size = y.shape[1] * channels
    zero = zeros(LANES)
    lowest = filled(floor, zero)
    for row in range(rows):
        for channel in range(0, channels, LANES):
            entry = row * channels + channel
            total = products = zero
            for place in range(row * size + channel, (row + 1) * size, channels):
                gradient = _past_relu(at_y, y, place, lowest)
                total = total + gradient
                products = products + gradient * (load(won, place, zero) - load(mean, entry, zero))
            products = products * load(scale, entry, zero)
            store(at_bias, channel, load(at_bias, channel, zero) + total)
            store(at_weight, channel, load(at_weight, channel, zero) + products)
            factor = load(weight, channel, zero) / filled(pixels, zero) if len(shares) else zero
            store(plain, entry, total * factor)
            store(aligned, entry, products * factor)
    if len(shares):
        _average(plain, shares, groups)
        _average(aligned, shares, groups)
    for row in range(rows):
        counts = filled(not len(shares) or shares[row] > 0, zero)  # padding did not enter the statistics
        for pixel in range(pixels):
            start = (row * pixels + pixel) * channels
            output = row * size + outputs[pixel] * channels
            for channel in range(0, channels, LANES):
                entry = row * channels + channel
                gradient = _past_relu(at_y, y, output + channel, lowest)
                if len(winners):
                    away = load(winners, output + channel, zero) - filled(pixel, zero)
                    gradient = where_larger(away * away, zero, zero, gradient)
                if len(at_shortcut):
                    store(at_shortcut, start + channel, gradient)
                normal = (load(x, start + channel, zero) - load(mean, entry, zero)) * load(scale, entry, zero)
                through_statistics = (load(plain, entry, zero) + normal * load(aligned, entry, zero)) * counts
                value = (gradient * load(weight, channel, zero) - through_statistics) * load(scale, entry, zero)
                store(at_x, start + channel, value)
