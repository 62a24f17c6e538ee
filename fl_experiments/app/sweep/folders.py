"""The folders of a sweep's jobs: named after the swept values, or by the user's `hydra.sweep.subdir`."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from fl_experiments.app.config import hydra_keys
from fl_experiments.app.config.composer import Composer, DictConfig, Override, target_key
from fl_experiments.errors import InputError
from fl_experiments.records import outcome, recipe
from fl_experiments.records.report.ownership import MARKS

LONGEST_NAME = 80
_RESERVED_NAMES = (*MARKS, "figures", outcome.SHARED, recipe.FOLDER, ".lock")


class JobFolders:
    """Gives each job of a sweep a folder of its own. Names are compared without case, as some file systems do."""

    def __init__(self, composer: Composer, swept: Sequence[str]) -> None:
        self.composer = composer
        self.swept = swept
        self.jobs: dict[str, str] = {}
        """The swept values of the job in each folder, in words."""
        self.parents: dict[str, str] = {}
        """For each folder that holds job folders, the swept values of one of those jobs."""

    def name(self, config: DictConfig, overrides: Sequence[Override]) -> str:
        """The folder, relative to the sweep's, that the job with this config would get."""
        if (chosen := chosen_folder(self.composer, config)) is not None:
            return chosen
        return self.usual_name(overrides)

    def usual_name(self, overrides: Sequence[Override]) -> str:
        """The folder of a job with these overrides, if `hydra.sweep.subdir` is not set."""
        values = swept_values(overrides, self.swept)
        name = folder_name(values, self.swept)
        return f"{name}-{_digest(values)}" if name.lower() in self.jobs else name

    def take(self, name: str, overrides: Sequence[Override]) -> None:
        """Reserve a folder for a job. It must not be another job's, hold one, or lie in one."""
        job = " ".join(f"{key}={value}" for key, value in swept_values(overrides, self.swept).items())
        folder = name.lower()
        above = [str(parent) for parent in PurePosixPath(folder).parents]
        for other in (self.parents.get(folder), *(self.jobs.get(each) for each in (folder, *above))):
            if other is not None:
                raise InputError(
                    f"hydra.sweep.subdir puts the jobs '{other}' and '{job}' in one folder, '{name}'. Make it differ "
                    "for each job, as '${hydra.job.override_dirname}' and '${hydra.job.num}' do, or remove it."
                )
        self.jobs[folder] = job
        self.parents |= dict.fromkeys(above, job)


def chosen_folder(composer: Composer, config: DictConfig) -> str | None:
    """A job's `hydra.sweep.subdir` as a path inside the sweep's folder, or None if the user did not set it."""
    if "subdir" not in config.hydra.sweep:
        return None
    value = composer.resolved(config, "hydra.sweep.subdir")
    name = hydra_keys.inner_folder("hydra.sweep.subdir", value, "the sweep's folder")
    if name == "." or name.lower().partition("/")[0] in _RESERVED_NAMES:
        raise InputError(f"hydra.sweep.subdir gives '{value}', which the sweep uses itself. Give each job a subfolder.")
    return name


def swept_values(overrides: Sequence[Override], swept: Sequence[str]) -> dict[str, str]:
    """The values that a job's overrides give the `swept` keys, as text."""
    return {target_key(each): each.get_value_element_as_str() for each in overrides if target_key(each) in swept}


def folder_name(values: Mapping[str, str], swept: Sequence[str]) -> str:
    """A name such as `algo-fedprox_mu-0.1_seed-0`. If a value is changed or cut, a hash keeps the name distinct."""
    if not values:
        return "job"
    endings = Counter(key.rpartition(".")[2] for key in swept)
    exact_parts = []
    safe_parts = []
    for key, value in values.items():
        ending = key.rpartition(".")[2]
        short_key = ending if endings[ending] == 1 else key
        safe_value = re.sub(r"[^A-Za-z0-9._-]+", "-", value).strip("-.")[:40]
        exact_parts.append(f"{short_key}-{value}")
        safe_parts.append(f"{short_key}-{safe_value}")
    name = re.sub(r"[^A-Za-z0-9._-]", "-", "_".join(safe_parts))[:LONGEST_NAME]
    return name if name == "_".join(exact_parts) else f"{name.rstrip('-_')}-{_digest(values)}"


def _digest(values: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]
