"""From conversations to token ids, with a mask of the responses' tokens."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fl_experiments.data.files.text.chat_templates import ChatTemplate, Turn
from fl_experiments.data.files.text.conversations import (
    ANY_RESPONSE,
    ChatMessage,
    question_and_answer,
    up_to_last_response,
)
from fl_experiments.data.files.text.tokens import (
    BEGIN,
    END,
    SPLITTERS,
    UNKNOWN,
    default_special_tokens,
    training_special_tokens,
)
from fl_experiments.errors import InputError

Form = Literal["template", "pair", "roles"]
"""How messages are written: by the chat template, as bare lines, or as lines that start with their role."""
Spans = list[tuple[int, int]]
"""Stretches of a text, each as its start and its end."""


class Tokens(NamedTuple):
    """A conversation's token ids, and which of them the model is to learn."""

    ids: list[int]
    in_response: list[bool]
    stop_marks: tuple[int, ...] = ()
    """From a transformers tokenizer: the ids that end the responses."""
    amended: bool = False
    """Whether `whole_turns` made a difference."""
    is_prompt_cut: bool = False
    """For an encoder: whether the prompt was longer than `max_length`."""


def plain_pieces(messages: Sequence[ChatMessage], form: Form) -> Iterator[tuple[str, bool]]:
    """The conversation's text in pieces, each with whether it is a response. A response includes its line's end."""
    for number, message in enumerate(messages, 1):
        if form == "roles":
            yield f"{message.role}: ", False
        line_end = "\n" if number < len(messages) else ""
        yield message.content + line_end, message.is_response


def by_vocabulary(
    conversations: Sequence[Sequence[ChatMessage]], form: Form, tokenizer: str, vocabulary: Sequence[str]
) -> Iterator[Tokens]:
    """The tokens of a built-in tokenizer, between a begin and an end token."""
    id_of = {token: number for number, token in enumerate(vocabulary)}
    for messages in conversations:
        ids = []
        in_response = []
        for piece, is_response in plain_pieces(messages, form):
            for token in SPLITTERS[tokenizer](piece):
                ids.append(id_of.get(token, UNKNOWN))
                in_response.append(is_response)
        yield _enclose(Tokens(ids, in_response), [BEGIN], [END], messages)


def by_tokenizer(
    conversations: Sequence[Sequence[ChatMessage]], form: Form, tokenizer: Any, whole_turns: bool = True
) -> Iterator[Tokens]:
    """The tokens of a transformers tokenizer. A chat template brings its own special tokens.

    With `whole_turns`, a response is all that the model must write: from the template's generation prompt to a token
    at which to stop. Without it, as in stored runs that lack `stop_marks`, it is its text and a token after it.
    """
    if not tokenizer.is_fast:
        raise InputError(
            f"data.tokenizer: '{tokenizer.name_or_path}' does not say where its tokens lie in a text, so the "
            "responses cannot be told from the prompts. Name a model whose folder has a tokenizer.json."
        )
    if form == "template":
        encoder = _TemplateEncoder(tokenizer)
        for messages in conversations:
            yield encoder.encode(messages, whole_turns)
        return
    before, after = training_special_tokens(tokenizer)
    end_token = tokenizer.convert_ids_to_tokens(after[0])
    for messages in conversations:
        ended = _with_end_tokens(messages, end_token) if whole_turns else list(messages)
        text, responses = _plain_text(ended, form)
        ids, offsets = _ids_and_offsets(text, tokenizer)
        tokens = _enclose(Tokens(ids, _overlap(offsets, responses)), before, after, messages)
        yield tokens._replace(stop_marks=(after[0],), amended=ended != list(messages))


def as_source_and_target(
    conversations: Sequence[Sequence[ChatMessage]], form: Form, tokenizer: Any, max_length: int
) -> Iterator[Tokens]:
    """For an encoder and a decoder: the tokens of all before the last response, cut to `max_length`, then its own."""
    template = ChatTemplate(tokenizer) if form == "template" else None
    end = training_special_tokens(tokenizer)[1][-1]
    closing = [] if template else default_special_tokens(tokenizer)[1]
    for messages in conversations:
        question, answer = question_and_answer(up_to_last_response(messages) or messages)
        if template:
            text, turns = template.write([*question, ANY_RESPONSE], require_all=True)
            text = text[: turns[-1].after_prompt]
        else:
            text, _ = _plain_text(question, form)
        source = tokenizer(text, add_special_tokens=not template, verbose=False)["input_ids"] or [end]
        is_cut = len(source) > max_length
        if is_cut:
            source = source[: max_length - len(closing)] + closing

        target = tokenizer(text_target=answer, verbose=False)["input_ids"] if answer else []
        if target and target[-1] != end:
            target.append(end)
        in_response = [False] * len(source) + [True] * len(target)
        yield Tokens(source + target, in_response, (end,), is_prompt_cut=is_cut)


def _with_end_tokens(messages: Sequence[ChatMessage], end_token: str) -> list[ChatMessage]:
    """The messages with an end token after each response. The last message is followed by that of the whole text."""
    ended = list(messages)
    for number, message in enumerate(messages[:-1]):
        if message.is_response:
            ended[number] = message._replace(content=message.content + end_token)
    return ended


def _ids_and_offsets(text: str, tokenizer: Any) -> tuple[list[int], Spans]:
    """A text's ids and their places. It is tokenised whole, since a tokenizer may treat its start differently."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"]


def _overlap(offsets: Spans, spans: Spans) -> list[bool]:
    """Which tokens, given by their `offsets`, overlap any of the `spans`."""
    return [any(first < end and last > start for start, end in spans) for first, last in offsets]


def _enclose(tokens: Tokens, before: list[int], after: list[int], messages: Sequence[ChatMessage]) -> Tokens:
    """Put special tokens around a conversation. Those after it are learnt if its last message is."""
    ends_in_response = bool(messages) and messages[-1].is_response
    in_response = [False] * len(before) + tokens.in_response + [ends_in_response] * len(after)
    return Tokens(before + tokens.ids + after, in_response)


def _plain_text(messages: Sequence[ChatMessage], form: Form) -> tuple[str, Spans]:
    """The conversation's text without a chat template, and where its responses lie."""
    text = ""
    responses = []
    for piece, is_response in plain_pieces(messages, form):
        if is_response:
            responses.append((len(text), len(text) + len(piece)))
        text += piece
    return text, responses


class _Trailer(NamedTuple):
    """The tokens between a response and the next message."""

    first: int
    """The position at which they begin."""
    visible: list[int]
    """The positions of those that are more than white space."""


def _trailer_of(turn: Turn, text: str, offsets: Spans) -> _Trailer:
    following = [position for position, (start, _) in enumerate(offsets) if start >= turn.end]
    visible = []
    for position in following:
        start, end = offsets[position]
        if start < turn.next_message and text[start:end].strip():
            visible.append(position)
    return _Trailer(following[0] if following else len(offsets), visible)


def _extend_to_stops(
    ids: list[int], in_response: list[bool], trailers: list[_Trailer], stops: Sequence[int | None]
) -> Tokens:
    """Extend each response up to the position of its stop token, or the model would never learn to stop."""
    for trailer, stop in zip(trailers, stops, strict=True):
        if stop is not None:
            in_response[trailer.first : stop + 1] = [True] * (stop + 1 - trailer.first)
    return Tokens(ids, in_response, tuple(ids[stop] for stop in stops if stop is not None))


class _TemplateEncoder:
    """Turns conversations into tokens through a tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        added = tokenizer.added_tokens_decoder
        self.added = set(added)
        self.special = {number for number, token in added.items() if token.special}
        self.unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}

    def encode(self, messages: Sequence[ChatMessage], whole_turns: bool) -> Tokens:
        text, turns = self.template.write(messages, require_all=whole_turns)
        ids, offsets = _ids_and_offsets(text, self.tokenizer)
        trailers = [_trailer_of(turn, text, offsets) for turn in turns]

        in_content = _overlap(offsets, [(turn.start, turn.end) for turn in turns])
        next_tokens = [self._leading_added_token(trailer, ids) for trailer in trailers]
        content_only = _extend_to_stops(ids, in_content, trailers, next_tokens)
        if not whole_turns:
            return content_only

        stops = [self._stop_token(trailer, ids) for trailer in trailers]
        if turns and messages[-1].is_response and stops[-1] is None:
            stops = [None] * len(turns)  # the template ends no turn, so a special token opens the next one
        in_turn = _overlap(offsets, [(turn.after_prompt, turn.end) for turn in turns])
        tokens = _extend_to_stops(ids, in_turn, trailers, stops)
        unended = [trailer.first for trailer, stop in zip(trailers, stops, strict=True) if stop is None]
        if unended:
            tokens = self._insert_end_tokens(tokens, unended)
        amended = tokens.ids != content_only.ids or tokens.in_response != content_only.in_response
        return tokens._replace(amended=amended)

    def _leading_added_token(self, trailer: _Trailer, ids: list[int]) -> int | None:
        """The position of the trailer's first visible token, if that was added to the tokenizer's vocabulary."""
        if trailer.visible and ids[trailer.visible[0]] in self.added:
            return trailer.visible[0]
        return None

    def _stop_token(self, trailer: _Trailer, ids: list[int]) -> int | None:
        """The position of the trailer's first special token, or else of an added one that comes at once."""
        candidates = [position for position in trailer.visible if ids[position] in self.special]
        if (leading := self._leading_added_token(trailer, ids)) is not None:
            candidates.append(leading)
        return next((position for position in candidates if ids[position] not in self.unknown), None)

    def _insert_end_tokens(self, tokens: Tokens, positions: list[int]) -> Tokens:
        """Put the tokenizer's end token at these positions, where responses end that have no stop token."""
        end = self.tokenizer.eos_token_id
        if end is None:
            raise InputError(
                f"data.tokenizer: neither '{self.tokenizer.name_or_path}' nor its chat template has a token to end a "
                "response with, so the model could not learn to stop. Give the tokenizer an eos_token."
            )
        ids = list(tokens.ids)
        in_response = list(tokens.in_response)
        for position in sorted(positions, reverse=True):
            ids.insert(position, end)
            in_response.insert(position, True)
        return Tokens(ids, in_response, (*tokens.stop_marks, end))
