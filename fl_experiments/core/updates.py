"""The updates of a block of clients, behind one type, so that an engine may hold them in a cheaper form."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_experiments.core.transfer import uploaded


class Updates(ABC):
    """A matrix of clients × coordinates, which need not exist in memory until `dense` is called."""

    @abstractmethod
    def norms(self) -> Tensor:
        """The Euclidean norm of each client's row."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """A new vector: the sum of the rows, each times its client's weight."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The matrix itself."""


@dataclass(frozen=True, eq=False)
class DenseUpdates(Updates):
    """Updates that are held as the matrix itself."""

    values: Tensor

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return uploaded(weights, self.values.device, self.values.dtype) @ self.values

    def dense(self) -> Tensor:
        return self.values


class LazyUpdates(Updates):
    """Updates from one common start, which an engine may return in place of the clients' weights."""

    start: Tensor

    @property
    @abstractmethod
    def weights(self) -> Tensor:
        """`start` less each client's update."""

    def dense(self) -> Tensor:
        return self.start - self.weights


Weights = Tensor | LazyUpdates
"""The weights of a block of clients, which may not have been computed yet."""


def computed(weights: Weights) -> Tensor:
    """The weights as a tensor of clients × coordinates."""
    return weights.weights if isinstance(weights, LazyUpdates) else weights


def updates_from(start: Tensor, weights: Weights) -> Updates:
    """`start` less each client's weights, in the engine's cheaper form if it has one."""
    if isinstance(weights, LazyUpdates) and start.is_set_to(weights.start):
        return weights
    return DenseUpdates(start - computed(weights))
