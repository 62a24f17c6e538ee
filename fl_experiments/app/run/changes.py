"""Notices that the code, data or initial weights behind a stored run have changed, and refuses to go on with them."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fl_experiments.app.config.job import Config, is_setting
from fl_experiments.app.config.targets import targets_in
from fl_experiments.app.run.build_data import content_hash, forget_data
from fl_experiments.app.run.given import forget_hashes, initial_weights_file
from fl_experiments.app.run.own_code import code_hashes, own_source
from fl_experiments.core.device_memory import forget_budgets
from fl_experiments.errors import InputError
from fl_experiments.records.weights import weights_file

log = logging.getLogger(__name__)

_TABLES = {"trace": "system", "graph": "topology"}
ORIGIN = ("fingerprint", "code", "initial_weights", "given", *_TABLES)
"""The entries of result.json and of a checkpoint that say what the run came from. Older runs have only the first."""
_imported: dict[str, tuple[object, str]] = {}
"""Each of the user's modules that a run has used: its import's spec, and the hash of the code that is in memory."""


class Change(NamedTuple):
    """Something that differs from what a stored run recorded."""

    kind: str
    """`code` or `data`, as `allow_changed` names them."""
    what: str
    advice: str = ""


def forget_files() -> None:
    """Clear all that is cached about files. Each command begins with this, since files may have changed meanwhile."""
    forget_data()
    forget_budgets()
    forget_hashes()
    own_source.cache_clear()
    _weights_hash.cache_clear()


def code_of(config: Config, model: nn.Module | None = None) -> dict[str, str]:
    """The hashes of the user's own modules behind a config, and behind a model that was given from Python."""
    layers = [] if model is None else model.modules()
    targets = targets_in({key: node for key, node in config.items() if is_setting(key)})
    hashes = code_hashes({*map(str, targets), *(type(layer).__module__ for layer in layers)})
    for name in hashes.keys() & sys.modules.keys():
        spec = sys.modules[name].__spec__  # importing or reloading a module makes a new one
        if name not in _imported or _imported[name][0] is not spec:
            _imported[name] = spec, hashes[name]
        elif _imported[name][1] != hashes[name]:
            raise InputError(
                f"{name} was edited after Python imported it, so its old code would run. Restart Python, or call "
                f"importlib.reload({name})."
            )
    return hashes


def initial_weights_of(config: Config) -> dict[str, str]:
    """A hash of the local files that a run takes its first weights from, by the key that names them."""
    hashes = {key: _weights_hash(key, place) for key, place in _weight_places(config).items()}
    return {key: value for key, value in hashes.items() if value}


def table_hashes(config: Config) -> dict[str, str]:
    """The entries of a run's origin for the tables of `system=trace` and `topology=file`, if it has them."""
    paths = {entry: Path(config[group].get("path") or "") for entry, group in _TABLES.items()}
    contents = {entry: path.read_bytes() for entry, path in paths.items() if path.is_file()}
    return {entry: hashlib.sha256(content).hexdigest()[:16] for entry, content in contents.items()}


def changed_code(stored: Mapping[str, Any]) -> Iterator[Change]:
    """The user's files that differ from those which a result or checkpoint records."""
    for module, before in stored.get("code", {}).items():
        if (source := own_source(module)) and source.hash != before:
            yield Change("code", f"The code in {source.file}")


def changed_data(stored: Mapping[str, Any], config: Config, fingerprint: str) -> Iterator[Change]:
    """What has changed in the data, its split or the config's tables, given the present data's `fingerprint`."""
    if content_hash(stored["fingerprint"]) != content_hash(fingerprint):
        keys = "path", "val_path", "test_path", "server_path"
        files = [str(config["data"][key]) for key in keys if config["data"].get(key)]
        advice = ""
        if "began_in_format" not in stored.get("fixed", stored):
            advice = "Or this version reads it otherwise: compare the data's lines in the old and the new log."
        yield Change("data", f"The content of {' or '.join(files) or 'the data'}", advice)
    elif stored["fingerprint"] != fingerprint:
        yield Change("data", "The split of the data")
    for entry, group in _TABLES.items():
        if stored.get(entry) not in (None, table_hashes(config).get(entry)):
            yield Change("data", f"The content of {group}.path={config[group].get('path')}")


def changed_weights(stored: Mapping[str, Any], config: Config) -> Iterator[Change]:
    """The sources of initial weights that still exist, and differ from those which a result or checkpoint records."""
    for key, place in _weight_places(config).items():
        before = stored.get("initial_weights", {}).get(key)
        if before and _weights_hash(key, place) not in (before, None):
            yield Change("data", f"The content of {key}={place}")


def changed_given(stored: Mapping[str, Any], hashes: Mapping[str, str], folder: Path = Path()) -> Iterator[Change]:
    """What differs between the `hashes` of a model or dataset from Python and those in a result or checkpoint.

    `folder` is where the stored model's initial weights are kept.
    """
    before = stored.get("given", {})
    changed = {name for name in hashes if before.get(name, hashes[name]) != hashes[name]}
    # Either hash proves the code equal. Bytecode changes with Python's version, and source is not always at hand.
    code_hashes_before = before.keys() & {"source", "structure"}
    if code_hashes_before and code_hashes_before <= changed:
        yield Change("code", "The structure or code of the given model")
    elif "trainable" in changed:
        yield Change("code", "The choice of the given model's frozen tensors")
    elif "weights" in changed:
        advice = "A model that is created anew draws new weights, unless torch.manual_seed is called before."
        if (file := initial_weights_file(folder, before)).exists():
            advice += f" To give it the earlier ones, call fl_experiments.load_weights(model, {str(file)!r})."
        yield Change("data", "The state of the given model's initial weights", advice)
    if "data" in changed:
        yield Change("data", "The content of the data")


def require_allowed(changes: Sequence[Change], config: Config, since: str, otherwise: str) -> None:
    """Refuse the changes that the config's `allow_changed` does not cover, and warn of the others.

    `since` and `otherwise` complete the message: "... has changed since SINCE. Restore it, or OTHERWISE."
    """
    changes = list(dict.fromkeys(changes))
    if refused := [change for change in changes if change.kind not in config["allow_changed"]]:
        kinds = ",".join(sorted({change.kind for change in changes}))
        problems = " ".join(
            f"{change.what} has changed since {since}. {change.advice}".strip() for change in refused[:5]
        )
        raise InputError(f"{problems} Restore it, or {otherwise}. To go on all the same, add allow_changed=[{kinds}].")
    for change in changes:
        log.warning("%s has changed since %s. Going on, as allow_changed says.", change.what, since)


def _weight_places(config: Config) -> dict[str, str]:
    places = {"init_from": config["init_from"], "model.name": config["model"].get("name")}
    return {key: place for key, place in places.items() if place and isinstance(place, str)}


@cache
def _weights_hash(key: str, place: str) -> str | None:
    """A hash of the files of weights at this place, or None if there are none, as for a model on the hub."""
    path = Path(place).expanduser()
    digest = hashlib.sha256()
    try:
        files = [weights_file(path)] if key == "init_from" else sorted(filter(Path.is_file, path.glob("[!.]*")))
        for file in files:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    except (OSError, InputError):
        return None
    return digest.hexdigest()[:16] if files else None
