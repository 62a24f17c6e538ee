"""The compiled LSTM and GRU as an operation on stacked tensors. Importing this needs Numba."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.engines.stacked.kernels.arrays import array, empty
from fl_experiments.engines.stacked.kernels.compiled import recurrence
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES
from fl_experiments.engines.stacked.layers import Own, refuse_second_derivative
from fl_experiments.engines.stacked.recurrence import State

ROWS_AT_ONCE = 80
"""Of several time steps, in the products that need not wait for the step before."""


def recur(
    x: Tensor,
    start: State,
    of_input: Own,
    of_hidden: Own,
    lengths: Tensor | None = None,
    extents: np.ndarray | None = None,
) -> State:
    """The hidden values after each step, and then the parts of the state after each row's last.

    `extents` may give each client's steps and rows. Beyond them all is zero.
    Zeros fill the widths up to whole vectors, and such units stay zero.
    """
    first, matrix = of_input["weight"], of_hidden["weight"]
    clients, _, width = matrix.shape
    expected = clients, x.shape[2], width
    if x.shape[3] != first.shape[2] or any(each.shape != expected for each in start):  # the kernels check no bounds
        raise RuntimeError(f"A recurrent layer needs {first.shape[2]} inputs, and a state of {list(expected[1:])}.")
    biases = [own["bias"] if "bias" in own else matrix.new_zeros(matrix.shape[:2]) for own in (of_input, of_hidden)]
    if len(start) == 1:  # a GRU, whose gates the kernels order otherwise
        first = first.roll(width, 1)
        biases = [F.pad(biases[0].roll(width, 1), (0, width)), F.pad(biases[1], (width, 0))]
    bias = biases[0] + biases[1]
    ends = np.full((clients, x.shape[2]), x.shape[1]) if lengths is None else lengths.numpy()
    sizes = [x.shape[1:3]] * clients if extents is None else extents.tolist()
    parts = [(steps, own[:rows].clip(0, steps)) for (steps, rows), own in zip(sizes, ends, strict=True)]
    if missing := -x.shape[3] % LANES:
        x, first = F.pad(x, (0, missing)), F.pad(first, (0, missing))
    if not (missing := -width % LANES):
        return _Recurrence.apply(parts, x, first, matrix, bias, *start)

    def by_gate(values: Tensor) -> Tensor:
        return F.pad(values.unflatten(1, (-1, width)), (0, 0) * (values.dim() - 2) + (0, missing)).flatten(1, 2)

    matrix, *padded = (F.pad(each, (0, missing)) for each in (matrix, *start))
    return tuple(
        each[..., :width] for each in _Recurrence.apply(parts, x, *map(by_gate, (first, matrix, bias)), *padded)
    )


def _steps_at_once(rows: int) -> int:
    return -(-ROWS_AT_ONCE // rows)


def _pad_into(padded: np.ndarray, real: np.ndarray) -> None:
    steps, rows, _ = real.shape
    padded[:steps, :rows] = real
    padded[steps:] = padded[:steps, rows:] = 0


class _Recurrence(torch.autograd.Function):
    """`parts` has each client's steps, and the ends of its rows."""

    @staticmethod
    def forward(
        ctx: Any, parts: list[Any], x: Tensor, first: Tensor, matrix: Tensor, bias: Tensor, *start: Tensor
    ) -> State:
        width, inputs = matrix.shape[2], x.numpy()
        tensors = zip(*map(array, (first, matrix, bias)), strict=True)
        room = tuple(empty(each.shape[2], each.shape[1] + LANES) for each in (first, matrix))
        hidden, last = empty(*x.shape[:3], width), np.zeros((len(start), *start[0].shape), np.float32)
        ctx.saved = []
        for client, ((steps, ends), own) in enumerate(zip(parts, tensors, strict=True)):
            rows = len(ends)
            real = np.ascontiguousarray(inputs[client, :steps, :rows])
            gates = empty(steps, rows, 4 * width + LANES)  # without a gap, its lines would share the cache's sets
            states = empty(len(start), steps + 1, rows, width)
            states[:, 0] = [each.numpy()[client, :rows] for each in start]
            recurrence.forward(real, own, gates, states, room, _steps_at_once(rows))
            _pad_into(hidden[client], states[0, 1:])
            last[:, client, :rows] = states[:, ends, np.arange(rows)]
            ctx.saved.append(((real, gates, states), own, ends))
        ctx.shapes = [each.shape for each in (x, first, matrix, bias, *start)]
        ctx.set_materialize_grads(False)
        return tuple(map(torch.from_numpy, (hidden, *last)))

    @staticmethod
    def backward(ctx: Any, at_hidden: Tensor | None, *at_last: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        at_x, *others = found = [empty(*shape) for shape in ctx.shapes]
        for each in others:
            each.fill(0)
        for client, (saved, own, ends) in enumerate(ctx.saved):
            steps, rows, line = saved[1].shape
            at_states, room = empty(*saved[2].shape), empty(_steps_at_once(rows), rows, line)
            at_states[0, 0] = at_states[1:] = 0
            at_states[0, 1:] = 0 if at_hidden is None else at_hidden.numpy()[client, :steps, :rows]
            for at_state, gradient in zip(at_states, at_last, strict=True):
                if gradient is not None:
                    at_state[ends, np.arange(rows)] += gradient.numpy()[client, :rows]
            at_real = empty(steps * ctx.needs_input_grad[1], *saved[0].shape[1:])
            recurrence.backward(saved, own, at_states, at_real, tuple(each[client] for each in others[:3]), room)
            _pad_into(at_x[client], at_real)
            for at_start, at_state in zip(others[3:], at_states, strict=True):
                at_start[client, :rows] = at_state[0]
        return None, *map(torch.from_numpy, found)
