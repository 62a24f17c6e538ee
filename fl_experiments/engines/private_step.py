"""The gradient of DP-SGD (Abadi et al., CCS 2016): clip each row's, add them up, add noise, and divide."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fl_experiments.core.loss import LOSS, Loss
from fl_experiments.core.noise import normal_rows
from fl_experiments.core.objective import Objective
from fl_experiments.engines.learner import Learner, MetricSums, Piece, add_metric, by_client
from fl_experiments.tasks.losses import Nll
from fl_experiments.tasks.sequences import Sequences
from fl_experiments.tasks.task import Task

CLIPPED = "privacy/clipped"


def private_backward(learner: Learner, objective: Objective, pieces: Sequence[Piece]) -> tuple[MetricSums, Tensor]:
    """Leave each client's noisy gradient in the learner. Gives the diagnostics and the loss's denominator.

    Every tensor that trains gets noise, also if no row has reached it or the batch is empty.
    """
    context = learner.context
    privacy = learner.constants.privacy
    assert privacy is not None
    weights = learner.weights
    zeros = torch.zeros_like(privacy.clip)
    sums = {number: weights[number].new_zeros(weights[number].shape) for number in learner.trainable()}
    metric_sums: MetricSums = {LOSS: (zeros, zeros), CLIPPED: (zeros, zeros)}
    for gradients, loss, real in learner.row_gradients(objective, pieces):
        with torch.no_grad():
            scales = _scales(context.task, loss).view(learner.clients, -1).to(context.dtype)
            counts = torch.ones_like(scales) if real is None else real.to(scales.dtype)
            clipped = gradients.add_clipped(sums, scales * counts, privacy.clip)
            by_row = {LOSS: (loss.total, loss.denominator), CLIPPED: (clipped, counts), **loss.shares}
            for name, sides in by_row.items():
                numerator, denominator = ((side.reshape(counts.shape) * counts).sum(1) for side in sides)
                add_metric(metric_sums, name, numerator, denominator)

    sizes = [total[0].numel() for total in sums.values()]
    noise = normal_rows(privacy.generators, sum(sizes), context.device, torch.float32, learner.pools_ranks)
    totals = learner.pooled(list(sums.values()))
    for total, part in zip(totals, noise.split(sizes, 1), strict=True):
        total.addcmul_(part.view_as(total), by_client(privacy.deviation, total))
        total.div_(by_client(privacy.divisor, total))
    learner.set_gradients(dict(zip(sums, totals, strict=True)))
    return metric_sums, metric_sums[LOSS][1]


def _scales(task: Task, loss: Loss) -> Tensor:
    """The factor that makes a row's total its own loss. It cannot be the batch's denominator, which other rows decide.

    So a row's loss is the mean over its tokens, steps or outputs. A class weight stays a factor on its row.
    """
    is_one_class = isinstance(task.criterion, Nll) and not (isinstance(task, Sequences) and task.labels_per_step)
    if is_one_class or task.criterion.reduction == "sum":
        return torch.ones_like(loss.total)
    return 1 / loss.denominator.where(loss.denominator > 0, 1)
