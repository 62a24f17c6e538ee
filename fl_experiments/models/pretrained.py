"""Hugging Face models that read text, trained in full or through LoRA."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fl_experiments.data.dataset import Spec
from fl_experiments.data.files.text.tokens import tokenize, training_special_tokens
from fl_experiments.data.keys import TokenKeys
from fl_experiments.data.rows import SequenceRows
from fl_experiments.errors import InputError
from fl_experiments.models import text_export
from fl_experiments.models.backbone import Backbone, describe_head
from fl_experiments.models.export import ExportMismatch
from fl_experiments.models.heads import Head
from fl_experiments.models.loading import quiet_transformers
from fl_experiments.models.text_export import CONVERSATION, SHORT_TEXTS

GREEDY = {
    "do_sample": False,
    "return_dict_in_generate": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}
"""These replace the base model's own settings for `generate`, so that all models are scored alike."""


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
    """Whether the model continues a prompt, which the exported tokenizer must then leave without an end token."""
    adds_special_tokens = True
    """Whether training gives a text the begin and end tokens that its tokenizer lacks."""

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
        self.uses_chat_template = spec.encoding.get("form") == "template"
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
        return self.net(**self._inputs(tokens, lengths)).logits

    def _inputs(self, tokens: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        padded = tokens.masked_fill(~real, self.tokenizer.pad_token_id or 0)
        return {"input_ids": padded, "attention_mask": real.long()}

    def save_preprocessing(self, folder: Path) -> None:
        has_token_types = bool(getattr(self.net.config, "type_vocab_size", 0))
        tokenizer = text_export.tokenizer_for_export(
            self.tokenizer,
            self.max_length,
            adds_special_tokens=self.adds_special_tokens and not self.uses_chat_template,  # a template has its own
            continues_text=self.continues_text,
            has_token_types=has_token_types,
        )
        tokenizer.save_pretrained(folder)

    def compare(self, net: Any, folder: Path) -> tuple[Tensor, Tensor]:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if self.uses_chat_template:
            return self._compare_on_a_conversation(net, tokenizer)
        return self._compare_on_texts(net, tokenizer)

    def _compare_on_a_conversation(self, net: Any, tokenizer: Any) -> tuple[Tensor, Tensor]:
        from jinja2 import TemplateError

        device = next(self.parameters()).device

        def encode(tokenizer: Any) -> Tensor:
            try:
                text = tokenizer.apply_chat_template(CONVERSATION, tokenize=False)
            except TemplateError:  # it may insist on a system message, say
                text = SHORT_TEXTS[0]
            return tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"][:, : self.max_length]

        ours = encode(self.tokenizer)
        theirs = encode(tokenizer)
        if tokenizer.chat_template != self.tokenizer.chat_template or not torch.equal(ours, theirs):
            raise ExportMismatch("its chat template does not give the tokens of training")
        expected = self(ours.to(device), torch.tensor([ours.shape[1]], device=device))
        return expected.cpu(), net(input_ids=theirs).logits

    def _compare_on_texts(self, net: Any, tokenizer: Any) -> tuple[Tensor, Tensor]:
        device = next(self.parameters()).device
        texts = [*SHORT_TEXTS, "to be or not " * min(self.max_length, 10_000)]  # the last is too long, and gets cut
        lengths, ids, _ = tokenize(texts, self.tokenizer_name, None, self.max_length, quiet=True)
        # A prompt has no end token. No earlier logit depends on that token, so the rest can be compared.
        compared = lengths
        if self.continues_text:
            _, end_tokens = training_special_tokens(self.tokenizer)
            compared = lengths - len(end_tokens)
        for trained, count, text in zip(ids.split(lengths.tolist()), compared, texts, strict=True):
            exported = tokenizer(text, truncation=True)["input_ids"]
            if self.continues_text:
                exported = exported[:count]
            if exported != trained[:count].tolist():
                raise ExportMismatch(
                    "its tokenizer does not add the special tokens of training, or cuts a long text elsewhere"
                )

        batch = SequenceRows(lengths, {"x": ids}).take(np.arange(len(SHORT_TEXTS)))
        expected = self(batch["x"].to(device), batch["length"].to(device)).cpu()
        logits = net(**tokenizer(SHORT_TEXTS, padding=True, truncation=True, return_tensors="pt")).logits
        if expected.dim() == 3:  # logits for each token, of which those of padding mean nothing
            return _without_padding(expected, compared), _without_padding(logits, compared)
        return expected, logits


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
        if spec.vocabulary and spec.labels_per_step:
            raise InputError("This data has a label for each word, not for each text. Use model=hf_token_classifier.")
        if not spec.vocabulary or spec.target == "tokens":
            raise InputError("model=hf_classifier needs labelled text. Use data=text, and set data.label.")
        super().__init__(spec, name, lora, resumed_frozen, save_base, Head.for_data(spec, head))
        describe_head(self, spec)


class TokenClassifier(Pretrained):
    """Gives batch × time × outputs logits. Those at a word's first token are the word's."""

    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"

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
        if not spec.vocabulary or not spec.labels_per_step:
            raise InputError(
                "model=hf_token_classifier needs a label for each word. Use data=text, and name columns of lists in "
                "data.text and data.label or, for a file with a word on each line, set data.conll=true."
            )
        super().__init__(spec, name, lora, resumed_frozen, save_base, Head.for_data(spec, head))


class TextGenerator(Pretrained):
    """A model that generates text."""

    @property
    def ignores_padding(self) -> bool:
        """Whether prompts of several lengths may share a batch. Padding on the left shifts positions, unless told."""
        net = self.net.get_base_model() if self.lora else self.net
        return not self.continues_text or "position_ids" in inspect.signature(net.forward).parameters

    def most_new_tokens(self, prompt_length: int, limit: int) -> int:
        """How many tokens the model has positions for after a prompt of this length, up to `limit`."""
        positions = getattr(self.net.config, "max_position_embeddings", None)
        if not positions:
            return limit
        used = prompt_length if self.continues_text else 1  # a decoder of its own has only the start token
        return min(limit, positions - used)

    @quiet_transformers()
    def generate_greedily(self, prompts: Sequence[list[int]], limit: int) -> list[list[int]]:
        """The tokens that follow each prompt, up to the first stop token and without it, and at most `limit`."""
        device = next(self.parameters()).device
        side = "left" if self.continues_text else "right"
        pad = self.tokenizer.pad_token_id or 0
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=pad, padding_side=side).to(device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side).to(device)
        output = self.net.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limit, pad_token_id=pad, **GREEDY)
        first_new = ids.shape[1] if self.continues_text else 1
        stops = self._stop_tokens()
        return [list(takewhile(lambda token: token not in stops, row)) for row in output[:, first_new:].tolist()]

    def _stop_tokens(self) -> list[int]:
        tokens = self.net.generation_config.eos_token_id
        if tokens is None:
            return []
        return [tokens] if isinstance(tokens, int) else list(tokens)

    def _stop_at(self, tokens: list[int]) -> None:
        """Let generation end at these tokens too. A base model's config often lacks a chat template's end token."""
        known = self._stop_tokens()
        if missing := [token for token in tokens if token not in known]:
            self.net.generation_config.eos_token_id = missing + known

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.net.generation_config.to_json_file(folder / "generation_config.json")  # peft writes none for an adapter


class CausalLm(TextGenerator):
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
        if self._is_bidirectional():
            raise InputError(f"{name} reads in both directions, so it would see its targets. Use model=hf_masked_lm.")
        self._stop_at(text_export.stop_tokens(self.tokenizer, spec.encoding))

    @torch.no_grad()
    @quiet_transformers()
    def _is_bidirectional(self) -> bool:
        """Whether the first token's logits depend on the second token."""
        logits = self.net.eval()(input_ids=torch.tensor([[5, 6], [5, 7]])).logits
        first, second = logits[:, 0]
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-6)


class Seq2Seq(TextGenerator):
    """Its encoder reads a prompt. Its decoder gives batch × time × vocabulary logits of the response's tokens."""

    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    adds_special_tokens = False

    def __init__(
        self,
        spec: Spec,
        name: str | None,
        lora: Mapping[str, Any] | None,
        resumed_frozen: Collection[str] = (),
        *,
        save_base: bool,
    ) -> None:
        if not spec.encoding.get("seq2seq"):
            further_fix = ", and set data.seq2seq=true" if "conversation" in spec.encoding else ""
            raise InputError(
                "model=hf_seq2seq needs prompts and responses as two sequences. Use data=text, with data.prompt and "
                f"data.response or with data.messages{further_fix}."
            )
        super().__init__(spec, name, lora, resumed_frozen, save_base)
        generation = self.net.generation_config
        start = generation.decoder_start_token_id
        self.start = generation.bos_token_id if start is None else start  # as `generate` chooses it
        if self.start is None:
            raise InputError(f"{name} names no token to start a response with. Give its config decoder_start_token_id.")
        self._stop_at(spec.encoding["stop_marks"])

    def forward(self, tokens: Tensor, lengths: Tensor, responses: Tensor) -> Tensor:  # type: ignore[override]
        """The logits of each token of the batch × time `responses`, given the prompt and the tokens before it."""
        inputs = self._inputs(tokens, lengths)
        return self.net(**inputs, decoder_input_ids=self._decoder_inputs(responses), use_cache=False).logits

    def _decoder_inputs(self, responses: Tensor) -> Tensor:
        """The responses one step later, after the start token."""
        return torch.cat([torch.full_like(responses[:, :1], self.start), responses[:, :-1]], 1)

    def compare(self, net: Any, folder: Path) -> tuple[Tensor, Tensor]:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        device = next(self.parameters()).device
        rows = self.tokenizer(SHORT_TEXTS, truncation=True, max_length=self.max_length)["input_ids"]
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        lengths = torch.tensor([len(row) for row in rows], device=device)
        expected = self(ids.to(device), lengths, ids.to(device))
        inputs = tokenizer(SHORT_TEXTS, padding=True, truncation=True, return_tensors="pt")
        return expected.cpu(), net(**inputs, decoder_input_ids=self._decoder_inputs(ids)).logits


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


def _without_padding(logits: Tensor, lengths: Iterable[int]) -> Tensor:
    """The first `lengths` steps of each row of batch × time × outputs, end to end."""
    return torch.cat([row[:length] for row, length in zip(logits, lengths, strict=False)])


def _require_text(spec: Spec, model: str) -> None:
    if spec.encoding.get("seq2seq"):
        raise InputError(f"model={model} has no encoder and decoder. Use model=hf_seq2seq, or remove data.seq2seq.")
    if spec.target != "tokens":
        raise InputError(f"model={model} needs text without labels. Use data=text, and leave data.label unset.")
