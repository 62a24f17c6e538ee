"""Many steps of SGD in one call, for softmax regression alone or behind a hidden layer in factors.

Such a step takes a few microseconds here, and a hundred more if Python starts it.
"""

import math
from typing import NamedTuple

import numpy as np

from fl_experiments.engines.stacked.kernels.arrays import empty
from fl_experiments.engines.stacked.kernels.compiled.products import multiply
from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    add_product,
    get,
    helper,
    kernel,
    load,
    put,
    store,
    sum_of,
    zeros,
)

SPAN = 4 * LANES


class Hidden(NamedTuple):
    """A layer in factors and its ReLU, before the regression. The fields are those of `deferred.Deferred`."""

    gram: np.ndarray
    changes: np.ndarray
    scale: np.float32
    kept: np.ndarray
    done: int
    width: int
    bias: tuple


def run(
    table: np.ndarray,
    places: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    weight: tuple,
    bias: tuple,
    hidden: Hidden | None,
) -> np.ndarray:
    """Take the steps in place, and give the logits that each step saw.

    `places`, `labels` and `counts` are steps × clients × rows. A row's inputs lie at its place in the `table`, and it
    counts with the negative rate over its batch's size. With a `hidden` layer, the table has that layer's outputs at
    the start. `weight` and `bias` each hold the fields of `dense.SgdTensor`: a tensor with one row for each client, its
    scale, its target, each client's share toward that, and its shift. These three are empty if there is no correction.
    """
    rows = labels.shape[2]
    classes = bias[0].shape[1]
    logits = np.empty((*labels.shape, classes), np.float32)
    scratch = tuple(empty(rows, size) for size in (classes, table.shape[1], table.shape[1]))
    if hidden is None:  # empty arrays of the same types, so that one compiled kernel serves both cases
        hidden = Hidden(logits[:0, 0], logits[:0, 0], np.float32(0), logits[:0].ravel(), 0, 0, bias)
    _train(table, places, labels, counts, weight, bias, hidden, logits, scratch)
    return logits


@kernel
def _train(
    table: np.ndarray,
    places: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    weight: tuple,
    bias: tuple,
    hidden: Hidden,
    logits: np.ndarray,
    scratch: tuple,
) -> None:
    steps, clients, rows = places.shape
    inputs = table.shape[1]
    change, features, at_features = scratch
    classes = change.shape[1]
    for client in range(clients):
        for step in range(steps):
            first = (step * clients + client) * rows
            done = hidden.done + step * hidden.width
            _gather(table, places, first, features)
            if len(hidden.gram):
                _activate(hidden, client, done, features)
            for row in range(rows):
                for output in range(classes):
                    line = client * classes + output
                    logit = _dot(features, row * inputs, weight[0], line * inputs, inputs) + get(bias[0], line)
                    put(logits, (first + row) * classes + output, logit)
                _softmax_change(logits, first + row, get(labels, first + row), get(counts, first + row), change, row)
            matrix = weight[0], client * classes * inputs, inputs
            if len(hidden.gram):
                at_features[:] = 0
                _add_product((at_features, 0, inputs), (change, 0, classes, 1), matrix, (rows, classes, inputs))
                _descend_hidden(hidden, client, done, features, at_features)
            _correct(weight, client)
            _descend_bias(bias, client, change)
            for place in range(change.size):
                put(change, place, get(change, place) * weight[1])
            _add_product(matrix, (change, 0, 1, classes), (features, 0, inputs), (classes, rows, inputs))


@helper
def _gather(table: np.ndarray, places: np.ndarray, first: int, features: np.ndarray) -> None:
    """Copy a batch's rows into `features`, a span of each in turn, so that the processor fetches all at once."""
    rows, inputs = features.shape
    whole = inputs - inputs % SPAN
    for term in range(0, whole, SPAN):
        for row in range(rows):
            store(features, row * inputs + term, load(table, get(places, first + row) * inputs + term, zeros(SPAN)))
    for row in range(rows):
        for term in range(whole, inputs):
            put(features, row * inputs + term, get(table, get(places, first + row) * inputs + term))


@helper
def _activate(hidden: Hidden, client: int, done: int, features: np.ndarray) -> None:
    """Turn the hidden layer's outputs at the start into its present activations, in place."""
    rows, units = features.shape
    seen = hidden.gram.shape[1]
    left = hidden.gram, (client * seen + done) * seen, seen, 1
    right = hidden.changes, client * seen * units, units
    _add_product((features, 0, units), left, right, (rows, done, units))
    for row in range(rows):
        for unit in range(units):
            value = get(features, row * units + unit) + get(hidden.bias[0], client * units + unit)
            put(features, row * units + unit, np.float32(0) if value < 0 else value)


@helper
def _descend_hidden(hidden: Hidden, client: int, done: int, features: np.ndarray, change: np.ndarray) -> None:
    """Step the hidden layer, given the `change` at its activations."""
    start = client * hidden.gram.shape[1] * features.shape[1]
    now = start + done * features.shape[1]
    if len(hidden.kept):
        for place in range(start, now):
            put(hidden.changes, place, get(hidden.changes, place) * get(hidden.kept, client))
    for place in range(change.size):
        put(change, place, np.float32(0) if get(features, place) <= 0 else get(change, place))
        put(hidden.changes, now + place, get(change, place) * hidden.scale)
    _descend_bias(hidden.bias, client, change)


@helper
def _descend_bias(bias: tuple, client: int, change: np.ndarray) -> None:
    _correct(bias, client)
    rows, units = change.shape
    for row in range(rows):
        for unit in range(units):
            place = client * units + unit
            put(bias[0], place, get(bias[0], place) + get(change, row * units + unit) * bias[1])


@helper
def _add_product(out: tuple, left: tuple, right: tuple, sizes: tuple) -> None:
    """`products.multiply`, for any number of columns."""
    rows, terms, columns = sizes
    whole = columns - columns % LANES
    multiply(out, left, right, (rows, terms, whole), True)
    if whole == columns:
        return
    for row in range(rows):
        for term in range(terms):
            factor = get(left[0], left[1] + row * left[2] + term * left[3])
            for column in range(whole, columns):
                place = out[1] + row * out[2] + column
                put(out[0], place, get(out[0], place) + factor * get(right[0], right[1] + term * right[2] + column))


@helper
def _dot(left: np.ndarray, at_left: int, right: np.ndarray, at_right: int, count: int) -> float:
    total = zeros(LANES)
    wide = zeros(SPAN)  # one vector of sums would wait for each addition
    spans = count - count % SPAN
    whole = count - count % LANES
    for term in range(0, spans, SPAN):
        wide = add_product(wide, load(left, at_left + term, wide), load(right, at_right + term, wide))
    for term in range(spans, whole, LANES):
        total = add_product(total, load(left, at_left + term, total), load(right, at_right + term, total))
    result = sum_of(wide) + sum_of(total)
    for term in range(whole, count):
        result += get(left, at_left + term) * get(right, at_right + term)
    return result


@helper
def _softmax_change(logits: np.ndarray, source: int, label: int, count: float, change: np.ndarray, row: int) -> None:
    """One row of `change` becomes the softmax less the one-hot label, times what the row counts."""
    classes = change.shape[1]
    largest = np.float32(-np.inf)
    total = np.float32(0)
    for output in range(classes):
        largest = max(largest, get(logits, source * classes + output))
    for output in range(classes):
        put(change, row * classes + output, math.exp(get(logits, source * classes + output) - largest))
        total += get(change, row * classes + output)
    for output in range(classes):
        probability = get(change, row * classes + output) / total
        put(change, row * classes + output, (probability - np.float32(output == label)) * count)


@helper
def _correct(fields: tuple, client: int) -> None:
    """Apply the proximal pull, the weight decay and the shift to one client's tensor."""
    values, _, target, toward, shift = fields
    if toward.size == 0:
        return
    size = values.shape[1]
    share = get(toward, client)
    for place in range(client * size, (client + 1) * size):
        value = get(values, place)
        put(values, place, value + share * (get(target, place) - value) + get(shift, place))
