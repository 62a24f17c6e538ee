"""A setting is the runs that differ in their seed alone. This file scores it over those seeds."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from fl_experiments.records.report.grouping import CONTENT, PATHS
from fl_experiments.records.report.request import Label
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.results import Moment, StoredRun, as_typed

LEFT_OUT = "data.holdout_clients"
STATUSES = ("finished", "diverged", "failed", "interrupted", "running", "paused")
_LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae")
"""For runs that recorded no directions."""


class Merit(NamedTuple):
    """Sorts the settings of one cell, from the worst to the best."""

    finished_share: float
    is_stable: bool
    is_active: bool
    validation: float
    """Signed so that more is better. For a setting that is still running, its score so far."""

    @property
    def soundness(self) -> tuple[float, bool, bool]:
        """All that counts before the validation score."""
        return self.finished_share, self.is_stable, self.is_active


@dataclass(eq=False)
class Setting:
    """Runs that differ in their seed alone. The finished ones are scored, unless one has diverged."""

    number: int
    runs: list[StoredRun]
    idle: frozenset[str] = frozenset()
    """The keys that have no effect in it, as `optimizer.lr` has none under a regime."""
    meets_personal: bool = False
    """Whether it is compared with personal models. Its fine-tuned score then stands for it, if it has one."""
    requested_moment: Moment = "last"
    requested_score: str | None = None
    """The name of the score to compare, such as `macro_f1`, if that is not the one by which it is tuned."""

    @cached_property
    def values(self) -> dict[str, Any]:
        """Its value of each config key, other than `seed`."""
        return self.runs[0].seedless_settings

    def has(self, key: str) -> bool:
        """Whether it has a key, and the key has an effect."""
        return key in self.values and key not in self.idle

    def text(self, key: str) -> str:
        """A key's value as it is typed; empty if the setting lacks the key, or if the key has no effect."""
        return as_typed(self.values[key]) if self.has(key) else ""

    def numeric(self, key: str) -> float | None:
        """A key's value, if that is a number."""
        return self.values[key] if self.has(key) and type(self.values[key]) in (int, float) else None

    def label(self, keys: Iterable[str]) -> Label:
        """Those of the keys that it has, each with its value."""
        return tuple((key, self.text(key)) for key in keys if self.has(key))

    @cached_property
    def counts(self) -> dict[str, int]:
        """How many of its runs have each status."""
        return {status: sum(run.status == status for run in self.runs) for status in STATUSES}

    @cached_property
    def finished(self) -> list[StoredRun]:
        """Its runs that have finished."""
        return [run for run in self.runs if run.status == "finished"]

    @cached_property
    def scored(self) -> list[StoredRun]:
        """The runs behind its scores. None count if one diverged, since the mean of the others would flatter it."""
        return [] if self.counts["diverged"] else self.finished

    @cached_property
    def drawn(self) -> list[StoredRun]:
        """The runs behind its curves: the scored ones, or until there are any, those that are under way."""
        if self.finished or self.counts["diverged"]:
            return self.scored
        return [run for run in self.runs if run.status in ("running", "interrupted", "paused") and run.evaluations]

    @cached_property
    def inactive(self) -> list[str]:
        """For each finished run in which the method was inactive, as FixMatch is without pseudo-labels, the reason."""
        return [str(run.result["inactive"]) for run in self.finished if run.result.get("inactive")]

    @property
    def is_sound(self) -> bool:
        """Whether all of its seeds finished, with the method at work. Only such a setting can win."""
        return len(self.finished) == len(self.runs) and not self.inactive

    @cached_property
    def select(self) -> dict[str, Any]:
        """How its runs chose their best round: the `metric`, its `mode` and any `target`."""
        return next((run.section("select") for run in (*self.finished, *self.runs) if run.section("select")), {})

    @cached_property
    def recorded(self) -> list[str]:
        """The names of the metrics that its runs have."""
        rows = []
        for run in self.drawn:
            if run.status == "finished":
                rows.append(run.section("metrics"))
            else:
                rows += reversed(run.evaluations)
        return list(dict.fromkeys(name for row in rows for name in row))

    @cached_property
    def test_rows(self) -> str:
        """The rows that it is judged on: `test`, or `holdout` if it names the clients that are left out."""
        left_out = self.values.get(LEFT_OUT)
        return "holdout" if left_out and isinstance(left_out, list) else "test"

    @cached_property
    def selection_metric(self) -> str:
        """The metric that its runs selected by, without `val/`: `accuracy`, `personal/loss` and so on.

        Without validation data it is their main test metric, and it is empty if they have none.
        """
        metric = self.select.get("metric") or ""
        if metric.startswith("val/"):
            return metric.removeprefix("val/")
        score = self.select.get("score", "accuracy")
        for name in (f"personal/{score}", score, "personal/loss", "loss"):
            if f"test/{name}" in self.recorded or f"holdout/{name}" in self.recorded:
                return name
        return ""

    @property
    def kind(self) -> str:
        """Whose scores stand for it: `personal/`, `finetuned/`, or empty for the global model."""
        if self.test_rows == "holdout" and any(name.startswith("holdout/") for name in self.recorded):
            return ""  # a client that is left out has no model of its own
        for kind in ("personal/", "finetuned/"):
            if self.selection_metric.startswith(kind):
                return kind
        fine_tuned = (f"{rows}/finetuned/{self.selection_metric}" for rows in ("val", "test"))
        return "finetuned/" if self.meets_personal and any(map(self._has_score, fine_tuned)) else ""

    def _has_score(self, metric: str) -> bool:
        return len(self.by_seed(metric)) == len(self.scored) if self.scored else metric in self.recorded

    @property
    def model_kind(self) -> str:
        """`kind` in words."""
        return self.kind.removesuffix("/").replace("finetuned", "fine-tuned")

    @property
    def tuning_metric(self) -> str:
        """The metric by which it is tuned, without `val/`."""
        if not self.selection_metric:
            return ""
        return self.kind + re.sub("^(personal|finetuned)/", "", self.selection_metric)

    @property
    def metric(self) -> str:
        """The metric by which it is compared, without `test/`."""
        return self.kind + self.requested_score if self.requested_score else self.tuning_metric

    @property
    def test_metric(self) -> str:
        """The full name of the metric by which it is compared."""
        return f"{self.test_rows}/{self.metric}"

    @cached_property
    def measure(self) -> str:
        """What the scores measure, whichever model they are of: `accuracy`, `mse loss` and so on."""
        name = self.shown_name(self.metric.removeprefix(self.kind))
        loss = self.values.get("loss", "auto")
        return f"{loss} loss" if name == "loss" and loss != "auto" else name

    def shown_name(self, metric: str) -> str:
        """A metric's name for a reader. Runs store an accuracy of tokens as `accuracy`, for programs that expect it."""
        return re.sub(r"\b(client_)?(?=accuracy(_|$))", r"\1token_", metric) if self.scores_tokens else metric

    @property
    def scores_tokens(self) -> bool:
        """Whether its accuracy counts tokens or words, and not whole texts."""
        return any(run.scores_tokens for run in self.runs)

    @cached_property
    def moment(self) -> Moment:
        """The round that its scores are from. Without validation data, there is no best one."""
        has_no_best = self.requested_moment == "best" and not any(run.section("best") for run in self.finished)
        return "last" if has_no_best else self.requested_moment

    @property
    def tuning_sign(self) -> int:
        """Multiplies a score of `tuning_metric` so that more is better."""
        if mode := self.select.get("mode"):
            return -1 if mode == "min" else 1
        return -1 if self.selection_metric.endswith(_LOWER_IS_BETTER) else 1

    @property
    def sign(self) -> int:
        """Multiplies a score of `metric` so that more is better. It is 0 if nothing says which direction that is."""
        if self.metric == self.tuning_metric:
            return self.tuning_sign
        for run in self.finished:
            if "directions" in run.result:
                return {"max": 1, "min": -1}.get(run.result["directions"].get(self.test_metric), 0)
        return -1 if self.metric.endswith(_LOWER_IS_BETTER) else 1

    @cached_property
    def scale(self) -> str:
        """Equal for settings whose scores are the same quantity. A loss's own keys change what it measures."""
        names = [metric.removeprefix(self.kind) for metric in (self.metric, self.tuning_metric)]
        loss = []
        if "loss" in names:
            loss = [(key, value) for key, value in self.values.items() if key.partition(".")[0] == "loss"]
        return repr((names, self.tuning_sign, sorted(loss)))

    @cached_property
    def dataset(self) -> str:
        """Equal for settings that learn from the same data. Scores on different data say nothing about each other."""
        return repr([self.values.get(key) for key in ("data", *PATHS, "data.label", CONTENT)])

    @property
    def val(self) -> Spread:
        """The validation score by which it is tuned."""
        return self.spread(f"val/{self.tuning_metric}")

    @property
    def test(self) -> Spread:
        """The test score by which it is compared."""
        return self.spread(self.test_metric)

    @property
    def merit(self) -> Merit:
        """Its rank among the settings of a cell."""
        mean, _, seeds = self.val
        if mean is None:
            mean = self._validation_so_far()
        signed = -math.inf if mean is None else self.tuning_sign * mean
        return Merit(seeds / len(self.runs), not self.counts["diverged"], not self.inactive, signed)

    def _validation_so_far(self) -> float | None:
        """While no run has finished, the mean of the runs' latest validation scores."""
        if self.finished or not self.drawn:
            return None
        metric = f"val/{self.tuning_metric}"
        latest = []
        for run in self.drawn:
            rows = run.evaluations_of(metric)
            if not rows or rows[-1].get(metric) is None:
                return None
            latest.append(rows[-1][metric])
        return fmean(latest)

    def spread(self, metric: str, at: Moment | None = None) -> Spread:
        """The mean and the deviation of `by_seed`."""
        return Spread.of(self.by_seed(metric, at).values())

    def by_seed(self, metric: str, at: Moment | None = None) -> dict[Any, float]:
        """A metric of each scored run that has it, by default at the setting's `moment`."""
        scores = {run.seed: run.score(metric, at or self.moment) for run in self.scored}
        return {seed: score for seed, score in scores.items() if score is not None}


def best_on_validation(settings: Sequence[Setting]) -> Setting:
    """The setting that tuning chooses; of equal ones the first.

    Only the most complete and sound ones compete. They are judged on the seeds that all of them have, since some
    seeds are easier than others.
    """
    top = max(setting.merit.soundness for setting in settings)
    candidates = [setting for setting in settings if setting.merit.soundness == top]
    is_mixed = len({setting.kind for setting in candidates}) > 1  # only some have a fine-tuned score
    scores = {}
    for setting in candidates:
        metric = setting.selection_metric if is_mixed else setting.tuning_metric
        scores[setting] = setting.by_seed(f"val/{metric}")
    common_seeds = [seed for seed in scores[candidates[0]] if all(seed in by_seed for by_seed in scores.values())]
    if not common_seeds:
        return max(candidates, key=lambda setting: setting.merit)

    def rank(setting: Setting) -> tuple[float, int]:
        return setting.tuning_sign * fmean(scores[setting][seed] for seed in common_seeds), len(scores[setting])

    return max(candidates, key=rank)
