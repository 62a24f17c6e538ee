"""Score each setting over its seeds, choose the winner on validation data, and tabulate the outcome."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fl_experiments.errors import InputError
from fl_experiments.records.results import Run, as_typed, group_seeds, telling_keys

DEFAULT_TARGET_MARGIN = 0.05
TEST_METRICS = ("test/accuracy", "test/personal/accuracy", "test/loss", "test/personal/loss")
CSV_COLUMNS = (
    "finished,diverged,failed,interrupted,metric,val_mean,val_std,test_mean,test_std,last_test_mean,last_test_std,"
    "target,rounds_to_target_mean,rounds_to_target_std,seeds_at_target,test_diff_mean,test_diff_std,paired_seeds,winner"
)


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
    runs: list[Run]

    @cached_property
    def values(self) -> dict[str, Any]:
        return self.runs[0].seedless_settings

    @cached_property
    def finished(self) -> list[Run]:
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
        if self is first or self.measure != first.measure:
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


def summarise(runs: Sequence[Run], target: float | None = None) -> Summary:
    """Compare `runs`. `target` is the validation score to which rounds are counted."""
    if target is not None and not math.isfinite(target):
        raise InputError(f"The target must be a finite validation score, not {target}.")
    groups, notes = group_seeds(runs)
    keys, other_keys = telling_keys(groups)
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
            _, best = max(other.merit for other in validated if other.measure == setting.measure)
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
    return caveats


def csv_text(summary: Summary) -> str:
    """A row per setting. What was not measured is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["setting", *map(inert, summary.keys), *CSV_COLUMNS.split(",")])
    for setting in summary.settings:
        target = summary.targets.get(setting)
        cells: list[Any] = [setting.number]
        for key in summary.keys:
            cells.append(inert(setting.text(key)) if isinstance(setting.values.get(key), str) else setting.text(key))
        cells += [*setting.counts.values(), inert(setting.val_metric or setting.test_metric or "")]
        cells += [*setting.val[:2], *setting.test[:2], *setting.last_test[:2], target]
        cells += [None] * 3 if target is None else setting.rounds_to(target)
        difference = setting.difference_from(summary.settings[0])
        cells += difference if difference.seeds else [None] * 3
        writer.writerow([*cells, setting is summary.winner])
    return text.getvalue()


def score_columns(summary: Summary) -> dict[str, list[str]]:
    """Each heading with its cells. A column with nothing in it is left out."""
    settings = summary.settings
    metrics = [setting.val_metric or setting.test_metric or "" for setting in settings]
    columns = {
        "seeds": [", ".join(f"{n} {status}" for status, n in setting.counts.items() if n) for setting in settings],
        "metric": metrics if len(set(metrics) - {""}) > 1 else [],
        "best val": [spread_text(setting.val) for setting in settings],
        "test at best": [spread_text(setting.test) for setting in settings],
        "last test": [spread_text(setting.last_test) for setting in settings],
        "test vs #1": [spread_text(setting.difference_from(settings[0]), "+") for setting in settings],
        "rounds to target": [_rounds_text(setting, summary.targets.get(setting)) for setting in settings],
    }
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def terminal_table(summary: Summary) -> str:
    """The table, its notes, and last the winner or why there is none."""
    settings = summary.settings
    columns = [["#", *(f"{setting.number}{'*' * (setting is summary.winner)}" for setting in settings)]]
    columns += [[key, *(shorten(setting.text(key) or "-", 60) for setting in settings)] for key in summary.keys]
    columns += [[heading, *(cell or "-" for cell in cells)] for heading, cells in score_columns(summary).items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    verdict = f"No winner: {summary.why_no_winner}."
    if winner := summary.winner:
        name = " ".join([f"#{winner.number}", *(shorten(part, 100) for part in summary.label(winner))])
        verdict = f"Winner: {name}, with {winner.val_metric} {spread_text(winner.val)}"
        verdict += f" and {winner.test_metric} {spread_text(winner.test)}." if winner.test.seeds else "."
    text = [*lines, "", *summary.notes, verdict]
    return "\n".join("".join(letter if letter.isprintable() else "?" for letter in line) for line in text)


def spread_text(spread: Spread, sign: str = "") -> str:
    if spread.mean is None:
        return ""
    size = abs(spread.mean)
    style = ".4f" if size == 0 or 1e-3 <= size < 100 or (sign and size < 100) else ".5g"
    return f"{spread.mean:{sign}{style}}" + ("" if spread.std is None else f" ± {spread.std:{style}}")


def shorten(text: str, width: int) -> str:
    """Cut from the middle: long paths and lists tend to differ at their ends."""
    kept = (width - 3) // 2
    return text if len(text) <= width else f"{text[:kept]}...{text[-kept:]}"


def _rounds_text(setting: Setting, target: float | None) -> str:
    if target is None:
        return ""
    rounds = setting.rounds_to(target)
    return f"{'never' if rounds.mean is None else f'{rounds.mean:.1f}'} ({rounds.seeds}/{len(setting.runs)})"


def inert(text: str) -> str:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
