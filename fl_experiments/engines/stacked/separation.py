"""Checks that an algorithm's own loss or gradient rule keeps the clients of a block apart, and ignores padding."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fl_experiments.core.layout import Model
from fl_experiments.core.plan import PADDING, Plan
from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.core.requests import Fit, Trained
from fl_experiments.core.trees import select


def keeps_clients_apart(plain_fit: Callable[[Fit], Trained], request: Fit) -> bool:
    """Take one step of three clients together, and of two of them alone. `plain_fit` must train with plain SGD.

    The second client's batch is padded, and the third client's weights are NaN, which passes even a factor of 0.
    Some client of the request must have a step to take.
    """
    stepping = np.flatnonzero(request.plan.steps)
    firsts = request.plan.batches[request.plan.first[stepping]]
    fullest = np.resize(np.argsort((firsts == PADDING).sum(1), kind="stable"), 3)
    batches, probe = firsts[fullest], select(request, stepping[fullest])
    batches[1, max(np.count_nonzero(batches[0] != PADDING) - 1, 1) :] = PADDING
    weights = torch.cat([probe.start.weights[:2], probe.start.weights[2:] * torch.nan])
    start, plan = Model(weights, probe.start.buffers), Plan(batches, np.arange(3), np.ones(3, np.int64))
    probe = replace(probe, start=start, plan=plan, rate=np.ones(3))

    generators, tolerance = GlobalGenerators(), 1e-8 if weights.dtype == torch.float64 else 1e-3
    try:
        together = plain_fit(probe)
        for client in range(2):
            alone = plain_fit(select(probe, slice(client, client + 1)))
            rounding = 10 * torch.finfo(weights.dtype).eps * weights[client].norm()
            allowed = tolerance * (alone.weights[0] - weights[client]).norm() + rounding
            same_loss = torch.allclose(together.mean()[client], alone.mean()[0], rtol=tolerance / 10)
            if not (same_loss and (together.weights[client] - alone.weights[0]).norm() <= allowed):
                return False
    except Exception:  # if it is a mistake of the algorithm's, the loop engine will meet it too
        return False
    finally:
        generators.restore()
    return True
