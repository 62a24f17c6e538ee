"""Text formats that say what their columns are: LIBSVM, Weka's ARFF, and the .ts files of time series."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
from fl_experiments.data.files.tables.table import Table
from fl_experiments.errors import InputError

_LIBSVM_START = re.compile(
    r"(?:[ \t]*(?:#.*|[-+\d.,]+[ \t]*)?\n)*+[ \t]*[-+\d.,eE]+(?:[ \t]+(?:\d+|qid):[-+\d.eE]+)+\s"
)
_LABEL_NAMES = ("1", "y", "class", "target")


def is_libsvm(text: str) -> bool:
    """Whether the first row is a label and index:value pairs. Such files mostly have no extension to tell by."""
    return bool(_LIBSVM_START.match(text + "\n" if len(text) < 1000 else text))


def read_libsvm(text: str, path: Path, wanted: Sequence[str]) -> Table:
    """The column `label`, and `xK` for the index K. The label may also be asked for as column 1, y, class or target."""
    from sklearn.datasets import load_svmlight_file

    has_lists = bool(re.search(r"^[-+\d.]+,", text, re.MULTILINE))
    with reading(path, "LIBSVM, whose rows are a label and index:value pairs in rising order"):
        x, y, ids = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True, multilabel=has_lists, query_id=True)
    check_limit(x.shape[1] - 1, "columns", path)
    check_limit(x.shape[0] * x.shape[1], "values", path)
    label = next((name for name in wanted if name in _LABEL_NAMES), "label")
    columns = {label: pa.array([[f"{each:.17g}" for each in row] for row in y] if has_lists else y)}
    columns |= {"qid": pa.array(ids)} if len(ids) else {}
    first = 0 if (x.indices == 0).any() else 1
    values = x.toarray(order="F")
    columns |= {f"x{index}": pa.array(values[:, index]) for index in range(first, x.shape[1])}
    rows = _rows_of_data(text, "#")
    return Table(str(path), columns, rows, label=label, is_sparse=True, categorical=frozenset(["qid"]))


def _rows_of_data(text: str, marks: str) -> np.ndarray:
    """The numbers of the lines that are not empty, and do not start with one of `marks`."""
    return np.array([number for number, line in enumerate(text.split("\n"), 1) if line.lstrip()[:1] not in marks])


def read_arff(text: str, path: Path) -> Table:
    """A column for each attribute. A nominal one holds categories, also if they are written as numbers."""
    from scipy.io import arff

    text = re.sub(r"""('(?:[^'\\\n]|\\.)*'|"[^"\n]*")|(?<!\S)%.*""", r"\1", text)  # Comments may follow a row.
    lines = [line.strip() for line in text.split("\n")]
    text, rows = "\n".join(lines), _rows_of_data(text, "%@")
    if re.search(r"^(?:\{|@attribute\s.*\s(?:string|relational)$)", text, re.IGNORECASE | re.MULTILINE):
        raise InputError(
            f"{path} is an ARFF file with sparse rows, or with string or relational attributes, which are not "
            "supported. Convert it to CSV, with Weka or with the Python package liac-arff."
        )
    # SciPy reads only ASCII, and takes the delimiter and the spaces around it from the first row.
    text = re.sub(r"[^\0-\x7f]+|(?<=.)%(?=[0-9A-Fa-f]{2})", lambda found: quote(found[0]), text)
    text = re.sub(r"""('(?:[^'\\\n]|\\.)*'|"[^"\n]*")|[ \t]*,[ \t]*""", lambda found: _quoted(found[1]), text)
    with reading(path, "ARFF"), ExitStack() as afterwards:
        text, dates = _without_dates(text, rows)
        afterwards.callback(csv.field_size_limit, csv.field_size_limit())  # SciPy lifts it for the whole process
        records, about = arff.loadarff(io.StringIO(text))
    check_limit(len(about.names()), "columns", path)
    columns = {}
    nominal = set()
    for place, (name, kind) in enumerate(zip(about.names(), about.types(), strict=True)):
        column = pa.array(dates[place] if place in dates else records[name].astype(float if kind == "numeric" else str))
        if kind != "numeric" or place in dates:
            coded = column.dictionary_encode()
            column = pa.array(map(unquote, coded.dictionary.to_pylist()), pa.large_string()).take(coded.indices)
        columns[unquote(name)] = column
        nominal |= {unquote(name)} if kind == "nominal" else set()
    if long := [row for row in rows if re.sub(r"'.*?'|\".*?\"|,\s*$", "", lines[row - 1]).count(",") >= len(columns)]:
        raise InputError(f"{path}, row {long[0]}: there are more cells than the {len(columns)} attributes. Correct it.")
    return Table(str(path), columns, rows, categorical=frozenset(nominal))


def _without_dates(text: str, rows: np.ndarray) -> tuple[str, dict[int, list[str]]]:
    """The text with numbers in place of its dates, of which SciPy reads few forms; and the dates, by their column."""
    lines = text.split("\n")
    declared = [number for number, line in enumerate(lines) if line.lower().startswith("@attribute")]
    dates: dict[int, list[str]] = {}
    for place, number in enumerate(declared):
        if found := re.match(r"(\S+\s+\S+\s+)date\b", lines[number], re.IGNORECASE):
            lines[number] = f"{found[1]}numeric"
            dates[place] = []
    for row in rows if dates else ():
        values = lines[row - 1].split("," if "," in lines[row - 1] else None)
        for place, column in dates.items():
            column.append(values[place])
            values[place] = "0"
        lines[row - 1] = ",".join(values)
    return "\n".join(lines), dates


def _quoted(cell: str | None) -> str:
    """A quoted name or value as one word that `unquote` restores; for None, a bare comma."""
    return (
        "," if cell is None else quote(unquote(re.sub(r"\\(.)", r"\1", cell[1:-1])), safe="?:-/<>=+()[]*&!#$;^|") or "?"
    )


def read_time_series(text: str, path: Path) -> Table:
    """The .ts format of the UEA and UCR archives, with a row for each step: `sequence`, `x1`, `x2`, ... and `label`."""
    lines = text.split("\n")
    header = {words[0]: words[1] for line in lines if line.startswith("@") and len(words := line.lower().split()) > 1}
    if header.get("@timestamps") == "true":
        raise InputError(
            f"{path} is a .ts file with time stamps, which is not supported. Save a row for each step as CSV."
        )
    has_label = "true" in (header.get("@classlabel"), header.get("@targetlabel"))
    steps: list[tuple[str, ...]] = []
    rows: list[int] = []
    for row in _rows_of_data(text, "#%@"):
        fields = lines[row - 1].split(":")
        label = [fields.pop()] if has_label else []
        series = [field.split(",") for field in fields]
        if len(set(map(len, series))) != 1 or (steps and len(steps[0]) != 1 + len(series) + len(label)):
            raise InputError(
                f"{path}, row {row}: each row needs the same number of series, all of one length within the row. "
                "Correct it, or mark a missing value with a question mark."
            )
        steps += [(str(row), *values, *label) for values in zip(*series, strict=True)]
        rows += [row] * len(series[0])
    if not steps:
        raise InputError(f"{path} has no rows below @data. Name a file that holds data.")
    names = ["sequence", *(f"x{number}" for number in range(1, len(steps[0]) - has_label)), *["label"] * has_label]
    columns = {name: pa.array(cells, pa.large_string()) for name, *cells in zip(names, *steps, strict=True)}
    nominal = frozenset(["label"] if header.get("@classlabel") == "true" else [])
    return Table(str(path), columns, np.array(rows), label="label" if has_label else None, categorical=nominal)
