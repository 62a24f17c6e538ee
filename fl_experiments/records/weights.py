"""Reads saved weights, ours or other trainers', into an existing model."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints

MODEL = "model.safetensors"


def load_weights(module: nn.Module, path: str | Path) -> None:
    """Copy into the module's own tensors, so that an optimizer that holds them keeps training them."""
    path = Path(path).expanduser()
    saved, own = _read(path / MODEL if path.is_dir() else path), module.state_dict(keep_vars=True)
    if saved.keys().isdisjoint(own):
        saved = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    given = {id(own[name]) for name in saved if name in own}  # a tied tensor needs one of its names only
    faults = [f"'{name}' is missing" for name, tensor in own.items() if id(tensor) not in given]
    for name, tensor in saved.items():
        if name not in own:
            faults.append(f"the model has no '{name}'")
        elif tensor.shape != own[name].shape:
            faults.append(f"'{name}' has the shape {list(tensor.shape)}, not {list(own[name].shape)}")
    if faults:
        more = f", and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise InputError(
            f"{path} does not fit the model: {'; '.join(faults[:4])}{more}. Use the model that it was saved from."
        )
    module.load_state_dict(saved, strict=False)


def saved_optimizer(path: Path) -> Mapping[str, Any]:
    """The state of the persistent optimizer in a checkpoint, or in a run's latest."""
    file = path / checkpoints.LATEST if path.is_dir() else path
    if file.suffix != ".safetensors" or not file.exists() or not checkpoints.is_checkpoint(file):
        raise InputError(
            f"{path} holds no optimizer state. Name a run's folder or checkpoint, or remove init_optimizer."
        )
    return checkpoints.read(file)


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Name a run's folder, a checkpoint or a saved state dict.")
    try:
        if path.suffix != ".safetensors":
            saved = torch.load(path, map_location="cpu", weights_only=True)
        elif checkpoints.is_checkpoint(path):
            saved = checkpoints.read_frozen(path.absolute().parents[1]) | checkpoints.read(path)["trainer"]["model"]
        else:
            saved = safetensors.torch.load_file(path)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values, so loading it could run code. "
            "Save the model's state_dict() by itself."
        ) from error
    if isinstance(saved, dict):
        saved = next(
            (saved[name] for name in ("model", "model_state_dict") if isinstance(saved.get(name), dict)), saved
        )
    if not isinstance(saved, dict) or not all(isinstance(tensor, Tensor) for tensor in saved.values()):
        raise InputError(
            f"{path} holds no state dict: neither a bare one, nor one under 'model' or 'model_state_dict'."
        )
    return saved
