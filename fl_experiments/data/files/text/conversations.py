"""Conversations from a table: a column of chat messages, or columns of prompts and responses."""

import ast
import json
import logging
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fl_experiments.data.files.quoting import brief
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.table import Table

log = logging.getLogger(__name__)

BETWEEN_COLUMNS = "\n"
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
"""Other names of the usual roles, as in ShareGPT's files."""
FIELDS = (("role", "content"), ("from", "value"))
"""The names under which a message may have its role and its content."""
_EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'


class ChatMessage(NamedTuple):
    """One message of a conversation."""

    role: str
    content: str
    is_response: bool
    """Whether the model is to learn it."""


ANY_RESPONSE = ChatMessage("assistant", "x", True)
"""Stands in for a response, to find where the prompt ends without looking at the true one."""


def up_to_last_response(messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
    """The conversation without what follows its last response."""
    end = max((number for number, message in enumerate(messages, 1) if message.is_response), default=0)
    return messages[:end]


def question_and_answer(messages: Sequence[ChatMessage]) -> tuple[Sequence[ChatMessage], str]:
    """The messages before the assistant's closing turn, and that turn's text. It is empty if the user spoke last."""
    end = len(messages)
    while end and messages[end - 1].role == "assistant" and not messages[end - 1].content.strip():
        end -= 1
    start = end
    while start and messages[start - 1].is_response:
        start -= 1
    return messages[:start], "\n".join(message.content for message in messages[start:end])


def joined_texts(table: Table, columns: Sequence[str], key: str) -> list[str]:
    """Each row's cells in these columns, one to a line, without the empty ones. `key` named the columns."""
    names = [table.find(column, key) for column in columns]
    for name in names:
        if cells.is_list(table.columns[name].type):
            raise table.error(0, f"the column '{name}' holds lists, not texts. For chat messages, set data.messages.")
    texts = [cells.texts(table, name).to_pylist() for name in names]
    if len(texts) == 1:
        return texts[0]
    return [BETWEEN_COLUMNS.join(filter(None, row)) for row in zip(*texts, strict=True)]


def holds_lists(table: Table, columns: Sequence[str], key: str) -> bool:
    """Whether the key names one column, whose cells are lists."""
    return len(columns) == 1 and cells.is_list(table.columns[table.find(columns[0], key)].type)


def read_pairs(table: Table, prompt: Sequence[str], response: Sequence[str]) -> list[list[ChatMessage]]:
    """Each row as the user's prompt and the assistant's response. Either may also be a list of chat messages."""

    def messages_in(columns: Sequence[str], key: str, role: str) -> list[list[ChatMessage]]:
        if not columns:
            return [[] for _ in range(len(table))]
        if holds_lists(table, columns, key):
            return read_messages(table, columns[0], key)
        texts = joined_texts(table, columns, key)
        return [[ChatMessage(role, text, is_response=role == "assistant" and bool(text))] for text in texts]

    questions = messages_in(prompt, "data.prompt", "user")
    answers = messages_in(response, "data.response", "assistant")
    return [
        [message._replace(is_response=False) for message in question] + answer
        for question, answer in zip(questions, answers, strict=True)
    ]


def read_messages(table: Table, column: str, key: str) -> list[list[ChatMessage]]:
    """Each row's chat messages, of which the assistant's are the responses. A cell is a list, or one as text."""
    name = table.find(column, key)
    conversations = []
    unused = set[str]()
    for position, cell in enumerate(table.columns[name].to_pylist()):
        try:
            items = parse_literal(cell or [])
            if not isinstance(items, list):
                raise ValueError("is no list of messages")
            conversations.append([_message(parse_literal(item), unused) for item in items])
        except ValueError as error:
            raise table.error(position, f"the cell in '{name}' ({key}) {error}. Write it as {_EXAMPLE}.") from None
    if unused:
        log.warning("%s: the messages' fields %s are not used.", table.file, brief(sorted(unused)))
    return conversations


def parse_literal(value: Any) -> Any:
    """The value that a text spells in JSON or, as pandas writes it to CSV, in Python; or else `value` itself."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    return value


def _message(item: Any, unused: set[str]) -> ChatMessage:
    """One chat message, or a ValueError. The names of fields that are not read are added to `unused`."""
    given = {name: value for name, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if given.get("tool_calls"):
        raise ValueError("has a tool call, and only text is supported")
    fields = next((pair for pair in FIELDS if given.keys() >= set(pair)), None)
    if fields is None:
        raise ValueError(
            "has an item that lacks a role or a content. If the items are examples, save a row for each, as "
            "pandas.json_normalize(rows, COLUMN, OTHER_COLUMNS) gives them, and name their fields in data.prompt and "
            "data.response. If they are a chat, each needs both"
        )
    unused.update(given.keys() - set(fields))
    role_field, content_field = fields
    role = str(given[role_field]).strip().lower()
    role = ROLES.get(role, role)
    content = given[content_field]
    if isinstance(content, list | dict):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("has a message whose content is not all text")
        content = "".join(part["text"] for part in content)
    content = unicodedata.normalize("NFC", str(content))
    return ChatMessage(role, content, is_response=role == "assistant" and bool(content.strip()))
