"""The plain values that pass between an algorithm and the framework, beside requests and their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.layout import Model

MAIN = "model"
"""The name of the architecture that the config's `model` gives."""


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


@dataclass(frozen=True, eq=False)
class Pull:
    """A proximal term: it adds `strength * (w - anchor)` to every gradient.

    Attributes:
        anchor: Weights, of shape (weights,) or (clients, weights).
        strength: A number, or one for each trainable tensor.
    """

    anchor: Tensor
    strength: float | Sequence[float]


@dataclass(frozen=True, eq=False)
class Features:
    """The input of a model's head on the training rows of a block of clients.

    Attributes:
        values: The features, of shape (rows, features).
        labels: Each row's `y`.
        client: The position of each row's client in the block, of shape (rows,).
    """

    values: Tensor
    labels: Tensor
    client: Tensor
    _clients_and_classes: tuple[int, int]

    def class_means(self) -> Tensor:
        """Each client's mean feature of each class, of shape (clients, classes, features); 0 where it has none."""
        clients, classes = self._clients_and_classes
        group = self.client * classes + self.labels
        sums = self.values.new_zeros(clients * classes, self.values.shape[1])
        if sums.is_cpu:  # on each device, only one of the two ways adds in a fixed order
            sums.index_add_(0, group, self.values)
        else:
            sums.index_put_((group,), self.values, accumulate=True)
        counts = group.new_zeros(len(sums)).index_add_(0, group, torch.ones_like(group))
        return (sums / counts.clamp(min=1)[:, None]).unflatten(0, (clients, classes))


@dataclass(frozen=True, eq=False)
class Survey:
    """What a sampler can learn about clients. It gets one if it has an argument named `survey`.

    Attributes:
        sizes: Every client's number of training rows, as an array by client number.
    """

    sizes: np.ndarray
    _score: Callable[[np.ndarray], np.ndarray]

    def score(self, clients: np.ndarray) -> np.ndarray:
        """Each of these clients' mean loss on its training rows, as an array. Asking them costs bytes.

        It is the global model's loss, or the client's own model's where the algorithm shares no whole one.
        """
        return self._score(clients)
