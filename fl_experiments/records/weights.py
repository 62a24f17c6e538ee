"""Reads saved weights, ours or other trainers', into an existing model."""

import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints
from fl_experiments.records.outcome import MODEL, read_result, saved_best
from fl_experiments.records.references import resolve_hashes
from fl_experiments.records.shared_tensors import with_shared
from fl_experiments.records.tensor_names import with_model_names

_WRAPPER_KEYS = ("model", "model_state_dict", "state_dict")
"""Where other trainers' checkpoints hold the state dict."""

ORIGINS: WeakKeyDictionary[nn.Module, Path] = WeakKeyDictionary()
"""Where a module's weights came from. A run that is given that module must not score the rows that trained it."""


def load_weights(module: nn.Module, path: str | Path) -> None:
    """Load saved weights into an existing model.

    The values are copied into the module's own tensors, so an optimizer that holds them keeps training them.

    Args:
        module: The model to fill. Its tensors must have the saved names and shapes. What Lightning, `torch.compile`
            and `DataParallel` add to a name (`model.`, `_orig_mod.`, `module.`) is ignored.
        path: A run's folder, one of its checkpoints, a safetensors file, or a state dict that `torch.save` wrote,
            bare or under `model`, `model_state_dict` or `state_dict`. A run that has not finished gives its newest
            checkpoint, and says so on stderr.

    Raises:
        InputError: The file is missing or damaged, holds more than tensors and plain values, does not fit the model,
            or fits it in more than one way. The module is then left as it was.
    """
    path = Path(path).expanduser()
    file = weights_file(path)
    saved = _read(file, from_folder=path.is_dir())
    saved = resolve_hashes(with_shared(saved, file), module)
    model = module.state_dict(keep_vars=True)
    saved = with_model_names(saved, model, path)
    _require_fit(saved, model, path)
    module.load_state_dict(saved, strict=False)
    ORIGINS[module] = path.absolute()


def _require_fit(saved: Mapping[str, Tensor], model: Mapping[str, Tensor], path: Path) -> None:
    """Refuse saved tensors whose names or shapes are not those of the state dict `model`."""
    filled = {id(model[name]) for name in saved if name in model}  # a tied tensor needs one of its names only
    faults = [f"'{name}' is missing" for name, tensor in model.items() if id(tensor) not in filled]
    for name, tensor in saved.items():
        if name not in model:
            faults.append(f"the model has no '{name}'")
        elif tensor.shape != model[name].shape:
            faults.append(f"'{name}' has the shape {list(tensor.shape)}, not {list(model[name].shape)}")
    if faults:
        more = f", and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise InputError(
            f"{path} does not fit the model: {'; '.join(faults[:4])}{more}. Use the model that it was saved from."
        )


def weights_file(path: Path) -> Path:
    """The file with a run's present weights: its final model if it has finished, or else its newest checkpoint.

    A path that is no folder is returned as it is.
    """
    if not path.is_dir():
        return path
    status = read_result(path).get("status")
    if status == "finished" and (path / MODEL).exists():
        return path / MODEL
    if newest := checkpoints.read_newest(path):
        is_latest = (path / checkpoints.LATEST).exists() and not newest.get("latest_is_damaged")
        return path / (checkpoints.LATEST if is_latest else checkpoints.PREVIOUS)
    if status is not None and (path / MODEL).exists():
        raise InputError(
            f"{path} has not finished and has no checkpoint, and its {MODEL} is from before it was extended. "
            f"Restore its checkpoints/, or name {path / MODEL} as init_from."
        )
    return path / MODEL


def saved_optimizer(path: Path) -> Mapping[str, Any]:
    """The checkpoint whose optimizer state goes with the weights at `path`, a checkpoint or a run's folder."""
    file = weights_file(path)
    if file == path / MODEL:
        file = path / (checkpoints.BEST if saved_best(path) else checkpoints.LATEST)
    if not file.exists() or not checkpoints.is_checkpoint(file):
        raise InputError(
            f"{path} holds no optimizer state. Name a run's folder or checkpoint, or remove init_optimizer."
        )
    return checkpoints.read(file)


def _read(path: Path, from_folder: bool) -> dict[str, Tensor]:
    """The tensors in a file. `from_folder` says that the user named a run's folder, and may expect its final model."""
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Name a run's folder, a checkpoint or a saved state dict.")
    if path.suffix != ".safetensors":
        return _read_pickled(path)
    try:
        if not checkpoints.is_checkpoint(path):
            tensors = checkpoints.read_weights(path)
            _compare_with_checkpoint(path, tensors)
            return tensors
    except checkpoints.Damaged as error:
        can_resume = path.name == MODEL and (path.parent / checkpoints.LATEST).exists()
        fix = f"Write it again from the checkpoint with resume={path.parent}." if can_resume else "Restore it."
        raise checkpoints.Damaged(f"{error} {fix}") from error
    state = checkpoints.read(path)
    folder = path.absolute().parents[1]
    if from_folder:
        reason = f"has no {MODEL}" if read_result(folder).get("status") == "finished" else "has not finished"
        print(
            f"Warning: {path.parents[1]} {reason}. Using its newest checkpoint, of round {state['round']}.",
            file=sys.stderr,
        )
    return checkpoints.read_frozen(folder) | state["trainer"]["model"]


def _compare_with_checkpoint(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Check a final model that has a format but no checksum against the checkpoint of the run's last round."""
    if path.name != MODEL or not checkpoints.header_of(path).get("fl_experiments", "").isdigit():
        return
    try:
        last = checkpoints.read_latest(path.parent)
    except checkpoints.Damaged:
        return
    result = read_result(path.parent)
    if last is None or result.get("status") != "finished" or result.get("rounds") != last["round"]:
        return
    for name, expected in (last["frozen"] | last["trainer"]["model"]).items():
        stored = tensors.get(name)
        if stored is not None and not torch.equal(stored.nan_to_num(), expected.to(stored.dtype).nan_to_num()):
            raise checkpoints.Damaged(f"{path} is damaged ('{name}' differs from the run's last checkpoint).")


def _read_pickled(path: Path) -> dict[str, Tensor]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values, so loading it could run code. "
            "Save the model's state_dict() by itself."
        ) from error
    if isinstance(saved, dict):
        saved = next((saved[key] for key in _WRAPPER_KEYS if isinstance(saved.get(key), dict)), saved)
    if not isinstance(saved, dict) or not all(isinstance(n, str) and isinstance(t, Tensor) for n, t in saved.items()):
        raise InputError(f"{path} holds no state dict, neither bare nor under any of {', '.join(_WRAPPER_KEYS)}.")
    return saved
