"""Whether the scores of two settings may be compared."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal
from enum import Enum

from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.results import Moment

EPSILON_TOLERANCE = 0.02
"""Runs whose ε differs by this share count as equally private. The draws of the cohorts move it a little."""


class Unlike(Enum):
    """What keeps settings from being compared: in words, and what the author can do about it."""

    MEASURE = "are scored by metrics that cannot be compared", "Set one select.metric."
    DATA = "learn from different data", "Make the data's keys columns."
    MODELS = (
        "are scored partly by personal and partly by global models",
        (
            "Set eval.finetune_steps=20, unless privacy=example forbids it. Jobs that got it after finishing have "
            "that score for the last round only."
        ),
    )
    ROWS = (
        "trained on different rows or labels",
        "Give all the same data.labelled_fraction, server's rows and split.",
    )
    PRIVACY = "spend different ε", "Set privacy.epsilon, which fits the noise to each job."
    UPLOADS = (
        "get different numbers of uploads",
        "Give them one clients_per_round, and any algo.buffer that value. Or run each method in this folder with "
        "rounds that even them out, and with report.columns=[].",
    )


def unlike(first: Setting, second: Setting) -> Unlike | None:
    """The first respect in which two scored settings differ, or None if they may be compared."""
    differs = {
        Unlike.MEASURE: first.scale != second.scale,
        Unlike.DATA: first.subject != second.subject,
        Unlike.MODELS: bool(first.kind) != bool(second.kind),
        Unlike.ROWS: have_other_rows(first, second),
        Unlike.PRIVACY: not are_equally_private(first, second),
        Unlike.UPLOADS: not have_equal_uploads(first, second),
    }
    return next((reason for reason, holds in differs.items() if holds), None)


def unlike_among(settings: Sequence[Setting]) -> Unlike | None:
    """The same for any number of settings."""
    reasons = (unlike(first, second) for at, first in enumerate(settings[:50]) for second in settings[at + 1 :])
    return next(filter(None, reasons), None)


def differences(ours: Setting, theirs: Setting) -> dict[object, float]:
    """One test score less the other, for each seed that both finished. There are none between unlike settings."""
    if ours is theirs or unlike(ours, theirs):
        return {}
    at: Moment = ours.moment if ours.moment == theirs.moment else "last"
    scores = ours.by_seed(ours.test_metric, at)
    others = theirs.by_seed(theirs.test_metric, at)
    return {seed: scores[seed] - others[seed] for seed in scores if seed in others}


def difference(ours: Setting, theirs: Setting) -> Spread:
    return Spread.of(differences(ours, theirs).values())


def qualifiers(setting: Setting, beside: Sequence[Setting]) -> list[str]:
    """What must be printed with a setting's score, when it stands `beside` these others."""
    others = [each for each in beside if each.scored]
    found = [setting.model_kind] if setting.model_kind else []
    if any(have_other_rows(setting, other) for other in others):
        shares = {each.values.get("data.labelled_fraction") or 1 for each in others}
        own = setting.values.get("data.labelled_fraction") or 1
        found.append(f"{100 * own:.3g}% labelled" if len(shares) > 1 else "own split")
    if any(not have_equal_uploads(setting, other) for other in others):
        found.append(f"{uploads(setting):,} uploads")
    return found


def epsilon(setting: Setting) -> float | None:
    """The most that any of its runs spent, or None if it is not private."""
    return max(setting.by_seed("privacy/epsilon").values(), default=None)


def epsilon_unit(setting: Setting) -> str | None:
    """What its ε protects: "client" or "example". Runs that do not say are from before there were two."""
    private = (run for run in setting.scored if run.score("privacy/epsilon") is not None)
    return next((str(run.result.get("epsilon_unit", "client")) for run in private), None)


def epsilon_text(spent: float) -> str:
    """Three digits, rounded up so that it never claims too much."""
    return f"{float(Context(3, ROUND_CEILING).plus(Decimal(f'{spent:.9g}'))):g}"


def are_equally_private(first: Setting, second: Setting) -> bool:
    """Whether both are public, or both keep to one `privacy.epsilon`, or both spent about the same."""
    ours, theirs = epsilon(first), epsilon(second)
    if ours is None or theirs is None:
        return ours is theirs
    if (epsilon_unit(first), first.text("privacy.delta")) != (epsilon_unit(second), second.text("privacy.delta")):
        return False
    budget = first.numeric("privacy.epsilon")
    return bool(budget and budget == second.numeric("privacy.epsilon")) or math.isclose(
        ours, theirs, rel_tol=EPSILON_TOLERANCE
    )


def uploads(setting: Setting) -> int | None:
    """How many uploads its server may ask for in all. None if nothing is sent, as in centralized or local training."""
    for run in setting.scored:
        if run.score("bytes/up") and (each_round := run.result.get("uploads_per_round")):
            return each_round * setting.values["rounds"]
    return None


def have_equal_uploads(first: Setting, second: Setting) -> bool:
    return len({uploads(first), uploads(second)} - {None}) < 2


def have_other_rows(first: Setting, second: Setting) -> bool:
    """Whether they split or label the rows differently under one seed."""
    if (first.values.get("data.labelled_fraction") or 1) != (second.values.get("data.labelled_fraction") or 1):
        return True
    if (first.values.get("data.server_path") or None) != (second.values.get("data.server_path") or None):
        return True
    if any(each.values.get("data.server_fraction") for each in (first, second)):
        if _server_share(first) != _server_share(second):
            return True
    elif first.text("replay.fraction") != second.text("replay.fraction"):  # replay's share is a method's to choose
        return False
    ours, theirs = _splits(first), _splits(second)
    return any(split != theirs.get(seed, split) for seed, split in ours.items())


def _server_share(setting: Setting) -> float:
    return setting.values.get("data.server_fraction") or setting.values.get("replay.fraction") or 0


def _splits(setting: Setting) -> dict[object, str]:
    """A fingerprint is two hashes: of the encoded rows, and of their split. A loss depends on the encoding too."""
    by_encoding = setting.measure.endswith(("loss", "perplexity"))
    found = {run.seed: run.result.get("fingerprint") or "" for run in setting.scored}
    return found if by_encoding else {seed: each.rpartition("-")[2] for seed, each in found.items()}
