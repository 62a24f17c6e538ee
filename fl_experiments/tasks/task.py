"""A task says what is learned from a batch, and how the result is scored. It never sees clients or engines."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fl_experiments.core.loss import Columns, Loss
from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError
from fl_experiments.tasks.losses import Criterion

log = logging.getLogger(__name__)

_LOSSES = ("loss", "training_loss", "auxiliary")


def _parts(output: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a dict, a tuple, a named tuple or a dataclass, with their names or positions."""
    if isinstance(output, tuple | list):
        return zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    return (output if isinstance(output, Mapping) else getattr(output, "__dict__", {})).items()


@dataclass(eq=False)
class Task:
    """What is learned from a batch, and how the result is scored. A task of your own overrides what differs.

    Its methods get a batch as a dict of columns, and treat each row by itself.

    Attributes:
        spec: The data's `Spec`.
        criterion: The config's `loss`: from logits and labels to each row's loss and denominator.
        auxiliary_weights: The factor on each of `auxiliary`'s losses, by name.
        directions: A class attribute that says for each name in `metrics` whether `"max"` or `"min"` is better, as in
            `{"mse": "min"}`. It adds to that of the base class. `select.metric` needs it.
    """

    spec: Spec
    criterion: Criterion
    auxiliary_weights: Mapping[str, float] = field(default_factory=dict)
    crop: Crop | None = None

    recurrent = False  # whether the model takes and returns a state
    directions: ClassVar[dict[str, str]] = {
        "loss": "min",
        "accuracy": "max",
        "client_accuracy_std": "min",
        "client_accuracy_worst_tenth": "max",
    }

    @property
    def random(self) -> bool:
        """Whether `prepare` draws random numbers. It then finds one int64 for each row in `batch["key"]`."""
        return self.crop is not None and self.crop.random

    @property
    def may_skip(self) -> bool:
        """Whether a batch's denominator can be 0, in which case it makes no step."""
        return self.criterion.may_ignore_rows

    @property
    def is_built_in(self) -> bool:
        """Whether this is one of the package's own tasks, which keep no state and read `x` only to call the model."""
        return type(self).__module__.startswith("fl_experiments.")

    def units(self, rows: Rows) -> np.ndarray | None:
        """How many samples, such as tokens or frames, each of these rows holds. None means one each."""
        return None

    def prepare(self, batch: Batch, training: bool) -> Batch:
        """The batch as the model gets it, with the config's augmentation."""
        if self.crop is None:
            return batch
        return batch | {"x": self.crop(batch["x"], batch.get("key") if training else None)}

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """Call the model. The result is the `output` that the other methods get: by default, the logits."""
        return self._logits(model(batch["x"]))

    def _logits(self, output: Any) -> Any:
        """The logits in a model's tuple or dict. A task with a loss of its own gets all of it."""
        homes = (getattr(type(self), name).__module__ for name in _LOSSES)
        if isinstance(output, Tensor) or not all(home.startswith("fl_experiments.") for home in homes):
            return output
        tensors = {name: part for name, part in _parts(output) if isinstance(part, Tensor)}
        fitting = [name for name, part in tensors.items() if part.shape[-1:] == (self.spec.outputs,)]
        if not (chosen := ["logits"] if "logits" in tensors else fitting or [*tensors] * (len(tensors) == 1)):
            raise InputError(
                f"The model returns a {type(output).__name__} in which no tensor has the data's {self.spec.outputs} "
                "outputs. Return the logits alone, or in a dict under 'logits'."
            )
        if len(chosen) > 1 and tuple(chosen) not in self._warned:
            log.warning("The model's outputs %s could each be the logits. The first of them is used.", chosen)
            self._warned.add(tuple(chosen))
        return tensors[chosen[0]]

    @cached_property
    def _warned(self) -> set[tuple[Any, ...]]:
        return set()

    def loss(self, output: Any, batch: Batch) -> Loss:
        """The loss of each row, in training and in scoring."""
        return Loss(*self.criterion(output, batch["y"]))

    def auxiliary(self, name: str, output: Any, batch: Batch) -> Tensor:
        """An auxiliary loss for each row. It is asked for only if its weight is not 0."""
        raise KeyError(name)

    def measure(self, output: Any, batch: Batch) -> Columns:
        """The columns that `metrics` needs. Accuracy is the sum of the column `correct` over that of `judged`."""
        return {}

    def metrics(self, columns: Columns) -> dict[str, float]:
        """Scores by name, from what `measure` gave for all rows of a validation or test set."""
        return {}

    def training_loss(self, output: Any, batch: Batch) -> Loss:
        """The loss with the weighted auxiliary losses, which are averaged over rows as it is."""
        loss = self.loss(output, batch)
        for name, weight in self.auxiliary_weights.items():
            if weight:
                loss = loss.plus(self.auxiliary(name, output, batch), weight, f"train/{name}_loss")
        return loss
