"""A sweep in a folder that holds jobs already: which are left to run, and whether the stored ones still hold."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fl_experiments.app.config.comparison import extends, job_differences
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.config.targets import require_trusted, targets_in
from fl_experiments.app.results import runs_in
from fl_experiments.app.run import changes
from fl_experiments.app.run.again import checkpoint_to_continue
from fl_experiments.app.run.build_data import build_federation
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.earlier_data import as_it_began
from fl_experiments.app.run.given import data_hashes, model_hashes
from fl_experiments.app.terminal import logged
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import InputError
from fl_experiments.records import claims
from fl_experiments.records.outcome import ENDED

log = logging.getLogger(__name__)

Stored = tuple[Mapping[str, Any], Config]
"""What a job's result or checkpoint records, and the config that says where its data is today."""


@dataclass(frozen=True)
class StoredData:
    """What the jobs in a sweep's folder recorded of their data. Comparing that with today's means loading the data."""

    folder: Path
    command: Config
    own: Sequence[Stored] = ()
    """The records of the jobs in the present grid."""
    others: Sequence[Stored] = ()
    """The records of other jobs in the folder, whose data files may be gone."""

    def compared(self, given: Dataset | None) -> list[changes.Change]:
        """The differences between the data as it is now and the records."""
        found = list(_changed_data(self.own, given))
        for other in self.others:
            with suppress(InputError):
                found += _changed_data([other], given)
        return found

    def require_same_for(self, job: Job, is_first: bool) -> None:
        """In a launched job, refuse a change of the data that it reads anyway. The first job checks all the data."""
        own = [each for each in self.own if is_first or each[1]["data"] == job.config["data"]]
        found = replace(self, own=own, others=self.others if is_first else ()).compared(None)
        _require_allowed(found, self.command, self.folder, Caller())


def still_to_run(
    jobs: Mapping[str, Job], folder: Path, command: Config, own_folders: Sequence[Path], caller: Caller, remote: bool
) -> tuple[dict[str, Job], StoredData]:
    """The jobs that have not ended in this folder yet, and the data that they must check before they start.

    Those that were started there must have the same config, code and data as now. The report compares every job in
    the folder, so the code and data of jobs outside the present grid are checked too. `command` holds the present
    `allow_changed` and `trust`. The data is checked here, unless there are jobs left that run on `remote` machines.
    """
    if (folder / "result.json").exists():
        claims.require_unused(folder)
    results = {run.folder: run.result | {"folder": run.folder} for run in runs_in(folder)}
    remaining: dict[str, Job] = {}
    stored: list[Stored] = []
    for name, job in jobs.items():
        result = results.pop(folder / name, {})
        settings = result.get("settings")
        if not result and (folder / name).exists() and not claims.holds_run(folder / name):
            claims.require_unused(folder / name)
        if settings and (changed := job_differences(job, settings)):
            raise InputError(
                f"{folder / name} holds a job with another config: {'; '.join(changed[:5])}. "
                f"Repeat the earlier command, or choose another {caller.folder_key}."
            )
        if result.get("status") in ENDED and not extends(job, settings or {}):
            stored.append((result, job.config))
            continue
        remaining[name] = job
        with logged(logging.ERROR):  # the job's own log will tell of a damaged checkpoint
            if checkpoint := checkpoint_to_continue(folder / name):
                origin = {key: checkpoint[key] for key in (*changes.ORIGIN, "folder") if key in checkpoint}
                stored.append((origin | checkpoint["fixed"], job.config))

    trusted = [*command["trust"], *(target for job in jobs.values() for target in targets_in(job.config))]
    others = [(each, each["config"]) for each in results.values() if each["status"] in ENDED and each.get("config")]
    found = [change for origin, _ in stored + others for change in changes.changed_code(origin)]
    found += [change for origin, config in stored + others for change in changes.changed_weights(origin, config)]
    model = model_hashes(caller.given.model)
    found += [change for origin, _ in stored + others for change in changes.changed_given(origin, model, folder)]
    checkable = []
    for other in _one_for_each_source(others):
        with suppress(InputError):  # its code is not trusted, so it cannot be checked
            require_trusted(
                [other[1][key] for key in ("data", "partition", "shift", "algo")], trusted, own_folders, folder
            )
            checkable.append(other)
    unchecked = StoredData(folder, command, _one_for_each_source(stored), checkable)
    if not (remote and remaining):
        found, unchecked = found + unchecked.compared(caller.given.data), StoredData(folder, command)
    _require_allowed(found, command, folder, caller)
    if len(remaining) < len(jobs):
        log.info("Skipping %d jobs that have ended already", len(jobs) - len(remaining))
    return remaining, unchecked


def _require_allowed(found: Sequence[changes.Change], command: Config, folder: Path, caller: Caller) -> None:
    changes.require_allowed(found, command, f"jobs in {folder} ran", f"choose another {caller.folder_key}")


def _changed_data(stored: Sequence[Stored], given: Dataset | None) -> Iterator[changes.Change]:
    for origin, config in stored:
        dataset = given if "given" in config["data"] else None
        with logged(logging.ERROR):
            federation = build_federation(
                as_it_began(config, origin, origin["folder"], dataset), torch.device("cpu"), dataset
            )
        yield from changes.changed_data(origin, config, federation.fingerprint)
        yield from changes.changed_given(origin, data_hashes(federation) if dataset else {})


def _one_for_each_source(stored: Sequence[Stored]) -> list[Stored]:
    """Splitting data takes time, so one job stands for all that read the same content and partition it alike."""
    by_source = {
        json.dumps([config["data"], config["partition"], origin["fingerprint"].rpartition("-")[0]]): (origin, config)
        for origin, config in stored
        if "fingerprint" in origin
    }
    return [by_source[source] for source in sorted(by_source)]
