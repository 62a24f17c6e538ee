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


class Tokens(NamedTuple):
    ids: list[int]
    in_response: list[bool]
    stop_marks: tuple[int, ...] = ()
    """From a transformers tokenizer: the ids that end the responses."""
    amended: bool = False
    """Whether `whole_turns` made a difference."""
    is_prompt_cut: bool = False


def plain_pieces(messages: Sequence[ChatMessage], form: Form) -> Iterator[tuple[str, bool]]:
    """The conversation's text in pieces, each with whether it is a response. A response includes its line's end."""
    for number, message in enumerate(messages, 1):
        yield f"{message.role}: " if form == "roles" else "", False
        yield message.content + "\n" * (number < len(messages)), message.is_response


def by_vocabulary(
    conversations: Sequence[Sequence[ChatMessage]], form: Form, tokenizer: str, vocabulary: Sequence[str]
) -> Iterator[Tokens]:
    """The tokens of a built-in tokenizer, between a begin and an end token."""
    ids = {token: at for at, token in enumerate(vocabulary)}
    for messages in conversations:
        found = [
            (ids.get(token, UNKNOWN), is_response)
            for piece, is_response in plain_pieces(messages, form)
            for token in SPLITTERS[tokenizer](piece)
        ]
        yield _marked(Tokens([each[0] for each in found], [each[1] for each in found]), [BEGIN], [END], messages)


def by_tokenizer(
    conversations: Sequence[Sequence[ChatMessage]], form: Form, tokenizer: Any, whole_turns: bool = True
) -> Iterator[Tokens]:
    """The tokens of a transformers tokenizer. A chat template brings its own special tokens.

    With `whole_turns`, a response is all that the model must write: from the template's generation prompt to a token
    at which to stop. Runs that did not record their stop tokens learnt only its text, and a special token after it.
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
    end_mark = tokenizer.convert_ids_to_tokens(after[0])
    for messages in conversations:
        ended = _with_end_marks(messages, end_mark) if whole_turns else list(messages)
        text, spans = _plain(ended, form)
        ids, places = _located(text, tokenizer)
        tokens = _marked(Tokens(ids, _within(places, spans)), before, after, messages)
        yield tokens._replace(stop_marks=(after[0],), amended=ended != list(messages))


def as_source_and_target(
    conversations: Sequence[Sequence[ChatMessage]], form: Form, tokenizer: Any, max_length: int
) -> Iterator[Tokens]:
    """For an encoder and a decoder: the tokens of all before the last response, cut to `max_length`, then its own."""
    template = ChatTemplate(tokenizer) if form == "template" else None
    end = training_special_tokens(tokenizer)[1][-1]
    closing = [] if template else default_special_tokens(tokenizer)[1]
    for messages in conversations:
        asked, answer = question_and_answer(up_to_last_response(messages) or messages)
        if template:
            text, turns = template.write([*asked, ANY_RESPONSE], require_all=True)
            text = text[: turns[-1].after_prompt]
        else:
            text = _plain(asked, form)[0]
        whole = tokenizer(text, add_special_tokens=not template, verbose=False)["input_ids"] or [end]
        source = whole if len(whole) <= max_length else whole[: max_length - len(closing)] + closing
        target = tokenizer(text_target=answer, verbose=False)["input_ids"] if answer else []
        if target and target[-1] != end:
            target.append(end)
        marks = [False] * len(source) + [True] * len(target)
        yield Tokens(source + target, marks, (end,), is_prompt_cut=len(whole) > max_length)


def _with_end_marks(messages: Sequence[ChatMessage], mark: str) -> list[ChatMessage]:
    """The messages with an end token after each response. The last message is followed by that of the whole text."""
    earlier = [each._replace(content=each.content + mark) if each.is_response else each for each in messages[:-1]]
    return [*earlier, *messages[-1:]]


def _located(text: str, tokenizer: Any) -> tuple[list[int], Spans]:
    """A text's ids and their places. It is tokenised whole, since a tokenizer may treat its start differently."""
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return found["input_ids"], found["offset_mapping"]


def _within(places: Spans, spans: Spans) -> list[bool]:
    return [any(first < end and last > start for start, end in spans) for first, last in places]


def _marked(tokens: Tokens, before: list[int], after: list[int], messages: Sequence[ChatMessage]) -> Tokens:
    ends_in_response = bool(messages) and messages[-1].is_response
    marks = [False] * len(before) + tokens.in_response + [ends_in_response] * len(after)
    return Tokens(before + tokens.ids + after, marks)


def _plain(messages: Sequence[ChatMessage], form: Form) -> tuple[str, Spans]:
    text = ""
    spans = []
    for piece, is_response in plain_pieces(messages, form):
        spans += [(len(text), len(text) + len(piece))] * is_response
        text += piece
    return text, spans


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
        ids, places = _located(text, self.tokenizer)
        gaps = [_Gap.after(turn, text, places) for turn in turns]
        next_marks = [next((at for at in gap.visible[:1] if ids[at] in self.added), None) for gap in gaps]
        texts_only = self._marked(ids, _within(places, [(turn.start, turn.end) for turn in turns]), gaps, next_marks)
        if not whole_turns:
            return texts_only

        stops = [self._stop_among(gap.visible, ids) for gap in gaps]
        if turns and messages[-1].is_response and stops[-1] is None:
            stops = [None] * len(turns)  # the template ends no turn, so a special token opens the next one
        in_response = _within(places, [(turn.after_prompt, turn.end) for turn in turns])
        whole = self._with_ends(self._marked(ids, in_response, gaps, stops), gaps, stops)
        return whole._replace(amended=(whole.ids, whole.in_response) != (texts_only.ids, texts_only.in_response))

    def _stop_among(self, positions: list[int], ids: list[int]) -> int | None:
        """The first special token, or else an added one that comes at once."""
        special = [at for at in positions if ids[at] in self.special]
        added = [at for at in positions[:1] if ids[at] in self.added]
        return next((at for at in special + added if ids[at] not in self.unknown), None)

    @staticmethod
    def _marked(ids: list[int], in_response: list[bool], gaps: list["_Gap"], stops: list[int | None]) -> Tokens:
        """Extend each response up to the position of its stop token, or the model would never learn to stop."""
        for gap, stop in zip(gaps, stops, strict=True):
            if stop is not None:
                in_response[gap.first : stop + 1] = [True] * (stop + 1 - gap.first)
        return Tokens(ids, in_response, tuple(ids[stop] for stop in stops if stop is not None))

    def _with_ends(self, tokens: Tokens, gaps: list["_Gap"], stops: list[int | None]) -> Tokens:
        """Put the tokenizer's end token after each response that has no stop token."""
        unended = [gap.first for gap, stop in zip(gaps, stops, strict=True) if stop is None]
        if not unended:
            return tokens
        end = self.tokenizer.eos_token_id
        if end is None:
            raise InputError(
                f"data.tokenizer: neither '{self.tokenizer.name_or_path}' nor its chat template has a token to end a "
                "response with, so the model could not learn to stop. Give the tokenizer an eos_token."
            )
        ids = list(tokens.ids)
        in_response = list(tokens.in_response)
        for position in sorted(unended, reverse=True):
            ids.insert(position, end)
            in_response.insert(position, True)
        return Tokens(ids, in_response, (*tokens.stop_marks, end))


class _Gap(NamedTuple):
    """The tokens between a response and the next message."""

    first: int
    """The position at which they begin."""
    visible: list[int]
    """The positions of those that are more than white space."""

    @classmethod
    def after(cls, turn: Turn, text: str, places: Spans) -> "_Gap":
        following = [at for at, (first, _) in enumerate(places) if first >= turn.end]
        visible = [at for at in following if places[at][0] < turn.next_message and text[slice(*places[at])].strip()]
        return cls(following[0] if following else len(places), visible)
