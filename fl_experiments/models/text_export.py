"""The tokenizer that is exported with a model, where its texts stop, and the texts on which the export is checked."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.data.files.text.chat_templates import TemplateRefusal
from fl_experiments.data.files.text.chat_tokens import by_tokenizer
from fl_experiments.data.files.text.conversations import Message
from fl_experiments.data.files.text.tokens import marks_of, most_tokens, own_marks, tokenize
from fl_experiments.data.rows import SequenceRows
from fl_experiments.models.export import Differs

if TYPE_CHECKING:
    from fl_experiments.models.pretrained import Pretrained

SHORT_TEXTS = ["a b c d e f, and that is the question.", "to be"]
CONVERSATION = [{"role": "user", "content": SHORT_TEXTS[1]}, {"role": "assistant", "content": SHORT_TEXTS[0]}]


def stop_marks(tokenizer: Any, encoding: Mapping[str, Any]) -> list[int]:
    """The ids with which training ends a text or a response."""
    if encoding.get("form") != "template":
        return marks_of(tokenizer)[1][:1]
    if "stop_marks" in encoding:
        return encoding["stop_marks"]
    messages = [Message(**each, is_response=each["role"] == "assistant") for each in CONVERSATION]
    try:  # the run is from a release that did not record them
        return list(next(by_tokenizer([messages], "template", tokenizer, whole_turns=False)).stop_marks)
    except TemplateRefusal:
        return []


def as_in_training(model: "Pretrained") -> Any:
    """A copy of the tokenizer that marks, cuts and pads texts as training did."""
    tokenizer = copy.deepcopy(model.tokenizer)
    before, after = own_marks(tokenizer) if model.by_template else marks_of(tokenizer)  # a template has its own
    if model.continues_text:
        after = own_marks(tokenizer)[1]
    if (before, after) != own_marks(tokenizer) and tokenizer.is_fast:
        tokenizer = _with_marks(tokenizer, before, after)
    limit = most_tokens(model.tokenizer)
    settings = {"model_max_length": min(model.max_length, limit), "padding_side": "right", "truncation_side": "right"}
    # Training gives no token types, which a model with an embedding for them takes as all 0.
    types = tokenizer("a").get("token_type_ids", [])
    if any(types) or not getattr(model.net.config, "type_vocab_size", 0):
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    vars(tokenizer).update(settings)
    tokenizer.init_kwargs.update(settings, base_max_length=limit)  # these are the settings that get saved
    return tokenizer


def _with_marks(tokenizer: Any, before: list[int], after: list[int]) -> Any:
    """The tokenizer in transformers' generic class, because a model's own class may set its marks anew on loading."""
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    opening, closing = ([f"mark{token}" for token in side] for side in (before, after))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *closing, "$B", *closing],
        special_tokens=[
            {"id": f"mark{token}", "ids": [token], "tokens": [tokenizer.convert_ids_to_tokens(token)]}
            for token in {*before, *after}
        ],
    )
    kept = ("chat_template", "clean_up_tokenization_spaces", "extra_special_tokens", "split_special_tokens")
    settings = tokenizer.special_tokens_map | {name: getattr(tokenizer, name) for name in kept}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **settings)


def compare(model: "Pretrained", net: Any, folder: Path) -> tuple[Tensor, Tensor]:
    """The logits of the model, and of `net` with the tokenizer in the folder. Raises Differs if the tokens differ."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return (_on_a_conversation if model.by_template else _on_texts)(model, net, tokenizer)


def _on_a_conversation(model: "Pretrained", net: Any, tokenizer: Any) -> tuple[Tensor, Tensor]:
    from jinja2 import TemplateError

    device = next(model.parameters()).device

    def ids_by(tokenizer: Any) -> Tensor:
        try:
            text = tokenizer.apply_chat_template(CONVERSATION, tokenize=False)
        except TemplateError:  # it may insist on a system message, say
            text = SHORT_TEXTS[0]
        return tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"][:, : model.max_length]

    ours, theirs = ids_by(model.tokenizer), ids_by(tokenizer)
    if tokenizer.chat_template != model.tokenizer.chat_template or not torch.equal(ours, theirs):
        raise Differs("its chat template does not give the tokens of training")
    return model(ours.to(device), torch.tensor([ours.shape[1]], device=device)).cpu(), net(input_ids=theirs).logits


def _on_texts(model: "Pretrained", net: Any, tokenizer: Any) -> tuple[Tensor, Tensor]:
    device = next(model.parameters()).device
    texts = [*SHORT_TEXTS, "to be or not " * min(model.max_length, 10_000)]  # the last is too long, and gets cut
    lengths, ids, _ = tokenize(texts, model.tokenizer_name, None, model.max_length, quiet=True)
    # A prompt has no end mark. No earlier logit depends on that mark, so the rest can be compared.
    compared = lengths - (len(marks_of(model.tokenizer)[1]) if model.continues_text else 0)
    for trained, count, text in zip(ids.split(lengths.tolist()), compared, texts, strict=True):
        found = tokenizer(text, truncation=True)["input_ids"]
        if (found[:count] if model.continues_text else found) != trained[:count].tolist():
            raise Differs(
                "its tokenizer does not add the begin and end marks of training, or cuts a long text elsewhere"
            )

    batch = SequenceRows(lengths, {"x": ids}).take(np.arange(len(SHORT_TEXTS)))
    expected = model(batch["x"].to(device), batch["length"].to(device)).cpu()
    logits = net(**tokenizer(SHORT_TEXTS, padding=True, truncation=True, return_tensors="pt")).logits
    if expected.dim() == 3:  # logits for each token, of which those of padding mean nothing
        expected, logits = (
            torch.cat([row[:count] for row, count in zip(each, compared, strict=False)]) for each in (expected, logits)
        )
    return expected, logits
