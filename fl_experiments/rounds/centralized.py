"""Ordinary training on all clients' training rows together, for comparison on the same split."""

import io
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.algorithms import FedAvg, ServerState
from fl_experiments.core.clock import clock
from fl_experiments.core.layout import Model
from fl_experiments.core.loss import LOSS, Batch, Columns
from fl_experiments.core.ranks import from_all, is_connected, rank, ranks
from fl_experiments.core.requests import Engine, join_columns, moved
from fl_experiments.data.federation import Role
from fl_experiments.engines import distributed
from fl_experiments.engines.feed import prepared, sample_batch
from fl_experiments.engines.learner import Piece
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.engines.loop.pieces import RankPart
from fl_experiments.engines.pooled import Pooled, Training
from fl_experiments.errors import Diverged
from fl_experiments.parts.conflicts import Rules
from fl_experiments.parts.part import Block, Counts, Metrics, RoundRecord, Use, diagnostics_of
from fl_experiments.records.storage import write_atomically
from fl_experiments.rounds.assembly import audits, parts_of_any_trainer
from fl_experiments.rounds.evaluation import Evaluation, summarise
from fl_experiments.rounds.exchange import BATCHES
from fl_experiments.rounds.trainer import Setup, Trainer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RUNNING_VALUES = 10.0
ONE_CLIENT = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Pooling(FedAvg):
    """`algo=centralized`. It has no clients and no server, so the run takes the trainer below."""


class Centralized(Trainer):
    """A round is an epoch: a full pass, or `local.steps` batches. It is also its own `Rehearsal`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, setup.context.layout.read())
        context = setup.context
        log.info("%s", context.module)
        self.federation = setup.federation.as_one_client(Role.TRAIN)
        self.horizon = setup.horizon
        self.parts = [*parts_of_any_trainer(setup), *audits(setup, shows_uploads=False)]
        Rules(rule for part in self.parts for rule in part.rules_out()).check(*setup.does())
        learner = ModuleLearner(context)
        if is_connected() and setup.privacy:
            learner = distributed.PoolingLearner(context)
        elif is_connected():
            learner = distributed.ParallelLearner(context, self._has_unused_tensors())
        learner.observer = self._observe
        self.scored_form = set() if context.task.is_built_in else self._form_in_evaluation()
        training = Training(context.optimizer, setup.schedule, context.work)
        self.pooled = Pooled(learner, self.federation.rows, self.federation.train.rows, training, setup.horizon)
        self.pooled.rank_part = RankPart(rank(), ranks())
        self.optimizer = self.pooled.optimizer
        self.history: list[Metrics] = []
        self.prepare(self)

    def advance(self, round: int) -> Metrics:
        self.measured: list[Columns] = []
        began = clock()
        self.shown_at = began
        self.pooled.round = round
        trained = self._epoch(round, Use.TRAINING, self.pooled).trained
        seconds = clock() - began
        self.rate = self.pooled.rate

        counts = Counts()
        for diagnostics in from_all(moved(dict(diagnostics_of(trained)), "cpu")):
            counts.add(diagnostics)
        metrics = counts.metrics()
        buffers = torch.stack(from_all(trained.buffers[0].cpu())).mean(0).to(trained.buffers)
        model = Model(trained.weights[0], self.context.layout.buffers.rounded(buffers))
        if not model.is_finite() or not math.isfinite(metrics.get(LOSS, 0)):
            raise Diverged(f"Epoch {round}: the loss or the weights are no longer finite.")
        self.model = model
        if columns := join_columns(from_all(join_columns(self.measured))):
            metrics |= {f"train/{name}": value for name, value in summarise(self.context.task, columns).items()}
        metrics |= {"train/rate": self.rate, "train/weight_sum": float(model.weights.sum())}
        metrics["time/train_ms_per_batch"] = 1000 * seconds / max(float(trained.steps[0]), 1)
        metrics |= _throughput("train", int(trained.samples[0]), seconds)
        return self.finish(RoundRecord(round, ServerState(model.weights, model.buffers), metrics))

    def _epoch(self, round: int, use: Use, engine: Engine) -> Block:
        """Train for one epoch, on the batches that client 0 would get in a federated round if it had all rows."""
        clients = self.clients(ONE_CLIENT, BATCHES, round, use=use, federation=self.federation, engine=engine)
        clients.log.paths = None
        clients.log.keeps_optimizers = False
        start = ServerState(self.model.weights, self.model.buffers)
        block = Block(clients, start, clients.fit(self.model), np.ones(1, bool))
        for part in self.parts:
            part.collect(block)
        return block

    def train(self, ids: np.ndarray, see: Callable[[int, Block], None], in_full: bool = False) -> None:
        see(1, self._epoch(1, Use.REHEARSAL, self.setup.engine))

    def score(self) -> None:
        """Nothing is asked of clients."""

    def participations(self) -> Counter[int]:
        return Counter({0: self.horizon})

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """All training rows share one account."""
        has_rows = self.setup.federation.train.sizes[ids] > 0
        return {name: np.where(has_rows, value, 0.0) for name, value in super().by_client(ONE_CLIENT).items()}

    def evaluate(self, round: int) -> Evaluation:
        scores = super().evaluate(round)
        federation = self.setup.federation
        if "val" in self.evaluator.plans:
            samples = int(self.evaluator.plans["val"].samples(self.context.task.units(federation.rows))[0])
            scores.metrics.update(_throughput("val", samples, self.evaluator.seconds["val"]))
        return scores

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
        context = self.context
        federation = self.setup.federation
        batch = sample_batch(context, federation.rows, federation.train.rows[:1])
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's recurrent layers have no gradient in eval mode
            context.module.eval()
            loss = context.task.training_loss(context.task.forward(context.module, batch), batch).total.sum()
        gradients = torch.autograd.grad(loss, context.layout.weights.tensors, allow_unused=True)
        return any(gradient is None for gradient in gradients)

    def note(self, round: int, metrics: Metrics) -> None:
        self.history.append({"epoch": round, **metrics})

    def write_extras(self, folder: Path) -> None:
        names = {name: None for epoch in self.history for name in epoch}
        arrays: dict[str, Any] = {
            name.removeprefix("time/").replace("/", "_"): np.array([epoch.get(name, np.nan) for epoch in self.history])
            for name in names
        }
        packed = io.BytesIO()
        np.savez(packed, **arrays)
        write_atomically(folder / f"summaries_{rank()}.npz", packed.getvalue())

    def state(self) -> dict[str, Any]:
        return super().state() | {"batches": self.pooled.batches, "history": list(self.history)}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.pooled.batches = state["batches"]
        self.history = list(state["history"])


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
