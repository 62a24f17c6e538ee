"""Writes a conversation by a tokenizer's chat template, and finds the responses in the text.

Few templates mark their responses, and many write a conversation's start differently once more messages follow. So a
message is found as the part of the text that changes when the message is replaced.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from fl_experiments.data.files.text.conversations import ChatMessage

_STAND_IN = "\ue000"  # a private-use character, which no template treats specially
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)
"""Goes in front of a template. Some write today's date, but a run must get the same text on any day."""


class TemplateRefusal(Exception):
    """A chat template refuses a conversation, or drops a part of it. The text says what the template does."""


class Turn(NamedTuple):
    """Where a response lies in a conversation's text."""

    after_prompt: int
    """Where the model must begin to write. A template may put more, such as `<think>`, between here and `start`."""
    start: int
    end: int
    next_message: int
    """Where the next message's content starts, or else the end of the text."""


class ChatTemplate:
    """The chat template of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.source = _FIXED_DATE + tokenizer.get_chat_template()

    def write(self, messages: Sequence[ChatMessage], require_all: bool) -> tuple[str, list[Turn]]:
        """The text and its responses. With `require_all`, a message that the template leaves out is refused."""
        text = self._render(messages)
        spans = {}
        for number, message in enumerate(messages):
            if not message.content.strip():
                continue
            other = self._render([*messages[:number], message._replace(content=_STAND_IN), *messages[number + 1 :]])
            if other != text:
                spans[number] = _differing_part(text, other)
            elif require_all:
                raise TemplateRefusal(f"leaves out message {number + 1}, whose role is '{message.role}'")

        turns = []
        for number, (start, end) in spans.items():
            if messages[number].is_response:
                previous = max((last for first, last in spans.values() if first < start), default=0)
                following = min((first for first, _ in spans.values() if first > start), default=len(text))
                after_prompt = self._end_of_prompt(messages[: number + 1], text[:end], previous, start)
                turns.append(Turn(after_prompt, start, end, following))
        return text, turns

    def _end_of_prompt(self, messages: Sequence[ChatMessage], text: str, previous: int, start: int) -> int:
        """Where the generation prompt ends for the last of the messages, with which the text ends.

        That response's content begins at `start`, and the content of the message before it ends at `previous`.
        """
        try:
            history = self._render(messages[:-1])
            prompt = self._render(messages[:-1], add_generation_prompt=True)
        except TemplateRefusal:
            return start
        if prompt == history:
            # Without a generation prompt, what follows is the turn's heading, unless the response holds it too.
            opening = text[len(prompt) : start].strip()
            response_holds_it = opening and messages[-1].content.lstrip().startswith(opening)
            return len(prompt) if response_holds_it and text.startswith(prompt) else start
        if text.startswith(prompt):
            return len(prompt)
        # The template writes the earlier turns otherwise in a prompt, so look for the turn's heading alone.
        heading = prompt[_common_prefix_length(prompt, history) :]
        position = text.rfind(heading, previous, start) if heading else -1
        return start if position < 0 else position + len(heading)

    def _render(self, messages: Sequence[ChatMessage], add_generation_prompt: bool = False) -> str:
        from jinja2 import TemplateError

        if not messages:
            return ""
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns, chat_template=self.source, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise TemplateRefusal(f"refuses the conversation ({error})") from error


def _differing_part(text: str, other: str) -> tuple[int, int]:
    """The start and the end, in `text`, of what lies between the two texts' shared start and their shared end."""
    start = _common_prefix_length(text, other)
    common_suffix_length = _common_prefix_length(text[start:][::-1], other[start:][::-1])
    return start, len(text) - common_suffix_length


def _common_prefix_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are texts, not paths)
