"""From texts to token ids, each text between a begin and an end token."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from fl_experiments.data.private import not_private
from fl_experiments.errors import InputError, first_line, suggest

log = logging.getLogger(__name__)

SPECIAL = ["<pad>", "<unknown>", "<begin>", "<end>"]
UNKNOWN = 1
BEGIN = 2
END = 3
WORD = re.compile(r"\w+(?:['’]\w+)*|[^\w\s]")
SPLITTERS: dict[str, Callable[[str], Sequence[str]]] = {
    "characters": lambda text: text,
    "words": lambda text: WORD.findall(text.lower()),
    "bytes": lambda text: text.encode(errors="replace").decode("latin-1"),  # a character for each byte of UTF-8
}


def fit_tokens(texts: Iterable[str], tokenizer: str, size: int) -> list[str]:
    """The special tokens, then the commonest. Ties go by spelling, so that the order of rows does not matter."""
    if tokenizer == "bytes":
        return [*SPECIAL, *map(chr, range(256))][:size]
    counts = Counter(chain.from_iterable(map(SPLITTERS[tokenizer], texts)))
    if not counts:  # a private run has no rows to fit on
        raise not_private(f"the vocabulary of {tokenizer}", "Set data.tokenizer to bytes, or to a hub model")
    return [*SPECIAL, *sorted(counts, key=lambda token: (-counts[token], token))][:size]


def tokenize(
    texts: Sequence[str], tokenizer: str, tokens: Sequence[str] | None, max_length: int, quiet: bool = False
) -> tuple[np.ndarray, torch.Tensor, int]:
    """Each text's length, all ids end to end, and the vocabulary's size.

    `tokens` is the vocabulary of a built-in tokenizer, and None for a pretrained one. A text that is too long loses
    its last tokens, but keeps the special tokens that close it.
    """
    if tokens is None:
        pretrained = load_tokenizer(tokenizer)
        before, after = training_special_tokens(pretrained)
        size = len(pretrained)
        max_length = min(max_length, most_tokens(pretrained))
        bare = pretrained(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)[
            "input_ids"
        ]
    else:
        ids = {token: number for number, token in enumerate(tokens)}
        split = SPLITTERS[tokenizer]
        before = [BEGIN]
        after = [END]
        size = len(tokens)
        bare = [[ids.get(token, UNKNOWN) for token in split(text)[:max_length]] for text in texts]
    room = max(max_length - len(before) - len(after), 0)
    cut = sum(len(text) > room for text in bare)
    if cut and not quiet:
        log.info("%d of %d texts are cut to %d tokens, by data.max_length or the model.", cut, len(texts), max_length)
    encoded = [before + text[:room] + after for text in bare]
    flat = np.fromiter(chain.from_iterable(encoded), np.int64)
    return np.array([len(text) for text in encoded]), torch.from_numpy(flat), size


def joined_tokens(tokens: Iterable[str], tokenizer: str) -> str:
    """The text that a built-in tokenizer's tokens spell."""
    if tokenizer == "words":
        return " ".join(tokens)
    if tokenizer == "bytes":
        return "".join(tokens).encode("latin-1").decode(errors="replace")
    return "".join(tokens)


def load_tokenizer(name: str) -> Any:
    """The transformers tokenizer of a hub model or a folder."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, the file system and tokenizers each raise their own types of error.
        raise InputError(
            f"data.tokenizer: '{name}' cannot be loaded ({first_line(error)[:200]}). "
            f"Name a hub model or a folder with a tokenizer, or a built-in one. {suggest(name, SPLITTERS)}"
        ) from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"data.tokenizer: '{name}' has no vocabulary. Save the tokenizer there, or name another.")
    return tokenizer


def most_tokens(tokenizer: Any) -> int:
    """The longest text that the tokenizer's model takes. An exported tokenizer cuts sooner, and notes this limit."""
    return tokenizer.init_kwargs.get("base_max_length", tokenizer.model_max_length)


def default_special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a transformers tokenizer puts before and after a text by itself."""
    whole = tokenizer("a", add_special_tokens=True)["input_ids"]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    start = whole.index(bare[0])
    return whole[:start], whole[start + len(bare) :]


def training_special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that training puts before and after a text: the tokenizer's own, else its begin and end tokens."""
    before, after = default_special_tokens(tokenizer)
    begin = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    before = before or [begin]
    after = after or [tokenizer.eos_token_id]
    if None in before + after:
        name = tokenizer.name_or_path
        raise InputError(f"data.tokenizer: '{name}' has no token to end a text with. Name another tokenizer.")
    return before, after
