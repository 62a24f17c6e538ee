"""From a config to split data. A sweep loads each source once, and makes each split once."""

import json
import logging
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from fl_experiments.algorithms import FedAvg, Traits
from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import is_option, make
from fl_experiments.app.datasets import from_dataset, is_torch_dataset
from fl_experiments.app.terminal import cached_with_log
from fl_experiments.core import randomness
from fl_experiments.core.device_memory import has_own_memory
from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Dataset
from fl_experiments.data.federation import Federation
from fl_experiments.data.files.quoting import cells_hidden
from fl_experiments.data.resident import resident
from fl_experiments.data.roles import Splitting
from fl_experiments.data.shifting import shifted
from fl_experiments.data.split_files import SPLIT_CSV, SPLIT_JSON, SPLIT_PARQUET, identity_of, split_file
from fl_experiments.data.splitting import federate, sufficient_share
from fl_experiments.errors import InputError
from fl_experiments.records.storage import retry_write, to_json, write_atomically

log = logging.getLogger(__name__)

SPLIT_KEYS = [*(field.name for field in fields(Splitting)), "public"]
"""The `data` keys that every source has. They do not go to its `_target_`."""
MOST_CSV_ROWS = 10_000
"""A run saves a longer split as Parquet, which takes about a byte for each row."""
MOST_SAVED_ROWS = 5_000_000
"""Only a preview saves a longer split. It would add seconds and megabytes to every job."""
_split_files: WeakKeyDictionary[Federation, tuple[str, bytes]] = WeakKeyDictionary()


def forget_data() -> None:
    """Empty the caches, since files may change between two commands of one process."""
    _dataset.cache_clear()
    _federation.cache_clear()
    _on_gpu.cache_clear()


def traits_of(config: Config) -> Traits:
    """What the config's algorithm declares about itself."""
    algorithm = make(config["algo"], "algo")
    if not isinstance(algorithm, FedAvg):
        raise InputError("algo._target_ must be a subclass of fl_experiments.algorithms.FedAvg.")
    return algorithm.traits


def _is_private(config: Config) -> bool:
    """Whether the run has differential privacy, and the user has not said that the data is public."""
    return not is_option(config["privacy"], "privacy/none") and not config["data"].get("public")


def load_dataset(config: Config, given: Dataset | None = None) -> Dataset:
    """The `given` dataset, or else the config's."""
    source = {key: value for key, value in config["data"].items() if key not in SPLIT_KEYS}
    if is_option(config["model"], "model/unet") and is_option(source, "data/arrays") and source["task"] is None:
        source["task"] = "segmentation"  # for other models, masks stay the flat targets that they have always been
    if source.get("seq2seq", False) is None and is_option(config["model"], "model/hf_seq2seq"):
        source["seq2seq"] = True if source["prompt"] or source["messages"] else None
    with cells_hidden(_is_private(config)):
        return given or _dataset(json.dumps(source))


def split_seed(config: Config) -> int:
    """The seed of the split: `partition.seed`, or else the run's."""
    seed = config["partition"].get("seed")
    return int(config["seed"] if seed is None else seed)


def content_hash(fingerprint: str) -> str:
    """The part of a federation's fingerprint that covers the data. The part after the last dash covers the split."""
    return fingerprint.rpartition("-")[0]


def _splitting(config: Config) -> Splitting:
    """The split that the config's keys state, before any of the algorithm's defaults."""
    split = {key: value for key, value in config["data"].items() if key in SPLIT_KEYS and key != "public"}
    if isinstance(split.get("holdout_clients"), list):
        split["holdout_clients"] = tuple(map(str, split["holdout_clients"]))
    share = split.pop("server_fraction", None)
    replayed = config["replay"]["fraction"]
    if replayed and share not in (None, replayed):
        raise InputError(
            f"data.server_fraction={share} and replay.fraction={replayed} differ, but the server has one set of rows. "
            "Remove data.server_fraction, or make them equal."
        )
    return Splitting(**split, server_fraction=share or replayed)


def server_share_for(wanted: float, config: Config, given: Dataset | None = None) -> float:
    """The share of this config's data that the server gets for an algorithm whose default is `wanted`."""
    dataset = load_dataset(config, given)
    if dataset.is_server is not None:
        return 0.0
    with cells_hidden(_is_private(config)):
        return sufficient_share(wanted, dataset, _splitting(config))


def _with_server_share(splitting: Splitting, config: Config, dataset: Dataset) -> Splitting:
    """The splitting with the algorithm's share for the server, unless the config gives it rows in another way."""
    if dataset.is_server is not None:
        if config["replay"]["fraction"]:
            raise InputError(
                "Replay trains on a share of the training rows, and not on the server's own. "
                "Remove replay.fraction or data.server_path."
            )
        if splitting.server_fraction:
            raise InputError("data.server_fraction and data.server_path each give the server its rows. Remove one.")
        return splitting
    is_stated = splitting.server_fraction or config["data"].get("server_fraction") is not None
    if is_stated or not (wanted := traits_of(config).server_fraction):
        return splitting
    share = server_share_for(wanted, config, dataset)
    raised = "" if share == wanted else f", raised to {share:g} since the data is small"
    log.info("data.server_fraction is not set, so this algorithm's %g applies%s", wanted, raised)
    return replace(splitting, server_fraction=share)


def build_federation(config: Config, device: torch.device, given: Dataset | None = None) -> Federation:
    """Load the config's data, or take the `given` dataset, split it among clients, and shift their rows."""
    splitting = _splitting(config)
    if splitting.labelled_fraction is None and (fraction := traits_of(config).labelled_fraction):
        log.info("data.labelled_fraction is not set, so this algorithm's %g applies", fraction)
        splitting = replace(splitting, labelled_fraction=fraction)
    dataset = load_dataset(config, given)
    splitting = _with_server_share(splitting, config, dataset)
    is_protected = _is_private(config) and not (dataset.is_published and config["data"].get("public") is None)
    nodes = json.dumps([config["partition"], config["shift"]])
    with cells_hidden(is_protected):
        return _federation(dataset, nodes, splitting, split_seed(config), is_protected, device)


@cached_with_log(maxsize=3)
def _dataset(source: str) -> Dataset:
    generators = randomness.GlobalGenerators()
    randomness.seed_globals(randomness.key("data"), torch.device("cpu"))  # a source may draw, as random_split does
    try:
        dataset = make(json.loads(source), "data")
    finally:
        generators.restore()
    if is_torch_dataset(dataset):
        return from_dataset(dataset)
    if not isinstance(dataset, Dataset):
        raise InputError(
            "A data source must return a torch Dataset, or one that fl_experiments.from_tensors(x, y) or "
            "from_dataset makes."
        )
    return dataset


@cached_with_log(maxsize=16)
def _federation(
    dataset: Dataset, nodes: str, splitting: Splitting, seed: int, is_protected: bool, device: torch.device
) -> Federation:
    """`nodes` holds the config's partition and shift as JSON, which can be a key of the cache."""
    partition, shift = json.loads(nodes)
    federation = federate(dataset, make(partition, "partition"), splitting, seed, is_protected)
    federation = shifted(federation, make(shift, "shift"), seed)
    return replace(federation, rows=_on_gpu(federation.rows, device)) if has_own_memory(device) else federation


_on_gpu = lru_cache(maxsize=2)(resident)


def save_split(federation: Federation, folder: Path) -> None:
    """Write each row's client and role into a run's folder. The jobs of a sweep encode a split once."""
    if len(federation.role) > MOST_SAVED_ROWS:
        log.info("The split is too long to save with each run. python -m fl_experiments.preview writes it.")
        return
    if federation not in _split_files:
        _split_files[federation] = split_file(
            federation.client, federation.role, federation.names, MOST_CSV_ROWS, federation.indices
        )
    name, content = _split_files[federation]
    write_atomically(folder / name, content)
    write_atomically(folder / SPLIT_JSON, to_json(identity_of(federation.content, federation.repeats)))
    stale = folder / (SPLIT_PARQUET if name == SPLIT_CSV else SPLIT_CSV)  # from before the data changed
    retry_write(stale, lambda: stale.unlink(missing_ok=True))


def build_crop(augment: Config, federation: Federation) -> Crop | None:
    """The augmentation that the config's `augment` keys ask for, if any."""
    if not any(augment.values()):
        return None
    _check_augment(augment, federation.spec.shape)
    mean = federation.channel_means if augment["subtract_mean"] else tuple(augment["mean"])
    crop = Crop(augment["pad"], augment["crop"], augment["mirror"], mean, tuple(augment["std"]))
    crop = replace(crop, cutout=augment["cutout"], mixup=augment["mixup"])
    if augment["randaugment"]:
        crop = replace(crop, operations=augment["randaugment"], magnitude=augment["magnitude"] or 0.5)
    return crop.for_data(federation.spec, federation.rows.take(federation.train.rows[:1]))


def _check_augment(augment: Config, shape: tuple[int, ...]) -> None:
    if len(shape) != 3 and (unfit := [key for key, value in augment.items() if value and key != "mixup"]):
        raise InputError(f"augment.{unfit[0]} applies to images and clips, and this data has neither. Remove it.")
    if augment["crop"] and augment["crop"] > min(shape[1:]):
        raise InputError(f"augment.crop={augment['crop']} exceeds the images' {shape[1]} × {shape[2]}. Lower it.")
    if augment["cutout"]:
        side = augment["crop"] or min(shape[1:])
        if augment["cutout"] > side:
            raise InputError(f"augment.cutout={augment['cutout']} exceeds the images' side of {side}. Try {side // 2}.")
    if augment["magnitude"] and not augment["randaugment"]:
        raise InputError("augment.magnitude is the strength of RandAugment, which is off. Set augment.randaugment=2.")
    for key in ("mean", "std"):
        if augment[key] and len(augment[key]) not in (1, shape[0]):
            raise InputError(
                f"augment.{key} has {len(augment[key])} numbers, and the images' channels are {shape[0]}. "
                "Give one number, or one for each channel."
            )
    if augment["subtract_mean"] and augment["mean"]:
        raise InputError("augment.subtract_mean and augment.mean each give the mean to subtract. Remove one.")
