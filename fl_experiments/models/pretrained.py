"""Hugging Face models, trained in full or through LoRA."""

import logging
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.data.keys import TokenKeys
from fl_experiments.errors import InputError, import_extra
from fl_experiments.models.export import export_pretrained
from fl_experiments.models.loading import load_net, quiet_transformers

log = logging.getLogger(__name__)

LARGEST_RANK = 4096
PROBLEM_TYPES = {
    "class": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


class Pretrained(nn.Module):
    """A transformers model that reads batch × time tokens. The subclasses choose its head.

    Args:
        spec: Describes the data, and names its tokenizer.
        name: A model on the Hugging Face hub, or a folder that holds one.
        lora: The keys under `model.lora`. With a rank, only the adapters and newly initialised tensors train.
        resumed_frozen: The tensors that a resumed run froze at its start. They stay frozen.
        **config: Settings for the model's transformers config.
    """

    batch_first = True
    auto_class: str
    peft_task: str | None = None
    continues_text = False
    """Whether the model writes on from a prompt, which the exported tokenizer must then leave without an end mark."""

    def __init__(
        self,
        spec: Spec,
        name: str | None,
        lora: Mapping[str, Any] | None = None,
        resumed_frozen: Collection[str] = (),
        **config: Any,
    ) -> None:
        if lora and lora["rank"] > LARGEST_RANK:
            raise InputError(f"model.lora.rank must be at most {LARGEST_RANK:,}, not {lora['rank']}. Try 8 or 16.")
        import transformers

        super().__init__()
        if name is None:
            raise InputError("Set model.name to a model on the Hugging Face hub, or to a folder that holds one.")
        if spec.encoding.get("tokenizer") in ("characters", "words"):
            raise InputError(f"{name} needs its own tokenizer. Remove data.tokenizer.")
        self.tokenizer_name = spec.encoding.get("tokenizer", name)
        self.max_length = spec.encoding.get("max_length", TokenKeys.max_length)
        try:
            with quiet_transformers():
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.tokenizer_name, trust_remote_code=False
                )
            self.net, fresh = load_net(self.auto_class, name, dtype=torch.float32, **config)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"model.name={name} does not load as {self.auto_class}: {reason}") from error
        if fresh:
            log.info("Not in %s, so newly initialised: %s", name, ", ".join(sorted(fresh)))
        if self.tokenizer.pad_token is None:  # GPT-2 has none, and the attention mask hides padding anyway
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.net.config.pad_token_id = self.tokenizer.pad_token_id
        if lora and lora["rank"]:
            new_tensors = {id(tensor) for key, tensor in self.net.named_parameters() if key in fresh}
            self.net = self._with_lora(**lora)
            # peft freezes all but the heads that it knows by name. Of those it trains a copy, beside `original_module`.
            for key, tensor in self.named_parameters():
                if id(tensor) in new_tensors and ".original_module." not in key and key not in resumed_frozen:
                    tensor.requires_grad_()

    def _with_lora(self, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> nn.Module:
        peft = import_extra("peft", "lora", "LoRA")
        config = peft.LoraConfig(
            r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets, task_type=self.peft_task
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2 by itself
                warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # the export unties what it merges
                return peft.get_peft_model(self.net, config)
        except ValueError as error:
            raise InputError(f"LoRA does not apply: {error} Set model.lora.targets to names of layers.") from error

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """The logits for batch × time tokens, of which each row's first `lengths` are real."""
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        padded = tokens.masked_fill(~real, self.tokenizer.pad_token_id or 0)
        return self.net(input_ids=padded, attention_mask=real.long()).logits

    @quiet_transformers()
    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer for transformers' Auto classes, with LoRA merged into the weights."""
        export_pretrained(self, folder)


class Classifier(Pretrained):
    """Gives batch × outputs logits, or standardised values for regression."""

    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        lora: Mapping[str, Any] | None = None,
        resumed_frozen: Collection[str] = (),
    ) -> None:
        if not spec.vocabulary or spec.target == "tokens":
            raise InputError("model=hf_classifier needs labelled text. Use data=text, and set data.label.")
        labels = dict(enumerate(spec.names or map(str, range(spec.outputs))))
        numbers = {label: number for number, label in labels.items()}
        super().__init__(
            spec, name, lora, resumed_frozen, id2label=labels, label2id=numbers, ignore_mismatched_sizes=True
        )
        self.net.config.problem_type = PROBLEM_TYPES[spec.target]  # a pipeline picks softmax or sigmoid by it
        if spec.target_scale:
            self.net.config.update({"target_scale": list(spec.target_scale), "target_shift": list(spec.target_shift)})


class CausalLm(Pretrained):
    """Gives batch × time × vocabulary logits of the next token."""

    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    continues_text = True

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        lora: Mapping[str, Any] | None = None,
        resumed_frozen: Collection[str] = (),
    ) -> None:
        _require_text(spec, "hf_causal_lm")
        super().__init__(spec, name, lora, resumed_frozen)
        if self._sees_ahead():
            raise InputError(f"{name} reads in both directions, so it would see its targets. Use model=hf_masked_lm.")

    @torch.no_grad()
    @quiet_transformers()
    def _sees_ahead(self) -> bool:
        first, second = self.net.eval()(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-6)


class MaskedLm(Pretrained):
    """Gives batch × time × vocabulary logits of the token in each place, for the task to score at masked places."""

    auto_class = "AutoModelForMaskedLM"

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        lora: Mapping[str, Any] | None = None,
        mask_probability: float = 0.15,
        resumed_frozen: Collection[str] = (),
    ) -> None:
        _require_text(spec, "hf_masked_lm")
        super().__init__(spec, name, lora, resumed_frozen)
        if self.tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of {name} has no mask token. Use model=hf_causal_lm.")
        self.mask_token = self.tokenizer.mask_token_id
        self.mask_probability = mask_probability


def _require_text(spec: Spec, model: str) -> None:
    if spec.target != "tokens":
        raise InputError(f"model={model} needs text without labels. Use data=text, and leave data.label unset.")
