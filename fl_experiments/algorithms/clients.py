"""A block of clients, and all that an algorithm can ask of them."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fl_experiments.algorithms.fitting import (
    check_mixed_batches,
    check_several_batches,
    for_each_client,
    interleaved,
    proximal_term,
    trainable_among,
)
from fl_experiments.algorithms.uploads import Trained
from fl_experiments.core import randomness
from fl_experiments.core.layout import MAIN, Model
from fl_experiments.core.loss import Columns
from fl_experiments.core.objective import Objective, Step
from fl_experiments.core.plan import Plan, Work, plan_scoring, with_further_rows
from fl_experiments.core.requests import (
    CLIENT,
    LOSS,
    Engine,
    Fit,
    Fitted,
    Score,
    tables_of,
)
from fl_experiments.core.transfer import to_device
from fl_experiments.core.values import Features, Pull
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows, WithColumns
from fl_experiments.errors import InputError
from fl_experiments.records.client_state import ClientState
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


@dataclass(eq=False)
class WorkLog:
    """What the fits of a block have done, also those whose result the algorithm does not return."""

    paths: list[str] | None = None
    """The ways in which the engine has trained, in words. The list is the run's; None is for work not worth noting."""
    keeps_optimizers: bool = False
    """Whether `Work.keep_optimizer` applies. It does not where clients are only scored."""
    fits: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Each fit's clients, and the samples that each processed."""
    optimizers: dict[tuple[str, int], tuple[np.ndarray, Tensor]] = field(default_factory=dict)
    """By the name to store them under and their first client: some clients, and their optimizers' last states."""

    def samples_of(self, ids: np.ndarray) -> np.ndarray:
        """What each of these clients has processed in all its fits."""
        total = np.zeros(len(ids))
        for fitted, samples in self.fits:
            total += samples if fitted is ids else (ids[:, None] == fitted) @ samples
        return total


@dataclass(eq=False)
class _SingleStep:
    """One step of `Clients.stepwise`. Its fits hand their optimizers' states on to the same fits of the next."""

    plan: Plan
    states: dict[str, Tensor]
    fits: int = 0


@dataclass(eq=False)
class Clients:
    """A block of a round's clients. Every tensor that concerns them has a leading client axis.

    Where a method takes a model, it may be one for all clients or one for each, and either a `Model` or its weights
    alone, which then go with the server's buffers.

    Attributes:
        ids: The clients' numbers, as an array.
        rate: The clients' learning rate in this round.
        context: The `TrainingContext` of the model that they train.
        architecture: That model's name in `Server.architectures`.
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
    architecture: str = MAIN
    log: WorkLog = field(default_factory=WorkLog)
    _step: _SingleStep | None = None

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
        optimizer: Callable[..., Optimizer] | None = None,
        schedule: Callable[[float], float] | None = None,
    ) -> Trained:
        """Train each client on its own rows, with a fresh optimizer unless the work says `keep_optimizer`.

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
            optimizer: A torch optimizer's class, or a `functools.partial` of one, in place of the config's. It is
                always fresh, and has its own weight decay. With it or a schedule, clients train one at a time.
            schedule: A function from the share of the fit's steps that are done, from 0, to a factor on the rate.

        Returns:
            The clients' models, losses and steps.
        """
        count = len(self)
        model = self._for_each(start)
        keys = randomness.mix(self.keys, 1) if unlabelled else self.keys
        rows = self.federation.without_labels if unlabelled else self.rows
        plan = self._plan(work or self.context.work, keys, unlabelled) if work or unlabelled else self.plan
        if unlabelled_ratio:
            check_mixed_batches(unlabelled_ratio, unlabelled, objective, self.context.task)
            rows = self.federation.partly_labelled(rows)
            further = self.federation.unlabelled.of(self.ids)
            plan = with_further_rows(plan, further, randomness.mix(keys, 1), unlabelled_ratio)
        work = work or self.context.work
        if batches_per_step != 1:
            check_several_batches(batches_per_step, gradient, self.context)
            if self._step or unlabelled_ratio:
                raise InputError("fit(batches_per_step=...) goes with neither stepwise nor unlabelled_ratio.")
            uncapped = replace(work, max_samples=None)
            purposes = range(1, batches_per_step)
            shuffles = [randomness.mix(keys, randomness.key("batch", number)) for number in purposes]
            plan = interleaved(plan, [self._plan(uncapped, each, unlabelled) for each in shuffles])
            work = replace(work, micro_batch_size=work.micro_batch_size and work.micro_batch_size * batches_per_step)
        if self.context.server_only:
            only = set(self.context.layout.weights.names if only is None else only) - self.context.server_only
        request = Fit(
            clients=self.ids,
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
            optimizer=optimizer,
            schedule=schedule,
            only=None if only is None else trainable_among(only, self.context.layout),
        )
        fitted = self._serve(request)
        trained = Trained(
            cast(Tensor, fitted.weights),  # they are computed when they are read
            fitted.buffers,
            fitted.steps,
            fitted.samples,
            fitted.metric_sums,
            variables=fitted.variables,
            path=fitted.path,
        )
        if pull is None:
            return trained
        return trained.reporting("train/proximal_term", proximal_term(trained, pull, self.context.layout))

    def gradient(self, model: Tensor | Model) -> Tensor:
        """The gradient of each client's mean loss on all its rows, in training mode, of shape (clients, weights)."""
        usual = self.context.work
        work = Work(steps=1, batch_size=None, micro_batch_size=usual.micro_batch_size or self.scoring_rows)
        objective = Objective(variables={"gradient": torch.zeros_like(self._for_each(model).weights[:1])})
        noted = self.fit(model, objective=objective, gradient=_noting_gradient, work=work, rate=0.0)
        return noted.variables["gradient"]

    def reply(self, model: Tensor | Model | None = None, **uploads: Tensor) -> Trained:
        """An answer to an exchange, for work that ends in no `fit`.

        Args:
            model: The clients' models, if the exchange asks for their weights or their update.
            uploads: The values of the exchange's own uploads, each with a leading client axis.
        """
        nothing = torch.zeros(len(self), 2, dtype=self.context.dtype, device=self.context.device)
        own = self._for_each(nothing[:, :0] if model is None else model)
        return Trained(own.weights, own.buffers, nothing[:, 0], self.log.samples_of(self.ids), {LOSS: nothing}, uploads)

    def score(self, model: Tensor | Model, metric: str = "loss") -> Tensor:
        """Measure a model on each client's own training rows, in eval mode.

        Args:
            model: The model.
            metric: "loss" or "accuracy".

        Returns:
            Each client's mean, of shape (clients,). It is 0 for a client without labelled rows.
        """
        columns = self._measure(model)
        sides = {"loss": ("loss", "denominator"), "accuracy": ("correct", "judged")}.get(metric, ("", ""))
        if columns and sides[0] not in columns:
            raise InputError(f"clients.score cannot give the metric '{metric}' for this task. Use 'loss'.")
        sums = torch.zeros(2, len(self), dtype=torch.float64)
        for total, side in zip(sums, sides, strict=True) if columns else ():
            total.index_add_(0, columns[CLIENT], columns[side].double())
        return to_device(sums[0] / sums[1].where(sums[1] != 0, 1), self.context.device, self.context.dtype)

    def features(self, model: Tensor | Model) -> Features:
        """The input of a model's head on each client's own training rows, in eval mode."""
        head = self.context.layout.head_layer
        spec = self.context.task.spec
        device = self.context.device
        if head is None or spec.sequential:
            raise InputError(
                "Features are not available for sequence data, or without a last linear layer. Use model=mlp."
            )
        nothing = torch.zeros(0, dtype=torch.long)
        empty = {"features": torch.zeros(0, head.in_features, dtype=self.context.dtype), "y": nothing, CLIENT: nothing}
        columns = self._measure(model, features=True) or empty
        values, labels, client = (to_device(columns[name], device) for name in empty)
        return Features(values, labels, client, (len(self), spec.outputs))

    def logits(self, model: Tensor | Model) -> Tensor:
        """A model's outputs on the clients' training rows, in eval mode: the first client's rows, then the second's."""
        if self.context.task.spec.sequential:
            raise InputError("Logits for each row are not available for sequence data. Use algo=fedavg.")
        columns = self._measure(model, outputs=True)
        order = np.lexsort((columns["row"].numpy(), columns[CLIENT].numpy()))
        return to_device(columns["output"][order], self.context.device)

    def with_columns(self, **columns: Tensor) -> "Clients":
        """These clients with further columns in their batches. Each has a value for each row, ordered as `logits`."""
        index = self.federation.train.of(self.ids).rows
        for name, column in columns.items():
            if len(column) != len(index):
                raise InputError(
                    f"The column '{name}' has {len(column)} values. Give one for each of {len(index)} rows."
                )
        order = np.argsort(index)
        in_order = {name: column.detach().cpu()[order] for name, column in columns.items()}
        return replace(self, rows=WithColumns(self.rows, index[order], in_order))

    @cached_property
    def class_counts(self) -> Tensor:
        """Each client's training rows of each class, of shape (clients, classes). Hidden labels do not count."""
        spec = self.context.task.spec
        groups = self.federation.train.of(self.ids)
        if spec.target != "class" or spec.labels_per_step:
            raise InputError("Counts of classes need one class for each row, and this data has none. Use algo=fedavg.")
        if self.rows is self.federation.rows and self.federation.classes is not None:
            labels = self.federation.classes[groups.rows]
        else:  # rows that are made on demand, or whose labels a faulty client has flipped
            parts = (groups.rows[start : start + 1024] for start in range(0, len(groups.rows), 1024))
            labels = np.concatenate([groups.rows[:0], *(self.rows.take(part)["y"].cpu().numpy() for part in parts)])
        counts = np.zeros((len(self), spec.outputs))
        np.add.at(counts, (np.repeat(np.arange(len(self)), groups.sizes), labels), 1)
        return to_device(counts, self.context.device, self.context.dtype)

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

    def subset(self, positions: np.ndarray) -> "Clients":
        """The clients at these positions of the block, for work that only they do, and that takes only their time."""
        return some_of(self, positions)

    def stepwise(self) -> Iterator["Clients"]:
        """These clients once for each of their steps, with a `fit` that takes just that step.

        The first `fit` of each step continues the optimizer of the first in the step before, and so does the second.
        Where it can do the job, `fit(gradient=...)` is faster.
        """
        states: dict[str, Tensor] = {}
        for step in range(max(self.plan.steps.max(), 1)):
            yield replace(
                self, keys=randomness.mix(self.keys, step), _step=_SingleStep(self.plan.single_step(step), states)
            )

    def _serve(self, request: Fit) -> Fitted:
        """Let the engine fit, with the optimizer's state of the last step or round if that is to go on."""
        is_kept = request.work.keep_optimizer and self.log.keeps_optimizers
        has_state = not (self.context.optimizer.plain_sgd or request.optimizer)
        if has_state and (is_kept or self._step):
            fitted = self._continued(request, is_kept)
        else:
            fitted = self.engine.fit(request)
        self.log.fits.append((self.ids, fitted.samples))
        if self.log.paths is not None and fitted.path not in self.log.paths:
            self.log.paths.append(fitted.path)
            log.info("Training: %s", fitted.path)
        return fitted

    def _continued(self, request: Fit, is_kept: bool) -> Fitted:
        """The first fit of a round or a step continues the first of the one before, and so does the second."""
        if self._step:
            name = f"optimizer of step's fit {self._step.fits}"
            self._step.fits += 1
        else:
            name = f"optimizer of fit {sum(self.ids[0] in ids for ids, _ in self.log.optimizers.values())}"
        state = self._step.states.get(name) if self._step else None
        if state is None:
            fresh = request.start.weights.new_zeros(self.context.kept_state(request.objective.variables).size)
            state = self.recall(name, fresh) if is_kept else fresh.expand(len(self), -1)
        fitted = self.engine.fit(replace(request, optimizer_state=state))
        assert fitted.optimizer_state is not None
        if self._step:
            self._step.states[name] = fitted.optimizer_state
        if is_kept:
            self.log.optimizers[name, self.ids[0]] = self.ids, fitted.optimizer_state
        return fitted

    def _for_each(self, model: Tensor | Model) -> Model:
        return (model if isinstance(model, Model) else Model(model, self.buffers)).for_clients(len(self))

    def _plan(self, work: Work, keys: np.ndarray, unlabelled: bool) -> Plan:
        groups = self.federation.unlabelled if unlabelled else self.federation.train
        return self.context.plan(self.rows, groups.of(self.ids), keys, work, self.effort)

    def _measure(self, model: Tensor | Model, **columns: bool) -> Columns:
        plan = plan_scoring(self.federation.train.of(self.ids), self.scoring_rows)
        request = Score(self.ids, tables_of(self.rows, len(self)), plan, self._for_each(model), **columns)
        return self.engine.score(request)


def _noting_gradient(step: Step) -> Tensor:
    """A gradient rule that moves nothing."""
    step.assign("gradient", step.gradient(step.weights))
    return torch.zeros_like(step.weights)


def some_of(clients: Clients, positions: np.ndarray | slice, **changes: Any) -> Clients:
    """Some of a block's clients, with their part of its plan, and perhaps with other settings."""
    effort = None if clients.effort is None else clients.effort[positions]
    some = replace(clients, ids=clients.ids[positions], keys=clients.keys[positions], effort=effort, **changes)
    some.plan = clients.plan.select(positions)
    return some
