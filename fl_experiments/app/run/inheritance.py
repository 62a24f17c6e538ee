"""What a run takes over from the run that `init_from` names: its split, and the privacy that it has spent.

The first weights have seen that run's training rows. So those rows must not score this run, and its ε must count them.
"""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from fl_experiments.app.config.job import Config
from fl_experiments.app.config.schemas import BY_TARGET
from fl_experiments.app.config.targets import targets_in
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.build_data import build_federation, content_hash
from fl_experiments.app.run.earlier_data import original_data_config
from fl_experiments.app.run.stored import Description
from fl_experiments.app.terminal import collect_log
from fl_experiments.data.dataset import Dataset
from fl_experiments.data.federation import Federation
from fl_experiments.data.repeats import repeats_in
from fl_experiments.data.roles import TRAINING_ROLES, Role
from fl_experiments.data.split_files import SPLIT_CSV, SPLIT_PARQUET, FromFile
from fl_experiments.data.windows import SplitByTime
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.accountant import Account
from fl_experiments.parts.privacy.stored import stored_account
from fl_experiments.records import checkpoints, outcome
from fl_experiments.records.storage import write_atomically
from fl_experiments.records.weights import ORIGINS

log = logging.getLogger(__name__)

SAMPLE_ROWS = 1024
"""A run keeps the smallest hashes of so many of its training rows. They show an overlap with other data."""
_SAME_PERIODS = "Lower data.test_fraction or data.val_fraction until the held-out periods follow its training"
_HELD_OUT = (Role.VAL, Role.TEST, Role.HOLDOUT)
_samples: WeakKeyDictionary[Federation, np.ndarray] = WeakKeyDictionary()


@dataclass(frozen=True)
class SourceRun:
    """The run whose weights a run starts from. `result` is its upgraded result.json, and `name` is for messages."""

    folder: Path
    result: dict[str, Any]
    name: str
    _rebuilt: dict[str, Federation | None] = field(default_factory=dict)

    @classmethod
    def find(cls, config: Config, model: nn.Module | None = None) -> "SourceRun | None":
        """The run behind `init_from`, or behind a `model` that a run returned. None if there is no trained one."""
        folder = _source_folder(config, model)
        if folder is None:
            return None
        result = upgrade(outcome.read_result(folder))
        if "fingerprint" not in result:
            return None
        if result.get("status") == "finished" and not result["rounds"] and not result["settings"]["init_from"]:
            return None
        return cls(folder, result, f"init_from={folder}" if config["init_from"] else f"the model from {folder}")

    def has_data(self, content: str) -> bool:
        """Whether it trained on the data of this fingerprint."""
        return content_hash(self.result["fingerprint"]) == content

    def on_these_files(self, config: Config, content: str) -> Federation | None:
        """The source's own split, if it read the config's files in another way, as an earlier release may have."""
        if self.has_data(content) or not config["data"].get("path"):
            return None
        if content not in self._rebuilt:
            self._rebuilt[content] = self._rebuild(config)
        return self._rebuilt[content]

    def _stored_roles(self, dataset: Dataset) -> np.ndarray:
        return FromFile(path=str(self.folder), seed=None).read(dataset).role

    def _rebuild(self, config: Config) -> Federation | None:
        """The source's own federation, built from the config's files. None if that does not give its fingerprint."""
        with suppress(InputError), collect_log(logging.ERROR):
            stored = upgrade(self.result | {"config": Description.read(self.folder).config})["config"]
            targets = targets_in([stored[key] for key in ("data", "partition", "shift", "algo")])
            is_built_in = all(target in BY_TARGET for target in targets)
            if is_built_in and stored["data"].get("_target_") == config["data"]["_target_"]:
                paths = {key: config["data"][key] for key in ("path", "test_path") if stored["data"].get(key)}
                stored = original_data_config(stored | {"data": stored["data"] | paths}, self.result, self.folder)
                federation = build_federation(stored, torch.device("cpu"))
                if federation.fingerprint == self.result["fingerprint"]:
                    return federation
        return None

    def with_its_split(self, config: Config, dataset: Dataset) -> Config:
        """The config with the seed of the source's split, if the data is the same and the user has set no other."""
        is_same = self.has_data(dataset.fingerprint) or self.on_these_files(config, dataset.fingerprint)
        if config["partition"].get("seed") is not None or not is_same:
            return config
        log.info("The split follows the seed of %s, which trained on this data", self.name)
        settings = self.result["settings"]
        partition_seed = settings.get("partition.seed")
        seed = self.result.get("split_seed", settings["seed"] if partition_seed is None else partition_seed)
        return config | {"partition": config["partition"] | {"seed": seed}}

    def sample(self) -> np.ndarray:
        """The hashes that it kept of its training rows, and of those of the runs before it."""
        try:
            return np.load(self.folder / checkpoints.TRAINED_ROWS)
        except (OSError, ValueError, EOFError):
            return np.zeros(0, np.uint64)

    def require_unseen(self, config: Config, dataset: Dataset, federation: Federation) -> None:
        """Refuse a split whose held-out rows have trained the source."""
        if self.result["fingerprint"] == federation.fingerprint:
            return
        held = np.isin(federation.role, _HELD_OUT)
        if self.has_data(dataset.fingerprint):
            self._require_unseen_in_same_data(dataset, held)
            return
        held = _with_overlapping(dataset, held)
        if earlier := self.on_these_files(config, dataset.fingerprint):
            is_in_training = np.isin(_rows(federation, held), _rows(earlier, earlier.is_training_data))
            is_seen = is_in_training.any() or self._server_has_seen(earlier, dataset, held)
        else:
            is_seen = self._overlaps(dataset, held)
        if is_seen:
            fix = _SAME_PERIODS if dataset.by_time else "Give data.val_path and data.test_path with other rows"
            raise InputError(
                f"Rows that this run holds out have trained {self.name}, so their score would be too "
                f"good. {fix}, or start from other weights."
            )

    def _require_unseen_in_same_data(self, dataset: Dataset, held: np.ndarray) -> None:
        """Compare the mask of held-out rows with the source's saved split of the same data."""
        if not any((self.folder / name).exists() for name in (SPLIT_CSV, SPLIT_PARQUET)):
            raise InputError(
                f"{self.name} trained on this data under another split, so rows that are held out here may "
                "have trained it. Use its partition and its data keys, and leave partition.seed out."
            )
        trained = _with_overlapping(dataset, np.isin(self._stored_roles(dataset), TRAINING_ROLES))
        if seen := (held & trained).sum():
            fix = _SAME_PERIODS if dataset.by_time else f"Take its split: partition=file partition.path={self.folder}"
            raise InputError(
                f"{seen:,} of the {held.sum():,} rows that this run holds out have trained {self.name}, so "
                f"their score would be too good. {fix}."
            )

    def _server_has_seen(self, earlier: Federation, dataset: Dataset, rows: np.ndarray) -> bool:
        """Whether its server had any of the rows in a mask. Those came from another file, so hashes are compared."""
        if not earlier.has_server_data:
            return False
        hashes = earlier.repeats.hashes_of(earlier.role == Role.SERVER) if earlier.repeats else self.sample()
        return repeats_in(dataset).overlap(rows, hashes)

    def _overlaps(self, dataset: Dataset, rows: np.ndarray) -> bool:
        """Whether the rows in a mask have trained it. `data.allow_repeats` has no say in that."""
        return not dataset.is_published and repeats_in(dataset).overlap(rows, self.sample())

    def spent_privacy(self, config: Config, dataset: Dataset, federation: Federation) -> list[Account]:
        """The accounts that a private run starts from. A source that ε could not cover is refused."""
        is_same = self.has_data(federation.content) or self.on_these_files(config, federation.content)
        if not is_same and not self._overlaps(dataset, federation.is_training_data):
            return []
        problem = f"{self.name} trained on these rows"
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


def _source_folder(config: Config, model: nn.Module | None) -> Path | None:
    """The folder of the run that the first weights come from. None if they are new, or in a file of no run."""
    if config["init_from"]:
        path = Path(config["init_from"]).expanduser()
    elif model is not None and (origins := [ORIGINS[part] for part in model.modules() if part in ORIGINS]):
        path = origins[0]
    else:
        return None
    if path.is_dir():
        return path
    if path.parent.name == "checkpoints":
        return path.parent.parent
    return path.parent if path.name == outcome.MODEL else None


def _with_overlapping(dataset: Dataset, mask: np.ndarray) -> np.ndarray:
    """The rows in a mask and, for time series, the windows that share a target with them."""
    return dataset.by_time.sharing_targets(mask) if isinstance(dataset.by_time, SplitByTime) else mask


def _rows(federation: Federation, mask: np.ndarray) -> np.ndarray:
    """The rows in a mask, by their places in the files."""
    chosen = np.flatnonzero(mask)
    return chosen if federation.indices is None else federation.indices[chosen]


def save_sample(dataset: Dataset, federation: Federation, source: SourceRun | None, folder: Path) -> None:
    """Keep some hashes of the rows that have trained this run's model, for the runs that start from it."""
    if federation not in _samples:
        trains = np.isin(federation.role, TRAINING_ROLES)
        hashes = np.zeros(0, np.uint64) if dataset.is_published else repeats_in(dataset).hashes_of(trains)
        _samples[federation] = np.unique(hashes)[:SAMPLE_ROWS]
    sample = _samples[federation] if source is None else np.union1d(_samples[federation], source.sample())
    if len(sample):
        content = io.BytesIO()
        np.save(content, sample[:SAMPLE_ROWS])
        write_atomically(folder / checkpoints.TRAINED_ROWS, content.getvalue())
