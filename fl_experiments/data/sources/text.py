"""Texts: the lines of a file, or a column of a table."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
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
from fl_experiments.data.keys import Layout, Roles, Tokens, flat_keys, refuse_set
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@flat_keys
def text(
    path: PathLike | None = None,
    test_path: PathLike | None = None,
    text: str | None = None,
    *,
    roles: Roles,
    tokens: Tokens,
    layout: Layout,
) -> Dataset:
    files, others = given_paths(path, test_path), as_names(roles.label) + as_names(roles.client)
    if text or others or all(suffix_of(file) in FORMS for file in files):
        tables = read_tables(files, layout, [text or "text", *others])
    else:
        if not any(suffix_of(file) in FORMS for file in files):
            refuse_set(layout, f"{path} is read line by line", "delimiter", "decimal", "header_row", "sheet")
        tables = [_lines_or_table(file, layout, "text") for file in files]
    return from_texts(tables, text or "text", roles, tokens, layout)


def _lines_or_table(path: Path, layout: Layout, column: str, *table_suffixes: str | None) -> Table:
    if suffix_of(path) in (*FORMS, *table_suffixes):
        return read_table(path, layout, [column])
    lines = read_lines(path, layout.encoding)
    return replace(lines, columns={column: lines.columns["text"]})


def from_texts(tables: Sequence[Table], column: str, roles: Roles, tokens: Tokens, layout: Layout) -> Dataset:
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
    saved = {"source": "text", "text": column, "tokenizer": tokenizer, "max_length": max_length}
    if len(tables[0].columns) > 1:  # A table may be called .txt, and then so may a new one.
        saved["suffix"] = suffix_of(Path(tables[0].file))
    pretrained = cache(lambda: tokenize(texts, tokenizer, None, max_length))

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        encoding: dict[str, Any] = saved | {"layout": asdict(layout)}
        if tokenizer in SPLITTERS:
            encoding["tokens"] = fit_tokens((texts[row] for row in train), tokenizer, tokens.max_vocabulary)
            lengths, ids, size = tokenize(texts, tokenizer, encoding["tokens"], max_length)
        else:
            lengths, ids, size = pretrained()
        log.info("Text: %d tokens in %d texts, from a vocabulary of %d (%s).", len(ids), len(texts), size, tokenizer)
        y, about = (None, {"target": "tokens", "outputs": size}) if labels is None else labels.encode(train)
        rows = SequenceRows(lengths, {"x": ids}, {} if y is None else {"y": torch.from_numpy(y)})
        return rows, Spec(shape=(), sequential=True, vocabulary=size, encoding=encoding, **about)

    content = "\0".join(texts).encode()
    mark = fingerprint(content, tokenizer, labels.values if labels else None, *per_row.values())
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
    table = _lines_or_table(path, Layout(**encoding["layout"]), encoding["text"], encoding.get("suffix"))
    return encode_texts(_texts(table, encoding["text"]).to_pylist(), encoding)


def encode_texts(texts: Sequence[str], encoding: dict[str, Any]) -> Rows:
    lengths, ids, _ = tokenize(texts, encoding["tokenizer"], encoding.get("tokens"), encoding["max_length"])
    return SequenceRows(lengths, {"x": ids})
