"""Columns that number rows or name subjects. They say nothing about new rows, yet a model learns labels from them."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from fl_experiments.data.files import cells
from fl_experiments.data.files.folders import words_of
from fl_experiments.data.files.table import Table, name_key

FEW = 20
"""Up to so many different values are categories, whatever they look like."""
SAMPLE_ROWS = 5000
_SUBJECT = re.compile(r"(patient|subject|participant|person|user|customer)(id|no|nr|num|number|code)?|mrn|uu?id")


def is_named_as_id(name: str) -> bool:
    """Whether a column is called as ids are: `id`, `visit_id`, `PatientNo`, `subject`."""
    return [word.lower() for word in words_of(name)[-1:]] == ["id"] or bool(_SUBJECT.fullmatch(name_key(name)))


def is_running_number(name: str, values: np.ndarray, sites: np.ndarray | None = None) -> bool:
    """Whether a column of numbers gives each row its own whole number, as no measurement would.

    `sites` is each row's client or file, within which the numbers may start anew.
    """
    if len(values) <= FEW or not _are_whole(values):
        return False
    known = ~np.isnan(values)
    values, rows = values[known], int(known.sum())
    if rows <= FEW or len(pd.unique(values[:: max(1, rows // 1000)])) <= FEW:
        return False
    steps = np.diff(values)
    if (steps > 0).all() or (steps < 0).all():
        return True
    repeats, span = rows - len(pd.unique(values)), np.ptp(values) + 1
    # Measurements within so small a span would repeat at least this often, as birthdays do in a crowd.
    expected = rows + span * math.expm1(-rows / span)
    if (repeats < rows / 10 and is_named_as_id(name)) or (expected > 14 and repeats < expected / 4):
        return True
    if sites is None or rows <= FEW * len(pd.unique(sites)):
        return False
    order = np.argsort(sites[known], kind="stable")
    return bool((np.diff(values[order]) == 1)[np.diff(sites[known][order]) == 0].all())


def _are_whole(values: np.ndarray) -> bool:
    return not any((part % 1 > 0).any() for part in (values[:100], values))  # the first rows settle most columns


def undeclared_group(
    table: Table,
    rows: np.ndarray,
    labels: np.ndarray,
    numbers: Mapping[str, np.ndarray],
    inputs: Collection[str],
    settled: Collection[str | None],
) -> str | None:
    """The message about a column that seems to name subjects with several rows each, or None if there is none.

    Args:
        table: The training table.
        rows: Its rows to look at: one for each set of copies, or each declared group.
        labels: Each row's class, or its targets.
        numbers: The input columns that hold numbers.
        inputs: The names of all input columns.
        settled: The columns whose role the user has stated.
    """
    if labels.ndim > 1:
        labels = labels[:, 0] > np.median(labels[:, 0])
    for name, column in table.columns.items():
        if name in settled or pa.types.is_nested(column.type):
            continue
        if name in numbers and not _are_whole(numbers[name]):
            continue
        keys = numbers[name][rows] if name in numbers else _shuffled_codes(table, name)[rows]
        chosen = _rows_to_compare(keys, FEW if not is_named_as_id(name) else 4)
        if chosen is None:
            continue
        others = [numbers[other][rows[chosen]] for other in [*numbers][:17] if other != name]
        evidence = (
            _labels_agree(keys[chosen], labels[rows[chosen]], name),
            _inputs_agree(keys[chosen], others, labels[rows[chosen]]),
        )
        if name in inputs and _is_id_as_input(name, keys, *evidence, name in numbers):
            if name in numbers and is_running_number(name, numbers[name]):
                return (
                    f"{table.file}: the column '{name}' numbers the rows, so a model would learn the file's order. "
                    "Take it out of data.columns. If it is a measurement, add it to data.numeric."
                )
            return (
                f"{table.file}: the column '{name}' seems to name subjects, such as patients, that have several rows. "
                f"Their rows would train and test at once. To keep each on one side, set data.group={name}. If they "
                f"are the clients, set data.client={name}. If it is an ordinary input, add it to "
                f"data.{'numeric' if name in numbers else 'categorical'}."
            )
        if name not in inputs and sum(evidence) + is_named_as_id(name) > 1:
            return (
                f"{table.file}: rows with the same '{name}' are much alike, as the visits of one patient are. They "
                f"would train and test at once. To keep them on one side, set data.group={name}. If that is meant, "
                "set data.allow_repeats=true."
            )
    return None


def _is_id_as_input(name: str, keys: np.ndarray, by_labels: bool, by_inputs: bool, is_numeric: bool) -> bool:
    kinds = len(pd.unique(keys))
    if by_labels or (is_named_as_id(name) and kinds > FEW):
        return True
    if not is_numeric or kinds <= FEW:
        return False
    counts_up = np.isin(np.diff(keys), (0, 1)).all()
    return bool(by_inputs or counts_up or is_running_number(name, keys))


def _shuffled_codes(table: Table, name: str) -> np.ndarray:
    """A number for each different cell, in an order that says nothing. An empty cell is NaN."""
    if not cells.is_text(table.columns[name].type) and not pa.types.is_primitive(table.columns[name].type):
        return np.full(len(table), np.nan)
    coded = cells.texts(table, name).dictionary_encode()
    numbers = np.random.default_rng(0).permutation(len(coded.dictionary)).astype(float)
    numbers[cells.positions(coded.dictionary, cells.GAPS) >= 0] = np.nan
    return numbers[coded.indices.to_numpy()]


def _rows_to_compare(keys: np.ndarray, fewest_kinds: int) -> np.ndarray | None:
    """A few thousand rows in a random order, among which keys repeat if any do. None if the keys are too few."""
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(keys), min(len(keys), SAMPLE_ROWS), replace=False)
    chosen = chosen[~np.isnan(keys[chosen])]
    kinds = len(pd.unique(keys[chosen]))
    if kinds <= fewest_kinds:
        return None
    if len(keys) > SAMPLE_ROWS and kinds > SAMPLE_ROWS / 4:  # a random sample would hold few pairs
        return rng.permutation(np.flatnonzero(keys <= np.quantile(keys[chosen], SAMPLE_ROWS / len(keys))))
    return chosen


def _labels_agree(keys: np.ndarray, labels: np.ndarray, name: str) -> bool:
    """Whether labels differ far less among rows of one key than between rows of neighbouring keys.

    A label that follows a measurement differs as little between neighbouring values as within one.
    """
    order = np.argsort(keys, kind="stable")
    same, differs = np.diff(keys[order]) == 0, labels[order][1:] != labels[order][:-1]
    if differs[~same].sum() < (2 if is_named_as_id(name) else 8):
        return False
    expected = differs[~same].mean() * same.sum()
    return bool(expected >= 15 and differs[same].sum() < expected / 5)


def _inputs_agree(keys: np.ndarray, others: list[np.ndarray], labels: np.ndarray) -> bool:
    """The same for the other inputs, among rows of one label."""
    if len(others) < 3:
        return False
    order = np.lexsort((keys, labels))
    same = np.diff(keys[order]) == 0
    values = np.nan_to_num(np.stack(others, axis=1)[order])
    distance = (np.abs(np.diff(values, axis=0)) / (values.std(0) + 1e-300)).mean(1)
    return bool(same.sum() >= 20 and (~same).sum() >= 4 and np.median(distance[same]) < np.median(distance[~same]) / 3)
