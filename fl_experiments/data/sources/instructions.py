"""Conversations for instruction tuning: a language model reads all of each, and learns only its responses."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.reading import suffix_of
from fl_experiments.data.files.tables.labels import read_clients
from fl_experiments.data.files.tables.table import Table, as_names
from fl_experiments.data.files.text import chat_tokens
from fl_experiments.data.files.text.chat_templates import TemplateRefusal
from fl_experiments.data.files.text.chat_tokens import Form, Tokens
from fl_experiments.data.files.text.conversations import ChatMessage, read_messages, read_pairs
from fl_experiments.data.files.text.tokens import SPLITTERS, fit_tokens, load_tokenizer, most_tokens
from fl_experiments.data.keys import ColumnRoles, TokenKeys, refuse_set
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConversationKeys:
    """The columns that hold conversations. `prompt` and `response` are each a name, or a list of names to join."""

    prompt: Any = None
    response: Any = None
    messages: str | None = None
    chat_template: bool = True
    whole_turns: bool = True
    """Whether a response is learnt up to its stop token. Only the migration of a stored run turns this off."""

    def columns(self, text: object = None) -> dict[str, list[str]]:
        """The names under each of the keys that are set. They must go together, and not with `data.text`."""
        keys = {"text": text, "prompt": self.prompt, "response": self.response, "messages": self.messages}
        given = {key: as_names(value) for key, value in keys.items() if as_names(value)}
        if list(given) not in ([], ["text"], ["prompt", "response"], ["messages"]):
            raise InputError(
                f"{' with '.join(f'data.{key}' for key in given)} does not say what to read. "
                "Set data.text, or data.messages, or both data.prompt and data.response."
            )
        return {} if "text" in given else given


def from_conversations(
    tables: Sequence[Table],
    columns: Mapping[str, list[str]],
    roles: ColumnRoles,
    tokens: TokenKeys,
    keys: ConversationKeys,
) -> Dataset:
    """A dataset of conversations, whose rows have a column `in_response` beside their tokens.

    Args:
        tables: The training table, and any others.
        columns: The names of the columns, either under `messages`, or under `prompt` and `response`.
        roles: The client's column. There are no labels.
        tokens: How texts become tokens.
        keys: They say whether to use the tokenizer's chat template, if it has one.
    """
    refuse_set(
        roles, "the responses of a conversation are what is predicted", "label", "task", "label_map", "new_classes"
    )
    loaded = None if tokens.tokenizer in SPLITTERS else load_tokenizer(tokens.tokenizer)
    if loaded is not None:
        refuse_set(tokens, f"the tokenizer {tokens.tokenizer} has its own vocabulary", "max_vocabulary")
    chat_template = keys.chat_template and loaded is not None and loaded.chat_template
    form: Form = "template" if chat_template else "roles" if "messages" in columns else "pair"
    max_length = tokens.max_length if loaded is None else min(tokens.max_length, most_tokens(loaded))
    saved: dict[str, Any] = {
        "source": "text",
        "conversation": dict(columns),
        "form": form,
        "tokenizer": tokens.tokenizer,
        "max_length": max_length,
        "layout": asdict(tables[0].file_format),
        "suffix": suffix_of(Path(tables[0].file)),
    }
    if loaded is not None and keys.whole_turns:
        saved["stop_marks"] = []  # they are known once the conversations have been encoded

    usable, conversations, encoded = [], list[list[ChatMessage]](), list[Tokens]()
    for table in tables:
        read = _conversations(table, columns)
        found = _tokenized(table, read, saved, loaded)
        kept = _with_response(table, found, max_length)
        usable.append(table.take(kept))
        conversations += [read[row] for row in kept]
        encoded += [found[row] for row in kept]
    if "stop_marks" in saved:
        saved["stop_marks"] = sorted({mark for each in encoded for mark in each.stop_marks})
    tables[0].name_unused_columns(*columns.values(), roles.names)
    per_row = read_clients(usable, roles)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        encoding: dict[str, Any] = dict(saved)
        if loaded is None:  # only now are the rows known on which the vocabulary may be fitted
            pieces = (piece for row in train for piece, _ in chat_tokens.plain_pieces(conversations[row], form))
            encoding["tokens"] = fit_tokens(pieces, tokens.tokenizer, tokens.max_vocabulary)
        size = len(encoding["tokens"] if loaded is None else loaded)
        rows = _rows(_tokenized(tables[0], conversations, encoding, None) if loaded is None else encoded, max_length)
        log.info(
            "Text: %d conversations, written %s. The loss is on the %d of their %d tokens that are responses.",
            len(rows),
            "by the tokenizer's chat template" if chat_template else "as plain lines, without a chat template",
            rows.steps["in_response"].sum(),
            rows.lengths.sum(),
        )
        return rows, Spec("tokens", (), size, sequential=True, vocabulary=size, encoding=encoding)

    content: list[Any] = [repr(conversations).encode(), tokens.tokenizer, repr(chat_template), *content_of(per_row)]
    if any(each.amended for each in encoded):  # a run that learnt other tokens must not resume unawares
        content.append("whole turns")
    mark = fingerprint(*content)
    return Dataset(len(conversations), encode, mark, **per_row)


def encode_conversations(table: Table, encoding: Mapping[str, Any]) -> Rows:
    """Every row of a new table, encoded as the training data was."""
    loaded = None if encoding["tokenizer"] in SPLITTERS else load_tokenizer(encoding["tokenizer"])
    found = _tokenized(table, _conversations(table, encoding["conversation"]), encoding, loaded)
    # A model needs two tokens to predict one, which a template does not give an empty conversation.
    return _rows([each if len(each.ids) > 1 else Tokens([0, 0], [False] * 2) for each in found], encoding["max_length"])


def _conversations(table: Table, columns: Mapping[str, list[str]]) -> list[list[ChatMessage]]:
    if "messages" in columns:
        return read_messages(table, columns["messages"][0], "data.messages")
    return read_pairs(table, columns["prompt"], columns["response"])


def _tokenized(
    table: Table, conversations: Sequence[Sequence[ChatMessage]], encoding: Mapping[str, Any], loaded: Any
) -> list[Tokens]:
    """Each conversation's tokens. `loaded` is the transformers tokenizer, or None for a built-in one."""
    form = encoding["form"]
    found = list[Tokens]()
    if loaded is None:
        return list(chat_tokens.by_vocabulary(conversations, form, encoding["tokenizer"], encoding.get("tokens", ())))
    try:
        for each in chat_tokens.by_tokenizer(conversations, form, loaded, whole_turns="stop_marks" in encoding):
            found.append(each)
    except TemplateRefusal as error:
        reason = f"the chat template of {encoding['tokenizer']} {error}"
        fix = "Use roles that the template takes, in an order that it takes, or set data.chat_template=false."
        raise table.error(len(found), f"{reason}. {fix}") from error
    return found


def _with_response(table: Table, found: Sequence[Tokens], max_length: int) -> np.ndarray:
    """The positions of the rows that have a token to learn. The log names the others, and those that are cut."""
    answered = np.array([any(each.in_response[1:]) for each in found])
    kept = np.array([any(each.in_response[1:max_length]) for each in found])
    if not answered.any():
        raise InputError(f"{table.file}: no row has a response. Check data.response, or that a role is 'assistant'.")
    limit = f"the {max_length} tokens that data.max_length or the model allows"
    if not kept.any():
        raise InputError(f"{table.file}: every prompt fills {limit}. Raise data.max_length.")
    if not answered.all():
        log.info("%s: %d rows without a response are skipped.", table.file, (~answered).sum())
    if lost := (answered & ~kept).sum():
        log.warning("%s: %d rows are skipped, since their prompts fill %s.", table.file, lost, limit)
    if cut := sum(any(each.in_response[max_length:]) for each in found) - lost:
        log.warning("%s: the responses of %d rows are cut short by %s.", table.file, cut, limit)
    return np.flatnonzero(kept)


def _rows(found: Sequence[Tokens], max_length: int) -> SequenceRows:
    """The tokens as rows. One that is cut gets no end token, since the model would learn to stop in mid-sentence."""
    ids = np.fromiter(chain.from_iterable(each.ids[:max_length] for each in found), np.int64)
    in_response = np.fromiter(chain.from_iterable(each.in_response[:max_length] for each in found), bool)
    lengths = np.array([min(len(each.ids), max_length) for each in found])
    return SequenceRows(lengths, {"x": torch.from_numpy(ids), "in_response": torch.from_numpy(in_response)})
