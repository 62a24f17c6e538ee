"""Turns a module into a program with torch.fx.

Layers that have a rule use it, also where they are called as functions. Any other operation goes through `vmap`.
"""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.func import vmap
from torch.utils._pytree import tree_map_only

from fl_experiments.engines.stacked import calls, layers
from fl_experiments.engines.stacked.layers import Mode, Own
from fl_experiments.engines.stacked.mapping import for_each_client
from fl_experiments.engines.stacked.program import Op, Program, all_tensors, for_mapping, passing_on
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
    torch.max_pool2d: lambda kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False: nn.MaxPool2d(
        kernel_size, stride or None, padding, dilation, ceil_mode=ceil_mode
    ),
    F.avg_pool2d: nn.AvgPool2d,
    F.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
    F.dropout: lambda p=0.5, training=True, inplace=False: nn.Dropout(p if training else 0, inplace),
    F.dropout2d: lambda p=0.5, training=True, inplace=False: nn.Dropout2d(p if training else 0, inplace),
}
"""Functions and methods that are a layer under another name."""

_SOFTMAXES = {F.log_softmax: nn.LogSoftmax, torch.log_softmax: nn.LogSoftmax, "log_softmax": nn.LogSoftmax}
_SHAPE_QUERIES = ("size", "dim", "numel", getattr)


class _Holder(nn.Module):
    """Lets fx see a model that is itself one layer, and fixes its inputs at one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


def traced(context: TrainingContext, training: bool) -> Program:
    """The module's program in training or in eval mode. fx may raise any error, as on a `forward` that branches."""
    holder = _Holder(context.module).train(training)
    with torch.set_grad_enabled(training):
        graph = fx.Tracer().trace(holder)
    name_of = {id(tensor): name for name, tensor in all_tensors(context.module).items()}
    *nodes, output = graph.nodes
    if output.args[0] is not nodes[-1]:
        raise NotImplementedError("the model does not return one tensor")
    position = {node: number for number, node in enumerate(nodes)}
    inputs = [tuple(position[each] for each in node.all_input_nodes) for node in nodes[1:]]
    ops = [_op(context, holder, node, read, name_of) for node, read in zip(nodes[1:], inputs, strict=True)]
    read = {position for op in ops for position in op.inputs} | {len(ops)}
    ops = [op if op.inputs or value in read else passing_on() for value, op in enumerate(ops, start=1)]
    return Program(context, _pooling_first(ops), "layers", training)


def _op(
    context: TrainingContext, holder: nn.Module, node: fx.Node, inputs: tuple[int, ...], name_of: Mapping[int, str]
) -> Op:
    if node.op == "get_attr":
        tensor = operator.attrgetter(str(node.target))(holder)
        if id(tensor) not in name_of:
            raise NotImplementedError("the model computes with a tensor that is neither a parameter nor a buffer")
        return Op(lambda mode, own: own["tensor"], (), {"tensor": name_of[id(tensor)]})

    if node.target in (F.conv2d, F.linear) and (found := _with_own_tensors(holder, node, inputs, name_of)):
        return found

    layer = holder.get_submodule(str(node.target)) if node.op == "call_module" else None
    single = node.all_input_nodes == list(node.args[:1])
    if layer is None and single and node.target in _AS_LAYER:
        layer = _AS_LAYER[node.target](*node.args[1:], **node.kwargs)
    if layer is None and single and node.target in _SOFTMAXES and node.kwargs.get("dtype") is None:
        axis = node.kwargs.get("dim", *node.args[1:2])
        layer = _SOFTMAXES[node.target](axis) if isinstance(axis, int) and len(node.args) < 3 else None
    if layer is None:
        if str(getattr(node.target, "__name__", node.target)).endswith("_"):
            raise NotImplementedError(f"{node.name} works in place")
        if node.target in calls.RULES:
            return Op(partial(_by_rules, node, node.target, {}), inputs, is_mapped=True, may_draw=holder.training)
        plain = node.target if node.args == tuple(node.all_input_nodes) and not node.kwargs else None
        return Op(
            partial(_by_vmap, node), inputs, function=plain, may_squeeze=node.target in ("squeeze", torch.squeeze)
        )
    if getattr(layer, "inplace", False) and len(node.all_input_nodes[0].users) > 1:
        raise NotImplementedError(f"{node.name} overwrites a value that is used again")
    tensors = {local: name_of[id(tensor)] for local, tensor in all_tensors(layer).items()}
    rule = layers.rule_for(layer) if single else None
    # A module may hold some layers in eval mode while it trains, so an operation keeps the mode of its trace.
    if rule:
        return Op(partial(rule, copy.copy(layer)), inputs, tensors, layer, rule, may_draw=rule is layers.dropout)
    run = partial(_by_rules, node, *for_mapping(context, layer))
    return Op(run, inputs, tensors, layer, is_mapped=True, may_draw=holder.training)


def _with_own_tensors(
    holder: nn.Module, node: fx.Node, inputs: tuple[int, ...], name_of: Mapping[int, str]
) -> Op | None:
    """F.conv2d or F.linear as a layer, if it is handed the module's tensors as they are, and constant settings."""
    names = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    settings: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    x, given = settings.pop("input"), {name: each for name in names[1:3] if (each := settings.pop(name, None))}
    if node.all_input_nodes != [x, *given.values()] or any(each.op != "get_attr" for each in given.values()):
        return None
    tensors = {name: operator.attrgetter(each.target)(holder) for name, each in given.items()}
    if tensors["weight"].dim() != (2 if node.target is F.linear else 4):
        return None
    outputs, reads, *size = tensors["weight"].shape
    if "bias" in tensors and tensors["bias"].shape != (outputs,):
        return None
    layer: nn.Module = (
        nn.Conv2d(reads * settings.get("groups", 1), outputs, size, **settings, device="meta")
        if size
        else nn.Linear(reads, outputs, device="meta")
    )
    rule = layers.convolution if size else layers.linear
    return Op(
        partial(rule, layer), inputs[:1], {name: name_of[id(each)] for name, each in tensors.items()}, layer, rule
    )


def _call(node: fx.Node, function: Any, values: Mapping[fx.Node, Any], mine: Mapping[str, Any]) -> Any:
    """Call a function, or the method of that name, with the node's arguments. `mine` has one client's tensors."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: mine.get(each.name, values[each]))
    if isinstance(function, str):  # a stacked image is not contiguous, so it has no view of another shape
        return getattr(args[0], "reshape" if function == "view" else function)(*args[1:], **kwargs)
    return function(*args, **kwargs)


def _by_rules(
    node: fx.Node, function: Any, ids: Mapping[str, int], mode: Mode, own: Own, *inputs: Any, kernels: Any = None
) -> Any:
    """A layer without a stacked form, or a function that has a rule. `ids` are those of the layer's own tensors."""
    values = dict(zip(node.all_input_nodes, inputs, strict=True))
    stacked = {each.name: value for each, value in values.items() if _holds_tensors(value)}
    tensors = {key: own[name] for name, key in ids.items()}
    return for_each_client(partial(_call, node, function, values), stacked, tensors, mode, calls.RULES, kernels)


def _by_vmap(node: fx.Node, mode: Mode, own: Own, *inputs: Any) -> Any:
    values = dict(zip(node.all_input_nodes, inputs, strict=True))
    stacked = {each.name: value for each, value in values.items() if _holds_tensors(value)}
    one = partial(_call, node, node.target, values)
    if node.target is operator.getitem and isinstance(inputs[0], tuple):
        return one({})
    if node.target in _SHAPE_QUERIES and node.args[-1] not in ("T", "mT", "data", "real", "imag"):
        return one({name: value[0] for name, value in stacked.items()})
    if node.target in ("view", "reshape") and len(stacked) == 1 and not node.kwargs:  # too common to pay for vmap
        x, *shape = cast(Any, fx.node.map_arg(node.args, values.__getitem__))
        if all(isinstance(size, int) for size in shape):
            return x.reshape(mode.clients, *shape)
    if not stacked:  # such as torch.zeros(x.size(0)), which is the same for every client
        return tree_map_only(Tensor, lambda made: made.expand(mode.clients, *made.shape), one({}))
    return vmap(one)(stacked)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensors, value)))


def _pooling_first(ops: list[Op]) -> list[Op]:
    """Put max-pooling before ReLU and the dropout of channels. They commute, and after pooling there is less to do."""
    readers = Counter(position for op in ops for position in op.inputs)
    order = [nn.MaxPool2d, nn.ReLU, nn.Dropout2d]
    for value in [*range(1, len(ops))] * 2:  # two passes of swapping neighbours sort any three
        first, second = ops[value - 1], ops[value]
        ranks = [order.index(type(op.layer)) for op in (first, second) if op.rule and type(op.layer) in order]
        if len(ranks) == 2 and ranks[0] > ranks[1] and second.inputs == (value,) and readers[value] == 1:
            ops[value - 1], ops[value] = replace(second, inputs=first.inputs), replace(first, inputs=(value,))
    return ops
