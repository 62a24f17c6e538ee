"""Columns that number rows or name subjects. They say nothing about new rows, yet a model learns labels from them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from fl_experiments.data.files.folders import words_of
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.table import Table, name_key

FEW = 20
"""Up to so many different values are categories, whatever they look like."""
SAMPLE_ROWS = 5000
_SUBJECT = re.compile(
    r"(patient|subject|participant|person|user|customer|speaker|writer|donor|animal|mouse|lesion)"
    r"(id|no|nr|num|number|code)?|mrn|uu?id"
)
_COUNTERS = ("id", "no", "nr", "number", "index", "idx", "record", "row")
_CLOCKS = ("time", "timestamp")


def is_named_as_id(name: str) -> bool:
    """Whether a column is called as ids are: `id`, `visit_id`, `PatientNo`, `subject`."""
    return _last_word(name) == "id" or bool(_SUBJECT.fullmatch(name_key(name)))


def _last_word(name: str) -> str:
    return "".join(words_of(name)[-1:]).lower()


def is_running_number(name: str, values: np.ndarray, sites: np.ndarray | None = None) -> bool:
    """Whether a column of numbers counts the rows, as no measurement would.

    `sites` is each row's client or file, within which the numbers may start anew.
    """
    is_clock = _last_word(name) in _CLOCKS
    if len(values) <= FEW or not (is_clock or _are_whole(values)):
        return False
    known = np.isfinite(values)
    values = values[known]
    rows = int(known.sum())
    if rows <= FEW or len(pd.unique(values[:: max(1, rows // 1000)])) <= FEW:
        return False
    steps = np.diff(values)
    if is_clock and (steps >= 0).all() and (steps > 0).mean() > 0.5:
        return True
    if not _are_whole(values):
        return False
    if steps[0] and (steps == steps[0]).all():
        return True
    repeats = rows - len(pd.unique(values))
    span = np.ptp(values) + 1
    if (is_named_as_id(name) and repeats < rows / 10) or (
        _last_word(name) in _COUNTERS and (not repeats or ((steps == 1).mean() > 0.9 and not is_named_as_id(name)))
    ):
        return True
    # Measurements within so small a span would repeat at least this often, as birthdays do in a crowd.
    expected = rows + span * math.expm1(-rows / span)
    if expected > 14 and repeats < expected / 4:
        return True
    if sites is None or rows <= FEW * len(pd.unique(sites)):
        return False
    order = np.argsort(sites[known], kind="stable")
    return bool((np.diff(values[order]) == 1)[np.diff(sites[known][order]) == 0].all())


def _are_whole(values: np.ndarray) -> bool:
    return not any((part > np.floor(part)).any() for part in (values[:100], values))  # the first rows settle most


def undeclared_group(
    tables: Sequence[Table],
    rows: np.ndarray,
    labels: np.ndarray,
    numbers: Mapping[str, np.ndarray],
    inputs: Collection[str],
    settled: Collection[str | None],
) -> str | None:
    """The message about a column that seems to name subjects or to number rows, or None if there is none.

    Args:
        tables: The training table, and any others. The other arguments count their rows end to end.
        rows: The rows to look at: one for each set of copies, or each declared group.
        labels: Each row's class, or its targets.
        numbers: The input columns that hold numbers.
        inputs: The names of all input columns.
        settled: The columns whose role the user has stated.
    """
    if labels.ndim > 1:
        labels = labels[:, 0] > np.median(labels[:, 0])
    file = tables[0].file
    trained = rows[rows < len(tables[0])]
    for name, column in tables[0].columns.items():
        if name in settled or pa.types.is_nested(column.type) or (name in numbers and not _are_whole(numbers[name])):
            continue
        if name in numbers and _orders_the_labels(name, numbers[name][: len(tables[0])], trained, labels):
            return (
                f"{file}: the column '{name}' may number the rows, so that a model would learn the file's order. If it "
                f"does, leave it out with data.drop=[{name}], or take it out of data.columns. If it is a measurement, "
                f"set data.numeric=[{name}]."
            )
        keys = numbers[name][rows] if name in numbers else _shuffled_codes(tables, name)[rows]
        chosen = _rows_to_compare(keys, FEW if not is_named_as_id(name) else 2)
        if chosen is None:
            continue
        others = [numbers[other][rows[chosen]] for other in [*numbers][:17] if other != name]
        by_labels = _labels_agree(keys[chosen], labels[rows[chosen]], name)
        by_inputs = _inputs_agree(keys[chosen], others, labels[rows[chosen]])
        is_id = by_labels or (is_named_as_id(name) and len(pd.unique(keys)) > FEW)
        if name in inputs and (is_id or (name in numbers and _numbers_subjects(keys, labels[rows], chosen, by_inputs))):
            return (
                f"{file}: the column '{name}' seems to name subjects, such as patients, that have several rows. "
                f"Their rows would train and test at once. To keep each on one side, set data.group={name}. If they "
                f"are the clients, set data.client={name}. If it is an ordinary input, set "
                f"data.{'numeric' if name in numbers else 'categorical'}=[{name}]."
            )
        if name not in inputs and by_labels + by_inputs + is_named_as_id(name) > 1:
            return alike_within(name, file)
    return None


def alike_within(name: str, place: object) -> str:
    """The message about a column or an array that is no input, and seems to name subjects."""
    return (
        f"{place}: rows with the same '{name}' seem to belong together, as the visits of one patient do. They would "
        f"train and test at once. To keep them on one side, set data.group={name}. If that is meant, set "
        "data.allow_repeats=true."
    )


def _orders_the_labels(name: str, whole: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the numbers rise or fall from row to row, while neighbouring rows have one label far beyond chance."""
    values = whole[rows]
    labels = labels[rows]
    steps = np.diff(values)
    if len(values) <= FEW or not ((steps > 0).all() or (steps < 0).all()):
        return is_running_number(name, whole)
    expected = _chance_to_differ(labels) * len(steps)
    return bool((labels[1:] != labels[:-1]).sum() < expected - 3 * math.sqrt(expected))


def _chance_to_differ(labels: np.ndarray) -> float:
    return 1 - float((pd.Series(labels).value_counts(normalize=True) ** 2).sum())


def _numbers_subjects(keys: np.ndarray, labels: np.ndarray, chosen: np.ndarray, by_inputs: bool) -> bool:
    """Whether whole numbers name subjects, in a file so sorted that neighbouring subjects have one label too.

    A measurement by which a file is sorted differs from that: rows with one value have several labels, or are many.
    """
    kinds = len(pd.unique(keys))
    order = chosen[np.argsort(keys[chosen], kind="stable")]
    same = np.diff(keys[order]) == 0
    if kinds <= max(FEW, min(60, len(keys) / 25)) or not same.any():
        return False
    has_one_label = (labels[order][1:] != labels[order][:-1])[same].mean() < _chance_to_differ(labels[chosen]) / 10
    return bool(has_one_label and (by_inputs or (np.diff(keys) >= 0).mean() > 0.99))


def _shuffled_codes(tables: Sequence[Table], name: str) -> np.ndarray:
    """A number for each different cell, in an order that says nothing. An empty or absent cell is NaN."""

    def texts(table: Table) -> pa.Array:
        column = table.columns.get(name)
        is_plain = column is not None and (cells.is_text(column.type) or pa.types.is_primitive(column.type))
        return cells.texts(table, name) if is_plain else pa.repeat(pa.scalar("", pa.large_string()), len(table))

    coded = pa.chunked_array([texts(table) for table in tables]).combine_chunks().dictionary_encode()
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
    same = np.diff(keys[order]) == 0
    differs = labels[order][1:] != labels[order][:-1]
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
