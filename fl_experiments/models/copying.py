"""Copies a user's module, including the closures and hooks that `copy.deepcopy` loses or leaves on the original."""

import copy
import types
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.errors import InputError, first_line
from fl_experiments.models.state import closure_variables, reachable

_FIX = "Let a config's _target_ build the model instead of passing it as model=, so that no copy is needed."


def faithful_copy(module: nn.Module, shared: tuple[Tensor, ...] = ()) -> nn.Module:
    """A copy that trains as the module would, or an InputError. The `shared` tensors are not copied."""
    to_copy = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    to_copy -= {id(tensor) for tensor in shared}

    # deepcopy's memo: by an object's id, what takes its place in the copy.
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    closures = []
    for _, value in reachable(module, through_classes=False):
        if isinstance(value, nn.UninitializedBuffer):
            memo[id(value)] = type(value)()
        elif isinstance(value, Tensor) and not value.is_leaf:
            # The older weight_norm, spectral_norm and prune keep a computed tensor, which their hooks compute anew.
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, types.FunctionType) and _captures_any(value, to_copy):
            memo[id(value)] = _with_empty_cells(value)
            closures.append(value)

    try:
        with torch.no_grad():  # or TorchScript's copies would stay tied to the original's gradients
            copied = copy.deepcopy(module, memo)
    except Exception as error:  # whatever an attribute's own way of copying raises
        raise InputError(f"The model cannot be copied: {first_line(error)}. {_FIX}") from error
    for new, original in zip(copied.parameters(), module.parameters(), strict=True):
        new.requires_grad = original.requires_grad
    for function in closures:
        _fill_cells(function, memo)
    if closures:
        _swap_functions({id(function): memo[id(function)] for function in closures}, memo)
    for tensor in module.parameters():
        if id(tensor) in to_copy and tensor.requires_grad:
            _copy_hooks(tensor, memo)

    for name, value in reachable(copied, through_classes=False):
        if id(value) in to_copy:
            raise InputError(
                f"A function or hook of the model reaches it through the variable '{name}', so a copy would go on "
                f"using the original. {_FIX}"
            )
    return copied


def _captures_any(function: types.FunctionType, ids: set[int]) -> bool:
    """Whether the function's closure or its default arguments hold an object with one of these ids."""
    captured = [value for _, value in closure_variables(function)]
    captured += function.__defaults__ or ()
    return any(id(value) in ids for value in captured)


def _with_empty_cells(function: types.FunctionType) -> types.FunctionType:
    """A copy of the function, whose closure and default arguments `_fill_cells` has yet to set."""
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    copied = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _fill_cells(function: types.FunctionType, memo: dict[int, Any]) -> None:
    """Give the function's copy the copies of what the original has captured."""
    copied = memo[id(function)]
    for cell, original in zip(copied.__closure__ or (), function.__closure__ or (), strict=True):
        value = original.cell_contents
        cell.cell_contents = memo.get(id(value), value)
    copied.__defaults__ = tuple(memo.get(id(value), value) for value in function.__defaults__ or ())


def _swap_functions(copies: dict[int, Any], memo: dict[int, Any]) -> None:
    """Put functions' copies into the dicts, lists and attributes that deepcopy made. From Python 3.14 it does not."""
    for made in memo.values():
        container = made if isinstance(made, dict | list) else getattr(made, "__dict__", {})
        entries = list(enumerate(container) if isinstance(container, list) else container.items())
        for place, value in entries:
            if id(value) in copies:
                container[place] = copies[id(value)]


def _copy_hooks(tensor: Tensor, memo: dict[int, Any]) -> None:
    """Give the tensor's copy copies of its gradient hooks."""
    copied = memo.get(id(tensor), tensor)
    for hook in (tensor._backward_hooks or {}).values():
        copied.register_hook(memo.get(id(hook)) or copy.deepcopy(hook, memo))
    for hook in (tensor._post_accumulate_grad_hooks or {}).values():
        copied.register_post_accumulate_grad_hook(memo.get(id(hook)) or copy.deepcopy(hook, memo))
