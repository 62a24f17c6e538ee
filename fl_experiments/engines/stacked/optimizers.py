"""SGD, Adam and AdamW with a rate, a decay and a step count for each client, which torch's optimizers cannot take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.requests import Fit
from fl_experiments.engines.learner import by_client, on_device
from fl_experiments.engines.step import restore_idle
from fl_experiments.optim.kept import KeptState
from fl_experiments.optim.optimizers import OptimizerRecipe, adamw
from fl_experiments.tasks.context import TrainingContext

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, adamw)
_UNDERSTOOD = {
    *("lr", "weight_decay", "momentum", "dampening", "nesterov"),
    *("betas", "eps", "amsgrad", "correct_bias", "decoupled_weight_decay"),
}


def supports(recipe: OptimizerRecipe) -> bool:
    """Whether this module has the optimizer, with all of its settings."""
    known = recipe.make is torch.optim.SGD or recipe.make in _ADAMS
    return known and all(name in _UNDERSTOOD or not value for name, value in recipe.settings.items())


@dataclass(frozen=True, eq=False)
class OptimizerState:
    """Each client's rate, weight decay, steps so far and moments."""

    rate: Tensor
    decay: Tensor | None
    steps: Tensor
    slots: list[list[Tensor]]
    """For each tensor: SGD's momentum, or Adam's mean, variance and, with AMSGrad, largest variance."""
    shared_rates: tuple[float, float] | None = None
    """The rate and the decay, if all clients have the same and begin without a state."""

    @classmethod
    def fresh(cls, context: TrainingContext, weights: Sequence[Tensor], request: Fit) -> "OptimizerState":
        """The state before the request's first step, for these stacked `weights`."""
        settings = context.optimizer.settings
        decay = on_device(context, request.weight_decay) if request.weight_decay.any() else None
        rate = on_device(context, request.rate)
        is_shared = request.optimizer_state is None and not np.ptp(request.rate) and not np.ptp(request.weight_decay)
        shared_rates = (float(request.rate[0]), float(request.weight_decay[0])) if is_shared else None
        if context.optimizer.make in _ADAMS:
            count = 3 if settings.get("amsgrad") else 2
        else:
            count = 1 if settings.get("momentum") else 0
        slots = [[torch.zeros_like(tensor) for _ in range(count)] for tensor in weights]
        return cls(rate, decay, torch.zeros_like(rate), slots, shared_rates)

    def load(self, kept: KeptState, flat: Tensor) -> None:
        """Continue from the clients' kept states. SGD counts no steps, and needs to know only that it took one."""
        for slots, (flag, values) in zip(self.slots, kept.split(flat), strict=True):
            torch.maximum(self.steps, values.pop("step", flag), out=self.steps)
            for slot, value in zip(slots, values.values(), strict=True):
                slot.copy_(value)

    def export(self, kept: KeptState) -> Tensor:
        """The clients' states, of shape (clients, kept.size)."""
        flat = self.steps.new_zeros(len(self.steps), kept.size)
        for slots, (flag, values) in zip(self.slots, kept.split(flat), strict=True):
            flag.copy_(self.steps > 0)
            if "step" in values:
                values.pop("step").copy_(self.steps)
            for slot, value in zip(slots, values.values(), strict=True):
                value.copy_(slot)
        return flat


@torch.no_grad()
def update(
    context: TrainingContext,
    state: OptimizerState,
    weights: Sequence[Tensor],
    gradients: Mapping[int, Tensor],
    live: Tensor | None,
) -> None:
    """Step the weights in place, for all clients or the `live` ones. The gradients are overwritten.

    Any tensors after the model's own, which are the objective's variables, take the plain rate and decay.
    """
    recipe = context.optimizer
    plain = [1.0] * (len(weights) - len(context.rate_scales))
    rate_scales = [*context.rate_scales, *plain]
    decay_scales = [*context.decay_scales, *plain]
    rates = state.rate
    if live is not None:
        rates = rates * live
        changing = [state.steps, *(slot for slots in state.slots for slot in slots)]
        before = [tensor.clone() for tensor in changing]
    state.steps.add_(1)
    decoupled = recipe.make in (torch.optim.AdamW, adamw) or recipe.settings.get("decoupled_weight_decay")
    is_plain = set(rate_scales) == {1} and recipe.settings.get("correct_bias", True)
    if recipe.make in _ADAMS and state.shared_rates and live is None and is_plain and _has_fused_adam(state.rate):
        shared_rate, shared_decay = state.shared_rates
        for scale in {decay_scales[number] for number in gradients}:
            group = {number: gradient for number, gradient in gradients.items() if decay_scales[number] == scale}
            _fused_adam(recipe, state, weights, group, shared_rate, shared_decay * scale, bool(decoupled))
        return
    direction_of = _adam if recipe.make in _ADAMS else _sgd
    for number, gradient in gradients.items():
        tensor = weights[number]
        rate = by_client(rates * rate_scales[number], gradient)
        if state.decay is not None:
            decay = by_client(state.decay * decay_scales[number], gradient)
            if decoupled:
                tensor.mul_(1 - rate * decay)
            else:
                gradient.addcmul_(tensor, decay)
        direction = direction_of(recipe, gradient, state.slots[number], by_client(state.steps, gradient))
        tensor.addcmul_(direction, rate, value=-1)
    if live is not None:
        restore_idle(changing, before, live)


def _has_fused_adam(like: Tensor) -> bool:
    return like.dtype == torch.float32 and (like.is_cpu or like.is_cuda)


def _fused_adam(
    recipe: OptimizerRecipe,
    state: OptimizerState,
    weights: Sequence[Tensor],
    gradients: Mapping[int, Tensor],
    rate: float,
    decay: float,
    decoupled: bool,
) -> None:
    """torch's kernel, which takes all tensors in one call and each in one pass."""
    first, second = recipe.settings.get("betas", (0.9, 0.999))
    means, variances, *largest = map(list, zip(*(state.slots[number] for number in gradients), strict=True))
    fused_step = torch._fused_adamw_ if decoupled else torch._fused_adam_
    fused_step(
        [weights[number] for number in gradients],
        [gradient.contiguous() for gradient in gradients.values()],
        means,
        variances,
        largest[0] if largest else [],
        [state.steps[0]] * len(gradients),
        lr=rate,
        beta1=first,
        beta2=second,
        weight_decay=decay,
        eps=recipe.settings.get("eps", 1e-8),
        amsgrad=bool(largest),
        maximize=False,
    )


def _sgd(recipe: OptimizerRecipe, gradient: Tensor, slots: Sequence[Tensor], steps: Tensor) -> Tensor:
    if not slots:
        return gradient
    momentum = recipe.settings["momentum"]
    dampening = recipe.settings.get("dampening")
    damped = gradient.where(steps == 1, gradient * (1 - dampening)) if dampening else gradient
    velocity = torch.add(damped, slots[0], alpha=momentum, out=slots[0])
    return gradient.add_(velocity, alpha=momentum) if recipe.settings.get("nesterov") else velocity


def _adam(recipe: OptimizerRecipe, gradient: Tensor, slots: Sequence[Tensor], steps: Tensor) -> Tensor:
    first, second = recipe.settings.get("betas", (0.9, 0.999))
    eps = recipe.settings.get("eps", 1e-8)
    mean = slots[0].lerp_(gradient, 1 - first)
    variance = slots[1].mul_(second).addcmul_(gradient, gradient, value=1 - second)
    if len(slots) == 3:
        variance = torch.maximum(slots[2], variance, out=slots[2])
    spread = torch.sqrt(variance, out=gradient)
    if not recipe.settings.get("correct_bias", True):
        return torch.div(mean, spread.add_(eps), out=spread)
    spread.div_(_bias_correction(second, steps).sqrt()).add_(eps).mul_(_bias_correction(first, steps))
    return torch.div(mean, spread, out=spread)


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    """1 - beta ** steps, without the cancellation that float32 would suffer."""
    return -torch.expm1(steps * math.log(beta)) if beta else torch.ones_like(steps)
