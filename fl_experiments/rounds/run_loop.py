"""The one run loop: advance, evaluate, record, checkpoint."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.core.clock import clock
from fl_experiments.core.ranks import from_all, on_first
from fl_experiments.data.dataset import Spec
from fl_experiments.errors import Diverged, InputError, StorageError, suggest
from fl_experiments.optim.schedules import Plateau
from fl_experiments.parts.part import Metrics
from fl_experiments.records import checkpoints
from fl_experiments.records.migrations import direction_before_declarations
from fl_experiments.records.outcome import GENERATED, is_cost, is_generated
from fl_experiments.records.run_folder import RunFolder
from fl_experiments.rounds.directions import Directions
from fl_experiments.rounds.evaluation import Evaluation
from fl_experiments.rounds.trainer import Trainer
from fl_experiments.tasks.segmentation import Segmentation
from fl_experiments.tasks.text_metrics import are_entity_tags

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 2.0
"""Without `checkpoint.every`: the least time between checkpoints."""
CHECKPOINT_SHARE = 0.02
"""And the largest share of the time that they may take."""
_MAIN_SCORES = {"tokens": "loss", "multilabel": "map", "segmentation": "dice"}
"""By the data's target, where accuracy would mislead. Where labels are rare, predicting none is nearly always right."""
_SHARES = (
    *("accuracy", "top5_accuracy", "balanced_accuracy", "client_accuracy_std", "client_accuracy_worst_tenth", "map"),
    *("token_accuracy", "entity_f1", *GENERATED, *Segmentation.directions),
)
"""The scores from 0 to 1 that papers give in percent."""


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
    """How many rounds lie between evaluations and between checkpoints."""

    evaluate_every: int = 1
    checkpoint_every: int | None = None
    keep_all: bool = False

    def __post_init__(self) -> None:
        if self.keep_all and self.checkpoint_every is None:
            raise InputError("checkpoint.keep_all needs fixed rounds to keep. Set checkpoint.every.")


def main_score_of(spec: Spec) -> str:
    """The score by which a run on such data is selected and reported, unless the config names another."""
    if "words" in spec.encoding:  # most words are no entity, so finding none is nearly always right
        return "entity_f1" if are_entity_tags(spec.names) else "token_accuracy"
    if spec.target == "multilabel" and spec.outputs == 1:  # one label is a choice between two classes
        return "accuracy"
    return "rmse" if spec.is_forecast else _MAIN_SCORES.get(spec.target, "accuracy")


class RunLoop:
    """Drives a trainer through its rounds, and keeps track of the best one."""

    def __init__(self, trainer: Trainer, selection: Selection, cadence: Cadence, resumed: bool = False) -> None:
        """A `resumed` loop takes its metric and direction from the state that `restore` is about to get."""
        self.trainer = trainer
        self.selection = selection
        self.cadence = cadence
        self.round = 0
        self.since_best = 0
        """The evaluations since the best one."""
        self.metrics: Metrics = {}
        self.seconds = {"train": 0.0, "evaluate": 0.0, "total": 0.0}
        self.best: dict[str, Any] | None = None
        self.evaluation: Evaluation | None = None
        self.stopped: str | None = None
        """Why a callback ended the run."""
        self.saved_round: int | None = None
        """The best round, once a run that ran out of patience has returned to it."""
        others = [each.name for each in trainer.setup.architectures[1:]]
        self.directions = Directions(trainer.context.task, trainer.evaluator.plans, others)
        self.main_score = main_score_of(trainer.setup.federation.spec)
        self.metric = self._choose_metric(self.main_score)
        self.mode = "max" if self.metric is None or resumed else self._choose_mode(self.metric)

    def _choose_mode(self, metric: str) -> str:
        """Whether the metric is maximised or minimised."""
        selection = self.selection
        name = self.directions.name_in_task(metric) or metric
        if name.removeprefix("last_step/") in _SHARES and (selection.target or 0) > 1:
            raise InputError(f"select.target={selection.target:g} is out of reach: {name} is a share from 0 to 1.")
        if mode := selection.mode or self.directions.of(metric):
            return mode
        raise InputError(
            f"select.metric={metric}: the task does not say whether a higher or a lower '{name}' is better. Give "
            f'{type(self.trainer.context.task).__name__} the class attribute directions = {{"{name}": "min"}} '
            '(or "max"), or set select.mode=min (or max).'
        )

    def _choose_metric(self, main_score: str) -> str | None:
        """`select.metric`, or else the main score if the task has it, or else the loss. None without validation."""
        selection = self.selection
        trainer = self.trainer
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
        kinds = ["val"] if trainer.has_global_model else []
        if trainer.personal and "val" in trainer.evaluator.sets:
            kinds.insert(0 if trainer.selects_personal else 1, "val/personal")
        if trainer.setup.scoring.finetune_steps:
            kinds.append("val/finetuned")
        # The first batch may have no positive label.
        wanted = f"val/{main_score}" if main_score in ("map", "dice", "entity_f1") else None
        names = trainer.evaluator.metric_names(trainer.model, selection.metric or wanted)
        if selection.metric is None:
            has_main_score = main_score in names and main_score in self.directions.by_name
            return f"{kinds[0]}/{main_score if has_main_score else 'loss'}"
        known = [f"{kind}/{name}" for kind in kinds for name in names]
        personal = selection.metric.replace("val/", "val/personal/", 1)
        if not trainer.has_global_model and personal in known:  # one key then serves all methods of a sweep
            return personal
        if selection.metric not in known and is_generated(selection.metric) and not trainer.evaluator.generated:
            raise InputError(f"select.metric={selection.metric} scores generated answers. Set eval.generate=true.")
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
        until: int | None = None,
    ) -> str:
        """Train until the last round, early stopping or a request to stop, and give the status. Raises Diverged.

        `stop_requested` interrupts the run. `reason_to_end` finishes it, by making the present round its last.
        After the round `until`, it is paused.
        """
        rounds = self.trainer.setup.rounds
        self.ticked_at = clock()
        if folder.writes:
            self.trainer.client_state.folder.move_to(folder.path / checkpoints.SHARDS)
        self.unsaved_best: dict[str, Any] | None = None
        self.checkpoint_at = clock() + CHECKPOINT_SECONDS
        if self.round == 0:
            if rounds == 0:
                self.metrics = self._evaluate()
            self._checkpoint(folder)
        elif self.lacks_finetuned_scores():
            self.metrics = self._evaluate() | self.metrics
            folder.record(self.round, self.metrics, {})
            self._checkpoint(folder)
        while not self._has_ended():
            if until is not None and self.round >= until:
                return "paused"
            try:
                self._advance(folder, reason_to_end)
            except BaseException:  # result.json will name the best round, so its checkpoint must be there
                with suppress(StorageError):
                    folder.save_best(self.unsaved_best)
                raise
            last = self._has_ended()
            # Any rank may stop the run, and the first one's clock decides on checkpoints.
            stops, dues = zip(*from_all((stop_requested(), self._checkpoint_due())), strict=True)
            pauses = self.round == until
            stop = any(stops) and not last and not pauses
            if last or stop or pauses or dues[0]:
                self._checkpoint(folder)
            progress(self.round, self.metrics)
            if stop:
                return "interrupted"
        self._generate(True)
        if self.stopped:
            log.info("Stopped after round %d: %s", self.round, self.stopped)
        elif self._out_of_patience():
            log.info("Stopped early: %s did not improve in %d evaluations", self.metric, self.since_best)
            self.return_to_best(folder.path)
        if self.round and (inactive := self.trainer.remarks().get("inactive")):
            log.warning("%s So this run says nothing about the method, or about its settings.", inactive)
        if self.evaluation is None:  # a run that had nothing left to do
            self.evaluation = self.trainer.evaluate(self.round)
        self._answer_as_the_best(folder.path)
        return "finished"

    def _generate(self, is_due: bool) -> None:
        """Say whether the next evaluations generate answers, if the config wants any."""
        self.trainer.evaluator.generates = is_due and self.trainer.setup.scoring.generate

    def _answer_as_the_best(self, folder: Path) -> None:
        """Give the best round its scores of generated answers, if it fell between the rounds that have them."""
        best = self.best
        if best is None or not self.trainer.setup.scoring.generate or any(map(is_generated, best["metrics"])):
            return
        scores = self.metrics
        if self.saved_round is None:
            self._rewind(folder / checkpoints.BEST)
            scores = self.trainer.evaluate(best["round"]).metrics
            self._rewind(folder / checkpoints.LATEST)
        generated = {name: score for name, score in scores.items() if is_generated(name)}
        self.best = best | {"metrics": best["metrics"] | generated}

    def _rewind(self, checkpoint: Path) -> None:
        self.trainer.rewind(on_first(lambda: checkpoints.read(checkpoint))["trainer"])

    def lacks_finetuned_scores(self) -> bool:
        """Whether the run has ended, and did so before `eval.finetune_steps` was set."""
        is_wanted = self.trainer.setup.scoring.finetune_steps and self.round and self._has_ended()
        return bool(is_wanted) and not any("/finetuned/" in name for name in self.metrics)

    def return_to_best(self, folder: Path) -> None:
        """Make the best round's models and scores the run's own. Its costs remain those of all its rounds."""
        if self.best is None:
            return
        self._rewind(folder / checkpoints.BEST)
        self.saved_round = self.best["round"]
        self.evaluation = self.trainer.evaluate(self.best["round"])
        costs = {name: value for name, value in self.metrics.items() if is_cost(name)}
        self.metrics = self.evaluation.metrics | self.best["metrics"] | costs

    def _advance(self, folder: RunFolder, reason_to_end: Callable[[int, Metrics], str | None]) -> None:
        began = clock()
        metrics = self.trainer.advance(self.round + 1)
        self.round += 1
        self.seconds["train"] += clock() - began
        due = self.round == self.trainer.setup.rounds or self.round % self.cadence.evaluate_every == 0
        scoring = self.trainer.setup.scoring
        self._generate(self.round == self.trainer.setup.rounds or self.round % (scoring.generate_every or 1) == 0)
        spread = self._validate(metrics) if due else {}
        self.metrics = metrics
        try:
            self.stopped = reason_to_end(self.round, metrics)
            if self.stopped and not due:  # the last round is always evaluated
                self._generate(True)
                spread = self._validate(metrics)
            elif self._has_ended() and scoring.generate and not self.trainer.evaluator.generates:
                was_selected = not self._lacks_selected_metric()
                self._generate(True)
                metrics |= self._evaluate()
                if not was_selected:
                    self._select(metrics)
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
        sign = 1 if self.mode == "max" else -1
        score = metrics.get(self.metric, math.nan)
        loss = metrics.get("val/loss", metrics.get("val/personal/loss", 0))
        if not math.isfinite(loss) and not self.selection.fall_back:
            raise Diverged(f"Round {self.round}: the validation loss is not finite.")
        if self._lacks_selected_metric():
            return
        for schedule in self.trainer.schedules():
            schedule.observe(score, self.mode == "max")
        record = -math.inf if self.best is None else sign * self.best["metrics"][self.metric]
        if sign * score > record:
            model = self.trainer.context.layout.named(self.trainer.model) if self.selection.fall_back else None
            self.best = {"round": self.round, "metrics": dict(metrics), "model": model}
            self.since_best = 0
            return
        self.since_best += 1
        if self.selection.fall_back and self.best is not None and not sign * score >= record:
            self.trainer.model = self.trainer.context.layout.from_named(self.best["model"])
            metrics |= self._evaluate() | {"fall_back/rejected_score": score}

    def _lacks_selected_metric(self) -> bool:
        """Whether `select.metric` scores generated answers, and this evaluation has none."""
        evaluator = self.trainer.evaluator
        return bool(evaluator.generated) and not evaluator.generates and is_generated(self.metric or "")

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
        """The content of a checkpoint."""
        self.seconds["total"] += clock() - self.ticked_at
        self.ticked_at = clock()
        return {
            "round": self.round,
            "since_best": self.since_best,
            "metrics": self.metrics,
            "best": self.best,
            "stopped": self.stopped,
            "select": {"metric": self.metric, "mode": self.mode},
            "seconds": dict(self.seconds),
            "trainer": self.trainer.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        for name in ("round", "since_best", "metrics", "best", "seconds"):
            setattr(self, name, state[name])
        self.stopped = state.get("stopped")
        self.trainer.restore(state["trainer"])
        if self.metric is not None:
            stored = state.get("select") or self._selection_before_it_was_stored()
            self.metric = stored["metric"] or self.metric  # changed data may have brought validation rows
            self.mode = stored["mode"] if stored["metric"] else self._choose_mode(self.metric)

    def _selection_before_it_was_stored(self) -> dict[str, Any]:
        """The metric and direction of a run whose checkpoints hold neither. Multi-label data selected by accuracy."""
        metric = self._choose_metric("accuracy") if self.main_score == "map" else self.metric
        return {"metric": metric, "mode": self.selection.mode or direction_before_declarations(metric or "")}

    def outcome(self) -> dict[str, Any]:
        """The loop's part of result.json."""
        found = {
            **self.trainer.remarks(),
            "rounds": self.round,
            "metrics": self.metrics,
            "seconds": self.seconds,
            "select": {"score": self.main_score, "target": self.selection.target},
            "directions": self._recorded_directions(),
        }
        if self.stopped:
            found["stopped"] = self.stopped
        if self.saved_round is not None:
            found["saved_round"] = self.saved_round
        if self.metric is not None:
            found["select"] = {"metric": self.metric, "mode": self.mode, "target": self.selection.target}
        if self.best:
            found["best"] = {"round": self.best["round"], "metrics": self.best["metrics"]}
        return found

    def _recorded_directions(self) -> dict[str, str]:
        """The direction of each of the result's metrics that has one. `select.mode` stands in for a declaration."""
        found = {}
        selected = self.metric and self.directions.name_in_task(self.metric)
        for metric in (*self.metrics, *(self.best["metrics"] if self.best else ())):
            by_config = self.selection.mode if self.directions.name_in_task(metric) == selected else None
            if direction := self.directions.of(metric) or by_config:
                found[metric] = direction
        return found
