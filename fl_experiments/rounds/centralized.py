"""Ordinary training on all clients' training rows together, for comparison on the same split."""

import io
import logging
import math
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.core import randomness
from fl_experiments.core.clock import clock
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Batch, Columns
from fl_experiments.core.ranks import from_all, is_connected, rank, ranks
from fl_experiments.core.requests import LOSS
from fl_experiments.core.trees import join_columns, moved
from fl_experiments.engines import distributed
from fl_experiments.engines.feed import prepared, sample_batch
from fl_experiments.engines.learner import Piece
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.engines.loop.pieces import RankPart
from fl_experiments.errors import Diverged
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.records.storage import write_atomically
from fl_experiments.rounds.dp_sgd.ledger import Ledger
from fl_experiments.rounds.evaluation import Evaluation, summarise
from fl_experiments.rounds.pooled import Pooled, Training
from fl_experiments.rounds.tally import RoundTally, with_gradient_statistics
from fl_experiments.rounds.trainer import EPSILON, Metrics, Setup, Trainer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RUNNING_VALUES = 10.0
ONE_ACCOUNT = np.zeros(1, np.int64)


class Centralized(Trainer):
    """A round is an epoch: a full pass, or `local.steps` batches."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, setup.context.layout.read())
        context, federation = setup.context, setup.federation
        log.info("%s", context.module)
        learner = ModuleLearner(context)
        if is_connected() and self.dp_sgd:
            learner = distributed.PoolingLearner(context)
        elif is_connected():
            learner = distributed.ParallelLearner(context, self._has_unused_tensors())
        learner.observer = self._observe
        self.scored_form = set() if context.task.is_built_in else self._form_in_evaluation()
        training = Training(context.optimizer, setup.schedule, context.work)
        self.pooled = Pooled(learner, federation.rows, np.sort(federation.train.rows), training, setup.horizon)
        self.optimizer = self.pooled.optimizer
        self.history: list[Metrics] = []

    def advance(self, round: int) -> Metrics:
        self.measured: list[Columns] = []
        began = self.shown_at = clock()
        key, sampling_rate = randomness.key(self.setup.seed, "batches", round), self.setup.sampling.rate(round)
        request = self.pooled.request(self.model, key, sampling_rate)
        fit = partial(self.pooled.fit, round=round, rank_part=RankPart(rank(), ranks()))
        trained = self.dp_sgd.fit(fit, request, ONE_ACCOUNT, self.pooled.groups) if self.dp_sgd else fit(request)
        seconds, self.rate = clock() - began, self.pooled.rate

        tally = RoundTally()
        for shares in from_all(moved(with_gradient_statistics(trained).shares, "cpu")):
            tally.add(shares)
        buffers = torch.stack(from_all(trained.buffers[0].cpu())).mean(0).to(trained.buffers)
        model, metrics = Model(trained.weights[0], self.context.layout.buffers.rounded(buffers)), tally.metrics()
        if not model.is_finite() or not math.isfinite(metrics.get(LOSS, 0)):
            raise Diverged(f"Epoch {round}: the loss or the weights are no longer finite.")
        self.model, samples = model, int(trained.samples[0])
        columns = join_columns(from_all(join_columns(self.measured)))
        if columns:
            metrics |= {f"train/{name}": value for name, value in summarise(self.context.task, columns).items()}
        if self.dp_sgd:
            metrics[EPSILON] = self.dp_sgd.ledger.settle()
        metrics |= {"train/rate": self.rate, "train/weight_sum": float(model.weights.sum())}
        metrics |= {"train/sampling_rate": sampling_rate} if self.setup.sampling else {}
        metrics["time/train_ms_per_batch"] = 1000 * seconds / max(float(trained.steps[0]), 1)
        return metrics | _throughput("train", samples, seconds)

    def foreseen_histories(self) -> Collection[History]:
        assert self.dp_sgd
        trial = Ledger(self.dp_sgd.privacy)
        self.dp_sgd.fit(
            self.setup.engine.fit, self.pooled.request(self.model, 0), ONE_ACCOUNT, self.pooled.groups, trial
        )
        return [((charge.rate, charge.steps * self.setup.horizon),) for charge in trial.pending]

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """All training rows share one account."""
        has_rows = self.setup.federation.train.sizes[ids] > 0
        return {name: np.where(has_rows, value, 0.0) for name, value in super().by_client(ONE_ACCOUNT).items()}

    def evaluate(self, round: int) -> Evaluation:
        found, federation = super().evaluate(round), self.setup.federation
        if "val" in self.evaluator.plans:
            samples = int(self.evaluator.plans["val"].samples(self.context.task.units(federation.rows))[0])
            found.metrics.update(_throughput("val", samples, self.evaluator.seconds["val"]))
        return found

    @torch.no_grad()
    def _observe(self, output: Any, piece: Piece) -> None:
        """Measure the output of a training pass, and now and then show the epoch's scores so far."""
        # A task's `measure` is written for evaluation, and cannot take, say, the soft labels of its mixup.
        if piece.real is None and (not self.scored_form or self.scored_form <= _form(piece.batch)):
            columns = self.context.task.measure(self.context.full_precision(output), piece.batch)
            self.measured.append({name: column.detach() for name, column in columns.items()})
        is_due = clock() - self.shown_at > SECONDS_BETWEEN_RUNNING_VALUES
        # Computing metrics seeds the task's own generators, so the clock would decide the rest of this step's draws.
        if self.show and self.measured and is_due and not self.context.task.generators:
            self.show(summarise(self.context.task, join_columns(self.measured)))
            self.shown_at = clock()

    def _form_in_evaluation(self) -> set[tuple[str, int, torch.dtype]]:
        federation = self.setup.federation
        index = federation.train.rows[:1].repeat(2)
        return _form(prepared(self.context, federation.rows.take(index), index.astype(np.uint64), training=False))

    def _has_unused_tensors(self) -> bool:
        """Whether some weights get no gradient, which DistributedDataParallel must be told."""
        context, federation = self.context, self.setup.federation
        batch = sample_batch(context, federation.rows, federation.train.rows[:1])
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's recurrent layers have no gradient in eval mode
            context.module.eval()
            loss = context.task.training_loss(context.task.forward(context.module, batch), batch).total.sum()
        return any(
            found is None for found in torch.autograd.grad(loss, context.layout.weights.tensors, allow_unused=True)
        )

    def note(self, round: int, metrics: Metrics) -> None:
        self.history.append({"epoch": round, **metrics})

    def write_extras(self, folder: Path) -> None:
        names = {name: None for epoch in self.history for name in epoch}
        arrays: dict[str, Any] = {
            name.removeprefix("time/").replace("/", "_"): np.array([epoch.get(name, np.nan) for epoch in self.history])
            for name in names
        }
        np.savez(packed := io.BytesIO(), **arrays)
        write_atomically(folder / f"summaries_{rank()}.npz", packed.getvalue())

    def state(self) -> dict[str, Any]:
        return super().state() | {"batches": self.pooled.batches, "history": list(self.history)}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.pooled.batches, self.history = state["batches"], list(state["history"])


def _form(batch: Batch) -> set[tuple[str, int, torch.dtype]]:
    """Each column's name, number of axes and type."""
    return {(name, column.dim(), column.dtype) for name, column in batch.items()}


def _throughput(phase: str, samples: int, seconds: float) -> Metrics:
    per_second = samples / max(seconds, 1e-9)
    return {
        f"{phase}/samples": samples,
        f"time/{phase}_seconds": seconds,
        f"time/{phase}_samples_per_second": per_second,
    }
