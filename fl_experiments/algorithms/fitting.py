"""Helpers of `Clients.fit`: checks of its arguments, and what it adds to an engine's request and result."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import Trained, update_of
from fl_experiments.core.layout import Layout
from fl_experiments.core.objective import Objective, supervised
from fl_experiments.core.plan import PADDING, Plan, positions_within
from fl_experiments.core.requests import GRADIENT_MEAN, GRADIENT_SQUARE
from fl_experiments.core.transfer import to_device
from fl_experiments.core.values import Pull
from fl_experiments.errors import InputError, suggest
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.task import Task


def for_each_client(objective: Objective, count: int, context: TrainingContext) -> Objective:
    """The objective with a leading client axis on each of its constants, so that requests can be cut and joined."""
    names = [*objective.numbers, *objective.tensors, *objective.variables]

    def expand(name: str, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] not in ((1,), (count,)) or names.count(name) > 1:
            raise InputError(
                f"The objective's tensor '{name}' needs a name of its own, and a leading axis for the clients. "
                "If they share it, pass tensor[None]."
            )
        dtype = context.dtype if tensor.is_floating_point() else tensor.dtype
        return to_device(tensor.detach(), context.device, dtype).expand(count, *tensor.shape[1:])

    return replace(
        objective,
        numbers={name: np.full(count, number, float) for name, number in objective.numbers.items()},
        teachers={name: teacher.for_clients(count) for name, teacher in objective.teachers.items()},
        tensors={name: expand(name, tensor) for name, tensor in objective.tensors.items()},
        variables={name: expand(name, tensor) for name, tensor in objective.variables.items()},
    )


def tensors_to_train(only: Collection[str] | None, context: TrainingContext) -> frozenset[str]:
    """The trainable tensors among `only`, or among all, less those that only the server changes."""
    layout = context.layout
    names = frozenset(layout.weights.names if only is None else only) - context.server_only
    known = [*layout.weights.names, *layout.buffers.names, *layout.frozen]
    if unknown := names.difference(known):
        name = min(unknown)
        raise InputError(f"fit(only=...) names '{name}', which is no tensor of the model. {suggest(name, known)}")
    trainable = names.intersection(layout.weights.names)
    if not trainable:
        raise InputError("fit(only=...) names no tensor that trains. Use a model with such layers, and freeze fewer.")
    return trainable


def check_mixed_batches(ratio: int, unlabelled: bool, objective: Objective | None, task: Task) -> None:
    """Refuse a `fit(unlabelled_ratio=...)` whose loss, task or other arguments cannot take unlabelled rows."""
    if not isinstance(ratio, Integral) or ratio < 0:
        raise InputError(f"fit(unlabelled_ratio={ratio!r}) counts rows. Use a whole number of at least 0.")
    if unlabelled:
        raise InputError("fit(unlabelled=True) has no labelled rows for unlabelled_ratio to add to. Remove one.")
    if objective is None or objective.loss is supervised:
        raise InputError("fit(unlabelled_ratio=...) needs a loss for unlabelled rows. Give an Objective that has one.")
    if task.spec.target != "class" or task.spec.sequential:
        raise InputError("fit(unlabelled_ratio=...) needs images or vectors with one class each. Use other data.")
    if task.mixup:
        raise InputError(
            "augment.mixup blends the labels of a batch's rows, and this algorithm's batches hold rows that have none. "
            "Remove augment.mixup."
        )


def check_several_batches(count: int, rule: object, context: TrainingContext) -> None:
    """Refuse a `fit(batches_per_step=...)` without a gradient rule, or with streaming BPTT."""
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"fit(batches_per_step={count!r}) counts batches. Use a whole number of at least 1.")
    if rule is None:
        raise InputError("fit(batches_per_step=...) needs a rule that uses the batches. Give fit(gradient=...).")
    if context.bptt.mode == "streaming":
        raise InputError("This algorithm takes several batches in a step, and a stream has one. Use bptt.mode=chunked.")


def interleave(first: Plan, others: Sequence[Plan]) -> Plan:
    """A plan whose batches take their rows in turn from the same step of each of these plans.

    Those batches must be equally long, so that padding stays at the end. The steps are those of the first plan.
    """
    steps = first.steps
    tables = [plan.batches[plan.first.repeat(steps) + positions_within(steps)] for plan in (first, *others)]
    width = first.batches.shape[1]  # more than the others' if it was planned together with larger clients
    tables = [np.pad(table, ((0, 0), (0, width - table.shape[1])), constant_values=PADDING) for table in tables]
    batches = np.stack(tables, -1).reshape(-1, width * len(tables))
    return Plan(batches, np.cumsum(steps) - steps, steps)


def proximal_term(trained: Trained, pull: Pull, layout: Layout) -> Tensor:
    """Each client's (strength / 2) · ‖w − anchor‖² at the end of the fit. The pull is its gradient."""
    if isinstance(pull.strength, Sequence):
        return (trained.weights - pull.anchor).square_() @ layout.weights.spread(pull.strength) / 2
    return update_of(pull.anchor, trained).norms().square() * (pull.strength / 2)


def gradient_statistics(trained: Trained) -> dict[str, Tensor]:
    """The mean, magnitude, norm and variance of each client's gradients, over all coordinates and steps."""
    if GRADIENT_MEAN not in trained.shares:  # no client of the block took a step
        return dict.fromkeys(("mean", "magnitude", "norm", "variance"), torch.zeros_like(trained.steps))
    mean = trained.mean(GRADIENT_MEAN)
    square = trained.mean(GRADIENT_SQUARE)
    norm = trained.shares[GRADIENT_SQUARE][:, 0].sqrt()
    return {"mean": mean, "magnitude": square.sqrt(), "norm": norm, "variance": square - mean.square()}
