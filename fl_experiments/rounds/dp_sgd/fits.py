"""Turns an ordinary request into DP-SGD. The engine that algorithms get under `privacy=example` serves nothing else."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.groups import Groups
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Step
from fl_experiments.core.plan import plan_poisson
from fl_experiments.core.requests import Engine, Fit, PrivateSteps, Score, Trained, tables_of, with_fields
from fl_experiments.core.trees import select
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.learner import ClientConstants
from fl_experiments.engines.loop.row_trial import TRIAL_ROWS, require_layers_for_single_rows, rows_at_once
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.gaussian import ExamplePrivacy
from fl_experiments.rounds.dp_sgd.ledger import Ledger
from fl_experiments.rounds.dp_sgd.sealing import SealedRows, marked, outside_the_account, require_unmarked
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


class DpSgd:
    """A run's DP-SGD. `ledger` has what it has cost, and `federation` is the data as algorithms see it."""

    def __init__(self, privacy: ExamplePrivacy, context: TrainingContext, federation: Federation, seed: int) -> None:
        require_layers_for_single_rows(context.module)
        if context.bptt.mode == "streaming":
            raise InputError(
                "privacy=example accounts for each step by itself, but bptt.mode=streaming carries a row from step to "
                "step. Use bptt.mode=chunked."
            )
        self.privacy, self.context, self.seed, self.ledger = privacy, context, seed, Ledger(privacy)
        self._sealed: dict[Rows, SealedRows] = {}
        self._tables: dict[Rows, tuple[Rows, Groups]] = {}
        self._rows_at_once: dict[Any, int] = {}
        self._real = federation
        self.federation = replace(federation, rows=self.sealed(federation.rows), classes=None)
        self._tables[self.federation.without_labels] = federation.without_labels, federation.unlabelled

    def sealed(self, rows: Rows) -> SealedRows:
        """What stands for a table of the clients' training rows."""
        if rows not in self._sealed:
            self._sealed[rows] = SealedRows(rows)
            self._tables[self._sealed[rows]] = rows, self._real.train
        return self._sealed[rows]

    def opened(self, request: Fit) -> tuple[Fit, np.ndarray, Groups]:
        """An algorithm's request with its real table, and the numbers and rows of its clients."""
        table = request.tables[0]
        if table not in self._tables or len(set(request.tables)) > 1 or request.batches_per_step > 1:
            raise outside_the_account("puts its own batches together, which are then no Poisson samples")
        if request.objective.variables and request.gradient is None:
            raise outside_the_account("trains variables beside the model, whose gradients get no noise")
        rows, groups = self._tables[table]
        ids = np.zeros(len(request), np.int64)
        ids[request.plan.steps > 0] = self._real.client[request.plan.first_batches()[:, 0]]
        return replace(request, tables=tables_of(rows, len(request))), ids, groups.of(ids)

    def fit(
        self,
        serve: Callable[[Fit], Trained],
        request: Fit,
        ids: np.ndarray,
        groups: Groups,
        trial: Ledger | None = None,
    ) -> Trained:
        """Serve a request by DP-SGD, with as many steps as it has planned, and charge them.

        Args:
            serve: An engine's `fit`.
            request: The ordinary request.
            ids: The accounts to charge.
            groups: The rows of each, from which the batches are drawn.
            trial: A ledger to charge in place of the run's. Only one step is then taken, and without noise.
        """
        context, steps, clip = self.context, request.plan.steps, np.full(len(request), self.privacy.clip)
        if request.work.max_samples is not None and context.task.units(request.tables[0]) is not None:
            raise InputError(
                "Under privacy=example the number of steps must not depend on the rows, but local.max_samples counts "
                "their tokens or frames. Use local.steps."
            )
        sizes = np.maximum(groups.sizes, 1)
        expected = np.minimum(request.work.batch_size or sizes, sizes)
        before = (trial or self.ledger).charge(ids, expected / sizes, steps)
        # With the steps so far in the key, no two fits share a batch or noise, whatever keys the algorithm gave them.
        secret = self.privacy.generator(self.seed, "private steps").integers(2**63, dtype=np.uint64)
        keys = randomness.mix(randomness.mix(request.keys ^ secret, ids), before)

        gradients = _gradients_in_a_step(context, request)
        # k gradients of one batch, each with √k times the noise, give away as much as one.
        deviation = clip * (0 if trial else self.privacy.multiplier * math.sqrt(gradients))
        divisor = np.ones(len(request)) if context.task.criterion.reduction == "sum" else expected.astype(float)
        plan = plan_poisson(groups, keys, steps.clip(max=1) if trial else steps, expected / sizes)
        private = PrivateSteps(clip, deviation, divisor, gradients, self._tried(request))
        trained = serve(replace(request, plan=plan, keys=keys, privacy=private))

        self._require_constant_buffers(request.start.buffers, trained.buffers)
        # The real sizes of the batches are a secret, and weights and simulated time follow `samples`.
        return with_fields(trained, samples=request.plan.samples(None))

    def _tried(self, request: Fit) -> int:
        """The verdict of `rows_at_once`. Each loss is tried once, also if it is made anew in every round."""
        loss: Any = request.objective.loss
        loss = loss.func if isinstance(loss, partial) else loss
        if (key := getattr(loss, "__code__", type(loss))) not in self._rows_at_once:
            table, real = request.tables[0], self._real
            pool = (real.unlabelled if table is real.without_labels else real.train).rows
            batch = sample_batch(self.context, table, pool[np.linspace(0, len(pool) - 1, TRIAL_ROWS).astype(int)])
            self._rows_at_once[key] = rows_at_once(self.context, select(request, slice(1)), batch)
            if self._rows_at_once[key] == 1:
                log.info("DP-SGD takes one row at a time with this model and loss, which is slower")
        return self._rows_at_once[key]

    def _require_constant_buffers(self, before: Tensor, after: Tensor) -> None:
        if (buffers := self.context.layout.buffers).size and (changed := (before != after).any(0)).any():
            name = next(
                name for name, part in zip(buffers.names, changed.split(buffers.sizes), strict=True) if part.any()
            )
            raise InputError(
                f"Training changes the buffer '{name}' without noise, which voids privacy=example. Use a model that "
                "keeps no running statistics, as with model.norm=group."
            )


def _gradients_in_a_step(context: TrainingContext, request: Fit) -> int:
    """How many gradients the request's rule asks for. It is given zeros, so no row is read."""
    asked = 0

    def zeros(weights: Tensor, batch: int) -> Tensor:
        nonlocal asked
        asked += 1
        return torch.zeros_like(request.start.weights)

    if request.gradient is not None:
        named, variables = ClientConstants.of(context, request).named, request.objective.variables
        with torch.no_grad():
            scratch = {name: variable.clone() for name, variable in variables.items()}
            request.gradient(Step(request.start.weights.clone(), zeros, named, scratch))
    return max(asked, 1)


class PrivateEngine:
    """The engine of the `Clients` that an algorithm gets. `purpose` is that of `Trainer.clients`.

    It serves the fits of a round's training and charges them. Those of a trial go to a `trial` ledger of its own.
    """

    def __init__(self, dp_sgd: DpSgd, engine: Engine, purpose: str) -> None:
        self.dp_sgd, self.engine, self.name, self.block = dp_sgd, engine, engine.name, engine.block
        self.trains = purpose in ("batches", "trial")
        self.trial = Ledger(dp_sgd.privacy) if purpose == "trial" else None

    def fit(self, request: Fit) -> Trained:
        """Serve the request by DP-SGD. The result's diagnostics can be reported, and not be acted on."""
        if not self.trains:
            raise outside_the_account("also trains when it is evaluated")
        objective = request.objective
        models = [vars(model) for model in (request.start, *objective.teachers.values())]
        require_unmarked([*models, request.anchor, request.shift, dict(objective.tensors), dict(objective.variables)])
        request, ids, groups = self.dp_sgd.opened(request)
        # A buffer's joined request that fails is served again in parts, which must not pay twice.
        fit = self.dp_sgd.ledger.undone_on_error(
            lambda ids: self.dp_sgd.fit(self.engine.fit, request, ids, groups, self.trial)
        )
        return marked(fit(ids))

    def score(self, request: Score) -> Columns:
        """Always refused: a score has no noise."""
        raise outside_the_account("asks for the rows' loss, accuracy or features")
