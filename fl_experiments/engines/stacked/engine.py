"""The stacked engine: many clients as one computation.

Clients are sorted by their number of steps. The active ones are then always the first few, and a client that has
finished is simply left out of the later steps.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fl_experiments.core.layout import Model
from fl_experiments.core.plan import PADDING
from fl_experiments.core.requests import Fit, Score, Trained, join_columns, select, supervised
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import Chunk, chunks
from fl_experiments.engines.loop.engine import measured
from fl_experiments.engines.stacked import optimizers as stacked_optimizers
from fl_experiments.engines.stacked.kernels import deferred, fused
from fl_experiments.engines.stacked.kernels.dense import moving_tensors
from fl_experiments.engines.stacked.layers import Mode, Own
from fl_experiments.engines.stacked.optimizers import OptimizerState
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.step import ClientConstants, Learner, Piece, Shares, on_device, step
from fl_experiments.engines.tally import Tally
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.task import Columns


def run_task(
    context: TrainingContext, program: Program, bound: Sequence[Own], mode: Mode, batch: Batch, clients: int
) -> Any:
    """The task's forward pass, with a model that takes and gives the rows of all clients as one batch."""

    def model(*inputs: Any, **named: Any) -> Any:
        inputs, named = tree_map(lambda rows: rows.unflatten(0, (clients, -1)), (inputs, named))
        return tree_map(lambda stacked: stacked.flatten(0, 1), program(bound, mode, *inputs, **named))

    return context.task.forward(model, batch)


class StackedLearner(Learner):
    """Takes the general step for a fixed set of active clients."""

    def __init__(
        self,
        engine: "StackedEngine",
        request: Fit,
        weights: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        constants: ClientConstants,
        optimizer: OptimizerState,
    ) -> None:
        self.engine, self.context, self.request = engine, engine.context, request
        self.constants, self.optimizer = constants, optimizer
        self.weights, self.buffers, self.clients = weights, list(buffers.values()), len(weights[0])
        self.leaves = [tensor.detach().requires_grad_() for tensor in weights]
        named = dict(zip(self.context.layout.weights.names, self.leaves, strict=True))
        self.bound = engine.training.bind(named | dict(buffers), self.clients)
        self.teachers = {name: engine.scoring.bind(each, self.clients) for name, each in constants.teachers.items()}
        self.draws = 0

    def train(self, chunk: Chunk) -> Iterator[Shares]:
        width = chunk.rows.shape[2]
        size = self.request.work.micro_batch_size or width
        padded = (chunk.rows[..., -1] == PADDING).any(1)
        for number in range(len(chunk.rows)):
            self.draws = 0
            real = chunk.real[number] if padded[number] and chunk.real is not None else None
            pieces = [
                Piece(
                    {name: column[number, :, rows].flatten(0, 1) for name, column in chunk.batch.items()},
                    None if real is None else real[:, rows],
                )
                for rows in (slice(start, start + size) for start in range(0, width, size))
            ]
            yield step(self, self.request.objective, self.request.work, pieces)

    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        keys = batch["key"].view(self.clients, -1) if "key" in batch else None
        mode = Mode(teacher is None, piece.real, keys, self.draws)
        program, bound = (
            (self.engine.scoring, self.teachers[teacher]) if teacher else (self.engine.training, self.bound)
        )
        output = run_task(self.context, program, bound, mode, batch, self.clients)
        self.draws = mode.draws
        return (output, mode.features.flatten(0, 1)) if features and mode.features is not None else output

    def gradients(self, fill: bool) -> dict[int, Tensor]:
        for leaf in self.leaves:
            if fill and leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
        return {number: leaf.grad for number, leaf in enumerate(self.leaves) if leaf.grad is not None}

    def update(self, live: Tensor | None) -> None:
        stacked_optimizers.update(self.context, self.optimizer, self.weights, self.gradients(fill=False), live)
        for leaf in self.leaves:
            leaf.grad = None


class StackedEngine:
    name = "stacked"

    def __init__(self, context: TrainingContext, training: Program, scoring: Program, block: int) -> None:
        self.context, self.training, self.scoring, self.block = context, training, scoring, block
        self.obstacle, self.sections = fused.obstacle(context, training), fused.Sections(context, training)

    def fit(self, request: Fit) -> Trained:
        if (order := _by_falling_steps(request)) is not None:
            return select(self.fit(select(request, order)), np.argsort(order))
        context, layout, clients = self.context, self.context.layout, len(request)
        fuses, first = self.obstacle is None and fused.is_ordinary(request), self.sections.deferrable
        if not (fuses and first is not None and deferred.pays(context, first, request)):
            first = None
        starts = enumerate(layout.weights.split(request.start.weights))
        weights = {number: _own_copy(tensor) for number, tensor in starts if number != first}
        buffers = dict(
            zip(layout.buffers.names, map(_own_copy, layout.buffers.split(request.start.buffers)), strict=True)
        )
        rate, samples = on_device(context, request.rate), request.plan.samples(None)
        matrix, request = (None, request) if first is None else deferred.Deferred.of(context, first, request)
        if fuses:
            parts = [moving_tensors(context, request, weights), buffers, rate, matrix]
            tally = self._train(request, partial(fused.FusedLearner, context, self.sections), parts)
        else:
            decay = on_device(context, request.weight_decay) if request.weight_decay.any() else None
            state = OptimizerState.fresh(context.optimizer, tensors := list(weights.values()), rate, decay)
            parts = [tensors, buffers, ClientConstants.of(context, request), state]
            tally = self._train(request, partial(StackedLearner, self, request), parts)
        flat: Any = layout.weights.join(list(weights.values()), clients)
        if matrix is not None:
            flat = matrix.result(request.start.weights[0], sum(layout.weights.sizes[:first]), flat)
        result = Model(flat, layout.buffers.join(list(buffers.values()), clients))
        return tally.trained(result, request.plan.steps, samples)

    def _train(
        self, request: Fit, learner_for: Callable[..., fused.FusedLearner | StackedLearner], parts: list[Any]
    ) -> Tally:
        """Whenever clients finish, a new learner takes over the others' share of the `parts`."""
        tally, active = Tally(self.context, len(request)), 0
        keyed = self.training.random or request.objective.loss is not supervised
        for chunk in chunks(self.context, request, keyed):
            if chunk.clients != active:
                active = chunk.clients
                learner = learner_for(*(parts if active == len(request) else select(parts, slice(active))))
            tally.add(slice(active), learner.train(chunk))
        return tally

    @torch.no_grad()
    def score(self, request: Score) -> Columns:
        order = _by_falling_steps(request)
        if order is None:
            order = np.arange(len(request))
        else:
            request = select(request, order)
        context, parts = self.context, []
        tensors = {name: tensor.contiguous() for name, tensor in context.layout.named(request.start).items()}
        for chunk in chunks(context, request):
            bound = self.scoring.bind(select(tensors, slice(chunk.clients)), chunk.clients)
            for number, rows in enumerate(chunk.rows):
                batch = {name: column[number].flatten(0, 1) for name, column in chunk.batch.items()}
                with context.autocast():
                    output = run_task(context, self.scoring, bound, Mode(training=False), batch, chunk.clients)
                owners = np.repeat(order[: chunk.clients], rows.shape[1])
                parts.append(measured(context, output, batch, rows.reshape(-1), owners))
        columns = join_columns(parts)
        return {name: column[columns["row"] != PADDING] for name, column in columns.items()}


def _by_falling_steps(request: Score) -> np.ndarray | None:
    steps = request.plan.steps
    return None if (steps[:-1] >= steps[1:]).all() else np.argsort(-steps, kind="stable")


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
