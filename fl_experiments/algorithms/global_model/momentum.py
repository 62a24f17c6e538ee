"""How far SGD's momentum carries a client, for methods that divide an update by its steps."""

import torch
from torch import Tensor

from fl_experiments.algorithms import Clients, InputError, TrainingContext


def require_countable_steps(method: str, context: TrainingContext) -> None:
    """Refuse an optimizer for which `effective_steps` does not hold."""
    settings = context.optimizer.settings
    if context.optimizer.make is not torch.optim.SGD or settings.get("dampening") or settings.get("maximize"):
        raise InputError(
            f"{method} counts the steps of SGD without dampening. Use optimizer=sgd, optimizer.dampening=0."
        )
    if context.work.keep_optimizer and settings.get("momentum"):
        raise InputError(f"{method} counts the steps of a momentum that starts at 0. Remove local.keep_optimizer.")


def effective_steps(context: TrainingContext, steps: Tensor) -> Tensor:
    """The number of plain SGD steps that would move as far as these steps with momentum, at a constant gradient."""
    settings = context.optimizer.settings
    momentum = settings.get("momentum") or 0
    # With momentum m, a gradient would count 1 / (1 - m) times in all. `lag` is what the last ones still lack.
    power = 2 if settings.get("nesterov") else 1
    lag = momentum**power * (1 - momentum**steps) / (1 - momentum)
    return (steps - lag) / (1 - momentum)


def summed_rates(clients: Clients, steps: Tensor) -> Tensor:
    """Rate × effective steps. An update divided by this is the client's mean gradient.

    The shape is (clients, 1), or (clients, weights) if `params.lr_scale` gives some tensors another rate.
    """
    context = clients.context
    rates = effective_steps(context, steps[:, None]) * clients.rate
    if set(context.rate_scales) == {1}:
        return rates
    return rates * context.layout.weights.spread(context.rate_scales)
