"""The products of a first layer in factors. Each client's few rows are read once, and stay in the cache meanwhile.

Rows are clients × rows × inputs, and the inputs are a multiple of LANES.
"""

import numpy as np

from fl_experiments.engines.stacked.kernels.compiled.products import multiply
from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    add_product,
    helper,
    kernel,
    load,
    put,
    sum_of,
    zeros,
)


@kernel
def project(x: np.ndarray, transposed: np.ndarray, outputs: np.ndarray, gram: np.ndarray) -> None:
    """Fill `outputs` with x · transposed, whose columns are a multiple of LANES, and `gram` with x · xᵀ."""
    clients, rows, inputs = x.shape
    columns = transposed.shape[1]
    for client in range(clients):
        for row in range(0, rows, 2):
            for other in range(0, row + 2, 4):
                _dot_products(x, client, row, other, gram)
        out = outputs, client * rows * columns, columns
        left = x, client * rows * inputs, inputs, 1
        multiply(out, left, (transposed, 0, columns), (rows, inputs, columns), False)


@helper
def _dot_products(x: np.ndarray, client: int, row: int, other: int, gram: np.ndarray) -> None:
    """Write the products of two rows with four others, on both sides of the diagonal. The last row fills any gap."""
    _, rows, inputs = x.shape
    first = client * rows
    ours = row, min(row + 1, rows - 1)
    theirs = min(other, rows - 1), min(other + 1, rows - 1), min(other + 2, rows - 1), min(other + 3, rows - 1)
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero = zeros(LANES)
    for term in range(0, inputs, LANES):
        a = load(x, (first + ours[0]) * inputs + term, zero)
        b = load(x, (first + ours[1]) * inputs + term, zero)
        v0 = load(x, (first + theirs[0]) * inputs + term, zero)
        v1 = load(x, (first + theirs[1]) * inputs + term, zero)
        v2 = load(x, (first + theirs[2]) * inputs + term, zero)
        v3 = load(x, (first + theirs[3]) * inputs + term, zero)
        a0, a1, a2, a3 = add_product(a0, a, v0), add_product(a1, a, v1), add_product(a2, a, v2), add_product(a3, a, v3)
        b0, b1, b2, b3 = add_product(b0, b, v0), add_product(b1, b, v1), add_product(b2, b, v2), add_product(b3, b, v3)
    sums = sum_of(a0), sum_of(a1), sum_of(a2), sum_of(a3), sum_of(b0), sum_of(b1), sum_of(b2), sum_of(b3)
    for number in range(8):
        put(gram, (first + ours[number // 4]) * rows + theirs[number % 4], sums[number])
        put(gram, (first + theirs[number % 4]) * rows + ours[number // 4], sums[number])


@kernel
def add_up(changes: np.ndarray, x: np.ndarray, matrix: np.ndarray) -> None:
    """Fill `matrix` with the sum over the clients of changesᵀ · x."""
    clients, rows, inputs = x.shape
    outputs = changes.shape[2]
    for client in range(clients):
        left = changes, client * rows * outputs, 1, outputs
        right = x, client * rows * inputs, inputs
        multiply((matrix, 0, inputs), left, right, (outputs, rows, inputs), client > 0)
