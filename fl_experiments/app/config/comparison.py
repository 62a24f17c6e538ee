"""Whether a job is the one that a folder holds."""

import math
from collections.abc import Mapping
from typing import Any

from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade


def differences(job: Job, stored: Mapping[str, Any]) -> dict[str, str]:
    """Each key in which the upgraded, stored settings differ from the job's, with the difference in words."""
    ours = settings_of({"config": job.config, "choices": job.choices})
    return {
        key: f"{key} was {stored.get(key, 'absent')} and is now {ours.get(key, 'absent')}"
        for key in {**stored, **ours}
        if stored.get(key) != ours.get(key)
    }


def extends(job: Job, stored: Mapping[str, Any]) -> bool:
    """Whether it is the stored job with more rounds, and none of its parts was fitted to the run's length."""
    fitted = job.settings.get("privacy.epsilon") or any(key.endswith(".warmup") for key in job.settings)
    longer = stored.get("rounds", math.inf) < job.config["rounds"]
    return longer and not fitted and differences(job, stored).keys() == {"rounds"}


def settings_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The upgraded settings of a `config` and its `choices`, as a checkpoint holds them."""
    return upgrade({**stored, "settings": Job(stored["config"], stored["choices"]).settings})["settings"]
