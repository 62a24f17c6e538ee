"""All time steps of an LSTM's or a GRU's layer, client by client, forward and backward. The matrices stay in the cache.

Inputs and outputs are clients × rows × time × values, and all widths are multiples of LANES. Only real steps are
computed. They are packed as tokens, in the order of client, time and row, with a client's longest rows first.
`packing` has that order of the rows, and for each client the first token of each time step and the end of the last.

A state is the hidden values and an LSTM's cells, as parts × clients × rows × values, with the rows sorted too.
Both kinds have four gates. An LSTM's are torch's. A GRU's are the input's part of its candidate, reset, keep, and the
hidden part of its candidate. So the input's matrix serves the first gates, and the recurrent one the last.
"""

import numpy as np

from fl_experiments.engines.stacked.kernels.compiled.products import multiply
from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    Vector,
    expm1,
    filled,
    get,
    helper,
    kernel,
    load,
    put,
    store,
    zeros,
)


@kernel
def forward(
    x: np.ndarray, tensors: tuple, packing: tuple, state: np.ndarray, hidden: np.ndarray, saved: tuple, scratch: tuple
) -> None:
    """Take the `state` to each row's end, and fill `hidden`, with zeros at the padding.

    `tensors` are the two matrices and the bias. `saved` gets each token's input, gates and earlier state. `scratch`
    has space for the matrices' transposes, and the number of steps whose input is projected at once.
    """
    clients, rows, steps, inputs = x.shape
    _, columns, width = tensors[1].shape
    order, firsts = packing
    packed, gates, before = saved
    of_input, of_hidden, at_once = scratch
    line = gates.shape[1]
    zero = zeros(LANES)
    for client in range(clients):
        _transpose(tensors[0][client], of_input)
        _transpose(tensors[1][client], of_hidden)
        for step in range(steps):
            first = firsts[client, step]
            active = firsts[client, step + 1] - first
            if step % at_once == 0:
                stop = min(step + at_once, steps)
                for later in range(step, stop):
                    for token in range(firsts[client, later], firsts[client, later + 1]):
                        place = (client * rows + order[client, token - firsts[client, later]]) * steps + later
                        _copy(packed, token * inputs, x, place * inputs, inputs)
                        _copy(gates, token * line, tensors[2], client * 4 * width, 4 * width)
                left = packed, first * inputs, inputs, 1
                sizes = firsts[client, stop] - first, inputs, columns
                multiply((gates, first * line, line), left, (of_input, 0, of_input.shape[1]), sizes, True)
            out = gates, first * line + 4 * width - columns, line
            left = state[0, client], 0, width, 1
            multiply(out, left, (of_hidden, 0, of_hidden.shape[1]), (active, width, columns), True)
            for row in range(rows):
                place = ((client * rows + order[client, row]) * steps + step) * width
                for unit in range(0, width, LANES):
                    value = zero
                    if row < active:
                        gate = (first + row) * line + unit
                        unit_place = (client * rows + row) * width + unit
                        old = (first + row) * width + unit
                        previous = load(state, unit_place, zero)
                        store(before, old, previous)
                        if len(state) == 2:
                            cell = load(state[1], unit_place, zero)
                            store(before[1], old, cell)
                            value, cell = _lstm(gates, gate, width, cell)
                            store(state[1], unit_place, cell)
                        else:
                            value = _gru(gates, gate, width, previous)
                        store(state, unit_place, value)
                    store(hidden, place + unit, value)


@kernel
def backward(
    at_hidden: np.ndarray,
    tensors: tuple,
    packing: tuple,
    at_state: np.ndarray,
    at_x: np.ndarray,
    at_tensors: tuple,
    saved: tuple,
    scratch: tuple,
) -> None:
    """Take `at_state` from each row's end to its start, and add to `at_tensors` and, unless it is empty, to `at_x`.

    `scratch` has space for the gradients at the gates and at the input of some steps, and the number of those steps.
    """
    clients, rows, steps, width = at_hidden.shape
    _, columns, inputs = tensors[0].shape
    order, firsts = packing
    packed, gates, before = saved
    at_gates, at_packed, at_once = scratch
    line = gates.shape[1]
    recurrent = 4 * width - columns
    zero = zeros(LANES)
    for client in range(clients):
        at_bias = at_tensors[2][client]
        for step in range(steps - 1, -1, -1):
            first = firsts[client, step]
            active = firsts[client, step + 1] - first
            in_scratch = first - firsts[client, step - step % at_once]
            for row in range(active):
                place = ((client * rows + order[client, row]) * steps + step) * width
                for unit in range(0, width, LANES):
                    gate = (first + row) * line + unit
                    unit_place = (client * rows + row) * width + unit
                    old = (first + row) * width + unit
                    at_value = load(at_state, unit_place, zero) + load(at_hidden, place + unit, zero)
                    if len(at_state) == 2:
                        at_cell = load(at_state[1], unit_place, zero)
                        cell = load(before[1], old, zero)
                        at_four, at_cell = _lstm_backward(gates, gate, width, cell, at_value, at_cell)
                        store(at_state[1], unit_place, at_cell)
                        at_value = zero
                    else:
                        at_four, at_value = _gru_backward(gates, gate, width, load(before, old, zero), at_value)
                    store(at_state, unit_place, at_value)
                    for number in range(4):
                        column = number * width + unit
                        store(at_gates, (in_scratch + row) * line + column, at_four[number])
                        store(at_bias, column, load(at_bias, column, zero) + at_four[number])
            left = at_gates, in_scratch * line + recurrent, line, 1
            right = tensors[1][client], 0, width
            multiply((at_state[0, client], 0, width), left, right, (active, columns, width), True)
            if step % at_once or not active:
                continue
            stop = min(step + at_once, steps)
            count = firsts[client, stop] - first
            left = at_gates, recurrent, 1, line
            right = before[0], first * width, width
            multiply((at_tensors[1][client], 0, width), left, right, (columns, count, width), True)
            right = packed, first * inputs, inputs
            multiply((at_tensors[0][client], 0, inputs), (at_gates, 0, 1, line), right, (columns, count, inputs), True)
            if len(at_x):
                right = tensors[0][client], 0, inputs
                multiply((at_packed, 0, inputs), (at_gates, 0, line, 1), right, (count, columns, inputs), False)
                for later in range(step, stop):
                    for token in range(firsts[client, later], firsts[client, later + 1]):
                        place = (client * rows + order[client, token - firsts[client, later]]) * steps + later
                        _copy(at_x, place * inputs, at_packed, (token - first) * inputs, inputs)


@helper
def _copy(out: np.ndarray, to: int, values: np.ndarray, start: int, count: int) -> None:
    for offset in range(0, count, LANES):
        store(out, to + offset, load(values, start + offset, zeros(LANES)))


@helper
def _transpose(matrix: np.ndarray, out: np.ndarray) -> None:
    for first in range(0, matrix.shape[0], LANES):
        for column in range(matrix.shape[1]):
            for row in range(first, first + LANES):
                put(out, column * out.shape[1] + row, get(matrix, row * matrix.shape[1] + column))


@helper
def _sigmoid(x: Vector) -> Vector:
    return filled(1, x) / (filled(2, x) + expm1(zeros(LANES) - x))


@helper
def _tanh(x: Vector) -> Vector:
    grown = expm1(x + x)
    return grown / (filled(2, x) + grown)


@helper
def _load_gates(gates: np.ndarray, gate: int, width: int) -> tuple:
    zero = zeros(LANES)
    return (
        load(gates, gate, zero),
        load(gates, gate + width, zero),
        load(gates, gate + 2 * width, zero),
        load(gates, gate + 3 * width, zero),
    )


@helper
def _lstm(gates: np.ndarray, gate: int, width: int, cell: Vector) -> tuple:
    """Gives the new hidden values and cells, and leaves each gate's value in its place."""
    input_gate, forget, candidate, output_gate = _load_gates(gates, gate, width)
    input_gate = _sigmoid(input_gate)
    forget = _sigmoid(forget)
    candidate = _tanh(candidate)
    output_gate = _sigmoid(output_gate)
    store(gates, gate, input_gate)
    store(gates, gate + width, forget)
    store(gates, gate + 2 * width, candidate)
    store(gates, gate + 3 * width, output_gate)
    cell = forget * cell + input_gate * candidate
    return output_gate * _tanh(cell), cell


@helper
def _lstm_backward(gates: np.ndarray, gate: int, width: int, cell: Vector, at_hidden: Vector, at_cell: Vector) -> tuple:
    """Gives the gradients at the four gates, and at the earlier `cell`."""
    input_gate, forget, candidate, output_gate = _load_gates(gates, gate, width)
    one = filled(1, input_gate)
    squashed = _tanh(forget * cell + input_gate * candidate)
    at_cell = at_cell + at_hidden * output_gate * (one - squashed * squashed)
    at_gates = (
        at_cell * candidate * input_gate * (one - input_gate),
        at_cell * cell * forget * (one - forget),
        at_cell * input_gate * (one - candidate * candidate),
        at_hidden * squashed * output_gate * (one - output_gate),
    )
    return at_gates, at_cell * forget


@helper
def _gru(gates: np.ndarray, gate: int, width: int, hidden: Vector) -> Vector:
    """Gives the new hidden values, and leaves the values of the first three gates in their places."""
    from_input, reset, keep, from_hidden = _load_gates(gates, gate, width)
    reset = _sigmoid(reset)
    keep = _sigmoid(keep)
    candidate = _tanh(from_input + reset * from_hidden)
    store(gates, gate, candidate)
    store(gates, gate + width, reset)
    store(gates, gate + 2 * width, keep)
    return candidate + keep * (hidden - candidate)


@helper
def _gru_backward(gates: np.ndarray, gate: int, width: int, hidden: Vector, at_hidden: Vector) -> tuple:
    """Gives the gradients at the four gates, and what reaches the earlier `hidden` values past them."""
    candidate, reset, keep, from_hidden = _load_gates(gates, gate, width)
    one = filled(1, keep)
    at_candidate = at_hidden * (one - keep) * (one - candidate * candidate)
    at_gates = (
        at_candidate,
        at_candidate * from_hidden * reset * (one - reset),
        at_hidden * (hidden - candidate) * keep * (one - keep),
        at_candidate * reset,
    )
    return at_gates, at_hidden * keep
