"""Whether a job is the one that a folder holds. A job is known by its settings."""

import json
import math
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.records.report.grouping import HARMLESS, MOVABLE, READING

FINETUNING = "eval.finetune_steps"
_MAY_DIFFER = {"rounds", FINETUNING, *HARMLESS, *MOVABLE, *READING}
_settings: WeakKeyDictionary[Job, dict[str, Any]] = WeakKeyDictionary()


def settings_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The upgraded settings of a `config` and its `choices`, as a checkpoint holds them."""
    return upgrade({**stored, "settings": Job(stored["config"], stored["choices"]).settings})["settings"]


def comparable_settings(job: Job) -> dict[str, Any]:
    """The job's settings as they would be read back from its folder."""
    if job not in _settings:
        seedless = json.dumps({"config": job.config | {"seed": 0}, "choices": dict(job.choices)})
        _settings[job] = _upgraded_settings(seedless) | {"seed": job.config["seed"]}
    return _settings[job]


@lru_cache(maxsize=256)
def _upgraded_settings(stored: str) -> dict[str, Any]:
    return settings_of(json.loads(stored))


def likeness(settings: Mapping[str, Any]) -> Hashable:
    """A key that is equal for a job and any stored one that it might continue. `obstacles` decides if it can."""
    kept = ((key, value) for key, value in settings.items() if value is not None and key not in _MAY_DIFFER)
    return frozenset((key, json.dumps(value) if isinstance(value, list) else value) for key, value in kept)


def differences(job: Job, stored: Mapping[str, Any]) -> dict[str, str]:
    """Each key in which the upgraded, stored settings differ from the job's, with the difference in words."""
    current = comparable_settings(job)
    return {
        key: f"{key} was {stored.get(key, 'absent')} and is now {current.get(key, 'absent')}"
        for key in {**stored, **current}
        if stored.get(key) != current.get(key)
    }


def obstacles(job: Job, stored: Mapping[str, Any]) -> dict[str, str]:
    """The `differences` that make a stored run another job. `stored` is its upgraded result."""
    before = stored["settings"]
    now = job.settings

    def is_same_job_despite(key: str) -> bool:
        if key == "rounds":
            depends_on_length = now.get("privacy.epsilon") or any(name.endswith(".warmup") for name in now)
            return before.get(key, math.inf) < now[key] and not depends_on_length
        if key == FINETUNING:  # it adds a score, and changes no training
            return not (before.get(key) and now[key])
        if key in MOVABLE and before.get(key) and now.get(key):
            return True
        return key in HARMLESS or (key in READING and "began_in_format" not in stored)

    return {key: words for key, words in differences(job, before).items() if not is_same_job_despite(key)}


def asks_for_more(job: Job, stored: Mapping[str, Any]) -> bool:
    """Whether the job adds rounds or a fine-tuned score to the same, stored job."""
    adds_score = job.settings[FINETUNING] and not stored["settings"].get(FINETUNING) and stored["status"] == "finished"
    return bool(adds_score) or stored["settings"]["rounds"] < job.config["rounds"]
