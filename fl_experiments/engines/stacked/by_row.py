"""The stacked engine's gradients for each row. Every row passes through the program as a client of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fl_experiments.engines.row_gradients import Convolution, RowGradients
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.layers import Mode, Params
from fl_experiments.engines.stacked.program import Op, Program


def program_by_row(
    program: Program, bound: Sequence[Params], numbers: Mapping[str, int], width: int, gradients: RowGradients
) -> tuple[Program, list[Params]]:
    """The program and its tensors for a pass in which each row counts as a client.

    Args:
        program: The program, without kernels.
        bound: Its tensors for the real clients, which need no gradient.
        numbers: The number of each weight that trains, by its name.
        width: The rows of each client.
        gradients: Collects the rows' gradients during the pass.
    """
    ops = []
    tensors = []
    for op, params in zip(program.ops, bound, strict=True):
        trained = {local: numbers[name] for local, name in op.tensors.items() if name in numbers}
        is_frozen_layer = op.rule and params and not trained
        if op.rule in (layers.linear, layers.convolution) or is_frozen_layer:
            op = replace(op, run=partial(_with_clients_tensors, op, trained, width, gradients))
        else:
            params = {local: _for_rows(tensor, width) for local, tensor in params.items()}
            params |= {local: gradients.copies(number, params[local]) for local, number in trained.items()}
        ops.append(op)
        tensors.append(params)
    return program.with_ops(ops), tensors


def _for_rows(tensor: Tensor, width: int) -> Tensor:
    return tensor[:, None].expand(-1, width, *tensor.shape[1:]).flatten(0, 1)


def _with_clients_tensors(
    op: Op, trained: Mapping[str, int], width: int, gradients: RowGradients, mode: Mode, params: Params, x: Tensor
) -> Tensor:
    """Run a layer of torch's, which treats each row by itself, on all of a client's rows with one set of tensors."""
    clients = len(x) // width
    shared = dict(params)
    if "bias" in trained:  # it is added below, with a copy for each row
        del shared["bias"]
    inputs = x.reshape(clients, width * x.shape[1], *x.shape[2:]) if x.dim() > 2 else x.reshape(clients, width, -1)
    y = op.run(Mode(clients), shared, inputs)
    y = y.reshape(len(x), x.shape[1], *y.shape[2:]) if x.dim() > 2 else y.flatten(0, 1)
    is_linear = op.rule is layers.linear
    if "weight" in trained:
        layer: Any = op.layer
        convolution = None if is_linear else Convolution(layer.stride, layer.padding, layer.dilation, layer.groups)
        y = gradients.tap(trained["weight"], params["weight"].shape[1:], convolution, x, y)
    if "bias" in trained:
        bias = gradients.copies(trained["bias"], _for_rows(params["bias"], width)).to(y.dtype)
        ones = [1] * (y.dim() - 2)
        y = y + (bias.view(len(y), *ones, -1) if is_linear else bias.view(len(y), 1, -1, *ones[1:]))
    return y
