"""What all Hugging Face models share: the frozen base, LoRA, and the folders that a run exports."""

import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError, first_line, import_extra
from fl_experiments.models import export
from fl_experiments.models.heads import Head
from fl_experiments.models.loading import labels_of, load_net, quiet_transformers, revision_of
from fl_experiments.records.references import by_reference, digest

log = logging.getLogger(__name__)

LARGEST_RANK = 4096
PROBLEM_TYPES = {
    "class": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


class Backbone(nn.Module):
    """A transformers model, held as `net`. A subclass says what it reads, and chooses its head.

    Args:
        name: A model on the Hugging Face hub, or a folder that holds one.
        lora: The keys under `model.lora`. With a rank, only the adapters and newly initialised tensors train.
        save_base: Whether a run saves the tensors that are still the base model's, or only refers to them.
    """

    auto_class: str
    peft_task: str | None = None
    pretrained = True
    net: Any

    def __init__(self, name: str | None, lora: Mapping[str, Any] | None, save_base: bool) -> None:
        super().__init__()
        if lora and lora["rank"] > LARGEST_RANK:
            raise InputError(f"model.lora.rank must be at most {LARGEST_RANK:,}, not {lora['rank']}. Try 8 or 16.")
        if name is None:
            raise InputError("Set model.name to a model on the Hugging Face hub, or to a folder that holds one.")
        self.name = name
        self.save_base = save_base
        self.lora = dict(lora) if lora and lora["rank"] else None
        self.settings: dict[str, Any] = {}
        """The settings that the base model's config needs, to have this model's head."""
        self.base_digests: dict[str, bytes] = {}
        """Under LoRA or `save_base=False`: the hash of each tensor of the base model, as it was loaded."""

    def load(self, resumed_frozen: Collection[str], head: Head | None = None, **settings: Any) -> None:
        """Load the base model, with `settings` for its config, and add any adapters.

        `resumed_frozen` names the tensors that a resumed run froze at its start. They stay frozen. `head` describes
        a classifier's outputs.
        """
        if head is not None:
            settings |= head.settings()
        self.settings = settings
        try:
            self.net, fresh = load_net(self.auto_class, self.name, dtype=torch.float32, **settings)
        except (OSError, ValueError, ImportError) as error:
            raise self.load_failure(error) from error
        self.revision = revision_of(self.name)
        reordered: set[str] = set()
        if head is not None:
            fresh, reordered = head.adapt(self.net, fresh, labels_of(self.name), self.name)
        if fresh:
            log.info("Not in %s, so newly initialised: %s", self.name, ", ".join(sorted(fresh)))
        tensors = self.net.state_dict(keep_vars=True)
        new_tensors = {id(tensors[key]) for key in fresh if key in tensors}
        from_base = {id(tensor) for key, tensor in tensors.items() if key not in reordered} - new_tensors
        if self.lora:
            self.net = self._with_lora(**self.lora)
            # peft freezes every new head whose name it does not know. Of the others it trains a copy, and keeps the
            # original frozen under `original_module`.
            for key, tensor in self.named_parameters():
                if id(tensor) in new_tensors and ".original_module." not in key and key not in resumed_frozen:
                    tensor.requires_grad_()
        if self.lora or not self.save_base:
            named = self.state_dict(keep_vars=True).items()
            self.base_digests = {key: digest(tensor) for key, tensor in named if id(tensor) in from_base}

    def load_failure(self, error: Exception) -> InputError:
        """The error to raise when transformers fails to load the model."""
        return InputError(f"model.name={self.name} does not load as {self.auto_class}: {first_line(error)}")

    def lora_settings(self, targets: list[str] | None) -> dict[str, Any]:
        """Which layers peft adapts, and which it trains in full."""
        return {"target_modules": targets, "task_type": self.peft_task}

    def _with_lora(self, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> nn.Module:
        peft = import_extra("peft", "lora", "LoRA")
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, **self.lora_settings(targets))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2 by itself
                warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # the export unties what it merges
                return peft.get_peft_model(self.net, config)
        except ValueError as error:
            raise InputError(f"LoRA does not apply: {error} Set model.lora.targets to names of layers.") from error

    def unchanged(self, tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
        """The hashes of those of the model's named tensors that still are the base model's."""
        return {
            name: original
            for name, original in self.base_digests.items()
            if name in tensors and digest(tensors[name]) == original
        }

    @quiet_transformers()
    def export(self, folder: Path) -> None:
        """Write the model and its preprocessing for transformers' Auto classes, with LoRA merged into the weights.

        Raises:
            InputError: The export would not reproduce the model. Nothing is written then.
        """
        with export.exporting(self, Path(folder)) as draft:
            export.save_merged(self.net, draft)
            self.save_preprocessing(draft)
            self._check_export(draft, lambda: load_net(self.auto_class, draft)[0])

    @quiet_transformers()
    def export_adapter(self, folder: Path) -> None:
        """Write the LoRA adapter for peft, with whatever else differs from the base model."""
        if not self.lora:
            raise InputError("This model has no adapter. Train it with model.lora.rank, or call export.")
        import peft

        def reopen() -> Any:
            base, _ = load_net(self.auto_class, self.name, dtype=torch.float32, **self.settings)
            return peft.PeftModel.from_pretrained(base, draft, torch_device="cpu")

        with export.exporting(self, Path(folder)) as draft:
            tensors = self.state_dict()
            unchanged = self.unchanged(tensors)
            changed = {name.removeprefix("net."): tensor for name, tensor in tensors.items() if name not in unchanged}
            self.net.peft_config["default"].revision = self.revision
            export.save_adapter(self.net, draft, changed)
            self.save_preprocessing(draft)
            self._describe_base(draft / export.BASE_FILE)
            self._check_export(draft, reopen)

    def _describe_base(self, file: Path) -> None:
        """Write which base model an adapter belongs to, and how to load it."""
        checksum = hashlib.sha256(b"".join(sorted(set(self.base_digests.values())))).hexdigest()
        base = {"name": self.name, "revision": self.revision, "sha256": checksum, "settings": self.settings}
        file.write_text(json.dumps(base, indent=2) + "\n", encoding="utf-8")

    def _check_export(self, folder: Path, reopen: Callable[[], Any]) -> None:
        dtype = next(self.parameters()).dtype
        export.require_same_logits(lambda: self.compare(reopen().to(dtype), folder))

    def save_preprocessing(self, folder: Path) -> None:
        """Write the tokenizer or the image processor, and any settings for generating text."""
        raise NotImplementedError

    def compare(self, net: Any, folder: Path) -> tuple[Tensor, Tensor]:
        """The logits of this model, and of an exported `net` on the CPU, for a few examples.

        Raises:
            export.ExportMismatch: The preprocessing in the folder is not that of training.
        """
        raise NotImplementedError


def describe_head(model: Backbone, spec: Spec) -> None:
    """Note in the model's config how its logits are to be read."""
    model.net.config.problem_type = PROBLEM_TYPES[spec.target]  # a pipeline picks softmax or sigmoid by it
    model.settings["problem_type"] = PROBLEM_TYPES[spec.target]
    if spec.target_scale:
        model.net.config.update({"target_scale": list(spec.target_scale), "target_shift": list(spec.target_shift)})


def to_save(module: nn.Module, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Any module's named tensors as a run saves them: with `model.save_base=false`, the base model's as hashes."""
    if isinstance(module, Backbone) and not module.save_base:
        return by_reference(tensors, module.unchanged(tensors))
    return tensors


def exports_of(module: nn.Module) -> dict[str, Callable[[Path], None]]:
    """The folders that a finished run writes for other libraries, each with the function that writes it."""
    writers = {"pretrained": getattr(module, "export", None)}  # a user's own model may have this method too
    if isinstance(module, Backbone):
        if not module.save_base:
            del writers["pretrained"]
        if module.lora:
            writers["adapter"] = module.export_adapter
    return {folder: partial(_export_or_warn, write) for folder, write in writers.items() if write}


def _export_or_warn(write: Callable[[Path], None], folder: Path) -> None:
    """A mismatch is only logged, since the run has trained and saved its model by now."""
    try:
        write(folder)
    except export.ExportMismatch as error:
        log.warning("%s", error)
