"""The backward pass and the step of a large linear layer, in one pass over its matrix.

With few rows, the time goes into moving the matrix, and torch's two products move it three times. After ReLU most of
the gradient is zero, so only the rows whose factor is not are visited.
"""

import numpy as np

from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    add_product,
    get,
    helper,
    kernel,
    load,
    put,
    store,
    zeros,
)

MOST_ROWS = 32
FEWEST_WEIGHTS = 1 << 18
"""Beyond these, torch's products are as fast."""
SPAN = 4 * LANES
_CACHED_VALUES = 24_000
"""How many values of the input, and as many of its gradient, stay in the L2 cache while the matrix is read."""


def run(x: np.ndarray, change: np.ndarray, weight: np.ndarray, scale: float) -> np.ndarray:
    """Give change · weight, and then add scale · changeᵀ · x onto the weight. All have a leading client axis."""
    at_input = np.zeros_like(x)
    rows = x.shape[1]
    columns = max(1, _CACHED_VALUES // (rows * SPAN)) * SPAN
    starts = np.empty(rows, np.intp)
    factors = np.empty(rows, np.float32)
    _descend(x, change, weight, at_input, np.float32(scale), columns, starts, factors)
    return at_input


@kernel
def _descend(
    x: np.ndarray,
    change: np.ndarray,
    weight: np.ndarray,
    at_input: np.ndarray,
    scale: float,
    columns: int,
    starts: np.ndarray,
    factors: np.ndarray,
) -> None:
    clients, rows, outputs = change.shape
    inputs = weight.shape[2]
    for client in range(clients):
        for first in range(0, inputs, columns):
            for output in range(outputs):
                count = 0
                for row in range(client * rows, (client + 1) * rows):  # no branch here, since it could not be predicted
                    put(starts, count, row * inputs)
                    put(factors, count, get(change, row * outputs + output))
                    count += get(factors, count) != 0
                if count:
                    line = (client * outputs + output) * inputs
                    span = (first, min(first + columns, inputs))
                    _descend_line(x, weight, at_input, scale, line, span, (starts, factors, count))


@helper
def _descend_line(
    x: np.ndarray, weight: np.ndarray, at_input: np.ndarray, scale: float, line: int, span: tuple, rows: tuple
) -> None:
    """One output's weights in a span of the inputs. `rows` lists where the rows that count begin, and their factors."""
    first, stop = span
    starts, factors, count = rows
    zero = zeros(SPAN)
    whole = stop - (stop - first) % SPAN
    for column in range(first, whole, SPAN):
        before = load(weight, line + column, zero)
        step = zero
        for entry in range(count):
            place = get(starts, entry) + column
            factor = get(factors, entry)
            store(at_input, place, add_product(load(at_input, place, zero), factor, before))
            step = add_product(step, factor, load(x, place, zero))
        store(weight, line + column, add_product(before, scale, step))
    for column in range(whole, stop):
        value = get(weight, line + column)
        total = np.float32(0)
        for entry in range(count):
            place = get(starts, entry) + column
            factor = get(factors, entry)
            put(at_input, place, get(at_input, place) + factor * value)
            total += factor * get(x, place)
        put(weight, line + column, value + scale * total)
