"""The plain values that pass between an algorithm and the framework, beside requests and their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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
