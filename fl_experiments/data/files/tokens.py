"""From texts to token ids, each text between a begin and an end mark."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
import torch

from fl_experiments.errors import InputError, suggest

log = logging.getLogger(__name__)

SPECIAL = ["<pad>", "<unknown>", "<begin>", "<end>"]
UNKNOWN, BEGIN, END = 1, 2, 3
WORD = re.compile(r"\w+(?:['’]\w+)*|[^\w\s]")
SPLITTERS: dict[str, Callable[[str], Sequence[str]]] = {
    "characters": lambda text: text,
    "words": lambda text: WORD.findall(text.lower()),
}


def fit_tokens(texts: Iterable[str], tokenizer: str, size: int) -> list[str]:
    """The special tokens, then the commonest. Ties go by spelling, so that the order of rows does not matter."""
    counts = Counter(chain.from_iterable(map(SPLITTERS[tokenizer], texts)))
    return [*SPECIAL, *sorted(counts, key=lambda token: (-counts[token], token))][:size]


def tokenize(
    texts: Sequence[str], tokenizer: str, tokens: Sequence[str] | None, max_length: int
) -> tuple[np.ndarray, torch.Tensor, int]:
    """Each text's length, all ids end to end, and the vocabulary's size. `tokens` is None for a pretrained one."""
    if tokens is None:
        encoded, size, most = _pretrained_ids(texts, tokenizer)
        max_length = min(max_length, most)
    else:
        ids, split, size = {token: at for at, token in enumerate(tokens)}, SPLITTERS[tokenizer], len(tokens)
        encoded = [[BEGIN, *(ids.get(token, UNKNOWN) for token in split(text)[:max_length]), END] for text in texts]
    if cut := sum(len(text) > max_length for text in encoded):
        log.info("%d of %d texts are cut to %d tokens, by data.max_length or the model.", cut, len(texts), max_length)
        encoded = [text if len(text) <= max_length else [*text[: max_length - 1], text[-1]] for text in encoded]
    flat = np.fromiter(chain.from_iterable(encoded), np.int64)
    return np.array([len(text) for text in encoded]), torch.from_numpy(flat), size


def _pretrained_ids(texts: Sequence[str], name: str) -> tuple[list[list[int]], int, int]:
    """The ids of each text, the size of the vocabulary, and the most tokens that its model takes."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, the file system and the tokenizers library each have their own.
        raise InputError(
            f"data.tokenizer: '{name}' cannot be loaded ({str(error).strip().partition(chr(10))[0][:200]}). "
            f"Name a hub model or a folder with a tokenizer, or a built-in one. {suggest(name, SPLITTERS)}"
        ) from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"data.tokenizer: '{name}' has no vocabulary. Save the tokenizer there, or name another.")
    marked, bare = (tokenizer("a", add_special_tokens=marks)["input_ids"] for marks in (True, False))
    begin = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    before = [begin] if marked[0] == bare[0] else []
    after = [tokenizer.eos_token_id] if marked[-1] == bare[-1] else []
    if None in before + after:
        raise InputError(f"data.tokenizer: '{name}' has no token to end a text with. Name another tokenizer.")
    encoded = tokenizer(list(texts), return_attention_mask=False, verbose=False)["input_ids"]
    return [before + text + after for text in encoded], len(tokenizer), tokenizer.model_max_length
