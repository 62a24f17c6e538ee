"""An engine's side of the step: the pieces of a batch, a request's constants, and the `Learner`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.loss import LOSS, Loss
from fl_experiments.core.objective import Objective, Pass
from fl_experiments.core.requests import Fit, Fitted, PrivateSteps, Weights
from fl_experiments.core.transfer import to_device
from fl_experiments.data.rows import Batch
from fl_experiments.engines.row_gradients import RowGradients
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

# A gradient's norm counts as vanished or exploded beyond these. With a small loss, a tiny gradient is no fault.
VANISHED = 1e-6
EXPLODED = 1e4
SMALL_LOSS = 0.1

STEPS = "train/steps"
MetricSums = dict[str, tuple[Tensor, Tensor]]
"""The loss and other diagnostics by name, each as a numerator and a denominator for each client."""
RowsOfPiece = tuple[RowGradients, Loss, Tensor | None]
"""The gradient and the loss of each of some rows, and their `Piece.real`."""


@dataclass(frozen=True, eq=False)
class Piece:
    """What one forward pass takes: a batch, a micro-batch or a chunk of time."""

    batch: Batch
    """The first client's rows, then the second's, each padded to the same width."""
    real: Tensor | None = None
    """Clients × width; None without padding."""
    part: int = 0
    """Which of the step's micro-batches it belongs to. Recurrent state passes between pieces of the same part."""


@dataclass(frozen=True, eq=False)
class PrivacyConstants:
    """A request's `PrivateSteps` on the device, and each client's generator of noise."""

    clip: Tensor
    deviation: Tensor
    divisor: Tensor
    generators: np.ndarray


@dataclass(frozen=True, eq=False)
class ClientConstants:
    """A request's constants for each client, in the shapes of the model's tensors."""

    named: dict[str, Tensor]
    """The objective's numbers and tensors."""
    teachers: dict[str, dict[str, Tensor]]
    strength: Tensor | None
    anchor: list[Tensor]
    shift: list[Tensor]
    privacy: PrivacyConstants | None

    @classmethod
    def of(cls, context: TrainingContext, request: Fit) -> "ClientConstants":
        """Move a request's constants to the device, and split its flat vectors into tensors."""
        weights = context.layout.weights
        pulled = request.strength.any()
        objective = request.objective
        numbers = {name: on_device(context, values) for name, values in objective.numbers.items()}
        return cls(
            named=numbers | dict(objective.tensors),
            teachers={name: context.layout.named(teacher) for name, teacher in objective.teachers.items()},
            strength=on_device(context, request.strength) if pulled else None,
            anchor=weights.split(request.anchor) if pulled else [],
            shift=[] if request.shift is None else weights.split(request.shift),
            privacy=None if request.privacy is None else _privacy_constants(context, request.privacy, request.keys),
        )


def _privacy_constants(context: TrainingContext, steps: PrivateSteps, keys: np.ndarray) -> PrivacyConstants:
    clip, deviation, divisor = (on_device(context, values) for values in (steps.clip, steps.deviation, steps.divisor))
    generators = np.array([randomness.generator(key, "noise") for key in keys.tolist()], object)
    return PrivacyConstants(clip, deviation, divisor, generators)


def add_metric(metric_sums: MetricSums, name: str, numerator: Tensor, denominator: Tensor) -> None:
    """Add to both sums of a metric, or begin them."""
    if name in metric_sums:
        numerator = numerator + metric_sums[name][0]
        denominator = denominator + metric_sums[name][1]
    metric_sums[name] = numerator, denominator


def on_device(context: TrainingContext, values: np.ndarray) -> Tensor:
    """The values on the run's device, in its float type."""
    return to_device(values, context.device, context.dtype)


def by_client(values: Tensor, like: Tensor) -> Tensor:
    """One value for each client, shaped to broadcast over its part of `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


class GradientWatch:
    """Recurrent models fail quietly, so this checks every sixteenth gradient. It warns at most once."""

    steps = 0
    has_warned = False

    def check(self, learner: "Learner", totals: Tensor, denominators: Tensor) -> None:
        """Check each client's loss and gradient, before that is corrected and clipped."""
        self.steps += 1
        if self.has_warned or self.steps % 16 != 1:
            return
        gradients = learner.gradients(fill=False).values()
        if not gradients:
            return
        norms = torch.stack([each.reshape(len(each), -1).norm(dim=1) for each in gradients]).norm(dim=0)
        for norm, total, denominator in torch.stack([norms, totals, denominators.to(norms.dtype)], 1).tolist():
            if denominator and (warning := _gradient_warning(norm, total / denominator)):
                log.warning(warning)
                self.has_warned = True
                return


def _gradient_warning(norm: float, loss: float) -> str | None:
    if norm > EXPLODED:
        return f"The gradient explodes (norm {norm:.3g}). Try local.clip_norm=1 or a lower rate."
    if norm < VANISHED and loss > SMALL_LOSS:
        return f"The gradient vanishes (norm {norm:.3g}) at a loss of {loss:.3g}. Try a lower rate."
    return None


class Learner(ABC):
    """An engine's side of the step. All its tensors have a leading client axis."""

    context: TrainingContext
    clients: int
    constants: ClientConstants
    watch: GradientWatch
    variables: Mapping[str, Tensor] = MappingProxyType({})
    """The objective's variables, as leaves of autograd. `update` steps those that have a gradient."""
    pools_ranks = False
    """Whether other processes hold the rest of each batch."""
    observer: Callable[[Any, Piece], None] | None = None
    """In the loop engine, it is shown the output of each forward pass of the model that trains."""

    @property
    @abstractmethod
    def weights(self) -> Sequence[Tensor]:
        """The trainable tensors, to be changed in place."""

    @property
    @abstractmethod
    def buffers(self) -> Sequence[Tensor]:
        """The saved buffers, to be changed in place."""

    @abstractmethod
    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        """The model's output on flat rows, and with `features` also the input of its head."""

    @abstractmethod
    def gradients(self, fill: bool) -> dict[int, Tensor]:
        """By tensor number, to be changed in place. With `fill`, one that trains but was not reached gets zeros."""

    @abstractmethod
    def set_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        """Replace all gradients by copies of these, as far as their tensors train. Variables lose theirs."""

    @abstractmethod
    def trainable(self) -> list[int]:
        """The numbers of the tensors that train in this fit."""

    @abstractmethod
    def row_gradients(self, objective: Objective, pieces: Sequence[Piece]) -> Iterator[RowsOfPiece]:
        """For DP-SGD: the gradient of each row's loss, for some rows at a time. No row may act on another's."""

    @abstractmethod
    def update(self, live: Tensor | None) -> None:
        """Step the optimizer, for all clients or the live ones, and clear the gradients."""

    @abstractmethod
    def mark_draws(self) -> Callable[[], object]:
        """A function that takes the model's random draws, such as dropout's, back to where they stand now."""

    def view(self, piece: Piece) -> Pass:
        """The piece as an objective's loss sees it."""
        run = partial(self._run, piece)
        named = {**self.constants.named, **self.variables}
        return Pass(self.context.task, piece.batch, run, self.clients, piece.real, named)

    def _run(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        if features and self.context.layout.head_layer is None:
            raise InputError("Features are the input of the last linear layer, and this model has none. Add one.")
        with self.context.autocast():
            return self.context.full_precision(self.forward(piece, batch, teacher, features))

    def save_state(self) -> Any:
        """A copy of what a forward pass changes."""
        return [buffer.clone() for buffer in self.buffers]

    def load_state(self, state: Any) -> None:
        """Go back to what `save_state` gave."""
        assign(self.buffers, state)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """A context for the forward and backward pass of a piece."""
        return nullcontext()

    def pooled(self, tensors: list[Tensor]) -> list[Tensor]:
        """Sums over the whole batch, given those over this process's part of it."""
        return tensors


@torch.no_grad()
def assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy the values into the tensors."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


class StepSums:
    """Adds up the steps' metric sums by client. It adds in bulk, since small additions would slow every step."""

    def __init__(self, context: TrainingContext, clients: int, under_vmap: bool) -> None:
        """`under_vmap` says whether the steps may run the model, or a layer of it, through `vmap`."""
        self.context = context
        self.under_vmap = under_vmap
        self.sums: dict[str, Tensor] = {LOSS: torch.zeros(clients, 2, dtype=context.dtype, device=context.device)}

    def add(self, clients: slice, steps: Iterable[MetricSums]) -> None:
        """Run the steps, and credit them to these clients."""
        remaining = iter(steps)
        with self.context.training(self.under_vmap):
            while group := list(islice(remaining, 64)):
                self._credit(clients, group)

    def _credit(self, clients: slice, steps: list[MetricSums]) -> None:
        for name in {name: None for metric_sums in steps for name in metric_sums}:
            if name not in self.sums:
                self.sums[name] = torch.zeros_like(self.sums[LOSS])
            pairs = [metric_sums[name] for metric_sums in steps if name in metric_sums]
            sides = pairs[0] if len(pairs) == 1 else [torch.stack(side).sum(0) for side in zip(*pairs, strict=True)]
            self.sums[name][clients].add_(torch.stack(sides, 1))

    def fitted(self, weights: Weights, buffers: Tensor, steps: np.ndarray, samples: np.ndarray) -> Fitted:
        """The fit's result. `steps` are the planned ones, which count unless the steps have counted themselves."""
        taken = self.sums.pop(STEPS)[:, 0] if STEPS in self.sums else on_device(self.context, steps)
        return Fitted(weights, buffers, taken, samples, self.sums)
