"""A task says what is learned from a batch, and how the result is scored. It never sees clients or engines."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from fl_experiments.core.loss import Columns, Loss
from fl_experiments.core.randomness import GENERATORS
from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.data.inputs import call_model
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError
from fl_experiments.models.state import reachable
from fl_experiments.tasks.losses import Criterion


@dataclass(eq=False)
class Task:
    """What is learned from a batch, and how the result is scored. A task of your own overrides what differs.

    Its methods get a batch as a dict of columns, and give an entry for each row. They may mix the rows, as mixup does,
    and draw from the global generators of torch, NumPy and Python. A batch then holds one client's rows for one step,
    and the draws are keyed. A task must keep no state from one batch to the next.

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
        "token_accuracy": "max",
        "exact_match": "max",
        "rouge_l": "max",
        "client_accuracy_std": "min",
        "client_accuracy_worst_tenth": "max",
    }

    @property
    def random(self) -> bool:
        """Whether `prepare` may draw random numbers. It then finds one int64 for each row in `batch["key"]`."""
        return not self.is_built_in or (self.crop is not None and self.crop.random)

    @property
    def mixup(self) -> float:
        """The config's `augment.mixup`. Rows are mixed after `prepare`, and the loss is taken with both labels."""
        return self.crop.mixup if self.crop else 0.0

    @property
    def may_skip(self) -> bool:
        """Whether a batch's denominator can be 0, in which case it makes no step."""
        return self.criterion.may_ignore_rows

    @property
    def is_built_in(self) -> bool:
        """Whether the task and its loss are the package's own, which treat each row by itself and keep no state."""
        return _is_from_this_package(type(self)) and _is_from_this_package(type(self.criterion))

    def overrides(self, method: str) -> bool:
        """Whether the method of this name is the user's."""
        return not _is_from_this_package(getattr(type(self), method))

    @property
    def has_own_loss(self) -> bool:
        """Whether the user's code turns the model's output into a loss."""
        return any(map(self.overrides, ("loss", "training_loss", "auxiliary")))

    def as_module(self) -> nn.Module:
        """An empty module that holds the task, for the tools that look into modules."""
        holder = nn.Module()
        holder.task = self  # type: ignore[assignment]
        return holder

    @cached_property
    def generators(self) -> list[Any]:
        """The random generators that the task holds, or whose global names its code uses."""
        return [value for _, value in reachable(self.as_module()) if isinstance(value, GENERATORS)]

    def units(self, rows: Rows) -> np.ndarray | None:
        """How many samples, such as tokens or frames, each of these rows holds. None means one each."""
        return None

    def prepare(self, batch: Batch, training: bool) -> Batch:
        """The batch as the model gets it, with the config's augmentation. It must keep the number of rows."""
        if self.crop is None:
            return batch
        return self.crop.on_batch(batch, batch.get("key") if training else None)

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """Call the model. The result is the `output` that the other methods get: by default, the logits."""
        output = call_model(model, batch, self.spec)
        logits = with_row_axis(self._logits(output), batch["x"].shape[0])
        return self.with_output_axis(logits)

    def with_output_axis(self, output: Any) -> Any:
        """One number for each row as rows × 1, since a built-in loss would broadcast it against the targets."""
        lacks_it = isinstance(output, Tensor) and output.dim() == 1 and not self.has_own_loss
        return output[:, None] if lacks_it else output

    def _logits(self, output: Any) -> Any:
        """The logits in a model's tuple or dict. A task with a loss of its own gets all of it."""
        if isinstance(output, Tensor) or self.has_own_loss:
            return output
        return next(iter(possible_logits(output, self.spec).values()))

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


def _is_from_this_package(definition: Any) -> bool:
    return definition.__module__.startswith("fl_experiments.")


def possible_logits(output: Any, spec: Spec) -> dict[Any, Tensor]:
    """The tensors in a model's tuple or dict that could be its logits, by name or position. There is at least one."""
    tensors = {name: part for name, part in _parts(output) if isinstance(part, Tensor)}
    if "logits" in tensors:
        return {"logits": tensors["logits"]}
    if len(tensors) == 1:
        return tensors
    if fitting := {name: part for name, part in tensors.items() if _has_outputs(part, spec)}:
        return fitting
    raise InputError(
        f"The model returns a {type(output).__name__} in which no tensor has the data's {spec.outputs} outputs. "
        "Return the logits alone, or in a dict under 'logits'."
    )


def _has_outputs(part: Tensor, spec: Spec) -> bool:
    if spec.target == "segmentation":  # two classes may have one logit
        channels = (1, 2) if spec.outputs == 2 else (spec.outputs,)
        return part.dim() == 4 and part.shape[1] in channels
    return part.shape[-1:] == (spec.outputs,)


def with_row_axis(output: Any, rows: int) -> Any:
    """The output with the axis of its rows, which a model's `squeeze()` drops from a batch of one row."""
    lacks_it = rows == 1 and isinstance(output, Tensor) and 1 not in output.shape
    return output[None] if lacks_it else output


def _parts(output: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a dict, a tuple, a named tuple or a dataclass, with their names or positions."""
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", range(len(output)))
        return zip(names, output, strict=True)
    if isinstance(output, Mapping):
        return output.items()
    return getattr(output, "__dict__", {}).items()
