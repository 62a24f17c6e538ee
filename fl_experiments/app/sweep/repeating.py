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
from fl_experiments.app.run.earlier_data import original_data_config
from fl_experiments.app.run.given import data_hashes, model_hashes
from fl_experiments.app.sweep.matching import Records
from fl_experiments.app.terminal import collect_log
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import InputError
from fl_experiments.records.outcome import ENDED

StoredJob = tuple[Mapping[str, Any], Config]
"""What a job's result or checkpoint records, and the config that says where its data is today."""


@dataclass(frozen=True)
class StoredData:
    """What the jobs in a sweep's folder recorded of their data. Comparing that with today's means loading the data."""

    folder: Path
    command: Config
    in_grid: Sequence[StoredJob] = ()
    """The records of the jobs in the present grid."""
    others: Sequence[StoredJob] = ()
    """The records of other jobs in the folder, whose data files may be gone."""

    def differences_from_today(self, given: Dataset | None) -> list[changes.Change]:
        """The differences between the data as it is now and the records."""
        differences = list(_changed_data(self.in_grid, given))
        for other in self.others:
            with suppress(InputError):
                differences += _changed_data([other], given)
        return differences

    def require_same_for(self, job: Job, is_first: bool) -> None:
        """In a launched job, refuse a change of the data that it reads anyway. The first job checks all the data."""
        checked = self
        if not is_first:
            same_data = [(origin, config) for origin, config in self.in_grid if config["data"] == job.config["data"]]
            checked = replace(self, in_grid=same_data, others=())
        _require_allowed(checked.differences_from_today(None), self.command, self.folder, Caller())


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
    stored: list[StoredJob] = []
    others: list[StoredJob] = []
    for name, record in records.items():
        origin = {**record, "folder": folder / name}
        if name in remaining and record.get("status") != "paused":
            with collect_log(logging.ERROR):  # the job's own log will tell of a damaged checkpoint
                checkpoint = checkpoint_to_continue(folder / name) or {"fixed": {}}
            origin = {key: checkpoint[key] for key in (*changes.ORIGIN, "folder") if key in checkpoint}
            origin |= checkpoint["fixed"]
        if name in jobs:
            stored.append((origin, jobs[name].config))
        elif record.get("status") in (*ENDED, "paused") and record.get("config"):
            others.append((origin, record["config"]))

    trusted = [*command["trust"], *{target for job in jobs.values() for target in targets_in(job.config)}]
    differences = [change for origin, _ in stored + others for change in changes.changed_code(origin)]
    differences += [change for origin, config in stored + others for change in changes.changed_weights(origin, config)]
    model = model_hashes(caller.given.model)
    differences += [change for origin, _ in stored + others for change in changes.changed_given(origin, model, folder)]

    checkable = []
    for recorded, config in _one_for_each_source(others):
        with suppress(InputError):  # its code is not trusted, so it cannot be checked
            nodes = [config[key] for key in ("data", "partition", "shift", "algo")]
            require_trusted(nodes, trusted, composer.own_folders, folder)
            checkable.append((recorded, config))
    unchecked = StoredData(folder, command, _one_for_each_source(stored), checkable)
    if not is_remote:
        differences += unchecked.differences_from_today(caller.given.data)
        unchecked = StoredData(folder, command)
    _require_allowed(differences, command, folder, caller)
    return unchecked


def _require_allowed(differences: Sequence[changes.Change], command: Config, folder: Path, caller: Caller) -> None:
    changes.require_allowed(differences, command, f"jobs in {folder} ran", f"choose another {caller.folder_key}")


def _changed_data(stored: Sequence[StoredJob], given: Dataset | None) -> Iterator[changes.Change]:
    for origin, config in stored:
        dataset = given if "given" in config["data"] else None
        with collect_log(logging.ERROR):
            original = original_data_config(config, origin, origin["folder"], dataset)
            federation = build_federation(original, torch.device("cpu"), dataset)
        yield from changes.changed_data(origin, config, federation.fingerprint)
        yield from changes.changed_given(origin, data_hashes(federation) if dataset else {})


def _one_for_each_source(stored: Sequence[StoredJob]) -> list[StoredJob]:
    """Splitting data takes time, so one job stands for all that read the same content and partition it alike."""
    by_source = {}
    for origin, config in stored:
        if "fingerprint" in origin:
            content = origin["fingerprint"].rpartition("-")[0]
            by_source[json.dumps([config["data"], config["partition"], content])] = origin, config
    return [by_source[source] for source in sorted(by_source)]
