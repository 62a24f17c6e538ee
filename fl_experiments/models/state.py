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
_STANDARD_ATTRIBUTES = set(vars(nn.Module()))
_MOST_OBJECTS = 100_000


def own_attributes(layer: nn.Module) -> Iterator[Any]:
    """The values of a layer's unsaved buffers and plain attributes."""
    for name in sorted(layer._non_persistent_buffers_set):
        yield layer._buffers[name]
    for name, value in vars(layer).items():
        if name not in _STANDARD_ATTRIBUTES:
            yield value


def reachable(module: object, through_classes: bool = True, longest: float = math.inf) -> Iterator[tuple[str, Any]]:
    """Each object that the module's code can reach and that could change, once, with the name that it is held under.

    Collections of more than `longest` items are not looked into.
    """
    seen: dict[int, Any] = {}  # holds the objects too, so that no id is reused
    waiting: list[tuple[str, Any]] = [("self", module)]
    while waiting:
        name, value = waiting.pop()
        if id(value) in seen or isinstance(value, _CONSTANT):
            continue
        seen[id(value)] = value
        yield name, value
        if isinstance(value, type) and not through_classes:
            continue
        if isinstance(value, list | tuple | dict | set) and len(value) > longest:
            continue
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
        return _class_contents(value) if is_own_definition(value) else []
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
    if isinstance(value, GENERATORS) or not hasattr(value, "__dict__"):
        return None
    return list(vars(value).items())


def _class_contents(kind: type) -> list[tuple[str, Any]]:
    """A class's attributes, without Python's special ones, and its base classes."""
    special = re.compile(r"__(?!call__)\w+__|_abc_impl")
    attributes = [(name, item) for name, item in vars(kind).items() if not special.fullmatch(name)]
    return attributes + [("", base) for base in kind.__bases__]


def closure_variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The names and values of the variables that a function has captured, without those that have no value yet."""
    empty = types.CellType()
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, cell.cell_contents) for name, cell in cells if cell != empty]


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    """A function's captured variables and, in the user's own code, the globals that it names."""
    variables = closure_variables(function)
    if is_own_definition(function):
        scope = function.__globals__
        variables += [(name, scope[name]) for name in _global_names(function.__code__) if name in scope]
    return variables


@cache
def _global_names(code: types.CodeType) -> list[str]:
    """The globals that the code names, also in the functions that it defines."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return names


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
    """A snapshot of everything that `reachable` finds, except the values of the parameters and saved buffers."""

    def __init__(self, module: nn.Module) -> None:
        saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self.snapshots: list[tuple[str, Any, Any]] = []
        self.unknown: str | None = None
        """The name of an object whose changes would not show, such as a random generator."""
        for name, value in reachable(module):
            if contents_of(value) is None or len(self.snapshots) > _MOST_OBJECTS:
                self.unknown = name
                break
            if id(value) not in saved:
                self.snapshots.append((name, value, _snapshot(value)))

    def changed(self) -> str | None:
        """The name of something that differs from the snapshot, if anything does."""
        for name, value, before in self.snapshots:
            if difference := _first_difference(name, before, _snapshot(value)):
                return difference
        return None

    def restore(self) -> None:
        """Undo every change since the snapshot was taken."""
        if self.changed():
            for _, value, before in self.snapshots:
                _restore(value, before)


@contextmanager
def left_unchanged(module: nn.Module, dtype: torch.dtype | None = None) -> Iterator[HiddenState]:
    """Give the module scratch copies of its tensors, perhaps of another float type. Afterwards undo everything."""
    state = HiddenState(module)
    generators = GlobalGenerators()
    originals = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, values in originals:
            scratch_dtype = dtype if dtype and values.is_floating_point() else values.dtype
            tensor.data = values.to(scratch_dtype, copy=True)
        yield state
    finally:
        for tensor, values in originals:
            tensor.data = values
        state.restore()
        generators.restore()


def _first_difference(name: str, before: Any, now: Any) -> str | None:
    """Compare two snapshots of the named object. Gives the name of the entry that differs, or else of the object."""
    if isinstance(now, Tensor | np.ndarray):
        is_nan = now != now
        is_same = now.shape == before.shape and ((now == before) | is_nan).all()
        return None if is_same else name
    if len(now) != len(before):
        added_or_removed = {key for key, _ in now} ^ {key for key, _ in before}
        return next(iter(added_or_removed), "") or name
    for (key, old), (_, new) in zip(before, now, strict=True):
        is_same = old is new or (isinstance(old, int | float) and old == new)
        if not is_same and key != "training":
            return key or name
    return None


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to_dense().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return list(value.items()) if isinstance(value, dict) else contents_of(value)


def _restore(value: Any, before: Any) -> None:
    if isinstance(value, Tensor):
        if value.layout == torch.strided:
            value.data = before.clone()
    elif isinstance(value, np.ndarray):
        if value.flags.writeable:
            np.copyto(value, before)
    elif isinstance(value, set):
        value.clear()
        value.update(item for _, item in before)
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(item for _, item in before)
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
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        entries.clear()
        entries.update(before)
