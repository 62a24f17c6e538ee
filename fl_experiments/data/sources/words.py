"""Sentences with a label for each word, such as its part of speech or the entity that it belongs to."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fl_experiments.data.contents import of_texts
from fl_experiments.data.dataset import LEFT_OUT, Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.folders import as_clients, files_by_split, with_suffix
from fl_experiments.data.files.reading import Paths, plain, suffix_of
from fl_experiments.data.files.tables.formats import holds_tables, read_table
from fl_experiments.data.files.tables.joining import concat_tables
from fl_experiments.data.files.tables.labels import Labels, read_clients, read_labels
from fl_experiments.data.files.tables.table import Table, as_names, with_indices
from fl_experiments.data.files.text import conll
from fl_experiments.data.files.text.conversations import parse_literal
from fl_experiments.data.files.text.tokens import (
    BEGIN,
    END,
    SPLITTERS,
    UNKNOWN,
    fit_tokens,
    load_tokenizer,
    most_tokens,
    training_special_tokens,
)
from fl_experiments.data.keys import ColumnRoles, FileFormat, TokenKeys, refuse_set
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

Encoded = tuple[list[int], list[int]]
"""A sentence's token ids, and for each word the position of the token that carries its label."""
_CONLL_FILES = with_suffix(conll.SUFFIXES, (".txt", ".train", ".val", ".dev", ".test"), (".tsv",))


class Sentences(SequenceRows):
    """Rows of tokens with a column `labelled`, which marks one token of each of their `words`."""

    def __init__(self, words: list[list[str]], encoded: Sequence[Encoded], labels: np.ndarray | None = None) -> None:
        """`labels` has those of all words, end to end."""
        marks = [np.isin(np.arange(len(ids)), places) for ids, places in encoded]
        steps = {"x": np.concatenate([ids for ids, _ in encoded]), "labelled": np.concatenate(marks)}
        if labels is not None:
            # Unmarked tokens repeat a word's label, so that a row holds no class that its words lack.
            word_of_token = []
            first_word = 0
            for sentence, is_marked in zip(words, marks, strict=True):
                word_of_token.append(first_word + (is_marked.cumsum() - 1).clip(min=0))
                first_word += len(sentence)
            steps["y"] = labels[np.concatenate(word_of_token)].clip(min=0)
        lengths = np.array([*map(len, marks)])
        super().__init__(lengths, {name: torch.from_numpy(column) for name, column in steps.items()})
        self.words = words


def holds_labelled_words(table: Table, columns: Sequence[str], roles: ColumnRoles) -> bool:
    """Whether the texts and the labels are each one column of lists, by the first row. Chat messages are no words."""
    names = [table.lookup(name) for name in (*columns, *as_names(roles.label))]
    if len(columns) != 1 or len(names) != 2 or None in names:
        return False
    firsts = [_parse_list(table.columns[str(name)][0].as_py()) for name in names]
    return all(isinstance(cell, list) and not any(isinstance(item, dict) for item in cell) for cell in firsts)


def from_conll(paths: Paths, file_format: FileFormat, text: object, roles: ColumnRoles, tokens: TokenKeys) -> Dataset:
    """A dataset of files in CoNLL's form. Each of several files is a client."""
    reason = f"{paths['train']} is read as CoNLL"
    file_format.refuse_table_keys(reason)
    refuse_set(roles, f"{reason}, where each file is a client", "client", "group")
    word = _column_number(text, "data.text")
    label = _column_number(roles.label, "data.label")
    by_split = files_by_split(paths, _CONLL_FILES, "CoNLL files")
    tables = []
    for (split, files), clients in zip(by_split.items(), as_clients(by_split).values(), strict=True):
        parts = [conll.read_conll(file.path, file_format, word, label, labelled=True) for file in files]
        table = concat_tables(parts, str(paths.get(split, paths["train"])), [conll.WORDS, conll.LABELS])
        tables.append(replace(table, split=split, clients=clients, file_format=file_format))
    saved = {"word_column": word, "conll_suffix": suffix_of(by_split["train"][0].path)}
    return from_words(with_indices(tables), conll.WORDS, replace(roles, label=conll.LABELS), tokens, **saved)


def _column_number(given: object, key: str) -> int | None:
    if given is None:
        return None
    if not (str(given).isdecimal() and int(str(given))):
        raise InputError(f"{key}={given}: CoNLL's columns have no names. Give a number from 1, or remove {key}.")
    return int(str(given))


def from_words(tables: Sequence[Table], column: str, roles: ColumnRoles, tokens: TokenKeys, **saved: Any) -> Dataset:
    """A dataset of a column of lists of words, and one of lists of their labels. `saved` goes into its encoding."""
    if roles.task not in (None, "class"):
        raise InputError(f"data.task={roles.task} does not fit a label for each word, which is a class. Remove it.")
    if tokens.tokenizer not in SPLITTERS:
        refuse_set(tokens, f"the tokenizer {tokens.tokenizer} has its own vocabulary", "max_vocabulary")
    tables = [_drop_empty_sentences(table, column) for table in tables]
    words = [sentence for table in tables for sentence in _lists(table, column, "data.text")]
    labels = _labels(tables, column, roles)
    tables[0].name_unused_columns(column, roles.names)
    per_row = read_clients(tables, roles)
    saved |= {"source": "text", "words": column, "tokenizer": tokens.tokenizer, "max_length": tokens.max_length}
    saved["layout"] = asdict(tables[0].file_format)
    pretrained = cache(lambda: _tokenize(tables, words, saved))

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        encoding = dict(saved)
        if tokens.tokenizer in SPLITTERS:
            texts = (f"{word} " for row in train for word in words[row])
            encoding["tokens"] = fit_tokens(texts, tokens.tokenizer, tokens.max_vocabulary)
        encoded, size = _tokenize(tables, words, encoding) if "tokens" in encoding else pretrained()
        log.info("Text: %d sentences with %d words, each with a label.", len(words), len(labels.values))
        label_spec = labels.encode(train)[1]
        spec = Spec(shape=(), sequential=True, labels_per_step=True, vocabulary=size, encoding=encoding, **label_spec)
        return Sentences(words, encoded, labels.values), spec

    by_sentence = np.split(labels.values, np.cumsum([*map(len, words)])[:-1])
    outside = labels.names.index("O") if "O" in labels.names else None
    classes = np.array([_partition_class(tags, outside) for tags in by_sentence])
    mark = fingerprint(repr(words).encode(), tokens.tokenizer, labels.values, *content_of(per_row))
    contents = partial(of_texts, [" ".join(sentence) for sentence in words])
    return Dataset(len(words), encode, mark, classes, contents=contents, **per_row)


def _partition_class(labels: np.ndarray, outside: int | None) -> int:
    """A sentence's class for partitions: its commonest label other than O, which would be nearly every sentence's."""
    if LEFT_OUT in labels:
        return LEFT_OUT
    entities = labels[labels != outside]
    return int(np.bincount(entities if len(entities) else labels).argmax())


def _lists(table: Table, column: object, key: str) -> list[list[str]]:
    """Each cell as a list of texts. It is a list, a list written out, or a text with spaces between the items."""
    lists = []
    for cell in table.columns[table.find(column, key)].to_pylist():
        items = _parse_list(cell or [])
        if not isinstance(items, list):
            items = str(cell).split()
        lists.append(["" if item is None else plain(str(item)) for item in items])
    return lists


def _parse_list(cell: Any) -> Any:
    return parse_literal(cell) if isinstance(cell, str) and cell.startswith("[") else cell


def _drop_empty_sentences(table: Table, column: str) -> Table:
    filled = np.array([*map(bool, _lists(table, column, "data.text"))])
    if not filled.any():
        raise InputError(f"{table.file}: the column '{column}' has no words. Check data.text.")
    if not filled.all():
        log.info("%s: %d rows without words are skipped.", table.file, (~filled).sum())
    return table.take(np.flatnonzero(filled))


def _labels(tables: Sequence[Table], column: str, roles: ColumnRoles) -> Labels:
    """The labels of all words, end to end."""
    by_word = []
    for table in tables:
        name = table.find(as_names(roles.label)[0], "data.label")
        lists = _lists(table, name, "data.label")
        for position, (words, tags) in enumerate(zip(_lists(table, column, "data.text"), lists, strict=True)):
            given = sum(tag not in ("", "-100") for tag in tags)  # transformers' mark for no label
            if not len(words) == len(tags) == given:
                count = given if len(tags) == len(words) else len(tags)
                raise table.error(position, f"it has {len(words)} words and {count} labels. Give each word one label.")
        spread = replace(table, columns={}).take(np.repeat(np.arange(len(table)), [*map(len, lists)]))
        by_word.append(replace(spread, columns={name: pa.array(chain.from_iterable(lists), pa.large_string())}))
    labels = read_labels(by_word, replace(roles, task="class"))
    if all(name.isdecimal() for name in labels.names):
        log.info("The labels are numbers. For entity_f1, name them: 'data.label_map={0:O,1:B-PER,2:I-PER}' and so on.")
    return labels


def _tokenize(
    tables: Sequence[Table], words: list[list[str]], encoding: Mapping[str, Any]
) -> tuple[list[Encoded], int]:
    """Each sentence's tokens, and the vocabulary's size. None is cut, since its last words would go unscored."""
    name = encoding["tokenizer"]
    limit = encoding["max_length"]
    fix = "Raise data.max_length, or split the sentence."
    if name in SPLITTERS:
        numbers = {token: number for number, token in enumerate(encoding["tokens"])}
        encoded = [_by_vocabulary(sentence, name, numbers) for sentence in words]
        size = len(encoding["tokens"])
    else:
        tokenizer = load_tokenizer(name)
        if not tokenizer.is_fast:
            raise InputError(
                f"data.tokenizer: '{name}' does not say where its tokens lie in a text, so the words cannot be found. "
                "Name a model whose folder has a tokenizer.json."
            )
        marks = training_special_tokens(tokenizer)
        encoded = [_by_tokenizer(sentence, tokenizer, *marks) for sentence in words]
        size = len(tokenizer)
        if most_tokens(tokenizer) <= limit:
            limit = most_tokens(tokenizer)
            fix = "Split the sentence, since the model takes no more."
    lengths = np.array([len(ids) for ids, _ in encoded])
    if lengths.max() > limit:
        places = [(table, position) for table in tables for position in range(len(table))]
        table, position = places[lengths.argmax()]
        raise table.error(position, f"the sentence has {lengths.max()} tokens, and the limit is {limit}. {fix}")
    return encoded, size


def _by_vocabulary(words: Sequence[str], tokenizer: str, numbers: Mapping[str, int]) -> Encoded:
    """A word's last token carries its label, since a recurrent model has read the word only then."""
    ids = [BEGIN]
    places = []
    for word in words:
        ids += [numbers.get(token, UNKNOWN) for token in SPLITTERS[tokenizer](f"{word} ")] or [UNKNOWN]
        places.append(len(ids) - 1)
    return [*ids, END], places


def _by_tokenizer(words: Sequence[str], tokenizer: Any, before: list[int], after: list[int]) -> Encoded:
    """The tokens of the words joined by spaces. A word's first carries its label; one that has none gets `unknown`."""
    output = tokenizer(" ".join(words), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
    pieces: list[list[int]] = [[] for _ in words]
    for token, (_, end) in zip(output["input_ids"], output["offset_mapping"], strict=True):
        pieces[starts.searchsorted(end, "right") - 1].append(token)
    ids = list(before)
    places = []
    for word_ids in pieces:
        places.append(len(ids))
        ids += word_ids or [after[0] if tokenizer.unk_token_id is None else tokenizer.unk_token_id]
    return ids + after, places


def read_new_sentences(path: Path, encoding: Mapping[str, Any]) -> Table:
    """A new table with the column of words, or a new file in CoNLL's form. Neither needs labels."""
    file_format = FileFormat(**encoding["layout"])
    if holds_tables(path) and suffix_of(path) != encoding.get("conll_suffix"):
        return read_table(path, file_format, [encoding["words"]])
    if "conll_suffix" not in encoding and not conll.is_conll(path, file_format):
        raise InputError(f"{path} is no table with the column '{encoding['words']}'. If it is CoNLL, call it .conll.")
    if not path.is_file():
        raise InputError(f"{path} stands for several files, but only one file of CoNLL can be read here. Name one.")
    table = conll.read_conll(path, file_format, encoding.get("word_column"), None, labelled=False)
    return replace(table, columns={encoding["words"]: table.columns[conll.WORDS]})


def encode_sentences(table: Table, encoding: Mapping[str, Any]) -> Rows:
    """Every row of a new table, encoded as the training data was."""
    words = _lists(table, encoding["words"], "data.text")
    if not all(words):
        raise table.error(words.index([]), "it has no words. Remove the row.")
    return Sentences(words, _tokenize([table], words, encoding)[0])
