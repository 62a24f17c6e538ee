"""A dataset from arrays that are already in memory."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fl_experiments.data import masks, targets
from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, quoted
from fl_experiments.data.keys import LabelKeys
from fl_experiments.data.rows import TensorRows
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)


def from_tensors(
    x: Any,
    y: Any,
    *,
    client: Any = None,
    test: tuple[Any, ...] | None = None,
    task: str | None = None,
    mirror: bool = False,
    test_sets: Mapping[str, tuple[Any, Any]] | None = None,
    val: tuple[Any, ...] | None = None,
    group: Any = None,
) -> Dataset:
    """Make a dataset from tensors, NumPy arrays or lists that have one entry for each row. Nothing is scaled.

    Args:
        x: The inputs, as rows × features or rows × channels × height × width. Integers become float32.
        y: The labels, as rows or rows × outputs. Strings, up to 20 different whole numbers, and one-hot rows are
            classes. More whole numbers need `task`. Other columns of 0 and 1 are multi-label. All else is regression.
        client: The name or number of each row's client. Without it, the partition deals out the rows.
        test: Test rows, as `(x, y)` or `(x, y, client)`. Without them, `data.test_fraction` of the rows is held out.
        task: `"class"`, `"multilabel"` or `"regression"`, to override what `y` implies. With `"segmentation"`,
            `y` is rows × height × width: each pixel's class from 0, or -100 for a pixel to ignore.
        mirror: Whether an image keeps its label when flipped left to right.
        test_sets: Further test rows, as `{name: (x, y)}`. Each set is scored as `test/NAME/accuracy` and so on.
        val: Validation rows, in the form of `test`. Without them, each client holds out `data.val_fraction`.
        group: The name or number of each training row's group, such as its patient. A group stays on one side.

    Returns:
        The training rows followed by any validation and test rows, for `run(data=...)` or a data source to return.

    Raises:
        InputError: If the arrays differ in length, hold a value that is not finite, or a test label is of no class.

    Example:
        >>> import torch
        >>> from fl_experiments import from_tensors
        >>> data = from_tensors(torch.zeros(4, 3), ["ill", "well", "well", "ill"], client=["a", "a", "b", "b"])
        >>> data.size, data.client_names, data.classes.tolist()
        (4, ('a', 'b'), [0, 1, 1, 0])
    """
    held = {split: _held_out_part(split, part) for split, part in (("val", val), ("test", test)) if part is not None}
    if client is None and any(part[2] is not None for part in held.values()):
        raise InputError("val= or test= names clients, but the training rows have none. Add client=, or remove those.")
    test_sets = test_sets or {}
    if not isinstance(test_sets, Mapping) or not all(_has_length(pair, 2) for pair in test_sets.values()):
        raise InputError("test_sets must be a dict that holds a pair (x, y) under each name.")
    parts = {"the training data": (x, y, client)}
    parts |= {f"the {split} data": part for split, part in held.items()}
    parts |= {f"the test set {name!r}": (*pair, None) for name, pair in test_sets.items()}
    places = list(parts)
    xs = [_as_array(part[0]) for part in parts.values()]
    ys = [_as_array(part[1]) for part in parts.values()]
    clients = [_as_array(part[2]) for part in parts.values()]
    for number, place in enumerate(places):
        check_sizes(place, x=xs[number], y=ys[number], client=clients[number])
    check_shapes([part.shape[1:] for part in xs], places)

    inputs = np.concatenate([finite_floats(part, place) for part, place in zip(xs, places, strict=True)])
    if inputs.ndim == 1 or (inputs.ndim == 3 and task == "segmentation"):  # one feature, or one channel
        inputs = inputs[:, None]
    keys = LabelKeys(task=task, lookalikes="keep")  # labels from a program hold no typing errors
    if task == "segmentation":
        labels, label_spec = masks.read_tensor_masks(ys, inputs.shape[1:], places)
    else:
        labels, label_spec = read_targets(ys, places, keys, task_key="task")

    # The named test sets come last, and are no rows of the dataset.
    splits = ["train", *held]
    split_sizes = [len(part) for part in xs[: len(splits)]]
    per_row = membership(split_sizes, clients[: len(splits)], places[0], keys, splits)
    if group is not None:
        group = _as_array(group)
        check_sizes(places[0], x=xs[0], group=group)
        per_row["group"] = numbered_groups([group, *[None] * len(held)], split_sizes)
    sizes = [sum(split_sizes), *map(len, xs[len(splits) :])]
    columns = zip(torch.from_numpy(inputs).split(sizes), torch.from_numpy(labels).split(sizes), strict=True)
    rows, *test_rows = (TensorRows({"x": x, "y": y}) for x, y in columns)
    named = dict(zip(test_sets, test_rows, strict=True))

    encoding = {"source": "arrays"} | target_shape([labels] if task == "segmentation" else ys)
    spec = Spec(shape=inputs.shape[1:], mirror=mirror, encoding=encoding, **label_spec)
    refuse_idle_mirror(mirror, spec.target, "mirror=True")
    classes = labels[: len(rows)] if spec.target == "class" else None
    content = fingerprint(inputs, labels, *content_of(per_row), *(f"{name} {len(named[name])}" for name in named))
    return Dataset.of(rows, spec, content, classes=classes, test_sets=named, **per_row)


def refuse_idle_mirror(mirror: bool, target: str | None, key: str) -> None:
    """Refuse the statement, made by `key`, that a flipped image keeps its label, if the labels are masks."""
    if mirror and target == "segmentation":
        raise no_effect(key, "the labels are masks, which augment.mirror=true flips with their images")


def _held_out_part(split: str, part: Any) -> tuple[Any, ...]:
    """The argument `val` or `test` as `(x, y, client)`, where `client` may be None."""
    if _has_length(part, 2):
        return (*part, None)
    if _has_length(part, 3):
        return tuple(part)
    raise InputError(f"{split}= must be a tuple (x, y) or (x, y, client).")


def _has_length(part: Any, length: int) -> bool:
    return isinstance(part, tuple | list) and len(part) == length


def target_shape(parts: Sequence[np.ndarray]) -> dict[str, Any]:
    """The entry of `Spec.encoding` that records a row's label shape before flattening, if it has several axes."""
    return {"target_shape": list(parts[0].shape[1:])} if parts[0].ndim > 2 else {}


def _as_array(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if values is None:
        return None
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def check_sizes(place: object, **arrays: np.ndarray | None) -> None:
    """Refuse arrays that are empty or differ in their number of rows. `place` names them in the message."""
    sizes = {name: len(array) if array.ndim else 0 for name, array in arrays.items() if array is not None}
    if len(set(sizes.values())) > 1 or not all(sizes.values()):
        counts = ", ".join(f"{name} has {size:,}" for name, size in sizes.items())
        raise InputError(f"{place}: the arrays need the same number of rows, at least one, but {counts}.")
    check_limit(max(sizes.values()), "rows", place)


def check_shapes(shapes: Sequence[tuple[int, ...]], places: Sequence[object]) -> None:
    """Refuse parts of the data whose rows differ in shape. `places` name the parts in the message."""
    for shape, place in zip(shapes, places, strict=True):
        if shape != shapes[0]:
            raise InputError(f"{place}: rows have the shape {shape}, but in {places[0]} {shapes[0]}. Make them agree.")


def finite_floats(values: np.ndarray, place: object, name: str = "x", rows: np.ndarray | None = None) -> np.ndarray:
    """The values as floats of their own precision, refused unless finite. `rows` are their positions in the file."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{place}: {name} must hold numbers, not {values.dtype}.")
    if values.dtype.kind != "f":
        return values.astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        position = np.unravel_index(finite.argmin(), finite.shape)[0]
        row = position if rows is None else rows[position]
        raise InputError(
            f"{place}, row {row + 1}: {name} holds {values.flat[finite.argmin()]}. "
            "Replace the value, or remove the row."
        )
    return values


def read_targets(
    parts: Sequence[np.ndarray],
    places: Sequence[object],
    keys: LabelKeys,
    classes: int | None = None,
    is_typed: bool = True,
    task_key: str = "data.task",
) -> tuple[np.ndarray, dict[str, Any]]:
    """The labels of the training part and any others end to end, and the fields of `Spec` that describe them.

    With `is_typed`, the file has integers, so that class k can be output k. `task_key` is how the user sets the task.
    """
    parts = [part.reshape(len(part), -1) for part in parts]
    check_shapes([part.shape[1:] for part in parts], places)
    task = targets.given_task(keys)
    if task is None:
        task = "class" if classes else targets.infer_task(parts[0], places[0], task_key)
    if task == "class":
        names, labels = _read_classes(parts, places, keys, classes, is_typed)
        what = "One-hot labels" if parts[0].shape[1] > 1 else "Labels"
        targets.announce_labels(f"{what} of {places[0]}", task, names, len(names), keys)
        return labels, {"target": "class", "outputs": len(names), "names": names}
    if classes is not None:
        raise InputError(f"data.classes has no effect, because data.task={task}. Remove one.")
    targets.refuse_class_keys(keys, task)
    parts = [finite_floats(part, place, "y") for part, place in zip(parts, places, strict=True)]
    if task == "multilabel":
        for part, place in zip(parts, places, strict=True):
            if not (valid := np.isin(part, (0, 1)).all(axis=1)).all():
                row = valid.argmin() + 1
                raise InputError(f"{place}, row {row}: multi-label targets must be 0 or 1. Check data.task.")
    targets.announce_labels(f"Labels of {places[0]}", task, (), parts[0].shape[1], keys)
    return np.concatenate(parts, dtype=np.float32), {"target": task, "outputs": parts[0].shape[1]}


def _read_classes(
    parts: Sequence[np.ndarray], places: Sequence[object], keys: LabelKeys, classes: int | None, is_typed: bool
) -> tuple[tuple[str, ...], np.ndarray]:
    coded = []
    are_numbers = parts[0].dtype.kind in "biuf"
    given_classes = classes
    for part, place in zip(parts, places, strict=True):
        wrong: Any = False
        if part.shape[1] > 1:
            wrong = ~targets.is_one_hot(part)
            classes = None if keys.label_map else part.shape[1]
            part = part.argmax(axis=1)
        elif part.dtype.kind == "f":
            wrong = (finite_floats(part, place, "y") % 1 != 0) | (abs(part) > 2**53)
        if np.any(wrong):
            raise InputError(f"{place}, row {np.argmax(wrong) + 1}: the label is not one class. Check data.task.")
        column = part.ravel().astype(np.int64 if part.dtype.kind in "biuf" else str)
        distinct, codes = np.unique(column, return_inverse=True)
        coded.append(([str(label) for label in distinct.tolist()], codes))

    def order(names: list[str]) -> list[str]:
        if are_numbers:
            names = targets.numbers_in_order(names)
        if are_numbers and all(map(str.isdigit, names)) and (classes or is_typed):
            count = classes or int(names[-1]) + 1  # Class k stays output k, also where some class has no rows.
            check_limit(count, "classes", places[0], "Number the classes from 0, or set data.task=regression.")
            if count <= int(names[-1]):
                raise InputError(
                    f"{places[0]}: the label {quoted(names[-1])} is outside the model's range. Raise data.classes."
                )
            return [str(number) for number in range(count)]
        if classes not in (None, len(names)):
            raise InputError(
                f"data.classes={classes} needs labels that count from 0, and {places[0]} has others. Remove it."
            )
        return names

    names, numbered = targets.number_classes(coded, keys, order, lambda part, row: f"{places[part]}, row {row + 1}")
    if parts[0].shape[1] > 1 and given_classes not in (None, len(names)):
        raise InputError(
            f"data.classes={given_classes}, but the one-hot labels of {places[0]} give {len(names)} classes. Remove it."
        )
    targets.require_two_classes(names, numbered[0], places[0])
    return names, np.concatenate(numbered)


def membership(
    sizes: Sequence[int], clients: Sequence[np.ndarray | None], place: object, keys: LabelKeys, splits: Sequence[str]
) -> dict[str, Any]:
    """The fields of a `Dataset` from `client` on, given the size, any client ids and the split of each part."""
    if clients[0] is None:
        return per_row_fields(sizes, splits)
    positions: dict[str, int] = {}
    numbered: list[np.ndarray | None] = []
    for size, ids, split in zip(sizes, clients, splits, strict=True):
        if ids is None or split == "server":
            numbered.append(None)
            continue
        if ids.size != size or (ids.dtype.kind == "f" and not np.isfinite(ids).all()):
            raise InputError(f"{place}: client must hold one id for each row, and no gaps.")
        distinct, inverse = np.unique(ids.ravel(), return_inverse=True)
        check_limit(len(distinct), "clients", place)
        names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in distinct.tolist()]
        merged = targets.spellings([*names, *positions], keys, "clients", place)
        known = {merged.get(name, name): name for name in positions}
        names = [merged.get(name, name) for name in names]
        names = [known.get(name, name) for name in names]  # as the training rows spell them
        if not positions:  # the training rows come first, and decide which clients there are
            positions = {name: position for position, name in enumerate(dict.fromkeys(names))}
        numbered.append(np.array([positions.get(name, -1) for name in names])[inverse])
    log.info("%s: %d clients (%s).", place, len(positions), brief([*positions]))
    return per_row_fields(sizes, splits, numbered, tuple(positions))


def numbered_groups(groups: Sequence[np.ndarray | None], sizes: Sequence[int]) -> np.ndarray:
    """A number for each row's group, from each part's ids. In a part without ids, every row stands alone."""
    named = np.concatenate([ids.ravel().astype(str) for ids in groups if ids is not None])
    is_named = np.repeat([ids is not None for ids in groups], sizes[: len(groups)])
    if len(named) != is_named.sum():
        raise InputError("The array of groups must hold one id for each row. Name another.")
    numbers = np.arange(len(is_named)) + len(named)
    numbers[is_named] = np.unique(named, return_inverse=True)[1]
    return np.unique(numbers, return_inverse=True)[1]


def per_row_fields(
    sizes: Sequence[int], splits: Sequence[str], clients: Sequence[np.ndarray | None] = (), names: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The fields of a `Dataset` from `client` on. Those that do not apply are absent.

    `clients` holds each part's positions in `names`, with -1 for an unknown client, or None if the part names none.
    """
    splits = splits[: len(sizes)]
    per_row: dict[str, Any] = {}
    for split in ("test", "val", "server"):
        if split in splits:
            per_row[f"is_{split}"] = np.repeat(np.equal(splits, split), sizes)
    if not names:
        return per_row
    by_part = [np.full(size, -1) if ids is None else ids for size, ids in zip(sizes, clients, strict=True)]
    per_row["client"] = np.concatenate(by_part)
    per_row["client_names"] = names
    unknown = (per_row["client"] < 0) & np.repeat([ids is not None for ids in clients], sizes)
    if unknown.any():
        per_row["unknown_client"] = unknown
    return per_row
