"""Conversations for instruction tuning: a language model reads all of each, and learns only its responses."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.reading import plain, suffix_of
from fl_experiments.data.files.tables.labels import read_clients
from fl_experiments.data.files.tables.table import Table, as_names
from fl_experiments.data.files.text import chat_tokens
from fl_experiments.data.files.text.chat_templates import TemplateRefusal
from fl_experiments.data.files.text.chat_tokens import Form, Tokens
from fl_experiments.data.files.text.conversations import (
    ANY_RESPONSE,
    ChatMessage,
    question_and_answer,
    read_messages,
    read_pairs,
    up_to_last_response,
)
from fl_experiments.data.files.text.tokens import END, SPLITTERS, fit_tokens, joined_tokens, load_tokenizer, most_tokens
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
    seq2seq: bool | None = None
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


class Conversations(SequenceRows):
    """Rows of tokens with a column `in_response`. They keep their messages, so that a model can answer them anew.

    A row that is cut gets no end token, since the model would learn to stop in mid-sentence.
    """

    def __init__(
        self,
        encoded: Sequence[Tokens],
        messages: Sequence[Sequence[ChatMessage]],
        tables: Sequence[Table],
        encoding: Mapping[str, Any],
        loaded: Any,
        lost: int = 0,
    ) -> None:
        """`tables` hold the rows end to end. `loaded` is the transformers tokenizer, or None for a built-in one.

        `lost` counts the data's own validation and test rows that are left out, since their prompts are too long.
        """
        limited = [(row, _token_limit(row, encoding)) for row in encoded]
        ids = np.fromiter(chain.from_iterable(row.ids[:limit] for row, limit in limited), np.int64)
        in_response = np.fromiter(chain.from_iterable(row.in_response[:limit] for row, limit in limited), bool)
        lengths = np.array([min(len(row.ids), limit) for row, limit in limited])
        super().__init__(lengths, {"x": torch.from_numpy(ids), "in_response": torch.from_numpy(in_response)})
        self.messages = messages
        self.encoding = encoding
        self.loaded = loaded
        self.lost = lost
        self.stop_marks: list[int] = encoding.get("stop_marks") or [END if loaded is None else loaded.eos_token_id]
        self._places = [replace(table, columns={}) for table in tables]
        self._prompts: dict[int, list[int]] = {}

    def place(self, row: int) -> str:
        """The file and the row in it, for a message."""
        table, position = self._locate(row)
        return table.place(position)

    def _locate(self, row: int) -> tuple[Table, int]:
        for table in self._places:
            if row < len(table):
                return table, row
            row -= len(table)
        raise IndexError(row)

    def prompt(self, row: int) -> list[int]:
        """The tokens after which the assistant's closing turn begins. They do not depend on the true response."""
        if row not in self._prompts:
            table, position = self._locate(row)
            asked = [*question_and_answer(self.messages[row])[0], ANY_RESPONSE]
            tokens = _tokenize(table.take(np.array([position])), [asked], self.encoding, self.loaded)[0]
            marks = tokens.in_response
            start = max(at for at in range(1, len(marks)) if marks[at] and (at == 1 or not marks[at - 1]))
            self._prompts[row] = tokens.ids[:start]
        return self._prompts[row]

    def reference(self, row: int) -> str:
        """The closing response as the file has it, however long it is."""
        text = question_and_answer(self.messages[row])[1]
        if self.encoding["tokenizer"] == "words":  # such a model can write neither capitals nor spacing
            text = joined_tokens(SPLITTERS["words"](text), "words")
        return plain(text)

    def tokens_in(self, text: str) -> int:
        """How many tokens a model must write for this text."""
        if self.loaded is None:
            return len(SPLITTERS[self.encoding["tokenizer"]](text))
        return len(self.loaded(text, add_special_tokens=False, verbose=False)["input_ids"])

    def text_of(self, ids: Sequence[int]) -> str:
        """The text of generated tokens, without white space around it."""
        if self.loaded is not None:
            return plain(self.loaded.decode(ids, skip_special_tokens=True))
        return plain(joined_tokens((self.encoding["tokens"][token] for token in ids), self.encoding["tokenizer"]))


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
    loaded = _pretrained_tokenizer(tokens.tokenizer)
    if loaded is not None:
        refuse_set(tokens, f"the tokenizer {tokens.tokenizer} has its own vocabulary", "max_vocabulary")
    chat_template = keys.chat_template and loaded is not None and loaded.chat_template
    form: Form = "pair"
    if chat_template:
        form = "template"
    elif "messages" in columns:
        form = "roles"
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
    if keys.seq2seq:
        if loaded is None:
            raise InputError("An encoder and a decoder need a pretrained tokenizer. Remove data.tokenizer.")
        saved["seq2seq"] = True
    if loaded is not None and keys.whole_turns:
        saved["stop_marks"] = []  # they are known once the conversations have been encoded

    usable = []
    conversations: list[list[ChatMessage]] = []
    encoded: list[Tokens] = []
    lost = 0
    for table in tables:
        read = _read_conversations(table, columns)
        tokenized = _tokenize(table, read, saved, loaded)
        kept = _rows_with_response(table, tokenized, saved)
        if table is not tables[0] and table.split != "server":
            lost += sum(any(row.in_response[1:]) for row in tokenized) - len(kept)
        usable.append(table.take(kept))
        conversations += [read[row] for row in kept]
        encoded += [tokenized[row] for row in kept]
    if "stop_marks" in saved:
        saved["stop_marks"] = sorted({mark for row in encoded for mark in row.stop_marks})
    tables[0].name_unused_columns(*columns.values(), roles.names)
    per_row = read_clients(usable, roles)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        encoding: dict[str, Any] = dict(saved)
        if loaded is None:  # only now are the rows known on which the vocabulary may be fitted
            pieces = (piece for row in train for piece, _ in chat_tokens.plain_pieces(conversations[row], form))
            encoding["tokens"] = fit_tokens(pieces, tokens.tokenizer, tokens.max_vocabulary)
        size = len(encoding["tokens"] if loaded is None else loaded)
        tokenized = _tokenize(tables[0], conversations, encoding, None) if loaded is None else encoded
        rows = Conversations(tokenized, [*map(up_to_last_response, conversations)], usable, encoding, loaded, lost)
        log.info(
            "Text: %d conversations, written %s. The loss is on the %d of their %d tokens that are responses.",
            len(rows),
            "by the tokenizer's chat template" if chat_template else "as plain lines, without a chat template",
            rows.steps["in_response"].sum(),
            rows.lengths.sum(),
        )
        return rows, Spec("tokens", (), size, sequential=True, vocabulary=size, encoding=encoding)

    content: list[Any] = [repr(conversations).encode(), tokens.tokenizer, repr(chat_template), *content_of(per_row)]
    if any(row.amended for row in encoded):  # a run that learnt other tokens must not resume with these
        content.append("whole turns")
    if keys.seq2seq:
        content.append("seq2seq")
    mark = fingerprint(*content)
    return Dataset(len(conversations), encode, mark, **per_row)


def encode_conversations(table: Table, encoding: Mapping[str, Any]) -> Conversations:
    """Every row of a new table, encoded as the training data was. It needs no column of responses."""
    loaded = _pretrained_tokenizer(encoding["tokenizer"])
    columns = dict(encoding["conversation"])
    if "response" in columns and not any(map(table.lookup, columns["response"])):
        columns["response"] = []
    read = _read_conversations(table, columns)
    encoded = _tokenize(table, read, encoding, loaded)
    # A model needs two tokens to predict one, which a template does not give an empty conversation.
    encoded = [row if len(row.ids) > 1 else Tokens([0, 0], [False] * 2) for row in encoded]
    return Conversations(encoded, read, [table], encoding, loaded)


def _pretrained_tokenizer(name: str) -> Any:
    """The transformers tokenizer of this name, or None for a built-in one."""
    return None if name in SPLITTERS else load_tokenizer(name)


def _read_conversations(table: Table, columns: Mapping[str, list[str]]) -> list[list[ChatMessage]]:
    if "messages" in columns:
        return read_messages(table, columns["messages"][0], "data.messages")
    return read_pairs(table, columns["prompt"], columns["response"])


def _tokenize(
    table: Table, conversations: Sequence[Sequence[ChatMessage]], encoding: Mapping[str, Any], loaded: Any
) -> list[Tokens]:
    """Each conversation's tokens. `loaded` is the transformers tokenizer, or None for a built-in one."""
    form = encoding["form"]
    if loaded is None:
        return list(chat_tokens.by_vocabulary(conversations, form, encoding["tokenizer"], encoding.get("tokens", ())))
    if encoding.get("seq2seq"):
        encoded = chat_tokens.as_source_and_target(conversations, form, loaded, encoding["max_length"])
    else:
        encoded = chat_tokens.by_tokenizer(conversations, form, loaded, whole_turns="stop_marks" in encoding)
    rows: list[Tokens] = []
    try:
        for row in encoded:  # one at a time, so that a refusal can name its row
            rows.append(row)
    except TemplateRefusal as error:
        reason = f"the chat template of {encoding['tokenizer']} {error}"
        fix = "Use roles that the template takes, in an order that it takes, or set data.chat_template=false."
        raise table.error(len(rows), f"{reason}. {fix}") from error
    return rows


def _rows_with_response(table: Table, encoded: Sequence[Tokens], encoding: Mapping[str, Any]) -> np.ndarray:
    """The positions of the rows that have a token to learn. The log names the others, and those that are cut."""
    answered = np.array([any(row.in_response[1:]) for row in encoded])
    kept = np.array([any(row.in_response[1 : _token_limit(row, encoding)]) for row in encoded])
    if not answered.any():
        raise InputError(f"{table.file}: no row has a response. Check data.response, or that a role is 'assistant'.")
    limit = f"the {encoding['max_length']} tokens that data.max_length or the model allows"
    if not kept.any():
        raise InputError(f"{table.file}: every prompt fills {limit}. Raise data.max_length.")
    if not answered.all():
        log.info("%s: %d rows without a response are skipped.", table.file, (~answered).sum())
    if lost := (answered & ~kept).sum():
        log.warning("%s: %d rows are skipped, since their prompts fill %s.", table.file, lost, limit)
    if cut := sum(any(row.in_response[_token_limit(row, encoding) :]) for row in encoded) - lost:
        log.warning("%s: the responses of %d rows are cut short by %s.", table.file, cut, limit)
    if cut := sum(row.is_prompt_cut for row in encoded):
        log.warning("%s: the prompts of %d rows are cut short by %s.", table.file, cut, limit)
    return np.flatnonzero(kept)


def _token_limit(row: Tokens, encoding: Mapping[str, Any]) -> int:
    """Where a row is cut. A decoder's response has `max_length` to itself."""
    if encoding.get("seq2seq"):
        return row.in_response.count(False) + encoding["max_length"]
    return encoding["max_length"]
