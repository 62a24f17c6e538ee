"""The metrics that a table shows side by side, as `report.metrics` names them, and how their numbers are written."""

import re
from collections.abc import Sequence

from fl_experiments.errors import InputError, suggest
from fl_experiments.records.outcome import AUDIT, GENERATED, ON_UPLOADS
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread

TO_TARGET = {"rounds_to_target": "round", "seconds_to_target": "simulated/seconds"}
"""The costs that are counted until validation reaches the target, each with the metric that counts."""
BYTES = "bytes"
"""Stands for `bytes/up` and `bytes/down` together."""
_SHARE = re.compile(
    r"(^|[/_])(accuracy|f1|auc|map|precision|recall|dice|iou|success_rate|exact_match|rouge_l|tpr_at)(_|$)"
)


def score_name(requested: str, setting: Setting) -> str | None:
    """The bare name of a requested test score, as `macro_f1` for `test/macro_f1`; None if the setting lacks it."""
    name = requested.removeprefix(f"{setting.test_rows}/").removeprefix(setting.kind)
    return name if f"{setting.test_rows}/{setting.kind}{name}" in setting.recorded else None


def full_name(requested: str, setting: Setting) -> str:
    """The name under which this setting has recorded a requested metric."""
    name = score_name(requested, setting)
    return requested if name is None else f"{setting.test_rows}/{setting.kind}{name}"


def compared_score(metrics: Sequence[str], setting: Setting) -> str | None:
    """The first test score among the requested `metrics`, unless they include the one that the setting is tuned by."""
    names = [name for metric in metrics if (name := score_name(metric, setting))]
    if not names or setting.tuning_metric.removeprefix(setting.kind) in names:
        return None
    return names[0]


def require_recorded(metrics: Sequence[str], settings: Sequence[Setting]) -> None:
    """Refuse a requested metric that no run has, once any run has metrics."""
    recorded = list(dict.fromkeys(name for setting in settings for name in setting.recorded))
    if not recorded:
        return
    for metric in metrics:
        if metric in (*TO_TARGET, BYTES, *recorded) or any(score_name(metric, setting) for setting in settings):
            continue
        known = [*(name.removeprefix("test/") for name in recorded), *TO_TARGET, BYTES]
        raise InputError(f"report.metrics names {metric}, which no run recorded. {suggest(metric, known)}")


def usual_extras(setting: Setting) -> list[str]:
    """What a table shows beside the compared score unless told otherwise."""
    generated = [name for name in GENERATED if name != setting.measure and score_name(name, setting)]
    attacks = dict.fromkeys(f"{attack}auc" for attack in (f"{AUDIT}/", f"{AUDIT}/{setting.kind}", *ON_UPLOADS))
    return generated + scores_on_other_rows(setting) + [name for name in attacks if name in setting.recorded]


def scores_on_other_rows(setting: Setting) -> list[str]:
    """The names of a naive forecast's score, and of the setting's scores on named test sets and held-out clients."""
    score = setting.metric.removeprefix(setting.kind)
    name = re.escape(score)
    pattern = rf"test/(?!personal/|finetuned/|last_step/)[^/]+/({setting.kind}success_rate|{name})|holdout/{name}"
    metrics = [metric for metric in setting.recorded if re.fullmatch(pattern, metric) and metric != setting.test_metric]
    naive = f"naive_{score}"
    return [naive, *metrics] if score_name(naive, setting) else metrics


def spread_of(requested: str, setting: Setting) -> Spread:
    """A requested metric over the setting's seeds. The costs to a target are in `targets`."""
    if requested != BYTES:
        return setting.spread(full_name(requested, setting))
    up = setting.by_seed("bytes/up")
    down = setting.by_seed("bytes/down")
    return Spread.of(up[seed] + down[seed] for seed in up if seed in down)


def is_share(metric: str, settings: Sequence[Setting]) -> bool:
    """Whether a metric runs from 0 to 1, so that it can be given in percent. A user's own may be in percent already."""
    return bool(_SHARE.search(metric)) and all(0 <= (spread_of(metric, each).mean or 0) <= 1 for each in settings)


def spread_text(spread: Spread, percent: bool = False) -> str:
    """Such as `91.44 ± 1.44`. One seed has no deviation, and none has no text."""
    if spread.mean is None:
        return ""
    scale = 100 if percent else 1
    style = ".2f" if percent else _number_format(spread.mean)
    mean = format(scale * spread.mean, style)
    return mean if spread.std is None else f"{mean} ± {scale * spread.std:{style}}"


def ties(first: float, second: float) -> bool:
    """Whether two scores are equal as far as a table shows them."""
    return format(first, _number_format(first)) == format(second, _number_format(second))


def signed_text(value: float, percent: bool = False) -> str:
    """A difference with its sign, such as `+0.52`."""
    if percent:
        return f"{100 * value:+z.2f}"
    return format(value, "+" + _number_format(value, smallest=5e-5))


def bytes_text(count: float) -> str:
    """A number of bytes with three digits and a decimal unit, such as `6.25 MB`."""
    rounded = float(f"{count:.3g}")
    power = max(power for power in range(5) if rounded >= 1000**power or not power)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _number_format(value: float, smallest: float = 1e-3) -> str:
    """Four decimals, or five significant digits for a number below `smallest` or from 100 on."""
    return ".4f" if abs(value) < 1e-12 or smallest <= abs(value) < 100 else ".5g"
