"""A table's rows as series of steps, and the time stamps that say which steps follow each other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fl_experiments.core.plan import positions_within
from fl_experiments.data.files.quoting import listed, quoted
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.labels import read_ids
from fl_experiments.data.files.tables.table import Table, name_key
from fl_experiments.errors import InputError

TIME_NAMES = ("time", "timestamp", "date", "datetime", "ds", "t", "step")
JITTER = 0.15
"""The share by which two stamps may be more or less than a step apart. It covers months, and days of 23 hours."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """A table in which each series' rows stand together, and ascend in time.

    Attributes:
        lengths: The number of rows of each series.
        times: Each row's stamp as a number, which for a date is seconds. Without stamps, its place in its series.
    """

    table: Table
    lengths: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, table: Table, owner: np.ndarray, series: str | None, time: str | None, form: str | None) -> "Timeline":
        """`owner` numbers each row's client. `series` and `time` name columns, and `form` is `data.time_format`."""
        key = owner.astype(np.int64)
        if series is not None:
            key = key * len(table) + read_ids(table, series, "data.series").dictionary_encode().indices.to_numpy()
        table = table.take(np.argsort(key, kind="stable"))
        lengths = np.unique(key, return_counts=True)[1]
        if time is None:
            return cls(table, lengths, positions_within(lengths).astype(float))
        time = table.find(time, "data.time")
        line = cls(table, lengths, _stamps(table, time, form))
        if (wrong := line.intervals <= 0).any():
            row = int(wrong.argmax())
            stamp = cells.texts(table, time)[row].as_py()
            problem = "repeats" if line.intervals[row] == 0 else "is earlier than"
            fix = "Keep one row for each time" if problem == "repeats" else "Sort each series by time"
            raise table.error(
                row,
                f"the time {quoted(stamp)} {problem} that of row {table.rows[row - 1]}. {fix}. If the table holds "
                "several series, name the column that tells them apart in data.client or data.series.",
            )
        return line

    @cached_property
    def position(self) -> np.ndarray:
        """Each row's place in its series, from 0."""
        return positions_within(self.lengths)

    @cached_property
    def intervals(self) -> np.ndarray:
        """The time from the row before. It is NaN for a series' first row."""
        return np.where(self.position > 0, np.diff(self.times, prepend=0), np.nan)

    def usual_step(self) -> float:
        """The median of the intervals."""
        return float(np.nanquantile(self.intervals, 0.5, method="lower"))

    def follows_gap(self, step: float) -> np.ndarray:
        """Which rows are not one `step` after the row before them in their series."""
        return np.abs(self.intervals - step) > JITTER * step


def time_column(table: Table, given: str | None) -> str | None:
    """The column that `data.time` means, or None if the user says that there is none."""
    if given is not None:
        return table.find(given, "data.time") if given else None
    found = [name for name in table.columns if name_key(name) in TIME_NAMES]
    if len(found) != 1:
        problem = f"any of {listed(found)} may hold" if found else "no column's name says that it holds"
        raise InputError(
            f"{table.file}: {problem} the time stamps. Name the one column that has the whole stamp in data.time. If "
            "each series' rows are evenly spaced and in order, you may set data.time='' instead."
        )
    return found[0]


def _dates_in_digits(numbers: np.ndarray) -> str | None:
    """The format, if all stamps are dates such as 20240131 or 202401. As numbers, each new month would be a gap."""
    for form, per_year in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        if ((numbers >= 1700 * per_year) & (numbers < 2200 * per_year) & (numbers % 1 == 0)).all():
            texts = np.unique(numbers).astype(np.int64).astype(str)
            if pd.to_datetime(texts, format=form, errors="coerce").notna().all():
                return form
    return None


def _stamps(table: Table, name: str, form: str | None) -> np.ndarray:
    written = read_ids(table, name, "data.time")
    times, words = cells.numbers(table, name) if form is None else (np.zeros(0), np.ones(1, bool))
    form = form or _dates_in_digits(times)
    if form or words.mean() > 0.5:
        try:
            dates = pd.to_datetime(written.to_pandas(), format=form or "ISO8601", utc=True, errors="coerce")
        except ValueError as error:
            raise InputError(f"data.time_format={form} is no format: {error}. Write it as '%d.%m.%Y %H:%M'.") from None
        times = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)
    if (unread := ~np.isfinite(times)).any():
        expected = f"does not fit data.time_format={form}" if form else "is no number and no date such as 2024-01-31"
        raise table.error(
            unread.argmax(),
            f"the time {quoted(written[int(unread.argmax())].as_py())} {expected}. Correct it, or say how the stamps "
            "are written, as in \"data.time_format='%d.%m.%Y %H:%M'\".",
        )
    return times
