"""Puts a sweep's jobs on one footing where their algorithms' defaults would not: the same labels, the same score."""

import json
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress

from fl_experiments.algorithms import Traits
from fl_experiments.app.config.comparison import FINETUNING
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.build_data import traits_of
from fl_experiments.app.sweep.matching import Records

log = logging.getLogger(__name__)

LABELLED = "data.labelled_fraction"
FINETUNING_STEPS = 20


def made_alike(jobs: Mapping[str, Job], records: Records, given_keys: Collection[str]) -> dict[str, Job]:
    """The jobs with one labelled fraction, and with a fine-tuned score for global methods beside personal ones.

    A key that the user has set stays as it is. `records` are those of the jobs that the folder holds already.
    """
    by_algo = {json.dumps(job.config["algo"]): job for job in jobs.values()}
    known = {algo: _traits(job) for algo, job in by_algo.items()}
    traits = {name: known[json.dumps(job.config["algo"])] for name, job in jobs.items()}
    changes: dict[str, dict[str, float]] = {name: {} for name in jobs}

    if fractions := [each.labelled_fraction for each in known.values() if each.labelled_fraction]:
        unset = [name for name, job in jobs.items() if job.settings.get(LABELLED) is None]
        for name in unset:
            changes[name][LABELLED] = min(fractions)
        if any(traits[name].labelled_fraction != min(fractions) for name in unset):
            log.info("All jobs get %s=%g, so that none has more labels than another", LABELLED, min(fractions))

    selected = [(record.get("select") or {}).get("metric") or "" for record in records.values()]
    meets_personal = any(each.personal for each in known.values()) or any("/personal/" in each for each in selected)
    if meets_personal and FINETUNING not in given_keys:
        tuned = [name for name, job in jobs.items() if not traits[name].personal and _can_fine_tune(job)]
        for name in tuned:
            changes[name][FINETUNING] = FINETUNING_STEPS
        if tuned:
            log.info("Global methods get %s=%d, to be compared with personal ones", FINETUNING, FINETUNING_STEPS)
    return {name: job.with_values(changes[name]) if changes[name] else job for name, job in jobs.items()}


def _traits(job: Job) -> Traits:
    with suppress(Exception):  # building the job will report it
        return traits_of(job.config)
    return Traits()


def _can_fine_tune(job: Job) -> bool:
    """DP-SGD has no budget for it, and clients that are left out are scored by the global model."""
    leaves_out = isinstance(job.settings.get("data.holdout_clients"), list)
    return not (job.settings[FINETUNING] or job.settings["privacy"] == "example" or leaves_out)
