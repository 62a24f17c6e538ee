"""Whether copies of a module train as the module itself would. Doubt counts as no."""

import random
from collections.abc import Iterator
from inspect import isbuiltin, isfunction
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec

_EVERY_MODULE_HAS = set(vars(nn.Module()))
_RECURRENT = (nn.LSTM, nn.GRU, nn.RNN)


def own_attributes(layer: nn.Module) -> Iterator[Any]:
    """What a layer holds beside its parameters, saved buffers and sublayers."""
    yield from (layer._buffers[name] for name in sorted(layer._non_persistent_buffers_set))
    yield from (each for name, each in vars(layer).items() if name not in _EVERY_MODULE_HAS)


def is_self_contained(module: nn.Module) -> bool:
    """A hook or a closure would go on using the original, and a generator's draws would be repeated."""
    for layer in module.modules():
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
            return False
    return all(map(_is_plain, _watched(module)))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isfunction(value):
        return value.__closure__ is None and all(
            isinstance(each, int | float | str | None) for each in value.__defaults__ or ()
        )
    if isbuiltin(value):
        return value.__module__ is not None  # otherwise it is some object's method
    return isinstance(value, Tensor | Spec | int | float | str | None)


def hidden_state(module: nn.Module) -> list[Any]:
    """Compares unequal once `forward` has stored something outside the parameters and saved buffers."""

    def mark(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [*map(mark, value)]
        return (id(value), value._version) if isinstance(value, Tensor) else value

    return [*map(mark, _watched(module))]


def _watched(module: nn.Module) -> Iterator[Any]:
    """torch's recurrent layers keep references to their own weights, and copy them correctly."""
    return (each for layer in module.modules() if type(layer) not in _RECURRENT for each in own_attributes(layer))


class Generators:
    """The state of the global random generators when it was made."""

    def __init__(self) -> None:
        self.python, self.numpy, self.torch = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def have_moved(self) -> bool:
        now = Generators()
        same_numpy = all(map(np.array_equal, self.numpy, now.numpy))
        return not (same_numpy and self.python == now.python and torch.equal(self.torch, now.torch))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)
