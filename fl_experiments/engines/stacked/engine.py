"""The stacked engine: many clients as one computation.

Clients are sorted by their number of steps. The active ones are then always the first few, and a client that has
finished is simply left out of the later steps.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import supervised
from fl_experiments.core.plan import PADDING
from fl_experiments.core.requests import Fit, Request, Score, Trained, with_fields
from fl_experiments.core.trees import join_columns, select
from fl_experiments.engines.feed import chunks
from fl_experiments.engines.loop.engine import LoopEngine, measured
from fl_experiments.engines.stacked.general import StackedLearner, features_of
from fl_experiments.engines.stacked.kernels import deferred, fused
from fl_experiments.engines.stacked.kernels.dense import moving_tensors
from fl_experiments.engines.stacked.layers import Mode
from fl_experiments.engines.stacked.optimizers import OptimizerState
from fl_experiments.engines.stacked.paths import FUSED, GENERAL, PATHS, TrainingPath
from fl_experiments.engines.stacked.program import Program, run_task
from fl_experiments.engines.stacked.safety import Unstackable
from fl_experiments.engines.stacked.separation import MIXES_CLIENTS, keeps_clients_apart
from fl_experiments.engines.step import ClientConstants, on_device
from fl_experiments.engines.tally import Tally
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.tasks.context import TrainingContext


class StackedEngine:
    """Serves each request by the fastest of the `PATHS` that supports it, or else by the loop engine."""

    name = "stacked"

    def __init__(self, context: TrainingContext, training: Program, scoring: Program, block: int) -> None:
        self.context, self.training, self.scoring, self.block = context, training, scoring, block
        self.obstacle, self.sections = fused.obstacle(context, training), fused.Sections(context, training)
        self.loop = LoopEngine(context, block)
        self.separable: dict[tuple[Any, ...], bool] = {}

    def fit(self, request: Fit) -> Trained:
        path, reason = self._choose(request)
        try:
            trained = self.loop.fit(request) if path is None else self._fit(request, path)
        except Unstackable as error:  # nothing is lost, since a request is never changed
            trained, reason = self.loop.fit(request), str(error)
        return with_fields(trained, path=trained.path + f", because {reason}" * bool(reason))

    def _choose(self, request: Fit) -> tuple[TrainingPath | None, str]:
        """The first path that can serve the request, or None for the loop engine; and why the one before it cannot."""
        used, reason = request.fields_in_use(), ""
        for path in PATHS:
            if missing := used - path.supports:
                reason = f"the fit sets {', '.join(sorted(missing))}"
            elif path is FUSED and self.obstacle:
                reason = self.obstacle
            elif used & {"objective.loss", "gradient"} and not self._is_separable(request):
                reason = MIXES_CLIENTS
            else:
                return path, reason
        return None, reason

    def _is_separable(self, request: Fit) -> bool:
        """Tried once for each function, also if the algorithm makes a new closure of it in every round."""
        functions = (
            each.func if isinstance(each, partial) else each for each in (request.objective.loss, request.gradient)
        )
        key = tuple(getattr(each, "__code__", type(each)) for each in functions)
        if key not in self.separable and request.plan.steps.any():
            plain = copy.copy(self)
            plain.context = copy.copy(self.context)
            plain.context.optimizer, plain.context.bfloat16 = OptimizerRecipe(), False
            self.separable[key] = keeps_clients_apart(partial(plain._fit, path=GENERAL), request)
        return self.separable.get(key, True)

    def _fit(self, request: Fit, path: TrainingPath) -> Trained:
        if (order := _by_falling_steps(request)) is not None:
            return select(self._fit(select(request, order), path), np.argsort(order))
        context, layout, clients = self.context, self.context.layout, len(request)
        first = self.sections.deferrable if path is FUSED else None
        if first is not None and not deferred.pays(context, first, request):
            first = None
        starts = enumerate(layout.weights.split(request.start.weights))
        weights = {number: _own_copy(tensor) for number, tensor in starts if number != first}
        buffers = dict(
            zip(layout.buffers.names, map(_own_copy, layout.buffers.split(request.start.buffers)), strict=True)
        )
        rate, samples = on_device(context, request.rate), request.plan.samples(None)
        matrix, request = (None, request) if first is None else deferred.Deferred.of(context, first, request)
        if path is FUSED:
            parts = [moving_tensors(context, request, weights), buffers, rate, matrix]
            tally = self._train(request, partial(fused.FusedLearner, context, self.sections), parts)
        else:
            decay = on_device(context, request.weight_decay) if request.weight_decay.any() else None
            state = OptimizerState.fresh(context.optimizer, tensors := list(weights.values()), rate, decay)
            parts = [tensors, buffers, ClientConstants.of(context, request), state]
            tally = self._train(
                request, partial(StackedLearner, (self.training, self.scoring), context, request), parts
            )
        flat: Any = layout.weights.join(list(weights.values()), clients)
        if matrix is not None:
            flat = matrix.result(request.start.weights[0], sum(layout.weights.sizes[:first]), flat)
        result = Model(flat, layout.buffers.join(list(buffers.values()), clients))
        name = path.name + " with the first layer in factors" * (matrix is not None)
        return with_fields(tally.trained(result, request.plan.steps, samples), path=name)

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
        head = self.context.layout.head_layer if request.features else None
        if head is not None and self.scoring.path == "layers" and all(op.layer is not head for op in self.scoring.ops):
            return self.loop.score(request)  # the head lies inside another layer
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
                mode = Mode(chunk.clients, head=head)
                with context.autocast():
                    output = run_task(context, self.scoring, bound, mode, batch)
                owners = np.repeat(order[: chunk.clients], rows.shape[1])
                parts.append(
                    measured(context, output, batch, rows.reshape(-1), owners, features_of(mode) if head else None)
                )
        columns = join_columns(parts)
        return {name: column[columns["row"] != PADDING] for name, column in columns.items()}


def _by_falling_steps(request: Request) -> np.ndarray | None:
    steps = request.plan.steps
    return None if (steps[:-1] >= steps[1:]).all() else np.argsort(-steps, kind="stable")


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
