"""The one optimizer step: accumulate over pieces, normalise, correct, clip, update.

It works on a block of clients. The loop engine and centralized training hand it a block of one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.plan import Work
from fl_experiments.core.requests import LOSS, Fit, Objective
from fl_experiments.data.rows import Batch
from fl_experiments.tasks.context import TrainingContext

STEPS = "train/steps"
GRADIENT_MEAN, GRADIENT_SQUARE = "gradient/mean", "gradient/square"
Shares = dict[str, tuple[Tensor, Tensor]]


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
class ClientConstants:
    """A request's constants for each client, in the shapes of the model's tensors."""

    numbers: dict[str, Tensor]
    teachers: dict[str, dict[str, Tensor]]
    strength: Tensor | None
    anchor: list[Tensor]
    shift: list[Tensor]

    @classmethod
    def of(cls, context: TrainingContext, request: Fit) -> "ClientConstants":
        weights, pulled = context.layout.weights, request.strength.any()
        return cls(
            {name: on_device(context, values) for name, values in request.objective.numbers.items()},
            {name: context.layout.named(teacher) for name, teacher in request.objective.teachers.items()},
            on_device(context, request.strength) if pulled else None,
            weights.split(request.anchor) if pulled else [],
            [] if request.shift is None else weights.split(request.shift),
        )


def on_device(context: TrainingContext, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(context.device, context.dtype)


def by_client(values: Tensor, like: Tensor) -> Tensor:
    """One value for each client, shaped to broadcast over its part of `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


class Learner(ABC):
    """An engine's side of the step. All its tensors have a leading client axis."""

    context: TrainingContext
    clients: int
    constants: ClientConstants
    weights: Sequence[Tensor]
    buffers: Sequence[Tensor]
    pools_ranks = False

    @abstractmethod
    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        """The model's output on flat rows, and with `features` also the input of its last linear layer."""

    @abstractmethod
    def gradients(self, fill: bool) -> dict[int, Tensor]:
        """By tensor number, to be changed in place. With `fill`, a tensor that the loss did not reach gets zeros."""

    @abstractmethod
    def update(self, live: Tensor | None) -> None:
        """Step the optimizer, for all clients or the live ones, and clear the gradients."""

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def pooled(self, denominator: Tensor) -> Tensor:
        return denominator

    def inspect(self, total: Tensor, denominator: Tensor, divided: bool) -> None:  # noqa: B027
        """Look at the loss and at the gradients, before they are corrected and clipped."""


class Pass:
    """What an objective sees of a piece: the rows of all its clients as one ordinary batch."""

    def __init__(self, learner: Learner, piece: Piece) -> None:
        self._learner, self._piece = learner, piece
        self.task, self.batch = learner.context.task, piece.batch

    def forward(self, x: Tensor | None = None, features: bool = False) -> Any:
        """The training model's output for the batch, or for another view of its rows."""
        return self._run(None, x, features)

    @torch.no_grad()
    def teacher(self, name: str, x: Tensor | None = None, features: bool = False) -> Any:
        """The same for one of the objective's frozen models, in eval mode."""
        return self._run(name, x, features)

    def _run(self, teacher: str | None, x: Tensor | None, features: bool) -> Any:
        context, batch = self._learner.context, self.batch if x is None else self.batch | {"x": x}
        with context.autocast():
            return context.full_precision(self._learner.forward(self._piece, batch, teacher, features))

    def number(self, name: str) -> Tensor:
        """One of the objective's numbers, for each row."""
        return self._by_row(self._learner.constants.numbers[name])

    def client_total(self, values: Tensor) -> Tensor:
        """For each row, the sum of `values` over its client's rows."""
        return self._by_row(self.sum_by_client(values))

    def sum_by_client(self, values: Tensor) -> Tensor:
        values = values.view(self._learner.clients, -1)
        return (values if self._piece.real is None else values.where(self._piece.real, 0)).sum(1)

    def _by_row(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(len(self.batch["x"]) // self._learner.clients)


def step(learner: Learner, objective: Objective, work: Work, pieces: Sequence[Piece]) -> Shares:
    context, constants = learner.context, learner.constants
    may_skip = objective.may_skip or context.task.may_skip
    averaged = context.task.criterion.reduction != "sum"
    at_once = averaged and len(pieces) == 1 and not learner.pools_ranks  # dividing the loss spares a pass
    buffers_before = [buffer.clone() for buffer in learner.buffers] if may_skip else []

    shares: Shares = {}
    for piece in pieces:
        view = Pass(learner, piece)
        with learner.accumulating(last=piece is pieces[-1]):
            loss = objective.loss(view)
            total, denominator = view.sum_by_client(loss.total), view.sum_by_client(loss.denominator)
            divisor = denominator.where(denominator > 0, 1) if may_skip else denominator
            total.backward(divisor.reciprocal().to(total.dtype) if at_once else torch.ones_like(total))
        found = {LOSS: (total.detach(), denominator)}
        for name, (top, bottom) in loss.shares.items():
            found[name] = view.sum_by_client(top.detach()), view.sum_by_client(bottom)
        shares = {n: (t + shares[n][0], b + shares[n][1]) for n, (t, b) in found.items()} if shares else found

    denominator = learner.pooled(shares[LOSS][1])
    learner.inspect(*shares[LOSS], divided=at_once)
    live = denominator > 0 if may_skip else None
    corrected = bool(constants.anchor or constants.shift)
    late_division = averaged and not at_once
    if (
        late_division
        or corrected
        or work.clip_norm
        or work.clip_value
        or context.gradient_statistics
        or context.layer_norms
    ):
        with torch.no_grad():
            gradients = learner.gradients(fill=corrected)
            if late_division:
                for gradient in gradients.values():
                    gradient.div_(by_client(denominator.where(denominator > 0, 1), gradient))
            _correct(gradients, learner.weights, constants)
            _clip(list(gradients.values()), work)
            for name, (top, bottom) in _statistics(context, gradients).items():
                shares[name] = (top, bottom) if live is None else (top * live, bottom * live)
    learner.update(live)
    if live is not None:
        restore_idle(learner.buffers, buffers_before, live)
        shares[STEPS] = live, torch.ones_like(live)
    return shares


def _correct(gradients: Mapping[int, Tensor], weights: Sequence[Tensor], constants: ClientConstants) -> None:
    for number, gradient in gradients.items():
        if constants.strength is not None:
            strength = by_client(constants.strength[:, number], gradient)
            gradient.addcmul_(weights[number] - constants.anchor[number], strength)
        if constants.shift:
            gradient.add_(constants.shift[number])


def _norms(gradients: Sequence[Tensor]) -> Tensor:
    """Tensors × clients."""
    return torch.stack([torch.linalg.vector_norm(gradient.reshape(len(gradient), -1), dim=1) for gradient in gradients])


def _clip(gradients: Sequence[Tensor], work: Work) -> None:
    if work.clip_norm:
        factor = (work.clip_norm / (_norms(gradients).norm(dim=0) + 1e-6)).clamp(max=1)  # as torch's clip_grad_norm_
        for gradient in gradients:
            gradient.mul_(by_client(factor, gradient))
    if work.clip_value:
        for gradient in gradients:
            gradient.clamp_(-work.clip_value, work.clip_value)


def _statistics(context: TrainingContext, gradients: Mapping[int, Tensor]) -> Shares:
    shares: Shares = {}
    if context.gradient_statistics or context.layer_norms:
        norms = _norms(list(gradients.values()))
        one = torch.ones_like(norms[0])
    if context.gradient_statistics:
        sums = torch.stack([gradient.reshape(len(gradient), -1).sum(1) for gradient in gradients.values()])
        count = one * context.layout.weights.size
        shares = {GRADIENT_MEAN: (sums.sum(0), count), GRADIENT_SQUARE: (norms.square().sum(0), count)}
    if context.layer_norms:
        names = context.layout.weights.names
        shares |= {
            f"layer_gradient/{names[number]}": (norm, one) for number, norm in zip(gradients, norms, strict=True)
        }
    return shares


@torch.no_grad()
def restore_idle(tensors: Sequence[Tensor], before: Sequence[Tensor], live: Tensor) -> None:
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(by_client(live, tensor), tensor, old, out=tensor)
