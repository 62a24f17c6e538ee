"""A module as a list of operations on stacked tensors.

`tracing.py` makes that list. A module that cannot be traced is one operation: `vmap` over all of it.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from fl_experiments.core.loss import Batch
from fl_experiments.engines.stacked import calls, layers
from fl_experiments.engines.stacked.layers import Mode, Params
from fl_experiments.engines.stacked.mapping import for_each_client
from fl_experiments.models.copying import faithful_copy
from fl_experiments.models.structure import tensors_in
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True, eq=False)
class Op:
    """One operation of a program: a layer, a function or a method."""

    run: Callable[..., Any]
    """From a `Mode`, the operation's params and its inputs to its value."""
    inputs: tuple[int, ...]
    """Positions among the values: the model's input, then each operation's result."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """The model's name for each of the operation's params."""
    layer: nn.Module | None = None
    rule: layers.Rule | None = None
    kernels: Any = None
    """For a linear layer on the fused path: its `dense.LinearKernels`, if the run takes them."""
    may_squeeze: bool = False
    """Whether it may call `squeeze`, which drops the axis of a client's rows if there is only one."""
    function: Any = None
    """A function that it calls with just its inputs, or the name of such a method."""
    is_mapped: bool = False
    """Whether it runs a module's own code, or a function, by the rules of `calls.py`. `run` then takes `kernels`."""
    may_draw: bool = False
    """Whether it may have dropout, and so needs keys."""


class Program:
    """The operations of a module in training or in eval mode. `path` is "layers", or "vmap" if it is not traced."""

    skips_padding = False
    """Whether its recurrent layers are proven to run along the batch's time, and to need only its real part."""

    def __init__(self, context: TrainingContext, ops: Sequence[Op], path: str, training: bool) -> None:
        self.path = path
        self.training = training
        self.constants = {name: tensor.detach() for name, tensor in all_tensors(context.module).items()}
        self._set_ops(ops)

    def _set_ops(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.may_draw = any(op.may_draw for op in ops)
        self.is_mapped = any(op.is_mapped for op in ops)
        self.may_squeeze = any(op.may_squeeze for op in ops)
        last_reader = {position: number for number, op in enumerate(ops) for position in op.inputs}
        self.spent = [[position for position in op.inputs if last_reader[position] == n] for n, op in enumerate(ops)]
        """For each operation, the values that no later one reads."""

    def with_ops(self, ops: Sequence[Op]) -> "Program":
        """A program of the same module with other operations."""
        program = copy.copy(self)
        program._set_ops(ops)
        return program

    def bind(self, tensors: Mapping[str, Tensor], clients: int) -> list[Params]:
        """Each operation's params, from stacked `tensors`. The others, such as frozen ones, are the module's."""

        def stacked(name: str) -> Tensor:
            if name in tensors:
                return tensors[name]
            constant = self.constants[name]
            return constant.expand(clients, *constant.shape)

        return [{local: stacked(name) for local, name in op.tensors.items()} for op in self.ops]

    def __call__(self, bound: Sequence[Params], mode: Mode, *inputs: Any, **named: Any) -> Any:
        if self.path == "vmap":
            return self.ops[0].run(mode, bound[0], *inputs, **named)
        values = list(inputs)
        for op, params, spent in zip(self.ops, bound, self.spent, strict=True):
            if op.layer is mode.head and op.layer is not None:
                mode.features = values[op.inputs[0]]
            values.append(op.run(mode, params, *(values[position] for position in op.inputs)))
            for position in spent:
                values[position] = None
        return values[-1]


def pass_through(*inputs: int) -> Op:
    """An operation whose work another has taken over. Its value is that of its input, or None without one."""
    return Op(lambda mode, params, value=None: value, inputs)


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers by name, frozen and unsaved ones too."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def run_task(context: TrainingContext, program: Program, bound: Sequence[Params], mode: Mode, batch: Batch) -> Any:
    """The task's forward pass, with a model that takes and gives the rows of all clients as one batch."""

    def model(*inputs: Any, **named: Any) -> Any:
        inputs, named = tree_map(lambda rows: rows.unflatten(0, (mode.clients, -1)), (inputs, named))
        if program.may_squeeze and tensors_in((inputs, named))[0].shape[1] == 1:
            output = _with_a_row_of_padding(program, bound, mode, inputs, named)
        else:
            output = program(bound, mode, *inputs, **named)
        return tree_map(lambda stacked: stacked.flatten(0, 1), output)

    if not _includes_task_forward(context, program.path):
        return context.task.forward(model, batch)
    if mode.real is not None and context.task.spec.sequential:  # a model that sorts by length then has padding last
        batch = batch | {"length": batch["length"].where(mode.real.flatten(), 1)}
    if program.skips_padding:
        mode.lengths = batch["length"].view(mode.clients, -1).clamp(min=1)
        mode.time_and_rows = batch["x"].shape[1], mode.lengths.shape[1]
    return model(batch)


def _includes_task_forward(context: TrainingContext, path: str) -> bool:
    """Whether a program takes the whole batch, and runs the task's forward pass too, which may put time first."""
    return path == "vmap" and context.task.is_built_in


def _with_a_row_of_padding(program: Program, bound: Sequence[Params], mode: Mode, inputs: Any, named: Any) -> Any:
    """Run the program on one row for each client, beside a copy that counts as padding."""
    inputs, named = tree_map(lambda rows: torch.cat([rows, rows], 1), (inputs, named))
    device = tensors_in((inputs, named))[0].device
    real = torch.ones(mode.clients, 1, dtype=torch.bool, device=device) if mode.real is None else mode.real
    keys = None if mode.keys is None else mode.keys.expand(-1, 2)
    padded = replace(mode, real=F.pad(real, (0, 1)), keys=keys, lengths=None)
    output = program(bound, padded, *inputs, **named)
    mode.draws = padded.draws
    mode.features = None if padded.features is None else padded.features[:, :1]
    return tree_map(lambda stacked: stacked[:, :1], output)


def vmap_program(context: TrainingContext, training: bool) -> Program:
    """A program of one operation: `vmap` over the whole module."""
    context.module.train(training)
    module, replaced = copy_for_vmap(context, context.module)

    def forward(arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        inputs, named = arguments
        if _includes_task_forward(context, "vmap"):
            return context.task.forward(module, *inputs)
        return module(*inputs, **named)

    def run(mode: Mode, params: Params, *inputs: Any, kernels: Any = None, **named: Any) -> Any:
        tensors = {key: params[name] for name, key in replaced.items()}
        return for_each_client(forward, (inputs, named), tensors, mode, calls.RULES, kernels)

    names = {name: name for name in replaced}
    whole = Op(run, (0,), names, module, may_squeeze=True, is_mapped=True, may_draw=training)
    return Program(context, [whole], "vmap", training)


def copy_for_vmap(context: TrainingContext, layer: nn.Module) -> tuple[nn.Module, dict[str, int]]:
    """A copy of a layer that keeps its present mode and shares its tensors; and the ids of those that clients own."""
    tensors = all_tensors(layer)
    owned = {*map(id, context.layout.weights.tensors), *map(id, context.layout.buffers.tensors)}
    ids = {name: id(tensor) for name, tensor in tensors.items() if id(tensor) in owned}
    return faithful_copy(layer, shared=tuple(tensors.values())), ids
