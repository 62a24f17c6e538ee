"""Whether a job is the one that a folder holds."""

import math
from collections.abc import Mapping
from typing import Any

from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade

DATA_PATHS = ("data.path", "data.test_path")
"""The data may move, since its content is checked by its fingerprint."""


def differences(job: Job, stored: Mapping[str, Any]) -> dict[str, str]:
    """Each key in which the upgraded, stored settings differ from the job's, with the difference in words."""
    ours = settings_of({"config": job.config, "choices": job.choices})
    return {
        key: f"{key} was {stored.get(key, 'absent')} and is now {ours.get(key, 'absent')}"
        for key in {**stored, **ours}
        if stored.get(key) != ours.get(key)
    }


def job_differences(job: Job, stored: Mapping[str, Any]) -> list[str]:
    """The differences, in words, that keep a sweep's job from continuing the stored one."""
    return [] if extends(job, stored) else list(_differences_but_moves(job, stored).values())


def _differences_but_moves(job: Job, stored: Mapping[str, Any]) -> dict[str, str]:
    """The `differences`, except that the data may now lie at another path."""
    moved = [key for key in DATA_PATHS if stored.get(key) and job.settings.get(key)]
    return {key: words for key, words in differences(job, stored).items() if key not in moved}


def extends(job: Job, stored: Mapping[str, Any]) -> bool:
    """Whether it is the stored job with more rounds, and none of its parts was fitted to the run's length."""
    fitted = job.settings.get("privacy.epsilon") or any(key.endswith(".warmup") for key in job.settings)
    longer = stored.get("rounds", math.inf) < job.config["rounds"]
    return longer and not fitted and _differences_but_moves(job, stored).keys() == {"rounds"}


def settings_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The upgraded settings of a `config` and its `choices`, as a checkpoint holds them."""
    return upgrade({**stored, "settings": Job(stored["config"], stored["choices"]).settings})["settings"]
