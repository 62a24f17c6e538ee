"""Texts: the lines of a file, or a column of a table."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.data.contents import of_texts
from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.files.reading import PathLike, paths_by_split, suffix_of
from fl_experiments.data.files.tables.formats import (
    holds_tables,
    read_lines,
    read_lines_by_split,
    read_table,
    read_tables,
)
from fl_experiments.data.files.tables.labels import doubt_about, labelled_rows, read_clients, read_labels
from fl_experiments.data.files.tables.table import Table, as_names
from fl_experiments.data.files.text.conll import is_conll
from fl_experiments.data.files.text.conversations import holds_lists, joined_texts
from fl_experiments.data.files.text.tokens import SPLITTERS, fit_tokens, tokenize
from fl_experiments.data.keys import ColumnRoles, FileFormat, TokenKeys, key_groups, refuse_set
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.data.sources.instructions import ConversationKeys, encode_conversations, from_conversations
from fl_experiments.data.sources.words import (
    encode_sentences,
    from_conll,
    from_words,
    holds_labelled_words,
    read_new_sentences,
)
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@key_groups
def text(
    path: PathLike | None,
    test_path: PathLike | None,
    text: str | Sequence[str] | None,
    val_path: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
    conll: bool | None,
    *,
    roles: ColumnRoles,
    tokens: TokenKeys,
    conversation: ConversationKeys,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=text`. Its arguments are the keys in conf/data/text.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    if conll or (conll is None and is_conll(paths["train"], file_format)):
        refuse_set(conversation, f"{path} is read as CoNLL")
        return from_conll(paths, file_format, text, roles, tokens)
    named = [*chain.from_iterable(conversation.columns(text).values()), *as_names(text)]
    columns = named or ["text"]
    is_table = [*map(holds_tables, paths.values())]
    if named or roles.names or all(is_table):
        tables = read_tables(paths, file_format, [*columns, *roles.names], roles=roles)
    elif any(is_table):
        tables = [replace(_lines_or_table(file, file_format, columns), split=split) for split, file in paths.items()]
    else:
        file_format.refuse_table_keys(f"{path} is read line by line")
        tables = read_lines_by_split(paths, file_format, columns[0])
    return from_text_columns(tables, columns, roles, tokens, conversation)


def from_text_columns(
    tables: Sequence[Table], columns: list[str], roles: ColumnRoles, tokens: TokenKeys, conversation: ConversationKeys
) -> Dataset:
    """A dataset of the conversations that the keys name, or else of `columns`, which may hold chat messages too."""
    named = conversation.columns()
    if not named and holds_labelled_words(tables[0], columns, roles):
        refuse_set(conversation, "the data has a label for each word")
        return from_words(tables, columns[0], roles, tokens)
    if not named and holds_lists(tables[0], columns, "data.text"):
        named = {"messages": columns}
    if named:
        return from_conversations(tables, named, roles, tokens, conversation)
    refuse_set(conversation, "the data has neither prompts nor chat messages", "seq2seq")
    refuse_set(conversation, "only prompts and chat messages go through a template")
    return from_texts(tables, columns[0] if len(columns) == 1 else columns, roles, tokens, "text")


def _lines_or_table(path: Path, file_format: FileFormat, columns: list[str], *table_suffixes: str | None) -> Table:
    is_table = len(columns) > 1 or holds_tables(path) or suffix_of(path) in table_suffixes
    return read_table(path, file_format, columns) if is_table else read_lines(path, file_format, columns[0])


def from_texts(
    tables: Sequence[Table], column: str | list[str], roles: ColumnRoles, tokens: TokenKeys, source: str
) -> Dataset:
    """A dataset of the texts in one column, or in several that are joined.

    `source` tells prediction which reader a new file needs.
    """
    tables = [_drop_empty_texts(table, column) for table in tables]
    labels = None
    tokenizer = tokens.tokenizer
    max_length = tokens.max_length
    if tokenizer not in SPLITTERS:
        refuse_set(tokens, f"the tokenizer {tokenizer} has its own vocabulary", "max_vocabulary")
    if roles.label is not None:
        tables = [labelled_rows(table, roles) for table in tables]
        labels = read_labels(tables, roles)
    elif roles.task is not None:
        raise InputError(f"data.task={roles.task} needs labels. Set data.label, or remove data.task.")
    else:
        refuse_set(roles, "data.label is not set", "label_map", "new_classes", "missing_labels")
    tables[0].name_unused_columns(column, roles.names)
    per_row = read_clients(tables, roles)
    texts = [line for table in tables for line in _texts(table, column)]
    if texts[0].startswith(('[{"role":', "[{'role':", '[{"from":', '[{"content":')):
        log.warning("The texts look like chat messages, but are read as written. To read messages, set data.messages.")
    saved = {"source": source, "text": column, "tokenizer": tokenizer, "max_length": max_length}
    file_format = asdict(tables[0].file_format)
    if len(tables[0].columns) > 1:  # A table may be called .txt, and then so may a new one.
        saved["suffix"] = suffix_of(Path(tables[0].file))
    pretrained = cache(lambda: tokenize(texts, tokenizer, None, max_length))

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        encoding: dict[str, Any] = saved | {"layout": file_format}
        if tokenizer in SPLITTERS:
            encoding["tokens"] = fit_tokens((texts[row] for row in train), tokenizer, tokens.max_vocabulary)
            lengths, ids, size = tokenize(texts, tokenizer, encoding["tokens"], max_length)
        else:
            lengths, ids, size = pretrained()
        log.info("Text: %d tokens in %d texts, from a vocabulary of %d (%s).", len(ids), len(texts), size, tokenizer)
        label_spec: dict[str, Any] = {"target": "tokens", "outputs": size}
        label_columns = {}
        if labels is not None:
            y, label_spec = labels.encode(train)
            label_columns["y"] = torch.from_numpy(y)
        rows = SequenceRows(lengths, {"x": ids}, label_columns)
        return rows, Spec(shape=(), sequential=True, vocabulary=size, encoding=encoding, **label_spec)

    mark = fingerprint("\0".join(texts).encode(), tokenizer, labels.values if labels else None, *content_of(per_row))
    per_row |= {"contents": partial(of_texts, texts), "doubt": doubt_about(tables, roles, labels)}
    return Dataset(len(texts), encode, mark, labels.classes if labels else None, **per_row)


def _texts(table: Table, column: str | list[str]) -> list[str]:
    return joined_texts(table, as_names(column), "data.text")


def _drop_empty_texts(table: Table, column: str | list[str]) -> Table:
    filled = np.fromiter(map(bool, _texts(table, column)), bool)
    if not filled.any():
        raise InputError(f"{table.file}: the column {listed(as_names(column))} is empty. Check data.text.")
    if not filled.all():
        log.info("%s: %d rows without text are skipped.", table.file, (~filled).sum())
    return table.take(np.flatnonzero(filled))


def read_new_text_table(path: Path, encoding: dict[str, Any]) -> Table:
    """A new file as a table, read as the training file was."""
    if "words" in encoding:
        return read_new_sentences(path, encoding)
    named = encoding.get("conversation", {})
    if "prompt" in named:  # the responses may be missing
        return read_table(path, FileFormat(**encoding["layout"]), named["prompt"])
    columns = named.get("messages") or as_names(encoding["text"])
    return _lines_or_table(path, FileFormat(**encoding["layout"]), columns, encoding.get("suffix"))


def read_new_texts(path: Path, encoding: dict[str, Any]) -> Rows:
    """One row for each text or conversation of a new file."""
    table = read_new_text_table(path, encoding)
    if "words" in encoding:
        return encode_sentences(table, encoding)
    if "conversation" in encoding:
        return encode_conversations(table, encoding)
    return encode_texts(_texts(table, encoding["text"]), encoding)


def encode_texts(texts: Sequence[str], encoding: dict[str, Any]) -> Rows:
    """New texts as rows of tokens, by the tokenizer and the vocabulary of training."""
    lengths, ids, _ = tokenize(texts, encoding["tokenizer"], encoding.get("tokens"), encoding["max_length"])
    return SequenceRows(lengths, {"x": ids})
