"""Tensors and linear layers that take their own step of SGD, for the fused path."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.requests import Fit
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels.deferred import Deferred
from fl_experiments.engines.stacked.program import Op
from fl_experiments.engines.step import by_client, on_device
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True, eq=False)
class Moving:
    """A trainable tensor, with the part of its step that does not come from the loss."""

    tensor: Tensor
    scale: float
    target: Tensor | None
    """The pull and the weight decay together move it toward this, by the share `toward`."""
    toward: Tensor | None
    shift: Tensor | None

    def correct(self) -> Tensor:
        if self.target is not None and self.toward is not None:
            self.tensor.lerp_(self.target, self.toward)
        return self.tensor if self.shift is None else self.tensor.add_(self.shift)


def moving_tensors(context: TrainingContext, request: Fit, weights: Mapping[int, Tensor]) -> dict[str, Moving]:
    """The clients' trainable tensors by name, each with its pull, weight decay and shift."""
    segments, made = context.layout.weights, {}
    corrected = request.strength.any() or request.weight_decay.any()
    anchors = segments.split(request.anchor) if corrected else None
    shifts = None if request.shift is None else segments.split(request.shift)
    for number, tensor in weights.items():
        scale = context.rate_scales[number]
        target = toward = shift = None
        if anchors is not None:
            pull = request.strength[:, number]
            both = pull + request.weight_decay * context.decay_scales[number]
            toward, target = by_client(on_device(context, request.rate * scale * both), tensor), anchors[number]
            if (both != pull).any():
                target = target * by_client(on_device(context, pull / np.where(both, both, 1)), tensor)
        if shifts is not None:
            shift = shifts[number] * by_client(on_device(context, -request.rate * scale), tensor)
        made[segments.names[number]] = Moving(tensor, scale, target, toward, shift)
    return made


class Dense:
    """A linear layer that steps itself."""

    deferred: Deferred | None = None
    """Stands in for the matrix."""

    def __init__(self, op: Op, own: layers.Own, moving: dict[str, Moving]) -> None:
        self.weight, self.transposed = own["weight"], own["weight"].mT
        self.bias = own["bias"][:, None] if "bias" in own else None
        self.moving_weight, self.moving_bias = (moving.get(op.tensors.get(name, "")) for name in ("weight", "bias"))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() > 3:
            return self.forward(x.flatten(1, -2)).view(*x.shape[:-1], -1)
        y = self.deferred.forward(x) if self.deferred else torch.bmm(x, self.transposed)
        return y if self.bias is None else y.add_(self.bias)

    def descend(self, x: Tensor, change: Tensor, pass_on: bool) -> Tensor:
        """Take the step, and give the change at the input if it is wanted."""
        if x.dim() > 3:
            return self.descend(x.flatten(1, -2), change.flatten(1, -2), pass_on).unflatten(1, x.shape[1:-1])
        earlier = torch.bmm(change, self.weight) if pass_on else change
        if self.deferred:
            self.deferred.descend(change)
        if self.moving_weight:
            self.moving_weight.correct().baddbmm_(change.mT, x, alpha=self.moving_weight.scale)
        if self.moving_bias:
            self.moving_bias.correct().add_(change.sum(1), alpha=self.moving_bias.scale)
        return earlier


class DescendInBackward(torch.autograd.Function):
    """A `Dense` among other layers. `token` needs a gradient, so that autograd comes by."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, dense: Dense) -> Tensor:
        ctx.x, ctx.dense = x.detach(), dense
        return dense.forward(x)

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, None, None]:
        earlier = ctx.dense.descend(ctx.x, change, pass_on=ctx.needs_input_grad[0])
        return earlier if ctx.needs_input_grad[0] else None, None, None
