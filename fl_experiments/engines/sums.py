"""From the steps' losses and diagnostics to a request's result."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.requests import LOSS, Fitted
from fl_experiments.core.updates import Weights
from fl_experiments.engines.learner import Shares, on_device
from fl_experiments.engines.step import STEPS
from fl_experiments.tasks.context import TrainingContext


class StepSums:
    """Sums the steps' shares by client. It adds them in bulk, since small additions would slow every step."""

    def __init__(self, context: TrainingContext, clients: int, under_vmap: bool) -> None:
        """`under_vmap` says whether the steps may run the model, or a layer of it, through `vmap`."""
        self.context = context
        self.under_vmap = under_vmap
        self.sums: dict[str, Tensor] = {LOSS: torch.zeros(clients, 2, dtype=context.dtype, device=context.device)}

    def add(self, clients: slice, steps: Iterable[Shares]) -> None:
        """Run the steps, and credit them to these clients."""
        remaining = iter(steps)
        with self.context.training(self.under_vmap):
            while some := list(islice(remaining, 64)):
                self._credit(clients, some)

    def _credit(self, clients: slice, steps: list[Shares]) -> None:
        for name in {name: None for shares in steps for name in shares}:
            if name not in self.sums:
                self.sums[name] = torch.zeros_like(self.sums[LOSS])
            found = [shares[name] for shares in steps if name in shares]
            sides = found[0] if len(found) == 1 else [torch.stack(side).sum(0) for side in zip(*found, strict=True)]
            self.sums[name][clients].add_(torch.stack(sides, 1))

    def fitted(self, weights: Weights, buffers: Tensor, steps: np.ndarray, samples: np.ndarray) -> Fitted:
        taken = self.sums.pop(STEPS)[:, 0] if STEPS in self.sums else on_device(self.context, steps)
        return Fitted(weights, buffers, taken, samples, self.sums)
