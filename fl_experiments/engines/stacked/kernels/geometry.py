"""Finds the operations that have kernels, and works out the offsets that a pooled convolution reads."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.program import Op, Program

FEWEST_CHANNELS = 8
_SUMS = (operator.add, torch.add, "add")
PIECES_AT_ONCE = 5
"""The vectors of a patch that the backward pass sums at once."""


def pooled_convolutions(program: Program) -> list[int]:
    """The numbers of the 2-d convolutions whose output goes only through max-pooling and then ReLU."""
    ops = program.ops
    reader = _sole_readers(ops)

    def is_next(number: int, kind: type[nn.Module]) -> bool:
        """Whether an operation is such a layer, and the only reader of the operation before it."""
        if reader.get(number - 1) != number:
            return False
        return ops[number].rule is not None and type(ops[number].layer) is kind

    return [
        number
        for number, op in enumerate(ops)
        if is_plain_convolution(op) and is_next(number + 1, nn.MaxPool2d) and is_next(number + 2, nn.ReLU)
    ]


def _sole_readers(ops: Sequence[Op]) -> dict[int, int]:
    """For each operation whose result has exactly one reader: that reader's number, by its own."""
    readers = Counter(position for op in ops for position in op.inputs)
    return {position - 1: number for number, op in enumerate(ops) for position in op.inputs if readers[position] == 1}


def is_plain_convolution(op: Op) -> bool:
    """Whether an operation is a 2-d convolution of all input channels."""
    return op.rule is layers.convolution and isinstance(op.layer, nn.Conv2d) and op.layer.groups == 1


def suits_winograd(op: Op) -> bool:
    """Whether it is a convolution of 3 × 3 or 5 × 5 and of stride 1, with several channels and an even border."""
    if not is_plain_convolution(op):
        return False
    layer = layers.effective_convolution(op.layer)
    border = set(layer._reversed_padding_repeated_twice)
    is_dense = layer.kernel_size in ((3, 3), (5, 5)) and layer.stride == layer.dilation == (1, 1)
    has_channels = not layer.in_channels % FEWEST_CHANNELS and not layer.out_channels % FEWEST_CHANNELS
    return is_dense and has_channels and len(border) == 1 and border.pop() < layer.kernel_size[0]


def normalisations(program: Program) -> list[list[int]]:
    """The chains of operations that one kernel can take, by their numbers.

    Each is a normalisation of images, then perhaps a sum or a max-pooling, then perhaps ReLU.
    """
    ops = program.ops
    reader = _sole_readers(ops)
    chains: list[list[int]] = []
    for number, op in enumerate(ops):
        is_known = op.rule and type(op.layer) in (nn.BatchNorm2d, nn.GroupNorm) and {"weight", "bias"} <= {*op.tensors}
        if not is_known or getattr(op.layer, "momentum", 0) is None:
            continue
        chain = [number]
        after = reader.get(number)
        if after is not None:
            is_sum = ops[after].function in _SUMS and len(ops[after].inputs) == 2
            is_claimed = any(after in other for other in chains)  # both sides of a sum may be normalised
            if tiling_window(ops[after]) or (is_sum and not is_claimed):
                chain.append(after)
                after = reader.get(after)
        if after is not None and ops[after].rule is layers.relu:
            chain.append(after)
        chains.append(chain)
    return chains


def tiling_window(op: Op) -> tuple[int, int] | None:
    """The height and width of a max-pooling's windows, if they lie side by side from an image's corner on."""
    layer = op.layer
    if not op.rule or type(layer) is not nn.MaxPool2d or layer.ceil_mode:
        return None
    settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    size, stride, padding, dilation = (np.broadcast_to(each, 2).tolist() for each in settings)
    return (size[0], size[1]) if size == stride and padding == [0, 0] and dilation == [1, 1] else None


class Product(NamedTuple):
    """A convolution's forward pass as a matrix product.

    A row of it is one position. But few channels leave most of a vector empty, so a row may be all positions of a
    pooling window side by side. It then reads the union of their patches, with zeros where a filter does not reach.
    """

    starts: np.ndarray
    """Each row's corner. They fill whole tiles."""
    reads: np.ndarray
    """From a corner to each term of the sum."""
    terms: np.ndarray
    """For each position of a row, the term of each of a filter's weights."""
    columns: int
    results: np.ndarray
    """For each pooled output, where its positions' first channels lie in the result."""


class Geometry(NamedTuple):
    """Where the kernels of a pooled convolution read and write, for one size of image.

    Offsets count floats in one zero-padded image of height × width × channels. A position is one of the
    convolution's outputs, a patch is what it reads, and its corner is where that begins.
    """

    channels: int
    """With `height` and `width`, the size of the pooled output."""
    height: int
    width: int
    image_size: int
    lines: np.ndarray
    """Where each line of the input lies in the padded image."""
    line_length: int
    corners: np.ndarray
    """The corners of the positions that some window covers."""
    offsets: np.ndarray
    """From a corner to each value of its patch, in the order of a filter's weights."""
    windows: np.ndarray
    """For each pooled output, its positions."""
    most_wins: int
    """The most windows that one position lies in."""
    pieces: np.ndarray
    """From a corner to the vectors that cover its patch."""
    piece_width: int
    packed_pieces: np.ndarray
    """Where those vectors lie when they are put end to end."""
    places: np.ndarray
    """Where each of a filter's weights then lies."""
    product: Product


def geometry_of(convolution: Any, pooling: Any, size: tuple[int, int], lanes: int, tile: int) -> Geometry:
    """The geometry of an nn.Conv2d and an nn.MaxPool2d on images of this `size`, which is height and width."""
    inputs = convolution.in_channels
    left, right, top, bottom = convolution._reversed_padding_repeated_twice
    padded_shape = top + size[0] + bottom, left + size[1] + right
    padded = np.arange(math.prod(padded_shape)).reshape(padded_shape) * inputs
    down, across = convolution.kernel_size
    gap_down, gap_across = convolution.dilation
    patch = padded[: down * gap_down : gap_down, : across * gap_across : gap_across]
    offsets = (np.arange(inputs)[:, None, None] + patch).reshape(-1)
    fitting = padded[: len(padded) - (down - 1) * gap_down, : padded.shape[1] - (across - 1) * gap_across]
    corners = fitting[:: convolution.stride[0], :: convolution.stride[1]]

    windows = pooling_windows(pooling, corners)
    # Positions go down each column. Patches side by side overlap within a vector, and adding onto them in turn stalls.
    line = padded.shape[1] * inputs
    by_column, positions = np.unique(windows % line * len(padded) + windows // line, return_inverse=True)
    used = by_column % len(padded) * line + by_column // len(padded)
    line_count = size[0] if left or right else 1  # without padding at the sides, the image is copied in one piece
    lines = np.ascontiguousarray(padded[top : top + line_count, left])
    piece_width = lanes if across * inputs <= lanes else 2 * lanes
    pieces = _covering(np.sort(offsets), piece_width)
    piece_of = np.searchsorted(pieces, offsets, side="right") - 1
    filled = np.pad(pieces, (0, -len(pieces) % PIECES_AT_ONCE))  # no weight has its place in the added ones
    members = positions.reshape(-1, windows.shape[2])
    return Geometry(
        channels=convolution.out_channels,
        height=windows.shape[0],
        width=windows.shape[1],
        image_size=padded.size * inputs + piece_width,
        lines=lines,
        line_length=size[0] * size[1] * inputs // len(lines),
        corners=used,
        offsets=offsets,
        windows=members,
        most_wins=int(np.bincount(members.reshape(-1)).max()),
        pieces=filled,
        piece_width=piece_width,
        packed_pieces=np.arange(len(filled)) * piece_width,
        places=piece_of * piece_width + offsets - pieces[piece_of],
        product=_product(used, members, offsets, convolution, lanes, tile),
    )


def _product(
    corners: np.ndarray, windows: np.ndarray, offsets: np.ndarray, convolution: Any, lanes: int, tile: int
) -> Product:
    """The cheaper of the two forms of `Product`. `windows` has the positions of each pooling window."""
    channels = convolution.out_channels

    def product_for(starts: np.ndarray, shifts: np.ndarray, rows: np.ndarray, firsts: np.ndarray | int) -> Product:
        pixel, channel = np.divmod(shifts[:, None] + offsets, convolution.in_channels)
        count = pixel.max() + 1
        keys, terms = np.unique(channel * count + pixel, return_inverse=True)  # the sums keep their order
        reads = keys % count * convolution.in_channels + keys // count
        columns = -(-len(shifts) * channels // lanes) * lanes
        whole_tiles = np.pad(starts, (0, -len(starts) % tile))
        return Product(whole_tiles, reads, terms.reshape(pixel.shape), columns, rows * columns + firsts)

    def instructions(product: Product) -> int:
        pairs, single = divmod(product.columns // lanes, 2)
        return len(product.starts) * len(product.reads) * (3 * pairs + 2 * single)

    forms = [product_for(corners, np.zeros(1, np.int64), windows, 0)]
    shifts = corners[windows] - corners[windows[:, :1]]
    if (shifts == shifts[0]).all():  # no window is cut off by an edge
        rows = np.arange(len(windows))[:, None]
        forms.append(product_for(corners[windows[:, 0]], shifts[0], rows, channels * np.arange(windows.shape[1])))
    return min(forms, key=instructions)


def pooling_windows(pooling: Any, corners: np.ndarray) -> np.ndarray:
    """The entries of a 2-d array that each window of an nn.MaxPool2d covers, as height × width × members.

    A member that lies in the pooling's padding repeats the nearest that does not.
    """
    settings = (pooling.kernel_size, pooling.stride or pooling.kernel_size, pooling.padding, pooling.dilation)
    pairs: list[Any] = [np.broadcast_to(each, 2).tolist() for each in settings]
    counts = pooling.forward(torch.zeros(1, *corners.shape)).shape[1:]
    sides = []
    for length, count, members, stride, padding, gap in zip(corners.shape, counts, *pairs, strict=True):
        places = np.arange(count)[:, None] * stride - padding + np.arange(members) * gap
        inside = (places >= 0) & (places < length)
        lowest = np.where(inside, places, length - 1).min(1)
        highest = np.where(inside, places, 0).max(1)
        sides.append(places.clip(lowest[:, None], highest[:, None]))
    return corners[sides[0][:, None, :, None], sides[1][None, :, None, :]].reshape(*counts, -1)


def _covering(offsets: np.ndarray, width: int) -> np.ndarray:
    """The starts of as few vectors as cover these rising offsets."""
    starts = [0]
    for offset in offsets.tolist():
        if offset >= starts[-1] + width:
            starts.append(offset)
    return np.array(starts)
