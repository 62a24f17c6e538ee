"""Scores on held-out rows, pooled and by client."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.clock import clock
from fl_experiments.core.groups import Groups
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import plan_scoring
from fl_experiments.core.ranks import on_each, rank, ranks
from fl_experiments.core.requests import Engine, Score, tables_of
from fl_experiments.core.trees import join_columns
from fl_experiments.data.federation import Federation
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.task import Task
from fl_experiments.trainers.client_metrics import metrics_by_client
from fl_experiments.trainers.memory import within_memory

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Scoring:
    """The config's `eval` keys."""

    batch_size: int | None = None
    max_clients: int = 10_000
    finetune_steps: int = 0


@dataclass(frozen=True)
class Evaluation:
    """The scores of one round, pooled and by client."""

    metrics: dict[str, float] = field(default_factory=dict)
    by_client: dict[str, np.ndarray] = field(default_factory=dict)
    """The loss and accuracy of each of `Evaluator.clients`; NaN where a client has no such rows."""
    measured: dict[str, Columns] = field(default_factory=dict)
    """What the task measured, under the prefix of its metrics. The other metrics by client are made from it."""

    def __or__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(
            self.metrics | other.metrics, self.by_client | other.by_client, self.measured | other.measured
        )


def summarise(task: Task, columns: Columns) -> dict[str, float]:
    """The pooled metrics of what a task measured."""
    found = {}
    for name, top, bottom in (("loss", "loss", "denominator"), ("accuracy", "correct", "judged")):
        if top in columns and (count := columns[bottom].numpy().sum(dtype=float)):
            found[name] = float(columns[top].numpy().sum(dtype=float) / count)
    return found | task.metrics(columns)


class Evaluator:
    """Scores models on the validation, test and holdout rows of a fixed set of clients."""

    def __init__(
        self, federation: Federation, context: TrainingContext, engine: Engine, scoring: Scoring, seed: int
    ) -> None:
        self.federation, self.context, self.engine = federation, context, engine
        self.clients = np.arange(len(federation.names))
        if len(self.clients) > scoring.max_clients:
            log.info(
                "Scoring a fixed sample of %d of the %d clients (eval.max_clients)",
                scoring.max_clients,
                len(self.clients),
            )
            self.clients = np.sort(
                randomness.generator(seed, "scored").choice(self.clients, scoring.max_clients, False)
            )
        # A batch of sequences can be as large as memory allows already, so those are scored as they are trained.
        as_in_training = (
            (context.work.micro_batch_size or context.work.batch_size) if federation.spec.sequential else None
        )
        self.batch_size = scoring.batch_size or as_in_training or ROWS_AT_ONCE
        sets = {"val": federation.val, "test": federation.test, "holdout": federation.holdout}
        self.sets = {name: groups for name, groups in sets.items() if groups.sizes[self.clients].any()}
        self.plans = {}
        for name, groups in sets.items():
            if not len(rows := np.concatenate([groups.of(self.clients).rows, federation.without_client(name)])):
                continue
            if (lengths := federation.rows.lengths) is not None:
                rows = rows[np.argsort(lengths[rows], kind="stable")]  # less padding
            self.plans[name] = plan_scoring(Groups.single(rows), self.batch_size)
        self.seconds: dict[str, float] = {}

    def metric_names(self, model: Model, wanted: str | None = None) -> list[str]:
        """What a validation gives. The first batch shows it, unless that lacks the `wanted` metric, as it may AUC."""
        for plan in (self.plans["val"].single_step(0), self.plans["val"]):
            columns = self.engine.score(Score(tables_of(self.federation.rows, 1), plan, model.for_clients(1)))
            names = [name.removeprefix("val/") for name in self._evaluation("val", columns).metrics]
            if wanted is None or any(wanted.endswith(f"/{name}") for name in names):
                break
        return list(dict.fromkeys([*names, "loss"]))

    def all_by_client(self, evaluation: Evaluation) -> dict[str, np.ndarray]:
        """Every metric for each of `clients`. That takes a call of the task for each, so it is not done each round."""
        found = dict(evaluation.by_client)
        for prefix, columns in evaluation.measured.items():
            metrics = metrics_by_client(self.context.task, columns, self._owners(columns), len(self.clients))
            found |= {f"{prefix}/{name}": values for name, values in metrics.items()}
        return found

    def _owners(self, columns: Columns) -> np.ndarray:
        """Each measured row's client, as a position in `clients`. A row of no client gets the position after them."""
        client = self.federation.client[columns["row"].numpy()]
        return np.where(client >= 0, np.searchsorted(self.clients, client), len(self.clients))

    def score_global(self, model: Model) -> Evaluation:
        """One model on all clients' rows."""
        found = Evaluation()
        for name, plan in self.plans.items():
            began = clock()
            columns = self.engine.score(Score(tables_of(self.federation.rows, 1), plan, model.for_clients(1)))
            self.seconds[name] = clock() - began
            found |= self._evaluation(name, columns)
            if self.federation.spec.target == "tokens":
                found.metrics[f"time/{name}_ms_per_batch"] = 1000 * self.seconds[name] / int(plan.steps[0])
        return found

    def score_each(self, kind: str, models: Callable[[np.ndarray], Model]) -> Evaluation:
        """Every training client's own model on its own rows. `models` gives those of a block of clients."""
        clients = np.intersect1d(self.clients, self.federation.trainable, assume_unique=True)
        parts: dict[str, list[Columns]] = {name: [] for name in self.sets if name != "holdout"}

        def score(ids: np.ndarray) -> list[Columns]:
            block, tables = models(ids).for_clients(len(ids)), tables_of(self.federation.rows, len(ids))
            plans = [plan_scoring(self.sets[name].of(ids), self.batch_size) for name in parts]
            return [self.engine.score(Score(tables, plan, block)) for plan in plans]

        mine = clients[rank() :: ranks()]
        for scored in chain(*on_each(lambda: list(within_memory([mine] if len(mine) else [], self.engine, score)))):
            for name, columns_of_block in zip(parts, scored, strict=True):
                parts[name].append(columns_of_block)
        found = Evaluation()
        for name, columns in parts.items():
            if joined := join_columns(columns):
                found |= self._evaluation(f"{name}/{kind}", joined)
        return found

    def _evaluation(self, prefix: str, columns: Columns) -> Evaluation:
        metrics, by_client = summarise(self.context.task, columns), {}
        owner = self._owners(columns)
        owned = owner < len(self.clients)
        for name, top, bottom in (("loss", "loss", "denominator"), ("accuracy", "correct", "judged")):
            if top in columns:
                total, count = (
                    np.bincount(owner[owned], columns[side].numpy()[owned], len(self.clients)) for side in (top, bottom)
                )
                by_client[name] = total / np.where(count > 0, count, np.nan)
        if "accuracy" in metrics and owned.any():
            scores = np.sort(by_client["accuracy"][~np.isnan(by_client["accuracy"])])
            metrics["client_accuracy_std"] = float(scores.std())
            metrics["client_accuracy_worst_tenth"] = float(scores[: -(-len(scores) // 10)].mean())
        return Evaluation(
            {f"{prefix}/{name}": value for name, value in metrics.items()},
            {f"{prefix}/{name}": values for name, values in by_client.items()},
            {prefix: columns},
        )
