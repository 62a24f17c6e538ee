"""Facts about a module that its list of layers does not give: its hooks, and the order in which it uses them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fl_experiments.core.layout import own_parameters
from fl_experiments.models.state import tensor_hooks

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def hooked_part(module: nn.Module) -> str | None:
    """The name of a layer or parameter that holds a hook, if one does."""
    has_global_hook = any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)
    for name, layer in module.named_modules():
        if has_global_hook or any(getattr(layer, kind) for kind in _HOOKS):
            return name or type(module).__name__
    return next((name for name, tensor in module.named_parameters() if tensor_hooks(tensor)), None)


def is_frozen(layer: nn.Module) -> bool:
    """Whether it has parameters and none of them trains. Such a BatchNorm keeps its statistics too."""
    parameters = list(layer.parameters())
    return bool(parameters) and not any(tensor.requires_grad for tensor in parameters)


def backward_nodes(output: Any) -> set[Any]:
    """The nodes of autograd's graph that lead to an output."""
    nodes = set()
    waiting = [tensor.grad_fn for tensor in tensors_in(output)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def layers_by_use(module: nn.Module, forward: Callable[[], Any]) -> list[nn.Module]:
    """The layers that have parameters, in the order in which `forward` last uses them for its output.

    Layers on which the output does not depend come first, so the last layer is the model's head.
    """
    with torch.enable_grad(), _ParameterUses() as uses:
        output = forward()
    leading_to_output = backward_nodes(output)
    last_use: dict[int, int] = {}
    for number, (parameters, nodes) in enumerate(uses.calls):
        if not nodes or not leading_to_output.isdisjoint(nodes):  # frozen first layers leave no nodes
            last_use |= dict.fromkeys(parameters, number)

    def position(layer: nn.Module) -> int:
        return max(last_use.get(id(tensor), -1) for tensor in own_parameters(layer))

    # A parametrization's tensors count as those of the layer that it belongs to.
    parametrizations: set[int] = set()
    for name, layer in module.named_modules():
        if name.endswith("parametrizations"):
            parametrizations.update(map(id, layer.modules()))
    layers = [layer for layer in module.modules() if own_parameters(layer) and id(layer) not in parametrizations]
    return sorted(layers, key=position)


class _ParameterUses(TorchFunctionMode):
    """Records each call that computes with parameters: their ids, and its results' nodes in autograd's graph."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[list[int], list[Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        parameters = [id(tensor) for tensor in tensors_in((args, kwargs)) if isinstance(tensor, nn.Parameter)]
        if parameters and (results := tensors_in(result)):
            nodes = [tensor.grad_fn for tensor in results if tensor.grad_fn]
            self.calls.append((parameters, nodes))
        return result
