"""A block of clients, and all that an algorithm can ask of them."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.fitting import (
    SingleStep,
    check_mixed_batches,
    check_several_batches,
    for_each_client,
    interleaved,
    proximal_term,
    trainable_among,
)
from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Objective, Step
from fl_experiments.core.plan import Plan, Work, plan_scoring, with_further_rows
from fl_experiments.core.requests import (
    CLIENT,
    Engine,
    Fit,
    Score,
    Trained,
    tables_of,
)
from fl_experiments.core.transfer import uploaded
from fl_experiments.core.values import Features, Pull
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.records.client_state import ClientState
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Clients:
    """A block of a round's clients. Every tensor that concerns them has a leading client axis.

    Where a method takes a model, it may be one for all clients or one for each, and either a `Model` or its weights
    alone, which then go with the server's buffers.

    Attributes:
        ids: The clients' numbers, as an array.
        rate: The clients' learning rate in this round.
        context: The run's `TrainingContext`.
        federation: The run's data. `federation.train.sizes[ids]` are the clients' numbers of training rows.
    """

    ids: np.ndarray
    keys: np.ndarray
    federation: Federation
    rows: Rows
    context: TrainingContext
    engine: Engine
    memory: ClientState
    buffers: Tensor
    rate: float
    weight_decay: float
    effort: np.ndarray | None = None
    sampling_rate: float = 0.0
    scoring_rows: int = 256
    paths: list[str] | None = None
    _step: SingleStep | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def plan(self) -> Plan:
        """The batches of an ordinary `fit`. `plan.steps` has each client's number of them."""
        return self._step.plan if self._step else self._plan(self.context.work, self.keys, unlabelled=False)

    def fit(
        self,
        start: Tensor | Model,
        *,
        pull: Pull | None = None,
        shift: Tensor | None = None,
        objective: Objective | None = None,
        gradient: Callable[[Step], Tensor] | None = None,
        only: Collection[str] | None = None,
        work: Work | None = None,
        rate: float | None = None,
        unlabelled: bool = False,
        unlabelled_ratio: int = 0,
        batches_per_step: int = 1,
    ) -> Trained:
        """Train each client on its own rows, with a fresh optimizer.

        Args:
            start: The model to start from.
            pull: A proximal term.
            shift: A vector that is added to every gradient, of shape (weights,) or (clients, weights).
            objective: What to minimise, in place of the task's loss.
            gradient: A rule that gives each step's gradient. See `Step`.
            only: The names of the tensors to train, such as `context.layout.head`. The others are frozen: no momentum
                or weight decay moves them, and a BatchNorm among them keeps its statistics.
            work: How much to train, in place of the config's. Make it with `dataclasses.replace(context.work, ...)`.
            rate: The learning rate, in place of `clients.rate`.
            unlabelled: Whether to train on the unlabelled rows instead. Their batches have no `y`.
            unlabelled_ratio: Add so many unlabelled rows to each batch for each labelled row in it, if the client has
                any. They repeat where it has too few. The batch's boolean column `unlabelled` marks them, and their
                `y` is -100. The labelled rows and the number of steps stay as they are. With this or `unlabelled`,
                the column `hidden_label` has the true labels, for diagnostics only.
            batches_per_step: How many batches a gradient rule can ask for in each step. The first is the ordinary
                one, and each other comes from a shuffle of its own. The number of steps stays as it is.

        Returns:
            The clients' models, losses and steps.
        """
        count, model = len(self), self._for_each(start)
        keys = randomness.mix(self.keys, 1) if unlabelled else self.keys
        rows = self.federation.without_labels if unlabelled else self.rows
        plan = self._plan(work or self.context.work, keys, unlabelled) if work or unlabelled else self.plan
        if unlabelled_ratio:
            check_mixed_batches(unlabelled_ratio, unlabelled, objective, self.federation.spec)
            rows, further = self.federation.partly_labelled(rows), self.federation.unlabelled.of(self.ids)
            plan = with_further_rows(plan, further, randomness.mix(keys, 1), unlabelled_ratio)
        work = work or self.context.work
        if batches_per_step != 1:
            check_several_batches(batches_per_step, gradient, self.context)
            if self._step or unlabelled_ratio:
                raise InputError("fit(batches_per_step=...) goes with neither stepwise nor unlabelled_ratio.")
            uncapped, purposes = replace(work, max_samples=None), range(1, batches_per_step)
            shuffles = [randomness.mix(keys, randomness.key("batch", number)) for number in purposes]
            plan = interleaved(plan, [self._plan(uncapped, each, unlabelled) for each in shuffles])
            work = replace(work, micro_batch_size=work.micro_batch_size and work.micro_batch_size * batches_per_step)
        request = Fit(
            tables=tables_of(rows, count),
            plan=plan,
            start=model,
            keys=keys,
            work=work,
            rate=np.full(count, self.rate if rate is None else rate, float),
            weight_decay=np.full(count, self.weight_decay, float),
            objective=Objective() if objective is None else for_each_client(objective, count, self.context),
            anchor=pull.anchor.expand(count, -1) if pull else model.weights,
            strength=np.full((count, len(self.context.rate_scales)), pull.strength if pull else 0, float),
            shift=None if shift is None else shift.expand(count, -1),
            sampling_rate=self.sampling_rate,
            gradient=gradient,
            batches_per_step=batches_per_step,
            only=None if only is None else trainable_among(only, self.context.layout),
        )
        if self._step and not self.context.optimizer.plain_sgd:
            trained = self._step.continued(self.engine, request)
        else:
            trained = self.engine.fit(request)
        if self.paths is not None and trained.path not in self.paths:
            self.paths.append(trained.path)
            log.info("Training: %s", trained.path)
        if pull is None:
            return trained
        return trained.reporting("train/proximal_term", proximal_term(trained, pull, self.context.layout))

    def score(self, model: Tensor | Model, metric: str = "loss") -> Tensor:
        """Measure a model on each client's own training rows, in eval mode.

        Args:
            model: The model.
            metric: "loss" or "accuracy".

        Returns:
            Each client's mean, of shape (clients,). It is 0 for a client without labelled rows.
        """
        columns = self._measure(model, features=False)
        sides = {"loss": ("loss", "denominator"), "accuracy": ("correct", "judged")}.get(metric, ("", ""))
        if columns and sides[0] not in columns:
            raise InputError(f"clients.score cannot give the metric '{metric}' for this task. Use 'loss'.")
        sums = torch.zeros(2, len(self), dtype=torch.float64)
        for total, side in zip(sums, sides, strict=True) if columns else ():
            total.index_add_(0, columns[CLIENT], columns[side].double())
        return uploaded(sums[0] / sums[1].where(sums[1] != 0, 1), self.context.device, self.context.dtype)

    def features(self, model: Tensor | Model) -> Features:
        """The input of a model's head on each client's own training rows, in eval mode."""
        head, spec, device = self.context.layout.head_layer, self.context.task.spec, self.context.device
        if head is None or spec.sequential:
            raise InputError("Features need plain rows, and a model with a last linear layer. Use model=mlp.")
        nothing = torch.zeros(0, dtype=torch.long)
        empty = {"features": torch.zeros(0, head.in_features, dtype=self.context.dtype), "y": nothing, CLIENT: nothing}
        columns = self._measure(model, features=True) or empty
        values, labels, client = (uploaded(columns[name], device) for name in empty)
        return Features(values, labels, client, (len(self), spec.outputs))

    @cached_property
    def class_counts(self) -> Tensor:
        """Each client's training rows of each class, of shape (clients, classes). Hidden labels do not count."""
        spec, groups = self.context.task.spec, self.federation.train.of(self.ids)
        if spec.target != "class" or spec.labels_per_step:
            raise InputError("Counts of classes need one class for each row, and this data has none. Use algo=fedavg.")
        if self.rows is self.federation.rows and self.federation.classes is not None:
            labels = self.federation.classes[groups.rows]
        else:  # rows that are made on demand, or whose labels a faulty client has flipped
            parts = (groups.rows[start : start + 1024] for start in range(0, len(groups.rows), 1024))
            labels = np.concatenate([groups.rows[:0], *(self.rows.take(part)["y"].cpu().numpy() for part in parts)])
        counts = np.zeros((len(self), spec.outputs))
        np.add.at(counts, (np.repeat(np.arange(len(self)), groups.sizes), labels), 1)
        return uploaded(counts, self.context.device, self.context.dtype)

    def recall(self, name: str, default: Tensor) -> Tensor:
        """What each client put in `Trained.memory` under this name in an earlier round.

        Args:
            name: The memory's name.
            default: One client's value, for those that have stored none.

        Returns:
            A tensor of shape (clients, *default.shape).
        """
        return self.memory.recall(name, self.ids, default)

    def draw(self, purpose: str) -> np.ndarray:
        """An array with a number from [0, 1) for each client, keyed by the seed, the round and the purpose."""
        return randomness.fractions(self.keys, randomness.key(purpose))

    def stepwise(self) -> Iterator["Clients"]:
        """These clients once for each of their steps, with a `fit` that takes just that step.

        The first `fit` of each step continues the optimizer of the first in the step before, and so does the second.
        Unless the optimizer is plain SGD, that needs the loop engine: `fit(gradient=...)` is faster.
        """
        states: list[Any] = []
        for step in range(max(self.plan.steps.max(), 1)):
            yield replace(
                self, keys=randomness.mix(self.keys, step), _step=SingleStep(self.plan.single_step(step), states)
            )

    def _for_each(self, model: Tensor | Model) -> Model:
        return (model if isinstance(model, Model) else Model(model, self.buffers)).for_clients(len(self))

    def _plan(self, work: Work, keys: np.ndarray, unlabelled: bool) -> Plan:
        groups = self.federation.unlabelled if unlabelled else self.federation.train
        return self.context.plan(self.rows, groups.of(self.ids), keys, work, self.effort)

    def _measure(self, model: Tensor | Model, features: bool) -> Columns:
        plan = plan_scoring(self.federation.train.of(self.ids), self.scoring_rows)
        return self.engine.score(Score(tables_of(self.rows, len(self)), plan, self._for_each(model), features))
