"""Checkpoints as safetensors files, which hold no code. The rest of the state is JSON in their header."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fl_experiments.errors import InputError
from fl_experiments.records.migrations import with_current_layout
from fl_experiments.records.outcome import LATEST, PREVIOUS
from fl_experiments.records.storage import FORMAT, require_known_format

log = logging.getLogger(__name__)

BEST = "checkpoints/best.safetensors"
FROZEN = "checkpoints/frozen.safetensors"
SHARDS = "checkpoints/clients"
CLIENT_NAMES = "checkpoints/client_names.json"
SECRET = "checkpoints/secret.key"
TRAINED_ROWS = "checkpoints/trained_rows.npy"


class Damaged(InputError):
    """A stored file of tensors cannot be read, or fails its checksum."""


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file."""
    # safetensors refuses tensors that share memory, as tied weights and views do.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def encode_weights(tensors: Mapping[str, Tensor]) -> bytes:
    """A state dict as a safetensors file that any reader opens, with its format and checksum in the header."""
    # One key, because safetensors writes several in a random order, and equal models should be equal files.
    return tensor_bytes(tensors, {"fl_experiments": f"{FORMAT} {_weights_checksum(tensors)}"})


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, checked against its checksum if it has one."""
    try:
        version, _, checksum = header_of(path).get("fl_experiments", "1").partition(" ")
        require_known_format(int(version), path)
        tensors = safetensors.torch.load_file(path)
        if checksum and checksum != _weights_checksum(tensors):
            raise ValueError("its checksum does not match")
    except (SafetensorError, OSError, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from error
    return tensors


def encode(state: Mapping[str, Any], run: Path = Path()) -> bytes:
    """The content of a checkpoint of the run in this folder.

    `state` is a tree of dicts, lists, JSON values and tensors. A function in it stands for shards of client state: it
    is given their folder, writes those that are missing, and returns all their names.
    """
    tensors: dict[str, Tensor] = {}

    def to_plain(node: Any) -> Any:
        if isinstance(node, Tensor):
            key = str(len(tensors))
            tensors[key] = node.detach().cpu()
            return {"$tensor": key}
        if isinstance(node, list) and node and isinstance(node[0], Tensor):  # such as late uploads
            return {"$rows": to_plain(torch.stack(node))}
        if callable(node):
            return {"$shards": node(run / SHARDS)}
        if isinstance(node, dict):
            return {name: to_plain(item) for name, item in node.items()}
        if isinstance(node, list | tuple):
            return [to_plain(item) for item in node]
        return node

    tree = json.dumps(to_plain(dict(state)))
    return tensor_bytes(tensors, {"fl_experiments": str(FORMAT), "state": tree, "crc32": _checksum(tree, tensors)})


def header_of(path: Path) -> dict[str, str]:
    """The metadata of a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from error


def is_checkpoint(path: Path) -> bool:
    """Whether a file is one of this program's checkpoints, and not only weights."""
    return path.suffix == ".safetensors" and header_of(path).keys() >= {"fl_experiments", "state"}


def read(path: Path) -> dict[str, Any]:
    """The state that `encode` was given, with the paths of its shards in place of the function."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            require_known_format(int(header["fl_experiments"]), path)
            tensors = {str(number): file.get_tensor(str(number)).clone() for number in range(len(file.keys()))}
        if _checksum(header["state"], tensors) != header["crc32"]:
            raise ValueError("its checksum does not match")
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"The checkpoint {path} is damaged ({error}).") from error

    def from_plain(node: dict[str, Any]) -> Any:
        if "$shards" in node:
            return [path.absolute().parent / Path(SHARDS).name / Path(name).name for name in node["$shards"]]
        if "$tensor" in node:
            return tensors[node["$tensor"]]
        if "$rows" in node:
            return list(node["$rows"])
        return node

    return with_current_layout(json.loads(header["state"], object_hook=from_plain))


def read_latest(folder: Path) -> dict[str, Any] | None:
    """The newest checkpoint that is whole, with the run's `frozen` tensors and `folder`; None if it never wrote one."""
    state = read_newest(folder, _read_with_shards)
    if state is None:
        return None
    return state | {"frozen": read_frozen(folder), "folder": folder}


def _read_with_shards(path: Path) -> dict[str, Any]:
    """As `read`, but damage to a shard counts as damage to the checkpoint."""
    state = read(path)
    for shard in state["trainer"].get("client_state", {}).get("shards", ()):
        read(shard)
    return state


def remove_unused_shards(folder: Path) -> None:
    """Delete the shards to which none of the run's checkpoints refers any more."""
    if unused := {shard.name for shard in (folder / SHARDS).glob("*")}:
        for checkpoint in (folder / SHARDS).parent.glob("*.safetensors"):
            with suppress(Damaged):
                unused -= set(re.findall(r"\w+\.safetensors", header_of(checkpoint).get("state", "")))
    for name in unused:
        (folder / SHARDS / name).unlink(missing_ok=True)


def read_frozen(folder: Path) -> dict[str, Tensor]:
    """The run's tensors that do not train."""
    try:
        return read_weights(folder / FROZEN) if (folder / FROZEN).exists() else {}
    except Damaged as error:
        raise Damaged(f"{error} Restore it, or start a new run.") from error


def read_newest(folder: Path, read: Callable[[Path], dict[str, Any]] = read) -> dict[str, Any] | None:
    """The latest checkpoint or, if that is missing or damaged, the one before."""
    latest = folder / LATEST
    previous = folder / PREVIOUS
    if not latest.exists():
        return read(previous) if previous.exists() else None
    try:
        return read(latest)
    except Damaged as error:
        if not previous.exists():
            raise Damaged(f"{error} There is no earlier one, so start a new run.") from error
        state = read(previous)
        log.warning("%s Continuing from the one before, of round %d.", error, state["round"])
        return state | {"latest_is_damaged": True}


def _weights_checksum(tensors: Mapping[str, Tensor]) -> str:
    ordered = {name: tensors[name].detach().cpu() for name in sorted(tensors)}
    layout = [(name, str(tensor.dtype), list(tensor.shape)) for name, tensor in ordered.items()]
    return _checksum(json.dumps(layout), ordered)


def _checksum(tree: str, tensors: Mapping[str, Tensor]) -> str:
    value = zlib.crc32(tree.encode())
    for tensor in tensors.values():
        if tensor.numel():
            value = zlib.crc32(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data, value)
    return str(value)
