"""A task says what is learned from a batch, and how the result is scored. It never sees clients or engines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.tasks.losses import Criterion

Columns = dict[str, Tensor]
"""What a task measured, joined over batches along the first axis."""


@dataclass(frozen=True)
class Loss:
    """One value for each row. A step minimises the sum of `total` over the sum of `denominator`."""

    total: Tensor
    denominator: Tensor
    shares: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Diagnostics. Each is recorded as the sum of its first tensor over the sum of its second."""


@dataclass(eq=False)
class Task:
    """The base of all tasks. A task of your own overrides what differs."""

    spec: Spec
    criterion: Criterion
    auxiliary_weights: Mapping[str, float] = field(default_factory=dict)
    crop: Crop | None = None

    @property
    def random(self) -> bool:
        """Whether `prepare` draws. It then finds one int64 for each row in `batch["key"]`."""
        return self.crop is not None and self.crop.random

    @property
    def may_skip(self) -> bool:
        """Whether a batch's denominator can be 0, in which case it makes no step."""
        return self.criterion.may_ignore_rows

    def units(self, rows: Rows) -> np.ndarray | None:
        """The samples in each row, where that is not one."""
        return None

    def prepare(self, batch: Batch, training: bool) -> Batch:
        if self.crop is None:
            return batch
        return batch | {"x": self.crop(batch["x"], batch.get("key") if training else None)}

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        return model(batch["x"])

    def loss(self, output: Any, batch: Batch) -> Loss:
        return Loss(*self.criterion(output, batch["y"]))

    def auxiliary(self, name: str, output: Any, batch: Batch) -> Tensor:
        """An auxiliary loss for each row. It is asked for only if its weight is not 0."""
        raise KeyError(name)

    def measure(self, output: Any, batch: Batch) -> Columns:
        """What `metrics` needs. `correct` and `judged`, one of each for a row, give accuracy, also by client."""
        return {}

    def metrics(self, columns: Columns) -> dict[str, float]:
        return {}

    def training_loss(self, output: Any, batch: Batch) -> Loss:
        """The loss with the weighted auxiliary losses, which are averaged over rows as it is."""
        loss = self.loss(output, batch)
        total, shares = loss.total, dict(loss.shares)
        for name, weight in self.auxiliary_weights.items():
            if weight:
                term = self.auxiliary(name, output, batch) * loss.denominator
                total = total + weight * term
                shares[f"train/{name}_loss"] = (term, loss.denominator)
        return Loss(total, loss.denominator, shares)
