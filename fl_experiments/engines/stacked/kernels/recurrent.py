"""The compiled LSTM and GRU as an operation on stacked tensors. Importing this needs Numba."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.engines.stacked.kernels.arrays import array, empty, zeros
from fl_experiments.engines.stacked.kernels.compiled import recurrence
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES
from fl_experiments.engines.stacked.layers import Params, refuse_second_derivative
from fl_experiments.engines.stacked.recurrence import State

ROWS_AT_ONCE = 50
"""The rows, from several time steps, in one of the products that need not wait for the step before."""


def recur(x: Tensor, start: State, of_input: Params, of_hidden: Params, lengths: Tensor | None = None) -> State:
    """The hidden values after each step, and then the parts of the state after each row's last.

    `lengths` may give each row's steps. Beyond them all is zero.
    Zeros fill the widths up to whole vectors, and such units stay zero.
    """
    first = of_input["weight"]
    matrix = of_hidden["weight"]
    clients, _, width = matrix.shape
    expected = clients, x.shape[2], width
    if x.shape[3] != first.shape[2] or any(each.shape != expected for each in start):  # the kernels check no bounds
        raise RuntimeError(f"A recurrent layer needs {first.shape[2]} inputs, and a state of {list(expected[1:])}.")
    input_bias, hidden_bias = (
        params["bias"] if "bias" in params else matrix.new_zeros(matrix.shape[:2]) for params in (of_input, of_hidden)
    )
    if len(start) == 1:  # a GRU, whose gates the kernels order otherwise
        first = first.roll(width, 1)
        input_bias = F.pad(input_bias.roll(width, 1), (0, width))
        hidden_bias = F.pad(hidden_bias, (width, 0))
    bias = input_bias + hidden_bias
    ends = np.full((clients, x.shape[2]), x.shape[1]) if lengths is None else lengths.numpy()
    if missing := -x.shape[3] % LANES:
        x = F.pad(x.transpose(1, 2), (0, missing)).transpose(1, 2)
        first = F.pad(first, (0, missing))
    missing = -width % LANES
    if not missing:
        return _Recurrence.apply(ends, x, first, matrix, bias, *start)

    def by_gate(values: Tensor) -> Tensor:
        return F.pad(values.unflatten(1, (-1, width)), (0, 0) * (values.dim() - 2) + (0, missing)).flatten(1, 2)

    matrix, *padded = (F.pad(each, (0, missing)) for each in (matrix, *start))
    results = _Recurrence.apply(ends, x, by_gate(first), by_gate(matrix), by_gate(bias), *padded)
    return tuple(result[..., :width] for result in results)


class _Recurrence(torch.autograd.Function):
    """`ends` has each row's steps. In memory a row's steps lie together, which is how most later layers want them."""

    @staticmethod
    def forward(
        ctx: Any, ends: np.ndarray, x: Tensor, first: Tensor, matrix: Tensor, bias: Tensor, *start: Tensor
    ) -> State:
        clients, steps, rows, inputs = x.shape
        width = matrix.shape[2]
        order = np.argsort(-ends, 1, kind="stable")
        active = (ends[:, None] > np.arange(steps + 1)[:, None]).sum(2)
        active[:, -1] = 0
        tokens = int(active.sum())
        ctx.packing = order, active.cumsum().reshape(active.shape) - active
        ctx.tensors = array(first), array(matrix), array(bias)
        ctx.at_once = -(-ROWS_AT_ONCE // rows)
        gates = empty(tokens, 4 * width + LANES)  # without a gap, its lines would share the cache's sets
        ctx.saved = empty(tokens, inputs), gates, empty(len(start), tokens, width)
        ctx.shape = clients, rows, steps
        ctx.set_materialize_grads(False)

        state = _sort_rows(start, order, width)
        hidden = empty(*ctx.shape, width)
        scratch = empty(inputs, first.shape[1] + LANES), empty(width, first.shape[1] + LANES), ctx.at_once
        recurrence.forward(array(x, 0, 2, 1, 3), ctx.tensors, ctx.packing, state, hidden, ctx.saved, scratch)
        return torch.from_numpy(hidden.swapaxes(1, 2)), *_unsort_rows(state, order)

    @staticmethod
    def backward(ctx: Any, at_hidden: Tensor | None, *at_last: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        order = ctx.packing[0]
        inputs, line, width = (each.shape[-1] for each in ctx.saved)
        at_steps = zeros(*ctx.shape, width) if at_hidden is None else array(at_hidden, 0, 2, 1, 3)
        at_state = _sort_rows(at_last, order, width)
        at_x = zeros(*ctx.shape, inputs) if ctx.needs_input_grad[1] else zeros(0, 0, 0, 0)
        at_tensors = tuple(zeros(*each.shape) for each in ctx.tensors)
        tokens = ctx.at_once * ctx.shape[1]
        scratch = empty(tokens, line), empty(tokens, inputs), ctx.at_once
        recurrence.backward(at_steps, ctx.tensors, ctx.packing, at_state, at_x, at_tensors, ctx.saved, scratch)
        for_x = torch.from_numpy(at_x.swapaxes(1, 2)) if len(at_x) else None
        return None, for_x, *map(torch.from_numpy, at_tensors), *_unsort_rows(at_state, order)


def _sort_rows(parts: Sequence[Tensor | None], order: np.ndarray, width: int) -> np.ndarray:
    """A state or its gradient as one array, with each client's rows in this order. A missing part is zero."""
    state = zeros(len(parts), *order.shape, width)
    for target, part in zip(state, parts, strict=True):
        if part is not None:
            target[:] = part.numpy()[np.arange(len(order))[:, None], order]
    return state


def _unsort_rows(state: np.ndarray, order: np.ndarray) -> Iterator[Tensor]:
    return map(torch.from_numpy, state[:, np.arange(len(order))[:, None], order.argsort(1)])
