"""Finds a sweep's jobs among those that its folder holds, by their settings and whatever their folders are called."""

import itertools
import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fl_experiments.app.config.comparison import comparable_settings, differences, likeness
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.again import reasons_to_refuse
from fl_experiments.app.run.build import PythonParts

Records = Mapping[str, Mapping[str, Any]]
"""What each job in a sweep's folder has recorded, by its folder's name."""


def placed(jobs: Mapping[str, Job], records: Records, folder: Path, given: PythonParts) -> dict[str, Job]:
    """The jobs by the folders that they get: a stored job keeps its own, and a new one takes a name that is free."""
    found = _stored_twins(jobs, records, given)
    taken = {name.lower() for name in (*records, *jobs)}
    stored = {name.lower() for name in records}
    holding = {str(parent) for name in stored for parent in PurePosixPath(name).parents}
    numbers = itertools.count(1 + max((_index(record) for record in records.values()), default=-1))
    result = {}
    for planned, job in jobs.items():
        name = found.get(planned, planned)
        above = {str(parent) for parent in PurePosixPath(name.lower()).parents}
        if planned not in found and (name.lower() in stored or name.lower() in holding or above & stored):
            others = (f"{name.replace('/', '_')}-{number}" for number in itertools.count(2))
            name = next(each for each in others if each.lower() not in taken and not os.path.lexists(folder / each))
            taken.add(name.lower())
        index = _index(records[name]) if planned in found else -1
        sweep = (job.sweep or {}) | {"index": next(numbers) if index < 0 else index}
        job = job if sweep == job.sweep else replace(job, sweep=sweep)
        result[name] = job if name == planned else job.in_folder(folder, name)
    return result


def _stored_twins(jobs: Mapping[str, Job], records: Records, given: PythonParts) -> dict[str, str]:
    """The stored folder of each job that has one. Equal settings come first, then jobs that may be continued."""
    free: dict[Hashable, list[str]] = {}
    for name in sorted(records, key=lambda name: -records[name].get("rounds", 0)):
        free.setdefault(likeness(records[name].get("settings") or {}), []).append(name)
    alike = {name: free.get(likeness(comparable_settings(job)), []) for name, job in jobs.items()} if free else {}
    found: dict[str, str] = {}
    for exactly in (True, False):
        for name, candidates in alike.items():
            for candidate in candidates if name not in found else ():
                if _is_twin(jobs[name], records[candidate], exactly, given):
                    candidates.remove(candidate)
                    found[name] = candidate
                    break
    # To extend only some jobs would take them out of a finished study.
    staying = {
        records[name]["settings"].get("rounds")
        for names in free.values()
        for name in names
        if records[name].get("status") == "finished"
    }
    lengths = {name: records[twin]["settings"]["rounds"] for name, twin in found.items()}
    return {
        name: twin
        for name, twin in found.items()
        if lengths[name] == jobs[name].config["rounds"] or lengths[name] not in staying
    }


def _is_twin(job: Job, record: Mapping[str, Any], exactly: bool, given: PythonParts) -> bool:
    changed = differences(job, record["settings"]).keys()
    if exactly or not changed:
        return not changed
    sweeps = job.sweep or {}, record.get("sweep") or {}
    compared = {key for sweep in sweeps for key in sweep.get("keys", ())}
    if any("grid_seeds" in sweep for sweep in sweeps):  # the rungs of halving move with the rounds
        compared.add("rounds")
    return not changed & compared and not reasons_to_refuse(job, record, given)


def _index(record: Mapping[str, Any]) -> int:
    return (record.get("sweep") or {}).get("index", -1)
