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
    interleave,
    proximal_term,
    tensors_to_train,
)
from fl_experiments.algorithms.uploads import Trained
from fl_experiments.core import randomness
from fl_experiments.core.layout import MAIN, Model
from fl_experiments.core.loss import LOSS, Columns
from fl_experiments.core.objective import Objective, Step
from fl_experiments.core.plan import Plan, Work, plan_scoring, with_further_rows
from fl_experiments.core.requests import CLIENT, Engine, Fit, Fitted, Score, tables_of
from fl_experiments.core.transfer import to_device
from fl_experiments.core.values import Features, Pull
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows, WithColumns
from fl_experiments.errors import InputError
from fl_experiments.records.client_state import ClientState
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

_SCORE_COLUMNS = {"loss": ("loss", "denominator"), "accuracy": ("correct", "judged")}
"""For each metric of `Clients.score`, the task's columns with its numerator and its denominator."""
_LABELS_AT_ONCE = 1024


@dataclass(eq=False)
class WorkLog:
    """A record of all fits of a block, including those whose result the algorithm does not return."""

    paths: list[str] | None = None
    """The run's list of the engine's paths, such as "the fused SGD step". With None, no path is logged."""
    keeps_optimizers: bool = False
    """Whether `Work.keep_optimizer` applies. It does not where clients are only scored."""
    fits: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Each fit's clients, and the samples that each processed."""
    optimizers: dict[tuple[str, int], tuple[np.ndarray, Tensor]] = field(default_factory=dict)
    """Clients and their optimizers' last states, keyed by the name to store them under and the first client."""

    def samples_of(self, ids: np.ndarray) -> np.ndarray:
        """The samples that each of these clients has processed in all its fits."""
        total = np.zeros(len(ids))
        for fitted_ids, samples in self.fits:
            if fitted_ids is ids:
                total += samples
            else:
                total += (ids[:, None] == fitted_ids) @ samples
        return total


@dataclass(eq=False)
class _SingleStep:
    """One step of `Clients.stepwise`. All steps share `states`, which carries the optimizers from one to the next."""

    plan: Plan
    states: dict[str, Tensor]
    fits: int = 0


@dataclass(eq=False)
class Clients:
    """A block: some of a round's clients, which train together. Tensors about them have a leading client axis.

    An argument that is a model may be one model for all clients, or one for each. It may be a `Model` or only the
    weights, which are then used with the server's buffers.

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
        """The batches of a `fit` with the config's work. `plan.steps` has each client's number of steps."""
        if self._step:
            return self._step.plan
        return self._plan(self.context.work, self.keys, unlabelled=False)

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
        """Train each client on its own rows, with a new optimizer unless `work.keep_optimizer` is set.

        Args:
            start: The model to start from.
            pull: A proximal term.
            shift: A vector that is added to every gradient, of shape (weights,) or (clients, weights).
            objective: What to minimise, in place of the task's loss.
            gradient: A gradient rule: a function from a `Step` to the gradient that this step uses.
            only: The names of the tensors to train, such as `context.layout.head`. The others are frozen: no momentum
                or weight decay moves them, and a BatchNorm among them keeps its statistics.
            work: How much to train, in place of the config's. Make it with `dataclasses.replace(context.work, ...)`.
            rate: The learning rate, in place of `clients.rate`.
            unlabelled: Whether to train on the unlabelled rows instead. Their batches have no `y`.
            unlabelled_ratio: How many unlabelled rows to add to a batch for each labelled row in it, if the client has
                any. They repeat if it has too few. The batch's boolean column `unlabelled` marks them, and their
                `y` is -100. The labelled rows and the number of steps stay as they are. With this or `unlabelled`,
                the column `hidden_label` has the true labels, for diagnostics only.
            batches_per_step: How many batches a gradient rule can ask for in each step. The first is the ordinary
                one, and each further one comes from an independent shuffle. The number of steps stays as it is.
            optimizer: A torch optimizer's class, or a `functools.partial` of one, in place of the config's. It is
                always new, and has its own weight decay. With it or a schedule, clients train one at a time.
            schedule: A function from the fit's progress, between 0 and 1, to a factor on the learning rate.

        Returns:
            The clients' models, losses and steps.
        """
        count = len(self)
        model = self._for_each(start)
        keys = randomness.mix(self.keys, 1) if unlabelled else self.keys
        rows = self.federation.without_labels if unlabelled else self.rows
        has_usual_batches = work is None and not unlabelled
        work = work or self.context.work
        plan = self.plan if has_usual_batches else self._plan(work, keys, unlabelled)

        if unlabelled_ratio:
            check_mixed_batches(unlabelled_ratio, unlabelled, objective, self.context.task)
            rows = self.federation.partly_labelled(rows)
            further = self.federation.unlabelled.of(self.ids)
            plan = with_further_rows(plan, further, randomness.mix(keys, 1), unlabelled_ratio)
        if batches_per_step != 1:
            check_several_batches(batches_per_step, gradient, self.context)
            if self._step or unlabelled_ratio:
                raise InputError("fit(batches_per_step=...) goes with neither stepwise nor unlabelled_ratio.")
            uncapped = replace(work, max_samples=None)
            shuffles = [randomness.mix(keys, randomness.key("batch", number)) for number in range(1, batches_per_step)]
            plan = interleave(plan, [self._plan(uncapped, shuffle, unlabelled) for shuffle in shuffles])
            if work.micro_batch_size:
                work = replace(work, micro_batch_size=work.micro_batch_size * batches_per_step)

        trains_all = only is None and not self.context.server_only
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
            only=None if trains_all else tensors_to_train(only, self.context),
        )
        fitted = self._run(request)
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
        trained = self.fit(model, objective=objective, gradient=_record_gradient, work=work, rate=0.0)
        return trained.variables["gradient"]

    def reply(self, model: Tensor | Model | None = None, **uploads: Tensor) -> Trained:
        """The result for an exchange in which the clients do not train.

        Args:
            model: The clients' models, if the exchange asks for their weights or their update.
            uploads: The values of the uploads that the exchange declared, each with a leading client axis.
        """
        zeros = torch.zeros(len(self), 2, dtype=self.context.dtype, device=self.context.device)
        no_weights = zeros[:, :0]
        no_steps = zeros[:, 0]
        models = self._for_each(no_weights if model is None else model)
        return Trained(models.weights, models.buffers, no_steps, self.log.samples_of(self.ids), {LOSS: zeros}, uploads)

    def score(self, model: Tensor | Model, metric: str = "loss") -> Tensor:
        """Measure a model on each client's own training rows, in eval mode.

        Args:
            model: The model.
            metric: "loss" or "accuracy".

        Returns:
            Each client's mean, of shape (clients,). It is 0 for a client without labelled rows.
        """
        columns = self._measure(model)
        if not columns:  # no client of the block has labelled rows
            return torch.zeros(len(self), dtype=self.context.dtype, device=self.context.device)
        if metric not in _SCORE_COLUMNS or _SCORE_COLUMNS[metric][0] not in columns:
            raise InputError(f"clients.score cannot give the metric '{metric}' for this task. Use 'loss'.")
        zeros = torch.zeros(len(self), dtype=torch.float64)
        total, count = (zeros.index_add(0, columns[CLIENT], columns[name].double()) for name in _SCORE_COLUMNS[metric])
        return to_device(total / count.where(count != 0, 1), self.context.device, self.context.dtype)

    def features(self, model: Tensor | Model) -> Features:
        """The input of a model's head on each client's own training rows, in eval mode."""
        head = self.context.layout.head_layer
        spec = self.context.task.spec
        device = self.context.device
        if head is None or spec.sequential:
            raise InputError(
                "Features are not available for sequence data, or without a last linear layer. Use model=mlp."
            )
        columns = self._measure(model, features=True)
        if not columns:  # no client of the block has labelled rows
            no_rows = torch.zeros(0, dtype=torch.long)
            no_features = torch.zeros(0, head.in_features, dtype=self.context.dtype)
            columns = {"features": no_features, "y": no_rows, CLIENT: no_rows}
        values, labels, client = (to_device(columns[name], device) for name in ("features", "y", CLIENT))
        return Features(values, labels, client, (len(self), spec.outputs))

    def logits(self, model: Tensor | Model) -> Tensor:
        """A model's outputs on the clients' training rows, in eval mode: the first client's rows, then the second's."""
        if self.context.task.spec.sequential:
            raise InputError("Logits for each row are not available for sequence data. Use algo=fedavg.")
        columns = self._measure(model, outputs=True)
        order = np.lexsort((columns["row"].numpy(), columns[CLIENT].numpy()))
        return to_device(columns["output"][order], self.context.device)

    def with_columns(self, **columns: Tensor) -> "Clients":
        """These clients with further columns in their batches. Give a value for each row, in the order of `logits`."""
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
        """Each client's number of labelled training rows in each class, of shape (clients, classes)."""
        spec = self.context.task.spec
        groups = self.federation.train.of(self.ids)
        if spec.target != "class" or spec.labels_per_step:
            raise InputError("Counts of classes need one class for each row, and this data has none. Use algo=fedavg.")
        if self.rows is self.federation.rows and self.federation.classes is not None:
            labels = self.federation.classes[groups.rows]
        else:  # rows that are made on demand, or whose labels a faulty client has flipped
            labels = np.zeros(len(groups.rows), np.int64)
            for start in range(0, len(labels), _LABELS_AT_ONCE):
                part = slice(start, start + _LABELS_AT_ONCE)
                labels[part] = self.rows.take(groups.rows[part])["y"].cpu().numpy()
        counts = np.zeros((len(self), spec.outputs))
        np.add.at(counts, (np.repeat(np.arange(len(self)), groups.sizes), labels), 1)
        return to_device(counts, self.context.device, self.context.dtype)

    def recall(self, name: str, default: Tensor) -> Tensor:
        """What each client put in `Trained.memory` under this name in an earlier round.

        Args:
            name: The key in `Trained.memory`.
            default: The value for a client that has stored none, without a client axis.

        Returns:
            A tensor of shape (clients, *default.shape).
        """
        return self.memory.recall(name, self.ids, default)

    def draw(self, purpose: str) -> np.ndarray:
        """An array with a random number in [0, 1) for each client, fixed by the seed, the round and the purpose."""
        return randomness.fractions(self.keys, randomness.key(purpose))

    def subset(self, positions: np.ndarray) -> "Clients":
        """The clients at these positions of the block. Only they spend simulated time on what the subset does."""
        return some_of(self, positions)

    def stepwise(self) -> Iterator["Clients"]:
        """Yield these clients once for each local step. A `fit` of what is yielded takes only that step.

        The n-th `fit` of a step continues the optimizer of the n-th `fit` of the step before. A `fit` with `work` or
        `unlabelled` plans its own batches, and takes all their steps. Prefer `fit(gradient=...)`, which is faster.
        """
        states: dict[str, Tensor] = {}
        for step in range(max(self.plan.steps.max(), 1)):
            single_step = _SingleStep(self.plan.single_step(step), states)
            yield replace(self, keys=randomness.mix(self.keys, step), _step=single_step)

    def _run(self, request: Fit) -> Fitted:
        """Pass a request to the engine, and log it."""
        is_kept = request.work.keep_optimizer and self.log.keeps_optimizers
        has_state = not (self.context.optimizer.plain_sgd or request.optimizer)
        if has_state and (is_kept or self._step):
            fitted = self._continue_optimizer(request, is_kept)
        else:
            fitted = self.engine.fit(request)
        self.log.fits.append((self.ids, fitted.samples))
        if self.log.paths is not None and fitted.path not in self.log.paths:
            self.log.paths.append(fitted.path)
            log.info("Training: %s", fitted.path)
        return fitted

    def _continue_optimizer(self, request: Fit, is_kept: bool) -> Fitted:
        """Run the n-th fit of a round or a step from the optimizer's state after the n-th fit of the one before."""
        if self._step:
            name = f"optimizer of step's fit {self._step.fits}"
            self._step.fits += 1
        else:
            earlier_fits = sum(self.ids[0] in ids for ids, _ in self.log.optimizers.values())
            name = f"optimizer of fit {earlier_fits}"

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
        if not isinstance(model, Model):
            model = Model(model, self.buffers)
        return model.for_clients(len(self))

    def _plan(self, work: Work, keys: np.ndarray, unlabelled: bool) -> Plan:
        groups = self.federation.unlabelled if unlabelled else self.federation.train
        return self.context.plan(self.rows, groups.of(self.ids), keys, work, self.effort)

    def _measure(self, model: Tensor | Model, **columns: bool) -> Columns:
        plan = plan_scoring(self.federation.train.of(self.ids), self.scoring_rows)
        request = Score(self.ids, tables_of(self.rows, len(self)), plan, self._for_each(model), **columns)
        return self.engine.score(request)


def _record_gradient(step: Step) -> Tensor:
    """A gradient rule that stores the gradient in a variable, and leaves the weights as they are."""
    step.assign("gradient", step.gradient(step.weights))
    return torch.zeros_like(step.weights)


def some_of(clients: Clients, positions: np.ndarray | slice, **changes: Any) -> Clients:
    """The clients at these positions of a block, with their part of its plan. `changes` replace their fields."""
    effort = None if clients.effort is None else clients.effort[positions]
    some = replace(clients, ids=clients.ids[positions], keys=clients.keys[positions], effort=effort, **changes)
    some.plan = clients.plan.select(positions)
    return some
