"""Columns that number rows or name subjects. They say nothing about new rows, yet a model learns labels from them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa

from fl_experiments.data.files.folders import words_of
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.table import Table, name_key

FEW = 20
"""Up to so many different values are categories, whatever they look like."""
SAMPLE_ROWS = 5000
_INPUTS_TO_COMPARE = 17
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
    words = words_of(name)
    return words[-1].lower() if words else ""


def is_running_number(name: str, values: np.ndarray, sites: np.ndarray | None = None) -> bool:
    """Whether a column of numbers counts the rows, as no measurement would.

    `sites` is each row's client or file, within which the numbers may start anew.
    """
    is_clock = _last_word(name) in _CLOCKS
    if len(values) <= FEW or not (is_clock or _are_whole(values)):
        return False
    is_known = np.isfinite(values)
    values = values[is_known]
    count = len(values)
    sample = values[:: max(1, count // 1000)]
    if len(pd.unique(sample)) <= FEW:
        return False

    steps = np.diff(values)
    if is_clock and (steps >= 0).all() and (steps > 0).mean() > 0.5:
        return True
    if not _are_whole(values):
        return False
    if steps[0] and (steps == steps[0]).all():
        return True

    repeats = count - len(pd.unique(values))
    if is_named_as_id(name):
        if repeats < count / 10:
            return True
    elif _last_word(name) in _COUNTERS and (not repeats or (steps == 1).mean() > 0.9):
        return True

    # Measurements within so small a span would repeat at least this often, as birthdays do in a crowd.
    span = np.ptp(values) + 1
    expected_repeats = count + span * math.expm1(-count / span)
    if expected_repeats > 14 and repeats < expected_repeats / 4:
        return True

    if sites is None or count <= FEW * len(pd.unique(sites)):
        return False
    return _counts_up_within_sites(values, sites[is_known])


def _counts_up_within_sites(values: np.ndarray, sites: np.ndarray) -> bool:
    order = np.argsort(sites, kind="stable")
    is_same_site = np.diff(sites[order]) == 0
    return bool((np.diff(values[order])[is_same_site] == 1).all())


def _are_whole(values: np.ndarray) -> bool:
    """Whether no value has a fraction. The first rows settle that for most columns."""
    return not any((part > np.floor(part)).any() for part in (values[:100], values))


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
    train = tables[0]
    for name, column in train.columns.items():
        is_numeric = name in numbers
        if name in settled or pa.types.is_nested(column.type) or (is_numeric and not _are_whole(numbers[name])):
            continue
        if is_numeric and _orders_the_labels(name, numbers[name][: len(train)], rows[rows < len(train)], labels):
            return (
                f"{train.file}: the column '{name}' may number the rows, so that a model would learn the file's order. "
                f"If it does, leave it out with data.drop=[{name}], or take it out of data.columns. If it is a "
                f"measurement, set data.numeric=[{name}]."
            )

        keys = numbers[name][rows] if is_numeric else _shuffled_codes(tables, name)[rows]
        is_id_name = is_named_as_id(name)
        sample = _rows_to_compare(keys, fewest_keys=2 if is_id_name else FEW)
        if sample is None:
            continue
        sample_rows = rows[sample]
        other_inputs = [numbers[other][sample_rows] for other in islice(numbers, _INPUTS_TO_COMPARE) if other != name]
        labels_agree = _labels_agree(keys[sample], labels[sample_rows], is_id_name)
        inputs_agree = _inputs_agree(keys[sample], other_inputs, labels[sample_rows])

        if name not in inputs:
            if sum([labels_agree, inputs_agree, is_id_name]) >= 2:
                return alike_within(name, train.file)
        elif (
            labels_agree
            or (is_id_name and len(pd.unique(keys)) > FEW)
            or (is_numeric and _numbers_sorted_subjects(keys, labels[rows], sample, inputs_agree))
        ):
            key = "numeric" if is_numeric else "categorical"
            return (
                f"{train.file}: the column '{name}' seems to name subjects, such as patients, that have several rows. "
                f"Their rows would train and test at once. To keep each on one side, set data.group={name}. If they "
                f"are the clients, set data.client={name}. If it is an ordinary input, set data.{key}=[{name}]."
            )
    return None


def alike_within(name: str, place: object) -> str:
    """The message about a column or an array that is no input, and seems to name subjects."""
    return (
        f"{place}: rows with the same '{name}' seem to belong together, as the visits of one patient do. They would "
        f"train and test at once. To keep them on one side, set data.group={name}. If that is meant, set "
        "data.allow_repeats=true."
    )


def _orders_the_labels(name: str, column: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the numbers rise or fall from row to row, while neighbouring rows have one label far beyond chance.

    Where they do not rise or fall throughout, it is whether they are a running number.
    """
    steps = np.diff(column[rows])
    if len(rows) <= FEW or not ((steps > 0).all() or (steps < 0).all()):
        return is_running_number(name, column)
    expected_changes = _chance_to_differ(labels[rows]) * len(steps)
    return bool(_changes(labels[rows]).sum() < expected_changes - 3 * math.sqrt(expected_changes))


def _changes(values: np.ndarray) -> np.ndarray:
    """Which values differ from the next."""
    return values[1:] != values[:-1]


def _chance_to_differ(labels: np.ndarray) -> float:
    """The chance that two random rows have different labels."""
    shares = pd.Series(labels).value_counts(normalize=True)
    return 1 - float((shares**2).sum())


def _numbers_sorted_subjects(keys: np.ndarray, labels: np.ndarray, sample: np.ndarray, inputs_agree: bool) -> bool:
    """Whether whole numbers name subjects, in a file so sorted that neighbouring subjects have one label too.

    A measurement by which a file is sorted differs from that: rows with one value have several labels, or are many.
    """
    order = sample[np.argsort(keys[sample], kind="stable")]
    is_same_key = np.diff(keys[order]) == 0
    if len(pd.unique(keys)) <= max(FEW, min(60, len(keys) / 25)) or not is_same_key.any():
        return False
    has_one_label = _changes(labels[order])[is_same_key].mean() < _chance_to_differ(labels[sample]) / 10
    is_sorted = (np.diff(keys) >= 0).mean() > 0.99
    return bool(has_one_label and (inputs_agree or is_sorted))


def _shuffled_codes(tables: Sequence[Table], name: str) -> np.ndarray:
    """A number for each different cell, in an order that says nothing. An empty or absent cell is NaN."""

    def texts(table: Table) -> pa.Array:
        column = table.columns.get(name)
        if column is not None and (cells.is_text(column.type) or pa.types.is_primitive(column.type)):
            return cells.texts(table, name)
        return pa.repeat(pa.scalar("", pa.large_string()), len(table))

    coded = pa.chunked_array([texts(table) for table in tables]).combine_chunks().dictionary_encode()
    numbers = np.random.default_rng(0).permutation(len(coded.dictionary)).astype(float)
    numbers[cells.positions(coded.dictionary, cells.GAPS) >= 0] = np.nan
    return numbers[coded.indices.to_numpy()]


def _rows_to_compare(keys: np.ndarray, fewest_keys: int) -> np.ndarray | None:
    """A few thousand rows in a random order, among which keys repeat if any do.

    It is None unless they have more than `fewest_keys` different keys.
    """
    rng = np.random.default_rng(0)
    sample = rng.choice(len(keys), min(len(keys), SAMPLE_ROWS), replace=False)
    sample = sample[~np.isnan(keys[sample])]
    distinct = len(pd.unique(keys[sample]))
    if distinct <= fewest_keys:
        return None
    if len(keys) > SAMPLE_ROWS and distinct > SAMPLE_ROWS / 4:  # a random sample would hold few pairs
        last_key = np.quantile(keys[sample], SAMPLE_ROWS / len(keys))
        return rng.permutation(np.flatnonzero(keys <= last_key))
    return sample


def _labels_agree(keys: np.ndarray, labels: np.ndarray, is_id_name: bool) -> bool:
    """Whether labels differ far less among rows of one key than between rows of neighbouring keys.

    A label that follows a measurement differs as little between neighbouring values as within one.
    """
    order = np.argsort(keys, kind="stable")
    is_same_key = np.diff(keys[order]) == 0
    label_changes = _changes(labels[order])
    between_keys = label_changes[~is_same_key]
    if between_keys.sum() < (2 if is_id_name else 8):
        return False
    expected_within = between_keys.mean() * is_same_key.sum()
    return bool(expected_within >= 15 and label_changes[is_same_key].sum() < expected_within / 5)


def _inputs_agree(keys: np.ndarray, other_inputs: list[np.ndarray], labels: np.ndarray) -> bool:
    """Whether the other inputs lie far closer among rows of one key than between neighbouring keys of one label."""
    if len(other_inputs) < 3:
        return False
    order = np.lexsort((keys, labels))
    is_same_key = np.diff(keys[order]) == 0
    values = np.nan_to_num(np.stack(other_inputs, axis=1)[order])
    distances = (np.abs(np.diff(values, axis=0)) / (values.std(0) + 1e-300)).mean(1)
    within = distances[is_same_key]
    between = distances[~is_same_key]
    return bool(len(within) >= 20 and len(between) >= 4 and np.median(within) < np.median(between) / 3)
