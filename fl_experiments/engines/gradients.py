"""What a step does to a finished gradient: correct it, clip it, and measure it. Tensors have a leading client axis."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fl_experiments.core.plan import Work
from fl_experiments.core.requests import GRADIENT_MEAN, GRADIENT_SQUARE
from fl_experiments.engines.learner import ClientConstants, MetricSums, by_client
from fl_experiments.tasks.context import TrainingContext


def correct(gradients: Mapping[int, Tensor], weights: Sequence[Tensor], constants: ClientConstants) -> None:
    """Add `strength * (w - anchor) + shift`, in place."""
    for number, gradient in gradients.items():
        if constants.strength is not None:
            strength = by_client(constants.strength[:, number], gradient)
            gradient.addcmul_(weights[number] - constants.anchor[number], strength)
        if constants.shift:
            gradient.add_(constants.shift[number])


def _norms(gradients: Sequence[Tensor]) -> Tensor:
    """The norm of each client's part of each gradient, as tensors × clients."""
    return torch.stack([torch.linalg.vector_norm(gradient.reshape(len(gradient), -1), dim=1) for gradient in gradients])


def clip(gradients: Sequence[Tensor], work: Work) -> None:
    """Clip each client's whole gradient by norm and then by value, in place."""
    if work.clip_norm:
        factor = (work.clip_norm / (_norms(gradients).norm(dim=0) + 1e-6)).clamp(max=1)  # as torch's clip_grad_norm_
        for gradient in gradients:
            gradient.mul_(by_client(factor, gradient))
    if work.clip_value:
        for gradient in gradients:
            gradient.clamp_(-work.clip_value, work.clip_value)


def statistics(context: TrainingContext, gradients: Mapping[int, Tensor]) -> MetricSums:
    """The diagnostics that the config's `gradients` keys ask for."""
    if not (context.gradient_statistics or context.layer_norms):
        return {}
    metric_sums: MetricSums = {}
    norms = _norms(list(gradients.values()))
    ones = torch.ones_like(norms[0])
    if context.gradient_statistics:
        sums = torch.stack([gradient.reshape(len(gradient), -1).sum(1) for gradient in gradients.values()])
        count = ones * context.layout.weights.size
        metric_sums[GRADIENT_MEAN] = sums.sum(0), count
        metric_sums[GRADIENT_SQUARE] = norms.square().sum(0), count
    if context.layer_norms:
        for number, norm in zip(gradients, norms, strict=True):
            metric_sums[f"layer_gradient/{context.layout.weights.names[number]}"] = norm, ones
    return metric_sums
