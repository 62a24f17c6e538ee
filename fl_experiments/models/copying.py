"""Copies a user's module with what `copy.deepcopy` would lose, or leave pointing at the original."""

import copy
import types
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.errors import InputError, first_line
from fl_experiments.models.state import reachable

_OTHER_WAY = "Let a config's _target_ build the model instead of passing it as model=, so that no copy is needed."


def faithful_copy(module: nn.Module, shared: tuple[Tensor, ...] = ()) -> nn.Module:
    """A copy that trains as the module would, or an InputError. The `shared` tensors are not copied."""
    parts = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())} - set(map(id, shared))
    found = [value for _, value in reachable(module, through_classes=False)]
    twins: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    # The older weight_norm, spectral_norm and prune keep a computed tensor, which their hooks compute anew.
    twins |= {id(each): each.detach().clone() for each in found if isinstance(each, Tensor) and not each.is_leaf}
    twins |= {id(each): type(each)() for each in found if isinstance(each, nn.UninitializedBuffer)}
    closures = [
        each
        for each in found
        if isinstance(each, types.FunctionType) and not parts.isdisjoint(map(id, _captured(each)))
    ]
    twins |= {id(function): _with_new_cells(function) for function in closures}
    try:
        with torch.no_grad():  # or TorchScript's copies would stay tied to the original's gradients
            copied = copy.deepcopy(module, twins)
    except Exception as error:  # whatever an attribute's own way of copying raises
        raise InputError(f"The model cannot be copied: {first_line(error)}. {_OTHER_WAY}") from error
    for new, original in zip(copied.parameters(), module.parameters(), strict=True):
        new.requires_grad = original.requires_grad

    def twin(value: Any) -> Any:
        return twins.get(id(value), value)

    for function in closures:
        for cell, old in zip(twin(function).__closure__ or (), function.__closure__ or (), strict=True):
            cell.cell_contents = twin(old.cell_contents)
        twin(function).__defaults__ = tuple(map(twin, function.__defaults__ or ()))
    for tensor in (each for each in module.parameters() if id(each) in parts and each.requires_grad):
        for hook in (tensor._backward_hooks or {}).values():
            twin(tensor).register_hook(copy.deepcopy(hook, twins))
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            twin(tensor).register_post_accumulate_grad_hook(copy.deepcopy(hook, twins))
    for name, value in reachable(copied, through_classes=False):
        if id(value) in parts:
            raise InputError(
                f"A function or hook of the model reaches it through the variable '{name}', so a copy would go on "
                f"using the original. {_OTHER_WAY}"
            )
    return copied


def _captured(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [*cells, *(function.__defaults__ or ())]


def _with_new_cells(function: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    made = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made
