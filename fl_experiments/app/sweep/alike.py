"""Makes a sweep's jobs comparable where their algorithms' defaults differ: the same rows, labels and score."""

import json
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress

from fl_experiments.algorithms import Traits
from fl_experiments.app.config.comparison import FINETUNING
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.build_data import load_dataset, server_share_for, traits_of
from fl_experiments.app.sweep.matching import Records
from fl_experiments.app.terminal import collect_log
from fl_experiments.data.repeats import repeats_in
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

LABELLED = "data.labelled_fraction"
SERVER_SHARE = "data.server_fraction"
REPLAYED = "replay.fraction"
ALLOW_REPEATS = "data.allow_repeats"
FINETUNING_STEPS = 20
FEW_COPIES = 0.01
"""So small a share of copied rows cannot move a score much, on whichever side of a split they fall."""


def make_comparable(
    jobs: Mapping[str, Job], records: Records, given_keys: Collection[str], given: PythonParts
) -> dict[str, Job]:
    """The jobs with the same rows and labels, and with a fine-tuned score for global methods beside personal ones.

    A key that the user has set stays as it is. `records` are those of the jobs that the folder holds already.
    """
    by_algo = {json.dumps(job.config["algo"]): job for job in jobs.values()}
    traits_by_algo = {algo: _traits(job) for algo, job in by_algo.items()}
    traits = {name: traits_by_algo[json.dumps(job.config["algo"])] for name, job in jobs.items()}
    changes: dict[str, dict[str, float]] = {name: {} for name in jobs}

    if fractions := [each.labelled_fraction for each in traits_by_algo.values() if each.labelled_fraction]:
        unset = [name for name, job in jobs.items() if job.settings.get(LABELLED) is None]
        for name in unset:
            changes[name][LABELLED] = min(fractions)
        if any(traits[name].labelled_fraction != min(fractions) for name in unset):
            log.info("All jobs get %s=%g, so that none has more labels than another", LABELLED, min(fractions))

    wanted = max((each.server_fraction for each in traits_by_algo.values()), default=0.0)
    for name, share in _server_shares(jobs, wanted, records, given).items():
        changes[name][SERVER_SHARE] = share

    selected = [(record.get("select") or {}).get("metric") or "" for record in records.values()]
    has_stored_personal = any("/personal/" in metric for metric in selected)
    has_personal = has_stored_personal or any(each.personal for each in traits_by_algo.values())
    if has_personal and FINETUNING not in given_keys:
        fine_tuned = [name for name, job in jobs.items() if _can_fine_tune(job, traits[name])]
        for name in fine_tuned:
            changes[name][FINETUNING] = FINETUNING_STEPS
        if fine_tuned:
            log.info("Global methods get %s=%d, to be compared with personal ones", FINETUNING, FINETUNING_STEPS)
    return {name: job.with_values(changes[name]) if changes[name] else job for name, job in jobs.items()}


def _server_shares(jobs: Mapping[str, Job], wanted: float, records: Records, given: PythonParts) -> dict[str, float]:
    """The server's share for each job that states none. `wanted` is the largest that one of their methods asks for."""
    stored = {record["settings"].get(SERVER_SHARE) or 0.0 for record in records.values() if record.get("settings")}
    # A result has this entry if its method needs the rows. Jobs that join it must give up the same ones.
    is_settled = len(stored) == 1 and any(stored) and any("server_fraction" in record for record in records.values())
    if not wanted and not is_settled:
        return {}
    replayed = {job.settings[REPLAYED] for job in jobs.values()} - {0}
    common = None
    if len(replayed) == 1:
        common = min(replayed)
    elif is_settled:
        common = min(stored)

    by_data: dict[str, float] = {}
    shares = {}
    for name, job in jobs.items():
        if job.settings.get(SERVER_SHARE) is not None or job.settings.get("data.server_path"):
            continue
        data = json.dumps(job.config["data"])
        if data not in by_data:
            by_data[data] = common or _default_share(job, wanted, given)
        if share := job.settings[REPLAYED] or by_data[data]:
            shares[name] = share
    if shares:
        listed = " or ".join(f"{share:g}" for share in sorted({*shares.values()}))
        log.info("All jobs get %s=%s, since a method needs rows at the server", SERVER_SHARE, listed)
        if stored - {*shares.values()}:
            log.warning(
                "Stored jobs with another %s are not compared with these, since their clients had other rows. A method "
                "that this command names runs again with the new share.",
                SERVER_SHARE,
            )
    return shares


def _default_share(job: Job, wanted: float, given: PythonParts) -> float:
    with suppress(Exception), collect_log(logging.ERROR):  # building the job will report it
        return server_share_for(wanted, job.config, given.data)
    return wanted


def overrides_for_stored_split(jobs: Mapping[str, Job], records: Records, given: PythonParts) -> list[str]:
    """The override with which new jobs split the rows as stored ones from before format 3 did, if that does no harm.

    Those split row by row. Today copies stay together, so the new jobs could not be compared with them.
    """
    if not any("fingerprint" in record and "began_in_format" not in record for record in records.values()):
        return []
    by_data = {json.dumps(job.config["data"]): job for job in jobs.values()}
    shares = []
    for job in by_data.values():
        with suppress(InputError), collect_log(logging.ERROR):  # building the job will report it
            shares.append(_share_of_copies(job, given))
    if 0 < max(shares, default=0) <= FEW_COPIES:
        log.info("All jobs get %s=true, to split the data's few copies as the stored jobs did", ALLOW_REPEATS)
        return [f"{ALLOW_REPEATS}=true"]
    if any(shares):
        log.warning(
            "The stored jobs put rows that belong together on both sides of their split, so their scores may be too "
            "good, and new jobs cannot be compared with them. Run the whole study again in another folder."
        )
    return []


def _share_of_copies(job: Job, given: PythonParts) -> float:
    """The share of a job's rows that its split keeps together with others; 1 if that is in doubt."""
    dataset = load_dataset(job.config, given.data)
    if dataset.is_published or job.settings.get(ALLOW_REPEATS) or dataset.group is not None:
        return 0
    repeats = repeats_in(dataset)
    if repeats.doubt:
        return 1
    if repeats.units is None:
        return 0
    return 1 - len(set(repeats.units)) / len(repeats.units)


def _traits(job: Job) -> Traits:
    with suppress(Exception):  # building the job will report it
        return traits_of(job.config)
    return Traits()


def _can_fine_tune(job: Job, traits: Traits) -> bool:
    """DP-SGD has no budget for it, and clients that are left out are scored by the global model."""
    if traits.personal or traits.partial_models or job.config["client_models"]:
        return False
    leaves_out = isinstance(job.settings.get("data.holdout_clients"), list)
    return not (job.settings[FINETUNING] or job.settings["privacy"] == "example" or leaves_out)
