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
from fl_experiments.data.files.formats import read_lines, read_table
from fl_experiments.data.files.labels import labelled_rows, read_clients, read_labels
from fl_experiments.data.files.reading import PathLike, given_paths, suffix_of
from fl_experiments.data.files.table import Layout, Table, as_names
from fl_experiments.data.files.tokens import SPLITTERS, fit_tokens, tokenize
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

TABLES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm", ".xls", ".ods")


def text(
    path: PathLike | None = None,
    test_path: PathLike | None = None,
    text: str | None = None,
    label: Any = None,
    client: str | None = None,
    task: str | None = None,
    tokenizer: str = "characters",
    max_length: int = 256,
    max_vocabulary: int = 10_000,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
) -> Dataset:
    layout = Layout(delimiter, decimal, encoding, header_row, sheet)
    others = as_names(label) + as_names(client)
    tables = [
        read_table(file, layout, [text or "text", *others])
        if text or others or suffix_of(file) in TABLES
        else read_lines(file, encoding)
        for file in given_paths(path, test_path)
    ]
    return from_texts(tables, text or "text", label, client, task, tokenizer, max_length, max_vocabulary, layout)


def from_texts(
    tables: Sequence[Table],
    column: str,
    label: Any,
    client: str | None,
    task: str | None,
    tokenizer: str,
    max_length: int,
    max_vocabulary: int,
    layout: Layout,
) -> Dataset:
    tables = [_with_text(table, column) for table in tables]
    if label is None and task is not None:
        raise InputError(f"data.task={task} needs labels. Set data.label, or remove data.task.")
    if label is not None:
        tables = [labelled_rows(table, label, task) for table in tables]
    labels = None if label is None else read_labels(tables, label, task)
    per_row = read_clients(tables, client)
    texts = [line for table in tables for line in _texts(table, column).to_pylist()]
    saved = {"source": "text", "text": column, "tokenizer": tokenizer, "max_length": max_length}
    if len(tables[0].columns) > 1:  # A table may be called .txt, and then so may a new one.
        saved["suffix"] = suffix_of(Path(tables[0].file))
    pretrained = cache(lambda: tokenize(texts, tokenizer, None, max_length))

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        encoding: dict[str, Any] = saved | {"layout": asdict(layout)}
        if tokenizer in SPLITTERS:
            encoding["tokens"] = fit_tokens((texts[row] for row in train), tokenizer, max_vocabulary)
            lengths, ids, size = tokenize(texts, tokenizer, encoding["tokens"], max_length)
        else:
            lengths, ids, size = pretrained()
        log.info("Text: %d tokens in %d texts, from a vocabulary of %d (%s).", len(ids), len(texts), size, tokenizer)
        y, about = (None, {"target": "tokens", "outputs": size}) if labels is None else labels.encode(train)
        rows = SequenceRows(lengths, {"x": ids}, {} if y is None else {"y": torch.from_numpy(y)})
        return rows, Spec(shape=(), sequential=True, vocabulary=size, encoding=encoding, **about)

    content = "\0".join(texts).encode()
    mark = fingerprint(content, tokenizer, labels.values if labels else None, *per_row.values())
    return Dataset(len(texts), encode, mark, labels.values if labels and labels.target == "class" else None, **per_row)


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
    layout = Layout(**encoding["layout"])
    if suffix_of(path) in (*TABLES, encoding.get("suffix")):
        found = _texts(read_table(path, layout, [encoding["text"]]), encoding["text"])
    else:
        found = read_lines(path, layout.encoding).columns["text"]
    return encode_texts(found.to_pylist(), encoding)


def encode_texts(texts: Sequence[str], encoding: dict[str, Any]) -> Rows:
    lengths, ids, _ = tokenize(texts, encoding["tokenizer"], encoding.get("tokens"), encoding["max_length"])
    return SequenceRows(lengths, {"x": ids})
