"""Cuts, joins and moves requests and results: trees of dataclasses whose arrays have a leading client axis."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Plan, Work
from fl_experiments.core.transfer import downloaded, uploaded
from fl_experiments.core.updates import LazyUpdates, computed

Tree = TypeVar("Tree")
_LEAVES = (Tensor, np.ndarray, Plan)


def select(tree: Tree, clients: np.ndarray | slice) -> Tree:
    """The part of a request or result that belongs to some of its clients."""

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, Plan):
            return leaf.select(clients)
        if isinstance(leaf, np.ndarray) or isinstance(clients, slice):
            return leaf[clients]
        shared = leaf.stride(0) == 0  # an expanded tensor stays one, and costs no copy
        return leaf[:1].expand(len(clients), *leaf.shape[1:]) if shared else leaf[uploaded(clients, leaf.device)]

    return _map(pick, tree)


def join(trees: Sequence[Tree]) -> Tree:
    """One request or result with the clients of all. What is no array comes from the first."""

    def concatenate(*leaves: Any) -> Any:
        if isinstance(leaves[0], Plan):
            return Plan.join(leaves)
        return np.concatenate(leaves) if isinstance(leaves[0], np.ndarray) else torch.cat(leaves)

    return trees[0] if len(trees) == 1 else _zip(concatenate, trees)


def moved(tree: Tree, device: torch.device | str) -> Tree:
    """The same tree with its tensors on this device."""
    return _map(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, tree)


def in_float64(tree: Tree) -> Tree:
    """The same tree with its tensors of floats in float64."""
    return _map(lambda leaf: leaf.double() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf, tree)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with the function of each array in its place. It is quicker than `_zip` of one tree."""
    if isinstance(tree, _LEAVES):
        return function(tree)
    if isinstance(tree, LazyUpdates):
        return function(tree.weights)
    if isinstance(tree, dict):
        return {name: _map(function, item) for name, item in tree.items()}
    if isinstance(tree, list):
        return [_map(function, item) for item in tree]
    if names := _branches(tree.__class__):
        return type(tree)(**{name: _map(function, getattr(tree, name)) for name in names})
    return tree


def _zip(function: Callable[..., Any], trees: Sequence[Any]) -> Any:
    """As `_map`, for a function of the arrays that stand at the same place in several trees."""
    first = trees[0]
    if isinstance(first, (*_LEAVES, LazyUpdates)):
        return function(*map(computed, trees))
    if isinstance(first, dict):
        return {name: _zip(function, [tree[name] for tree in trees]) for name in first}
    if isinstance(first, list):
        return [_zip(function, items) for items in zip(*trees, strict=True)]
    if names := _branches(first.__class__):
        return type(first)(**{name: _zip(function, [getattr(tree, name) for tree in trees]) for name in names})
    return first


@lru_cache
def _branches(kind: Any) -> list[str]:
    """The fields in which to look for arrays: those of any dataclass but `Work`, a loss and a rule."""
    if not is_dataclass(kind) or issubclass(kind, Work | Callable):  # type: ignore[arg-type]
        return []
    return [each.name for each in fields(kind)]


def join_columns(parts: Sequence[Columns]) -> Columns:
    """The measurements of several batches as one, on the CPU."""
    filled = [part for part in parts if part]
    joined = {name: torch.cat([part[name] for part in filled]) for name in filled[0]} if filled else {}
    return dict(zip(joined, downloaded(list(joined.values())), strict=True))
