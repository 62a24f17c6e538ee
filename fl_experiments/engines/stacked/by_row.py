"""The stacked engine's gradients for each row. Every row passes through the program as a client of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from fl_experiments.engines.row_gradients import Convolution, RowGradients
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.layers import Mode, Own
from fl_experiments.engines.stacked.program import Op, Program


def program_by_row(
    program: Program, bound: Sequence[Own], numbers: Mapping[str, int], width: int, gradients: RowGradients
) -> tuple[Program, list[Own]]:
    """The program and its tensors for a pass in which each row counts as a client.

    Args:
        program: The program, without kernels.
        bound: Its tensors for the real clients, which need no gradient.
        numbers: The number of each weight that trains, by its name.
        width: The rows of each client.
        gradients: It watches the pass.
    """
    ops = []
    tensors = []
    for op, own in zip(program.ops, bound, strict=True):
        training = {local: numbers[name] for local, name in op.tensors.items() if name in numbers}
        if op.rule in (layers.linear, layers.convolution) or (op.rule and own and not training):
            op = replace(op, run=partial(_with_clients_tensors, op, training, width, gradients))
        else:
            own = {local: _for_rows(tensor, width) for local, tensor in own.items()}
            own |= {local: gradients.copies(number, own[local]) for local, number in training.items()}
        ops.append(op)
        tensors.append(own)
    return program.with_ops(ops), tensors


def _for_rows(tensor: Tensor, width: int) -> Tensor:
    return tensor[:, None].expand(-1, width, *tensor.shape[1:]).flatten(0, 1)


def _with_clients_tensors(
    op: Op, training: Mapping[str, int], width: int, gradients: RowGradients, mode: Mode, own: Own, x: Tensor
) -> Tensor:
    """Run a layer of torch's, which treats each row by itself, on all of a client's rows with one set of tensors."""
    clients = len(x) // width
    shared = {name: own[name] for name in own.keys() - ({"bias"} & training.keys())}
    inputs = x.reshape(clients, width * x.shape[1], *x.shape[2:]) if x.dim() > 2 else x.reshape(clients, width, -1)
    y = op.run(Mode(clients), shared, inputs)
    y = y.reshape(len(x), x.shape[1], *y.shape[2:]) if x.dim() > 2 else y.flatten(0, 1)
    is_linear = op.rule is layers.linear
    if "weight" in training:
        settings = (getattr(op.layer, name) for name in ("stride", "padding", "dilation", "groups"))
        convolution = None if is_linear else Convolution(*settings)
        y = gradients.tapped(training["weight"], own["weight"].shape[1:], convolution, x, y)
    if "bias" in training:
        bias = gradients.copies(training["bias"], _for_rows(own["bias"], width)).to(y.dtype)
        ones = [1] * (y.dim() - 2)
        y = y + (bias.view(len(y), *ones, -1) if is_linear else bias.view(len(y), 1, -1, *ones[1:]))
    return y
