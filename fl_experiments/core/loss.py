"""What goes into a loss and what comes out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from fl_experiments.errors import InputError

LOSS = "train/loss"
"""The metric under which the loss itself is recorded."""
Batch = dict[str, Tensor]
"""Columns with one leading axis of rows: `x`, `y` where there are labels, and `length` for sequences."""
Columns = dict[str, Tensor]
"""What a task measured, joined over batches along the first axis."""


@dataclass(frozen=True)
class Loss:
    """A batch's loss, row by row. A step minimises the sum of `total` over the sum of `denominator`.

    Attributes:
        total: Each row's loss, of shape (rows,).
        denominator: What each row counts in the mean, of shape (rows,): 1, its class weight or its tokens.
        shares: Diagnostics by their metric's name, each two tensors of shape (rows,). The metric is the sum of the
            first over the sum of the second.
    """

    total: Tensor
    denominator: Tensor
    shares: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if LOSS in self.shares:
            raise InputError(f"{LOSS} is the whole loss, so no part of it can have that name. Use another name.")

    def plus(self, term: Tensor, weight: Tensor | float = 1.0, name: str | None = None) -> "Loss":
        """Add a further loss, which is averaged over the rows as this one is.

        Args:
            term: Its value for each row, of shape (rows,).
            weight: Its factor: a number, or one for each row.
            name: A metric under which the term's mean is recorded, without the factor.

        Returns:
            The sum of both losses.
        """
        counted = term * self.denominator
        shares = {**self.shares, name: (counted, self.denominator)} if name else self.shares
        return Loss(self.total + weight * counted, self.denominator, shares)
