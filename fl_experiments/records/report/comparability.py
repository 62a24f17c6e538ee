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
MOST_CHECKED = 50
"""Of many settings, only so many are checked against all others, since a search may have thousands."""


class Mismatch(Enum):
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

    def __init__(self, fact: str, advice: str) -> None:
        self.fact = fact
        self.advice = advice


def mismatch(first: Setting, second: Setting) -> Mismatch | None:
    """The first respect in which two scored settings differ, or None if they may be compared."""
    differs = {
        Mismatch.MEASURE: first.scale != second.scale,
        Mismatch.DATA: first.dataset != second.dataset,
        Mismatch.MODELS: bool(first.kind) != bool(second.kind),
        Mismatch.ROWS: have_other_rows(first, second),
        Mismatch.PRIVACY: not are_equally_private(first, second),
        Mismatch.UPLOADS: not have_equal_uploads(first, second),
    }
    return next((reason for reason, holds in differs.items() if holds), None)


def mismatch_among(settings: Sequence[Setting]) -> Mismatch | None:
    """The first respect in which any two of these settings differ, or None if all may be compared."""
    for position, first in enumerate(settings[:MOST_CHECKED]):
        for second in settings[position + 1 :]:
            if reason := mismatch(first, second):
                return reason
    return None


def difference(ours: Setting, theirs: Setting) -> Spread:
    """One test score less the other, over the seeds that both finished. It has no seeds if they are incomparable."""
    if ours is theirs or mismatch(ours, theirs):
        return Spread.of([])
    at: Moment = ours.moment if ours.moment == theirs.moment else "last"
    scores = ours.by_seed(ours.test_metric, at)
    others = theirs.by_seed(theirs.test_metric, at)
    return Spread.of(scores[seed] - others[seed] for seed in scores if seed in others)


def qualifiers(setting: Setting, beside: Sequence[Setting]) -> list[str]:
    """What must be printed with a setting's score, when it stands `beside` these others."""
    others = [other for other in beside if other.scored]
    remarks = []
    if setting.model_kind:
        remarks.append(setting.model_kind)
    if any(have_other_rows(setting, other) for other in others):
        labels_differ = len(set(map(_labelled_share, others))) > 1
        remarks.append(f"{100 * _labelled_share(setting):.3g}% labelled" if labels_differ else "own split")
    if any(not have_equal_uploads(setting, other) for other in others):
        remarks.append(f"{uploads(setting):,} uploads")
    return remarks


def epsilon(setting: Setting) -> float | None:
    """The most that any of its runs spent, or None if it is not private."""
    return max(setting.by_seed("privacy/epsilon").values(), default=None)


def epsilon_unit(setting: Setting) -> str | None:
    """What its ε protects: "client" or "example". Runs that do not say are from before there were two."""
    private = (run for run in setting.scored if run.score("privacy/epsilon") is not None)
    return next((str(run.result.get("epsilon_unit", "client")) for run in private), None)


def epsilon_text(spent: float) -> str:
    """An ε with three digits, rounded up so that it never claims more privacy than there is."""
    rounded = Context(3, ROUND_CEILING).plus(Decimal(f"{spent:.9g}"))
    return f"{float(rounded):g}"


def are_equally_private(first: Setting, second: Setting) -> bool:
    """Whether both are public, or both keep to one `privacy.epsilon`, or both spent about the same."""
    ours = epsilon(first)
    theirs = epsilon(second)
    if ours is None or theirs is None:
        return ours is theirs
    if epsilon_unit(first) != epsilon_unit(second) or first.text("privacy.delta") != second.text("privacy.delta"):
        return False
    budget = first.numeric("privacy.epsilon")
    if budget and budget == second.numeric("privacy.epsilon"):
        return True
    return math.isclose(ours, theirs, rel_tol=EPSILON_TOLERANCE)


def uploads(setting: Setting) -> int | None:
    """How many uploads its server may ask for in all. None if nothing is sent, as in centralized or local training."""
    for run in setting.scored:
        if run.score("bytes/up") and (per_round := run.result.get("uploads_per_round")):
            return per_round * setting.values["rounds"]
    return None


def have_equal_uploads(first: Setting, second: Setting) -> bool:
    """Whether their servers get equally many uploads. A setting that sends none may be compared with any."""
    return len({uploads(first), uploads(second)} - {None}) < 2


def have_other_rows(first: Setting, second: Setting) -> bool:
    """Whether they split or label the rows differently under one seed."""
    if _labelled_share(first) != _labelled_share(second):
        return True
    if (first.values.get("data.server_path") or None) != (second.values.get("data.server_path") or None):
        return True
    if first.values.get("data.server_fraction") or second.values.get("data.server_fraction"):
        if _server_share(first) != _server_share(second):
            return True
    elif first.text("replay.fraction") != second.text("replay.fraction"):  # replay's share is a method's to choose
        return False
    theirs = _splits(second)
    return any(split != theirs.get(seed, split) for seed, split in _splits(first).items())


def _labelled_share(setting: Setting) -> float:
    return setting.values.get("data.labelled_fraction") or 1


def _server_share(setting: Setting) -> float:
    return setting.values.get("data.server_fraction") or setting.values.get("replay.fraction") or 0


def _splits(setting: Setting) -> dict[object, str]:
    """For each seed, the part of its fingerprint that its score depends on.

    A fingerprint is two hashes: of the encoded rows, and of their split. A loss depends on the encoding too.
    """
    fingerprints = {run.seed: run.result.get("fingerprint") or "" for run in setting.scored}
    if setting.measure.endswith(("loss", "perplexity")):
        return fingerprints
    return {seed: fingerprint.rpartition("-")[2] for seed, fingerprint in fingerprints.items()}
