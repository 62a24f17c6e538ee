"""Windows of time series as rows, and their roles. A window is named by its `start`, the first step it forecasts."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from fl_experiments.data.files.tables.times import Timeline
from fl_experiments.data.partitions import Natural
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.data.split_files import FromFile
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)

UNIT = "unit"
"""The batch's column that turns `y`, or a forecast of it, into the data's own units."""


@dataclass(eq=False)
class WindowRows(Rows):
    """Windows, cut from the steps as they are taken.

    `x` is window × (labels + other inputs), and `y` holds the labels of each step of the horizon in turn. In both, a
    label is its difference from the window's last value, so a trend never leads out of the range that training saw.

    Attributes:
        labels: Steps × labels, in the data's units.
        others: Steps × the other inputs, encoded.
        starts: Each window's first step to forecast.
        units: Windows × labels, by which the differences are divided.
        horizon: 0 if the steps to forecast are not known.
    """

    labels: np.ndarray
    others: np.ndarray
    starts: np.ndarray
    units: np.ndarray
    window: int
    horizon: int

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, index: np.ndarray) -> Batch:
        steps = self.starts[index, None] + np.arange(-self.window, self.horizon)
        values = self.labels[steps]
        unit = self.units[index]
        last_known = values[:, self.window - 1, None]
        changes = np.nan_to_num((values - last_known) / unit[:, None]).astype(np.float32)
        batch = {"x": np.concatenate([changes[:, : self.window], self.others[steps[:, : self.window]]], axis=2)}
        if self.horizon:
            batch["y"] = np.ascontiguousarray(changes[:, self.window :]).reshape(len(index), -1)
            batch[UNIT] = np.tile(unit, self.horizon).astype(np.float32)
        return {name: torch.from_numpy(column) for name, column in batch.items()}


def require_order_kept(partition: object, splitting: Splitting) -> None:
    """Refuse the ways to hold out windows that could score a model on times that it has trained on."""
    if isinstance(partition, FromFile):
        raise InputError(
            "partition=file could put overlapping windows on both sides of the split. Remove it: time splits series, "
            "and the same data.test_fraction and data.val_fraction give the same periods in every run."
        )
    if splitting.holdout_clients and (not isinstance(partition, Natural) or splitting.test_fraction == 0):
        raise InputError(
            "data.holdout_clients scores a client's own series in the test period. It needs the clients of "
            "data.client, with no other partition, and a data.test_fraction above 0."
        )


def any_within(marked: np.ndarray, first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Whether any step is marked, from each of `first` to just before its `end`."""
    before = np.concatenate([[0], np.cumsum(marked)])
    return before[end] > before[first]


@dataclass(frozen=True, eq=False)
class SplitByTime:
    """Gives windows their roles. Only the stamps decide where the periods begin, so no value and no seed does.

    Attributes:
        is_whole: Which windows have no gap and no missing label. The others are not used.
        is_shared: Whether the periods are the same for all series.
    """

    line: Timeline
    starts: np.ndarray
    horizon: int
    is_whole: np.ndarray
    is_shared: bool

    def __call__(self, splitting: Splitting) -> np.ndarray:
        """A window has the role of the period that holds all its targets. Its inputs are earlier than those."""
        if splitting.allow_repeats:
            raise no_effect("data.allow_repeats", "series are split by time")
        test = splitting.test_share
        period = self._periods(splitting.val_fraction, test)
        first = period[self.starts]
        last = period[self.starts + self.horizon - 1]
        role = np.where(self.is_whole & (first == last), first, Role.UNUSED)
        series = np.repeat(np.arange(len(self.line.lengths)), self.line.lengths)[self.starts]
        for wanted, share, name, fix in (
            (Role.TRAIN, 1, "training", "Lower data.window, data.horizon or data.test_fraction"),
            (Role.VAL, splitting.val_fraction, "validation", "Raise data.val_fraction or set it to 0"),
            (Role.TEST, test, "test", "Raise data.test_fraction or set it to 0"),
        ):
            lacking = len(self.line.lengths) - len(np.unique(series[role == wanted]))
            if share and lacking == len(self.line.lengths):
                raise InputError(f"No whole window has its {self.horizon} targets within the {name} period. {fix}.")
            if share and lacking:
                advice = " If their times are not comparable, set data.cuts=each." if self.is_shared else ""
                log.warning("%d series have no whole window in the %s period.%s", lacking, name, advice)
        return role.astype(np.int8)

    def sharing_targets(self, chosen: np.ndarray) -> np.ndarray:
        """The mask of the windows that share a target step with a window in the mask `chosen`."""
        first = self.starts.searchsorted(self.starts - self.horizon + 1)
        return any_within(chosen, first, self.starts.searchsorted(self.starts + self.horizon))

    def _periods(self, val: float, test: float) -> np.ndarray:
        """Each step's role. The last share `test` of the times tests, and the last `val` of the rest validates."""
        place = self.line.position
        count = np.repeat(self.line.lengths, self.line.lengths)
        if self.is_shared:
            distinct, place = np.unique(self.line.times, return_inverse=True)
            count = np.array(len(distinct))
        test_begins = count - np.round(test * count)
        val_begins = test_begins - np.round(val * test_begins)
        return np.select([place < val_begins, place < test_begins], [Role.TRAIN, Role.VAL], Role.TEST)
