"""Updates in which one linear layer's part is still a product of two thin matrices.

SGD changes a linear layer by changesᵀ · inputs, with one row in each for every example. Norms and weighted sums follow
from those factors, so where a client has few examples its own matrix need never be written.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fl_experiments.core.requests import LazyUpdates
from fl_experiments.core.transfer import to_device


class ThinProducts:
    """The large products with a first layer's inputs, which are clients × rows × values."""

    def project(self, inputs: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """inputs · matrixᵀ for all rows, and each client's inputs · inputsᵀ."""
        return product(inputs.flatten(0, 1), matrix), torch.bmm(inputs, inputs.mT)

    def add_up(self, changes: Tensor, inputs: Tensor) -> Tensor:
        """The sum over the clients of changesᵀ · inputs."""
        return product(changes.flatten(0, 1).T, inputs.flatten(0, 1).T)


@dataclass(eq=False)
class Factored(LazyUpdates):
    """`start` less each client's weights. It stands in for a tensor of clients × coordinates."""

    start: Tensor
    offset: int
    """Where the layer's matrix begins among the coordinates."""
    rest: Tensor
    """The clients' weights at the other coordinates."""
    inputs: Tensor
    """The layer's inputs in all steps, as clients × rows × values."""
    changes: Tensor
    """For each of those rows, the gradient at the layer's output times the negative rate."""
    gram: Tensor
    """inputs · inputsᵀ."""
    products: ThinProducts

    @cached_property
    def weights(self) -> Tensor:
        matrix = self.start[self._span].view(-1, self.inputs.shape[2])
        return self._join(torch.baddbmm(matrix, self.changes.mT, self.inputs).flatten(1), self.rest)

    def norms(self) -> Tensor:
        return self._norms

    @cached_property
    def _norms(self) -> Tensor:
        squares = torch.bmm(self.gram, self.changes).mul_(self.changes).sum((1, 2)).clamp(min=0)
        return (squares + self._rest_update.square().sum(1)).sqrt()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = to_device(weights, self.start.device, self.start.dtype)
        scaled = self.changes * -weights[:, None, None]
        matrix = self.products.add_up(scaled, self.inputs)
        return self._join(matrix.flatten(), weights @ self._rest_update)

    @property
    def _span(self) -> slice:
        return slice(self.offset, self.offset + self.changes.shape[2] * self.inputs.shape[2])

    @cached_property
    def _rest_update(self) -> Tensor:
        return torch.cat([self.start[: self.offset], self.start[self._span.stop :]]) - self.rest

    def _join(self, matrix: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([rest[..., : self.offset], matrix, rest[..., self.offset :]], -1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left · rightᵀ, for large matrices. On AMD's processors oneDNN takes half the time of torch's usual library."""
    if left.is_cpu and left.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T
