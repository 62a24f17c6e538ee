"""A model as two flat vectors, so that an algorithm's arithmetic reads as in its paper."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor, nn

from fl_experiments.core.transfer import to_device, widest_float

MAIN = "model"
"""The name of the architecture that the config's `model` gives."""


@dataclass(frozen=True, eq=False)
class Model:
    """One model's values, or with a leading axis those of several. They are never changed in place.

    Attributes:
        weights: The trainable parameters as one vector. A tied one stands once; frozen ones stay in the module.
        buffers: The saved buffers, such as BatchNorm's statistics, as one vector. It is in float64, which holds
            integer counters exactly.
    """

    weights: Tensor
    buffers: Tensor

    def is_finite(self) -> bool:
        """Whether no weight is NaN or infinite, and no buffer NaN. An attention mask may hold -inf."""
        return math.isfinite(self.weights.sum().item()) and not (self.buffers.numel() and self.buffers.isnan().any())

    def for_clients(self, clients: int) -> "Model":
        """This model with a leading axis for so many clients, without a copy. If it has that axis, nothing changes."""
        return Model(self.weights.expand(clients, -1), self.buffers.expand(clients, -1))

    def at(self, index: int | Tensor) -> "Model":
        """Of several models, the one at an index, or for a tensor of indices one for each."""
        return Model(self.weights[index], self.buffers[index])


@dataclass(frozen=True, eq=False)
class ServerState(Model):
    """The global model, and all else that the server holds.

    Attributes:
        weights: The global model's weights, as one vector.
        buffers: Its buffers, as one vector.
        round: The present round, from 1.
        memory: The tensors that `initial_state` or the last `combine` gave.
        models: Where `initial_state` sets it, several models with a leading axis. Each is then updated by the clients
            that name it in `Trained.model_index`, and the global model is the one that most clients trained last.
        others: The model of each of the config's `client_models`, by name. See `model_of`.
    """

    round: int = 0
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    models: Model | None = None
    others: Mapping[str, Model] = field(default_factory=dict)

    def model_of(self, architecture: str) -> Model:
        """The server's model of one of `Server.architectures`."""
        return Model(self.weights, self.buffers) if architecture == MAIN else self.others[architecture]

    def with_model(self, model: Model, architecture: str = MAIN) -> "ServerState":
        """This state with another global model, or with another model of one of `Server.architectures`."""
        if architecture == MAIN:
            return ServerState(model.weights, model.buffers, self.round, self.memory, self.models, self.others)
        return replace(self, others={**self.others, architecture: Model(model.weights, model.buffers)})

    def model_at(self, index: int | Tensor) -> Model:
        """The model at an index of `models`, or for a tensor of indices one model for each."""
        return (self.models or self.for_clients(1)).at(index)

    def recall(self, name: str) -> Tensor:
        """A tensor in the memory, or else zeros in the shape of the weights."""
        return self.memory[name] if name in self.memory else torch.zeros_like(self.weights)


class Segments:
    """Where named tensors lie in a flat vector.

    Attributes:
        names: The tensors' names, in the vector's order.
        sizes: The number of values in each.
        size: The vector's length.
    """

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> None:
        self.names = list(tensors)
        self.tensors = list(tensors.values())
        self.sizes = [tensor.numel() for tensor in self.tensors]
        self.size = sum(self.sizes)
        self.dtype = dtype
        self.device = device

    def split(self, flat: Tensor) -> list[Tensor]:
        """Each tensor in its own shape and type, after any leading axes of `flat`. Views, where the type allows."""
        if not self.sizes:
            return []
        leading = flat.shape[:-1]
        parts = []
        for part, like in zip(flat.split_with_sizes(self.sizes, -1), self.tensors, strict=True):
            if part.dtype != like.dtype:
                part = (part if like.is_floating_point() else part.round()).to(like.dtype)
            parts.append(part if like.dim() == 1 else part.reshape(leading + like.shape))
        return parts

    def join(self, tensors: Sequence[Tensor], *leading: int, out: Tensor | None = None) -> Tensor:
        """The inverse of `split`. `leading` gives the lengths of the axes that stay in front."""
        parts = [tensor.detach().reshape(*leading, -1).to(self.dtype) for tensor in tensors]
        return torch.cat(parts or [torch.empty(*leading, 0, dtype=self.dtype, device=self.device)], -1, out=out)

    def rounded(self, flat: Tensor) -> Tensor:
        """The vector with each value rounded to its tensor's type, so that a checkpoint holds it exactly."""
        return self.join(self.split(flat), *flat.shape[:-1])

    def spread(self, values: Sequence[float]) -> Tensor:
        """One value for each tensor, as one for each coordinate."""
        by_tensor = to_device(torch.tensor(values, dtype=self.dtype), self.device)
        sizes = to_device(torch.tensor(self.sizes, dtype=torch.long), self.device)
        return by_tensor.repeat_interleave(sizes, output_size=self.size)

    def mask(self, names: Collection[str]) -> Tensor:
        """Whether each coordinate belongs to one of the named tensors."""
        return self.spread([name in names for name in self.names]).bool()


def own_parameters(layer: nn.Module) -> list[nn.Parameter]:
    """A layer's parameters, without its sublayers', but with those that a parametrization such as weight_norm holds."""
    parametrized = dict(layer.named_children()).get("parametrizations", nn.Module())
    return [*layer.parameters(recurse=False), *parametrized.parameters()]


class Layout:
    """How a module's tensors map to a `Model`'s two vectors.

    Attributes:
        module: The `nn.Module` itself.
        weights: The `Segments` of the trainable parameters.
        buffers: The `Segments` of the saved buffers.
    """

    def __init__(self, module: nn.Module, find_layers: Callable[[], list[nn.Module]]) -> None:
        self.module = module
        self._find_layers = find_layers
        trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        first = next(iter(trainable.values()))
        saved = module.state_dict(keep_vars=True)
        buffers = {name: tensor for name, tensor in module.named_buffers() if name in saved}
        self.weights = Segments(trainable, first.dtype, first.device)
        self.buffers = Segments(buffers, widest_float(first.device), first.device)
        self.frozen = {name: tensor for name, tensor in module.named_parameters() if not tensor.requires_grad}

    @cached_property
    def layers(self) -> list[nn.Module]:
        """The layers that have parameters, in the order in which the forward pass uses them."""
        return self._find_layers()

    @property
    def trainable_layers(self) -> list[nn.Module]:
        """Those of `layers` that have a trainable parameter of their own."""
        return [layer for layer in self.layers if any(tensor.requires_grad for tensor in own_parameters(layer))]

    @cached_property
    def head_layer(self) -> nn.Linear | None:
        """The linear layer that gives the logits: as a rule, the last that is used. Its input is the features."""
        return next((layer for layer in reversed(self.layers) if isinstance(layer, nn.Linear)), None)

    @property
    def head(self) -> set[str]:
        """The names of the tensors of `head_layer`."""
        return self.within([self.head_layer] if self.head_layer else [])

    @property
    def head_shape(self) -> tuple[int, int]:
        """The outputs and the input features of `head_layer`; zeros if there is none."""
        return (self.head_layer.out_features, self.head_layer.in_features) if self.head_layer else (0, 0)

    @property
    def body(self) -> set[str]:
        """The names of all other trainable tensors and buffers."""
        return {*self.weights.names, *self.buffers.names} - self.head

    @property
    def has_head_and_body(self) -> bool:
        """Whether the head has trainable tensors, and the rest of the model too."""
        return bool(self.head) and not self.head >= set(self.weights.names)

    def reclaim_buffers(self) -> None:
        """Where `forward` has assigned a new tensor to a buffer, put its values back into the one that we hold."""
        for name, held in zip(self.buffers.names, self.buffers.tensors, strict=True):
            if (current := attrgetter(name)(self.module)) is not held:  # TorchScript has no get_buffer
                owner, _, attribute = name.rpartition(".")
                layers = dict(self.module.named_modules(remove_duplicate=False))
                setattr(layers[owner], attribute, held.copy_(current.detach()))

    def read(self, out: Model | None = None) -> Model:
        """A copy of what the module holds now."""
        self.reclaim_buffers()
        return Model(
            self.weights.join(self.weights.tensors, out=out.weights if out else None),
            self.buffers.join(self.buffers.tensors, out=out.buffers if out else None),
        )

    @torch.no_grad()
    def write(self, model: Model) -> None:
        """Copy one model's values into the module."""
        self.reclaim_buffers()
        for segments, flat in ((self.weights, model.weights), (self.buffers, model.buffers)):
            for tensor, values in zip(segments.tensors, segments.split(flat), strict=True):
                tensor.copy_(values)

    def named(self, model: Model) -> dict[str, Tensor]:
        """The model's tensors by name, each in its own shape after any client axis."""
        tensors = self.weights.split(model.weights) + self.buffers.split(model.buffers)
        return dict(zip(self.weights.names + self.buffers.names, tensors, strict=True))

    def from_named(self, tensors: Mapping[str, Tensor]) -> Model:
        """The inverse of `named`, for one model."""
        weights, buffers = (
            part.join([tensors[name].to(part.device) for name in part.names]) for part in (self.weights, self.buffers)
        )
        return Model(weights, buffers)

    def head_of(self, model: Model) -> tuple[Tensor, Tensor]:
        """The matrix and the bias of a model's head, after any client axis. Both must be trainable."""
        parts = dict(zip(map(id, self.weights.tensors), self.weights.split(model.weights), strict=True))
        weight, bias = (parts[id(getattr(self.head_layer, name))] for name in ("weight", "bias"))
        return weight, bias

    def with_head(self, model: Model, weight: Tensor, bias: Tensor) -> Model:
        """A copy of one or several models with another head.

        Args:
            model: The models.
            weight: The head's new matrix, of shape (outputs, features), or with a leading axis one for each model.
            bias: Its new bias, of shape (outputs,), or one for each model.
        """
        copy = Model(model.weights.clone(memory_format=torch.contiguous_format), model.buffers)
        for part, values in zip(self.head_of(copy), (weight, bias), strict=True):
            part.copy_(values)
        return copy

    def within(self, layers: Collection[nn.Module]) -> set[str]:
        """The names of these layers' trainable parameters and buffers."""
        held = {id(tensor) for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
        return {
            name
            for part in (self.weights, self.buffers)
            for name, tensor in zip(part.names, part.tensors, strict=True)
            if id(tensor) in held
        }
