"""A language model's own answers to prompts, by greedy decoding. Evaluation and prediction both get them here."""

from collections.abc import Sequence
from itertools import groupby, takewhile

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from fl_experiments.core.loss import Columns
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.instructions import Conversations
from fl_experiments.errors import InputError
from fl_experiments.models.pretrained import TextGenerator
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.text_metrics import rouge_l


def conversations_in(rows: Rows, asker: str) -> Conversations:
    """The rows, if they have prompts to answer. `asker` is the key or flag that wants answers."""
    if not isinstance(rows, Conversations):
        raise InputError(
            f"{asker} needs prompts and responses that no shift has changed. Train with data.prompt and "
            f"data.response or with data.messages, or remove {asker}."
        )
    return rows


def room_for_answers(context: TrainingContext, rows: Conversations, index: np.ndarray, most: int | None) -> list[int]:
    """How many tokens each row's answer may have. A prompt that leaves the model no room is refused."""
    module = context.module
    if rows.encoding.get("seq2seq") and not isinstance(module, TextGenerator):
        raise InputError("Of the models with a decoder, only hf_seq2seq generates. Use it, or ask for no answers.")
    most = most or rows.encoding["max_length"]
    rooms = []
    for row in index.tolist():
        length = len(rows.prompt(row))
        room = module.most_new_tokens(length, most) if isinstance(module, TextGenerator) else most
        if room < 1:
            raise InputError(
                f"{rows.place(row)}: the prompt has {length} tokens, which leaves the model no room for an answer. "
                "Shorten it, or remove the row."
            )
        rooms.append(room)
    return rooms


@torch.no_grad()
def answers(context: TrainingContext, rows: Conversations, index: np.ndarray, most: int | None, size: int) -> list[str]:
    """What the context's module answers to these rows, in at most `most` tokens each and in batches of `size`."""
    module = context.module.eval()
    prompts = [rows.prompt(row) for row in index.tolist()]
    rooms = room_for_answers(context, rows, index, most)
    may_pad = not isinstance(module, TextGenerator) or module.ignores_padding

    def batch_key(position: int) -> tuple[int, int | None]:
        """No answer may depend on the prompts beside it. So a batch has one limit, and for some models one length."""
        return rooms[position], None if may_pad else len(prompts[position])

    texts = [""] * len(prompts)
    by_length = sorted(range(len(prompts)), key=lambda position: len(prompts[position]))
    for (room, _), group in groupby(by_length, batch_key):
        positions = list(group)
        for start in range(0, len(positions), size):
            chosen = positions[start : start + size]
            batch = [prompts[position] for position in chosen]
            with context.autocast():
                if isinstance(module, TextGenerator):
                    generated = module.generate_greedily(batch, room)
                else:
                    generated = _generate_without_cache(context, batch, room, rows.stop_marks)
            for position, ids in zip(chosen, generated, strict=True):
                texts[position] = rows.text_of(ids)
    return texts


def _generate_without_cache(
    context: TrainingContext, prompts: Sequence[list[int]], most: int, stop_tokens: Sequence[int]
) -> list[list[int]]:
    """The tokens after each prompt. Nothing is known of the model's cache, so it reads the whole text at each step."""
    texts = [list(prompt) for prompt in prompts]
    unfinished = texts
    for _ in range(most):
        x = pad_sequence([torch.tensor(text) for text in unfinished], batch_first=True).to(context.device)
        length = torch.tensor([len(text) for text in unfinished], device=context.device)
        logits = context.task.forward(context.module, {"x": x, "length": length})
        if logits.dim() == 3:
            logits = logits[torch.arange(len(x), device=context.device), length - 1]
        likeliest = logits[:, : context.task.spec.outputs].argmax(1)
        for text, token in zip(unfinished, likeliest.tolist(), strict=True):
            text.append(token)
        unfinished = [text for text in unfinished if text[-1] not in stop_tokens]
        if not unfinished:
            break
    return [
        list(takewhile(lambda token: token not in stop_tokens, text[len(prompt) :]))
        for text, prompt in zip(texts, prompts, strict=True)
    ]


def scores_of(given: Sequence[str], references: Sequence[str]) -> Columns:
    """Each answer's exact match and ROUGE-L, as measured columns."""
    pairs = list(zip(references, given, strict=True))
    return {
        "answer/count": torch.ones(len(pairs)),
        "answer/exact_match": torch.tensor([reference == answer for reference, answer in pairs]),
        "answer/rouge_l": torch.tensor([rouge_l(*pair) for pair in pairs], dtype=torch.float64),
    }
