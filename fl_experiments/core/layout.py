"""A model as two flat vectors, so that an algorithm's arithmetic reads as in its paper."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Model:
    """One model's values, or with a leading axis those of a block of clients. They are never changed in place."""

    weights: Tensor
    """The trainable parameters. A tied one stands once; frozen ones stay in the module."""
    buffers: Tensor
    """The persistent buffers, in float64, which holds integer counters exactly."""

    def is_finite(self) -> bool:
        return math.isfinite(sum(flat.sum().item() for flat in (self.weights, self.buffers) if flat.numel()))

    def for_clients(self, clients: int) -> "Model":
        return Model(self.weights.expand(clients, -1), self.buffers.expand(clients, -1))


class Segments:
    """Where named tensors lie in a flat vector."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> None:
        self.names = list(tensors)
        self.tensors = list(tensors.values())
        self.sizes = [tensor.numel() for tensor in self.tensors]
        self.size = sum(self.sizes)
        self.dtype, self.device = dtype, device

    def split(self, flat: Tensor) -> list[Tensor]:
        """Each tensor in its own shape and type, after any leading axes of `flat`. Views, where the type allows."""
        leading, parts = flat.shape[:-1], []
        for part, like in zip(flat.split_with_sizes(self.sizes, -1) if self.sizes else (), self.tensors, strict=True):
            if part.dtype != like.dtype:
                part = (part if like.is_floating_point() else part.round()).to(like.dtype)
            parts.append(part if like.dim() == 1 else part.reshape(leading + like.shape))
        return parts

    def join(self, tensors: Sequence[Tensor], *leading: int, out: Tensor | None = None) -> Tensor:
        parts = [tensor.detach().reshape(*leading, -1).to(self.dtype) for tensor in tensors]
        return torch.cat(parts or [torch.empty(*leading, 0, dtype=self.dtype, device=self.device)], -1, out=out)

    def rounded(self, flat: Tensor) -> Tensor:
        """With each value as its tensor's type would hold it, so that a checkpoint loses nothing."""
        return self.join(self.split(flat))

    def spread(self, values: Sequence[float]) -> Tensor:
        """One value for each tensor, as one for each coordinate."""
        each = torch.tensor(values, dtype=self.dtype, device=self.device)
        return each.repeat_interleave(torch.tensor(self.sizes, dtype=torch.long, device=self.device))

    def mask(self, names: Collection[str]) -> Tensor:
        return self.spread([name in names for name in self.names]).bool()


class Layout:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        first = next(iter(trainable.values()))
        saved = module.state_dict(keep_vars=True)
        buffers = {name: tensor for name, tensor in module.named_buffers() if name in saved}
        exact = torch.float32 if first.device.type == "mps" else torch.float64
        self.weights = Segments(trainable, first.dtype, first.device)
        self.buffers = Segments(buffers, exact, first.device)
        self.frozen = {name: tensor for name, tensor in module.named_parameters() if not tensor.requires_grad}

    def read(self, out: Model | None = None) -> Model:
        """A copy of what the module holds now."""
        for name, held in zip(self.buffers.names, self.buffers.tensors, strict=True):
            if (current := self.module.get_buffer(name)) is not held:  # `forward` assigned a new tensor
                owner, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, held.copy_(current.detach()))
        return Model(
            self.weights.join(self.weights.tensors, out=out.weights if out else None),
            self.buffers.join(self.buffers.tensors, out=out.buffers if out else None),
        )

    @torch.no_grad()
    def write(self, model: Model) -> None:
        for segments, flat in ((self.weights, model.weights), (self.buffers, model.buffers)):
            for tensor, values in zip(segments.tensors, segments.split(flat), strict=True):
                tensor.copy_(values)

    def named(self, model: Model) -> dict[str, Tensor]:
        tensors = self.weights.split(model.weights) + self.buffers.split(model.buffers)
        return dict(zip(self.weights.names + self.buffers.names, tensors, strict=True))

    def from_named(self, tensors: Mapping[str, Tensor]) -> Model:
        weights, buffers = (
            part.join([tensors[name].to(part.device) for name in part.names]) for part in (self.weights, self.buffers)
        )
        return Model(weights, buffers)

    def within(self, layers: Collection[nn.Module]) -> set[str]:
        """The names of these layers' trainable parameters and buffers."""
        held = {id(tensor) for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
        return {
            name
            for part in (self.weights, self.buffers)
            for name, tensor in zip(part.names, part.tensors, strict=True)
            if id(tensor) in held
        }
