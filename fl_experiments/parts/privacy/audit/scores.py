"""The attacks' scores of a row, which are higher for a likely member, and how well they tell members apart."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from fl_experiments.core import randomness
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.engines.feed import prepared
from fl_experiments.models.accelerated import without_cudnn
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.metrics import area_under_roc

FALSE_POSITIVES = (100, 1000)
"""The true-positive rate is measured at one false positive in so many non-members."""
VALUES_AT_ONCE = 1 << 22
ROWS_AT_ONCE = 64


def success(scores: np.ndarray, is_member: np.ndarray) -> dict[str, float]:
    """An attack's AUC, its true-positive rates, and the number of non-members that they rest on."""
    metrics = area_under_roc(is_member[:, None], scores[:, None])
    if not metrics or np.isnan(metrics["auc"]):
        return {}
    descending = -np.sort(-scores[~is_member])
    for one_in in FALSE_POSITIVES:
        if allowed := len(descending) // one_in:
            threshold = descending[allowed]  # accusing this non-member, or a tie with it, would be one too many
            metrics[f"tpr_at_1_in_{one_in}"] = float((scores[is_member] > threshold).mean())
    return metrics | {"non_members": len(descending)}


def fedmia(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, where its cosine with its client's upload lies in a Gaussian fitted to rows × other uploads."""
    is_usual = others <= others.mean(1, keepdims=True) + 3 * others.std(1, keepdims=True)
    deviations = (own - others.mean(1, where=is_usual)) / np.sqrt(others.var(1, where=is_usual) + 1e-8)
    return torch.special.ndtr(torch.from_numpy(deviations)).numpy()


def directions_of(rows: Tensor) -> Tensor:
    """Each row at the length 1, or 0 if it is 0 or not finite.

    `core.objective.unit` would not do: its epsilon shortens the tiny gradients of rows that are fitted well.
    """
    return (rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True)).nan_to_num_(0, 0, 0)


def row_gradients(context: TrainingContext, rows: Rows, index: np.ndarray, may_stack: bool) -> Iterator[Tensor]:
    """The gradients of these rows' losses at the module's present weights, as matrices of some rows × weights.

    The module is in eval mode and nothing is augmented, since an observer does not know the client's random draws.
    """
    weights = context.layout.weights
    at_once = int(np.clip(VALUES_AT_ONCE // weights.size, 1, ROWS_AT_ONCE)) if may_stack else 1
    context.module.eval()
    for start in range(0, len(index), at_once):
        chunk = index[start : start + at_once]
        gradients = _gradients_by_vmap(context, _batch(context, rows, chunk)) if len(chunk) > 1 else None
        if gradients is not None:
            yield gradients
        else:
            for row in chunk[:, None]:
                yield _gradient(context, _batch(context, rows, row))[None]


def _batch(context: TrainingContext, rows: Rows, index: np.ndarray) -> Batch:
    """The rows as scoring prepares them, with the same random keys."""
    return prepared(context, rows.take(index), randomness.mix(0, index), training=False)


def _loss(context: TrainingContext, model: Callable[..., Any], batch: Batch) -> Tensor:
    with context.autocast():
        output = context.task.forward(model, batch)
    return context.task.loss(context.full_precision(output), batch).total.sum()


def _gradient(context: TrainingContext, batch: Batch) -> Tensor:
    with without_cudnn():  # its recurrent layers have no gradient in eval mode
        loss = _loss(context, context.module, batch)
        parts = torch.autograd.grad(loss, context.layout.weights.tensors, allow_unused=True, materialize_grads=True)
    return torch.cat([part.to_dense().flatten() for part in parts])


def _gradients_by_vmap(context: TrainingContext, batch: Batch) -> Tensor | None:
    """All the rows' gradients in one pass, or None if `vmap` cannot run the model."""
    weights = context.layout.weights

    def loss_of_row(tensors: dict[str, Tensor], row: Batch) -> Tensor:
        return _loss(context, lambda *args, **kwargs: functional_call(context.module, tensors, args, kwargs), row)

    tensors = {name: tensor.detach() for name, tensor in zip(weights.names, weights.tensors, strict=True)}
    batches_of_one = {name: column[:, None] for name, column in batch.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # an operation that vmap runs row by row
            parts = vmap(grad(loss_of_row), (None, 0))(tensors, batches_of_one)
    except RuntimeError:  # also for want of memory, of which a single row needs less
        return None
    return torch.cat([part.reshape(len(part), -1) for part in parts.values()], 1)
