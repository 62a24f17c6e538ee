"""Any task, applied to the steps of padded sequences."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.core.loss import Columns, Loss
from fl_experiments.core.requests import CLIENT
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError
from fl_experiments.models.accelerated import LengthsOnHost
from fl_experiments.tasks.task import Task, with_row_axis

LAST = "last_step/"
"""The prefix of the columns and metrics that look only at each sequence's last step."""
STEPS = "scored_steps"
"""The measured column with each row's number of scored steps. Most other columns have an entry for each such step."""
_BY_ROW = {STEPS, CLIENT, "correct", "judged", "queries", "loss", "denominator", "row"}


class Sequences(Task):
    """Scores each real step, or the last one where a sequence has one label or the model gives one output.

    Batches are rows × time × ..., with `length`. A chunk of a longer sequence has `ends`, which says whether the
    sequence ends in it. The model gets `lengths` and `state` if its `forward` takes them.
    """

    def __init__(self, step_task: Task, model: nn.Module, permute: Sequence[int] | None = None) -> None:
        super().__init__(step_task.spec, step_task.criterion, step_task.auxiliary_weights, step_task.crop)
        self.step_task = step_task
        self.directions = {  # type: ignore[misc]
            prefix + name: direction for name, direction in step_task.directions.items() for prefix in ("", LAST)
        }
        axes = list(range(2 + len(self.spec.shape)))
        usual_order = axes if getattr(model, "batch_first", False) else [1, 0, *axes[2:]]
        self.permute = list(permute or usual_order)
        if sorted(self.permute) != axes:
            raise InputError(f"task.permute must be an order of the axes {axes} (batch, time, and those of a step).")
        parameters = arguments_of(model)
        self.takes_lengths = "lengths" in parameters
        self.may_pack = self.takes_lengths and any(isinstance(layer, nn.RNNBase) for layer in model.modules())
        self.recurrent = "state" in parameters
        self.labels_per_step = self.spec.labels_per_step
        self.time_columns: tuple[str, ...] = ("x", "y") if self.labels_per_step else ("x",)

    @property
    def may_skip(self) -> bool:
        return super().may_skip or not self.labels_per_step

    @property
    def is_built_in(self) -> bool:
        return super().is_built_in and self.step_task.is_built_in

    def units(self, rows: Rows) -> np.ndarray | None:
        return rows.lengths

    def forward(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        return self.advance(model, batch, None)[0]

    def advance(self, model: Callable[..., Any], batch: Batch, state: Any) -> tuple[Tensor, Any]:
        """The output as rows × time × outputs (or rows × outputs), and the model's state after the batch."""
        extras = {"lengths": batch["length"]} if self.takes_lengths else {}
        x = batch["x"].permute(self.permute)
        with LengthsOnHost() if self.may_pack and not x.is_cpu else nullcontext():
            if self.recurrent:
                output, state = model(x, **extras, state=state)
            else:
                output = model(x, **extras)
                state = None
        output = self._logits(output)
        is_time_first = self.permute.index(1) < self.permute.index(0)
        if output.dim() == 3 and is_time_first:
            output = output.transpose(0, 1)
        return with_row_axis(output, batch["x"].shape[0]), state

    def counted_steps(self, output: Tensor, batch: Batch) -> Tensor:
        """For data with a label at each step, a rows × time mask of the steps that are scored: all but the padding."""
        return torch.arange(output.shape[1], device=output.device) < batch["length"][:, None]

    def scored(self, output: Tensor, batch: Batch) -> tuple[Tensor, Batch, Tensor]:
        """The scored outputs and their labels as a batch without a time axis, and a rows × time mask of them."""
        length = batch["length"]
        label = batch["y"]
        if output.dim() == 3 and self.labels_per_step:
            return select_steps(output, label, self.counted_steps(output, batch))
        last = torch.arange(len(length), device=length.device), length - 1
        if output.dim() == 3:
            output = output[last]
        if self.labels_per_step:
            label = label[last]
        ends = batch.get("ends", length > 0)
        return select_steps(output[:, None], label[:, None], ends[:, None])

    def loss(self, output: Tensor, batch: Batch) -> Loss:
        outputs, labels, mask = self.scored(output, batch)
        loss = self.step_task.loss(outputs, labels)
        return Loss(sum_by_row(loss.total, mask), sum_by_row(loss.denominator, mask))

    def auxiliary(self, name: str, output: Tensor, batch: Batch) -> Tensor:
        outputs, labels, mask = self.scored(output, batch)
        return sum_by_row(self.step_task.auxiliary(name, outputs, labels), mask) / mask.sum(1).clamp(min=1)

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        outputs, labels, mask = self.scored(output, batch)
        columns = self.step_task.measure(outputs, labels)
        for name in columns.keys() & {"correct", "judged"}:
            columns[name] = sum_by_row(columns[name].long(), mask)
        if output.dim() == 3 and self.labels_per_step and "ends" not in batch:
            last = mask.sum(1).cumsum(0) - 1
            at_end = self.step_task.measure(outputs[last], {"y": labels["y"][last]})
            columns |= {LAST + name: column for name, column in at_end.items()}
        return columns | {STEPS: mask.sum(1)}

    def metrics(self, columns: Columns) -> dict[str, float]:
        scores = self.step_task.metrics(columns)
        at_end = {name.removeprefix(LAST): column for name, column in columns.items() if name.startswith(LAST)}
        if at_end:
            scores |= {LAST + name: score for name, score in self.step_task.metrics(at_end).items()}
        return scores


def arguments_of(model: nn.Module) -> list[str]:
    """The names that the model's `forward` takes. TorchScript has a schema in place of a signature."""
    if schema := getattr(model.forward, "schema", None):
        return [argument.name for argument in schema.arguments]
    return list(inspect.signature(model.forward).parameters)


def is_by_row(name: str) -> bool:
    """Whether a measured column of sequences is known to have an entry for each row, not for each scored step."""
    return name.startswith((LAST, "answer/")) or name in _BY_ROW


def select_steps(output: Tensor, label: Tensor, mask: Tensor) -> tuple[Tensor, Batch, Tensor]:
    """The outputs and labels at the steps that a rows × time mask marks, in the form that `Sequences.scored` gives."""
    # Indexing with the mask would be a host-device sync at each use, and in the backward pass too.
    positions = mask.flatten().nonzero()[:, 0]
    output = output.flatten(0, 1).index_select(0, positions)
    label = label.flatten(0, 1).index_select(0, positions)
    return output, {"y": label}, mask


def sum_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Sum values that stand at the marked places of a rows × time mask, for each row."""
    if values.is_cpu:  # on a device, the gradient of masked_scatter is a host-device sync
        return values.new_zeros(mask.shape).masked_scatter(mask, values).sum(1)
    number = mask.flatten().cumsum(0) * mask.flatten()  # from 1, and 0 where the mask marks nothing
    return torch.cat([values.new_zeros(1), values]).index_select(0, number).view(mask.shape).sum(1)
