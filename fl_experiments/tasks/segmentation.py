"""A class for each pixel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.loss import Columns, Loss
from fl_experiments.data.masks import IGNORED
from fl_experiments.data.rows import Batch
from fl_experiments.errors import InputError
from fl_experiments.tasks.losses import Dice
from fl_experiments.tasks.task import Task


class Segmentation(Task):
    """The task for masks. The model gives rows × classes × height × width, or for two classes one logit a pixel."""

    directions = dict.fromkeys(("dice", "image_dice", "mean_iou", "pixel_accuracy"), "max")

    @property
    def may_skip(self) -> bool:
        return True  # a crop may hold only ignored pixels

    def prepare(self, batch: Batch, training: bool) -> Batch:
        if self.crop is None or "y" not in batch:
            return super().prepare(batch, training)
        # Augmentation pads with 0, so the labels are shifted to make that the ignored value.
        augmented = super().prepare(batch | {"y": batch["y"] - IGNORED}, training)
        return augmented | {"y": augmented["y"] + IGNORED}

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        output = super().forward(model, batch)
        if not isinstance(output, Tensor) or self.has_own_loss:
            return output
        rows, _, *sides = batch["x"].shape
        if self.spec.outputs == 2 and output.shape in ((rows, 1, *sides), (rows, *sides)):
            logit = output.reshape(rows, 1, *sides)
            return torch.cat([torch.zeros_like(logit), logit], 1)
        if output.shape != (rows, self.spec.outputs, *sides):
            raise InputError(
                f"The model's output has the shape {list(output.shape)}, but these masks need rows × "
                f"{self.spec.outputs} classes × {sides[0]} × {sides[1]}. Use model=unet, or let your model return that."
            )
        return output

    def loss(self, output: Tensor, batch: Batch) -> Loss:
        if isinstance(self.criterion, Dice):
            return Loss(*self.criterion(output, batch["y"]))
        by_pixel = self.criterion(output.movedim(1, -1).flatten(0, 2), batch["y"].flatten())
        total, denominator = (side.view(len(output), -1).sum(1) for side in by_pixel)
        return Loss(total, denominator)

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        label = batch["y"].flatten(1)
        predicted = output.argmax(1).flatten(1)
        judged = label != IGNORED

        def count(classes: Tensor, among: Tensor) -> Tensor:
            """For each image and class, its pixels among the marked ones."""
            counts = label.new_zeros(len(label), self.spec.outputs)
            return counts.scatter_add_(1, classes.clamp(min=0), among.long())

        hits = count(label, label == predicted)
        return {"hits": hits, "labelled_pixels": count(label, judged), "predicted_pixels": count(predicted, judged)}

    def metrics(self, columns: Columns) -> dict[str, float]:
        hits = columns["hits"].numpy()
        labelled = columns["labelled_pixels"].numpy()
        both = labelled + columns["predicted_pixels"].numpy()
        if not labelled.any():
            return {}
        scores = {
            "mean_iou": _mean_ratio(hits.sum(0), (both - hits).sum(0)),
            "pixel_accuracy": hits.sum() / labelled.sum(),
        }
        has_object = labelled[:, 1:].any(1)  # class 0 is the background
        if has_object.any():
            scores["dice"] = _mean_ratio(2 * hits.sum(0)[1:], both.sum(0)[1:])
            scores["image_dice"] = _mean_ratio(2 * hits[has_object, 1:], both[has_object, 1:]).mean()
        return {name: float(value) for name, value in scores.items()}


def _mean_ratio(numerator: np.ndarray, denominator: np.ndarray) -> Any:
    """The mean along the last axis, over the classes that are labelled or predicted."""
    return (numerator / denominator.clip(min=1)).sum(-1) / (denominator > 0).sum(-1)
