"""All time steps of an LSTM's or a GRU's layer for one client, forward and backward. The matrices stay in the cache.

Arrays are time × rows × values, and all widths are multiples of LANES. `states` holds the hidden values and an LSTM's
cells, with one more time step in front for the start. Both kinds have four gates. An LSTM's are torch's. A GRU's are
the input's part of its candidate, reset, keep, and the hidden part of its candidate. So the input's matrix serves the
first gates, and the recurrent one the last.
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
def forward(x: np.ndarray, tensors: tuple, gates: np.ndarray, states: np.ndarray, room: tuple, at_once: int) -> None:
    """Fill the `states` after their start, and `gates` with each gate's value.

    `tensors` are the two matrices and the bias, and `room` is for the matrices' transposes. The input is projected for
    `at_once` steps at a time.
    """
    steps, rows, inputs = x.shape
    columns, width = tensors[1].shape
    line = gates.shape[2]
    _transpose(tensors[0], room[0])
    _transpose(tensors[1], room[1])
    for step in range(steps):
        first = step * rows
        if step % at_once == 0:
            count = min(at_once, steps - step) * rows
            for row in range(first, first + count):
                for column in range(0, 4 * width, LANES):
                    store(gates, row * line + column, load(tensors[2], column, zeros(LANES)))
            left, right = (x, first * inputs, inputs, 1), (room[0], 0, room[0].shape[1])
            multiply((gates, first * line, line), left, right, (count, inputs, columns), True)
        out, right = (gates, first * line + 4 * width - columns, line), (room[1], 0, room[1].shape[1])
        multiply(out, (states, first * width, width, 1), right, (rows, width, columns), True)
        for row in range(first, first + rows):
            for unit in range(0, width, LANES):
                if len(states) == 2:
                    _lstm(gates, row * line + unit, states, row * width + unit)
                else:
                    _gru(gates, row * line + unit, states, row * width + unit)


@kernel
def backward(
    saved: tuple, tensors: tuple, at_states: np.ndarray, at_x: np.ndarray, at_tensors: tuple, room: np.ndarray
) -> None:
    """Fill `at_x`, unless it is empty, and add to `at_tensors`. `saved` has x, the gates and the states.

    `at_states` has the gradients that reach the states from outside, and gets those from later steps. `room` is for
    those at the gates of some steps.
    """
    x, gates, states = saved
    steps, rows, inputs = x.shape
    columns, width = tensors[1].shape
    at_once, _, line = room.shape
    recurrent = 4 * width - columns
    zero = zeros(LANES)
    for step in range(steps - 1, -1, -1):
        first, own = step * rows, step % at_once * rows
        for row in range(rows):
            for unit in range(0, width, LANES):
                gate, old = (first + row) * line + unit, (first + row) * width + unit
                if len(states) == 2:
                    found = _lstm_backward(gates, gate, states, at_states, old)
                else:
                    found = _gru_backward(gates, gate, states, at_states, old)
                for number in range(4):
                    column = number * width + unit
                    store(room, (own + row) * line + column, found[number])
                    store(at_tensors[2], column, load(at_tensors[2], column, zero) + found[number])
        left = room, own * line + recurrent, line, 1
        multiply((at_states, first * width, width), left, (tensors[1], 0, width), (rows, columns, width), True)
        if own == 0:
            count = min(at_once, steps - step) * rows
            right = states, first * width, width
            multiply((at_tensors[1], 0, width), (room, recurrent, 1, line), right, (columns, count, width), True)
            right_x = x, first * inputs, inputs
            multiply((at_tensors[0], 0, inputs), (room, 0, 1, line), right_x, (columns, count, inputs), True)
            sizes = count * min(len(at_x), 1), columns, inputs
            multiply((at_x, first * inputs, inputs), (room, 0, line, 1), (tensors[0], 0, inputs), sizes, False)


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
def _four(gates: np.ndarray, gate: int, width: int) -> tuple:
    zero = zeros(LANES)
    first, second = load(gates, gate, zero), load(gates, gate + width, zero)
    return first, second, load(gates, gate + 2 * width, zero), load(gates, gate + 3 * width, zero)


@helper
def _gaps(states: np.ndarray) -> tuple:
    """The width; and how far it is from a value to the next step's, and to its cell."""
    _, steps, rows, width = states.shape
    return width, rows * width, steps * rows * width


@helper
def _lstm(gates: np.ndarray, gate: int, states: np.ndarray, old: int) -> None:
    width, later, cells = _gaps(states)
    admit, forget, candidate, emit = _four(gates, gate, width)
    admit, forget, candidate, emit = _sigmoid(admit), _sigmoid(forget), _tanh(candidate), _sigmoid(emit)
    store(gates, gate, admit)
    store(gates, gate + width, forget)
    store(gates, gate + 2 * width, candidate)
    store(gates, gate + 3 * width, emit)
    cell = forget * load(states, old + cells, admit) + admit * candidate
    store(states, old + later + cells, cell)
    store(states, old + later, emit * _tanh(cell))


@helper
def _lstm_backward(gates: np.ndarray, gate: int, states: np.ndarray, at_states: np.ndarray, old: int) -> tuple:
    """Gives the gradients at the four gates."""
    width, later, cells = _gaps(states)
    admit, forget, candidate, emit = _four(gates, gate, width)
    one = filled(1, admit)
    squashed = _tanh(load(states, old + later + cells, one))
    at_hidden = load(at_states, old + later, one)
    at_cell = load(at_states, old + later + cells, one) + at_hidden * emit * (one - squashed * squashed)
    store(at_states, old + cells, load(at_states, old + cells, one) + at_cell * forget)
    return (
        at_cell * candidate * admit * (one - admit),
        at_cell * load(states, old + cells, one) * forget * (one - forget),
        at_cell * admit * (one - candidate * candidate),
        at_hidden * squashed * emit * (one - emit),
    )


@helper
def _gru(gates: np.ndarray, gate: int, states: np.ndarray, old: int) -> None:
    width, later, _ = _gaps(states)
    from_input, reset, keep, from_hidden = _four(gates, gate, width)
    reset, keep = _sigmoid(reset), _sigmoid(keep)
    candidate = _tanh(from_input + reset * from_hidden)
    store(gates, gate, candidate)
    store(gates, gate + width, reset)
    store(gates, gate + 2 * width, keep)
    store(states, old + later, candidate + keep * (load(states, old, keep) - candidate))


@helper
def _gru_backward(gates: np.ndarray, gate: int, states: np.ndarray, at_states: np.ndarray, old: int) -> tuple:
    """Gives the gradients at the four gates."""
    width, later, _ = _gaps(states)
    candidate, reset, keep, from_hidden = _four(gates, gate, width)
    one = filled(1, keep)
    at_hidden = load(at_states, old + later, one)
    at_candidate = at_hidden * (one - keep) * (one - candidate * candidate)
    store(at_states, old, load(at_states, old, one) + at_hidden * keep)
    return (
        at_candidate,
        at_candidate * from_hidden * reset * (one - reset),
        at_hidden * (load(states, old, one) - candidate) * keep * (one - keep),
        at_candidate * reset,
    )
