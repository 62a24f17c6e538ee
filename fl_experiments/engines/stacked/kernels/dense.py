"""Tensors and linear layers that take their own step of SGD, for the fused path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.requests import Fit
from fl_experiments.engines.learner import by_client, on_device
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels.deferred import Deferred
from fl_experiments.engines.stacked.program import Op
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True, eq=False)
class SgdTensor:
    """A trainable tensor, with the part of its step that does not come from the loss."""

    tensor: Tensor
    scale: float
    """The multiple of the rate that this tensor gets."""
    target: Tensor | None
    """The pull and the weight decay together move it toward this, or toward 0 if it is None, by the share `toward`."""
    toward: Tensor | None
    shift: Tensor | None
    velocity: Tensor | None = None
    """SGD's momentum buffer times the negative rate, which does not change within a fit."""
    momentum: float = 0.0
    nesterov: bool = False

    @property
    def gain(self) -> float:
        """Nesterov's step is (1 + momentum) · the new velocity − momentum · the old one."""
        return 1 + self.momentum if self.nesterov else 1.0

    def correct(self) -> None:
        """Begin a step. The loss's part then goes onto the tensor, or onto the velocity as it decays."""
        if self.velocity is None:
            if self.toward is not None:
                self.tensor.lerp_(self.tensor.new_zeros(()) if self.target is None else self.target, self.toward)
            if self.shift is not None:
                self.tensor.add_(self.shift)
            return
        away = self.tensor if self.target is None else self.tensor - self.target
        if self.nesterov:
            if self.toward is not None:  # it may be the tensor itself, which changes next
                away = away.clone()
            self.tensor.add_(self.velocity, alpha=-self.momentum)
        # The velocity is multiplied by the momentum next, so what joins it now is divided by that.
        if self.toward is not None:
            self.velocity.addcmul_(away, self.toward, value=-1 / self.momentum)
        if self.shift is not None:
            self.velocity.add_(self.shift, alpha=1 / self.momentum)

    def descend(self, change: Tensor) -> None:
        """Take a step, given the gradient times the negative rate."""
        self.correct()
        if self.velocity is None:
            self.tensor.add_(change, alpha=self.scale)
        else:
            scaled = change if self.scale == 1 else change * self.scale
            torch.add(scaled, self.velocity, alpha=self.momentum, out=self.velocity)
            self.tensor.add_(self.velocity, alpha=self.gain)

    def descend_by_product(self, left: Tensor, right: Tensor) -> None:
        """As `descend` with the batched product of two matrices, which is never stored."""
        self.correct()
        if self.velocity is None:
            self.tensor.baddbmm_(left, right, alpha=self.scale)
        else:
            self.velocity.baddbmm_(left, right, beta=self.momentum, alpha=self.scale)
            self.tensor.add_(self.velocity, alpha=self.gain)


def descend_all(steps: Sequence[tuple[SgdTensor, Tensor]]) -> None:
    """`SgdTensor.descend` for many tensors, by torch's foreach operations, which start fewer kernels on a GPU.

    Those take one factor for all tensors, so with `params.lr_scale` each tensor steps by itself.
    """
    if any(sgd.scale != 1 for sgd, _ in steps) or not steps:
        for sgd, change in steps:
            sgd.descend(change)
        return
    for sgd, _ in steps:
        sgd.correct()
    first = steps[0][0]
    changes = [change for _, change in steps]
    velocities = [sgd.velocity for sgd, _ in steps if sgd.velocity is not None]
    if velocities:
        torch._foreach_mul_(velocities, first.momentum)
        torch._foreach_add_(velocities, changes)
    torch._foreach_add_([sgd.tensor for sgd, _ in steps], velocities or changes, alpha=first.gain)


def sgd_tensors(context: TrainingContext, request: Fit, weights: Mapping[int, Tensor]) -> dict[str, SgdTensor]:
    """The clients' trainable tensors by name, each with its pull, weight decay, shift and momentum."""
    segments = context.layout.weights
    tensors = {}
    corrected = request.strength.any() or request.weight_decay.any()
    anchors = segments.split(request.anchor) if corrected else None
    shifts = None if request.shift is None else segments.split(request.shift)
    momentum = context.optimizer.settings.get("momentum") or 0.0
    nesterov = bool(context.optimizer.settings.get("nesterov"))
    for number, tensor in weights.items():
        scale = context.rate_scales[number]
        target = toward = shift = None
        if anchors is not None:
            pull = request.strength[:, number]
            both = pull + request.weight_decay * context.decay_scales[number]
            toward = by_client(on_device(context, request.rate * scale * both), tensor)
            target = anchors[number] if pull.any() else None
            if target is not None and (both != pull).any():
                target = target * by_client(on_device(context, pull / np.where(both, both, 1)), tensor)
        if shifts is not None:
            shift = shifts[number] * by_client(on_device(context, -request.rate * scale), tensor)
        velocity = torch.zeros_like(tensor) if momentum else None
        tensors[segments.names[number]] = SgdTensor(tensor, scale, target, toward, shift, velocity, momentum, nesterov)
    return tensors


class LinearKernels(Protocol):
    """Compiled steps of a linear layer."""

    def descend(self, x: Tensor, change: Tensor, weight: SgdTensor) -> Tensor | None:
        """Step the matrix, and give the change at the input. None declines, and leaves it to torch."""

    def regress(
        self,
        table: Tensor,
        places: Tensor,
        labels: Tensor,
        counts: Tensor,
        last: tuple[SgdTensor, SgdTensor],
        first: "Dense | None",
    ) -> Tensor:
        """Take a chunk's steps of softmax regression without momentum, and give each step's logits.

        Each row lies at its place in the `table`. `last` has the matrix and the bias. A `first` layer in factors, and
        its ReLU, may come before them.
        """


class Dense:
    """A linear layer that steps itself."""

    deferred: Deferred | None = None
    """Stands in for the matrix."""

    def __init__(self, op: Op, params: layers.Params, sgd: dict[str, SgdTensor]) -> None:
        self.weight = params["weight"]
        self.transposed = params["weight"].mT
        self.kernels: LinearKernels | None = op.kernels
        self.bias = params["bias"][:, None] if "bias" in params else None
        # Either is None if it is frozen or absent.
        self.sgd_weight = sgd.get(op.tensors["weight"])
        self.sgd_bias = sgd.get(op.tensors.get("bias", ""))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() > 3:
            return self.forward(x.flatten(1, -2)).view(*x.shape[:-1], -1)
        y = self.deferred.forward(x) if self.deferred else torch.bmm(x, self.transposed)
        return y if self.bias is None else y.add_(self.bias)

    def descend(self, x: Tensor, change: Tensor, pass_on: bool) -> Tensor:
        """Step, given the gradient at the output times the negative rate. With `pass_on`, give that at the input."""
        if x.dim() > 3:
            return self.descend(x.flatten(1, -2), change.flatten(1, -2), pass_on).unflatten(1, x.shape[1:-1])
        if self.sgd_bias:
            self.sgd_bias.descend(change.sum(1))
        sgd = self.sgd_weight
        if pass_on and self.kernels and sgd:
            at_input = self.kernels.descend(x, change, sgd)
            if at_input is not None:
                return at_input
        at_input = torch.bmm(change, self.weight) if pass_on else change
        if self.deferred:
            self.deferred.descend(change)
        if sgd:
            sgd.descend_by_product(change.mT, x)
        return at_input


class DescendInBackward(torch.autograd.Function):
    """A `Dense` among other layers. `token` needs a gradient, so that autograd calls `backward`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, dense: Dense) -> Tensor:
        ctx.x = x.detach()
        ctx.dense = dense
        return dense.forward(x)

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, None, None]:
        at_input = ctx.dense.descend(ctx.x, change, pass_on=ctx.needs_input_grad[0])
        return at_input if ctx.needs_input_grad[0] else None, None, None
