"""torch's losses, row by row. Models give logits, and each loss takes from them the form that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.data.dataset import Spec, Target
from fl_experiments.errors import InputError

NO_INDEX = -100
FEW_CLASSES = 16
"""torch's CPU softmax is vectorised along the last axis. With fewer classes, it is faster to put the rows there."""


@dataclass(kw_only=True)
class Criterion:
    """A loss, row by row. The sum of the rows' losses over the sum of their denominators is torch's mean."""

    name: ClassVar[str]
    fits: ClassVar[tuple[Target, ...]]
    reduction: str

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and what the row counts in the mean."""
        raise NotImplementedError

    @property
    def may_ignore_rows(self) -> bool:
        """Whether a row's denominator can be 0."""
        return False

    def bind(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> "Criterion":
        """Check the loss against the data, and put its weights where the model is."""
        if spec.target not in self.fits:
            fitting = [loss.name for loss in _ALL if spec.target in loss.fits]
            raise InputError(f"loss={self.name} does not fit {spec.target} targets. Choose from: {', '.join(fitting)}.")
        if self.reduction not in ("mean", "batchmean", "sum"):
            raise InputError(f"loss.reduction={self.reduction} gives no single number to minimise. Use mean or sum.")
        if spec.target == "segmentation" and getattr(self, "ignore_index", NO_INDEX) != NO_INDEX:
            raise InputError("loss.ignore_index does not apply to masks. Name the value in data.ignore instead.")
        self.target_kind = spec.target
        self.tensors: dict[str, Tensor] = {}
        for name in ("weight", "pos_weight"):
            values = getattr(self, name, None)
            if values is None:
                continue
            if len(values) != spec.outputs:
                raise InputError(f"loss.{name} has {len(values)} values. Give one for each of {spec.outputs} outputs.")
            self.tensors[name] = torch.tensor(values, device=device, dtype=dtype)
        return self


def _one_hot(logits: Tensor, target: Tensor) -> Tensor:
    """Class labels as one-hot rows; other targets as they are."""
    if target.is_floating_point():
        return target
    return torch.zeros_like(logits).scatter_(1, target[:, None], 1)


def _per_element(losses: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' losses and denominators for a loss whose mean is over all outputs of all rows."""
    return losses.sum(1), losses.new_full((len(losses),), losses.shape[1])


@dataclass(kw_only=True)
class Nll(Criterion):
    """The negative log-likelihood. It normalises first, so a model may give logits or log-probabilities."""

    name = "nll"
    fits = ("class", "tokens", "segmentation")
    weight: Sequence[float] | None
    ignore_index: int

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.tensors.get("weight")
        options = {"weight": weight, "ignore_index": self.ignore_index, "reduction": "none"}
        if logits.shape[1] < FEW_CLASSES and len(logits) > 256 and logits.is_cpu:
            losses = self._losses(logits.T[None], target[None], **options)[0]
        else:
            losses = self._losses(logits, target, **options)
        counted = target != self.ignore_index
        if weight is None:
            return losses, counted.to(losses.dtype)
        return losses, weight[target.where(counted, 0)] * counted

    def _losses(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        return F.nll_loss(logits.log_softmax(1), target, **options)

    @property
    def may_ignore_rows(self) -> bool:
        return self.ignore_index != NO_INDEX or 0 in (self.weight or ())


@dataclass(kw_only=True)
class CrossEntropy(Nll):
    """The negative log-likelihood, with optional label smoothing."""

    name = "cross_entropy"
    label_smoothing: float

    def _losses(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        return F.cross_entropy(logits, target, label_smoothing=self.label_smoothing, **options)


@dataclass(kw_only=True)
class Kl(Criterion):
    """The KL divergence, averaged over rows as by torch's `batchmean`. torch's `mean` would divide by the classes."""

    name = "kl"
    fits = ("class",)

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        losses = F.kl_div(logits.log_softmax(1), _one_hot(logits, target), reduction="none").sum(1)
        return losses, torch.ones_like(losses)


@dataclass(kw_only=True)
class Bce(Criterion):
    """Binary cross entropy of each output's sigmoid."""

    name = "bce"
    fits = ("class", "multilabel")
    weight: Sequence[float] | None

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        # torch raises on NaN here, which would stop a whole block for one client. The NaN is put back afterwards.
        probabilities = logits.sigmoid()
        weight = self.tensors.get("weight")
        without_nan = probabilities.nan_to_num(0.5)
        losses = F.binary_cross_entropy(without_nan, _one_hot(logits, target), weight, reduction="none")
        return _per_element(losses + 0 * probabilities)


@dataclass(kw_only=True)
class BceWithLogits(Bce):
    """Binary cross entropy in its numerically stable form, with an optional weight on the positives."""

    name = "bce_with_logits"
    pos_weight: Sequence[float] | None

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.tensors.get("weight")
        pos_weight = self.tensors.get("pos_weight")
        target = _one_hot(logits, target)
        losses = F.binary_cross_entropy_with_logits(logits, target, weight, pos_weight=pos_weight, reduction="none")
        return _per_element(losses)


@dataclass(kw_only=True)
class Mse(Criterion):
    """The squared error. For classes and label sets, it compares the probabilities with a target of ones and zeros."""

    name = "mse"
    fits = ("regression", "class", "multilabel")

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return _per_element(self._errors(logits, target).square())

    def _errors(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.target_kind == "regression":
            return logits - target
        probabilities = logits.softmax(1) if self.target_kind == "class" else logits.sigmoid()
        return probabilities - _one_hot(logits, target)


@dataclass(kw_only=True)
class L1(Mse):
    """The absolute error, of the same values that `Mse` compares."""

    name = "l1"

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return _per_element(self._errors(logits, target).abs())


@dataclass(kw_only=True)
class Dice(Criterion):
    """One minus each image's soft Dice score, so that no row's loss depends on its batch.

    Both sides of the ratio get one more pixel, so a class that is rightly absent scores 1.
    """

    name = "dice"
    fits = ("segmentation",)
    cross_entropy: float

    def __call__(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        counted = (target != NO_INDEX).flatten(1)[:, None]
        truth = target.flatten(1)[:, None] == torch.arange(logits.shape[1], device=target.device)[:, None]
        log_probabilities = logits.flatten(2).log_softmax(1)
        probabilities = log_probabilities.exp() * counted
        scores = (2 * (probabilities * truth).sum(2) + 1) / (probabilities.sum(2) + truth.sum(2) + 1)
        pixels = counted.sum((1, 2))
        losses = 1 - scores[:, 1:].mean(1)
        if self.cross_entropy:
            losses = losses - self.cross_entropy * (log_probabilities * truth).sum((1, 2)) / pixels.clamp(min=1)
        return losses, (pixels > 0).to(losses.dtype)


@dataclass(kw_only=True)
class Auto(Criterion):
    """Cross entropy for classes and tokens, and with Dice for masks; BCE for multi-label data; MSE for regression."""

    weight: Sequence[float] | None
    pos_weight: Sequence[float] | None
    ignore_index: int | None
    label_smoothing: float | None

    def bind(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> Criterion:
        chosen = next(loss for loss in _ALL if spec.target in loss.fits)
        given = {key: value for key, value in vars(self).items() if value is not None}
        takes = {field.name for field in fields(chosen)}
        if unfit := given.keys() - takes:
            raise InputError(f"This data takes loss={chosen.name}, which has no loss.{min(unfit)}. Remove that key.")
        defaults = {"ignore_index": NO_INDEX, "label_smoothing": 0.0, "cross_entropy": 1.0}
        settings: dict[str, Any] = vars(self) | defaults | given
        criterion = chosen(**{key: settings[key] for key in takes})
        return criterion.bind(spec, device, dtype)


_ALL: tuple[type[Criterion], ...] = (Dice, CrossEntropy, BceWithLogits, Mse, Nll, Kl, Bce, L1)
"""`loss=auto` takes the first that fits the data."""
