"""Hugging Face models, trained in full or through LoRA."""

import copy
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError, import_extra

log = logging.getLogger(__name__)


class Pretrained(nn.Module):
    """A transformers model that reads batch × time tokens. The subclasses choose its head."""

    batch_first = True
    auto_class: str
    peft_task: str | None = None

    def __init__(self, spec: Spec, name: str | None, lora: Mapping[str, Any] | None = None, **config: Any) -> None:
        import transformers

        super().__init__()
        if name is None:
            raise InputError("Set model.name to a model on the Hugging Face hub, or to a folder that holds one.")
        if spec.encoding.get("tokenizer") in ("characters", "words"):
            raise InputError(f"{name} needs its own tokenizer. Remove data.tokenizer.")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                spec.encoding.get("tokenizer", name), trust_remote_code=False
            )
            self.net, loading = getattr(transformers, self.auto_class).from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **config
            )
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"model.name={name} does not load as {self.auto_class}: {reason}") from error
        fresh = {*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}
        if fresh:
            log.info("Not in %s, so newly initialised: %s", name, ", ".join(sorted(fresh)))
        if self.tokenizer.pad_token is None:  # GPT-2 has none; the attention mask hides it anyway
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.net.config.pad_token_id = self.tokenizer.pad_token_id
        if lora and lora["rank"]:
            self.net = self._with_lora(**lora)

    def _with_lora(self, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> nn.Module:
        peft = import_extra("peft", "lora", "LoRA")
        config = peft.LoraConfig(
            r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets, task_type=self.peft_task
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2 by itself
                return peft.get_peft_model(self.net, config)
        except ValueError as error:
            raise InputError(f"LoRA does not apply: {error} Set model.lora.targets to names of layers.") from error

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        padded = tokens.masked_fill(~real, self.tokenizer.pad_token_id or 0)
        return self.net(input_ids=padded, attention_mask=real.long()).logits

    def export(self, folder: Path) -> None:
        """Write what `from_pretrained` opens. LoRA is merged into the weights."""
        net = copy.deepcopy(self.net).merge_and_unload() if hasattr(self.net, "merge_and_unload") else self.net
        net.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class Classifier(Pretrained):
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"

    def __init__(self, spec: Spec, name: str | None = None, lora: Mapping[str, Any] | None = None) -> None:
        if not spec.vocabulary or spec.target == "tokens":
            raise InputError("model=hf_classifier needs labelled text. Use data=text, and set data.label.")
        labels = dict(enumerate(spec.names or map(str, range(spec.outputs))))
        numbers = {label: number for number, label in labels.items()}
        super().__init__(spec, name, lora, id2label=labels, label2id=numbers, ignore_mismatched_sizes=True)


class CausalLm(Pretrained):
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"

    def __init__(self, spec: Spec, name: str | None = None, lora: Mapping[str, Any] | None = None) -> None:
        _require_text(spec, "hf_causal_lm")
        super().__init__(spec, name, lora)
        if self._sees_ahead():
            raise InputError(f"{name} reads in both directions, so it would see its targets. Use model=hf_masked_lm.")

    @torch.no_grad()
    def _sees_ahead(self) -> bool:
        first, second = self.net.eval()(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-6)


class MaskedLm(Pretrained):
    auto_class = "AutoModelForMaskedLM"

    def __init__(
        self, spec: Spec, name: str | None = None, lora: Mapping[str, Any] | None = None, mask_probability: float = 0.15
    ) -> None:
        _require_text(spec, "hf_masked_lm")
        super().__init__(spec, name, lora)
        if self.tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of {name} has no mask token. Use model=hf_causal_lm.")
        self.mask_token = self.tokenizer.mask_token_id
        self.mask_probability = mask_probability


def _require_text(spec: Spec, model: str) -> None:
    if spec.target != "tokens":
        raise InputError(f"model={model} needs text without labels. Use data=text, and leave data.label unset.")
