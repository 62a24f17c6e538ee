"""Scores of texts. They agree with those of the packages rouge-score and seqeval."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

_ROUGE_WORD = re.compile(r"[a-z0-9]+")
_ENTITY_TAG = re.compile(r"O|[BIESLU](-.+)?")


def rouge_l(reference: str, answer: str) -> float:
    """The F1 of the longest common subsequence of words, without stemming."""
    wanted = _ROUGE_WORD.findall(reference.lower())
    given = _ROUGE_WORD.findall(answer.lower())
    positions: dict[str, int] = {}  # for each word, a bit mask of where it stands in the reference
    for position, word in enumerate(wanted):
        positions[word] = positions.get(word, 0) | 1 << position
    # A row of the dynamic-programming table is one integer, with a 0 bit wherever the subsequence grows.
    all_ones = (1 << len(wanted)) - 1
    row = all_ones
    for word in given:
        matches = row & positions.get(word, 0)
        row = ((row + matches) | (row - matches)) & all_ones
    common = len(wanted) - row.bit_count()
    return 2 * common / (len(wanted) + len(given)) if common else 0.0


def suits_rouge(texts: Iterable[str]) -> bool:
    """Whether most letters and digits of the texts are ASCII. ROUGE ignores all others."""
    characters = [character for text in texts for character in text if character.isalnum()]
    return 2 * sum(map(str.isascii, characters)) > len(characters)


def are_entity_tags(names: Sequence[str]) -> bool:
    """Whether the labels are those of a scheme such as IOB2 or IOBES."""
    return all(map(_ENTITY_TAG.fullmatch, names)) and any(name[0] in "BI" for name in names)


def entity_f1(names: Sequence[str], label: np.ndarray, predicted: np.ndarray, words: np.ndarray) -> dict[str, float]:
    """The micro F1 of whole entities. The tags of all sentences lie end to end, and `words` counts each one's."""
    wanted = _entities(names, label, words)
    given = _entities(names, predicted, words)
    if not wanted and not given:
        return {}
    return {"entity_f1": 2 * len(wanted & given) / (len(wanted) + len(given))}


def _entities(names: Sequence[str], tags: np.ndarray, words: np.ndarray) -> set[tuple[int, int, int]]:
    """Each entity's first word, last word and type. As in CoNLL's script, an I that continues nothing begins one."""
    prefix = np.array([name[0] for name in names])[tags]
    _, kind_by_tag = np.unique([name[2:] for name in names], return_inverse=True)
    kind = kind_by_tag[tags]
    follows_open_entity = np.isin(np.roll(prefix, 1), ["B", "I"]) & (kind == np.roll(kind, 1))
    continues = np.isin(prefix, ["I", "E", "L"]) & follows_open_entity
    sentence_starts = np.cumsum(words) - words
    continues[sentence_starts[words > 0]] = False
    first = np.flatnonzero((prefix != "O") & ~continues)
    last = np.flatnonzero((prefix != "O") & ~np.roll(continues, -1))
    return set(zip(first.tolist(), last.tolist(), kind[first].tolist(), strict=True))
