"""A dataset from arrays that are already in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.rows import TensorRows
from fl_experiments.data.targets import Origin, check_task, infer_task
from fl_experiments.errors import InputError


def from_tensors(
    x: Any,
    y: Any,
    *,
    client: Any = None,
    test: tuple[Any, ...] | None = None,
    task: str | None = None,
    mirror: bool = False,
) -> Dataset:
    """Make a dataset from tensors, NumPy arrays or lists that have one entry for each row. Nothing is scaled.

    Args:
        x: The inputs, as rows × features or rows × channels × height × width. Integers become float32.
        y: The labels, as rows or rows × outputs. Integers or strings in one column are classes, and so are floats that
            are all 0 or 1. Several columns of 0 and 1 are multi-label. All else is regression targets.
        client: The name or number of each row's client. Without it, the partition deals out the rows.
        test: Test rows, as `(x, y)` or `(x, y, client)`. Without them, `data.test_fraction` of the rows is held out.
        task: `"class"`, `"multilabel"` or `"regression"`, to override what `y` implies. `"class"` takes one-hot rows.
        mirror: Whether an image keeps its label when flipped left to right.

    Returns:
        The training rows followed by any test rows, for `run(data=...)` or for a data source to return.

    Raises:
        InputError: If the arrays differ in length, hold a value that is not finite, or a test label is of no class.

    Example:
        >>> import torch
        >>> from fl_experiments import from_tensors
        >>> data = from_tensors(torch.zeros(4, 3), ["ill", "well", "well", "ill"], client=["a", "a", "b", "b"])
        >>> data.size, data.client_names, data.classes.tolist()
        (4, ('a', 'b'), [0, 1, 1, 0])
    """
    given = {"the training data": (x, y, client)} | ({} if test is None else {"the test data": (*test, None)[:3]})
    places = list(given)
    xs, ys, clients = ([_as_array(part) for part in column] for column in zip(*given.values(), strict=True))
    for place, *arrays in zip(places, xs, ys, clients, strict=True):
        check_sizes(place, **dict(zip(("x", "y", "client"), arrays, strict=True)))
    check_shapes([part.shape[1:] for part in xs], places)
    inputs = np.concatenate([finite_floats(part, place) for part, place in zip(xs, places, strict=True)])
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    labels, label_spec = read_targets(ys, places, task, origin="tensor")
    per_row = membership([len(part) for part in xs], clients, places[0])
    rows = TensorRows({"x": torch.from_numpy(inputs), "y": torch.from_numpy(labels)})
    spec = Spec(shape=inputs.shape[1:], mirror=mirror, encoding={"source": "arrays"}, **label_spec)
    classes = labels if spec.target == "class" else None
    return Dataset.of(rows, spec, fingerprint(inputs, labels, *per_row.values()), classes=classes, **per_row)


def _as_array(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = None if values is None else np.asarray(values)
    return np.array(array.tolist()) if array is not None and array.dtype == object else array


def check_sizes(place: object, **arrays: np.ndarray | None) -> None:
    """Refuse arrays that are empty or differ in their number of rows. `place` names them in the message."""
    sizes = {name: len(array) if array.ndim else 0 for name, array in arrays.items() if array is not None}
    if len(set(sizes.values())) > 1 or not all(sizes.values()):
        found = ", ".join(f"{name} has {size:,}" for name, size in sizes.items())
        raise InputError(f"{place}: the arrays need the same number of rows, at least one, but {found}.")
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
        row = np.unravel_index(finite.argmin(), finite.shape)[0]
        raise InputError(
            f"{place}, row {(row if rows is None else rows[row]) + 1}: {name} holds {values.flat[finite.argmin()]}. "
            "Replace the value, or remove the row."
        )
    return values


def read_targets(
    parts: Sequence[np.ndarray],
    places: Sequence[object],
    task: str | None,
    classes: int | None = None,
    origin: Origin = "array file",
) -> tuple[np.ndarray, dict[str, Any]]:
    """The labels of the training and any test part end to end, and the fields of `Spec` that describe them."""
    check_task(task)
    parts = [part.reshape(len(part), -1) for part in parts]
    check_shapes([part.shape[1:] for part in parts], places)
    train = parts[0]
    task = task or infer_task(train, origin)
    if task == "class":
        return _read_classes(parts, places, classes)
    if classes is not None:
        raise InputError(f"data.classes has no effect, because {places[0]} has no class labels. Set data.task=class.")
    parts = [finite_floats(part, place, "y") for part, place in zip(parts, places, strict=True)]
    for part, place in zip(parts, places, strict=True):
        if task == "multilabel" and not (valid := np.isin(part, (0, 1)).all(axis=1)).all():
            raise InputError(f"{place}, row {valid.argmin() + 1}: multi-label targets must be 0 or 1. Check data.task.")
    return np.concatenate(parts, dtype=np.float32), {"target": task, "outputs": train.shape[1]}


def _read_classes(
    parts: Sequence[np.ndarray], places: Sequence[object], classes: int | None
) -> tuple[np.ndarray, dict[str, Any]]:
    columns = []
    for part, place in zip(parts, places, strict=True):
        if part.shape[1] > 1:  # One-hot rows.
            wrong = ~np.isin(part, (0, 1)).all(axis=1) | ((part == 1).sum(axis=1) != 1)
            part, classes = part.argmax(axis=1), part.shape[1]
        else:
            wrong = part.dtype.kind == "f" and (finite_floats(part, place, "y") % 1 != 0) | (abs(part) > 2**53)
        if np.any(wrong):
            raise InputError(f"{place}, row {np.argmax(wrong) + 1}: the label is not one class. Check data.task.")
        columns.append(part.ravel().astype(np.int64 if part.dtype.kind in "biuf" else str))
    known = np.unique(columns[0])
    if len(known) < 2:
        raise InputError(f"{places[0]}: every label is '{known[0]}'. Training needs at least two classes.")
    if known.dtype.kind == "i" and known[0] >= 0:  # Class k stays output k, also where some class has no rows.
        count = classes or int(known[-1]) + 1
        check_limit(count, "classes", places[0], "Number the classes from 0, or set data.task=regression.")
        known = np.arange(count)
    elif classes not in (None, len(known)):
        raise InputError(
            f"data.classes={classes} needs labels that count from 0, and {places[0]} has others. Remove it."
        )
    for column, place in zip(columns, places, strict=True):
        if column.dtype.kind != known.dtype.kind or not (valid := np.isin(column, known)).all():
            row = valid.argmin() if column.dtype.kind == known.dtype.kind else 0
            raise InputError(
                f"{place}, row {row + 1}: the label '{column[row]}' is outside the model's range, which is "
                f"{len(known)} classes from '{known[0]}' to '{known[-1]}'. Correct it, or add such rows to training."
            )
    label_spec = {"target": "class", "outputs": len(known), "names": tuple(map(str, known))}
    return np.searchsorted(known, np.concatenate(columns)), label_spec


def membership(sizes: Sequence[int], clients: Sequence[np.ndarray | None], place: object) -> dict[str, Any]:
    """`is_test`, `client` and `client_names` of a `Dataset`, from the training part and any test part."""
    found: dict[str, Any] = {"is_test": np.arange(sum(sizes)) >= sizes[0]} if len(sizes) > 1 else {}
    if clients[0] is None:
        return found
    positions: dict[str, int] = {}
    numbered = []
    for size, ids in zip(sizes, clients, strict=True):
        if ids is None:
            numbered.append(np.full(size, -1))
            continue
        if ids.size != size or (ids.dtype.kind == "f" and not np.isfinite(ids).all()):
            raise InputError(f"{place}: client must hold one id for each row, and no gaps.")
        distinct, inverse = np.unique(ids.ravel(), return_inverse=True)
        check_limit(len(distinct), "clients", place)
        names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in distinct.tolist()]
        positions = positions or {name: position for position, name in enumerate(names)}
        numbered.append(np.array([positions.get(name, -1) for name in names])[inverse])
    return found | {"client": np.concatenate(numbered), "client_names": tuple(positions)}
