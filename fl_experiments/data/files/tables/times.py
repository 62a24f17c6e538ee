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
        """Sort a table's rows into series, and read their stamps, which must ascend.

        `owner` numbers each row's client. `series` and `time` name columns, and `form` is `data.time_format`.
        """
        key = owner.astype(np.int64)
        if series is not None:
            series_numbers = read_ids(table, series, "data.series").dictionary_encode().indices.to_numpy()
            key = key * len(table) + series_numbers
        table = table.take(np.argsort(key, kind="stable"))
        lengths = np.unique(key, return_counts=True)[1]
        if time is None:
            return cls(table, lengths, positions_within(lengths).astype(float))
        time = table.find(time, "data.time")
        timeline = cls(table, lengths, _read_stamps(table, time, form))
        timeline._require_ascending(time)
        return timeline

    def _require_ascending(self, column: str) -> None:
        is_wrong = self.intervals <= 0
        if not is_wrong.any():
            return
        position = int(is_wrong.argmax())
        stamp = cells.texts(self.table, column)[position].as_py()
        if self.intervals[position] == 0:
            problem = "repeats"
            fix = "Keep one row for each time"
        else:
            problem = "is earlier than"
            fix = "Sort each series by time"
        raise self.table.error(
            position,
            f"the time {quoted(stamp)} {problem} that of row {self.table.rows[position - 1]}. {fix}. If the table "
            "holds several series, name the column that tells them apart in data.client or data.series.",
        )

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
    if given == "":
        return None
    if given is not None:
        return table.find(given, "data.time")
    candidates = [name for name in table.columns if name_key(name) in TIME_NAMES]
    if len(candidates) != 1:
        problem = f"any of {listed(candidates)} may hold" if candidates else "no column's name says that it holds"
        raise InputError(
            f"{table.file}: {problem} the time stamps. Name the one column that has the whole stamp in data.time. If "
            "each series' rows are evenly spaced and in order, you may set data.time='' instead."
        )
    return candidates[0]


def _dates_in_digits(numbers: np.ndarray) -> str | None:
    """The format, if all stamps are dates such as 20240131 or 202401. As numbers, each new month would be a gap."""
    for form, year_factor in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        if ((numbers >= 1700 * year_factor) & (numbers < 2200 * year_factor) & (numbers % 1 == 0)).all():
            texts = np.unique(numbers).astype(np.int64).astype(str)
            if pd.to_datetime(texts, format=form, errors="coerce").notna().all():
                return form
    return None


def _read_stamps(table: Table, name: str, form: str | None) -> np.ndarray:
    """The stamps as numbers: as they are, or in seconds if they are dates."""
    written = read_ids(table, name, "data.time")
    are_dates = True
    if not form:
        times, is_word = cells.numbers(table, name)
        form = _dates_in_digits(times)
        are_dates = form is not None or bool(is_word.mean() > 0.5)
    if are_dates:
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
