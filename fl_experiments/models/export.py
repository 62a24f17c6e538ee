"""Writes a trained Hugging Face model so that transformers or peft reproduce it, and only if they do."""

import copy
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fl_experiments.errors import InputError, as_one_line
from fl_experiments.models.accelerated import without_cudnn

TOLERANCE = 1e-3
"""How far an export's logits may be off, as a share of the largest. Merging adapters changes the rounding."""
BASE_FILE = "base.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


class ExportMismatch(InputError):
    """An export does not reproduce the trained model. The text says how."""


def save_merged(net: Any, folder: Path) -> None:
    """Write the whole model for transformers, with any LoRA adapters added to its weights."""
    _merged(net).save_pretrained(folder)


def save_adapter(net: Any, folder: Path, changed: Mapping[str, Tensor]) -> None:
    """Write the adapter in peft's format. `changed` has the net's tensors that are not the base model's."""
    net.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a model card with nothing filled in
    file = folder / ADAPTER_WEIGHTS
    tensors = _beyond_the_adapter(changed) | safetensors.torch.load(file.read_bytes())
    file.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def _beyond_the_adapter(changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the changed tensors that peft loads but does not save, such as a new pooler's."""
    return {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in changed.items()
        if not any(part in name for part in (".lora_", ".modules_to_save.", ".original_module."))
    }


@contextmanager
def exporting(model: nn.Module, destination: Path) -> Iterator[Path]:
    """Put the model in eval mode, and give the folder to write to. It reaches `destination` unless an error occurs."""
    was_training = model.training
    try:
        # Loading a model draws random numbers, and cuDNN rounds more than the check allows.
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            without_cudnn(),
            warnings.catch_warnings(),
            _draft_of(destination) as folder,
        ):
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
            model.eval()
            yield folder
    finally:
        model.train(was_training)


@contextmanager
def _draft_of(destination: Path) -> Iterator[Path]:
    """A folder whose files go to the destination at the end, so that a faulty export is never there to be used."""
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=destination) as draft:
            yield Path(draft)
            for file in Path(draft).iterdir():
                if file.is_dir():  # such as a tokenizer's further chat templates
                    shutil.copytree(file, destination / file.name, dirs_exist_ok=True)
                else:
                    file.replace(destination / file.name)
    except ExportMismatch as error:
        raise ExportMismatch(
            f"{destination} is not written, since it would not reproduce the trained model: {error}. "
            "Use predict or load_model on the run's folder."
        ) from error
    finally:
        if not any(destination.iterdir()):
            destination.rmdir()


def require_same_logits(compare: Callable[[], tuple[Tensor, Tensor]]) -> None:
    """Raise ExportMismatch unless `compare` opens the export, and gives equal logits for it and the model."""
    try:
        expected, logits = compare()
    except ExportMismatch:
        raise
    except (OSError, ValueError, RuntimeError, InputError) as error:
        raise ExportMismatch(f"it does not open ({as_one_line(error)[:200]})") from error
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    if not torch.allclose(logits.to(expected), expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True):
        gap = (logits - expected).abs().max().item()
        raise ExportMismatch(f"its logits differ by up to {gap:.3g}")


def _merged(net: Any) -> Any:
    """The plain transformers model, with any LoRA adapters added to a copy of its weights on the CPU."""
    if not hasattr(net, "merge_and_unload"):
        return net
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(tensor) for _, tensor in net.named_parameters(remove_duplicate=False))
    lora_layers = [layer for layer in net.modules() if isinstance(layer, LoraLayer)]
    adapted = {id(tensor) for layer in lora_layers for tensor in layer.parameters()}
    # A GPU may have no room for a second model. On the CPU, only the tensors that merging changes need a copy.
    on_cpu = {id(buffer): buffer.cpu() for buffer in net.buffers()}
    for tensor in net.parameters():
        values = tensor.detach().to("cpu", copy=id(tensor) in adapted)
        on_cpu[id(tensor)] = nn.Parameter(values, tensor.requires_grad)
    net = copy.deepcopy(net, on_cpu)
    if any(uses[tensor] > 1 for tensor in adapted):
        _untie(net)  # or the output layer's adapter would change the embedding too, and the other way round
    return net.merge_and_unload()


def _untie(net: nn.Module) -> None:
    """Give each layer its own copy of a tensor that several share, and keep loading from tying them again."""
    seen = set()
    for layer in net.modules():
        for name, tensor in list(layer.named_parameters(recurse=False)):
            if tensor in seen:
                setattr(layer, name, nn.Parameter(tensor.clone()))
            seen.add(tensor)
        config: Any = getattr(layer, "config", None)
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
