"""Turns an ordinary request into DP-SGD. The engine that algorithms get under `privacy=example` serves nothing else."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Step
from fl_experiments.core.plan import Groups, plan_poisson
from fl_experiments.core.requests import Engine, Fit, Fitted, PrivateSteps, Score, Wrapper, code_of, select, tables_of
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.learner import ClientConstants
from fl_experiments.engines.loop.row_trial import TRIAL_ROWS, rows_at_once
from fl_experiments.errors import InputError
from fl_experiments.parts.part import Use
from fl_experiments.parts.privacy.dp_sgd.ledger import Charge, Ledger
from fl_experiments.parts.privacy.dp_sgd.sealing import marked, outside_the_account, require_unmarked
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


class PrivateEngine(Wrapper):
    """The engine of one block of clients. It serves their fits by DP-SGD, and collects the charges."""

    def __init__(
        self,
        engine: Engine,
        context: TrainingContext,
        ledger: Ledger,
        tables: Mapping[Rows, tuple[Rows, Groups]],
        use: Use,
        rows_at_once: dict[Any, int],
    ) -> None:
        """`tables` gives the real rows, and their clients, behind each table that the algorithm may train on."""
        super().__init__(engine)
        self.context = context
        self.ledger = ledger
        self.tables = tables
        self.use = use
        self.rows_at_once = rows_at_once
        """The run's cache of how many rows may be taken at once, by context and loss."""
        self.charges: list[Charge] = []
        self.taken: Counter[int] = Counter()
        """Each client's steps in `charges`."""

    def take_charges(self) -> list[Charge]:
        """The charges of the fits since the last call."""
        charges = self.charges
        self.charges = []
        self.taken = Counter()
        return charges

    def score(self, request: Score) -> Columns:
        """Always refused: a score has no noise."""
        raise outside_the_account("asks for the rows' loss, accuracy or features")

    def fit(self, request: Fit) -> Fitted:
        """Take as many private steps as the request has planned. The diagnostics can be reported, not acted on."""
        self._check(request)
        rows, groups = self.tables[request.tables[0]]
        request = replace(request, tables=tables_of(rows, len(request)))
        privacy = self.ledger.privacy
        ids = request.clients
        steps = request.plan.steps
        expected = request.work.batch_for(groups.sizes[ids])
        rates = expected / np.maximum(groups.sizes[ids], 1)

        # With the steps so far in the key, no two fits share a batch or noise, whatever keys the algorithm gave them.
        before = np.array([self.ledger.taken[client] + self.taken[client] for client in ids.tolist()])
        secret = privacy.generator(self.context.seed, "private steps").integers(2**63, dtype=np.uint64)
        keys = randomness.mix(randomness.mix(request.keys ^ secret, ids), before)

        is_rehearsal = self.use is Use.REHEARSAL
        gradients = _gradients_in_a_step(self.context, request)
        clip = np.full(len(request), privacy.clip)
        # k gradients of one batch, each with √k times the noise, give away as much as one.
        multiplier = 0 if is_rehearsal else privacy.multiplier * math.sqrt(gradients)
        deviation = clip * multiplier
        divisor = np.ones(len(request)) if self.context.task.criterion.reduction == "sum" else expected.astype(float)
        steps_to_run = steps.clip(max=1) if is_rehearsal else steps  # its charges still list all steps
        plan = plan_poisson(groups.of(ids), keys, steps_to_run, rates)
        private = PrivateSteps(clip, deviation, divisor, gradients, self._rows_at_once(request, groups))
        fitted = self.engine.fit(replace(request, plan=plan, keys=keys, privacy=private))

        self._require_constant_buffers(request.start.buffers, fitted.buffers)
        for charge in map(Charge, ids.tolist(), rates.tolist(), steps.tolist()):
            if charge.steps:
                self.charges.append(charge)
            self.taken[charge.client] += charge.steps
        # The real sizes of the batches are a secret, and weights and simulated time follow `samples`.
        return marked(replace(fitted, samples=request.plan.samples(None)))

    def _check(self, request: Fit) -> None:
        """Refuse a request that the accounting does not cover."""
        if self.use not in (Use.TRAINING, Use.REHEARSAL):
            raise outside_the_account("also trains when it is evaluated")
        objective = request.objective
        models = [vars(model) for model in (request.start, *objective.teachers.values())]
        require_unmarked([*models, request.anchor, request.shift, dict(objective.tensors), dict(objective.variables)])
        table = request.tables[0]
        if table not in self.tables or len(set(request.tables)) > 1 or request.batches_per_step > 1:
            raise outside_the_account("puts its own batches together, which are then no Poisson samples")
        if objective.variables and request.gradient is None:
            raise outside_the_account("trains variables beside the model, whose gradients get no noise")
        if len(np.unique(request.clients)) < len(request):
            raise outside_the_account("has a client twice in one fit")
        if request.work.max_samples is not None and self.context.task.units(self.tables[table][0]) is not None:
            raise InputError(
                "Under privacy=example the number of steps must not depend on the rows, but local.max_samples counts "
                "their tokens or frames. Use local.steps."
            )

    def _rows_at_once(self, request: Fit, groups: Groups) -> int:
        """How many rows' gradients a pass may take. Each loss is tried once, also if it is made anew in every round."""
        key = self.context, code_of(request.objective.loss)
        if key not in self.rows_at_once:
            spread = np.linspace(0, len(groups.rows) - 1, TRIAL_ROWS).astype(int)
            batch = sample_batch(self.context, request.tables[0], groups.rows[spread])
            self.rows_at_once[key] = rows_at_once(self.context, select(request, slice(1)), batch)
            if self.rows_at_once[key] == 1:
                log.info("DP-SGD takes one row at a time with this model and loss, which is slower")
        return self.rows_at_once[key]

    def _require_constant_buffers(self, before: Tensor, after: Tensor) -> None:
        buffers = self.context.layout.buffers
        if not buffers.size:
            return
        changed = (before != after).any(0)
        if not changed.any():  # the usual case, with a single host-device sync
            return
        for name, values in zip(buffers.names, changed.split(buffers.sizes), strict=True):
            if values.any():
                raise InputError(
                    f"Training changes the buffer '{name}' without noise, which voids privacy=example. Use a model "
                    "that keeps no running statistics, as with model.norm=group."
                )


def _gradients_in_a_step(context: TrainingContext, request: Fit) -> int:
    """How many gradients the request's rule asks for. It is given zeros, so no row is read."""
    asked = 0

    def zeros(weights: Tensor, batch: int) -> Tensor:
        nonlocal asked
        asked += 1
        return torch.zeros_like(request.start.weights)

    if request.gradient is not None:
        named = ClientConstants.of(context, request).named
        variables = request.objective.variables
        with torch.no_grad():
            scratch = {name: variable.clone() for name, variable in variables.items()}
            request.gradient(Step(request.start.weights.clone(), zeros, named, scratch))
    return max(asked, 1)
