"""The updates of a block of clients, behind one type, so that an engine may hold them in a cheaper form."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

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


class WeightsField:
    """The descriptor behind `Trained.weights`. It holds a tensor or `LazyUpdates`, and always gives a tensor.

    So the clients' weights are computed only if an algorithm reads them.
    """

    def __get__(self, owner: object, kind: type) -> Tensor:
        if owner is None:  # asked of the class, where a field without a default is absent
            raise AttributeError("weights")
        held = vars(owner)["weights"]
        return held.weights if isinstance(held, LazyUpdates) else held

    def __set__(self, owner: object, held: Any) -> None:
        vars(owner)["weights"] = held
