"""What a module holds beside its parameters and saved buffers: attributes, hooks, closures and the globals it reads."""

import dis
import logging
import math
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.core.randomness import GENERATORS, GlobalGenerators
from fl_experiments.errors import is_own_code

_CONSTANT = (
    *(int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType, Enum, PurePath, re.Pattern),
    *(torch.dtype, torch.device, torch.memory_format, np.generic, np.dtype, np.ufunc),
    *(types.ModuleType, types.MethodDescriptorType, types.MemberDescriptorType, weakref.ref, logging.Logger),
)
_EVERY_MODULE_HAS = set(vars(nn.Module()))
_MOST_OBJECTS = 100_000


def own_attributes(layer: nn.Module) -> Iterator[Any]:
    """The values of a layer's unsaved buffers and plain attributes."""
    yield from (layer._buffers[name] for name in sorted(layer._non_persistent_buffers_set))
    yield from (each for name, each in vars(layer).items() if name not in _EVERY_MODULE_HAS)


def reachable(module: object, through_classes: bool = True, longest: float = math.inf) -> Iterator[tuple[str, Any]]:
    """Each object that the module's code can reach and that could change, once, with the name that it is held under.

    Collections of more than `longest` items are not looked into.
    """
    seen: dict[int, Any] = {}
    waiting: list[tuple[str, Any]] = [("self", module)]
    while waiting:
        name, value = waiting.pop()
        if id(value) not in seen and not isinstance(value, _CONSTANT):
            seen[id(value)] = value
            yield name, value
            is_long = isinstance(value, list | tuple | dict | set) and len(value) > longest
            if (through_classes or not isinstance(value, type)) and not is_long:
                waiting += [(key or name, item) for key, item in contents_of(value) or ()]
                waiting.append((name, type(value)))


def contents_of(value: Any) -> list[tuple[str, Any]] | None:
    """What an object refers to, with names where it has them. None if it cannot be looked into."""
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else "", item) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [("", item) for item in value]
    if isinstance(value, Tensor):
        return [("", hook) for hook in tensor_hooks(value)]
    if isinstance(value, type):
        return (
            [*_class_attributes(value), *(("", base) for base in value.__bases__)] if is_own_definition(value) else []
        )
    if isinstance(value, types.FunctionType):
        return [*_variables(value), ("", value.__defaults__), ("", value.__kwdefaults__)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [("", value.__self__), ("", getattr(value, "__func__", None))]
    if isinstance(value, partial):
        return [("", value.func), ("", value.args), ("", value.keywords)]
    if isinstance(value, property):
        return [("", value.fget)]
    if isinstance(value, staticmethod | classmethod):
        return [("", value.__func__)]
    if isinstance(value, np.ndarray):
        return []
    return list(vars(value).items()) if hasattr(value, "__dict__") and not isinstance(value, GENERATORS) else None


def _class_attributes(kind: type) -> list[tuple[str, Any]]:
    special = re.compile(r"__(?!call__)\w+__|_abc_impl")
    return [(name, item) for name, item in vars(kind).items() if not special.fullmatch(name)]


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Its closure's variables and, in the user's own code, the globals that it names."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
    names = _global_names(function.__code__) if is_own_definition(function) else ()
    return found + [(name, function.__globals__[name]) for name in names if name in function.__globals__]


@cache
def _global_names(code: types.CodeType) -> list[str]:
    nested = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _global_names(each)]
    return [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")] + nested


def is_own_definition(definition: type | types.FunctionType) -> bool:
    """Whether a class or function is the user's, in a file or a notebook, rather than a library's."""
    return _is_own_module(definition.__module__)


@cache
def _is_own_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_own_code(file) if file else name not in sys.builtin_module_names


def tensor_hooks(tensor: Tensor) -> list[Any]:
    """The functions that autograd calls with this tensor's gradient."""
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


class HiddenState:
    """A record of everything that `reachable` finds, but for the values of the parameters and saved buffers."""

    def __init__(self, module: nn.Module) -> None:
        saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self.records: list[tuple[str, Any, Any]] = []
        self.unknown: str | None = None
        """The name of an object whose changes would not show, such as a random generator."""
        for name, value in reachable(module):
            if contents_of(value) is None or len(self.records) > _MOST_OBJECTS:
                self.unknown = name
                break
            if id(value) not in saved:
                self.records.append((name, value, _record(value)))

    def changed(self) -> str | None:
        """The name of something that differs from the record, if anything does."""
        for name, value, before in self.records:
            now = _record(value)
            if isinstance(value, Tensor | np.ndarray):
                if not (now.shape == before.shape and ((now == before) | (now != now)).all()):
                    return name
            elif len(now) != len(before):
                return next(iter({key for key, _ in now} ^ {key for key, _ in before}), name)
            else:
                for (key, old), (_, new) in zip(before, now, strict=True):
                    if old is not new and key != "training" and not (isinstance(old, int | float) and old == new):
                        return key or name
        return None

    def restore(self) -> None:
        """Undo every change since the record was made."""
        for _, value, before in self.records if self.changed() else ():
            _restore(value, before)


@contextmanager
def left_unchanged(module: nn.Module, dtype: torch.dtype | None = None) -> Iterator[HiddenState]:
    """Give the module scratch copies of its tensors, perhaps of another float type. Afterwards undo everything."""
    state = HiddenState(module)
    generators = GlobalGenerators()
    held = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, values in held:
            tensor.data = values.to(dtype if dtype and values.is_floating_point() else values.dtype, copy=True)
        yield state
    finally:
        for tensor, values in held:
            tensor.data = values
        state.restore()
        generators.restore()


def _record(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to_dense().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return list(value.items()) if isinstance(value, dict) else contents_of(value)


def _restore(value: Any, before: Any) -> None:
    if isinstance(value, Tensor):
        value.data = before.clone() if value.layout == torch.strided else value.data
    elif isinstance(value, np.ndarray):
        np.copyto(value, before) if value.flags.writeable else None
    elif isinstance(value, list | set | deque):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(item for _, item in before)
    elif isinstance(value, type):
        for name, item in before:
            if name and vars(value).get(name) is not item:
                setattr(value, name, item)
    elif isinstance(value, types.FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        for name, item in before:
            if name in cells:
                cells[name].cell_contents = item
            elif name:
                value.__globals__[name] = item
    elif isinstance(value, dict) or all(name for name, _ in before):
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        held.clear()
        held.update(before)
