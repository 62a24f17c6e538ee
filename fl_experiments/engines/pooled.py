"""Training on rows that one party holds, with an optimizer that persists: centralized training and server replay."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Objective
from fl_experiments.core.plan import Groups, Work
from fl_experiments.core.requests import NOBODY, Fit, Fitted, Score, tables_of
from fl_experiments.data.rows import Rows
from fl_experiments.engines.learner import StepSums
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.engines.loop.pieces import RankPart, Steps
from fl_experiments.errors import InputError
from fl_experiments.optim.groups import parameters_matching
from fl_experiments.optim.optimizers import OptimizerRecipe, Scheduled, set_rate
from fl_experiments.optim.schedules import Schedule
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True)
class Training:
    """How a pool of rows is trained on: the optimizer, its schedule, and the work of a round."""

    recipe: OptimizerRecipe
    schedule: Schedule = field(default_factory=Schedule)
    work: Work = field(default_factory=Work)
    layers: Sequence[str] | None = None
    """Patterns for the tensors that train; None for all that are not frozen."""


class Pooled:
    """An engine that trains one model on the rows in `index`, at its schedule's rate for `round`."""

    name = "loop"
    block = 1
    round = 1
    rank_part: RankPart | None = None

    def __init__(self, learner: ModuleLearner, rows: Rows, index: np.ndarray, training: Training, horizon: int) -> None:
        self.learner = learner
        self.rows = rows
        self.groups = Groups.single(index)
        self.work = training.work
        self.context: TrainingContext = learner.context
        tensors = self.context.layout.weights.tensors
        chosen = list(range(len(tensors)))
        if training.layers is not None:
            matched = parameters_matching(self.context.module, training.layers, "replay.train")
            chosen = [number for number in chosen if id(tensors[number]) in matched]
            if not chosen:
                raise InputError("replay.train matches frozen tensors only. Name one that trains.")
        self.only = frozenset(self.context.layout.weights.names[number] for number in chosen)
        self.optimizer = Scheduled(
            training.recipe,
            training.schedule,
            [tensors[number] for number in chosen],
            [self.context.rate_scales[number] for number in chosen],
            [self.context.decay_scales[number] for number in chosen],
        )
        self.by_batch = training.schedule.interval == "batch"
        per_round = 1
        if self.by_batch:
            per_round = Steps(self.context, self.request(self.context.layout.read(), 0)).total()
        training.schedule.bind(training.recipe.rate, horizon * per_round)
        self.batches = 0
        self.rate = 0.0

    def fit(self, request: Fit) -> Fitted:
        """Serve a request for one client, with the optimizer's state from the earlier ones."""
        steps = Steps(self.context, request, rank_part=self.rank_part)
        sums = StepSums(self.context, 1, under_vmap=request.takes_rows_together)
        self.context.layout.write(request.start.at(0))
        if not self.by_batch:
            self._set_rate(self.round)
        sums.add(slice(1), self.learner.train(request, steps, self._next_batch if self.by_batch else None))
        model = self.context.layout.read().for_clients(1)
        return sums.fitted(model.weights, model.buffers, np.array([steps.count]), np.array([steps.samples]))

    def score(self, request: Score) -> Columns:
        return LoopEngine(self.context).score(request)

    def _next_batch(self) -> None:
        self.batches += 1
        self._set_rate(self.batches)

    def _set_rate(self, tick: int) -> None:
        self.rate, decay = self.optimizer.begin(tick)
        self.learner.optimizer = self.optimizer.optimizer
        set_rate(self.learner.optimizer, self.rate, decay)

    def request(self, model: Model, key: int, sampling_rate: float = 0.0) -> Fit:
        """A round's work. With the key of a federated round, it has the batches that client 0 would get."""
        keys = randomness.mix(key, 0)
        unused = np.zeros(1)
        plan = self.context.plan(self.rows, self.groups, keys, self.work)
        start = model.for_clients(1)
        return Fit(
            clients=NOBODY,
            tables=tables_of(self.rows, 1),
            plan=plan,
            start=start,
            keys=keys,
            work=self.work,
            rate=unused,  # the optimizer has its own
            weight_decay=unused,
            objective=Objective(),
            anchor=start.weights,
            strength=unused,
            sampling_rate=sampling_rate,
            only=self.only,
        )
