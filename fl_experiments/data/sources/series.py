"""Time series to forecast: windows from a table with a row for each step."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_experiments.data.contents import Contents, of_columns
from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import PathLike, paths_by_split
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.features import InputColumns, named_columns
from fl_experiments.data.files.tables.formats import read_tables
from fl_experiments.data.files.tables.labels import client_numbers, label_columns, read_clients
from fl_experiments.data.files.tables.table import Table, as_names
from fl_experiments.data.files.tables.times import Timeline, time_column
from fl_experiments.data.keys import ColumnChoices, ColumnRoles, FileFormat, key_groups
from fl_experiments.data.rows import Rows
from fl_experiments.data.sources.table import encode_new
from fl_experiments.data.windows import SplitByTime, WindowRows, any_within
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)


@key_groups
def series(
    path: PathLike | None,
    label: Any,
    client: str | None,
    series: str | None,
    time: str | None,
    time_format: str | None,
    window: int,
    horizon: int,
    gaps: str,
    cuts: str,
    marks: bool | None,
    lookalikes: str,
    *,
    choices: ColumnChoices,
    file_format: FileFormat,
) -> Dataset:
    """The source `data=series`. Its arguments are the keys in conf/data/series.yaml."""
    roles = ColumnRoles(client=client, lookalikes=lookalikes)
    named = as_names([*as_names(label), client, series, time or None])
    table, *held = read_tables(
        paths_by_split(path, None, None, None, marks), file_format, named, named_columns(choices)
    )
    if held:
        raise InputError(
            f"{path} marks rows as {held[0].split}, but series are split by time. Remove the marks, and set "
            "data.test_fraction and data.val_fraction. If the words mean something else, set data.marks=false."
        )
    names = list(dict.fromkeys(label_columns(table, label)))
    time = time_column(table, time)
    if time is None and (time_format or gaps != "skip"):
        raise no_effect("data.time_format" if time_format else "data.gaps", "data.time='' names no stamps")
    series = series and table.find(series, "data.series")
    per_row = read_clients([table], roles)
    owner = per_row.get("client", np.zeros(len(table), np.int64))
    line = Timeline.of(replace(table, indices=np.arange(len(table))), owner, series, time, time_format)
    order = line.table.indices
    owner = owner[order]
    clients = list(per_row.get("client_names", ()))
    if not clients and choices.scale == "client":
        raise InputError("data.scale=client needs series that name their clients. Set data.client, or remove it.")
    labels = _labels(line.table, names)
    others = as_names([series, time])
    features = InputColumns([line.table], roles, _with_labels(choices, table, names, [*others, client]), *others)

    length = np.repeat(line.lengths, line.lengths)
    starts = np.flatnonzero((line.position >= window) & (line.position + horizon <= length))
    if not len(starts):
        raise InputError(
            f"{table.file}: the longest series has {line.lengths.max():,} steps, fewer than data.window={window} and "
            f"data.horizon={horizon} together. Lower them, or check data.client and data.series."
        )
    check_limit(256 * (window + horizon) * len(features.columns), "values", "A batch of windows", "Lower data.window.")
    step = line.usual_step() if time and gaps == "skip" else None
    is_whole = _whole_windows(line, labels, starts, window, horizon, step)
    window_owner = owner[starts]
    saved = {"source": "series", "labels": names, "series": series, "time": time, "time_format": time_format}

    def encode(train: np.ndarray, dealt: np.ndarray) -> tuple[Rows, Spec]:
        is_start = np.isin(np.arange(len(labels)), starts[train])
        steps = np.arange(len(labels))
        is_past = any_within(is_start, (steps - horizon + 1).clip(0), (steps + window + 1).clip(max=len(steps)))
        x, columns = features.encode(np.flatnonzero(is_past), owner, {"client": owner, "client_names": clients})
        units = np.array([column["scale"][:1] for column in columns["columns"][: len(names)]]).T
        if choices.scale != "none" and features.public is None:
            by_client = window_owner[train] if choices.scale == "client" else None
            units = _usual_changes(labels, starts[train], window, horizon, by_client, len(clients))
        rows = WindowRows(labels, x.numpy()[:, len(names) :], starts, _units_of(units, window_owner), window, horizon)
        scaled_clients = clients if len(units) > 1 else []
        encoding = saved | columns | {"step": step, "units": units.tolist(), "clients": scaled_clients}
        outputs = tuple(f"{name}+{ahead}" for ahead in range(1, horizon + 1) for name in names)
        return rows, Spec("regression", (window, x.shape[1]), len(outputs), outputs, encoding=encoding)

    def contents() -> Contents:
        """Hashes of each window's start time and values there, by which `init_from` finds it in any window size."""
        return of_columns([line.times[starts], *np.nan_to_num(labels[starts]).T, *np.nan_to_num(labels[starts - 1]).T])

    mark = fingerprint(*features.fingerprint_parts(), line.times, line.lengths, window_owner, starts, is_whole)
    return Dataset(
        len(starts),
        encode,
        fingerprint(mark, repr((names, clients, window, horizon))),
        client=window_owner if clients else None,
        client_names=tuple(clients),
        indices=np.asarray(order)[starts],
        rows_in_files=len(table),
        contents=contents,
        by_time=SplitByTime(line, starts, horizon, is_whole, is_shared=cuts == "shared" and time is not None),
    )


def _labels(table: Table, names: list[str]) -> np.ndarray:
    """Steps × labels, with NaN for a missing value."""
    fix = "Correct it, or leave the cell empty."
    labels = np.stack([cells.checked_numbers(table, table.find(name, "data.label"), fix) for name in names], axis=1)
    if (empty := np.isnan(labels).all(0)).any():
        raise InputError(f"{table.file}: the column '{names[empty.argmax()]}' holds no number. Check data.label.")
    return labels


def _with_labels(choices: ColumnChoices, table: Table, names: list[str], reserved: list[Any]) -> ColumnChoices:
    """The user's choices with the labels as the first inputs, since a forecast starts from their past."""
    for key in ("drop", "categorical"):
        if both := [name for name in as_names(getattr(choices, key)) if table.lookup(name) in names]:
            raise InputError(f"data.{key} names the label '{both[0]}', whose past values are inputs. Remove it there.")
    taken = [table.lookup(name) for name in as_names(reserved)]
    if both := [name for name in names if name in taken]:
        raise InputError(f"data.label: '{both[0]}' is the column of times, clients or series. Name another.")
    columns = as_names(choices.columns) or [name for name in table.columns if name not in taken]
    return replace(choices, columns=[*names, *columns], numeric=[*names, *as_names(choices.numeric)])


def _whole_windows(
    line: Timeline, labels: np.ndarray, starts: np.ndarray, window: int, horizon: int, step: float | None
) -> np.ndarray:
    """Which windows have every label, and stamps that are one `step` apart. Filling in would invent targets."""
    is_whole = np.ones(len(starts), bool)
    follows_gap = np.zeros(len(labels), bool) if step is None else line.follows_gap(step)
    to_ignore = "Resample the series to even steps or, to count the rows as steps, set data.gaps=ignore."
    for marked, reach, problem, fix in (
        (follows_gap, window - 1, "a gap in time", to_ignore),
        (np.isnan(labels).any(1), window, "a missing label", "Fill in the values, or lower data.window."),
    ):
        lost = any_within(marked, starts - reach, starts + horizon)
        is_whole &= ~lost
        if not is_whole.any():
            raise line.table.error(marked.argmax(), f"{problem}. Every window has such a flaw. {fix}")
        if lost.any():
            log.warning(
                "%d of %d windows are not used, since they hold %s (first: %s).",
                lost.sum(),
                len(lost),
                problem,
                line.table.place(marked.argmax()),
            )
    return is_whole


def _usual_changes(
    labels: np.ndarray, starts: np.ndarray, window: int, horizon: int, owner: np.ndarray | None, clients: int
) -> np.ndarray:
    """The root mean square of these windows' differences from their last values: pooled, then each client's."""
    last = labels[starts - 1]
    squares = sum((labels[starts + offset] - last) ** 2 for offset in range(-window, horizon)) / (window + horizon)
    pooled = np.mean(squares, axis=0)
    mean_squares = np.where(pooled > 0, pooled, 1.0)[None]
    if owner is not None:
        by_client = pd.DataFrame(squares).groupby(owner).mean().reindex(range(clients)).to_numpy()
        mean_squares = np.concatenate([mean_squares, np.where(by_client > 0, by_client, mean_squares)])
    return np.sqrt(mean_squares)


def _units_of(units: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """The units of each window, given its client or -1. They are the pooled ones unless each client has its own."""
    return units[owner + 1 if len(units) > 1 else np.zeros_like(owner)]


@dataclass(eq=False)
class LastWindows(WindowRows):
    """The last window of each series in a new table.

    Attributes:
        ids: For each window, the columns that name its series, and its last stamp.
        clients: The name of each window's client, or None if the table names none.
    """

    names: list[str]
    ids: pd.DataFrame
    clients: np.ndarray | None

    def forecasts(self, outputs: pd.DataFrame) -> pd.DataFrame:
        """A row for each series and step ahead, in the data's units, from the model's output for each window."""
        changes = outputs.to_numpy().reshape(len(self), -1, len(self.names))
        values = self.labels[self.starts - 1, None] + changes * self.units[:, None]
        horizon = values.shape[1]
        ids = self.ids.loc[self.ids.index.repeat(horizon)].reset_index(drop=True)
        ids["steps_ahead"] = np.tile(np.arange(1, horizon + 1), len(self))
        return pd.concat([ids, pd.DataFrame(values.reshape(len(ids), -1), columns=self.names)], axis=1)


def read_new_series(path: Path, spec: Spec) -> LastWindows:
    """The window that ends each series of a table to forecast from."""
    saved = spec.encoding
    window = spec.shape[0]
    wanted = [column["within"] for column in saved["columns"]]
    table = read_tables(paths_by_split(path, None, None, None, False), FileFormat(**saved["layout"]), wanted)[0]
    column = saved["client"] and table.lookup(saved["client"])
    named = read_clients([table], ColumnRoles(client=column, lookalikes="keep"))
    owner = named.get("client", np.zeros(len(table), np.int64))
    table = replace(table, indices=np.arange(len(table)))
    line = Timeline.of(table, owner, saved["series"], saved["time"], saved["time_format"])
    table = line.table
    labels = _labels(table, saved["labels"])
    ends = np.cumsum(line.lengths)
    _require_whole_last_windows(line, labels, window, saved["step"])
    others = encode_new(table, saved).numpy()[:, len(saved["labels"]) :]
    known = client_numbers(table, saved["client"], saved["clients"])
    units = _units_of(np.array(saved["units"]), np.full(len(ends), -1) if known is None else known[ends - 1])
    clients = None
    ids = {}
    if "client" in named:
        clients = np.array(named["client_names"], object)[owner[table.indices][ends - 1]]
        ids[column or "client"] = clients
    for name, heading in ((saved["series"], saved["series"]), (saved["time"], f"last_{saved['time']}")):
        if name is not None:
            ids[heading] = cells.texts(table, table.find(name, "data.series")).take(ends - 1).to_pylist()
    frame = pd.DataFrame(ids, index=range(len(ends)))
    return LastWindows(labels, others, ends, units, window, 0, saved["labels"], frame, clients)


def _require_whole_last_windows(line: Timeline, labels: np.ndarray, window: int, step: float | None) -> None:
    """Refuse a series whose last window is too short, lacks a label, or has stamps that are not one `step` apart."""
    table = line.table
    ends = np.cumsum(line.lengths)
    if (short := line.lengths < window).any():
        raise table.error(
            ends[short.argmax()] - 1,
            f"the series that ends here has {line.lengths[short.argmax()]} steps, and the model reads {window}. Add "
            "earlier rows, or remove the series.",
        )
    from_the_end = np.repeat(line.lengths, line.lengths) - line.position
    if (lacking := np.isnan(labels).any(1) & (from_the_end <= window)).any():
        raise table.error(
            lacking.argmax(),
            f"a label is missing within a series' last {window} steps, which the model reads. Fill it in. If the row "
            "is one to forecast, remove it.",
        )
    if step and (uneven := line.follows_gap(step) & (from_the_end < window)).any():
        raise table.error(
            uneven.argmax(),
            f"this row is not one step of training after the row before it. The model reads each series' last {window} "
            "steps, so resample those to the spacing of the training data.",
        )
