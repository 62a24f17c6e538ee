"""Distances and weighted sums of uploads, which a huge or non-finite upload cannot spoil for the others."""

import math

import torch
from torch import Tensor

from fl_experiments.core.transfer import widest_float

VALUES_AT_ONCE = 1 << 22
"""The uploads are worked on in pieces of this many values, to spare memory."""
VALUES_IN_CACHE = 1 << 17
"""On a CPU, smaller pieces are quicker."""


def squared_distances(rows: Tensor) -> Tensor:
    """The symmetric matrix of squared Euclidean distances. A row that is not finite is infinitely far from the others.

    They come from one matrix product, as |a|² + |b|² - 2 a·b. That cancels where rows are long and close together,
    so it is taken in float64, and around a typical row: the one of median length, which no minority can make huge.
    """
    wide = widest_float(rows.device)
    by_length = torch.linalg.vector_norm(rows, dim=1).argsort(stable=True)  # NaN comes last
    middle = (len(rows) - 1) // 2
    typical = by_length[middle : middle + 1]
    products = rows.new_zeros(len(rows), len(rows), dtype=wide)
    for piece in rows.split(_piece_width(rows), dim=1):
        centred = piece.to(wide) - _finite_or_zero(piece[typical]).to(wide)
        products.addmm_(centred, centred.T)
    squares = products.diagonal()
    distances = (squares[:, None] + squares) - (products + products.T)
    return distances.nan_to_num(math.inf, math.inf, math.inf).clamp(min=0).fill_diagonal_(0)


def cosines(rows: Tensor) -> Tensor:
    """The matrix of cosines between finite rows, in float64. A row of zeros has 0 with all."""
    largest = rows.abs().amax(1, keepdim=True)
    products = rows.new_zeros(len(rows), len(rows), dtype=widest_float(rows.device))
    for piece in rows.split(_piece_width(rows), dim=1):
        scaled = _finite_or_zero(piece.to(products.dtype) / largest)  # so that no square overflows
        products.addmm_(scaled, scaled.T)
    lengths = products.diagonal().sqrt()
    return _finite_or_zero(products / lengths / lengths[:, None])


def distances_to(point: Tensor, rows: Tensor) -> Tensor:
    """Each row's Euclidean distance from a point. It is infinite if the row is not finite, or its square overflows."""
    width = _piece_width(rows)
    pieces = zip(rows.split(width, dim=1), point.split(width), strict=True)
    parts = torch.stack([torch.linalg.vector_norm(piece - of_point, dim=1) for piece, of_point in pieces])
    distances = torch.linalg.vector_norm(parts, dim=0)
    return distances.nan_to_num(math.inf, math.inf)


class SafeRows:
    """A matrix for weighted sums in which a row of weight 0 plays no part, although 0 × inf is NaN."""

    def __init__(self, rows: Tensor) -> None:
        self.not_finite = ~(rows.amin(1).isfinite() & rows.amax(1).isfinite())
        # On a GPU, asking whether the copy is needed would be a host-device sync.
        self.finite = rows if rows.is_cpu and not self.not_finite.any() else _finite_or_zero(rows)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """`weights @ rows`, for a vector or a matrix of weights. A sum that includes a non-finite row is NaN."""
        weights = weights.to(self.finite.dtype)
        return weights.masked_fill(self.not_finite & (weights != 0), math.nan) @ self.finite


def _piece_width(rows: Tensor) -> int:
    """How many columns to work on at once."""
    within_memory = max(1, VALUES_AT_ONCE // len(rows))
    if not rows.is_cpu:
        return within_memory
    within_cache = max(1024, VALUES_IN_CACHE // len(rows))
    return min(within_memory, within_cache)


def _finite_or_zero(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
