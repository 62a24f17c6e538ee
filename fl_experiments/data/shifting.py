"""Applies a `Shift` to a federation. The dataset's own tensors never change, since a sweep's jobs share them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.federation import Federation
from fl_experiments.data.roles import Role
from fl_experiments.data.rows import Batch, RowsView, TensorRows
from fl_experiments.data.shifts import Shift, ShiftBatch
from fl_experiments.errors import InputError

VALUES_AT_ONCE = 1 << 20
"""Rows in memory are shifted in batches of about so many values."""


def shifted(federation: Federation, shift: Shift | None, seed: int) -> Federation:
    """The federation with each client's rows changed. Rows of no client, and those of the server, stay as they are.

    Rows of one shape in memory are changed once, in a copy. Sequences and files are changed whenever they are read.
    """
    if shift is None:
        return federation
    if not isinstance(shift, Shift):
        raise InputError("shift._target_ must be a subclass of fl_experiments.Shift.")
    if federation.spec.is_forecast:
        raise InputError("A shift would change a window, but not the last value that its forecast adds to. Remove it.")
    shift.check(federation.spec)
    generators = randomness.GlobalGenerators()
    view = _ShiftedRows(federation, shift, _levels(shift, len(federation.names), seed), seed)
    view.take(federation.train.rows[:8])  # a faulty shift fails now, and not in some later round
    if generators.have_moved():
        raise InputError(
            f"{type(shift).__name__} draws from a global random generator, so a row would not stay the same. "
            "Use the rng of levels, batch.uniform and batch.normal."
        )
    content, _, split = federation.fingerprint.rpartition("-")
    return replace(
        federation,
        rows=view.in_memory(federation.rows) if isinstance(federation.rows, TensorRows) else view,
        classes=view.classes(),
        shift=view.levels,
        relabels_training_only="y" in view.changes and not shift.relabels_held_out,
        fingerprint=f"{content}-{fingerprint(split, view.levels)}",
    )


def _levels(shift: Shift, clients: int, seed: int) -> np.ndarray:
    levels = np.array(shift.levels(clients, randomness.generator(seed, "shift levels")))
    if levels.shape != (clients,) or levels.dtype.kind not in "biuf" or not np.isfinite(levels).all():
        raise InputError(
            f"{type(shift).__name__}.levels must return one finite number for each of the {clients:,} clients, but "
            f"gave {np.array2string(levels, threshold=8)} of the shape {levels.shape}."
        )
    return levels


class _ShiftedRows(RowsView):
    """A federation's rows, shifted as they are taken."""

    def __init__(self, federation: Federation, shift: Shift, levels: np.ndarray, seed: int) -> None:
        super().__init__(federation.rows)
        self.federation = federation
        self.shift = shift
        self.levels = levels
        self.key = randomness.key(seed, "shift")
        owned = (federation.client >= 0) & ~np.isin(federation.role, (Role.SERVER, Role.UNUSED))
        self.changes: dict[str, tuple[Callable[[Tensor, ShiftBatch], Tensor], np.ndarray]] = {}
        """For each column that the shift changes: the method that does so, and a mask of the rows."""
        if type(shift).inputs is not Shift.inputs:
            self.changes["x"] = shift.inputs, owned
        if type(shift).labels is not Shift.labels:
            relabelled = owned if shift.relabels_held_out else federation.role == Role.TRAIN
            self.changes["y"] = shift.labels, relabelled
        if not self.changes:
            raise InputError(f"{type(shift).__name__} changes nothing. Give it the method inputs or labels.")
        if "y" in self.changes and federation.spec.target == "tokens":
            raise InputError(f"{type(shift).__name__} changes labels, and a language model has none. Remove the shift.")

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        for name in self.changes:
            column = self._shift_column(name, batch[name], index)
            if self.lengths is not None and (name == "x" or self.federation.spec.labels_per_step):
                is_padding = np.arange(column.shape[1]) >= self.lengths[index, None]
                column[torch.from_numpy(is_padding)] = 0
            batch[name] = column
        return batch

    def in_memory(self, source: TensorRows) -> TensorRows:
        """All rows at once. A column that does not change is shared with the source."""
        columns = dict(source.columns)
        for name in self.changes:
            before = columns[name]
            columns[name] = torch.empty_like(columns[name])
            at_once = max(1, VALUES_AT_ONCE // before[0].numel())
            for start in range(0, len(before), at_once):
                index = np.arange(start, min(start + at_once, len(before)))
                chunk = slice(start, start + at_once)
                columns[name][chunk] = self._shift_column(name, before[chunk], index)
        return TensorRows(columns)

    def classes(self) -> np.ndarray | None:
        """Each row's class after the shift, without reading any inputs."""
        classes = self.federation.classes
        if classes is None or "y" not in self.changes or self.federation.spec.labels_per_step:
            return classes
        return self._shift_column("y", torch.tensor(classes, dtype=torch.int64), np.arange(len(classes))).numpy()

    def _shift_column(self, name: str, column: Tensor, index: np.ndarray) -> Tensor:
        """A copy of the column, which holds the rows of `index`, with the shift applied."""
        change, applies = self.changes[name]
        changed = column.clone()
        places = torch.from_numpy(np.flatnonzero(applies[index]))
        rows = index[applies[index]]
        if len(rows):
            level = torch.from_numpy(self.levels[self.federation.client[rows]])
            keys = torch.from_numpy(randomness.mix(self.key, rows).view(np.int64))
            given = column[places]
            result = change(given, ShiftBatch(level, self.federation.spec, keys))
            if problem := self._problem(name, result, given):
                raise InputError(f"{type(self.shift).__name__}.{change.__name__} must return {problem}.")
            changed[places] = result.to(column.dtype)
        return changed

    def _problem(self, name: str, result: object, given: Tensor) -> str | None:
        """What a method's result should have been, if it cannot stand in for what the method was given."""
        spec = self.federation.spec
        if not isinstance(result, Tensor) or result.shape != given.shape:
            returned = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            return f"a tensor of the shape that it gets, {list(given.shape)}, but gave {returned}"
        if given.is_floating_point():
            return None if result.isfinite().all() else "finite numbers, but gave NaN or infinity"
        count = spec.vocabulary if name == "x" else spec.outputs
        is_outside = ((result < 0) & (result != given)) | (result >= count)  # a mark to ignore may stay negative
        if result.is_floating_point() or (count and is_outside.any()):
            return f"integers from 0 to {count - 1}, but gave {result.min().item()} to {result.max().item()}"
        return None
