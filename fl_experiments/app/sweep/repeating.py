"""A sweep in a folder that holds jobs already: whether their code and data are still those of today."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fl_experiments.app.config.composer import Composer
from fl_experiments.app.config.job import Config, Job
from fl_experiments.app.config.targets import require_trusted, targets_in
from fl_experiments.app.run import changes
from fl_experiments.app.run.again import checkpoint_to_continue
from fl_experiments.app.run.build_data import build_federation
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.earlier_data import as_it_began
from fl_experiments.app.run.given import data_hashes, model_hashes
from fl_experiments.app.sweep.matching import Records
from fl_experiments.app.terminal import logged
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import InputError
from fl_experiments.records.outcome import ENDED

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


def require_same_origin(
    jobs: Mapping[str, Job],
    remaining: Collection[str],
    records: Records,
    sweep: StoredData,
    composer: Composer,
    caller: Caller,
    is_remote: bool,
) -> StoredData:
    """Refuse a sweep whose stored jobs had other code, data or initial weights. Gives what is left for jobs to check.

    The report compares every job in the folder, so those outside the present grid are checked too. The data is checked
    here, unless jobs are left that run on remote machines.
    """
    folder = sweep.folder
    command = sweep.command
    stored: list[Stored] = []
    others: list[Stored] = []
    for name, record in records.items():
        origin = {**record, "folder": folder / name}
        if name in remaining and record.get("status") != "paused":
            with logged(logging.ERROR):  # the job's own log will tell of a damaged checkpoint
                checkpoint = checkpoint_to_continue(folder / name) or {"fixed": {}}
            origin = {key: checkpoint[key] for key in (*changes.ORIGIN, "folder") if key in checkpoint}
            origin |= checkpoint["fixed"]
        if name in jobs:
            stored.append((origin, jobs[name].config))
        elif record.get("status") in (*ENDED, "paused") and record.get("config"):
            others.append((origin, record["config"]))

    trusted = [*command["trust"], *{target for job in jobs.values() for target in targets_in(job.config)}]
    found = [change for origin, _ in stored + others for change in changes.changed_code(origin)]
    found += [change for origin, config in stored + others for change in changes.changed_weights(origin, config)]
    model = model_hashes(caller.given.model)
    found += [change for origin, _ in stored + others for change in changes.changed_given(origin, model, folder)]
    checkable = []
    for other in _one_for_each_source(others):
        with suppress(InputError):  # its code is not trusted, so it cannot be checked
            require_trusted(
                [other[1][key] for key in ("data", "partition", "shift", "algo")], trusted, composer.own_folders, folder
            )
            checkable.append(other)
    unchecked = StoredData(folder, command, _one_for_each_source(stored), checkable)
    if not is_remote:
        found = found + unchecked.compared(caller.given.data)
        unchecked = StoredData(folder, command)
    _require_allowed(found, command, folder, caller)
    return unchecked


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
