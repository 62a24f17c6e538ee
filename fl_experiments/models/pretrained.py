"""Hugging Face models that read text, trained in full or through LoRA."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fl_experiments.data.dataset import Spec
from fl_experiments.data.keys import TokenKeys
from fl_experiments.errors import InputError
from fl_experiments.models import text_export
from fl_experiments.models.backbone import Backbone, describe_head
from fl_experiments.models.heads import Head
from fl_experiments.models.loading import quiet_transformers


class Pretrained(Backbone):
    """A transformers model that reads batch × time tokens. The subclasses choose its head.

    Args:
        spec: Describes the data, and names its tokenizer.
        name: A model on the Hugging Face hub, or a folder that holds one.
        lora: The keys under `model.lora`. With a rank, only the adapters and newly initialised tensors train.
        resumed_frozen: The tensors that a resumed run froze at its start. They stay frozen.
        save_base: Whether a run saves the tensors that are still the base model's, or only refers to them.
        head: A classifier's outputs.
    """

    batch_first = True
    continues_text = False
    """Whether the model writes on from a prompt, which the exported tokenizer must then leave without an end mark."""

    def __init__(
        self,
        spec: Spec,
        name: str | None,
        lora: Mapping[str, Any] | None,
        resumed_frozen: Collection[str],
        save_base: bool,
        head: Head | None = None,
    ) -> None:
        super().__init__(name, lora, save_base)
        import transformers

        if spec.encoding.get("tokenizer") in ("characters", "words"):
            raise InputError(f"{name} needs its own tokenizer. Remove data.tokenizer.")
        self.tokenizer_name: str = spec.encoding.get("tokenizer", self.name)
        self.max_length = spec.encoding.get("max_length", TokenKeys.max_length)
        self.by_template = spec.encoding.get("form") == "template"
        try:
            with quiet_transformers():
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.tokenizer_name, trust_remote_code=False
                )
        except (OSError, ValueError) as error:
            raise self.load_failure(error) from error
        if self.tokenizer.pad_token is None:  # GPT-2 has none, and the attention mask hides padding anyway
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.load(resumed_frozen, head)
        self.net.config.pad_token_id = self.tokenizer.pad_token_id
        self.settings["pad_token_id"] = self.tokenizer.pad_token_id

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """The logits for batch × time tokens, of which each row's first `lengths` are real."""
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        padded = tokens.masked_fill(~real, self.tokenizer.pad_token_id or 0)
        return self.net(input_ids=padded, attention_mask=real.long()).logits

    def save_preprocessing(self, folder: Path) -> None:
        text_export.as_in_training(self).save_pretrained(folder)

    def compare(self, net: Any, folder: Path) -> tuple[Tensor, Tensor]:
        return text_export.compare(self, net, folder)


class Classifier(Pretrained):
    """Gives batch × outputs logits, or standardised values for regression. `head` is a choice of `Head`."""

    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"

    def __init__(
        self,
        spec: Spec,
        name: str | None,
        lora: Mapping[str, Any] | None,
        resumed_frozen: Collection[str] = (),
        *,
        save_base: bool,
        head: str,
    ) -> None:
        if not spec.vocabulary or spec.target == "tokens":
            raise InputError("model=hf_classifier needs labelled text. Use data=text, and set data.label.")
        super().__init__(spec, name, lora, resumed_frozen, save_base, Head.of(spec, head))
        describe_head(self, spec)


class CausalLm(Pretrained):
    """Gives batch × time × vocabulary logits of the next token."""

    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    continues_text = True

    def __init__(
        self,
        spec: Spec,
        name: str | None,
        lora: Mapping[str, Any] | None,
        resumed_frozen: Collection[str] = (),
        *,
        save_base: bool,
    ) -> None:
        _require_text(spec, "hf_causal_lm")
        super().__init__(spec, name, lora, resumed_frozen, save_base)
        if self._sees_ahead():
            raise InputError(f"{name} reads in both directions, so it would see its targets. Use model=hf_masked_lm.")
        self._stop_at(text_export.stop_marks(self.tokenizer, spec.encoding))

    def _stop_at(self, marks: list[int]) -> None:
        """Let generation end at these tokens too. A base model's config often lacks the mark of a chat template."""
        generation = self.net.generation_config
        own = generation.eos_token_id
        known = [] if own is None else [own] if isinstance(own, int) else list(own)
        if missing := [mark for mark in marks if mark not in known]:
            generation.eos_token_id = missing + known

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.net.generation_config.to_json_file(folder / "generation_config.json")  # peft writes none for an adapter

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
        name: str | None,
        lora: Mapping[str, Any] | None,
        mask_probability: float,
        resumed_frozen: Collection[str] = (),
        *,
        save_base: bool,
    ) -> None:
        _require_text(spec, "hf_masked_lm")
        super().__init__(spec, name, lora, resumed_frozen, save_base)
        if self.tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of {name} has no mask token. Use model=hf_causal_lm.")
        self.mask_token = self.tokenizer.mask_token_id
        self.mask_probability = mask_probability


def _require_text(spec: Spec, model: str) -> None:
    if spec.target != "tokens":
        raise InputError(f"model={model} needs text without labels. Use data=text, and leave data.label unset.")
