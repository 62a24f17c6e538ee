"""`run(folder=...)` for a folder that holds a run: the same run is returned or continued, and any other is refused."""

from pathlib import Path
from typing import Any

from fl_experiments.app.config.comparison import job_differences
from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run import changes
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.given import model_hashes
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints, outcome


def checkpoint_to_continue(folder: Path) -> dict[str, Any] | None:
    """A job's newest checkpoint, upgraded, or None if the job starts at round 0.

    A job that never got past its checkpoint of round 0 starts anew, so that the code which failed it may be mended.
    """
    checkpoint = checkpoints.read_latest(folder)
    if checkpoint is None:
        outcome.require_no_progress(folder)
        return None
    has_ended = outcome.read_result(folder).get("status") in outcome.ENDED or (folder / outcome.MODEL).exists()
    return upgrade(checkpoint) if checkpoint["round"] or has_ended or (folder / outcome.SET_ASIDE).exists() else None


def may_hold_the_same_run(folder: Path) -> bool:
    """Whether the folder holds a single run that recorded its code and initial weights, as format 1 did not."""
    result = outcome.read_result(folder)
    return "initial_weights" in result and "sweep" not in result


def checkpoint_of_the_same_run(job: Job, given: PythonParts, folder: Path) -> dict[str, Any] | None:
    """The checkpoint from which `job` continues, or None. A run with other settings or initial weights is refused."""
    if changed := job_differences(job, upgrade(outcome.read_result(folder))["settings"]):
        raise InputError(
            f"{folder} already holds a run with another config: {'; '.join(changed[:5])}. "
            f"Continue it with resume={folder}, or choose another folder."
        )
    if checkpoint := checkpoint_to_continue(folder):
        found = [*changes.changed_weights(checkpoint, job.config)]
        found += changes.changed_given(checkpoint, model_hashes(given.model), folder)
        changes.require_allowed(found, job.config, f"the run in {folder} began", "choose another folder")
    return checkpoint
