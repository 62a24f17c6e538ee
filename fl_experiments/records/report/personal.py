"""Setting personal models apart from global ones, in columns of their own."""

from collections.abc import Sequence
from dataclasses import replace

from fl_experiments.records.report.settings import Setting
from fl_experiments.records.results import StoredRun

SCORED = "scored"
"""A key that is added to the settings of a run, as `global` or `personal`. It makes columns as a condition does."""


def set_apart(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Mark each run with the model that it is scored by.

    The runs of a global method that was also fine-tuned appear twice, since that is the baseline of personal methods.
    A run that diverged has no scores to go by, so it follows the other runs of its algorithm.
    """
    scored = [(run.settings.get("algo"), Setting(0, [run], meets_personal=True).model_kind) for run in runs]
    personal = {algo for algo, kind in scored if kind == "personal"}
    if not personal:
        return list(runs)

    def is_fine_tuned(run: StoredRun) -> bool:
        return bool(run.settings.get("eval.finetune_steps"))

    parts = {
        "global": [run for run in runs if run.settings.get("algo") not in personal],
        "personal": [run for run in runs if run.settings.get("algo") in personal or is_fine_tuned(run)],
    }
    return [
        replace(run, settings=run.settings | {SCORED: kind}) if run.settings else run
        for kind, part in parts.items()
        for run in part
    ]
