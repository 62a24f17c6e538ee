"""A module as a list of operations on stacked tensors.

torch.fx traces the module's `forward`. Layers that have a rule use it, and any other operation goes through `vmap` by
itself. A module that cannot be traced is one operation: `vmap` over all of it.
"""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_map, tree_map_only

from fl_experiments.core.loss import Batch
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.layers import Mode, Own
from fl_experiments.tasks.context import TrainingContext

_AS_LAYER: dict[Any, Callable[..., nn.Module]] = {
    **dict.fromkeys((F.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((torch.tanh, "tanh"), nn.Tanh),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), nn.Sigmoid),
    **dict.fromkeys((torch.flatten, "flatten"), lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)),
    F.gelu: nn.GELU,
    F.silu: nn.SiLU,
    F.elu: nn.ELU,
    F.leaky_relu: nn.LeakyReLU,
    F.max_pool2d: nn.MaxPool2d,
    F.avg_pool2d: nn.AvgPool2d,
    F.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
    F.dropout: lambda p=0.5, training=True, inplace=False: nn.Dropout(p if training else 0),
    F.dropout2d: lambda p=0.5, training=True, inplace=False: nn.Dropout2d(p if training else 0),
}
"""Functions and methods that are a layer under another name."""

_SHAPE_QUERIES = ("size", "dim", "numel", getattr)


@dataclass(frozen=True, eq=False)
class Op:
    """One operation of a program: a layer, a function or a method."""

    run: Callable[..., Any]
    """From a mode, its own tensors and its inputs to its value."""
    inputs: tuple[int, ...]
    """Positions among the values: the model's input, then each operation's result."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """The model's name for each of its own tensors."""
    layer: nn.Module | None = None
    rule: layers.Rule | None = None


class Program:
    """The operations of a module in training or in eval mode. `path` is "layers", or "vmap" if it is not traced."""

    def __init__(self, context: TrainingContext, ops: Sequence[Op], path: str, training: bool) -> None:
        self.ops, self.path, self.training = ops, path, training
        self.constants = {name: tensor.detach() for name, tensor in all_tensors(context.module).items()}
        self.random = any(op.rule is layers.dropout for op in ops)

    def bind(self, tensors: Mapping[str, Tensor], clients: int) -> list[Own]:
        """Each operation's own tensors. Those that are not given, such as frozen ones, are the module's."""

        def stacked(name: str) -> Tensor:
            return (
                tensors[name] if name in tensors else self.constants[name].expand(clients, *self.constants[name].shape)
            )

        return [{local: stacked(name) for local, name in op.tensors.items()} for op in self.ops]

    def __call__(self, bound: Sequence[Own], mode: Mode, *inputs: Any, **named: Any) -> Any:
        if self.path == "vmap":
            return self.ops[0].run(mode, bound[0], *inputs, **named)
        values = list(inputs)
        for op, own in zip(self.ops, bound, strict=True):
            if op.layer is mode.head and op.layer is not None:
                mode.features = values[op.inputs[0]]
            values.append(op.run(mode, own, *(values[position] for position in op.inputs)))
        return values[-1]


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers by name, frozen and unsaved ones too."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def run_task(context: TrainingContext, program: Program, bound: Sequence[Own], mode: Mode, batch: Batch) -> Any:
    """The task's forward pass, with a model that takes and gives the rows of all clients as one batch."""

    def model(*inputs: Any, **named: Any) -> Any:
        inputs, named = tree_map(lambda rows: rows.unflatten(0, (mode.clients, -1)), (inputs, named))
        return tree_map(lambda stacked: stacked.flatten(0, 1), program(bound, mode, *inputs, **named))

    return context.task.forward(model, batch)


def mapped(context: TrainingContext, training: bool) -> Program:
    """`vmap` over the whole module."""

    def run(mode: Mode, own: Own, *inputs: Any, **named: Any) -> Any:
        def one(tensors: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            seen: list[Tensor] = []
            with (mode.head or nn.Identity()).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
                return functional_call(context.module, tensors, args, kwargs), seen[-1:]

        context.module.train(training)
        output, features = vmap(one)(dict(own), inputs, named)
        mode.features = features[0] if features else None
        return output

    names = context.layout.weights.names + context.layout.buffers.names
    return Program(context, [Op(run, (0,), {name: name for name in names}, context.module)], "vmap", training)


class _Holder(nn.Module):
    """Lets fx see a model that is itself one layer, and fixes its inputs at one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


def traced(context: TrainingContext, training: bool) -> Program:
    """Raises whatever fx raises on a `forward` that branches on its data."""
    holder = _Holder(context.module).train(training)
    with torch.set_grad_enabled(training):
        graph = fx.Tracer().trace(holder)
    name_of = {id(tensor): name for name, tensor in all_tensors(context.module).items()}
    *nodes, output = graph.nodes
    if output.args[0] is not nodes[-1]:
        raise NotImplementedError("the model does not return one tensor")
    position = {node: number for number, node in enumerate(nodes)}
    ops = [_op(holder, node, tuple(position[each] for each in node.all_input_nodes), name_of) for node in nodes[1:]]
    return Program(context, _pool_before_relu(ops), "layers", training)


def _op(holder: nn.Module, node: fx.Node, inputs: tuple[int, ...], name_of: Mapping[int, str]) -> Op:
    if node.op == "get_attr":
        tensor = operator.attrgetter(str(node.target))(holder)
        if id(tensor) not in name_of:
            raise NotImplementedError("the model computes with a tensor that is neither a parameter nor a buffer")
        return Op(lambda mode, own: own["tensor"], (), {"tensor": name_of[id(tensor)]})

    layer = holder.get_submodule(str(node.target)) if node.op == "call_module" else None
    single = node.all_input_nodes == list(node.args[:1])
    if layer is None and single and node.target in _AS_LAYER:
        layer = _AS_LAYER[node.target](*node.args[1:], **node.kwargs)
    if layer is None:
        if str(getattr(node.target, "__name__", node.target)).endswith("_"):
            raise NotImplementedError(f"{node.name} works in place")
        return Op(partial(_by_vmap, node, None, ()), inputs)
    if getattr(layer, "inplace", False) and len(node.all_input_nodes[0].users) > 1:
        raise NotImplementedError(f"{node.name} overwrites a value that is used again")
    tensors = {local: name_of[id(tensor)] for local, tensor in all_tensors(layer).items()}
    rule = layers.rule_for(layer) if single else None
    # A module may hold some layers in eval mode while it trains, so an operation keeps the mode of its trace.
    modes = [(part, part.training) for part in layer.modules()]
    run = partial(rule, copy.copy(layer)) if rule else partial(_by_vmap, node, layer, modes)
    return Op(run, inputs, tensors, layer, rule)


def _by_vmap(
    node: fx.Node, layer: nn.Module | None, modes: Sequence[tuple[nn.Module, bool]], mode: Mode, own: Own, *inputs: Any
) -> Any:
    values = dict(zip(node.all_input_nodes, inputs, strict=True))
    stacked = {each.name: value for each, value in values.items() if _holds_tensors(value)}

    def one(tensors: dict[str, Tensor], mine: dict[str, Any]) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: mine.get(each.name, values[each]))
        if layer is not None:
            return functional_call(layer, tensors, tuple(args), dict(kwargs))
        if isinstance(node.target, str):  # a stacked image is not contiguous, so it has no view of another shape
            return getattr(args[0], "reshape" if node.target == "view" else node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    for part, training in modes:
        part.training = training
    if node.target in _SHAPE_QUERIES and node.args[-1] not in ("T", "mT", "data", "real", "imag"):
        return one({}, {name: value[0] for name, value in stacked.items()})
    if not stacked and not own:  # such as torch.zeros(x.size(0)), which is the same for every client
        return tree_map_only(Tensor, lambda made: made.expand(mode.clients, *made.shape), one({}, {}))
    return vmap(one)(dict(own), stacked)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensors, value)))


def _pool_before_relu(ops: list[Op]) -> list[Op]:
    """The two commute, and ReLU then has a quarter of the values to touch."""
    readers = Counter(position for op in ops for position in op.inputs)
    for value, (first, second) in enumerate(list(pairwise(ops)), start=1):
        pools_it = type(second.layer) is nn.MaxPool2d and second.rule and second.inputs == (value,)
        if first.rule is layers.relu and pools_it and readers[value] == 1:
            ops[value - 1], ops[value] = replace(second, inputs=first.inputs), replace(first, inputs=(value,))
    return ops
