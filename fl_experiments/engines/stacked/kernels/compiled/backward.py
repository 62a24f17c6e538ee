"""The backward pass of convolution, max-pooling and ReLU in one kernel.

Only a window's winner has a gradient, and only if ReLU lets it through. That is about one position in eight, and no
other is visited.
"""

from typing import NamedTuple

import numpy as np

from fl_experiments.engines.stacked.kernels import arrays
from fl_experiments.engines.stacked.kernels.compiled.forward import pad
from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    PAIR,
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
from fl_experiments.engines.stacked.kernels.geometry import PIECES_AT_ONCE, Geometry


class _Winners(NamedTuple):
    """Lists of patches, each by its corner and with the gradient that weighs it."""

    corners: np.ndarray
    factors: np.ndarray

    @classmethod
    def empty(cls, entries: int) -> "_Winners":
        return cls(np.empty(entries, np.intp), np.empty(entries, np.float32))


def run(shape: Geometry, x: np.ndarray, weight: np.ndarray, winners: np.ndarray, *gradients: np.ndarray) -> None:
    """Of the four `gradients`, read the output's, and fill those of the weight, the bias and the input.

    The bias's must hold zeros. If the input's is an empty array, it is not computed.
    """
    filters = shape.channels * len(shape.pieces) * shape.piece_width
    wins = len(shape.corners) * shape.channels * shape.most_wins if len(gradients[3]) else 0
    scratch = tuple(map(arrays.zeros, (shape.image_size, shape.image_size, filters, filters)))
    of_channel = _Winners.empty(len(shape.windows))
    by_position = _Winners.empty(wins)
    counts = np.zeros(len(shape.corners), np.intp)
    _backward(shape, x, weight, winners, gradients, scratch, (of_channel, by_position, counts))


@kernel
def _backward(
    shape: Geometry,
    x: np.ndarray,
    weight: np.ndarray,
    winners: np.ndarray,
    gradients: tuple,
    scratch: tuple,
    lists: tuple,
) -> None:
    at_output, at_weight, at_bias, at_input = gradients
    image, at_image, filters, at_filters = scratch
    of_channel, by_position, counts = lists
    channels = shape.channels
    terms = len(shape.offsets)
    windows = len(shape.windows)
    clients = len(at_bias) // channels
    length = len(filters) // channels
    most = len(by_position.corners) // len(counts)  # wins of one position; 0 if the input needs no gradient
    rows = len(at_output) // (clients * windows * channels)
    for client in range(clients):
        if most:
            for channel in range(channels):
                for term in range(terms):
                    value = get(weight, (client * channels + channel) * terms + term)
                    put(filters, channel * length + get(shape.places, term), value)

        for row in range(client * rows, (client + 1) * rows):
            pad(x, row, shape.lines, shape.line_length, image)
            for channel in range(channels):
                count = _list_winners(winners, at_output, row * windows * channels + channel, channels, of_channel)
                total = np.float32(0)
                for entry in range(count):
                    position = get(of_channel.corners, entry)
                    factor = get(of_channel.factors, entry)
                    total += factor
                    put(of_channel.corners, entry, get(shape.corners, position))
                    if most:
                        place = position * most + get(counts, position)
                        put(by_position.corners, place, channel * length)
                        put(by_position.factors, place, factor)
                        put(counts, position, get(counts, position) + 1)
                put(at_bias, client * channels + channel, get(at_bias, client * channels + channel) + total)
                # A filter's gradient is the weighted sum of the patches where it won.
                target = at_filters, shape.packed_pieces, channel * length
                _add_patches(image, shape.pieces, of_channel, (0, count), target, shape.piece_width)
            if most:
                # A patch's gradient is the weighted sum of the filters that won there.
                for position in range(len(counts)):
                    target = at_image, shape.pieces, get(shape.corners, position)
                    entries = position * most, get(counts, position)
                    _add_patches(filters, shape.packed_pieces, by_position, entries, target, shape.piece_width)
                    put(counts, position, 0)
                _take_out(at_image, shape.lines, shape.line_length, row, at_input)

        for channel in range(channels):
            for term in range(terms):
                value = get(at_filters, channel * length + get(shape.places, term))
                put(at_weight, (client * channels + channel) * terms + term, value)
        _clear(at_filters)


@helper
def _list_winners(winners: np.ndarray, at_output: np.ndarray, first: int, stride: int, listed: _Winners) -> int:
    """List the positions that have a gradient in one channel of one image, and give their number."""
    count = 0
    for window in range(len(listed.corners)):  # no branch here, since it could not be predicted
        position = get(winners, first + window * stride)
        factor = get(at_output, first + window * stride)
        put(listed.corners, count, position)
        put(listed.factors, count, factor)
        count += (position >= 0) & (factor != 0)
    return count


@helper
def _take_out(image: np.ndarray, lines: np.ndarray, length: int, row: int, out: np.ndarray) -> None:
    """The inverse of `pad`. It leaves the image at zero."""
    for line in range(len(lines)):
        source = get(lines, line)
        target = (row * len(lines) + line) * length
        for step in range(length):
            put(out, target + step, get(image, source + step))
    _clear(image)


@helper
def _clear(values: np.ndarray) -> None:
    for place in range(len(values)):
        put(values, place, 0)


@helper
def _add_patches(
    source: np.ndarray, offsets: np.ndarray, winners: _Winners, entries: tuple, target: tuple, lanes: int
) -> None:
    """Add a weighted sum of the source's patches onto one patch. A patch is vectors at fixed offsets from its corner.

    `entries` holds the first of the winners and their number, and `target` an array, its offsets and a corner.
    """
    if entries[1] and lanes == PAIR:
        _add_vectors(source, offsets, winners, entries, target, zeros(PAIR))
    elif entries[1]:
        _add_vectors(source, offsets, winners, entries, target, zeros(LANES))


@helper
def _add_vectors(
    source: np.ndarray, offsets: np.ndarray, winners: _Winners, entries: tuple, target: tuple, zero: Vector
) -> None:
    first, count = entries
    out, out_offsets, out_corner = target
    for piece in range(0, len(offsets), PIECES_AT_ONCE):
        at0 = get(offsets, piece)
        at1 = get(offsets, piece + 1)
        at2 = get(offsets, piece + 2)
        at3 = get(offsets, piece + 3)
        at4 = get(offsets, piece + 4)
        sum0 = sum1 = sum2 = sum3 = sum4 = zero
        for entry in range(first, first + count):
            corner = get(winners.corners, entry)
            factor = get(winners.factors, entry)
            sum0 = add_product(sum0, factor, load(source, corner + at0, zero))
            sum1 = add_product(sum1, factor, load(source, corner + at1, zero))
            sum2 = add_product(sum2, factor, load(source, corner + at2, zero))
            sum3 = add_product(sum3, factor, load(source, corner + at3, zero))
            sum4 = add_product(sum4, factor, load(source, corner + at4, zero))
        place = out_corner + get(out_offsets, piece)
        store(out, place, add_product(load(out, place, zero), 1, sum0))
        place = out_corner + get(out_offsets, piece + 1)
        store(out, place, add_product(load(out, place, zero), 1, sum1))
        place = out_corner + get(out_offsets, piece + 2)
        store(out, place, add_product(load(out, place, zero), 1, sum2))
        place = out_corner + get(out_offsets, piece + 3)
        store(out, place, add_product(load(out, place, zero), 1, sum3))
        place = out_corner + get(out_offsets, piece + 4)
        store(out, place, add_product(load(out, place, zero), 1, sum4))
