"""The reference engine: any module and any torch optimizer, one client at a time."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import supervised
from fl_experiments.core.requests import CLIENT, Fit, Score, Trained, with_fields
from fl_experiments.core.trees import join_columns, select
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import batches
from fl_experiments.engines.learner import Piece
from fl_experiments.engines.loop.learner import ModuleLearner, inputs_of
from fl_experiments.engines.loop.pieces import Steps, time_chunks
from fl_experiments.engines.tally import Tally
from fl_experiments.optim.scheduled import grouped, set_rate
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.draws import keyed_draws

BLOCK_BYTES = 32 << 20


class LoopEngine:
    """Writes each client's model into the one module in turn, and trains or scores that."""

    name = "loop"

    def __init__(self, context: TrainingContext, block: int | None = None) -> None:
        self.context, self.learner = context, ModuleLearner(context)
        self.block = block or int(np.clip(BLOCK_BYTES // (context.layout.weights.size * context.dtype.itemsize), 1, 64))

    def fit(self, request: Fit) -> Trained:
        """Train each client of the request in turn."""
        context, layout, clients = self.context, self.context.layout, len(request)
        result = Model(*(flat.new_empty(flat.shape) for flat in (request.start.weights, request.start.buffers)))
        tally, steps, samples = Tally(context, clients), np.zeros(clients), np.zeros(clients, np.int64)
        states = None if request.optimizer_state is None else np.empty(clients, object)
        variables = {name: each.new_empty(each.shape) for name, each in request.objective.variables.items()}
        for client in range(clients):
            one = select(request, slice(client, client + 1))
            layout.write(Model(one.start.weights[0], one.start.buffers[0]))
            self._prepare_learner(one)
            planned = Steps(context, one, keyed=one.objective.loss is not supervised)
            tally.add(slice(client, client + 1), self.learner.train(one, planned))
            steps[client], samples[client] = planned.count, planned.samples
            layout.read(out=Model(result.weights[client], result.buffers[client]))
            for name, variable in self.learner.variables.items():
                variables[name][client] = variable.detach()[0]
            if states is not None:
                states[client] = self.learner.optimizer.state_dict()
        trained = tally.trained(result, steps, samples)
        path = f"one {'row' if request.privacy and request.privacy.rows_at_once == 1 else 'client'} at a time"
        return with_fields(trained, optimizer_state=states, variables=variables, path=path)

    def _prepare_learner(self, one: Fit) -> None:
        """Give the learner the variables and the optimizer of a request for one client."""
        context, learner = self.context, self.learner
        learner.variables = {name: each.clone().requires_grad_() for name, each in one.objective.variables.items()}
        tensors, plain = [*context.layout.weights.tensors, *learner.variables.values()], [1.0] * len(learner.variables)
        learner.optimizer = grouped(
            context.optimizer, tensors, [*context.rate_scales, *plain], [*context.decay_scales, *plain]
        )
        if one.optimizer_state is not None and (state := one.optimizer_state[0]):
            learner.optimizer.load_state_dict(copy.deepcopy(state))
        set_rate(learner.optimizer, float(one.rate[0]), float(one.weight_decay[0]))

    @torch.no_grad()
    def score(self, request: Score) -> Columns:
        """Measure each client's model on its planned rows, in eval mode."""
        context, parts = self.context, []
        context.module.eval()
        for client in range(len(request)):
            one = select(request, slice(client, client + 1))
            context.layout.write(Model(one.start.weights[0], one.start.buffers[0]))
            for batch, rows in batches(context, one):
                with inputs_of(context.layout.head_layer if request.features else None) as seen:
                    output = self.predict(batch)
                with self._keyed_draws("measure", batch):
                    parts.append(measured(context, output, batch, rows, np.full(len(rows), client), *seen[-1:]))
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


def measured(
    context: TrainingContext,
    output: Any,
    batch: Batch,
    rows: np.ndarray,
    clients: np.ndarray,
    features: Tensor | None = None,
) -> Columns:
    """The columns that `Engine.score` gives for one batch."""
    output = context.full_precision(output)
    loss = context.task.loss(output, batch)
    found = {"loss": loss.total, "denominator": loss.denominator}
    if features is not None:
        found |= {"features": context.full_precision(features).flatten(1), "y": batch["y"]}
    return (
        context.task.measure(output, batch) | found | {"row": torch.from_numpy(rows), CLIENT: torch.from_numpy(clients)}
    )
