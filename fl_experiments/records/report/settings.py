"""A setting is the runs that differ in their seed alone. This file scores it over those seeds."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from fl_experiments.records.report.grouping import CONTENT, PATHS
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.results import StoredRun, as_typed

UNSELECTED_METRICS = ("test/personal/{}", "test/{}", "test/personal/loss", "test/loss")
"""Without validation data, a setting is scored by the first of these that it has. The gap is for its main score."""

Moment = Literal["best", "last"]
Label = tuple[tuple[str, str], ...]
"""Config keys, each with its value as text."""


@dataclass(eq=False)
class Setting:
    """Runs that differ in their seed alone. Only the finished ones are scored."""

    number: int
    runs: list[StoredRun]
    idle: frozenset[str] = frozenset()
    """The keys that have no effect in it, as `optimizer.lr` has none under a regime."""
    meets_personal: bool = False
    """Whether it is compared with personal models. Its fine-tuned score then stands for it, if it has one."""

    @cached_property
    def values(self) -> dict[str, Any]:
        return self.runs[0].seedless_settings

    def has(self, key: str) -> bool:
        return key in self.values and key not in self.idle

    def text(self, key: str) -> str:
        """A key's value as it is typed; empty if the setting lacks the key, or if the key has no effect."""
        return as_typed(self.values[key]) if self.has(key) else ""

    def numeric(self, key: str) -> float | None:
        """A key's value, if that is a number."""
        return self.values[key] if self.has(key) and type(self.values[key]) in (int, float) else None

    def label(self, keys: Iterable[str]) -> Label:
        return tuple((key, self.text(key)) for key in keys if self.has(key))

    @cached_property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status == "finished"]

    @cached_property
    def counts(self) -> dict[str, int]:
        counts = {name: sum(run.status == name for run in self.runs) for name in ("finished", "diverged", "failed")}
        return counts | {"interrupted": len(self.runs) - sum(counts.values())}

    @cached_property
    def inactive(self) -> list[str]:
        """For each finished run in which the method's own part never acted, the sentence that says so."""
        return [str(run.result["inactive"]) for run in self.finished if run.result.get("inactive")]

    @property
    def epsilon_unit(self) -> str | None:
        """What its ε protects: "client" or "example". Runs that do not say are from before there were two."""
        private = (run for run in self.finished if "privacy/epsilon" in run.section("metrics"))
        return next((str(run.result.get("epsilon_unit", "client")) for run in private), None)

    @property
    def is_sound(self) -> bool:
        """Whether all of its seeds finished, with the method at work. Only such a setting can win."""
        return len(self.finished) == len(self.runs) and not self.inactive

    @cached_property
    def select(self) -> dict[str, Any]:
        return next((run.section("select") for run in self.finished), {})

    @cached_property
    def own_metric(self) -> str:
        """The metric that its runs selected by, without `val/`: `accuracy`, `personal/loss` and so on."""
        if (metric := self.select.get("metric") or "").startswith("val/"):
            return metric.removeprefix("val/")
        names = [name.format(self.select.get("score", "accuracy")) for name in UNSELECTED_METRICS]
        recorded = (name for name in names for run in self.finished if name in run.section("metrics"))
        return next(recorded, "").removeprefix("test/")

    @cached_property
    def measure(self) -> str:
        """What the scores measure, whichever model they are of: `accuracy`, `mse loss` and so on."""
        name, loss = self.own_metric.rpartition("/")[2], self.values.get("loss", "auto")
        return f"{loss} loss" if name == "loss" and loss != "auto" else name

    @cached_property
    def finetuned_metric(self) -> str:
        return f"finetuned/{self.own_metric.rpartition('/')[2]}"

    @property
    def metric(self) -> str:
        """The metric by which it is tuned and compared, without `val/` or `test/`."""
        if self.meets_personal and "/" not in self.own_metric:
            names = (f"{rows}/{self.finetuned_metric}" for rows in ("val", "test"))
            if any(self.by_seed(name, self.moment) for name in names):
                return self.finetuned_metric
        return self.own_metric

    @property
    def model_kind(self) -> str:
        """Whose score `metric` is: `personal`, `fine-tuned`, or empty for the global model."""
        return self.metric.rpartition("/")[0].replace("finetuned", "fine-tuned")

    @cached_property
    def moment(self) -> Moment:
        """The round that its score is from: the best on validation data, or without such data the last."""
        return "best" if any(run.section("best") for run in self.finished) else "last"

    @property
    def sign(self) -> int:
        """Multiplies a score so that more is better."""
        mode = self.select.get("mode") or ("min" if self.measure.endswith("loss") else "max")
        return -1 if mode == "min" else 1

    @cached_property
    def scale(self) -> str:
        """Equal for settings whose scores are the same quantity. A loss's own keys change what it measures."""
        loss = [item for item in self.values.items() if item[0].startswith("loss.") and self.measure.endswith("loss")]
        return repr((self.measure, self.sign, sorted(loss)))

    @cached_property
    def subject(self) -> str:
        """What is learned. Scores on different data say nothing about each other."""
        return repr([self.values.get(key) for key in ("data", *PATHS, "data.label", CONTENT)])

    @property
    def val(self) -> Spread:
        return self.spread(f"val/{self.metric}", "best")

    @property
    def test(self) -> Spread:
        return self.spread(f"test/{self.metric}", self.moment)

    @cached_property
    def named_tests(self) -> dict[str, Spread]:
        """Its scores on any named test sets, by the metric's name, from the same round as `test`."""
        kind = re.escape(self.metric[: self.metric.rfind("/") + 1])
        wanted = rf"test/(?!personal/|finetuned/)[^/]+/({kind}success_rate|{re.escape(self.metric.rpartition('/')[2])})"
        names = dict.fromkeys(name for run in self.finished for name in run.section("metrics"))
        return {name: self.spread(name, self.moment) for name in names if re.fullmatch(wanted, name)}

    @property
    def merit(self) -> tuple[float, bool, float]:
        """Sorts settings of one scale: by the share of seeds that finished, the method's acting, and validation."""
        mean, _, seeds = self.val
        return seeds / len(self.runs), not self.inactive, -math.inf if mean is None else self.sign * mean

    def spread(self, metric: str, at: Moment) -> Spread:
        return Spread.of(self.by_seed(metric, at).values())

    def by_seed(self, metric: str, at: Moment) -> dict[Any, float]:
        records = {run.seed: run.section("best") if at == "best" else run.result for run in self.finished}
        scores = {seed: (record.get("metrics") or {}).get(metric) for seed, record in records.items()}
        return {seed: score for seed, score in scores.items() if score is not None}

    def difference_from(self, other: "Setting") -> Spread:
        """This test score less that of `other`, over the seeds that both finished."""
        if self is other or (self.scale, self.subject) != (other.scale, other.subject):
            return Spread.of([])
        at: Moment = self.moment if self.moment == other.moment else "last"
        ours, theirs = self.by_seed(f"test/{self.metric}", at), other.by_seed(f"test/{other.metric}", at)
        return Spread.of(ours[seed] - theirs[seed] for seed in ours if seed in theirs)
