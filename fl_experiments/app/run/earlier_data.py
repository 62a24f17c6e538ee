"""A stored run reads its data as it did when it began.

Before format 3, the readers guessed where they now refuse or choose otherwise. Each such guess can be stated by a key,
so the migration sets those keys. The run's own config stays as it was stored.
"""

import json
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import is_option
from fl_experiments.app.run.build_data import build_federation
from fl_experiments.app.terminal import collect_log
from fl_experiments.data.dataset import Dataset
from fl_experiments.data.files.tables.labels import GAPS_OR_CLASSES
from fl_experiments.data.split_files import SPLIT_CSV, SPLIT_PARQUET
from fl_experiments.errors import InputError

STRICT_FROM = 3
"""The first format whose runs keep copies and groups together, and whose privacy has a secret key."""
_EARLIER_BEHAVIOUR = {"lookalikes": "keep", "marks": True, "scale_targets": False}
_LAYOUT_KEYS = ("delimiter", "header_row", "decimal", "comment", "quotes")
_POSSIBLE_GUESSES: list[Config] = [
    {"val_path": ""},  # arrays such as x_val were thrown away
    {"marks": False},  # a column of flags named train was not honoured
    {"encoding": "cp1252"},  # one bad byte made a file Windows-1252
    {"quotes": True},
    {"decimal": "point"},  # other files, or a list of labels, settled a file's decimal mark
    {"decimal": "comma"},
    dict.fromkeys(_LAYOUT_KEYS),  # LIBSVM ignored them
    dict.fromkeys((*_LAYOUT_KEYS, "label")),  # and its label had further names, such as y
    {"classes": None},  # one-hot labels overruled it
    {"val_fraction": 0.0, "test_fraction": 0.0},  # nothing could be held out
    {"labelled_fraction": None, "holdout_clients": 0},  # partition.path overruled them
]
"""Guesses that a run did not record. Its fingerprint shows whether it made one."""


def original_data_config(
    config: Config, stored: Mapping[str, Any], folder: Path, given: Dataset | None = None
) -> Config:
    """The config with which the run in `folder` gets its own rows and split again.

    `stored` is its result.json, or the `fixed` entries and the `fingerprint` of a checkpoint.
    """
    if stored.get("began_in_format", 0) >= STRICT_FROM:
        if stored["split_seed"] == config["seed"]:
            return config
        return config | {"partition": config["partition"] | {"seed": stored["split_seed"]}}
    data = config["data"]
    stated = {key: value for key, value in (_EARLIER_BEHAVIOUR | _recorded_keys(data, folder)).items() if key in data}
    likeliest = config | {"data": data | stated | {"allow_repeats": True, "public": True, "server_has_holdout": True}}

    # A run may have made several guesses. One that changes nothing is not combined with the others.
    readings = deque([likeliest])
    outcomes = set()
    while readings:
        reading = readings.popleft()
        outcome = _fingerprint_or_refusal(reading, given)
        if outcome == stored["fingerprint"]:
            return reading
        if outcome not in outcomes:
            outcomes.add(outcome)
            readings += (other for other in _with_another_guess(reading, folder) if other != reading)
    return likeliest  # The data has changed, which the caller will find and say.


def _fingerprint_or_refusal(config: Config, given: Dataset | None) -> str:
    try:
        with collect_log(logging.ERROR):
            return build_federation(config, torch.device("cpu"), given).fingerprint
    except InputError as refusal:
        return str(refusal)


def _with_another_guess(config: Config, folder: Path) -> Iterator[Config]:
    """The config with each guess in turn that an earlier release may have made about this kind of data."""
    data = config["data"]
    for keys in _POSSIBLE_GUESSES:
        if all(key in data for key in keys):
            yield config | {"data": data | keys}
    if "header_row" in data:  # totals were an example, and files side by side lost their empty rows one by one
        yield config | {"data": data | {"check_rows": False}}
    if "chat_template" in data:
        yield config | {"data": data | {"whole_turns": False}}  # some responses lacked a stop token
    if "path" in config["partition"] and any((folder / name).exists() for name in (SPLIT_CSV, SPLIT_PARQUET)):
        yield config | {"partition": config["partition"] | {"path": str(folder)}}  # indices skipped unlabelled rows


def _recorded_keys(data: Config, folder: Path) -> Config:
    """The keys that state what the run's config.json says about its labels and columns."""
    keys: Config = {"val_split": data.get("val_split") or ""}
    with suppress(OSError, ValueError, KeyError, TypeError):  # a resume writes a lost config.json anew
        spec = json.loads((folder / "config.json").read_bytes())["spec"]
        keys["scale_targets"] = bool(spec["target_scale"])
        is_folder_of_images = is_option(data, "data/images") and "image" not in spec["encoding"]
        if spec["target"] != "tokens" and not is_folder_of_images:
            keys |= {"task": spec["target"], "missing_labels": GAPS_OR_CLASSES}
        if columns := spec["encoding"].get("columns"):
            keys["columns"] = list(dict.fromkeys(column["within"] for column in columns))
    return keys
