"""Classification, multi-label classification, regression and forecasting."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.loss import Columns
from fl_experiments.data.rows import Batch
from fl_experiments.data.windows import UNIT
from fl_experiments.tasks.losses import NO_INDEX
from fl_experiments.tasks.metrics import area_under_roc, class_scores, macro_f1, mean_average_precision
from fl_experiments.tasks.task import Task

MOST_CLASSES_FOR_AUC = 1_000
"""AUC needs every row's probability of every class at once."""


class Classification(Task):
    """The task for class labels. It gives accuracy, balanced accuracy, macro F1 and AUC.

    With more than five classes it adds top-5 accuracy, and on sequences mAP.
    """

    directions = dict.fromkeys(
        ("top5_accuracy", "balanced_accuracy", "macro_f1", "auc", "map", "map_interpolated"), "max"
    )

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        label = batch["y"]
        predicted = output.argmax(1)
        judged = label != getattr(self.criterion, "ignore_index", NO_INDEX)
        columns = {
            "correct": (predicted == label) & judged,
            "judged": judged,
            "label": torch.where(judged, label, -1),
            "predicted": predicted,
        }
        if self.spec.outputs > 5:
            columns["in_top5"] = _rank(output, label.where(judged, 0)) < 5
        if self.spec.sequential:
            columns["scores"] = output[:, : self.spec.outputs].softmax(1)
        elif self.spec.outputs <= MOST_CLASSES_FOR_AUC:
            columns["class_probabilities"] = output[:, : self.spec.outputs].softmax(1)
        return columns

    def metrics(self, columns: Columns) -> dict[str, float]:
        judged = columns["label"].numpy() >= 0
        if not judged.any():
            return {}
        counted = slice(None) if judged.all() else judged  # a slice copies nothing
        label = columns["label"].numpy()[counted]
        results = class_scores(label, columns["predicted"].numpy()[counted])
        if "in_top5" in columns:
            results["top5_accuracy"] = float(columns["in_top5"].numpy()[counted].mean())
        probabilities = columns.get("class_probabilities", columns.get("scores"))
        if probabilities is None:
            return results
        positive = (np.arange(self.spec.outputs)[:, None] == label).T
        if "scores" in columns:
            results |= mean_average_precision(positive, columns["scores"].numpy()[counted])
        ranked = slice(1, None) if self.spec.outputs == 2 else slice(None)  # two classes have one curve
        return results | area_under_roc(positive[:, ranked], probabilities.numpy()[counted][:, ranked])


def _rank(scores: Tensor, label: Tensor) -> Tensor:
    """How many classes come before the label. As in scikit-learn, the later class wins a tie. A NaN never helps."""
    label_score = scores.gather(1, label[:, None])
    is_later = torch.arange(scores.shape[1], device=scores.device) > label[:, None]
    is_not_ahead = torch.where(is_later, scores < label_score, scores <= label_score)
    return scores.shape[1] - is_not_ahead.sum(1)


class MultiLabel(Task):
    """Accuracy over all labels, macro F1, mAP and AUC."""

    directions = dict.fromkeys(("macro_f1", "auc", "map", "map_interpolated"), "max")

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        positive = batch["y"] > 0.5
        right = (output > 0) == positive
        return {
            "correct": right.sum(1),
            "judged": torch.ones_like(right).sum(1),
            "positive": positive,
            "scores": output,
        }

    def metrics(self, columns: Columns) -> dict[str, float]:
        positive = columns["positive"].numpy()
        scores = columns["scores"].numpy()
        predicted = scores > 0
        f1 = macro_f1((positive & predicted).sum(0), positive.sum(0), predicted.sum(0))
        return f1 | mean_average_precision(positive, scores) | area_under_roc(positive, scores)


class Regression(Task):
    """RMSE and MAE in the file's units, and R² averaged over the targets."""

    directions: ClassVar[dict[str, str]] = {"rmse": "min", "mae": "min", "r2": "max"}

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        return {"error": output - batch["y"], "target": batch["y"]}

    def metrics(self, columns: Columns) -> dict[str, float]:
        error = columns["error"].double().numpy()
        variance = columns["target"].double().numpy().var(0)
        in_units = error * np.array(self.spec.target_scale or 1.0)
        results = {"rmse": float(np.sqrt((in_units**2).mean())), "mae": float(np.abs(in_units).mean())}
        if variance.all():
            results["r2"] = float((1 - (error**2).mean(0) / variance).mean())
        return results


class Forecast(Task):
    """RMSE and MAE in the data's units, and beside them those of repeating each window's last value."""

    directions = dict.fromkeys(("rmse", "mae", "naive_rmse", "naive_mae"), "min")

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        columns = {}
        for kind, error in (("", output - batch["y"]), ("naive_", batch["y"])):  # y is the change from the last value
            in_units = error * batch[UNIT]
            columns[f"{kind}error_norm"] = torch.linalg.vector_norm(in_units, dim=1)
            columns[f"{kind}absolute_error"] = in_units.abs().mean(1)
        return columns

    def metrics(self, columns: Columns) -> dict[str, float]:
        results = {}
        for kind in ("", "naive_"):
            squares = columns[f"{kind}error_norm"].double().square()
            results[f"{kind}rmse"] = float((squares.mean() / self.spec.outputs).sqrt())
            results[f"{kind}mae"] = float(columns[f"{kind}absolute_error"].double().mean())
        return results
