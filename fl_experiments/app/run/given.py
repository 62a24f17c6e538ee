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
    if model is not None and model not in _hashes:
        saved = model.state_dict(keep_vars=True)
        weights = {id(each) for each in saved.values()}
        _hashes[model] = {
            "source": fingerprint(*_describe(model, weights, by_source=True)),
            "structure": fingerprint(*_describe(model, weights)),
            "trainable": fingerprint(repr([each.requires_grad for each in model.parameters()])),
            "weights": fingerprint(*(part for each in saved.values() for part in _describe(each, set()))),
        }
    return {} if model is None else _hashes[model]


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
        if all(isinstance(each, Tensor) and not nn.parameter.is_lazy(each) for each in saved.values()):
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
            yield from _own_value(value, id(value) in weights)
            waiting += parts


def _own_value(value: Any, is_weight: bool) -> Iterator[Any]:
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
    if isinstance(value, types.ModuleType | RemovableHandle) or (
        isinstance(value, type) and not is_own_definition(value)
    ):
        return []
    if isinstance(value, types.CodeType):
        return _instructions(value)
    if isinstance(value, nn.Module):
        own = {name: item for name, item in vars(value).items() if name != "training"}
        # The keys of hooks come from a counter of the whole process, so only the hooks themselves count.
        hooks = {name: [*item.values()] for name, item in own.items() if "_hooks" in name and isinstance(item, dict)}
        return [type(value), {name: item for name, item in (own | hooks).items() if hooks.get(name) != []}]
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
        return parts + [each for each in vars(value).values() if isinstance(each, types.FunctionType)]
    return parts if isinstance(value, Tensor | partial) else [*parts, type(value)]


def _instructions(code: types.CodeType) -> list[Any]:
    """What the code does, without its place, comments, docstring or layout."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]

    def argument(step: dis.Instruction) -> Any:
        return sum(each.offset < step.argval for each in steps) if step.opcode in dis.hasjrel else step.argval

    return [code.co_varnames, *(part for step in steps for part in (step.opname, argument(step)))]
