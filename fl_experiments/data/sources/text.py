"""Texts: the lines of a file, or a column of a table."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files import cells
from fl_experiments.data.files.formats import FORMS, read_lines, read_table, read_tables
from fl_experiments.data.files.labels import labelled_rows, read_clients, read_labels
from fl_experiments.data.files.reading import PathLike, given_paths, suffix_of
from fl_experiments.data.files.table import Table, as_names
from fl_experiments.data.files.tokens import SPLITTERS, fit_tokens, tokenize
from fl_experiments.data.keys import ColumnRoles, FileFormat, TokenKeys, key_groups, refuse_set
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@key_groups
def text(
    path: PathLike | None = None,
    test_path: PathLike | None = None,
    text: str | None = None,
    *,
    roles: ColumnRoles,
    tokens: TokenKeys,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=text`. Its arguments are the keys in conf/data/text.yaml."""
    files, others = given_paths(path, test_path), as_names(roles.label) + as_names(roles.client)
    if text or others or all(suffix_of(file) in FORMS for file in files):
        tables = read_tables(files, file_format, [text or "text", *others])
    else:
        if not any(suffix_of(file) in FORMS for file in files):
            refuse_set(file_format, f"{path} is read line by line", "delimiter", "decimal", "header_row", "sheet")
        tables = [_lines_or_table(file, file_format, "text") for file in files]
    return from_texts(tables, text or "text", roles, tokens, "text")


def _lines_or_table(path: Path, file_format: FileFormat, column: str, *table_suffixes: str | None) -> Table:
    is_table = suffix_of(path) in (*FORMS, *table_suffixes)
    return read_table(path, file_format, [column]) if is_table else read_lines(path, file_format, column)


def from_texts(tables: Sequence[Table], column: str, roles: ColumnRoles, tokens: TokenKeys, source: str) -> Dataset:
    """A dataset of the texts in `column`. `source` tells prediction which reader a new file needs."""
    tables, labels = [_with_text(table, column) for table in tables], None
    tokenizer, max_length = tokens.tokenizer, tokens.max_length
    if tokenizer not in SPLITTERS:
        refuse_set(tokens, f"the tokenizer {tokenizer} has its own vocabulary", "max_vocabulary")
    if roles.label is not None:
        tables = [labelled_rows(table, roles) for table in tables]
        labels = read_labels(tables, roles)
    elif roles.task is not None:
        raise InputError(f"data.task={roles.task} needs labels. Set data.label, or remove data.task.")
    per_row = read_clients(tables, roles.client)
    texts = [line for table in tables for line in _texts(table, column).to_pylist()]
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
        y, label_spec = (None, {"target": "tokens", "outputs": size}) if labels is None else labels.encode(train)
        rows = SequenceRows(lengths, {"x": ids}, {} if y is None else {"y": torch.from_numpy(y)})
        return rows, Spec(shape=(), sequential=True, vocabulary=size, encoding=encoding, **label_spec)

    mark = fingerprint("\0".join(texts).encode(), tokenizer, labels.values if labels else None, *per_row.values())
    return Dataset(len(texts), encode, mark, labels.classes if labels else None, **per_row)


def _texts(table: Table, column: str) -> Any:
    return cells.texts(table, table.find(column, "data.text"))


def _with_text(table: Table, column: str) -> Table:
    filled = cells.mask(pc.not_equal(_texts(table, column), ""))
    if not filled.any():
        raise InputError(f"{table.file}: the column '{column}' is empty. Check data.text.")
    if not filled.all():
        log.info("%s: %d rows without text are skipped.", table.file, (~filled).sum())
    return table.take(np.flatnonzero(filled))


def read_new_texts(path: Path, encoding: dict[str, Any]) -> Rows:
    table = _lines_or_table(path, FileFormat(**encoding["layout"]), encoding["text"], encoding.get("suffix"))
    return encode_texts(_texts(table, encoding["text"]).to_pylist(), encoding)


def encode_texts(texts: Sequence[str], encoding: dict[str, Any]) -> Rows:
    lengths, ids, _ = tokenize(texts, encoding["tokenizer"], encoding.get("tokens"), encoding["max_length"])
    return SequenceRows(lengths, {"x": ids})
