"""Score each setting over its seeds, and choose the winner on validation data."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fl_experiments.errors import InputError
from fl_experiments.records.report.grouping import group_seeds, outermost, telling_keys
from fl_experiments.records.results import StoredRun, as_typed

DEFAULT_TARGET_MARGIN = 0.05
TEST_METRICS = ("test/accuracy", "test/personal/accuracy", "test/loss", "test/personal/loss")


class Spread(NamedTuple):
    """Mean and sample standard deviation over seeds. One seed has no deviation, and none has no mean."""

    mean: float | None
    std: float | None
    seeds: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        known = list(values)
        mean = statistics.fmean(known) if known else None
        return cls(mean, statistics.stdev(known) if len(known) > 1 else None, len(known))


@dataclass(eq=False)
class Setting:
    """Runs that differ in their seed alone. Only the finished ones are scored."""

    number: int
    runs: list[StoredRun]

    @cached_property
    def values(self) -> dict[str, Any]:
        return self.runs[0].seedless_settings

    @cached_property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status == "finished"]

    @cached_property
    def counts(self) -> dict[str, int]:
        counts = {name: sum(run.status == name for run in self.runs) for name in ("finished", "diverged", "failed")}
        return counts | {"interrupted": len(self.runs) - sum(counts.values())}

    @cached_property
    def select(self) -> dict[str, Any]:
        return next((run.section("select") for run in self.finished), {})

    @cached_property
    def val_metric(self) -> str | None:
        metric = self.select.get("metric") or ""
        return metric if metric.startswith("val/") else None

    @cached_property
    def test_metric(self) -> str | None:
        if self.val_metric:
            return self.val_metric.replace("val/", "test/", 1)
        return next((name for name in TEST_METRICS for run in self.finished if name in run.section("metrics")), None)

    @cached_property
    def measure(self) -> str:
        """What the scores measure. Only settings with the same measure can be compared."""
        name = (self.test_metric or "").removeprefix("test/").removeprefix("personal/")
        return f"{self.values['loss']} loss" if name == "loss" and self.values.get("loss") else name

    @cached_property
    def subject(self) -> str:
        """What is learned. Scores on different data say nothing about each other."""
        return repr([self.values.get(key) for key in ("data", "data.path", "data.test_path", "data.label")])

    @property
    def sign(self) -> int:
        """Multiplies a score so that more is better."""
        return -1 if self.select.get("mode") == "min" else 1

    @cached_property
    def val(self) -> Spread:
        return Spread.of(self.by_seed(self.val_metric, "best").values())

    @cached_property
    def test(self) -> Spread:
        return Spread.of(self.by_seed(self.test_metric, "best").values())

    @cached_property
    def last_test(self) -> Spread:
        return Spread.of(self.by_seed(self.test_metric, "last").values())

    @cached_property
    def finetuned_test(self) -> Spread:
        name = self.test_metric and f"test/finetuned/{self.test_metric.rpartition('/')[2]}"
        return Spread.of(self.by_seed(name, "best" if self.val_metric else "last").values())

    @cached_property
    def epsilon(self) -> float | None:
        return max(self.by_seed("privacy/epsilon", "last").values(), default=None)

    @property
    def merit(self) -> tuple[bool, float]:
        """Sorts settings of one measure: any that lost a seed come below all that did not."""
        return self.val.seeds == len(self.runs), -math.inf if self.val.mean is None else self.sign * self.val.mean

    def by_seed(self, metric: str | None, at: Literal["best", "last"]) -> dict[Any, float]:
        records = {
            run.settings.get("seed"): run.section("best") if at == "best" else run.result for run in self.finished
        }
        scores = {seed: (record.get("metrics") or {}).get(metric) for seed, record in records.items()}
        return {seed: score for seed, score in scores.items() if score is not None}

    def rounds_to(self, target: float | None) -> Spread:
        """The first evaluated round whose validation score reaches `target`, over the seeds that get there."""
        firsts = []
        if target is not None and self.val_metric:
            for run in self.finished:
                scores = [(row["round"], row.get(self.val_metric)) for row in run.history]
                firsts += [at for at, score in scores if score is not None and self.sign * (score - target) >= 0][:1]
        return Spread.of(firsts)

    def difference_from(self, first: "Setting") -> Spread:
        """This test score less that of `first`, seed by seed."""
        if self is first or (self.measure, self.subject) != (first.measure, first.subject):
            return Spread.of([])
        at: Literal["best", "last"] = "best" if self.val_metric and first.val_metric else "last"
        ours, theirs = self.by_seed(self.test_metric, at), first.by_seed(first.test_metric, at)
        return Spread.of(ours[seed] - theirs[seed] for seed in ours if seed in theirs)

    def text(self, key: str) -> str:
        return as_typed(self.values.get(key, ""))


@dataclass(frozen=True)
class Summary:
    settings: list[Setting]
    keys: list[str]
    """The config keys that tell the settings apart."""
    targets: dict[Setting, float]
    winner: Setting | None
    why_no_winner: str
    notes: list[str]

    def label(self, setting: Setting) -> list[str]:
        return [f"{key}={setting.text(key)}" for key in self.keys if key in setting.values]


def summarise(runs: Sequence[StoredRun], target: float | None = None) -> Summary:
    """Compare `runs`. `target` is the validation score to which rounds are counted."""
    if target is not None and not math.isfinite(target):
        raise InputError(f"The target must be a finite validation score, not {target}.")
    groups, notes = group_seeds(runs)
    keys, differing = telling_keys(groups)
    other_keys = [key for key in outermost([*keys, *differing]) if key not in keys]
    settings = [Setting(number, group) for number, group in enumerate(groups, 1)]
    targets, target_notes = _targets(settings, target)
    why_no_winner = _why_no_winner(settings)
    winner = None if why_no_winner else max(settings, key=lambda setting: setting.merit)
    notes = target_notes + notes + _caveats(settings, other_keys)
    if measures := " or ".join(dict.fromkeys(setting.measure for setting in settings if setting.measure)):
        notes.insert(0, f"Scores are {measures}: mean ± standard deviation over the finished seeds.")
    return Summary(settings, keys, targets, winner, why_no_winner, notes)


def _targets(settings: Sequence[Setting], given: float | None) -> tuple[dict[Setting, float], list[str]]:
    validated = [setting for setting in settings if setting.val.seeds]
    targets, notes = {}, []
    for setting in validated:
        if given is not None:
            target, source = given, "as requested"
        elif setting.select.get("target") is not None:
            target, source = setting.select["target"], "select.target"
        else:
            rivals = (each for each in validated if (each.measure, each.subject) == (setting.measure, setting.subject))
            _, best = max(rival.merit for rival in rivals)
            target = setting.sign * (best - DEFAULT_TARGET_MARGIN * abs(best))
            source = f"the default: within {DEFAULT_TARGET_MARGIN:.0%} of the best mean; set select.target to change it"
        targets[setting] = target
        notes.append(f"The target is a validation {setting.measure} of {target:.4g} ({source}).")
    return targets, list(dict.fromkeys(notes))


def _why_no_winner(settings: Sequence[Setting]) -> str:
    validated = [setting for setting in settings if setting.val.seeds]
    measures = {(setting.measure, setting.sign) for setting in validated}
    if not any(setting.finished for setting in settings):
        return "no run finished"
    if not validated:
        return "there is no validation score, and test scores never choose"
    if len(measures) > 1:
        names = " and ".join(sorted(name for name, _ in measures))
        return f"the settings are selected by metrics that cannot be compared ({names})"
    if len({setting.subject for setting in validated}) > 1:
        return "the settings learn from different data"
    if not any(setting.val.seeds == len(setting.runs) for setting in validated):
        return "every setting with a validation score has a seed that diverged, failed or did not finish"
    return ""


def _caveats(settings: Sequence[Setting], other_keys: Sequence[str]) -> list[str]:
    """What would make a reader draw the wrong conclusion from the table."""
    caveats = [f"The settings also differ in {', '.join(other_keys)}."] if other_keys else []
    if len({frozenset(run.settings.get("seed") for run in setting.runs) for setting in settings}) > 1:
        caveats.append("The settings were not all run with the same seeds.")
    if len({setting.val_metric is None for setting in settings if setting.finished}) > 1:
        caveats.append("Settings without validation data cannot win.")
    if _split_unlike_their_keys([run for setting in settings for run in setting.finished]):
        caveats.append(
            "Runs with the same seed and data keys trained on different rows. "
            "FedLabels hides labels that other algorithms see, unless data.labelled_fraction is set."
        )
    return caveats


def _split_unlike_their_keys(runs: Sequence[StoredRun]) -> bool:
    splits: dict[str, set[str | None]] = {}
    for run in runs:
        keys = [item for item in run.settings.items() if item[0].startswith(("seed", "data", "partition", "replay.fr"))]
        splits.setdefault(repr(keys), set()).add(run.result.get("fingerprint"))
    return any(len(found) > 1 for found in splits.values())
