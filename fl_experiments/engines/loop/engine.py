"""The reference engine: any module and any torch optimizer, one client at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.device_memory import Share, budget, has_own_memory
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import supervised
from fl_experiments.core.requests import CLIENT, Fit, Fitted, Score, join_columns, select
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import batches
from fl_experiments.engines.learner import Piece, StepSums
from fl_experiments.engines.loop.learner import ModuleLearner, recording_inputs
from fl_experiments.engines.loop.pieces import Steps, time_chunks
from fl_experiments.optim.optimizers import grouped, set_rate
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.draws import keyed_draws

BLOCK_BYTES = 32 << 20
"""The most bytes of weights in a block, unless the device has a memory of its own."""


class LoopEngine:
    """Writes each client's model into the one module in turn, and trains or scores that."""

    name = "loop"

    def __init__(self, context: TrainingContext, block: int | None = None) -> None:
        self.context = context
        self.learner = ModuleLearner(context)
        room = budget(context.device, Share.BLOCK) if has_own_memory(context.device) else BLOCK_BYTES
        self.block = block or int(np.clip(room // (context.layout.weights.size * context.dtype.itemsize), 1, 64))

    def fit(self, request: Fit) -> Fitted:
        """Train each client of the request in turn."""
        context = self.context
        clients = len(request)
        start = request.start
        result = Model(start.weights.new_empty(start.weights.shape), start.buffers.new_empty(start.buffers.shape))
        variables = {name: each.new_empty(each.shape) for name, each in request.objective.variables.items()}
        states = None if request.optimizer_state is None else torch.zeros_like(request.optimizer_state)
        kept = None if states is None else context.kept_state(variables)
        sums = StepSums(context, clients, under_vmap=request.takes_rows_together)
        steps = np.zeros(clients)
        samples = np.zeros(clients, np.int64)
        for client in range(clients):
            single = select(request, slice(client, client + 1))
            context.layout.write(Model(single.start.weights[0], single.start.buffers[0]))
            planned = Steps(context, single, keyed=single.objective.loss is not supervised)
            tensors, before_step = self._prepare_learner(single, planned)
            if kept and single.optimizer_state is not None:
                kept.load(single.optimizer_state[0], self.learner.optimizer, tensors)
            sums.add(slice(client, client + 1), self.learner.train(single, planned, before_step))
            steps[client] = planned.count
            samples[client] = planned.samples
            context.layout.read(out=Model(result.weights[client], result.buffers[client]))
            for name, variable in self.learner.variables.items():
                variables[name][client] = variable.detach()[0]
            if kept and states is not None:
                kept.save(states[client], self.learner.optimizer, tensors)
        fitted = sums.fitted(result.weights, result.buffers, steps, samples)
        is_row_by_row = request.privacy and request.privacy.rows_at_once == 1
        path = "one row at a time" if is_row_by_row else "one client at a time"
        return replace(fitted, optimizer_state=states, variables=variables, path=path)

    def _prepare_learner(self, single: Fit, planned: Steps) -> tuple[list[Tensor], Callable[[], None] | None]:
        """Give the learner one client's variables and a fresh optimizer.

        Returns the tensors that it trains, and what to call before each step if the rate has a schedule.
        """
        context = self.context
        learner = self.learner
        learner.variables = {name: each.clone().requires_grad_() for name, each in single.objective.variables.items()}
        tensors = [*context.layout.weights.tensors, *learner.variables.values()]
        plain = [1.0] * len(learner.variables)
        make = single.optimizer or context.optimizer
        learner.optimizer = grouped(make, tensors, [*context.rate_scales, *plain], [*context.decay_scales, *plain])
        rate = float(single.rate[0])
        decay = (
            learner.optimizer.defaults.get("weight_decay", 0.0) if single.optimizer else float(single.weight_decay[0])
        )
        set_rate(learner.optimizer, rate, decay)
        if single.schedule is None:
            return tensors, None
        total = planned.total()
        factors = map(single.schedule, (step / total for step in range(total)))
        return tensors, lambda: set_rate(learner.optimizer, rate * next(factors), decay)

    @torch.no_grad()
    def score(self, request: Score) -> Columns:
        """Measure each client's model on its planned rows, in eval mode."""
        context = self.context
        parts = []
        context.module.eval()
        for client in range(len(request)):
            single = select(request, slice(client, client + 1))
            context.layout.write(Model(single.start.weights[0], single.start.buffers[0]))
            for batch, rows in batches(context, single):
                with recording_inputs(context.layout.head_layer if request.features else None) as seen:
                    output = self.predict(batch)
                with self._keyed_draws("measure", batch):
                    owners = np.full(len(rows), client)
                    features = seen[-1] if seen else None
                    parts.append(score_columns(context, output, batch, rows, owners, features, request.outputs))
        return join_columns(parts)

    def predict(self, batch: Batch) -> Any:
        """The module's output. Under truncated BPTT it passes through time in chunks, as in training."""
        with self.context.autocast(), self._keyed_draws("forward", batch):
            pieces = time_chunks(self.context, Piece(batch))
            outputs = [self.learner.run(self.context.module, piece.batch) for piece in pieces]
        if len(outputs) == 1:
            return outputs[0]
        if outputs[0].dim() == 3:
            return torch.cat(outputs, 1)
        return sum(output * piece.batch["ends"][:, None] for output, piece in zip(outputs, pieces, strict=True))

    def _keyed_draws(self, purpose: str, batch: Batch) -> AbstractContextManager[None]:
        """In evaluation a user's task draws by the batch's first row, so it draws the same in every round."""
        context = self.context
        if context.task.is_built_in:
            return nullcontext()
        return keyed_draws(context.task, context.device, context.seed, purpose, int(batch["key"][0]))


def score_columns(
    context: TrainingContext,
    output: Any,
    batch: Batch,
    rows: np.ndarray,
    clients: np.ndarray,
    features: Tensor | None = None,
    with_output: bool = False,
) -> Columns:
    """The columns that `Engine.score` gives for one batch."""
    output = context.full_precision(output)
    loss = context.task.loss(output, batch)
    columns = {"loss": loss.total, "denominator": loss.denominator}
    if features is not None:
        columns |= {"features": context.full_precision(features).flatten(1), "y": batch["y"]}
    if with_output:
        columns["output"] = output
    columns |= {"row": torch.from_numpy(rows), CLIENT: torch.from_numpy(clients)}
    return context.task.measure(output, batch) | columns
