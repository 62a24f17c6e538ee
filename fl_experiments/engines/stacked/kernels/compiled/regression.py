"""Many steps of SGD for softmax regression in one call. Such a step takes microseconds, and Python's part a hundred."""

import math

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
    sum_of,
    zeros,
)


def run(x: np.ndarray, labels: np.ndarray, counts: np.ndarray, weight: tuple, bias: tuple) -> np.ndarray:
    """Take the steps in place, and give the logits that each step saw.

    `x`, `labels` and `counts` are steps × clients × rows × ...; a row counts with the negative rate over its batch's
    size. `weight` and `bias` each hold the fields of `dense.Moving`: a tensor with one row for each client, its scale,
    its target, each client's share toward that, and its shift. These three are empty if there is no correction.
    """
    classes = bias[0].shape[1]
    logits = np.empty((*labels.shape, classes), np.float32)
    _train(x, labels, counts, weight, bias, logits, np.empty((labels.shape[2], classes), np.float32))
    return logits


@kernel
def _train(
    x: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    weight: tuple,
    bias: tuple,
    logits: np.ndarray,
    change: np.ndarray,
) -> None:
    (steps, clients, rows, inputs) = x.shape
    classes = change.shape[1]
    for client in range(clients):
        for step in range(steps):
            first = (step * clients + client) * rows
            for row in range(rows):
                for output in range(classes):
                    line = client * classes + output
                    logit = _dot(x, (first + row) * inputs, weight[0], line * inputs, inputs) + get(bias[0], line)
                    put(logits, (first + row) * classes + output, logit)
                _softmax_change(logits, first + row, get(labels, first + row), get(counts, first + row), change, row)
            _correct(weight, client)
            _correct(bias, client)
            for row in range(rows):
                for output in range(classes):
                    line = client * classes + output
                    factor = get(change, row * classes + output)
                    _add(x, (first + row) * inputs, weight[0], line * inputs, inputs, factor * weight[1])
                    put(bias[0], line, get(bias[0], line) + factor * bias[1])


@helper
def _dot(left: np.ndarray, at_left: int, right: np.ndarray, at_right: int, count: int) -> float:
    total = zeros(LANES)
    whole = count - count % LANES
    for term in range(0, whole, LANES):
        total = add_product(total, load(left, at_left + term, total), load(right, at_right + term, total))
    found = sum_of(total)
    for term in range(whole, count):
        found += get(left, at_left + term) * get(right, at_right + term)
    return found


@helper
def _add(source: np.ndarray, at_source: int, target: np.ndarray, at_target: int, count: int, factor: float) -> None:
    zero = zeros(LANES)
    whole = count - count % LANES
    for term in range(0, whole, LANES):
        before = load(target, at_target + term, zero)
        store(target, at_target + term, add_product(before, factor, load(source, at_source + term, zero)))
    for term in range(whole, count):
        put(target, at_target + term, get(target, at_target + term) + factor * get(source, at_source + term))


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
def _correct(moving: tuple, client: int) -> None:
    values, _, target, toward, shift = moving
    if toward.size == 0:
        return
    size = values.shape[1]
    share = get(toward, client)
    for place in range(client * size, (client + 1) * size):
        value = get(values, place)
        put(values, place, value + share * (get(target, place) - value) + get(shift, place))
