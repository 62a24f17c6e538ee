"""A user's arrays: examples of one shape, or clips."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import LEFT_OUT, Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.arrays.parts import read_inputs, read_parts
from fl_experiments.data.files.arrays.rows import ArrayPart, ArrayRows, channels_first
from fl_experiments.data.files.reading import PathLike, paths_by_split
from fl_experiments.data.keys import ColumnRoles, LabelKeys, key_groups, refuse_set
from fl_experiments.data.masks import MaskKeys, WithMasks, read_array_masks, values_from_zero
from fl_experiments.data.rows import Rows, TensorRows
from fl_experiments.data.targets import standardised
from fl_experiments.data.tensors import membership, numbered_groups, read_targets, refuse_idle_mirror, target_shape
from fl_experiments.errors import InputError


@key_groups
def arrays(
    path: PathLike | None,
    test_path: PathLike | None,
    val_path: PathLike | None,
    input: str | None,
    classes: int | None,
    axes: Sequence[int] | None,
    mirror: bool,
    server_path: PathLike | None,
    marks: bool | None,
    *,
    roles: ColumnRoles,
    mask_keys: MaskKeys,
) -> Dataset:
    """The source `data=arrays`. Its arguments are the keys in conf/data/arrays.yaml."""
    paths = paths_by_split(path, test_path, val_path, server_path, marks)
    parts = read_parts(paths, axes, x=input, y=roles.label, client=roles.client, group=roles.group)
    places = [part.place for part in parts]
    refuse_idle_mirror(mirror, roles.task, "data.mirror")
    if roles.task == "segmentation":
        return _with_masks(parts, roles, mask_keys, input, classes, axes)
    refuse_set(mask_keys, "y is not read as masks without data.task=segmentation")
    y, label_spec = read_targets([part.y for part in parts], places, roles, classes, parts[0].is_typed)
    xs = [channels_first(part.x, 1) for part in parts]
    white = _white(xs[0], 1)
    rows = ArrayRows(xs, places, y, white=white, lazy=isinstance(parts[0].x, np.memmap))
    per_row = _membership(parts, roles)
    encoding = _encoding(parts[0], white, axes, input) | target_shape([part.y for part in parts])
    spec = Spec(shape=rows.shape, mirror=mirror, encoding=encoding, **label_spec)
    return from_array_rows(rows, spec, roles.scale_targets, per_row)


def _with_masks(
    parts: Sequence[ArrayPart],
    roles: ColumnRoles,
    keys: MaskKeys,
    input: str | None,
    classes: int | None,
    axes: Sequence[int] | None,
) -> Dataset:
    """Images with a class for each pixel."""
    refuse_set(roles, "y holds masks", "label_map", "new_classes", "missing_labels", "scale_targets")
    if classes is not None:
        refuse_set(keys, "data.classes says that the classes count from 0", "mask_values", "mask_threshold")
        keys = replace(keys, mask_values=values_from_zero(classes, keys.ignore))
    places = [part.place for part in parts]
    xs = [channels_first(part.x, 1) for part in parts]
    white = _white(xs[0], 1)
    rows = ArrayRows(xs, places, white=white, lazy=isinstance(parts[0].x, np.memmap))
    masks, label_spec = read_array_masks([part.y for part in parts], rows.shape, places, keys)
    per_row = _membership(parts, roles)
    spec = Spec(shape=rows.shape, encoding=_encoding(parts[0], white, axes, input), **label_spec)
    return Dataset.of(WithMasks(rows.loaded(), masks), spec, rows.fingerprint(masks, *content_of(per_row)), **per_row)


def from_array_rows(
    rows: ArrayRows, spec: Spec, scale_targets: bool, per_row: dict[str, Any], classes: np.ndarray | None = None
) -> Dataset:
    """A dataset of rows that hold their labels. `classes` are needed only where a row has several labels."""
    mark = rows.fingerprint(*content_of(per_row))
    y = rows.y
    lengths = rows.lengths
    assert y is not None
    stored = rows if spec.sequential else rows.loaded()
    is_picture = sum(side > 1 for side in spec.encoding.get("target_shape", ())) > 1  # such as a mask
    if spec.target != "regression" or not scale_targets or is_picture:
        if spec.target == "class" and not rows.per_step:
            classes = y
        return Dataset.of(stored, spec, mark, classes=classes, **per_row)

    def encode(train: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        if rows.per_step and lengths is not None:
            is_step = np.arange(y.shape[1]) < lengths[:, None]
            scaled, undo = standardised(y, y[train][is_step[train]])
            scaled[~is_step] = 0
        else:
            scaled, undo = standardised(y, y[train])
        if isinstance(stored, TensorRows):
            return TensorRows(stored.columns | {"y": torch.from_numpy(scaled)}), replace(spec, **undo)
        return replace(rows, y=scaled), replace(spec, **undo)

    return Dataset(len(rows), encode, fingerprint(mark, "standardised"), **per_row)


def _encoding(train: ArrayPart, white: int, axes: Sequence[int] | None, input: str | None = None) -> dict[str, Any]:
    """What a model saves, so that a new file is read as the training arrays were."""
    encoding: dict[str, Any] = {"source": "arrays", "white": white, "axes": axes and list(axes)}
    if train.matlab_axis:
        encoding["matlab_axis"] = train.matlab_axis
    if input:
        encoding["input"] = input
    return encoding


def _membership(parts: Sequence[ArrayPart], keys: LabelKeys) -> dict[str, Any]:
    sizes = [len(part.x) for part in parts]
    clients = [part.client for part in parts]
    per_row = membership(sizes, clients, parts[0].place, keys, [part.split for part in parts])
    if parts[0].group is not None:
        per_row["group"] = numbered_groups([part.group for part in parts], sizes)
    elif parts[0].doubt:
        per_row["doubt"] = lambda rows: parts[0].doubt
    if parts[0].indices is not None:
        per_row["indices"] = np.concatenate([part.indices for part in parts])
    return per_row


def _white(x: np.ndarray, leading: int) -> int:
    """The value of a white pixel: 255 for images of bytes. Other inputs get 1, and so are not scaled."""
    return 255 if x.dtype == np.uint8 and x.ndim - leading == 3 else 1


def clips(
    parts: Sequence[ArrayPart], keys: LabelKeys, per_step: bool | None, axes: Sequence[int] | None, mirror: bool
) -> Dataset:
    """Sequences from `x` of rows × time × ..., with any `length`."""
    places = [part.place for part in parts]
    lengths = np.concatenate([_lengths(part) for part in parts])
    has_time_axis = [part.y.shape[:2] == part.x.shape[:2] for part in parts]
    if per_step is None:
        per_step = has_time_axis[0]
    if per_step and not all(has_time_axis):
        place = places[has_time_axis.index(False)]
        raise InputError(f"{place}: labels per step need a y of rows × time. Check data.per_step.")
    ys = [part.y for part in parts]
    label_places = places
    if per_step:  # the labels of all real steps, end to end
        ys = [part.y[np.arange(part.x.shape[1]) < _lengths(part)[:, None]] for part in parts]
        label_places = [f"{place} (counting steps)" for place in places]
    y, label_spec = read_targets(ys, label_places, keys, None, parts[0].is_typed)
    classes = None
    if label_spec["target"] == "class":
        classes = commonest(y, lengths) if per_step else y
    if per_step:
        padded = np.zeros((len(lengths), lengths.max(), *y.shape[1:]), y.dtype)
        padded[np.arange(lengths.max()) < lengths[:, None]] = y
        y = padded
    xs = [channels_first(part.x, 2) for part in parts]
    white = _white(xs[0], 2)
    lazy = isinstance(parts[0].x, np.memmap)
    rows = ArrayRows(xs, places, y, lengths=lengths, per_step=per_step, white=white, lazy=lazy)
    per_row = _membership(parts, keys)
    encoding = _encoding(parts[0], white, axes) | target_shape(ys)
    label_spec["labels_per_step"] = per_step
    spec = Spec(shape=rows.shape, sequential=True, mirror=mirror, encoding=encoding, **label_spec)
    return from_array_rows(rows, spec, keys.scale_targets, per_row, classes)


def _lengths(part: ArrayPart) -> np.ndarray:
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
    """The commonest class of each sequence, given all steps' labels end to end; LEFT_OUT if any of its steps is."""
    sequences = np.split(labels, np.cumsum(lengths)[:-1])
    return np.array([LEFT_OUT if LEFT_OUT in steps else np.bincount(steps).argmax() for steps in sequences])


def read_new_arrays(path: Path, spec: Spec) -> Rows:
    """The rows of a file to predict on, in the shape that the model takes."""
    part = read_inputs(path, spec.encoding.get("axes"), spec.encoding.get("input"), spec.encoding.get("matlab_axis"))
    lengths = _lengths(part) if spec.sequential else None
    leading = 2 if spec.sequential else 1  # the axes of rows and time
    x: Any = part.x if part.x.shape[leading:] == spec.shape else channels_first(part.x, leading)
    if x.shape[leading:] == (np.prod(spec.shape),):
        x = x.reshape(*x.shape[:leading], *spec.shape)
    if x.shape[leading:] != spec.shape:
        raise InputError(f"{path}: x has the shape {part.x.shape}, but the model takes rows of {spec.shape}.")
    return ArrayRows([x], [part.place], lengths=lengths, white=spec.encoding.get("white", 1))
