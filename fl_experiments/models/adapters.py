"""A model's LoRA layers, each W + s·B·A, and where their tensors lie in the flat weights."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.core import randomness
from fl_experiments.core.layout import Layout
from fl_experiments.core.transfer import to_device
from fl_experiments.errors import InputError

OWN_LAYERS = (
    "In a model of your own, an adapted layer needs the linear layers base_layer, lora_A and lora_B, and the number "
    "scaling, and must give base_layer(x) + scaling * lora_B(lora_A(x))."
)


@dataclass(frozen=True, eq=False)
class _Layer:
    """`a` is the factor that starts at random, and `b` the one that starts at 0. peft swaps an embedding's names."""

    name: str
    a: Tensor
    b: Tensor
    base: Tensor | None
    scale: float | None
    is_embedding: bool
    is_transposed: bool
    """Whether W is stored as inputs × outputs, as in GPT-2. The shape of a square W does not tell."""

    def by_rank(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors in the shapes of its factors, as rank × inputs and rank × outputs."""
        if self.is_embedding:
            return a.T, b
        return a.flatten(1), b.flatten(1).T


def _layers(module: nn.Module) -> Iterator[_Layer]:
    """The adapted layers whose factors train."""
    for name, layer in module.named_modules():
        is_embedding = bool(getattr(layer, "lora_embedding_A", None))
        keys = ("lora_embedding_B", "lora_embedding_A") if is_embedding else ("lora_A", "lora_B")
        if not all(hasattr(layer, key) for key in keys):
            continue
        a, b = (_factor(getattr(layer, key)) for key in keys)
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            raise InputError(f"The adapter of '{name}' has an unknown form. {OWN_LAYERS}")
        if a.requires_grad != b.requires_grad:
            raise InputError(
                f"Only one of LoRA's factors trains in '{name}'. Let params.train and params.freeze treat both alike, "
                "or use algo=ffa_lora."
            )
        if a.requires_grad:
            base = getattr(getattr(layer, "base_layer", None), "weight", None)
            is_transposed = getattr(layer, "fan_in_fan_out", False) and not is_embedding
            scale = _single_adapter(getattr(layer, "scaling", None))
            yield _Layer(name, a, b, base, scale, is_embedding, is_transposed)


def _factor(part: Any) -> Any:
    """The tensor of one of LoRA's factors. An embedding holds it directly, and other layers as a layer's weight."""
    factor = _single_adapter(part)
    return getattr(factor, "weight", factor)


def _single_adapter(part: Any) -> Any:
    """Unwrap a part of a layer, which peft holds in a dict under its adapter's name."""
    if not isinstance(part, dict | nn.ModuleDict | nn.ParameterDict):
        return part
    if len(part) != 1:
        raise InputError(f"A layer of the model has {len(part)} LoRA adapters. Give it one.")
    return next(iter(part.values()))


def unfreeze_bases(module: nn.Module) -> frozenset[str]:
    """Make the frozen W of each adapted layer a part of the weights, and give their names.

    Whatever is frozen may be shared by a sweep's jobs, saved once, or computed once. A W that changes must not be.
    """
    uses = Counter(id(tensor) for _, tensor in module.named_parameters(remove_duplicate=False))
    bases = set()
    for layer in _layers(module):
        a, b = layer.by_rank(layer.a, layer.b)
        if layer.base is None or layer.scale is None or layer.base.numel() != a.shape[1] * b.shape[1]:
            raise InputError(
                f"The adapter of '{layer.name}' cannot be merged into its layer. Use algo=flexlora. {OWN_LAYERS}"
            )
        if uses[id(layer.base)] > 1:
            raise InputError(
                f"The algorithm would change the weights of '{layer.name}', which another layer shares. "
                "Leave it out of model.lora.targets, or use algo=flexlora."
            )
        if not layer.base.requires_grad:
            layer.base.requires_grad_()
            bases.add(id(layer.base))
    return frozenset(name for name, tensor in module.named_parameters() if id(tensor) in bases)


class Adapters:
    """A model's LoRA layers, each W + s·B·A, as `context.adapters` gives them.

    They are handled as *components*: a matrix whose row j holds row j of every layer's A and column j of every B. So
    an adapter of rank r is r rows, and stacking adapters is joining their rows. In an embedding, A is the factor that
    starts at random, which peft calls B.

    Attributes:
        rank: The model's rank.
        width: The length of a component.
        names: The names of the factors.
        sides: Each layer's inputs and outputs, as an array of shape (layers, 2).
    """

    def __init__(self, layout: Layout) -> None:
        weights = layout.weights
        self._names_by_id = dict(zip(map(id, weights.tensors), weights.names, strict=True))
        self._layers = list(_layers(layout.module))
        if not self._layers:
            raise InputError(
                f"The algorithm needs LoRA adapters that train. Use an hf model, and set model.lora.rank. {OWN_LAYERS}"
            )
        starts = np.cumsum([0, *weights.sizes[:-1]]).tolist()
        self._starts = dict(zip(map(id, weights.tensors), starts, strict=True))

        positions: list[Tensor] = []
        for layer in self._layers:
            positions += layer.by_rank(self._positions(layer.a), self._positions(layer.b))
        if len({len(part) for part in positions}) > 1:
            raise InputError("The model's adapters have different ranks. Give all its layers the same.")
        self._index = to_device(torch.cat(positions, 1), weights.device)
        self.rank, self.width = self._index.shape
        self.sides = np.array([part.shape[1] for part in positions]).reshape(-1, 2)
        self.names = {self._names_by_id[id(factor)] for layer in self._layers for factor in (layer.a, layer.b)}

        # peft draws a linear layer's A evenly within ±1/√inputs, and an embedding's with the variance 1.
        limits = np.where([layer.is_embedding for layer in self._layers], 3**0.5, self.sides[:, 0] ** -0.5)
        by_side = np.stack([limits, np.zeros_like(limits)], 1)
        self._limits = to_device(by_side.repeat(self.sides.ravel()), weights.device, weights.dtype)

    def _positions(self, tensor: Tensor) -> Tensor:
        """The position in the flat weights of each of the tensor's values."""
        return torch.arange(tensor.numel()).view(tensor.shape) + self._starts[id(tensor)]

    def within(self, names: frozenset[str]) -> np.ndarray:
        """Whether each layer's W is among the named weights."""
        return np.array([self._names_by_id.get(id(layer.base)) in names for layer in self._layers])

    def read(self, weights: Tensor) -> Tensor:
        """The components in one or several models' weights, of shape (..., rank, width)."""
        return weights[..., self._index]

    def written(self, weights: Tensor, components: Tensor) -> Tensor:
        """A copy of one model's weights with other components. If those have a leading axis, so has the result."""
        copy = weights.expand(*components.shape[:-2], -1).clone(memory_format=torch.contiguous_format)
        copy[..., self._index] = components
        return copy

    def new(self, keys: np.ndarray) -> Tensor:
        """For each random key, the components of an untrained adapter: a random A, and B = 0."""
        on_device = to_device(keys.view(np.int64), self._index.device)
        draws = randomness.uniform(on_device, "adapter", self.rank, self.width)
        return (2 * draws.to(self._limits) - 1) * self._limits

    def joined(self, a: Tensor, b: Tensor) -> Tensor:
        """Components with the A of the first, and the B of the second."""
        return a.where(self._limits > 0, b)

    def scaled(self, components: Tensor, factors: Tensor | float) -> Tensor:
        """Components whose products B·A are so many times as large. The factors act on B alone, and are broadcast."""
        return self.joined(components, components * factors)

    def split(self, components: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's B, of shape (outputs, n), and its A, of shape (n, inputs), from n components."""
        parts = components.split(self.sides.ravel().tolist(), -1)
        return [(b.mT, a) for a, b in zip(parts[::2], parts[1::2], strict=True)]

    def join(self, factors: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The inverse of `split`."""
        return torch.cat([part for b, a in factors for part in (a, b.mT)], -1)

    def merged(self, weights: Tensor, components: Tensor) -> Tensor:
        """One model's weights, with s·B·A of any number of components added to each W. It needs `merges_adapters`."""
        weights = weights.clone()
        for layer, (b, a) in zip(self._layers, self.split(components), strict=True):
            if layer.base is None or layer.scale is None or id(layer.base) not in self._starts:
                raise InputError("The algorithm changes the frozen base. Give it Traits(merges_adapters=True).")
            change = a.T @ b.T if layer.is_transposed else b @ a
            weights.narrow(0, self._starts[id(layer.base)], change.numel()).add_(change.flatten(), alpha=layer.scale)
        return weights
