"""The validation score that counts as reached, and how long each setting took to reach it."""

from collections.abc import Iterator
from functools import lru_cache

from fl_experiments.records.report.measures import is_share
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.table import Column, ResultsTable

DEFAULT_MARGIN = 0.05
NEAR_THE_BEST = f", which is within {DEFAULT_MARGIN:.0%} of the best mean"
SECONDS = "simulated/seconds"


def target_of(table: ResultsTable, column: Column, setting: Setting) -> float | None:
    """The report's target, else the runs' `select.target`, else one near the condition's best. None without scores."""
    return _with_source(table, column, setting)[0] if has_curve(setting) else None


def has_curve(setting: Setting) -> bool:
    """Whether it has its validation score from the first evaluation on. A job that was scored again has not."""
    metric = f"val/{setting.tuning_metric}"
    first_rows = (row for run in setting.scored for row in run.evaluations_of(metric)[:1])
    return bool(setting.val.seeds) and all(metric in row for row in first_rows)


def cost_to_target(table: ResultsTable, column: Column, setting: Setting, cost: str) -> Spread:
    """`cost`, which is "round" or a metric, when validation first reached the target, over the seeds that got there."""
    target = target_of(table, column, setting)
    if target is None:
        return Spread.of([])
    metric = f"val/{setting.tuning_metric}"
    costs = []
    for run in setting.scored:
        for row in run.history:
            if row.get(metric) is not None and cost in row and setting.tuning_sign * (row[metric] - target) >= 0:
                costs.append(row[cost])
                break
    return Spread.of(costs)


def is_timed(setting: Setting) -> bool:
    """Whether its runs simulated time, and have a validation score to reach a target with."""
    return bool(setting.by_seed(SECONDS)) and has_curve(setting)


def cost_text(cost: Spread, setting: Setting) -> str:
    """The mean, with the number of seeds that reached the target among all, such as `12.5 (2/3)`."""
    if cost.mean is None:
        mean = "never"
    elif cost.mean >= 10 or cost.mean % 1 == 0:
        mean = f"{cost.mean:.1f}"
    else:
        mean = f"{cost.mean:.3g}"
    return f"{mean} ({cost.seeds}/{len(setting.runs)})"


def target_notes(table: ResultsTable) -> Iterator[str]:
    """Sentences that say what the targets are, and where they come from."""
    sources: dict[str, list[str]] = {}
    for column in table.columns:
        for setting in column.settings:
            if not setting.val.seeds:
                continue
            target, source = _with_source(table, column, setting)
            is_shared = source != NEAR_THE_BEST and "select.target" not in table.layout.columns
            place = f" for {table.names.label(column.label)}" if column.label and not is_shared else ""
            measure = setting.tuning_metric.removeprefix(setting.kind)
            percent = table.request.percent is not False and is_share(measure, [setting])
            value = f"{100 * target:.4g}%" if percent else f"{target:.4g}"
            sources.setdefault(source, []).append(f"a validation {table.names.of(measure)} of {value}{place}")
    for source, targets in sources.items():
        yield f"The target is {'; '.join(dict.fromkeys(targets))}{source}."


def _with_source(table: ResultsTable, column: Column, setting: Setting) -> tuple[float, str]:
    """A setting's target, and a clause that explains it unless the user has set it."""
    if table.target is not None:
        return table.target, ""
    if setting.select.get("target") is not None:
        return setting.select["target"], ""
    best = _best_validation(column, setting.scale, setting.dataset)
    return setting.tuning_sign * (best - DEFAULT_MARGIN * abs(best)), NEAR_THE_BEST


@lru_cache(maxsize=16)
def _best_validation(column: Column, scale: str, dataset: str) -> float:
    """The signed mean of the best among a column's settings with this scale and dataset."""
    comparable = [setting for setting in column.settings if setting.scale == scale and setting.dataset == dataset]
    return max(setting.merit for setting in comparable).validation
