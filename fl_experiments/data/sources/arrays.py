"""A user's NumPy arrays: examples of one shape, or clips."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.dataset import Dataset, Spec
from fl_experiments.data.files.arrays import ArrayRows, Part, channels_first, read_inputs, read_parts
from fl_experiments.data.files.reading import PathLike
from fl_experiments.data.rows import Rows
from fl_experiments.data.tensors import membership, read_targets
from fl_experiments.errors import InputError


def arrays(
    path: PathLike | None = None,
    test_path: PathLike | None = None,
    task: str | None = None,
    classes: int | None = None,
    axes: Sequence[int] | None = None,
    mirror: bool = False,
) -> Dataset:
    """The source `data=arrays`. Its arguments are the keys in conf/data/arrays.yaml."""
    parts = read_parts(path, test_path, axes)
    places = [part.place for part in parts]
    y, label_spec = read_targets([part.y for part in parts], places, task, classes)
    xs = [channels_first(part.x, 1) for part in parts]
    white = _white(xs[0], 1)
    rows = ArrayRows(xs, places, y, white=white, lazy=isinstance(parts[0].x, np.memmap))
    per_row = membership([len(x) for x in xs], [part.client for part in parts], places[0])
    encoding = {"source": "arrays", "white": white, "axes": axes and list(axes)}
    spec = Spec(shape=rows.shape, mirror=mirror, encoding=encoding, **label_spec)
    row_classes = y if spec.target == "class" else None
    return Dataset.of(rows.loaded(), spec, rows.fingerprint(*per_row.values()), classes=row_classes, **per_row)


def _white(x: np.ndarray, leading: int) -> int:
    return 255 if x.dtype == np.uint8 and x.ndim - leading == 3 else 1


def clips(
    parts: Sequence[Part], task: str | None, per_step: bool | None, axes: Sequence[int] | None, mirror: bool
) -> Dataset:
    """Sequences from `x` of rows × time × ..., with any `length`."""
    places, lengths = [part.place for part in parts], np.concatenate([_lengths(part) for part in parts])
    timed = [part.y.shape[:2] == part.x.shape[:2] for part in parts]
    per_step = timed[0] if per_step is None else per_step
    if per_step and not all(timed):
        raise InputError(f"{places[timed.index(False)]}: labels per step need a y of rows × time. Check data.per_step.")
    ys = [part.y[np.arange(part.x.shape[1]) < _lengths(part)[:, None]] if per_step else part.y for part in parts]
    labelled = [f"{place} (counting steps)" for place in places] if per_step else places
    y, label_spec = read_targets(ys, labelled, task)
    classes = None if label_spec["target"] != "class" else commonest(y, lengths) if per_step else y
    if per_step:
        y, flat = np.zeros((len(lengths), lengths.max(), *y.shape[1:]), y.dtype), y
        y[np.arange(lengths.max()) < lengths[:, None]] = flat
    xs = [channels_first(part.x, 2) for part in parts]
    white, lazy = _white(xs[0], 2), isinstance(parts[0].x, np.memmap)
    rows = ArrayRows(xs, places, y, lengths=lengths, per_step=per_step, white=white, lazy=lazy)
    per_row = membership([len(x) for x in xs], [part.client for part in parts], places[0])
    encoding = {"source": "arrays", "white": white, "axes": axes and list(axes)}
    label_spec["labels_per_step"] = per_step
    spec = Spec(shape=rows.shape, sequential=True, mirror=mirror, encoding=encoding, **label_spec)
    return Dataset.of(rows, spec, rows.fingerprint(*per_row.values()), classes=classes, **per_row)


def _lengths(part: Part) -> np.ndarray:
    if part.x.ndim < 2 or not part.x.size:
        raise InputError(f"{part.place}: x must be rows × time × ..., not {part.x.shape}. Or use data=arrays.")
    steps = part.x.shape[1]
    lengths = np.full(len(part.x), steps) if part.length is None else np.asarray(part.length)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        raise InputError(f"{part.place}: length must hold one whole number for each sequence.")
    if not (valid := np.isin(lengths, np.arange(1, steps + 1))).all():
        raise InputError(
            f"{part.place}, row {valid.argmin() + 1}: the length is {lengths[valid.argmin()]}, not from 1 to {steps}. "
            "Correct it, or remove the sequence."
        )
    return lengths.astype(np.int64)


def commonest(labels: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The commonest class of each sequence, given the labels of all steps end to end."""
    return np.array([np.bincount(steps).argmax() for steps in np.split(labels, np.cumsum(lengths)[:-1])])


def read_new_arrays(path: Path, spec: Spec) -> Rows:
    part = read_inputs(path, spec.encoding.get("axes"))
    lengths, leading = (_lengths(part), 2) if spec.sequential else (None, 1)
    x: Any = part.x if part.x.shape[leading:] == spec.shape else channels_first(part.x, leading)
    if x.shape[leading:] == (np.prod(spec.shape),):
        x = x.reshape(*x.shape[:leading], *spec.shape)
    if x.shape[leading:] != spec.shape:
        raise InputError(f"{path}: x has the shape {part.x.shape}, but the model takes rows of {spec.shape}.")
    return ArrayRows([x], [part.place], lengths=lengths, white=spec.encoding.get("white", 1))
