"""What a run takes over from the run that `init_from` names: its split, and the privacy that it has spent.

The first weights have seen that run's training rows. So those rows must not score this run, and its ε must count them.
"""

import io
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fl_experiments.aggregation.accountant import Account
from fl_experiments.app.config.job import Config
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.data.dataset import Dataset
from fl_experiments.data.federation import Federation
from fl_experiments.data.roles import TRAINING_ROLES, Role
from fl_experiments.data.split_files import SPLIT_CSV, SPLIT_PARQUET, FromFile
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints, outcome
from fl_experiments.records.storage import write_atomically
from fl_experiments.trainers.accounts import stored_account

log = logging.getLogger(__name__)

SAMPLE_ROWS = 1024
"""A run keeps the smallest hashes of so many of its training rows. They show an overlap with other data."""
_HELD = (Role.VAL, Role.TEST, Role.HOLDOUT)
_samples: WeakKeyDictionary[Federation, np.ndarray] = WeakKeyDictionary()


@dataclass(frozen=True)
class Source:
    """The run that `init_from` names. `result` is its upgraded result.json."""

    folder: Path
    result: dict[str, Any]

    @classmethod
    def of(cls, config: Config) -> "Source | None":
        """The run behind `init_from`, which may name a file in its folder. None if there is no trained one."""
        if not config["init_from"]:
            return None
        path = Path(config["init_from"]).expanduser()
        folder = path if path.is_dir() else path.parents[path.parent.name == "checkpoints"]
        if folder != path and path.name != outcome.MODEL and path.parent.name != "checkpoints":
            return None
        result = upgrade(outcome.read_result(folder))
        is_untrained = result.get("status") == "finished" and not (result["rounds"] or result["settings"]["init_from"])
        return cls(folder, result) if "fingerprint" in result and not is_untrained else None

    def has_data(self, content: str) -> bool:
        """Whether it trained on the data of this fingerprint."""
        return bool(self.result["fingerprint"].rpartition("-")[0] == content)

    def with_its_split(self, config: Config, dataset: Dataset) -> Config:
        """The config with the seed of the source's split, if the data is the same and the user has set no other."""
        if config["partition"].get("seed") is not None or not self.has_data(dataset.fingerprint):
            return config
        log.info("init_from trained on this data, so the split follows its seed")
        settings = self.result["settings"]
        own = settings.get("partition.seed")
        seed = self.result.get("split_seed", settings["seed"] if own is None else own)
        return config | {"partition": config["partition"] | {"seed": seed}}

    def sample(self) -> np.ndarray:
        """The hashes that it kept of its training rows, and of those of the runs before it."""
        try:
            return np.load(self.folder / checkpoints.TRAINED_ROWS)
        except (OSError, ValueError, EOFError):
            return np.zeros(0, np.uint64)

    def require_unseen(self, dataset: Dataset, federation: Federation) -> None:
        """Refuse a split whose held-out rows have trained the source."""
        held = np.isin(federation.role, _HELD)
        if self.result["fingerprint"] == federation.fingerprint:
            return
        if not self.has_data(dataset.fingerprint):
            if federation.repeats and federation.repeats.overlap(held, self.sample()):
                raise InputError(
                    f"Rows that this run holds out have trained init_from={self.folder}, so their score would be too "
                    "good. Give data.val_path and data.test_path with other rows, or read the data as that run did."
                )
        elif not any((self.folder / name).exists() for name in (SPLIT_CSV, SPLIT_PARQUET)):
            raise InputError(
                f"init_from={self.folder} trained on this data under another split, so rows that are held out here may "
                "have trained it. Use its partition and its data keys, and leave partition.seed out."
            )
        elif seen := (held & np.isin(FromFile(path=str(self.folder)).read(dataset).role, TRAINING_ROLES)).sum():
            raise InputError(
                f"{seen:,} of the {held.sum():,} rows that this run holds out have trained init_from={self.folder}, so "
                f"their score would be too good. Take its split: partition=file partition.path={self.folder}."
            )

    def spent_privacy(self, config: Config, federation: Federation) -> list[Account]:
        """The accounts that a private run starts from. A source that ε could not cover is refused."""
        is_same = self.has_data(federation.content)
        trains = np.isin(federation.role, TRAINING_ROLES)
        if not is_same and not (federation.repeats and federation.repeats.overlap(trains, self.sample())):
            return []
        problem = f"init_from={self.folder} trained on these rows"
        fix = "so ε would not hold. Start from other weights"
        if "epsilon_unit" not in self.result:
            raise InputError(f"{problem} without privacy, {fix}, or from a private run.")
        if federation.is_protected and not self.result.get("has_secret"):
            raise InputError(f"{problem} with noise that its seed gives away, {fix}, or set data.public=true.")
        checkpoint = checkpoints.read_newest(self.folder)
        if checkpoint is None:
            raise InputError(f"{problem}, and its account was in its checkpoints/, {fix}, or restore them.")
        checkpoint = upgrade(checkpoint)
        if checkpoint["config"]["privacy"]["_target_"] != config["privacy"]["_target_"]:
            raise InputError(f"{problem} under another form of privacy, {fix}, or use its privacy option.")
        if self.result["fingerprint"] != federation.fingerprint:
            raise InputError(f"{problem} under another split, {fix}, or use its data keys and its partition.")
        return [*checkpoint["fixed"].get("spent", ()), stored_account(checkpoint, len(federation.trainable))]


def save_sample(federation: Federation, config: Config, folder: Path) -> None:
    """Keep some hashes of the rows that have trained this run's model, for the runs that start from it."""
    if federation not in _samples:
        trains = np.isin(federation.role, TRAINING_ROLES)
        hashes = federation.repeats.hashes_of(trains) if federation.repeats else np.zeros(0, np.uint64)
        _samples[federation] = np.unique(hashes)[:SAMPLE_ROWS]
    source = Source.of(config)
    sample = _samples[federation] if source is None else np.union1d(_samples[federation], source.sample())
    if len(sample):
        np.save(content := io.BytesIO(), sample[:SAMPLE_ROWS])
        write_atomically(folder / checkpoints.TRAINED_ROWS, content.getvalue())
