"""The compiled LSTM and GRU as an operation on stacked tensors. Importing this needs Numba."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.engines.stacked.kernels.arrays import array, empty
from fl_experiments.engines.stacked.kernels.compiled import recurrence
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES
from fl_experiments.engines.stacked.layers import Own, refuse_second_derivative
from fl_experiments.engines.stacked.recurrence import State


def recur(from_input: Tensor, start: State, own: Own) -> State:
    """The state after each step. Units of zeros fill the width up to whole vectors, and stay zero."""
    matrix = own["weight"]
    bias = own["bias"] if "bias" in own else matrix.new_zeros(matrix.shape[:2])
    width = matrix.shape[2]
    expected = len(matrix), from_input.shape[2], width
    if any(each.shape != expected for each in start):  # the kernels do not check their bounds
        raise RuntimeError(f"A recurrent layer needs a state of the shape {list(expected[1:])}.")
    if not (missing := -width % LANES):
        return _Recurrence.apply(from_input, matrix, bias, *start)

    def by_gate(values: Tensor) -> Tensor:
        return F.pad(values.unflatten(-1, (-1, width)), (0, missing)).flatten(-2)

    matrix = F.pad(by_gate(matrix.mT).mT, (0, missing))
    states = _Recurrence.apply(
        by_gate(from_input), matrix, by_gate(bias), *(F.pad(each, (0, missing)) for each in start)
    )
    return tuple(each[..., :width] for each in states)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, from_input: Tensor, matrix: Tensor, bias: Tensor, *start: Tensor) -> State:
        clients, steps, rows, _ = from_input.shape
        gates = empty(*from_input.shape)
        states = empty(2, clients, steps + 1, rows, matrix.shape[2])
        states[: len(start), :, 0] = [each.numpy() for each in start]
        room = empty(matrix.shape[2], matrix.shape[1] + LANES)  # without a gap, its lines would share the cache's sets
        recurrence.forward(array(from_input), array(matrix), array(bias), gates, states, room)
        ctx.saved = array(matrix), gates, states
        ctx.set_materialize_grads(False)
        return tuple(torch.from_numpy(each[:, 1:]) for each in states[: len(start)])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor, ...]:
        refuse_second_derivative()
        matrix, gates, states = ctx.saved
        at_states = empty(*states.shape)
        at_states[:, :, 0] = 0
        for at_state, gradient in zip(at_states, given, strict=False):
            at_state[:, 1:] = 0 if gradient is None else gradient.numpy()
        at_input = empty(*gates.shape)
        at_projection = at_input if len(given) == 2 else empty(*gates.shape)
        recurrence.backward(matrix, gates, states, at_states, at_input, at_projection)
        change, earlier = (
            torch.from_numpy(each.reshape(len(each), -1, each.shape[3])) for each in (at_projection, states[0, :, :-1])
        )
        at_start = map(torch.from_numpy, at_states[: len(given), :, 0])
        return torch.from_numpy(at_input), torch.bmm(change.mT, earlier), change.sum(1), *at_start
