"""The one optimizer step: accumulate over pieces, normalise, correct, clip, update.

It works on a block of clients. The loop engine and centralized training hand it a block of one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fl_experiments.core.loss import LOSS
from fl_experiments.core.objective import Objective, Step, loss_of
from fl_experiments.core.requests import Fit
from fl_experiments.engines.gradients import clip, correct, statistics
from fl_experiments.engines.learner import STEPS, Learner, MetricSums, Piece, add_metric, assign, by_client
from fl_experiments.engines.private_step import private_backward
from fl_experiments.errors import InputError

Outcome = tuple[MetricSums, Tensor]
"""A backward pass's diagnostics, and the denominator of each client's loss."""
Backward = Callable[[Sequence[Piece]], Outcome]


def step(learner: Learner, request: Fit, pieces: Sequence[Piece]) -> MetricSums:
    """Take one step of the request on these pieces of a batch, and give its loss and diagnostics for each client."""
    context = learner.context
    constants = learner.constants
    work = request.work
    # Whether a private step is skipped would depend on its rows, so it never is.
    may_skip = request.privacy is None and (request.objective.may_skip or context.task.may_skip)
    if may_skip:
        before = [tensor.detach().clone() for tensor in (*learner.buffers, *learner.variables.values())]

    backward: Backward = partial(_backward, learner, request.objective, may_skip=may_skip)
    if request.privacy:
        backward = partial(private_backward, learner, request.objective)
    if request.gradient is None:
        metric_sums, denominator = backward(pieces)
    else:
        metric_sums, denominator = _backward_by_rule(learner, request, pieces, backward)
    if context.task.spec.sequential:
        learner.watch.check(learner, *metric_sums[LOSS])

    live = denominator > 0 if may_skip else None  # the clients whose batch has a row that counts
    corrected = bool(constants.anchor or constants.shift)
    if corrected or work.clip_norm or work.clip_value or context.gradient_statistics or context.layer_norms:
        with torch.no_grad():
            gradients = learner.gradients(fill=corrected)
            correct(gradients, learner.weights, constants)
            clip(list(gradients.values()), work)
            for name, (total, count) in statistics(context, gradients).items():
                metric_sums[name] = (total, count) if live is None else (total * live, count * live)
    learner.update(live)
    if live is not None:
        restore_idle([*learner.buffers, *learner.variables.values()], before, live)
        metric_sums[STEPS] = live, torch.ones_like(live)
    return metric_sums


def _backward(learner: Learner, objective: Objective, pieces: Sequence[Piece], may_skip: bool) -> Outcome:
    """Leave the gradient of each client's mean loss in the learner."""
    context = learner.context
    metric_sums: MetricSums = {}
    averaged = context.task.criterion.reduction != "sum"
    at_once = averaged and len(pieces) == 1 and not learner.pools_ranks  # dividing the loss spares a pass
    for piece in pieces:
        view = learner.view(piece)
        with learner.accumulating(last=piece is pieces[-1]):
            loss = loss_of(objective, view)
            total = view.sum_by_client(loss.total)
            denominator = view.sum_by_client(loss.denominator)
            divisor = denominator.where(denominator > 0, 1) if may_skip else denominator
            total.backward(divisor.reciprocal().to(total.dtype) if at_once else torch.ones_like(total))
        add_metric(metric_sums, LOSS, total.detach(), denominator)
        for name, (values, counts) in loss.shares.items():
            add_metric(metric_sums, name, view.sum_by_client(values.detach()), view.sum_by_client(counts))

    [denominator] = learner.pooled([metric_sums[LOSS][1]])
    if averaged and not at_once:
        of_variables = [each.grad for each in learner.variables.values() if each.grad is not None]
        for gradient in (*learner.gradients(fill=False).values(), *of_variables):
            gradient.div_(by_client(denominator.where(denominator > 0, 1), gradient))
    return metric_sums, denominator


def _backward_by_rule(learner: Learner, request: Fit, pieces: Sequence[Piece], backward: Backward) -> Outcome:
    """Leave the gradient that the request's rule gives. Each gradient that the rule asks for comes from `backward`."""
    segments = learner.context.layout.weights
    before = learner.save_state()
    weights = segments.join(learner.weights, learner.clients)
    passes: list[tuple[Outcome, Any]] = []  # each call's outcome, and the learner's state after it
    reached: set[int] = set()  # the tensors that got a gradient in some pass
    rewinds: dict[int, Callable[[], object]] = {}  # by batch, to the random draws of the first pass over it

    def gradient_at(point: Tensor, batch: int) -> Tensor:
        if request.privacy and len(passes) == request.privacy.gradients:
            raise InputError(
                "Under privacy=example, a gradient rule must ask for the same number of gradients in every step, "
                "since their noise depends on that number."
            )
        learner.load_state(before)
        assign(learner.weights, segments.split(point.expand_as(weights)))
        batch_pieces = [_one_batch(piece, batch, request.batches_per_step, learner.clients) for piece in pieces]
        back_to_now = learner.mark_draws()
        is_repeat = batch in rewinds
        if is_repeat:
            rewinds[batch]()
        with torch.enable_grad():
            outcome = backward(batch_pieces)
        passes.append((outcome, learner.save_state()))
        if is_repeat:
            back_to_now()
        rewinds.setdefault(batch, back_to_now)
        gradients = learner.gradients(fill=False)
        reached.update(gradients)
        parts = [
            gradients[n] if n in gradients else torch.zeros_like(tensor) for n, tensor in enumerate(learner.weights)
        ]
        flat = segments.join(parts, learner.clients)
        learner.set_gradients({})
        return flat

    with torch.no_grad():
        view = Step(weights, gradient_at, learner.constants.named, learner.variables)
        gradient = request.gradient(view)  # type: ignore[misc]
        if not isinstance(gradient, Tensor) or gradient.shape != weights.shape:
            raise InputError(
                f"A gradient rule must return a tensor of the shape {list(weights.shape)}, as step.weights. "
                "A step may hold only some of the clients, so give it their tensors through Objective.tensors."
            )
        if not passes:  # the loss must be measured all the same
            gradient_at(weights, 0)
    outcome, state = passes[0]
    assign(learner.weights, segments.split(weights))
    learner.load_state(state)
    # As in an ordinary step, a tensor that has no gradient is spared momentum and weight decay.
    learner.set_gradients({n: part for n, part in enumerate(segments.split(gradient)) if n in reached or part.any()})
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
def restore_idle(tensors: Sequence[Tensor], before: Sequence[Tensor], live: Tensor) -> None:
    """Give the clients that are not `live` their earlier values back."""
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(by_client(live, tensor), tensor, old, out=tensor)
