"""The tokenizer that is exported with a model, where its texts stop, and the texts on which the export is checked."""

import copy
from collections.abc import Mapping
from typing import Any

from fl_experiments.data.files.text.chat_templates import TemplateRefusal
from fl_experiments.data.files.text.chat_tokens import by_tokenizer
from fl_experiments.data.files.text.conversations import ChatMessage
from fl_experiments.data.files.text.tokens import default_special_tokens, most_tokens, training_special_tokens

SHORT_TEXTS = ["a b c d e f, and that is the question.", "to be"]
CONVERSATION = [{"role": "user", "content": SHORT_TEXTS[1]}, {"role": "assistant", "content": SHORT_TEXTS[0]}]


def stop_tokens(tokenizer: Any, encoding: Mapping[str, Any]) -> list[int]:
    """The ids of the tokens with which training ends a text or a response."""
    if encoding.get("form") != "template":
        return training_special_tokens(tokenizer)[1][:1]
    if "stop_marks" in encoding:
        return encoding["stop_marks"]
    messages = [ChatMessage(**turn, is_response=turn["role"] == "assistant") for turn in CONVERSATION]
    try:  # the run is from a release that did not record them
        return list(next(by_tokenizer([messages], "template", tokenizer, whole_turns=False)).stop_marks)
    except TemplateRefusal:
        return []


def tokenizer_for_export(
    original: Any, max_length: int, *, adds_special_tokens: bool, continues_text: bool, has_token_types: bool
) -> Any:
    """A copy of the tokenizer that adds special tokens, truncates and pads as training did.

    Args:
        original: The tokenizer that the model was trained with.
        max_length: The most tokens of a text in training.
        adds_special_tokens: Whether training gave a text the begin and end tokens that the tokenizer does not add.
        continues_text: Whether the model continues a prompt, which must then get no such end token.
        has_token_types: Whether the model has an embedding for token types.
    """
    tokenizer = copy.deepcopy(original)
    default = default_special_tokens(tokenizer)
    before, after = training_special_tokens(tokenizer) if adds_special_tokens else default
    if continues_text:
        after = default[1]
    if (before, after) != default and tokenizer.is_fast:
        tokenizer = _with_special_tokens(tokenizer, before, after)
    limit = most_tokens(original)
    settings = {"model_max_length": min(max_length, limit), "padding_side": "right", "truncation_side": "right"}
    # Training gives no token types, which a model with an embedding for them takes as all 0.
    types = tokenizer("a").get("token_type_ids", [])
    if any(types) or not has_token_types:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    vars(tokenizer).update(settings)
    tokenizer.init_kwargs.update(settings, base_max_length=limit)  # these are the settings that get saved
    return tokenizer


def _with_special_tokens(tokenizer: Any, before: list[int], after: list[int]) -> Any:
    """The tokenizer in transformers' generic class, since a model's own may reset its special tokens on loading."""
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    opening = [f"mark{token}" for token in before]
    closing = [f"mark{token}" for token in after]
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
