"""Hashes that tell a model or dataset from Python from any other, also in a later process.

A model is its state and the source of the user's functions that it can call. A function whose source is not at hand
counts by its bytecode, which differs between versions of Python.
"""

import dis
import re
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fl_experiments.app.run.own_code import code_hashes, function_source
from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import TensorRows
from fl_experiments.models.state import contents_of, is_own_definition
from fl_experiments.records.checkpoints import encode_weights
from fl_experiments.records.storage import write_atomically

_PRINTABLE = (
    *(int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType, Enum, PurePath, re.Pattern),
    *(torch.dtype, torch.memory_format, np.generic, np.dtype, np.ufunc, types.MethodDescriptorType),
)
"""Types whose `repr` describes a value fully, and holds no memory address."""
_NO_EFFECT = ("NOP", "EXTENDED_ARG")
_hashes: WeakKeyDictionary[object, dict[str, str]] = WeakKeyDictionary()


def forget_hashes() -> None:
    """Clear the cached hashes, since the caller may change a model between two commands."""
    _hashes.clear()


def model_hashes(model: nn.Module | None) -> dict[str, str]:
    """The hashes of a model's `source` with its layers, of which tensors are `trainable`, and of its `weights`.

    `structure` is `source` with bytecode for all functions. Earlier releases stored only that.
    """
    if model is None:
        return {}
    if model not in _hashes:
        tensors = model.state_dict(keep_vars=True).values()
        weight_ids = {id(tensor) for tensor in tensors}
        _hashes[model] = {
            "source": fingerprint(*_describe(model, weight_ids, by_source=True)),
            "structure": fingerprint(*_describe(model, weight_ids)),
            "trainable": fingerprint(repr([parameter.requires_grad for parameter in model.parameters()])),
            "weights": fingerprint(*(part for tensor in tensors for part in _describe(tensor, set()))),
        }
    return _hashes[model]


def data_hashes(federation: Federation) -> dict[str, str]:
    """The hash of the encoded rows and their task. A user's Dataset may have any fingerprint, so that is not enough."""
    if federation not in _hashes:
        columns = federation.rows.columns if isinstance(federation.rows, TensorRows) else {}
        if federation.rows.random:  # a torch Dataset or its transforms may have changed since from_dataset saw it
            columns = federation.rows.take(np.linspace(0, len(federation.rows) - 1, 64, dtype=np.int64))
        _hashes[federation] = {"data": fingerprint(repr(replace(federation.spec, encoding={})), *columns.values())}
    return _hashes[federation]


def initial_weights_file(folder: Path, hashes: Mapping[str, str]) -> Path:
    """Where a sweep or run keeps the weights of the given model that has these hashes."""
    return folder / f"initial-{hashes['weights']}.safetensors"


def keep_initial_weights(model: nn.Module | None, folder: Path) -> None:
    """Save a given model's weights, so that a model which is created anew can take them and go on in this folder."""
    if model is not None and not (file := initial_weights_file(folder, model_hashes(model))).exists():
        saved = model.state_dict(keep_vars=True)
        if all(isinstance(value, Tensor) and not nn.parameter.is_lazy(value) for value in saved.values()):
            write_atomically(file, encode_weights(saved))


def _describe(root: Any, weights: set[int], by_source: bool = False) -> Iterator[Any]:
    """Text and arrays for all that `root` holds or can call. Of the tensors in `weights`, only the shapes count."""
    seen: dict[int, tuple[int, Any]] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PRINTABLE):
            yield repr(value)
        elif by_source and isinstance(value, types.CodeType) and (source := function_source(value)):
            yield source
        elif id(value) in seen:  # tied weights and shared layers differ from equal ones
            yield f"the same as {seen[id(value)][0]}"
        else:
            if not isinstance(value, tuple | frozenset):  # whether equal tuples are one object is up to Python
                seen[id(value)] = len(seen), value
            parts = _parts(value)
            yield f"{type(value).__name__} of {len(parts)}"
            yield from _describe_itself(value, id(value) in weights)
            waiting += parts


def _describe_itself(value: Any, is_weight: bool) -> Iterator[Any]:
    """What describes an object apart from the objects that it refers to."""
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.is_leaf:
        yield repr(value.shape)
        if not is_weight:  # a run casts the model to its own float type, so only the numbers count
            numbers = value.detach().to_dense().cpu()
            yield fingerprint(numbers.double() if numbers.is_floating_point() else numbers)
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist()) if value.dtype.hasobject else value
    elif isinstance(value, types.ModuleType):
        yield repr((value.__name__, code_hashes([value.__name__])))
    elif isinstance(value, type | types.FunctionType) and is_own_definition(value):
        yield value.__name__
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        yield f"{value.__module__}.{value.__qualname__}"


def _parts(value: Any) -> list[Any]:
    """What an object refers to, in an order that is the same in every process."""
    is_library_class = isinstance(value, type) and not is_own_definition(value)
    if is_library_class or isinstance(value, types.ModuleType | RemovableHandle):
        return []
    if isinstance(value, types.CodeType):
        return _instructions(value)
    if isinstance(value, nn.Module):
        state = {name: item for name, item in vars(value).items() if name != "training"}
        # The keys of hooks come from a counter of the whole process, so only the hooks themselves count.
        hooks = {name: [*item.values()] for name, item in state.items() if "_hooks" in name and isinstance(item, dict)}
        return [type(value), {name: item for name, item in (state | hooks).items() if hooks.get(name) != []}]
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple | deque):
        return list(value)
    parts = [part for pair in contents_of(value) or () for part in pair]
    if isinstance(value, types.FunctionType):
        return [*parts, value.__code__] if is_own_definition(value) else parts
    if isinstance(value, type):  # such as __init__ and __getitem__, which `contents_of` leaves out
        return parts + [item for item in vars(value).values() if isinstance(item, types.FunctionType)]
    return parts if isinstance(value, Tensor | partial) else [*parts, type(value)]


def _instructions(code: types.CodeType) -> list[Any]:
    """What the code does, without its place, comments, docstring or layout."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NO_EFFECT]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:  # a jump's target, counted in instructions
            return sum(other.offset < step.argval for other in steps)
        return step.argval

    return [code.co_varnames, *(part for step in steps for part in (step.opname, argument(step)))]
