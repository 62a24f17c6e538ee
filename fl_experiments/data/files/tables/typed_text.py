"""Text formats that say what their columns are: LIBSVM, Weka's ARFF, and the .ts files of time series."""

import csv
import io
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
from fl_experiments.data.files.tables.table import Table
from fl_experiments.errors import InputError

_LIBSVM_START = re.compile(
    r"(?:[ \t]*(?:#.*|[-+\d.,]+[ \t]*)?\n)*+"  # empty lines, comments, and rows of nothing but a label
    r"[ \t]*[-+\d.,eE]+(?:[ \t]+(?:\d+|qid):[-+\d.eE]+)+(?:\s|\Z)"
)
_ARFF_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"[^"\n]*")"""
"""A name or a value in single or double quotes."""


def _rows_of_data(text: str, marks: tuple[str, ...]) -> np.ndarray:
    """The numbers of the lines that are not empty, and do not start with one of `marks`."""
    lines = enumerate((line.lstrip() for line in text.split("\n")), 1)
    return np.array([number for number, line in lines if line and not line.startswith(marks)])


def is_libsvm(text: str) -> bool:
    """Whether the first row is a label and index:value pairs. Such files mostly have no extension to tell by."""
    return bool(_LIBSVM_START.match(text))


def read_libsvm(text: str, path: Path) -> Table:
    """A LIBSVM file's text as a table with the columns `label`, any `qid`, and `xK` for the index K."""
    from sklearn.datasets import load_svmlight_file

    is_multilabel = bool(re.search(r"^[-+\d.]+,", text, re.MULTILINE))
    with reading(path, "LIBSVM, whose rows are a label and index:value pairs in rising order"):
        content = io.BytesIO(text.encode())
        x, y, query_ids = load_svmlight_file(content, zero_based=True, multilabel=is_multilabel, query_id=True)
    check_limit(x.shape[1] - 1, "columns", path)
    check_limit(x.shape[0] * x.shape[1], "values", path)

    if is_multilabel:
        y = [[f"{label:.17g}" for label in row] for row in y]
    columns = {"label": pa.array(y)}
    if len(query_ids):
        columns["qid"] = pa.array(query_ids)
    first_index = 0 if (x.indices == 0).any() else 1
    values = x.toarray(order="F")
    columns |= {f"x{index}": pa.array(values[:, index]) for index in range(first_index, x.shape[1])}
    rows = _rows_of_data(text, ("#",))
    return Table(str(path), columns, rows, label="label", is_sparse=True, categorical=frozenset(["qid"]))


def read_arff(text: str, path: Path) -> Table:
    """An ARFF file's text as a table. A nominal attribute holds categories, also if they are written as numbers."""
    without_comments = re.sub(rf"({_ARFF_QUOTED})|(?<!\S)%.*", r"\1", text)  # A comment may also follow a row.
    lines = [line.strip() for line in without_comments.split("\n")]
    text = "\n".join(lines)
    rows = _rows_of_data(text, ("%", "@"))
    if re.search(r"^(?:\{|@attribute\s.*\s(?:string|relational)$)", text, re.IGNORECASE | re.MULTILINE):
        raise InputError(
            f"{path} is an ARFF file with sparse rows, or with string or relational attributes, which are not "
            "supported. Convert it to CSV, with Weka or with the Python package liac-arff."
        )
    with reading(path, "ARFF"):
        text, dates = _without_dates(_escape_for_scipy(text), rows)
        records, attributes = _load_with_scipy(text)
    check_limit(len(attributes.names()), "columns", path)

    columns = {}
    nominal = set()
    for position, (escaped_name, kind) in enumerate(zip(attributes.names(), attributes.types(), strict=True)):
        name = unquote(escaped_name)
        if position in dates:
            columns[name] = _unescape(dates[position])
        elif kind == "numeric":
            columns[name] = pa.array(records[escaped_name].astype(float))
        else:
            columns[name] = _unescape(records[escaped_name].astype(str))
        if kind == "nominal":
            nominal.add(name)

    for row in rows:  # SciPy ignores surplus cells.
        delimiters = re.sub(r"'.*?'|\".*?\"|,\s*$", "", lines[row - 1]).count(",")
        if delimiters >= len(columns):
            raise InputError(f"{path}, row {row}: there are more cells than the {len(columns)} attributes. Correct it.")
    return Table(str(path), columns, rows, categorical=frozenset(nominal))


def _load_with_scipy(text: str) -> tuple[Any, Any]:
    from scipy.io import arff

    field_size_limit = csv.field_size_limit()
    try:
        return arff.loadarff(io.StringIO(text))
    finally:
        csv.field_size_limit(field_size_limit)  # SciPy lifts it for the whole process.


def _escape_for_scipy(text: str) -> str:
    """The text with each name and value as one word of ASCII, escaped as in a URL, and without spaces around commas.

    SciPy reads only ASCII, and takes the delimiter and the spaces around it from the first row.
    """

    def as_word_or_comma(match: re.Match[str]) -> str:
        if match[1] is None:
            return ","
        value = re.sub(r"\\(.)", r"\1", match[1][1:-1])
        return quote(unquote(value), safe="?:-/<>=+()[]*&!#$;^|") or "?"

    text = re.sub(r"[^\0-\x7f]+|(?<=.)%(?=[0-9A-Fa-f]{2})", lambda match: quote(match[0]), text)
    return re.sub(rf"({_ARFF_QUOTED})|[ \t]*,[ \t]*", as_word_or_comma, text)


def _unescape(cells: Any) -> pa.Array:
    coded = pa.array(cells).dictionary_encode()
    return pa.array(map(unquote, coded.dictionary.to_pylist()), pa.large_string()).take(coded.indices)


def _without_dates(text: str, rows: np.ndarray) -> tuple[str, dict[int, list[str]]]:
    """The text with numbers in place of its dates, of which SciPy reads few forms; and the dates, by their column."""
    lines = text.split("\n")
    declarations = [number for number, line in enumerate(lines) if line.lower().startswith("@attribute")]
    dates: dict[int, list[str]] = {}
    for position, number in enumerate(declarations):
        if match := re.match(r"(\S+\s+\S+\s+)date\b", lines[number], re.IGNORECASE):
            lines[number] = f"{match[1]}numeric"
            dates[position] = []
    if not dates:
        return text, dates
    for row in rows:
        line = lines[row - 1]
        values = line.split(",") if "," in line else line.split()
        for position, column in dates.items():
            column.append(values[position])
            values[position] = "0"
        lines[row - 1] = ",".join(values)
    return "\n".join(lines), dates


def read_time_series(text: str, path: Path) -> Table:
    """The .ts format of the UEA and UCR archives, with a row for each step: `sequence`, `x1`, `x2`, ... and `label`."""
    lines = text.split("\n")
    declarations = (line.lower().split() for line in lines if line.startswith("@"))
    header = {words[0]: words[1] for words in declarations if len(words) > 1}
    if header.get("@timestamps") == "true":
        raise InputError(
            f"{path} is a .ts file with time stamps, which is not supported. Save a row for each step as CSV."
        )
    has_classes = header.get("@classlabel") == "true"
    has_label = has_classes or header.get("@targetlabel") == "true"

    steps: list[tuple[str, ...]] = []
    rows: list[int] = []
    series_count = 0
    for row in _rows_of_data(text, ("#", "%", "@")):
        fields = lines[row - 1].split(":")
        label = [fields.pop()] if has_label else []
        series = [field.split(",") for field in fields]
        series_count = series_count or len(series)
        if len(set(map(len, series))) != 1 or len(series) != series_count:
            raise InputError(
                f"{path}, row {row}: each row needs the same number of series, all of one length within the row. "
                "Correct it, or mark a missing value with a question mark."
            )
        steps += [(str(row), *values, *label) for values in zip(*series, strict=True)]
        rows += [row] * len(series[0])
    if not steps:
        raise InputError(f"{path} has no rows below @data. Name a file that holds data.")

    names = ["sequence", *(f"x{number}" for number in range(1, series_count + 1))]
    if has_label:
        names.append("label")
    columns = {name: pa.array(cells, pa.large_string()) for name, *cells in zip(names, *steps, strict=True)}
    categorical = frozenset(["label"] if has_classes else [])
    return Table(str(path), columns, np.array(rows), label="label" if has_label else None, categorical=categorical)
