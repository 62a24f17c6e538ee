"""The one run loop: advance, evaluate, record, checkpoint."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_experiments.core.clock import clock
from fl_experiments.core.ranks import from_all
from fl_experiments.errors import Diverged, InputError, StorageError, suggest
from fl_experiments.optim.schedules import Plateau
from fl_experiments.records.checkpoints import SHARDS
from fl_experiments.records.run_folder import RunFolder
from fl_experiments.trainers.evaluation import Evaluation
from fl_experiments.trainers.trainer import Metrics, Trainer

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS, CHECKPOINT_SHARE = 2.0, 0.02
"""Without `checkpoint.every`: the least time between checkpoints, and the largest share of the time that they take."""
_LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae", "error", "std")


@dataclass(frozen=True)
class Selection:
    """What "best" means, and what follows from it."""

    metric: str | None = None
    mode: str | None = None
    patience: int | None = None
    fall_back: bool = False
    target: float | None = None


@dataclass(frozen=True)
class Cadence:
    evaluate_every: int = 1
    checkpoint_every: int | None = None
    keep_all: bool = False

    def __post_init__(self) -> None:
        if self.keep_all and self.checkpoint_every is None:
            raise InputError("checkpoint.keep_all needs fixed rounds to keep. Set checkpoint.every.")


class RunLoop:
    def __init__(self, trainer: Trainer, selection: Selection, cadence: Cadence) -> None:
        self.trainer, self.selection, self.cadence = trainer, selection, cadence
        self.round = self.since_best = 0
        self.metrics: Metrics = {}
        self.seconds = {"train": 0.0, "evaluate": 0.0, "total": 0.0}
        self.best: dict[str, Any] | None = None
        self.evaluation: Evaluation | None = None
        self.stopped: str | None = None
        """Why a callback ended the run."""
        self.metric = self._choose_metric()
        name = (self.metric or "").rpartition("/")[2]
        self.mode = selection.mode or ("min" if any(word in name.split("_") for word in _LOWER_IS_BETTER) else "max")
        if "accuracy" in name and (selection.target or 0) > 1:
            raise InputError(f"select.target={selection.target:g} is out of reach: {name} is a share from 0 to 1.")

    def _choose_metric(self) -> str | None:
        selection, trainer = self.selection, self.trainer
        if selection.fall_back and trainer.personal:
            raise InputError(
                "select.fall_back returns to a global model, so it does not suit personal ones. Remove it."
            )
        if "val" not in (trainer.evaluator.plans if trainer.has_global_model else trainer.evaluator.sets):
            if selection != Selection() or any(isinstance(schedule, Plateau) for schedule in trainer.schedules()):
                raise InputError(
                    "The select keys and the plateau schedule need validation rows. Raise data.val_fraction."
                )
            return None
        kinds = (
            ["val/personal"] * (trainer.personal and "val" in trainer.evaluator.sets)
            + ["val"] * trainer.has_global_model
            + ["val/finetuned"] * bool(trainer.setup.scoring.finetune_steps)
        )
        names = trainer.evaluator.metric_names(trainer.model, selection.metric)
        if selection.metric is None:
            by_accuracy = "accuracy" in names and trainer.setup.federation.spec.target != "tokens"
            return f"{kinds[0]}/{'accuracy' if by_accuracy else 'loss'}"
        known = [f"{kind}/{name}" for kind in kinds for name in names]
        personal = selection.metric.replace("val/", "val/personal/", 1)
        if not trainer.has_global_model and personal in known:  # one key then serves all methods of a sweep
            return personal
        if selection.metric not in known:
            raise InputError(
                f"select.metric={selection.metric} is no validation metric. {suggest(selection.metric, known)}"
            )
        return selection.metric

    def run(
        self,
        folder: RunFolder,
        stop_requested: Callable[[], bool],
        progress: Callable[[int, Metrics], None],
        reason_to_end: Callable[[int, Metrics], str | None] = lambda round, metrics: None,
    ) -> str:
        """Train until the last round, early stopping or a request to stop, and give the status. Raises Diverged.

        `stop_requested` interrupts the run. `reason_to_end` finishes it, by making the present round its last.
        """
        rounds, self.ticked_at = self.trainer.setup.rounds, clock()
        if folder.writes:
            self.trainer.client_state.folder.move_to(folder.path / SHARDS)
        self.unsaved_best: dict[str, Any] | None = None
        self.checkpoint_at = clock() + CHECKPOINT_SECONDS
        if self.round == 0:
            if rounds == 0:
                self.metrics = self._evaluate()
            self._checkpoint(folder)
        while not self._has_ended():
            try:
                self._advance(folder, reason_to_end)
            except BaseException:  # result.json will name the best round, so its checkpoint must be there
                with suppress(StorageError):
                    folder.save_best(self.unsaved_best)
                raise
            last = self._has_ended()
            stops, dues = zip(*from_all((stop_requested(), self._checkpoint_due())), strict=True)
            stop = any(stops) and not last
            if last or stop or dues[0]:
                self._checkpoint(folder)
            progress(self.round, self.metrics)
            if stop:
                return "interrupted"
        if self.stopped:
            log.info("Stopped after round %d: %s", self.round, self.stopped)
        elif self._out_of_patience():
            log.info("Stopped early: %s did not improve in %d evaluations", self.metric, self.since_best)
        if self.round and (inactive := self.trainer.remarks().get("inactive")):
            log.warning("%s So this run says nothing about the method, or about its settings.", inactive)
        if self.evaluation is None:  # a run that had nothing left to do
            self.evaluation = self.trainer.evaluate(self.round)
        return "finished"

    def _advance(self, folder: RunFolder, reason_to_end: Callable[[int, Metrics], str | None]) -> None:
        began = clock()
        metrics = self.trainer.advance(self.round + 1)
        self.round += 1
        self.seconds["train"] += clock() - began
        due = self.round == self.trainer.setup.rounds or self.round % self.cadence.evaluate_every == 0
        spread = self._validate(metrics) if due else {}
        self.metrics = metrics
        try:
            self.stopped = reason_to_end(self.round, metrics)
            if self.stopped and not due:  # the last round is always evaluated
                spread = self._validate(metrics)
        finally:  # the round was done, even if a callback then fails
            self.trainer.note(self.round, metrics)
            folder.record(self.round, metrics, spread)
            # It is written with the next checkpoint, so that a rising curve does not cost a write each round.
            if self.best and self.best["round"] == self.round:
                self.unsaved_best = self.state()

    def _validate(self, metrics: Metrics) -> dict[str, np.ndarray]:
        """Evaluate, add the scores to `metrics` and act on them. Gives the clients' own accuracies."""
        metrics |= self._evaluate()
        self._select(metrics)
        by_client = self.evaluation.by_client if self.evaluation else {}
        return {f"{name}_by_client": each[~np.isnan(each)] for name, each in by_client.items() if "accuracy" in name}

    def _evaluate(self) -> Metrics:
        began = clock()
        self.evaluation = self.trainer.evaluate(self.round)
        self.seconds["evaluate"] += clock() - began
        return self.evaluation.metrics | {"time/evaluate_seconds": clock() - began}

    def _select(self, metrics: Metrics) -> None:
        """Act on a validation: note the best round so far, tell the schedules, and perhaps fall back."""
        if self.metric is None:
            return
        sign, score = 1 if self.mode == "max" else -1, metrics.get(self.metric, math.nan)
        loss = metrics.get("val/loss", metrics.get("val/personal/loss", 0))
        if not math.isfinite(loss) and not self.selection.fall_back:
            raise Diverged(f"Round {self.round}: the validation loss is not finite.")
        for schedule in self.trainer.schedules():
            schedule.observe(score, self.mode == "max")
        record = -math.inf if self.best is None else sign * self.best["metrics"][self.metric]
        if sign * score > record:
            model = self.trainer.context.layout.named(self.trainer.model) if self.selection.fall_back else None
            self.best, self.since_best = {"round": self.round, "metrics": dict(metrics), "model": model}, 0
            return
        self.since_best += 1
        if self.selection.fall_back and self.best is not None and not sign * score >= record:
            self.trainer.model = self.trainer.context.layout.from_named(self.best["model"])
            metrics |= self._evaluate() | {"fall_back/rejected_score": score}

    def _has_ended(self) -> bool:
        return self.round >= self.trainer.setup.rounds or self._out_of_patience() or bool(self.stopped)

    def _out_of_patience(self) -> bool:
        return self.selection.patience is not None and self.since_best >= self.selection.patience

    def _checkpoint_due(self) -> bool:
        every = self.cadence.checkpoint_every
        return clock() >= self.checkpoint_at if every is None else self.round % every == 0

    def _checkpoint(self, folder: RunFolder) -> None:
        began = clock()
        self.trainer.write_extras(folder.path)
        folder.save_best(self.unsaved_best)  # first: a run that dies between the two comes by that round again
        folder.checkpoint(self.state(), self.cadence.keep_all)
        self.unsaved_best = None
        self.checkpoint_at = clock() + max(CHECKPOINT_SECONDS, (clock() - began) / CHECKPOINT_SHARE)

    def state(self) -> dict[str, Any]:
        self.seconds["total"] += clock() - self.ticked_at
        self.ticked_at = clock()
        own = {name: getattr(self, name) for name in ("round", "since_best", "metrics", "best", "stopped")}
        return own | {"seconds": dict(self.seconds), "trainer": self.trainer.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name in ("round", "since_best", "metrics", "best", "seconds"):
            setattr(self, name, state[name])
        self.stopped = state.get("stopped")
        self.trainer.restore(state["trainer"])

    def outcome(self) -> dict[str, Any]:
        """The loop's part of result.json."""
        found = {
            **self.trainer.remarks(),
            "rounds": self.round,
            "metrics": self.metrics,
            "seconds": self.seconds,
            "select": {"target": self.selection.target},
        }
        if self.stopped:
            found["stopped"] = self.stopped
        if self.metric is not None:
            found["select"] = {"metric": self.metric, "mode": self.mode, "target": self.selection.target}
        return found | ({"best": {"round": self.best["round"], "metrics": self.best["metrics"]}} if self.best else {})
