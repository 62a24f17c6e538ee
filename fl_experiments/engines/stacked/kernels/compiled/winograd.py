"""Convolutions of stride 1 in Winograd's form (Lavin and Gray, 2016), for images of rows × height × width × channels.

A tile of 6 × 6 pixels is evaluated at the points 0, ±1, ±2 and ∞ along both axes. There a convolution is 36 matrix
products, which give 4 × 4 outputs of a 3 × 3 filter for a quarter of the products, or 2 × 2 of a 5 × 5 one for a third.
Tiles are taken in batches that stay in the cache. Channels are a multiple of LANES.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from fl_experiments.engines.stacked.kernels.arrays import empty
from fl_experiments.engines.stacked.kernels.compiled.products import ROWS, multiply
from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    Vector,
    add_product,
    get,
    helper,
    kernel,
    load,
    put,
    store,
    zeros,
)

SIDE = 6
POINTS = SIDE * SIDE
CACHED_VALUES = 120_000
"""The values in a batch of tiles, which should stay in the L2 cache."""
FILTERS_AT_ONCE = 2048
TILES_FOR_LARGE_FILTERS = 50
"""The tiles in a batch if the filters overflow the cache. With fewer, reading those would take most of the time."""


class Scratch(NamedTuple):
    """The arrays that a kernel works in. The first three have a line for each point."""

    inputs: np.ndarray
    outputs: np.ndarray
    filters: np.ndarray
    square: np.ndarray
    taps: np.ndarray
    transform: np.ndarray


def scratch_for(inputs: int, outputs: int, size: int) -> Scratch:
    """Scratch space for a layer of these sizes. Each line ends with a gap, or all would map to the same cache sets."""
    fitting = CACHED_VALUES // (POINTS * (inputs + outputs)) // ROWS * ROWS
    tiles = max(fitting, ROWS) if POINTS * inputs * outputs <= 2 * CACHED_VALUES else TILES_FOR_LARGE_FILTERS
    lines = (empty(POINTS, length + LANES) for length in (tiles * inputs, tiles * outputs, inputs * outputs))
    taps = empty(size * size, max(FILTERS_AT_ONCE, outputs) + LANES)
    return Scratch._make([*lines, empty(POINTS * LANES), taps, _transform(size)])


@cache
def _transform(size: int) -> np.ndarray:
    """The matrix of POINTS × size² that evaluates a filter."""
    finite = np.vander([0, 1, -1, 2, -2], size, increasing=True) / np.array([4, -6, -6, 24, 24])[:, None]
    along_an_axis = np.vstack([finite, np.eye(size)[-1]])
    return np.kron(along_an_axis, along_an_axis).astype(np.float32)


@kernel
def convolve(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray, padding: int, transposed: bool, scratch: Scratch
) -> None:
    """Fill `y`. `weight` is outputs × inputs × size × size. If `transposed`, it is the convolution's transpose."""
    inputs = x.shape[3]
    outputs = y.shape[3]
    step = SIDE + 1 - weight.shape[3]
    _evaluate_filters(weight, inputs, outputs, transposed, scratch)
    batch = (scratch.inputs.shape[1] - LANES) // inputs
    tiles = _tiles(y, step)
    for first in range(0, tiles, batch):
        count = min(batch, tiles - first)
        for tile in range(count):
            _evaluate_input(x, _corner(y, step, first + tile, padding), scratch.inputs, tile, scratch.square)
        for point in range(POINTS):
            out = scratch.outputs, point * scratch.outputs.shape[1], outputs
            left = scratch.inputs, point * scratch.inputs.shape[1], inputs, 1
            right = scratch.filters, point * scratch.filters.shape[1], outputs
            multiply(out, left, right, (count, inputs, outputs), False)
        for tile in range(count):
            _write_output(scratch.outputs, tile, bias, y, _corner(y, step, first + tile, 0), step, scratch.square)


@kernel
def weight_gradient(x: np.ndarray, at_y: np.ndarray, at_weight: np.ndarray, padding: int, scratch: Scratch) -> None:
    """Fill `at_weight` with the weight's gradient, given `at_y`, the output's."""
    outputs, inputs, size, _ = at_weight.shape
    step = SIDE + 1 - size
    batch = (scratch.inputs.shape[1] - LANES) // inputs
    tiles = _tiles(at_y, step)
    gap = scratch.filters.shape[1]
    for first in range(0, tiles, batch):
        count = min(batch, tiles - first)
        for tile in range(count):
            _evaluate_input(x, _corner(at_y, step, first + tile, padding), scratch.inputs, tile, scratch.square)
            _evaluate_gradient(at_y, _corner(at_y, step, first + tile, 0), step, scratch.outputs, tile, scratch.square)
        for point in range(POINTS):
            left = scratch.outputs, point * scratch.outputs.shape[1], 1, outputs
            right = scratch.inputs, point * scratch.inputs.shape[1], inputs
            multiply((scratch.filters, point * gap, inputs), left, right, (outputs, count, inputs), first > 0)
    _gather_taps(scratch, at_weight)


@helper
def _gather_taps(scratch: Scratch, at_weight: np.ndarray) -> None:
    """The transpose of `_evaluate_filters`, from POINTS × outputs × inputs."""
    taps, line = scratch.taps.shape
    filters = at_weight.shape[0] * at_weight.shape[1]
    gap = scratch.filters.shape[1]
    for first in range(0, filters, line - LANES):
        count = min(line - LANES, filters - first)
        for point in range(0, POINTS, 2 * SIDE):  # the processor fetches only so many streams ahead
            left = scratch.transform, point * taps, 1, taps
            right = scratch.filters, point * gap + first, gap
            multiply((scratch.taps, 0, line), left, right, (taps, 2 * SIDE, count), point > 0)
        for number in range(count):
            for tap in range(taps):
                put(at_weight, (first + number) * taps + tap, get(scratch.taps, tap * line + number))


@helper
def _evaluate_filters(weight: np.ndarray, inputs: int, outputs: int, transposed: bool, scratch: Scratch) -> None:
    """Fill `scratch.filters`, as POINTS × inputs × outputs."""
    taps, line = scratch.taps.shape
    gap = scratch.filters.shape[1]
    for first in range(0, inputs, line // outputs):
        count = min(line // outputs, inputs - first)
        for output in range(outputs):
            for channel in range(first, first + count):
                start = (channel * outputs + output if transposed else output * inputs + channel) * taps
                place = (channel - first) * outputs + output
                for tap in range(taps):
                    target = taps - 1 - tap if transposed else tap
                    put(scratch.taps, target * line + place, get(weight, start + tap))
        for point in range(0, POINTS, ROWS):
            out = scratch.filters, point * gap + first * outputs, gap
            left = scratch.transform, point * taps, taps, 1
            multiply(out, left, (scratch.taps, 0, line), (min(ROWS, POINTS - point), taps, count * outputs), False)


@helper
def _tiles(y: np.ndarray, step: int) -> int:
    return y.shape[0] * -(-y.shape[1] // step) * -(-y.shape[2] // step)


@helper
def _corner(y: np.ndarray, step: int, tile: int, padding: int) -> tuple:
    """A tile's row, and its first pixel's line and column."""
    down = -(-y.shape[1] // step)
    across = -(-y.shape[2] // step)
    row = tile // (down * across)
    top = tile // across % down * step - padding
    left = tile % across * step - padding
    return row, top, left


@helper
def _pixel(x: np.ndarray, row: int, line: int, column: int, channel: int) -> Vector:
    """One vector of a pixel's channels, or zeros outside the image."""
    if 0 <= line < x.shape[1] and 0 <= column < x.shape[2]:
        return load(x, ((row * x.shape[1] + line) * x.shape[2] + column) * x.shape[3] + channel, zeros(LANES))
    return zeros(LANES)


@helper
def _load_six(array: np.ndarray, start: int, gap: int) -> tuple:
    zero = zeros(LANES)
    return (
        load(array, start, zero),
        load(array, start + gap, zero),
        load(array, start + 2 * gap, zero),
        load(array, start + 3 * gap, zero),
        load(array, start + 4 * gap, zero),
        load(array, start + 5 * gap, zero),
    )


@helper
def _store_all(array: np.ndarray, start: int, gap: int, vectors: tuple) -> None:
    for number in range(len(vectors)):
        store(array, start + number * gap, vectors[number])


@helper
def _from_input(values: tuple) -> tuple:
    v0, v1, v2, v3, v4, v5 = values
    even = add_product(v4, -4, v2)
    odd = add_product(v3, -4, v1)
    return (
        add_product(add_product(v4, 4, v0), -5, v2),
        even + odd,
        even - odd,
        add_product(v4 - v2, 2, v3 - v1),
        add_product(v4 - v2, -2, v3 - v1),
        add_product(add_product(v5, 4, v1), -5, v3),
    )


@helper
def _to_output(values: tuple, step: int) -> tuple:
    """Four outputs, of which the first `step` count."""
    v0, v1, v2, v3, v4, v5 = values
    second = add_product(v1 - v2, 2, v3 - v4)
    return (
        v0 + (v1 + v2) + (v3 + v4),
        second + v5 if step == 2 else second,
        add_product(v1 + v2, 4, v3 + v4),
        add_product(v1 - v2, 8, v3 - v4) + v5,
    )


@helper
def _from_gradient(v0: Vector, v1: Vector, v2: Vector, v3: Vector, step: int) -> tuple:
    """The transpose of `_to_output`."""
    if step == 2:
        return v0, v0 + v1, v0 - v1, add_product(v0, 2, v1), add_product(v0, -2, v1), v1
    even = add_product(v0, 4, v2)
    odd = add_product(v1 + v1, 8, v3)
    return v0, (v0 + v2) + (v1 + v3), (v0 + v2) - (v1 + v3), even + odd, even - odd, v3


@helper
def _evaluate_input(x: np.ndarray, corner: tuple, points: np.ndarray, tile: int, square: np.ndarray) -> None:
    row, top, left = corner
    gap = points.shape[1]
    for channel in range(0, x.shape[3], LANES):
        for line in range(SIDE):
            pixels = (
                _pixel(x, row, top + line, left, channel),
                _pixel(x, row, top + line, left + 1, channel),
                _pixel(x, row, top + line, left + 2, channel),
                _pixel(x, row, top + line, left + 3, channel),
                _pixel(x, row, top + line, left + 4, channel),
                _pixel(x, row, top + line, left + 5, channel),
            )
            _store_all(square, line * SIDE * LANES, LANES, _from_input(pixels))
        for column in range(SIDE):
            values = _from_input(_load_six(square, column * LANES, SIDE * LANES))
            _store_all(points, column * gap + tile * x.shape[3] + channel, SIDE * gap, values)


@helper
def _evaluate_gradient(
    at_y: np.ndarray, corner: tuple, step: int, points: np.ndarray, tile: int, square: np.ndarray
) -> None:
    row, top, left = corner
    gap = points.shape[1]
    for channel in range(0, at_y.shape[3], LANES):
        for line in range(step):
            v0 = _pixel(at_y, row, top + line, left, channel)
            v1 = _pixel(at_y, row, top + line, left + 1, channel)
            v2 = _pixel(at_y, row, top + line, left + 2, channel)
            v3 = _pixel(at_y, row, top + line, left + 3, channel)
            _store_all(square, line * SIDE * LANES, LANES, _from_gradient(v0, v1, v2, v3, step))
        for column in range(SIDE):
            v0, v1, v2, v3, _, _ = _load_six(square, column * LANES, SIDE * LANES)
            start = column * gap + tile * at_y.shape[3] + channel
            _store_all(points, start, SIDE * gap, _from_gradient(v0, v1, v2, v3, step))


@helper
def _write_output(
    points: np.ndarray, tile: int, bias: np.ndarray, y: np.ndarray, corner: tuple, step: int, square: np.ndarray
) -> None:
    row, top, left = corner
    _, height, width, channels = y.shape
    gap = points.shape[1]
    for channel in range(0, channels, LANES):
        for column in range(SIDE):
            values = _load_six(points, column * gap + tile * channels + channel, SIDE * gap)
            _store_all(square, column * LANES, SIDE * LANES, _to_output(values, step))
        for line in range(min(step, height - top)):
            pixels = _to_output(_load_six(square, line * SIDE * LANES, LANES), step)
            start = ((row * height + top + line) * width + left) * channels + channel
            for column in range(4):
                if column < min(step, width - left):
                    store(y, start + column * channels, pixels[column] + load(bias, channel, pixels[0]))
