"""Sequences: a table with one step in each row, or arrays of clips."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.data.contents import Contents, of_sequences
from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.arrays.parts import holds_arrays, read_parts
from fl_experiments.data.files.folders import walk
from fl_experiments.data.files.reading import PathLike, paths_by_split, suffix_of
from fl_experiments.data.files.tables.features import InputColumns, named_columns
from fl_experiments.data.files.tables.formats import read_tables
from fl_experiments.data.files.tables.labels import labelled_rows, public_targets, read_clients, read_ids, read_labels
from fl_experiments.data.files.tables.table import Table, as_names
from fl_experiments.data.keys import ColumnChoices, ColumnRoles, FileFormat, key_groups
from fl_experiments.data.rows import Rows, SequenceRows
from fl_experiments.data.sources.arrays import clips, commonest
from fl_experiments.data.sources.table import encode_new, read_new_table
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@key_groups
def sequences(
    path: PathLike | None,
    test_path: PathLike | None,
    sequence: str | None,
    per_step: bool | None,
    axes: Sequence[int] | None,
    mirror: bool,
    val_path: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
    *,
    roles: ColumnRoles,
    choices: ColumnChoices,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=sequences`. Its arguments are the keys in conf/data/sequences.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    named = as_names(sequence) + roles.names
    if holds_arrays(paths["train"]):
        if named != as_names(roles.group) or file_format != FileFormat() or choices != ColumnChoices():
            raise InputError(
                f"{path} holds arrays named x, y, length and client, so keys about a table's columns, "
                "such as data.label and data.client, do not apply. Remove them."
            )
        return clips(read_parts(paths, axes, group=roles.group), roles, per_step, axes, mirror)
    if axes is not None or mirror:
        raise InputError(f"data.axes and data.mirror apply to arrays, but {path} is a table. Remove them.")
    if sequence is None and not any(suffix_of(file.path) == ".ts" for file in walk(paths["train"])):
        raise InputError(
            "data.sequence is not set. A table of sequences has a row for each step, and data.sequence names the "
            "column that tells the sequences apart. If each file is one sequence, join the files into one table, with "
            "a column of their names and one of their labels. If each row is a whole series after its label, as in the "
            "UCR archive's .tsv files, use data=table data.header_row=0 data.label=1."
        )
    tables = read_tables(paths, file_format, named, named_columns(choices), roles)
    files = tables[0].files or [tables[0].file]
    if suffix_of(Path(files[0])) == ".ts":  # The format names both columns.
        roles = replace(roles, label=roles.label or tables[0].label)
        sequence = sequence or "sequence"
    tables = [labelled_rows(table, roles, skip=False) for table in tables]
    return _from_steps(tables, tables[0].find(sequence, "data.sequence"), per_step, roles, choices)


def _from_steps(
    tables: Sequence[Table], sequence: str, per_step: bool | None, roles: ColumnRoles, choices: ColumnChoices
) -> Dataset:
    tables, counts = zip(*(_group_steps(table, sequence, roles.client) for table in tables), strict=True)
    lengths = np.concatenate(counts)
    ends = np.cumsum(lengths) - 1
    labels = read_labels(tables, roles)
    per_row = read_clients(tables, roles)
    del per_row["indices"], per_row["rows_in_files"]  # lists of indices count sequences
    features = InputColumns(tables, roles, choices, sequence)
    if per_step is None:
        differs_from_last_step = labels.values != labels.values[np.repeat(ends, lengths)]
        per_step = bool(differs_from_last_step[: len(tables[0])].any())
    log.info(
        "Column '%s': %d sequences of %d to %d steps, labelled per %s.",
        sequence,
        len(lengths),
        lengths.min(),
        lengths.max(),
        "step" if per_step else "sequence",
    )
    step_labels = labels.values
    if not per_step:
        labels = replace(labels, values=labels.values[ends])

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        steps = np.flatnonzero(np.repeat(np.isin(np.arange(len(lengths)), train), lengths))
        x, saved = features.encode(steps, np.repeat(owner, lengths), per_row)
        y, label_spec = labels.encode(steps if per_step else train, public_targets(features.public, roles, labels))
        target = {"y": torch.from_numpy(y)}
        rows = SequenceRows(lengths, {"x": x} | target) if per_step else SequenceRows(lengths, {"x": x}, target)
        saved |= {"source": "sequences", "sequence": sequence, **labels.encoding}
        return rows, Spec(shape=(x.shape[1],), sequential=True, labels_per_step=per_step, encoding=saved, **label_spec)

    mark = fingerprint(*features.fingerprint_parts(), labels.values, lengths, *content_of(per_row))
    classes = None
    if labels.target == "class":
        classes = commonest(labels.values, lengths) if per_step else labels.values
    per_sequence = {key: values if key == "client_names" else values[ends] for key, values in per_row.items()}

    def contents() -> Contents:
        return of_sequences(features.contents(), lengths)

    def doubt(rows: np.ndarray) -> str | None:
        return features.doubt(ends[rows], step_labels)

    return Dataset(len(lengths), encode, mark, classes, contents=contents, doubt=doubt, **per_sequence)


def _group_steps(table: Table, sequence: str, client: str | None) -> tuple[Table, np.ndarray]:
    """Each sequence's rows together, in the file's order, and their counts. Clients or files may use the same id."""
    key = read_ids(table, sequence, "data.sequence").dictionary_encode().indices.to_numpy().astype(np.int64)
    if client is not None and table.lookup(client) is not None:
        key = key * len(table) + read_ids(table, client, "data.client").dictionary_encode().indices.to_numpy()
    elif table.origin is not None:
        key = key * len(table.files) + table.origin
    _, first, group, counts = np.unique(key, return_index=True, return_inverse=True, return_counts=True)
    return table.take(np.argsort(first[group], kind="stable")), counts[np.argsort(first)]


def read_new_steps(path: Path, encoding: dict[str, Any]) -> tuple[Table, np.ndarray]:
    """A new file's table with each sequence's rows together, and their counts."""
    return _group_steps(read_new_table(path, encoding, encoding["sequence"]), encoding["sequence"], encoding["client"])


def read_new_sequences(path: Path, encoding: dict[str, Any]) -> Rows:
    """One row for each sequence of a new file."""
    table, lengths = read_new_steps(path, encoding)
    return SequenceRows(lengths, {"x": encode_new(table, encoding)})
