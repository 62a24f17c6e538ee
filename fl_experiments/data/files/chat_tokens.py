"""From conversations to token ids, with a mark on each token of a response."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fl_experiments.data.files.conversations import Message
from fl_experiments.data.files.tokens import BEGIN, END, SPLITTERS, UNKNOWN, marks_of
from fl_experiments.errors import InputError

Form = Literal["template", "pair", "roles"]
"""How messages are written: by the chat template, as bare lines, or as lines that start with their role."""
Spans = list[tuple[int, int]]

_STAND_IN = "\ue000"  # a private-use character, which no template treats specially
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)
"""Goes in front of a template. Some write today's date, but a run must get the same text on any day."""


class Tokens(NamedTuple):
    ids: list[int]
    in_response: list[bool]


def plain_pieces(messages: Sequence[Message], form: Form) -> Iterator[tuple[str, bool]]:
    """The conversation's text in pieces, each with whether it is a response. A response includes its line's end."""
    for number, message in enumerate(messages, 1):
        yield f"{message.role}: " if form == "roles" else "", False
        yield message.content + "\n" * (number < len(messages)), message.is_response


def by_vocabulary(
    conversations: Sequence[Sequence[Message]], form: Form, tokenizer: str, vocabulary: Sequence[str]
) -> Iterator[Tokens]:
    """The tokens of a built-in tokenizer, between a begin and an end mark."""
    ids = {token: at for at, token in enumerate(vocabulary)}
    for messages in conversations:
        found = [
            (ids.get(token, UNKNOWN), is_response)
            for piece, is_response in plain_pieces(messages, form)
            for token in SPLITTERS[tokenizer](piece)
        ]
        yield _marked(Tokens([each[0] for each in found], [each[1] for each in found]), [BEGIN], [END], messages)


def by_tokenizer(conversations: Sequence[Sequence[Message]], form: Form, tokenizer: Any) -> Iterator[Tokens]:
    """The tokens of a transformers tokenizer. A chat template brings its own marks."""
    if not tokenizer.is_fast:
        raise InputError(
            f"data.tokenizer: '{tokenizer.name_or_path}' does not say where its tokens lie in a text, so the "
            "responses cannot be told from the prompts. Name a model whose folder has a tokenizer.json."
        )
    before, after = ([], []) if form == "template" else marks_of(tokenizer)
    special = set(tokenizer.added_tokens_decoder)
    for messages in conversations:
        text, spans = _by_template(messages, tokenizer) if form == "template" else _plain(messages, form)
        # The text is tokenised whole, since a tokenizer may treat the start of a text differently.
        found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, places = found["input_ids"], found["offset_mapping"]
        in_response = [any(first < end and last > start for start, end in spans) for first, last in places]
        for _, end in spans if form == "template" else ():
            # The mark that ends the turn belongs to the response, or the model would never learn to stop.
            following = [at for at, (first, _) in enumerate(places) if first >= end]
            mark = next((at for at in following if text[slice(*places[at])].strip()), None)
            if mark is not None and ids[mark] in special:
                in_response[following[0] : mark + 1] = [True] * (mark + 1 - following[0])
        yield _marked(Tokens(ids, in_response), before, after, messages)


def _marked(tokens: Tokens, before: list[int], after: list[int], messages: Sequence[Message]) -> Tokens:
    ends_in_response = bool(messages) and messages[-1].is_response
    marks = [False] * len(before) + tokens.in_response + [ends_in_response] * len(after)
    return Tokens(before + tokens.ids + after, marks)


def _plain(messages: Sequence[Message], form: Form) -> tuple[str, Spans]:
    text, spans = "", []
    for piece, is_response in plain_pieces(messages, form):
        spans += [(len(text), len(text) + len(piece))] * is_response
        text += piece
    return text, spans


def _by_template(messages: Sequence[Message], tokenizer: Any) -> tuple[str, Spans]:
    """The text, and where each response lies: it is the part that changes when the response is replaced.

    Few templates mark their responses, and many write a conversation's start differently once more messages follow.
    """
    from jinja2 import TemplateError

    template = _FIXED_DATE + tokenizer.get_chat_template()

    def written(replaced: int | None) -> str:
        turns = [
            {"role": each.role, "content": _STAND_IN if number == replaced else each.content}
            for number, each in enumerate(messages)
        ]
        try:
            return tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False) if turns else ""
        except (TemplateError, ValueError, TypeError) as error:
            raise TemplateRefusal(str(error)) from error

    text, spans = written(None), []
    for number, message in enumerate(messages):
        if message.is_response and (other := written(number)) != text:
            start = _shared_start(text, other)
            spans.append((start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])))
    return text, spans


def _shared_start(first: str, second: str) -> int:
    """The number of characters with which both texts begin."""
    differing = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


class TemplateRefusal(Exception):
    """A chat template does not take a conversation, such as one whose roles do not alternate."""
