"""Finds a sweep's jobs among those that its folder holds, by their settings and whatever their folders are called."""

import itertools
import os
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fl_experiments.app.config.comparison import comparable_settings, differences, likeness
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.again import reasons_to_refuse
from fl_experiments.app.run.build import PythonParts
from fl_experiments.records.results import job_index

Records = Mapping[str, Mapping[str, Any]]
"""What each job in a sweep's folder has recorded, by its folder's name."""


def assign_folders(jobs: Mapping[str, Job], records: Records, folder: Path, given: PythonParts) -> dict[str, Job]:
    """The jobs by the folders that they get: a stored job keeps its own, and a new one takes a name that is free."""
    matches = _match_stored_jobs(jobs, records, given)
    taken = {name.lower() for name in (*records, *jobs)}
    stored = {name.lower() for name in records}
    above_stored = {parent for name in stored for parent in _parents(name)}
    new_indices = itertools.count(1 + max(map(job_index, records.values()), default=-1))

    def collides(name: str) -> bool:
        """Whether a folder is a stored job's, holds one, or lies in one."""
        return name in stored or name in above_stored or not stored.isdisjoint(_parents(name))

    assigned = {}
    for planned, job in jobs.items():
        name = planned
        index = -1
        if planned in matches:
            name = matches[planned]
            index = job_index(records[name])
        elif collides(planned.lower()):
            name = _numbered_name(planned, taken, folder)
            taken.add(name.lower())
        if index < 0:
            index = next(new_indices)
        sweep = (job.sweep or {}) | {"index": index}
        if sweep != job.sweep:
            job = replace(job, sweep=sweep)
        assigned[name] = job if name == planned else job.in_folder(folder, name)
    return assigned


def _parents(name: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(name).parents]


def _numbered_name(name: str, taken: Collection[str], folder: Path) -> str:
    """The name with the lowest number added that is neither `taken` nor present in the sweep's folder."""
    candidates = (f"{name.replace('/', '_')}-{number}" for number in itertools.count(2))
    return next(new for new in candidates if new.lower() not in taken and not os.path.lexists(folder / new))


def _match_stored_jobs(jobs: Mapping[str, Job], records: Records, given: PythonParts) -> dict[str, str]:
    """The stored folder of each job that has one. Equal settings come first, then jobs that may be continued."""
    if not records:
        return {}
    unmatched: dict[Hashable, list[str]] = {}
    for name in sorted(records, key=lambda name: -records[name].get("rounds", 0)):
        unmatched.setdefault(likeness(records[name].get("settings") or {}), []).append(name)
    # These are the lists of `unmatched` themselves, so a stored job that is matched leaves all of them.
    candidates = {name: unmatched.get(likeness(comparable_settings(job)), []) for name, job in jobs.items()}
    matches: dict[str, str] = {}
    for exactly in (True, False):
        for name, job in jobs.items():
            if name in matches:
                continue
            for candidate in candidates[name]:
                if _is_same_job(job, records[candidate], exactly, given):
                    candidates[name].remove(candidate)
                    matches[name] = candidate
                    break

    # A job is not extended if finished jobs of its length stay behind, since their table would lose it.
    left_behind = [records[name] for names in unmatched.values() for name in names]
    kept_lengths = {record["settings"].get("rounds") for record in left_behind if record.get("status") == "finished"}
    for name, stored in list(matches.items()):
        length = records[stored]["settings"]["rounds"]
        if length != jobs[name].config["rounds"] and length in kept_lengths:
            del matches[name]
    return matches


def _is_same_job(job: Job, record: Mapping[str, Any], exactly: bool, given: PythonParts) -> bool:
    """Whether a stored job has this job's settings; or, unless `exactly`, can be continued with them."""
    changed = differences(job, record["settings"]).keys()
    if not changed:
        return True
    if exactly:
        return False
    sweeps = job.sweep or {}, record.get("sweep") or {}
    compared = {key for sweep in sweeps for key in sweep.get("keys", ())}
    if any("grid_seeds" in sweep for sweep in sweeps):  # the rungs of halving move with the rounds
        compared.add("rounds")
    return changed.isdisjoint(compared) and not reasons_to_refuse(job, record, given)
