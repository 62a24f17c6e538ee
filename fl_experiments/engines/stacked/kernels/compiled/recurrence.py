"""All time steps of an LSTM's or a GRU's layer, forward and backward. The recurrent matrix stays in the cache.

Arrays are clients × time × rows × values. The hidden width is a multiple of LANES, and the gates lie in torch's order.
States have one more time step in front, for the start. A GRU has no cells, and keeps in their place the hidden
projection of its candidate.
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


@helper
def _sigmoid(x: Vector) -> Vector:
    return filled(1, x) / (filled(2, x) + expm1(zeros(LANES) - x))


@helper
def _tanh(x: Vector) -> Vector:
    grown = expm1(x + x)
    return grown / (filled(2, x) + grown)


@kernel
def forward(
    from_input: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    states: np.ndarray,
    room: np.ndarray,
) -> None:
    """Fill the `states` after their start, and `gates` with each gate's value. `room` is for the transposed matrix."""
    clients, steps, rows, columns = gates.shape
    width = matrix.shape[2]
    hidden, cells = states[0], states[1]
    zero = zeros(LANES)
    for client in range(clients):
        for block in range(0, columns, LANES):
            for unit in range(width):
                for column in range(block, block + LANES):
                    put(room, unit * room.shape[1] + column, get(matrix, (client * columns + column) * width + unit))
        for step in range(steps):
            first = (client * steps + step) * rows
            before = first + client * rows
            for row in range(first, first + rows):
                for column in range(0, columns, LANES):
                    store(gates, row * columns + column, load(bias, client * columns + column, zero))
            out, left = (gates, first * columns, columns), (hidden, before * width, width, 1)
            multiply(out, left, (room, 0, room.shape[1]), (rows, width, columns), True)
            for row in range(rows):
                for unit in range(0, width, LANES):
                    gate = (first + row) * columns + unit
                    old = (before + row) * width + unit
                    if columns == 4 * width:
                        _lstm(from_input, gates, hidden, cells, gate, old, old + rows * width, width)
                    else:
                        _gru(from_input, gates, hidden, cells, gate, old, old + rows * width, width)


@helper
def _sum(from_input: np.ndarray, gates: np.ndarray, place: int) -> Vector:
    return load(from_input, place, zeros(LANES)) + load(gates, place, zeros(LANES))


@helper
def _lstm(
    from_input: np.ndarray,
    gates: np.ndarray,
    hidden: np.ndarray,
    cells: np.ndarray,
    gate: int,
    old: int,
    new: int,
    width: int,
) -> None:
    admit = _sigmoid(_sum(from_input, gates, gate))
    forget = _sigmoid(_sum(from_input, gates, gate + width))
    candidate = _tanh(_sum(from_input, gates, gate + 2 * width))
    emit = _sigmoid(_sum(from_input, gates, gate + 3 * width))
    store(gates, gate, admit)
    store(gates, gate + width, forget)
    store(gates, gate + 2 * width, candidate)
    store(gates, gate + 3 * width, emit)
    cell = forget * load(cells, old, admit) + admit * candidate
    store(cells, new, cell)
    store(hidden, new, emit * _tanh(cell))


@helper
def _gru(
    from_input: np.ndarray,
    gates: np.ndarray,
    hidden: np.ndarray,
    cells: np.ndarray,
    gate: int,
    old: int,
    new: int,
    width: int,
) -> None:
    reset = _sigmoid(_sum(from_input, gates, gate))
    keep = _sigmoid(_sum(from_input, gates, gate + width))
    projected = load(gates, gate + 2 * width, keep)
    candidate = _tanh(load(from_input, gate + 2 * width, keep) + reset * projected)
    store(gates, gate, reset)
    store(gates, gate + width, keep)
    store(gates, gate + 2 * width, candidate)
    store(cells, new, projected)
    store(hidden, new, candidate + keep * (load(hidden, old, keep) - candidate))


@kernel
def backward(
    matrix: np.ndarray,
    gates: np.ndarray,
    states: np.ndarray,
    at_states: np.ndarray,
    at_input: np.ndarray,
    at_projection: np.ndarray,
) -> None:
    """Fill the gradients at the projections of the input and of the hidden values, which for an LSTM are one array.

    `at_states` has the gradients that reach the states from outside, and gets those from later steps.
    """
    clients, steps, rows, columns = gates.shape
    width = matrix.shape[2]
    for client in range(clients):
        for step in range(steps - 1, -1, -1):
            first = (client * steps + step) * rows
            before = first + client * rows
            for row in range(rows):
                for unit in range(0, width, LANES):
                    old = (before + row) * width + unit
                    places = (first + row) * columns + unit, old, old + rows * width, width
                    if columns == 4 * width:
                        _lstm_backward(gates, states[1], at_states, at_input, places)
                    else:
                        _gru_backward(gates, states, at_states[0], at_input, at_projection, places)
            out, left = (at_states[0], before * width, width), (at_projection, first * columns, columns, 1)
            multiply(out, left, (matrix, client * width * columns, width), (rows, columns, width), True)


@helper
def _lstm_backward(
    gates: np.ndarray, cells: np.ndarray, at_states: np.ndarray, at_gates: np.ndarray, places: tuple
) -> None:
    gate, old, new, width = places
    at_hidden, at_cells = at_states[0], at_states[1]
    one = filled(1, zeros(LANES))
    admit, forget = load(gates, gate, one), load(gates, gate + width, one)
    candidate, emit = load(gates, gate + 2 * width, one), load(gates, gate + 3 * width, one)
    squashed = _tanh(load(cells, new, one))
    at_output = load(at_hidden, new, one)
    at_cell = load(at_cells, new, one) + at_output * emit * (one - squashed * squashed)
    store(at_gates, gate, at_cell * candidate * admit * (one - admit))
    store(at_gates, gate + width, at_cell * load(cells, old, one) * forget * (one - forget))
    store(at_gates, gate + 2 * width, at_cell * admit * (one - candidate * candidate))
    store(at_gates, gate + 3 * width, at_output * squashed * emit * (one - emit))
    store(at_cells, old, load(at_cells, old, one) + at_cell * forget)


@helper
def _gru_backward(
    gates: np.ndarray,
    states: np.ndarray,
    at_hidden: np.ndarray,
    at_input: np.ndarray,
    at_projection: np.ndarray,
    places: tuple,
) -> None:
    gate, old, new, width = places
    hidden, projections = states[0], states[1]
    one = filled(1, zeros(LANES))
    reset, keep, candidate = load(gates, gate, one), load(gates, gate + width, one), load(gates, gate + 2 * width, one)
    at_output = load(at_hidden, new, one)
    at_candidate = at_output * (one - keep) * (one - candidate * candidate)
    at_reset = at_candidate * load(projections, new, one) * reset * (one - reset)
    at_keep = at_output * (load(hidden, old, one) - candidate) * keep * (one - keep)
    store(at_input, gate, at_reset)
    store(at_input, gate + width, at_keep)
    store(at_input, gate + 2 * width, at_candidate)
    store(at_projection, gate, at_reset)
    store(at_projection, gate + width, at_keep)
    store(at_projection, gate + 2 * width, at_candidate * reset)
    store(at_hidden, old, load(at_hidden, old, one) + at_output * keep)
