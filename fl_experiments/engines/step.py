"""The one optimizer step: accumulate over pieces, normalise, correct, clip, update.

It works on a block of clients. The loop engine and centralized training hand it a block of one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.objective import Objective, Pass, Step
from fl_experiments.core.plan import Work
from fl_experiments.core.requests import GRADIENT_MEAN, GRADIENT_SQUARE, LOSS, Fit
from fl_experiments.core.transfer import uploaded
from fl_experiments.data.rows import Batch
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext

STEPS = "train/steps"
Shares = dict[str, tuple[Tensor, Tensor]]
"""The loss and other diagnostics by name, each as a numerator and a denominator for each client."""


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

    named: dict[str, Tensor]
    """The objective's numbers and tensors."""
    teachers: dict[str, dict[str, Tensor]]
    strength: Tensor | None
    anchor: list[Tensor]
    shift: list[Tensor]

    @classmethod
    def of(cls, context: TrainingContext, request: Fit) -> "ClientConstants":
        weights, pulled = context.layout.weights, request.strength.any()
        return cls(
            {name: on_device(context, values) for name, values in request.objective.numbers.items()}
            | dict(request.objective.tensors),
            {name: context.layout.named(teacher) for name, teacher in request.objective.teachers.items()},
            on_device(context, request.strength) if pulled else None,
            weights.split(request.anchor) if pulled else [],
            [] if request.shift is None else weights.split(request.shift),
        )


def on_device(context: TrainingContext, values: np.ndarray) -> Tensor:
    return uploaded(values, context.device, context.dtype)


def by_client(values: Tensor, like: Tensor) -> Tensor:
    """One value for each client, shaped to broadcast over its part of `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


class Learner(ABC):
    """An engine's side of the step. All its tensors have a leading client axis."""

    context: TrainingContext
    clients: int
    constants: ClientConstants
    variables: Mapping[str, Tensor] = MappingProxyType({})
    """The objective's variables, as leaves of autograd. `update` steps those that have a gradient."""
    pools_ranks = False
    """Whether other processes hold the rest of each batch."""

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
    def update(self, live: Tensor | None) -> None:
        """Step the optimizer, for all clients or the live ones, and clear the gradients."""

    @abstractmethod
    def mark_draws(self) -> Callable[[], object]:
        """A function that takes the model's random draws, such as dropout's, back to where they stand now."""

    def save_state(self) -> Any:
        """A copy of what a forward pass changes."""
        return [buffer.clone() for buffer in self.buffers]

    def load_state(self, state: Any) -> None:
        _assign(self.buffers, state)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """A context for the forward and backward pass of a piece."""
        return nullcontext()

    def pooled(self, denominator: Tensor) -> Tensor:
        """The denominator of the whole batch, given that of this process's part."""
        return denominator

    def inspect(self, total: Tensor, denominator: Tensor) -> None:  # noqa: B027
        """Look at the loss and at the gradients, before they are corrected and clipped."""


def step(learner: Learner, request: Fit, pieces: Sequence[Piece]) -> Shares:
    """Take one step of the request on these pieces of a batch, and give its loss and diagnostics for each client."""
    context, constants, work = learner.context, learner.constants, request.work
    may_skip = request.objective.may_skip or context.task.may_skip
    before = [tensor.detach().clone() for tensor in (*learner.buffers, *learner.variables.values())] if may_skip else []
    if request.gradient is None:
        shares, denominator = _backward(learner, request.objective, pieces, may_skip)
    else:
        shares, denominator = _by_rule(learner, request, pieces, may_skip)
    learner.inspect(*shares[LOSS])

    live = denominator > 0 if may_skip else None
    corrected = bool(constants.anchor or constants.shift)
    if corrected or work.clip_norm or work.clip_value or context.gradient_statistics or context.layer_norms:
        with torch.no_grad():
            gradients = learner.gradients(fill=corrected)
            _correct(gradients, learner.weights, constants)
            _clip(list(gradients.values()), work)
            for name, (top, bottom) in _statistics(context, gradients).items():
                shares[name] = (top, bottom) if live is None else (top * live, bottom * live)
    learner.update(live)
    if live is not None:
        restore_idle([*learner.buffers, *learner.variables.values()], before, live)
        shares[STEPS] = live, torch.ones_like(live)
    return shares


def _backward(learner: Learner, objective: Objective, pieces: Sequence[Piece], may_skip: bool) -> tuple[Shares, Tensor]:
    """Leave the gradient of each client's mean loss in the learner. Gives the diagnostics and the denominator."""
    context, shares = learner.context, Shares()
    averaged = context.task.criterion.reduction != "sum"
    at_once = averaged and len(pieces) == 1 and not learner.pools_ranks  # dividing the loss spares a pass
    named = {**learner.constants.named, **learner.variables}
    for piece in pieces:
        run = partial(_forward, learner, piece)
        view = Pass(context.task, piece.batch, run, learner.clients, piece.real, named)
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
    if averaged and not at_once:
        of_variables = [each.grad for each in learner.variables.values() if each.grad is not None]
        for gradient in (*learner.gradients(fill=False).values(), *of_variables):
            gradient.div_(by_client(denominator.where(denominator > 0, 1), gradient))
    return shares, denominator


def _forward(learner: Learner, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
    context = learner.context
    if features and context.layout.head_layer is None:
        raise InputError("Features are the input of the last linear layer, and this model has none. Add one.")
    with context.autocast():
        return context.full_precision(learner.forward(piece, batch, teacher, features))


def _by_rule(learner: Learner, request: Fit, pieces: Sequence[Piece], may_skip: bool) -> tuple[Shares, Tensor]:
    """As `_backward`, but leave the gradient that the request's rule gives."""
    segments, before = learner.context.layout.weights, learner.save_state()
    weights = segments.join(learner.weights, learner.clients)
    passes: list[tuple[tuple[Shares, Tensor], Any]] = []  # each call's outcome, and the learner's state after it
    reached: set[int] = set()
    rewinds: dict[int, Callable[[], object]] = {}  # by batch, to the random draws of the first pass over it

    def gradient_at(point: Tensor, batch: int) -> Tensor:
        learner.load_state(before)
        _assign(learner.weights, segments.split(point.expand_as(weights)))
        own = [_one_batch(piece, batch, request.batches_per_step, learner.clients) for piece in pieces]
        back_to_now = learner.mark_draws()
        if is_repeat := batch in rewinds:
            rewinds[batch]()
        with torch.enable_grad():
            passes.append((_backward(learner, request.objective, own, may_skip), learner.save_state()))
        if is_repeat:
            back_to_now()
        rewinds.setdefault(batch, back_to_now)
        reached.update(found := learner.gradients(fill=False))
        parts = [found[n] if n in found else torch.zeros_like(tensor) for n, tensor in enumerate(learner.weights)]
        flat = segments.join(parts, learner.clients)
        learner.set_gradients({})
        return flat

    with torch.no_grad():
        view = Step(weights, gradient_at, learner.constants.named, learner.variables)
        ruled = request.gradient(view)  # type: ignore[misc]
        if not isinstance(ruled, Tensor) or ruled.shape != weights.shape:
            raise InputError(
                f"A gradient rule must return a tensor of the shape {list(weights.shape)}, as step.weights."
            )
        if not passes:  # the loss must be measured all the same
            gradient_at(weights, 0)
    outcome, state = passes[0]
    _assign(learner.weights, segments.split(weights))
    learner.load_state(state)
    # As in an ordinary step, a tensor that has no gradient is spared momentum and weight decay.
    learner.set_gradients({n: part for n, part in enumerate(segments.split(ruled)) if n in reached or part.any()})
    return outcome


def _one_batch(piece: Piece, number: int, count: int, clients: int) -> Piece:
    """The rows of a piece that belong to one of its step's `count` batches."""
    if not 0 <= number < count:
        raise InputError(f"A gradient rule asks for batch {number} of a step's {count}. Set fit(batches_per_step=...).")
    if count == 1:
        return piece
    rows = slice(number, None, count)
    batch = {name: column.unflatten(0, (clients, -1))[:, rows].flatten(0, 1) for name, column in piece.batch.items()}
    return Piece(batch, None if piece.real is None else piece.real[:, rows].contiguous(), piece.part)


@torch.no_grad()
def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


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
    """Give the clients that are not `live` their earlier values back."""
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(by_client(live, tensor), tensor, old, out=tensor)
