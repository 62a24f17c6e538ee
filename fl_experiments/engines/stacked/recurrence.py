"""torch's recurrent layers for all clients at once. Sequences are clients × time × rows × features here.

A layer's inputs are projected for all steps in one product, and so is its recurrent matrix's gradient found.
A packed sequence stays padded, and `Calls.lengths` says where its rows end.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.layers import Unstackable, dropout_by_position, refuse_second_derivative
from fl_experiments.engines.stacked.mapping import CallRule, Calls

State = tuple[Tensor, ...]
"""The hidden values, and for an LSTM also those of its cells."""
Cell = Callable[[Tensor, Tensor, State], State]
"""From the projections of a step's input and of the hidden values, and the state, to the next state."""


def lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The `Cell` of an LSTM."""
    if from_input.is_cuda and not torch._C._are_functorch_transforms_active():  # one launch in place of ten
        flat = (each.flatten(0, -2) for each in (from_input, from_hidden, state[1]))
        return tuple(each.view_as(state[1]) for each in torch.ops.aten._thnn_fused_lstm_cell(*flat)[:2])
    input_gate, forget, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = torch.addcmul(forget.sigmoid() * state[1], input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


def gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The `Cell` of a GRU."""
    if from_input.is_cuda and not torch._C._are_functorch_transforms_active():
        flat = (each.flatten(0, -2) for each in (from_input, from_hidden, state[0]))
        return (torch.ops.aten._thnn_fused_gru_cell(*flat)[0].view_as(state[0]),)
    width = state[0].shape[-1]
    gates_in, new_in = from_input.split([2 * width, width], -1)
    gates, new = from_hidden.split([2 * width, width], -1)
    reset, keep = (gates_in + gates).sigmoid().chunk(2, -1)
    candidate = torch.addcmul(new_in, reset, new).tanh()
    return (torch.addcmul(candidate, keep, state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


class _MatrixGradient(torch.autograd.Function):
    """Passes on a term of each step's hidden projection. Its gradient, times the hidden values, is the matrix's."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, matrix: Tensor, hidden: list[Tensor]) -> Tensor:
        ctx.hidden = hidden  # the steps fill it
        return term.view_as(term)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        refuse_second_derivative()
        if not ctx.needs_input_grad[1]:
            return gradient, None, None
        return gradient, torch.bmm(gradient.flatten(1, 2).mT, torch.cat(ctx.hidden, 1)), None


def states_of(cell: Cell, x: Tensor, state: State, of_input: layers.Params, of_hidden: layers.Params) -> State:
    """The state after each step. `of_hidden` has the recurrent matrix, and any bias and projection."""
    from_input = layers.linear(None, None, of_input, x)
    bias = of_hidden["bias"][:, None, None] if "bias" in of_hidden else from_input.new_zeros(())
    hidden: list[Tensor] = []
    terms = _MatrixGradient.apply(bias.expand_as(from_input), of_hidden["weight"], hidden)
    matrix = of_hidden["weight"].detach().mT
    states = []
    for projected, term in zip(from_input.unbind(1), terms.unbind(1), strict=True):
        hidden.append(state[0].detach())
        state = cell(projected, torch.baddbmm(term, state[0], matrix), state)
        if "projection" in of_hidden:
            state = torch.bmm(state[0], of_hidden["projection"].mT), state[1]
        states.append(state)
    return tuple(torch.stack(each, 1) for each in zip(*states, strict=True))


def _real_part(values: Tensor, lengths: Tensor) -> Tensor:
    """With zeros beyond each row's steps, as the kernels leave them."""
    return values * (torch.arange(values.shape[1])[:, None] < lengths[:, None])[..., None]


def _at_times(values: Tensor, times: Tensor) -> Tensor:
    """Each row's values at its own times, which are clients × any number × rows."""
    return values.gather(1, times[..., None].expand(*times.shape, values.shape[3]))


def _backwards(values: Tensor, lengths: Tensor | None) -> Tensor:
    """Each row's real steps in reverse. Its padding stays at the end."""
    if lengths is None:
        return values.flip(1)
    time = torch.arange(values.shape[1], device=values.device)[:, None]
    return _at_times(values, torch.where(time < lengths[:, None], lengths[:, None] - 1 - time, time))


def _one_direction(
    calls: Calls, cell: Cell, x: Tensor, state: State, tensors: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, State]:
    """One layer's outputs and last state. `tensors` are two matrices, any two biases, and any projection."""
    of_input = {"weight": tensors[0]}
    of_hidden = {"weight": tensors[1]}
    if len(tensors) >= 4:
        of_input["bias"], of_hidden["bias"] = tensors[2:4]
    if len(tensors) % 2:
        of_hidden["projection"] = tensors[-1]
    is_compiled = calls.kernels and cell in (lstm, gru) and "projection" not in of_hidden
    skips_padding = lengths is None and calls.mode.lengths is not None
    if skips_padding:
        lengths = calls.mode.lengths
        if x.shape[1:3] != calls.mode.time_and_rows:
            raise Unstackable("a recurrent layer does not run along the time of the batch")
    if is_compiled:
        hidden, *last = calls.kernels.recur(x, state, of_input, of_hidden, lengths)
        return hidden, tuple(last)
    states = states_of(cell, x, state, of_input, of_hidden)
    if skips_padding and lengths is not None:
        states = tuple(_real_part(each, lengths) for each in states)
    if lengths is None:
        return states[0], tuple(part[:, -1] for part in states)
    return states[0], tuple(_at_times(part, lengths[:, None] - 1)[:, 0] for part in states)


def _all_layers(
    calls: Calls,
    cell: Cell,
    x: Tensor,
    start: State,
    tensors: Sequence[Tensor],
    lengths: Tensor | None,
    dropout: float,
    directions: int,
) -> tuple[Tensor, ...]:
    """The outputs, and each part of the last state. A state is clients × (layers · directions) × rows × features."""
    count = start[0].shape[1]
    per_direction = len(tensors) // count
    last = []
    for first in range(0, count, directions):
        if first and dropout and calls.mode.drops:
            x = dropout_by_position(calls.mode, x, dropout, calls.kernels)
        outputs = []
        for number in range(first, first + directions):
            is_reversed = number > first
            inputs = _backwards(x, lengths) if is_reversed else x
            state = tuple(part[:, number] for part in start)
            weights = tensors[number * per_direction : (number + 1) * per_direction]
            output, state = _one_direction(calls, cell, inputs, state, weights, lengths)
            outputs.append(_backwards(output, lengths) if is_reversed else output)
            last.append(state)
        x = torch.cat(outputs, 3) if directions > 1 else outputs[0]
    return x, *(torch.stack(part, 1) for part in zip(*last, strict=True))


def _recurrent(cell: Cell, calls: Calls, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, in both of their forms. They compute in the weights' type, also under autocast."""
    lengths = None
    is_packed = id(args[0]) in calls.lengths
    if is_packed:
        batch_sizes, start, tensors, _, _, dropout, training, bidirectional = args
        batch_first = False
        input = input.unflatten(0, (len(batch_sizes), -1))
        lengths = calls.stacked(calls.lengths[id(batch_sizes)][1])
    else:
        start, tensors, _, _, dropout, training, bidirectional, batch_first = args
    dtype = tensors[0].dtype
    if batch_first:
        input = input.transpose(0, 1)
    if isinstance(start, Tensor):
        start = [start]
    x = calls.stacked(input.to(dtype))
    start = tuple(calls.stacked(part.to(dtype)) for part in start)
    tensors = [*map(calls.stacked, tensors)]
    chance = dropout if training else 0.0
    directions = 2 if bidirectional else 1
    kind = x.device.type
    without_autocast = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
    with calls.outside(), without_autocast:
        y, *last = _all_layers(calls, cell, x, start, tensors, lengths, chance, directions)
        if is_packed:
            y = y.flatten(1, 2)
        elif batch_first:
            y = y.transpose(1, 2)
    return tuple(map(calls.batched, (y, *last)))


def _single_step(cell: Cell, calls: Calls, input: Tensor, state: Any, *tensors: Tensor | None) -> Any:
    """`torch.lstm_cell` and its kin."""
    matrix_in, matrix, bias_in, bias = tensors
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    linear = partial(calls.rules[torch.nn.functional.linear], calls)
    after = cell(linear(input, matrix_in, bias_in), linear(state[0], matrix, bias), state)
    return after if cell is lstm else after[0]


def _pack(calls: Calls, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = input.transpose(0, 1) if batch_first else input
    batch_sizes = torch.full((x.shape[0],), x.shape[1])
    calls.lengths[id(batch_sizes)] = batch_sizes, lengths.to(x.device)
    return x.flatten(0, 1), batch_sizes


def _unpack(
    calls: Calls, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    lengths = calls.lengths[id(batch_sizes)][1]
    x = data.unflatten(0, (len(batch_sizes), -1))
    if total_length > len(x):
        x = torch.cat([x, x.new_zeros(total_length - len(x), *x.shape[1:])])
    real = torch.arange(len(x), device=x.device)[:, None] < lengths
    x = x.where(real.view(*real.shape, *[1] * (x.dim() - 2)), padding_value)
    return x.transpose(0, 1) if batch_first else x, lengths.cpu()


_CELLS: dict[str, Cell] = {"lstm": lstm, "gru": gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
RULES: dict[Any, CallRule] = {
    **{getattr(torch, name): partial(_recurrent, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_single_step, cell) for name, cell in _CELLS.items()},
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _unpack,
}
