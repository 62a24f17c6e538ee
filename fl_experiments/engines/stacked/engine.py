"""The stacked engine: many clients as one computation.

Clients are sorted by their number of steps. The active ones are then always the first few, and a client that has
finished is simply left out of the later steps.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.core.device_memory import has_own_memory
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import supervised
from fl_experiments.core.plan import PADDING
from fl_experiments.core.requests import (
    Engine,
    Fit,
    Fitted,
    Request,
    Score,
    Weights,
    code_of,
    computed,
    in_float64,
    join_columns,
    select,
)
from fl_experiments.engines.feed import ROWS_WORTH_A_CHUNK, chunks
from fl_experiments.engines.guard import checked_on_host
from fl_experiments.engines.learner import ClientConstants, GradientWatch, StepSums, on_device
from fl_experiments.engines.loop.copies import CopyingLoop
from fl_experiments.engines.loop.engine import LoopEngine, score_columns
from fl_experiments.engines.stacked.front import FrozenFront, front_length
from fl_experiments.engines.stacked.general import StackedLearner, features_of
from fl_experiments.engines.stacked.kernels import deferred, fused
from fl_experiments.engines.stacked.kernels.dense import sgd_tensors
from fl_experiments.engines.stacked.layers import Mode, Unstackable
from fl_experiments.engines.stacked.optimizers import OptimizerState
from fl_experiments.engines.stacked.paths import COMPILED, FUSED, GENERAL, PATHS, TrainingPath
from fl_experiments.engines.stacked.program import Program, run_task
from fl_experiments.engines.stacked.pure import NotCompiled, PureSteps
from fl_experiments.engines.stacked.separation import MIXES_CLIENTS, keeps_clients_apart, verdict_name
from fl_experiments.models.state import left_unchanged
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.tasks.context import TrainingContext


class StackedEngine:
    """Serves each request by the fastest of the `PATHS` that supports it, or else by the loop engine."""

    name = "stacked"
    has_kernels = False
    pure: PureSteps | None = None
    rows_worth_a_chunk = ROWS_WORTH_A_CHUNK

    def __init__(
        self,
        context: TrainingContext,
        training: Program,
        scoring: Program,
        block: int,
        scored_rows: int,
        verdicts: dict[str, bool],
    ) -> None:
        """`scored_rows` is the most rows, of all clients together, that one pass of scoring should take.

        `verdicts` has those of the run's earlier trials, and gets the new ones.
        """
        self.verdicts = verdicts
        self.context = context
        self.training = training
        self.scoring = scoring
        self.block = block
        self.scored_rows = scored_rows
        self.obstacle = fused.obstacle(context, training)
        self.sections = fused.Sections(context, training)
        self.loop: Engine = LoopEngine(context, block)
        self.using_loop = threading.Lock()
        """Held while the loop engine works, since all cores share its module."""
        self.watch = GradientWatch()
        self.separable: dict[tuple[Any, ...], bool] = {}
        self.training_front = _frozen_front(context, training)
        self.scoring_front = _frozen_front(context, scoring)

    def for_workers(self, count: int) -> list[Engine]:
        """A request's state is its own, so the workers differ only in their loop engine, if that can be copied."""
        if not isinstance(self.loop, CopyingLoop):
            return [self] * count
        workers = [copy.copy(self) for _ in range(count)]
        for worker, loop in zip(workers, self.loop.for_workers(count), strict=True):
            worker.loop = loop
            worker.using_loop = threading.Lock()
        return [*workers]

    def is_divisible(self, request: Request) -> bool:
        """Whether the workers' engines can serve this request side by side."""
        if isinstance(request, Fit):
            path, _ = self._choose(request)
            is_stacked = path is not None
        else:
            is_stacked = not self.context.task.spec.sequential
        return is_stacked or (isinstance(self.loop, CopyingLoop) and self.loop.is_divisible(request))

    def fit(self, request: Fit) -> Fitted:
        """Train the request's clients. The result's `path` says how, and why not on a faster path."""
        path, reason = self._choose(request)
        try:
            fitted = None if path is None else self._fit_behind_front(request, path)
        except NotCompiled:  # nothing is lost, since a request is never changed
            return self.fit(request)
        except Unstackable as error:
            fitted = None
            reason = str(error)
        if fitted is None:
            with self.using_loop:
                fitted = self.loop.fit(request)
        return replace(fitted, path=f"{fitted.path}, because {reason}") if reason else fitted

    def _fit_behind_front(self, request: Fit, path: TrainingPath) -> Fitted:
        if request.privacy or path is COMPILED:
            return self._fit(request, path)
        front = self.training_front if request.objective.loss is supervised else None  # another loss may read `x`
        if front is None or (passed := front.apply_to(request)) is None:
            return self._fit(request, path)
        rest = copy.copy(self)
        rest.training = front.rest
        rest.sections = fused.Sections(self.context, front.rest, reads_rows=False)
        fitted = rest._fit(passed, path)
        return replace(fitted, path=f"{fitted.path} behind the frozen front")

    def _choose(self, request: Fit) -> tuple[TrainingPath | None, str]:
        """The first path that can serve the request, or None for the loop engine; and why the one before it cannot."""
        used = request.fields_in_use()
        reason = ""
        for path in PATHS if self.pure else PATHS[1:]:
            if missing := used - path.supports:
                reason = f"the fit sets {', '.join(sorted(missing))}"
            elif path is COMPILED and self.pure and self.pure.obstacle:
                reason = self.pure.obstacle
            elif path is FUSED and self.obstacle:
                reason = self.obstacle
            elif path is FUSED and self.training.may_squeeze and _has_single_rows(request):
                reason = "the model calls squeeze(), and a batch has a single row"
            elif "objective.loss" in used and self.context.task.spec.sequential:
                reason = "the algorithm's loss could depend on the padding in time"
            elif request.privacy and (obstacle := self._obstacle_to_privacy(request)):
                reason = obstacle
            elif used & {"objective.loss", "gradient"} and not self._is_separable(request):
                reason = MIXES_CLIENTS
            else:
                return path, reason
        return None, reason

    def _obstacle_to_privacy(self, request: Fit) -> str:
        """Here only the model sees each row alone. The loop engine does that for an algorithm's own code too."""
        if request.objective.loss is not supervised or request.gradient or not self.context.task.is_built_in:
            return "DP-SGD keeps the rows of another loss or gradient rule apart in the loop engine"
        has_layers = self.training.path == "layers" and not self.has_kernels
        return "" if has_layers else "DP-SGD needs the model's single layers"

    def _is_separable(self, request: Fit) -> bool:
        """Whether the request's loss and gradient rule keep the clients apart.

        Each function is tried once, also if the algorithm makes a new closure of it in every round.
        """
        key = code_of(request.objective.loss), code_of(request.gradient)
        if key not in self.separable and request.plan.steps.any():
            self.separable[key] = self._verdict_on(request)
        return self.separable.get(key, True)

    def _verdict_on(self, request: Fit) -> bool:
        """On an accelerator it is stored with the run, since a resumed run's trial could round otherwise."""
        if self.context.device.type == "cpu":
            return self._keeps_clients_apart(request)
        name = verdict_name(request)
        if name not in self.verdicts:
            self.verdicts[name] = self._keeps_clients_apart(request)
        return self.verdicts[name]

    def _keeps_clients_apart(self, request: Fit) -> bool:
        """A GPU tries in float64 if it can, since a deep model's rounding in float32 can exceed the tolerance."""
        plain = copy.copy(self)
        plain.context = context = copy.copy(self.context)
        context.optimizer = OptimizerRecipe()
        context.bfloat16 = False
        with checked_on_host(context.device):
            if has_own_memory(context.device) and context.dtype != torch.float64:
                with left_unchanged(context.module, torch.float64):
                    fine = plain._in_float64()
                    verdict = keeps_clients_apart(partial(fine._fit, path=GENERAL), request, float64=True)
                if verdict is not None:
                    return verdict
            return bool(keeps_clients_apart(partial(plain._fit, path=GENERAL), request))

    def _in_float64(self) -> "StackedEngine":
        """A copy for the time in which the module's tensors are in float64."""
        fine = copy.copy(self)
        fine.context = replace(self.context)  # it takes its layout and its type from the module
        fine.context.deterministic = self.context.deterministic
        fine.context.task = task = copy.copy(self.context.task)
        task.criterion = copy.copy(task.criterion)
        task.criterion.tensors = in_float64(task.criterion.tensors)
        fine.training, fine.scoring = (
            Program(fine.context, each.ops, each.path, each.training) for each in (self.training, self.scoring)
        )
        return fine

    def _fit(self, request: Fit, path: TrainingPath) -> Fitted:
        if (order := _by_falling_steps(request)) is not None:
            return select(self._fit(select(request, order), path), np.argsort(order))
        return self._fit_fused(request) if path is FUSED else self._fit_general(request, path)

    def _fit_fused(self, request: Fit) -> Fitted:
        context = self.context
        layout = context.layout
        first = self.sections.deferrable
        if first is not None and not deferred.pays(context, first, request):
            first = None
        starts = enumerate(layout.weights.split(request.start.weights))
        weights = {number: _contiguous_copy(tensor) for number, tensor in starts if number != first}
        buffers = _buffers_of(context, request)
        samples = _samples(context, request)
        matrix = table = None
        if first is None:
            table, request = self.sections.in_place(context, request)
        else:
            matrix, request = deferred.Deferred.begin(context, first, request, self.sections.thin_products)
        parts = [sgd_tensors(context, request, weights), buffers, on_device(context, request.rate), matrix]
        sums = self._train(request, partial(fused.FusedLearner, context, self.sections, table=table), parts)

        flat: Weights = layout.weights.join(list(weights.values()), len(request))
        name = FUSED.name
        if matrix is not None:
            flat = matrix.result(request.start.weights[0], sum(layout.weights.sizes[:first]), computed(flat))
            name += " with the first layer in factors"
        flat_buffers = layout.buffers.join(list(buffers.values()), len(request))
        return replace(sums.fitted(flat, flat_buffers, request.plan.steps, samples), path=name)

    def _fit_general(self, request: Fit, path: TrainingPath) -> Fitted:
        """The general step, as it is or compiled."""
        context = self.context
        layout = context.layout
        weights = [_contiguous_copy(tensor) for tensor in layout.weights.split(request.start.weights)]
        buffers = _buffers_of(context, request)
        variables = {name: _contiguous_copy(tensor) for name, tensor in request.objective.variables.items()}
        state = OptimizerState.fresh(context, [*weights, *variables.values()], request)
        if request.optimizer_state is not None:
            kept = context.kept_state(request.objective.variables)
            state.load(kept, request.optimizer_state)
        learner_for: Any = partial(StackedLearner, (self.training, self.scoring), context, request, self.watch)
        if path is COMPILED and self.pure:
            state = replace(state, shared_rates=None)  # no rate may be a constant of its graph
            settings = request.work.clip_norm, request.work.clip_value, sorted(request.only or ())
            learner_for = partial(self.pure.learner, learner_for, settings, len(request))
        parts = [weights, buffers, variables, ClientConstants.of(context, request), state]
        sums = self._train(request, learner_for, parts)

        flat = layout.weights.join(weights, len(request))
        flat_buffers = layout.buffers.join(list(buffers.values()), len(request))
        fitted = sums.fitted(flat, flat_buffers, request.plan.steps, _samples(context, request))
        optimizer_state = None if request.optimizer_state is None else state.export(kept)
        return replace(fitted, path=path.name, variables=variables, optimizer_state=optimizer_state)

    def _train(self, request: Fit, learner_for: Callable[..., Any], parts: list[Any]) -> StepSums:
        """Whenever clients finish, a new learner takes over the others' share of the `parts`."""
        sums = StepSums(self.context, len(request), under_vmap=False)
        active = 0
        keyed = self.training.may_draw or request.objective.loss is not supervised
        for chunk in chunks(self.context, request, keyed, self.rows_worth_a_chunk):
            if chunk.clients != active:
                active = chunk.clients
                active_parts = parts if active == len(request) else select(parts, slice(active))
                learner = learner_for(*active_parts)
            sums.add(slice(active), learner.train(chunk))
        return sums

    @torch.no_grad()
    def score(self, request: Score) -> Columns:
        """Sequences are scored by the loop engine, whose batches are large enough for that."""
        if not self.context.task.spec.sequential:
            with suppress(Unstackable):  # as when the head's input is wanted, and cannot be seen
                return self._score_stacked(request)
        with self.using_loop:
            return self.loop.score(request)

    def _score_stacked(self, request: Score) -> Columns:
        head = self.context.layout.head_layer if request.features else None
        program = self.scoring
        if self.scoring_front and head is None and (passed := self.scoring_front.apply_to(request)) is not None:
            request = passed
            program = self.scoring_front.rest
        order = np.argsort(-request.plan.steps, kind="stable")
        at_once = max(1, self.scored_rows // max(1, request.plan.batches.shape[1]))
        blocks = [order[start : start + at_once] for start in range(0, len(order), at_once)]
        columns = join_columns([part for block in blocks for part in self._score(request, block, program, head)])
        return {name: column[columns["row"] != PADDING] for name, column in columns.items()}

    def _score(self, request: Score, block: np.ndarray, program: Program, head: nn.Module | None) -> Iterator[Columns]:
        """The columns of each batch of some clients, which are sorted by falling steps."""
        context = self.context
        if len(request) > 1:
            request = select(request, block)
        tensors = {name: tensor.contiguous() for name, tensor in context.layout.named(request.start).items()}
        for chunk in chunks(context, request):
            bound = program.bind(select(tensors, slice(chunk.clients)), chunk.clients)
            for number, rows in enumerate(chunk.rows):
                batch = {name: column[number].flatten(0, 1) for name, column in chunk.batch.items()}
                mode = Mode(chunk.clients, head=head)
                with context.autocast():
                    output = run_task(context, program, bound, mode, batch)
                owners = np.repeat(block[: chunk.clients], rows.shape[1])
                features = features_of(mode) if head else None
                yield score_columns(context, output, batch, rows.reshape(-1), owners, features, request.outputs)


def _frozen_front(context: TrainingContext, program: Program) -> FrozenFront | None:
    length = front_length(context, program)
    return FrozenFront(context, program, length) if length else None


def _buffers_of(context: TrainingContext, request: Fit) -> dict[str, Tensor]:
    """Copies of the clients' starting buffers, by name."""
    segments = context.layout.buffers
    return dict(zip(segments.names, map(_contiguous_copy, segments.split(request.start.buffers)), strict=True))


def _samples(context: TrainingContext, request: Fit) -> np.ndarray:
    """The rows, tokens or frames that each client trains on."""
    if not context.task.spec.sequential:
        return request.plan.samples(None)
    units = {table: context.task.units(table) for table in set(request.tables)}
    return np.array([request.plan.samples_of(client, units[table]) for client, table in enumerate(request.tables)])


def _by_falling_steps(request: Request) -> np.ndarray | None:
    """The order that sorts the clients, or None if they are sorted already."""
    steps = request.plan.steps
    return None if (steps[:-1] >= steps[1:]).all() else np.argsort(-steps, kind="stable")


def _has_single_rows(request: Request) -> bool:
    return bool(((request.plan.batches != PADDING).sum(1) == 1).any())


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
