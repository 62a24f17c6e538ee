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
from fl_experiments.engines.stacked.layers import Mode, Params
from fl_experiments.engines.stacked.mapping import for_each_client
from fl_experiments.engines.stacked.program import Op, Program, all_tensors, copy_for_vmap, pass_through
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


def trace_program(context: TrainingContext, training: bool) -> Program:
    """The module's program in training or in eval mode. fx may raise any error, as on a `forward` that branches."""
    holder = _Holder(context.module).train(training)
    with torch.set_grad_enabled(training):
        graph = _graph_of(holder)
    name_of = {id(tensor): name for name, tensor in all_tensors(context.module).items()}
    *nodes, output = graph.nodes
    if output.args[0] is not nodes[-1]:
        raise NotImplementedError("the model does not return one tensor")
    position = {node: number for number, node in enumerate(nodes)}
    ops = []
    for node in nodes[1:]:  # the first is the model's input
        inputs = tuple(position[source] for source in node.all_input_nodes)
        ops.append(_op(context, holder, node, inputs, name_of))
    # A tensor that became a layer's weight is no longer read as a value.
    read = {position for op in ops for position in op.inputs} | {len(ops)}
    ops = [op if op.inputs or value in read else pass_through() for value, op in enumerate(ops, start=1)]
    return Program(context, _pooling_first(ops), "layers", training)


def _graph_of(holder: _Holder) -> fx.Graph:
    """The module's graph. That of a plain sequence of torch's layers is written down, which is much quicker."""
    tracer = fx.Tracer()
    model = holder.model
    is_sequence = type(model) is nn.Sequential and "forward" not in vars(model)
    if not is_sequence or not all(tracer.is_leaf_module(layer, "") for layer in model.children()):
        return tracer.trace(holder)
    graph = fx.Graph()
    value = graph.placeholder("x")
    for name in model._modules:  # `named_children` would leave out a layer that stands twice
        value = graph.call_module(f"model.{name}", (value,))
    graph.output(value)
    return graph


def _op(
    context: TrainingContext, holder: nn.Module, node: fx.Node, inputs: tuple[int, ...], name_of: Mapping[int, str]
) -> Op:
    """The operation for one node of the traced graph. `name_of` has the module's tensors' names by their id."""
    if node.op == "get_attr":
        tensor = operator.attrgetter(str(node.target))(holder)
        if id(tensor) not in name_of:
            raise NotImplementedError("the model computes with a tensor that is neither a parameter nor a buffer")
        return Op(lambda mode, params: params["tensor"], (), {"tensor": name_of[id(tensor)]})

    if node.target in (F.conv2d, F.linear) and (op := _function_as_layer(holder, node, inputs, name_of)):
        return op

    single = node.all_input_nodes == list(node.args[:1])
    if node.op == "call_module":
        layer = holder.get_submodule(str(node.target))
    elif single and (equivalent := _equivalent_layer(node)) is not None:
        layer = equivalent
    else:
        return _function_op(node, inputs, holder.training)
    if getattr(layer, "inplace", False) and len(node.all_input_nodes[0].users) > 1:
        raise NotImplementedError(f"{node.name} overwrites a value that is used again")
    tensors = {local: name_of[id(tensor)] for local, tensor in all_tensors(layer).items()}
    rule = layers.rule_for(layer) if single else None
    # A module may hold some layers in eval mode while it trains, so an operation keeps the mode of its trace.
    if rule:
        return Op(partial(rule, copy.copy(layer)), inputs, tensors, layer, rule, may_draw=rule is layers.dropout)
    run = partial(_by_rules, node, *copy_for_vmap(context, layer))
    return Op(run, inputs, tensors, layer, is_mapped=True, may_draw=holder.training)


def _equivalent_layer(node: fx.Node) -> nn.Module | None:
    """The layer without tensors that does what a call of a function or a method does, if there is one."""
    if node.target in _AS_LAYER:
        return _AS_LAYER[node.target](*node.args[1:], **node.kwargs)
    if node.target in _SOFTMAXES and node.kwargs.get("dtype") is None and len(node.args) < 3:
        axis = node.kwargs.get("dim", *node.args[1:2])
        if isinstance(axis, int):
            return _SOFTMAXES[node.target](axis)
    return None


def _function_op(node: fx.Node, inputs: tuple[int, ...], training: bool) -> Op:
    """A call of a function or a method that is no layer."""
    if str(getattr(node.target, "__name__", node.target)).endswith("_"):
        raise NotImplementedError(f"{node.name} works in place")
    if node.target in calls.RULES:
        return Op(partial(_by_rules, node, node.target, {}), inputs, is_mapped=True, may_draw=training)
    takes_only_inputs = node.args == tuple(node.all_input_nodes) and not node.kwargs
    function = node.target if takes_only_inputs else None
    may_squeeze = node.target in ("squeeze", torch.squeeze)
    return Op(partial(_by_vmap, node), inputs, function=function, may_squeeze=may_squeeze)


def _function_as_layer(
    holder: nn.Module, node: fx.Node, inputs: tuple[int, ...], name_of: Mapping[int, str]
) -> Op | None:
    """F.conv2d or F.linear as a layer, if it is handed the module's tensors as they are, and constant settings."""
    names = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    settings: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    x = settings.pop("input")
    given = {name: source for name in ("weight", "bias") if (source := settings.pop(name, None))}
    if node.all_input_nodes != [x, *given.values()] or any(each.op != "get_attr" for each in given.values()):
        return None
    tensors = {name: operator.attrgetter(each.target)(holder) for name, each in given.items()}
    if tensors["weight"].dim() != (2 if node.target is F.linear else 4):
        return None
    outputs, reads, *size = tensors["weight"].shape
    if "bias" in tensors and tensors["bias"].shape != (outputs,):
        return None
    layer: nn.Module
    if size:
        layer = nn.Conv2d(reads * settings.get("groups", 1), outputs, size, **settings, device="meta")
    else:
        layer = nn.Linear(reads, outputs, device="meta")
    rule = layers.convolution if size else layers.linear
    model_names = {name: name_of[id(tensor)] for name, tensor in tensors.items()}
    return Op(partial(rule, layer), inputs[:1], model_names, layer, rule)


def _call(node: fx.Node, function: Any, values: Mapping[fx.Node, Any], client_values: Mapping[str, Any]) -> Any:
    """Call a function, or the method of that name, with the node's arguments. `client_values` replace stacked ones."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: client_values.get(each.name, values[each]))
    if isinstance(function, str):  # a stacked image is not contiguous, so it has no view of another shape
        return getattr(args[0], "reshape" if function == "view" else function)(*args[1:], **kwargs)
    return function(*args, **kwargs)


def _by_rules(
    node: fx.Node, function: Any, ids: Mapping[str, int], mode: Mode, params: Params, *inputs: Any, kernels: Any = None
) -> Any:
    """A layer without a stacked form, or a function that has a rule. `ids` are those of the layer's own tensors."""
    values = dict(zip(node.all_input_nodes, inputs, strict=True))
    stacked = {each.name: value for each, value in values.items() if _holds_tensors(value)}
    tensors = {key: params[name] for name, key in ids.items()}
    return for_each_client(partial(_call, node, function, values), stacked, tensors, mode, calls.RULES, kernels)


def _by_vmap(node: fx.Node, mode: Mode, params: Params, *inputs: Any) -> Any:
    """A function or a method without a rule."""
    values = dict(zip(node.all_input_nodes, inputs, strict=True))
    stacked = {each.name: value for each, value in values.items() if _holds_tensors(value)}
    call = partial(_call, node, node.target, values)
    if node.target is operator.getitem and isinstance(inputs[0], tuple):
        return call({})
    if node.target in _SHAPE_QUERIES and node.args[-1] not in ("T", "mT", "data", "real", "imag"):
        return call({name: value[0] for name, value in stacked.items()})
    if node.target in ("view", "reshape") and len(stacked) == 1 and not node.kwargs:  # too common to pay for vmap
        x, *shape = cast(Any, fx.node.map_arg(node.args, values.__getitem__))
        if all(isinstance(size, int) for size in shape):
            return x.reshape(mode.clients, *shape)
    if not stacked:  # such as torch.zeros(x.size(0)), which is the same for every client
        return tree_map_only(Tensor, lambda tensor: tensor.expand(mode.clients, *tensor.shape), call({}))
    return vmap(call)(stacked)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensors, value)))


def _pooling_first(ops: list[Op]) -> list[Op]:
    """Put max-pooling before ReLU and the dropout of channels. They commute, and after pooling there is less to do."""
    readers = Counter(position for op in ops for position in op.inputs)
    order = [nn.MaxPool2d, nn.ReLU, nn.Dropout2d]
    for value in [*range(1, len(ops))] * 2:  # two passes of swapping neighbours sort any three
        first = ops[value - 1]
        second = ops[value]
        ranks = [order.index(type(op.layer)) for op in (first, second) if op.rule and type(op.layer) in order]
        if len(ranks) == 2 and ranks[0] > ranks[1] and second.inputs == (value,) and readers[value] == 1:
            ops[value - 1] = replace(second, inputs=first.inputs)
            ops[value] = replace(first, inputs=(value,))
    return ops
