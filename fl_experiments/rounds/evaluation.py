"""Scores on held-out rows, pooled and by client."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from fl_experiments.algorithms import Architecture
from fl_experiments.core import randomness
from fl_experiments.core.clock import clock
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import PADDING, Groups, Plan, plan_scoring
from fl_experiments.core.ranks import on_each, rank, ranks
from fl_experiments.core.requests import CLIENT, NOBODY, Engine, Score, join_columns, tables_of
from fl_experiments.data.federation import Federation, ScoredSet
from fl_experiments.engines.blocks import within_memory
from fl_experiments.errors import InputError, no_effect
from fl_experiments.records.outcome import GENERATED
from fl_experiments.rounds.client_metrics import metrics_by_client
from fl_experiments.tasks.answers import answers, conversations_in, room_for_answers, scores_of
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.draws import keyed_metrics
from fl_experiments.tasks.task import Task
from fl_experiments.tasks.text_metrics import suits_rouge

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 256
RATIOS = {
    "loss": ("loss", "denominator"),
    "accuracy": ("correct", "judged"),
    **{name: (f"answer/{name}", "answer/count") for name in GENERATED},
}
"""The metrics that are the sum of one measured column, divided by the sum of another."""
Value = TypeVar("Value")


@dataclass(frozen=True)
class Scoring:
    """The config's `eval` keys."""

    batch_size: int | None
    max_clients: int
    finetune_steps: int
    generate: bool
    generate_every: int | None
    max_new_tokens: int | None

    def clients_among(self, clients: int, seed: int) -> np.ndarray:
        """Those whose rows are scored: all, or a fixed sample of a large population."""
        if clients <= self.max_clients:
            return np.arange(clients)
        return np.sort(randomness.generator(seed, "scored").choice(np.arange(clients), self.max_clients, replace=False))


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


def _ratios(task: Task) -> dict[str, tuple[str, str]]:
    """An accuracy of tokens is shown under a name that says so. Programs and stored runs know it as `accuracy`."""
    return RATIOS | {"token_accuracy": RATIOS["accuracy"]} if task.spec.scores_tokens else RATIOS


def summarise(task: Task, columns: Columns) -> dict[str, float]:
    """The pooled metrics of what a task measured."""
    found = {}
    for name, (numerator, denominator) in _ratios(task).items():
        if numerator in columns and (count := columns[denominator].numpy().sum(dtype=float)):
            found[name] = float(columns[numerator].numpy().sum(dtype=float) / count)
    return found | keyed_metrics(task, columns)


class Evaluator:
    """Scores models on sets of held-out rows: validation, test, holdout, and any named test sets.

    Attributes:
        clients: The clients whose rows are scored: all, or a fixed sample of a large population.
        plans: The batches of each set that has rows, under the prefix of its metrics, such as `val`.
        sets: The rows by client, for those sets in which any of `clients` has some.
        seconds: How long the global model's last scoring took, for each set.
        generates: Whether the models also answer the prompts. The run loop sets it for each evaluation.
        generated: The names of the metrics that this adds.
    """

    def __init__(self, federation: Federation, architecture: Architecture, scoring: Scoring, seed: int) -> None:
        self.federation = federation
        context = architecture.context
        self.context = context
        self.engine = architecture.engine
        self.clients = scoring.clients_among(len(federation.names), seed)
        if len(self.clients) < (everyone := len(federation.names)):
            log.info("Scoring a fixed sample of %d of the %d clients (eval.max_clients)", len(self.clients), everyone)
        # A training batch of sequences or masks may fill the memory, so they are scored in batches of the same size.
        as_in_training = context.work.micro_batch_size or context.work.batch_size
        is_large = federation.spec.sequential or federation.spec.target == "segmentation"
        self.batch_size = scoring.batch_size or (is_large and as_in_training) or ROWS_AT_ONCE
        self.plans: dict[str, Plan] = {}
        self.sets: dict[str, Groups] = {}
        self.seconds: dict[str, float] = {}
        self._scored: dict[str, ScoredSet] = {}
        self._treats_rows_apart = context.task.is_built_in or self.engine.name == "stacked"  # which has proven it
        self.add(federation.scored_sets())
        self.generates = scoring.generate
        self.max_new_tokens = scoring.max_new_tokens
        self.generated = self._metrics_of_answers() if scoring.generate else ()

    def _metrics_of_answers(self) -> tuple[str, ...]:
        """Those that suit the responses. Prompts that cannot be answered are refused here, before any training."""
        if not self.plans:
            raise no_effect("eval.generate", "there are no validation or test rows")
        references: list[str] = []
        too_long = 0
        for name, plan in self.plans.items():
            rows = conversations_in(self._scored[name].rows, "eval.generate")
            if rows.lost:
                raise InputError(
                    f"The prompts of {rows.lost} validation or test rows fill the {rows.encoding['max_length']} tokens "
                    "that data.max_length or the model allows, so the answers would be scored without those rows. "
                    "Raise data.max_length, or remove them from the data."
                )
            index = plan.batches[plan.batches != PADDING]
            rooms = room_for_answers(self.context, rows, index, self.max_new_tokens)
            texts = [rows.reference(row) for row in index.tolist()]
            too_long += sum(rows.tokens_in(text) > room for text, room in zip(texts, rooms, strict=True))
            references += texts
        if too_long:
            log.warning(
                "%d of the %d scored responses are longer than an answer may be (eval.max_new_tokens, or the model's "
                "positions), so no answer can match them.",
                too_long,
                len(references),
            )
        if suits_rouge(references):
            return GENERATED
        log.info(
            "There is no rouge_l: it reads only a to z and digits, and the responses are mostly in another script."
        )
        return ("exact_match",)

    def add(self, sets: Mapping[str, ScoredSet]) -> None:
        """Score these sets in every evaluation. Their keys are the prefixes of their metrics."""
        for name, scored in sets.items():
            rows = scored.without_client
            if scored.by_client is not None and scored.by_client.sizes[self.clients].any():
                self.sets[name] = scored.by_client
                rows = np.concatenate([scored.by_client.of(self.clients).rows, rows])
            if scored.rows.lengths is not None:
                rows = rows[np.argsort(scored.rows.lengths[rows], kind="stable")]  # less padding
            if len(rows):
                self._scored[name] = scored
                self.plans[name] = self._plan(scored, rows)

    def _plan(self, scored: ScoredSet, rows: np.ndarray) -> Plan:
        """One model's batches. Unless the task is known to treat rows apart, each holds the rows of one client."""
        if self._treats_rows_apart or scored.by_client is None:
            return plan_scoring(Groups.single(rows), self.batch_size)
        owner = self.federation.client[rows] + 1  # the rows of no client come first
        plan = plan_scoring(Groups(rows[np.argsort(owner, kind="stable")], np.bincount(owner)), self.batch_size)
        return Plan(plan.batches, plan.first[:1], plan.steps.sum(keepdims=True))

    def metric_names(self, model: Model, wanted: str | None = None) -> list[str]:
        """The names of the validation metrics. They come from the first batch, or from all if it lacks the `wanted`."""
        first = [self.plans["val"].single_step(0)] if self._treats_rows_apart else []  # one client's may be too few
        for plan in (*first, self.plans["val"]):
            columns = self._measure("val", plan, model.for_clients(1), NOBODY, self.engine)
            metrics = self._evaluation("val", "val", columns).metrics
            names = [name.removeprefix("val/") for name in metrics]
            if wanted is None or any(wanted.endswith(f"/{name}") for name in names):
                break
        return list(dict.fromkeys([*names, "loss", *self.generated]))

    def all_by_client(self, evaluation: Evaluation) -> dict[str, np.ndarray]:
        """Every metric for each of `clients`. That takes a call of the task for each, so it is not done each round."""
        found = dict(evaluation.by_client)
        for prefix, columns in evaluation.measured.items():
            metrics = metrics_by_client(self.context.task, columns, self._owners(columns), len(self.clients))
            found |= _prefixed(prefix, metrics)
        return found

    def score_global(self, model: Model, other: Architecture | None = None) -> Evaluation:
        """Score one model on every set. That of an `other` architecture has its name in its metrics."""
        found = Evaluation()
        for name, plan in self.plans.items():
            began = clock()
            columns = self._measure(name, plan, model.for_clients(1), NOBODY, other.engine if other else self.engine)
            seconds = clock() - began
            columns |= self._answered(name, columns, model.for_clients(1), other.context if other else self.context)
            if other:
                found |= self._evaluation(name, f"{name}/model_{other.name}", columns)
                continue
            self.seconds[name] = seconds
            found |= self._evaluation(name, name, columns)
            if self.federation.spec.target == "tokens":
                found.metrics[f"time/{name}_ms_per_batch"] = 1000 * self.seconds[name] / int(plan.steps[0])
        return found

    def sets_without_personal_scores(self) -> list[str]:
        """The sets that only a global model can be scored on, since their rows belong to no client that trains."""
        return [name for name in self.plans if name == "holdout" or name not in self.sets]

    def score_each(
        self, kind: str, models: Callable[[np.ndarray, Architecture], Model], architectures: Sequence[Architecture]
    ) -> Evaluation:
        """Score every training client's own model on its own rows. `models` gives those of a block of clients."""
        clients = np.intersect1d(self.clients, self.federation.trainable, assume_unique=True)
        names = [name for name in self.sets if name != "holdout"]

        def score(architecture: Architecture, ids: np.ndarray) -> dict[str, Columns]:
            block = models(ids, architecture).for_clients(len(ids))
            plans = {name: plan_scoring(self.sets[name].of(ids), self.batch_size) for name in names}
            found = {name: self._measure(name, plan, block, ids, architecture.engine) for name, plan in plans.items()}
            return {
                name: each | self._answered(name, each, block, architecture.context) for name, each in found.items()
            }

        def score_share(mine: np.ndarray) -> list[dict[str, Columns]]:
            blocks: list[dict[str, Columns]] = []
            for architecture in architectures:
                if len(members := architecture.among(mine)):
                    blocks += within_memory([members], architecture.engine, partial(score, architecture))
            return blocks

        blocks = list(chain(*on_each(partial(score_share, clients[rank() :: ranks()]))))
        found = Evaluation()
        for name in names:
            if columns := join_columns([block[name] for block in blocks]):
                found |= self._evaluation(name, f"{name}/{kind}", columns)
        return found

    def _measure(self, name: str, plan: Plan, models: Model, ids: np.ndarray, engine: Engine) -> Columns:
        return engine.score(Score(ids, tables_of(self._scored[name].rows, len(ids)), plan, models))

    def _answered(self, name: str, columns: Columns, models: Model, context: TrainingContext) -> Columns:
        """The scores of the answers to the measured rows, each by the model that it was measured with."""
        if not self.generates or not columns or self._scored[name].summary:
            return {}
        rows = conversations_in(self._scored[name].rows, "eval.generate")
        index = columns["row"].numpy()
        owner = columns[CLIENT].numpy()

        def answer_share(mine: np.ndarray) -> dict[int, str]:
            found: dict[int, str] = {}
            for client in np.unique(owner[mine]).tolist():
                own = mine[owner[mine] == client]
                context.layout.write(models.at(client))
                given = answers(context, rows, index[own], self.max_new_tokens, self.batch_size)
                found.update(zip(own.tolist(), given, strict=True))
            return found

        shares = on_each(partial(answer_share, np.arange(len(index))[rank() :: ranks()]))
        by_position = {position: answer for share in shares for position, answer in share.items()}
        given = [by_position[position] for position in range(len(index))]
        scores = scores_of(given, [rows.reference(row) for row in index.tolist()])
        return {f"answer/{each}": scores[f"answer/{each}"] for each in ("count", *self.generated)}

    def _owners(self, columns: Columns) -> np.ndarray:
        """Each measured row's client, as a position in `clients`. A row of no client gets the position after them."""
        client = self.federation.client[columns["row"].numpy()]
        return np.where(client >= 0, np.searchsorted(self.clients, client), len(self.clients))

    def _evaluation(self, name: str, prefix: str, columns: Columns) -> Evaluation:
        """The scores of what was measured on the set of this name."""
        scored = self._scored[name]
        if scored.summary:
            return Evaluation(_prefixed(prefix, scored.summary(columns)))
        metrics = summarise(self.context.task, columns)
        if scored.by_client is None:
            return Evaluation(_prefixed(prefix, metrics))
        by_client = self._ratios_by_client(columns)
        if scored.accuracy_as:
            renamed = f"{prefix}/{scored.accuracy_as}"
            if "accuracy" not in metrics:
                raise InputError(f"{renamed} needs a task that measures accuracy. Use task=auto.")
            return Evaluation({renamed: metrics["accuracy"]}, {renamed: by_client["accuracy"]})
        accuracies = by_client.get("accuracy", np.zeros(0))
        scores = np.sort(accuracies[~np.isnan(accuracies)])
        if "accuracy" in metrics and len(scores):
            metrics["client_accuracy_std"] = float(scores.std())
            metrics["client_accuracy_worst_tenth"] = float(scores[: math.ceil(len(scores) / 10)].mean())
        return Evaluation(_prefixed(prefix, metrics), _prefixed(prefix, by_client), {prefix: columns})

    def _ratios_by_client(self, columns: Columns) -> dict[str, np.ndarray]:
        owner = self._owners(columns)
        clients = len(self.clients)
        found = {}
        for name, sides in _ratios(self.context.task).items():
            if sides[0] in columns:
                total, count = (np.bincount(owner, columns[side].numpy(), clients)[:clients] for side in sides)
                found[name] = total / np.where(count > 0, count, np.nan)
        return found


def _prefixed(prefix: str, scores: dict[str, Value]) -> dict[str, Value]:
    return {f"{prefix}/{name}": value for name, value in scores.items()}
