"""The forward pass of convolution, max-pooling and ReLU in one kernel, for images of height × width × channels.

The convolution is a matrix product that reads its patches through offsets. Pooling notes each window's winner.
"""

import numpy as np

from fl_experiments.engines.stacked.kernels import arrays
from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    PAIR,
    Vector,
    add_product,
    filled,
    get,
    helper,
    kernel,
    load,
    put,
    store,
    where_larger,
    width,
    zeros,
)
from fl_experiments.engines.stacked.kernels.geometry import Geometry, Product

TILE = 6
"""The rows of a product that are summed at once. With two registers for each, AVX2 has four left for the factors."""


def run(
    shape: Geometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray, winners: np.ndarray
) -> None:
    """Fill `y` and `winners`, which need room for one vector more. The clients' images and tensors lie end to end."""
    product = shape.product
    image = arrays.zeros(shape.image_size)
    sums = arrays.zeros(len(product.starts) * product.columns + LANES)
    panels = arrays.zeros(len(product.reads) * product.columns)
    biases = arrays.zeros(shape.channels + LANES)
    _forward(shape, x, weight, bias, y, winners, (image, sums, panels, biases))


@kernel
def _forward(
    shape: Geometry,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    y: np.ndarray,
    winners: np.ndarray,
    scratch: tuple,
) -> None:
    image, sums, panels, biases = scratch
    clients = len(bias) // shape.channels
    product = shape.product
    rows = len(x) // (clients * len(shape.lines) * shape.line_length)
    for client in range(clients):
        _pack(weight, client * shape.channels * len(shape.offsets), shape.channels, product, panels)
        for channel in range(shape.channels):
            put(biases, channel, get(bias, client * shape.channels + channel))
        for row in range(client * rows, (client + 1) * rows):
            pad(x, row, shape.lines, shape.line_length, image)
            _multiply_patches(image, product.starts, product.reads, panels, sums)
            _pool(sums, biases, shape, row, y, winners)


@helper
def pad(x: np.ndarray, row: int, lines: np.ndarray, length: int, image: np.ndarray) -> None:
    """Copy one row's image into the middle of the padded one."""
    for line in range(len(lines)):
        source = (row * len(lines) + line) * length
        target = get(lines, line)
        for step in range(length):
            put(image, target + step, get(x, source + step))


@helper
def _pack(filters: np.ndarray, first: int, channels: int, product: Product, panels: np.ndarray) -> None:
    """Lay the filters that begin at `first` into panels of two registers' width. The last may have one."""
    positions, length = product.terms.shape
    for position in range(positions):
        for channel in range(channels):
            column = position * channels + channel
            panel = column - column % PAIR
            lanes = min(PAIR, product.columns - panel)
            start = panel * len(product.reads) + column % PAIR
            for weight in range(length):
                term = get(product.terms, position * length + weight)
                put(panels, start + term * lanes, get(filters, first + channel * length + weight))


@helper
def _multiply_patches(
    source: np.ndarray, starts: np.ndarray, offsets: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    """out[i, j] = Σ source[starts[i] + offsets[t]] · (the packed matrix)[j, t]. `starts` holds whole tiles.

    Unlike `products.multiply`, whose matrices have fixed strides, it looks each factor up through two tables.
    """
    columns = len(panels) // len(offsets)
    for column in range(0, columns, PAIR):
        if columns - column > LANES:
            _multiply_patches_by_panel(source, starts, offsets, panels, out, column, zeros(PAIR))
        else:
            _multiply_patches_by_panel(source, starts, offsets, panels, out, column, zeros(LANES))


@helper
def _multiply_patches_by_panel(
    source: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    panels: np.ndarray,
    out: np.ndarray,
    column: int,
    zero: Vector,
) -> None:
    columns = len(panels) // len(offsets)
    for row in range(0, len(starts), TILE):
        at0 = get(starts, row)
        at1 = get(starts, row + 1)
        at2 = get(starts, row + 2)
        at3 = get(starts, row + 3)
        at4 = get(starts, row + 4)
        at5 = get(starts, row + 5)
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
        for term in range(len(offsets)):
            offset = get(offsets, term)
            factors = load(panels, column * len(offsets) + term * width(zero), zero)
            sum0 = add_product(sum0, get(source, at0 + offset), factors)
            sum1 = add_product(sum1, get(source, at1 + offset), factors)
            sum2 = add_product(sum2, get(source, at2 + offset), factors)
            sum3 = add_product(sum3, get(source, at3 + offset), factors)
            sum4 = add_product(sum4, get(source, at4 + offset), factors)
            sum5 = add_product(sum5, get(source, at5 + offset), factors)
        place = row * columns + column
        store(out, place, sum0)
        store(out, place + columns, sum1)
        store(out, place + 2 * columns, sum2)
        store(out, place + 3 * columns, sum3)
        store(out, place + 4 * columns, sum4)
        store(out, place + 5 * columns, sum5)


@helper
def _pool(sums: np.ndarray, biases: np.ndarray, shape: Geometry, row: int, y: np.ndarray, winners: np.ndarray) -> None:
    """Max-pool one image's sums, add the bias, and apply ReLU. The winner is -1 where ReLU gives 0.

    A vector that runs past a window's channels is overwritten by the next window's.
    """
    zero = zeros(LANES)
    windows = shape.windows
    results = shape.product.results
    channels = shape.channels
    count, size = windows.shape
    for window in range(count):
        for channel in range(0, channels, LANES):
            position = get(windows, window * size)
            best = load(sums, get(results, window * size) + channel, zero)
            winner = filled(position, zero)
            for member in range(1, size):
                position = get(windows, window * size + member)
                value = load(sums, get(results, window * size + member) + channel, zero)
                winner = where_larger(value, best, filled(position, zero), winner)
                best = where_larger(value, best, value, best)
            best = add_product(best, 1, load(biases, channel, zero))
            place = (row * count + window) * channels + channel
            store(y, place, where_larger(best, zero, best, zero))
            store(winners, place, where_larger(best, zero, winner, filled(-1, zero)))
