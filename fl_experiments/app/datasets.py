"""From a user's torch Datasets to the data of a run."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fl_experiments.core import randomness
from fl_experiments.data.contents import of_rows
from fl_experiments.data.dataset import Dataset, Spec, content_of, fingerprint
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.inputs import inputs_of
from fl_experiments.data.keys import LabelKeys
from fl_experiments.data.magnitude import require_same_magnitude
from fl_experiments.data.rows import Rows
from fl_experiments.data.tensors import membership, numbered_groups, refuse_idle_mirror, target_shape
from fl_experiments.data.torch_labels import Entries, are_masks, read_labels, read_masks
from fl_experiments.data.torch_rows import (
    DatasetRows,
    Fields,
    NamedDataset,
    Originals,
    Reader,
    as_array,
    input_values,
    inputs_like,
    require_entries,
)
from fl_experiments.errors import InputError
from fl_experiments.models.state import reachable

log = logging.getLogger(__name__)

LABEL_KEYS = ("y", "label", "labels", "target")
SAMPLE_ROWS = 64
"""The rows of each split that are tried at once, and that the fingerprint covers."""


class _SplitPart(NamedTuple):
    """One of the user's Datasets, with its split (train, val or test) and what names its rows' clients."""

    part: NamedDataset
    split: str
    client: Any


def from_dataset(
    train: Any,
    *,
    client: Any = None,
    val: Any = None,
    test: Any = None,
    inputs: Sequence[str | int] | None = None,
    label: str | int | None = None,
    task: str | None = None,
    mirror: bool = False,
    group: Any = None,
    classes: int | None = None,
) -> Dataset:
    """Make a dataset from torch Datasets, whose rows are read when they are needed.

    A row's random transforms are drawn anew for each training step, from the run's seed. Every evaluation sees the same
    draw. A row is a tuple or a dict of tensors, arrays, numbers or PIL images, each with one shape in all rows.

    Args:
        train: Anything with `__len__` and `__getitem__`, or a dict that holds one such Dataset for each client.
        client: The name or number of each training row's client, or the key of a row or attribute of the Dataset that
            holds it. Without it, the partition deals out the rows.
        val: Validation rows: a Dataset, a pair of one and its `client`, or a dict by client. Without them, each client
            holds out `data.val_fraction`.
        test: Test rows, in the form of `val`. Without them, `data.test_fraction` of the rows is held out.
        inputs: The keys or positions of a row that the model takes. By default, all others. Several are passed by name
            from a dict, and in order from a tuple.
        label: The key or position of the label. By default a tuple's last entry, or a dict's `y`, `label`, `labels` or
            `target`, or else for segmentation its `mask`.
        task: `"class"`, `"multilabel"`, `"regression"` or `"segmentation"`, to override what the labels imply. They
            imply what those of `from_tensors` do, but a whole number for each pixel of an image is a mask.
        mirror: Whether an image keeps its label when flipped left to right.
        group: Each training row's group, such as its patient, in the form of `client`. A group stays on one side.
        classes: The number of classes in masks, with the background. By default, the training rows show it.

    Returns:
        The training rows followed by any validation and test rows, for `run(data=...)` or a data source to return.

    Raises:
        InputError: If a row fails to load, rows differ in shape, or the Dataset draws in a way that cannot be repeated.

    Example:
        >>> import torch
        >>> from fl_experiments import from_dataset
        >>> rows = torch.utils.data.TensorDataset(torch.randn(4, 3), torch.tensor([0, 1, 1, 0]))
        >>> data = from_dataset(rows, client=["a", "a", "b", "b"])
        >>> data.size, data.client_names, data.classes.tolist()
        (4, ('a', 'b'), [0, 1, 1, 0])
    """
    parts = [*_parts("train", train, client), *_parts("val", val), *_parts("test", test)]
    reader = Reader([item.part for item in parts], _held_by)
    spans = _rows_by_split(parts, reader.starts)
    sample = np.unique([np.linspace(rows[0], rows[-1], SAMPLE_ROWS, dtype=np.int64) for rows in spans.values()])
    first = reader.read(sample[:1], None, lambda _, fields: fields)[0]
    id_keys = [key for key in (client, group, *(item.client for item in parts)) if isinstance(key, str)]
    length = len(first) if label is None and 0 in first else None
    names, label = _inputs_and_label(reader, first, inputs, label, id_keys, task)
    model_inputs = inputs_like(input_values(first, names), reader.place(0))
    unlabelled = DatasetRows(reader, names, model_inputs, None)
    _require_repeatable(unlabelled, sample, spans)

    keys = LabelKeys(task=task, lookalikes="keep")
    entries = Entries(reader, sample, first, [label, *(key for key in id_keys if key in first)])
    shape = model_inputs[0].shape
    if task == "segmentation" or (task is None and are_masks(entries, label, shape)):
        labels, label_spec, content = read_masks(reader, label, shape, len(spans["train"]), classes)
    elif classes is not None:
        raise InputError("classes= is for masks, and these labels are none. Remove it, or set task='segmentation'.")
    else:
        labels, label_spec, content = read_labels(entries, label, spans, keys)

    clients = [_clients(entries, parts, split, client) for split in spans]
    if clients[0] is None and any(ids is not None for ids in clients):
        raise InputError("val= or test= names clients, but the training rows have none. Add client=, or remove those.")
    sizes = [len(rows) for rows in spans.values()]
    per_row = membership(sizes, clients, "train", keys, [*spans])
    if group is not None:
        per_row["group"] = numbered_groups(_groups(entries, spans, group), sizes)

    rows = DatasetRows(reader, names, model_inputs, labels, length)
    encoding = {"source": "arrays", "entries": names, "inputs": [list(model_input) for model_input in model_inputs]}
    encoding |= target_shape([np.empty((0, *labels.shape))])
    spec = Spec(shape=shape, mirror=mirror, encoding=encoding, **label_spec)
    refuse_idle_mirror(mirror, spec.target, "mirror=True")
    content = fingerprint(content, *rows.take(sample).values(), *content_of(per_row))
    private = replace(rows, reader=copy.copy(reader))
    private.reader.is_private = True

    def encode(fitted_on: np.ndarray, owner: np.ndarray) -> tuple[Rows, Spec]:
        return (rows if len(fitted_on) else private), spec

    contents = partial(of_rows, Originals(rows))
    return Dataset(len(rows), encode, content, labels.classes, contents=contents, **per_row)


def is_torch_dataset(value: object) -> bool:
    """Whether this is a torch Dataset or loader, or an object of another class that works as a Dataset."""
    has_rows = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    is_plain = isinstance(value, tuple | str | bytes | Mapping | np.ndarray | torch.Tensor | type)
    return isinstance(value, torch.utils.data.Dataset | DataLoader) or (has_rows and not is_plain)


def new_rows(dataset: Any, spec: Spec) -> Rows:
    """The rows of a Dataset to predict on, as evaluation would read them. Any labels are ignored."""
    if not inputs_of(spec):
        raise InputError("This run was not trained on a torch Dataset, so give predict_file a file's path.")
    reader = Reader([_as_part(type(dataset).__name__, dataset)], _held_by)
    rows = DatasetRows(reader, spec.encoding["entries"], inputs_of(spec), None)
    require_same_magnitude(spec, rows, reader.parts[0].place)
    return rows


def _parts(split: str, data: Any, client: Any = None) -> Iterator[_SplitPart]:
    if isinstance(data, Mapping) and data:
        if client is not None:
            raise InputError("The keys of train= name the clients, so client= has no effect. Remove it.")
        for name, dataset in data.items():
            part = _as_part(f"{split}[{name!r}]", dataset)
            yield _SplitPart(part, split, np.full(len(dataset), str(name)))
    elif split != "train" and isinstance(data, tuple) and len(data) == 2:
        yield _SplitPart(_as_part(split, data[0]), split, data[1])
    elif data is not None or split == "train":
        yield _SplitPart(_as_part(split, data), split, client)


def _rows_by_split(parts: Sequence[_SplitPart], starts: Any) -> dict[str, np.ndarray]:
    """The numbers of each split's rows. `starts` has the first row of each part, and then the end of the last."""
    first_rows: dict[str, int] = {}
    spans = {}
    for item, (start, stop) in zip(parts, pairwise(starts), strict=True):
        spans[item.split] = np.arange(first_rows.setdefault(item.split, start), stop)
    return spans


def _as_part(place: str, dataset: Any) -> NamedDataset:
    if isinstance(dataset, DataLoader):
        raise InputError(f"{place} is a DataLoader, and a run makes its own batches. Give its attribute dataset.")
    if isinstance(dataset, IterableDataset) or not is_torch_dataset(dataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{place} is a {type(dataset).__name__}, but rows are dealt out by number, so it must be a Dataset with "
            "__len__ and __getitem__. For tensors, use from_tensors."
        )
    if not len(dataset):
        raise InputError(f"{place} has no rows. Check its path, or leave it out.")
    check_limit(len(dataset), "rows", place)
    return NamedDataset(place, dataset)


def _held_by(dataset: Any) -> list[Any]:
    """The objects that a Dataset's code can reach, but for those in its long lists of rows."""
    objects = {id(value): value for _, value in reachable(dataset, longest=1000)}
    classes = dict.fromkeys(base for value in objects.values() for base in type(value).__mro__)
    methods = [vars(cls).get("__getitem__") for cls in classes]  # `reachable` leaves out special methods
    objects |= {id(value): value for _, value in reachable(methods, longest=1000)}
    return list(objects.values())


def _inputs_and_label(
    reader: Reader, first: Fields, inputs: Any, label: Any, ids: Sequence[str], task: str | None
) -> tuple[list[Any], Any]:
    """The keys or positions of a row's inputs, and that of its label."""
    is_tuple = [*first] == [*range(len(first))]
    if label is None:
        candidates = [len(first) - 1] if is_tuple else [key for key in LABEL_KEYS if key in first]
        if not candidates and task == "segmentation" and "mask" in first:
            candidates = ["mask"]  # for other tasks it may be an input, as for attention
        if len(candidates) != 1:
            raise InputError(f"The rows have the keys {listed([*first])}. Name the label's with from_dataset's label=.")
        label = candidates[0]
    if inputs is None:
        inputs = [name for name in first if name != label and name not in ids]
    names = [inputs] if isinstance(inputs, str | int) else list(inputs)
    require_entries(reader, 0, first, [*names, label])
    if not names or label in names:
        raise InputError(
            f"{reader.place(0)} needs an input beside its label {label!r}. Return (input, label) or a dict, and leave "
            "the label out of inputs=."
        )
    if unused := [name for name in first if name not in (*names, label, *ids)]:
        log.info("The rows' entries %s are not used.", listed(unused))
    return names, label


def _require_repeatable(rows: DatasetRows, sample: np.ndarray, spans: Mapping[str, np.ndarray]) -> None:
    def are_equal(first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]) -> bool:
        return all(torch.equal(first[name], second[name]) for name in first)

    fixed = rows.take(sample)
    backwards = {name: column.flip(0) for name, column in rows.take(sample[::-1].copy()).items()}
    if not are_equal(fixed, backwards):
        raise InputError(
            "The Dataset gave other values when its rows were read again with the same seeds, so no run would repeat. "
            "Draw from the global generators of torch, NumPy or Python, or from one that the Dataset holds. Make no "
            "unseeded generator in __getitem__, keep no count of calls, and change no stored row in place."
        )
    training_rows = sample[sample < len(spans["train"])]
    drawn = rows.draw(training_rows, randomness.mix(1, training_rows))
    undrawn = {name: column[: len(training_rows)] for name, column in fixed.items()}
    if len(spans) < 3 and not are_equal(drawn, undrawn):
        log.warning(
            "train has random transforms, so the rows that are held out of it are scored under one fixed draw of "
            "them. To score plain rows, give from_dataset val= and test=."
        )


def _ids(entries: Entries, number: int, ids: Any, what: str) -> np.ndarray:
    """One id for each row of the part of this number, from an array, a key of the rows or an attribute."""
    reader = entries.reader
    place, dataset = reader.parts[number]
    if isinstance(ids, str) and ids in entries.small:
        return entries.whole(ids)[reader.starts[number] : reader.starts[number + 1]]
    if isinstance(ids, str) and not hasattr(dataset, ids):
        raise InputError(f"{what}={ids!r} is no key of the rows, and no attribute of {place}. Give each row's {what}.")
    array = as_array(getattr(dataset, ids) if isinstance(ids, str) else ids)
    if array.dtype == object:
        array = as_array(array.tolist())
    if array.shape != (len(dataset),) or array.dtype == object:
        raise InputError(f"{what}= must hold one name or number for each of the {len(dataset):,} rows of {place}.")
    return array


def _clients(entries: Entries, parts: Sequence[_SplitPart], split: str, client: Any) -> np.ndarray | None:
    """The client of each row of a split. A key or attribute that names those of training applies to all splits."""
    by_part = []
    for number, item in enumerate(parts):
        ids = item.client
        if ids is None and _names_ids(entries, item.part, client):
            ids = client
        if item.split == split and ids is not None:
            by_part.append(_ids(entries, number, ids, "client"))
    return np.concatenate(by_part) if by_part else None


def _groups(entries: Entries, spans: Mapping[str, np.ndarray], group: Any) -> list[np.ndarray | None]:
    """The group of each row of each split, or None for a split that names none."""
    reader = entries.reader
    by_split: list[np.ndarray | None] = []
    for split, rows in spans.items():
        numbers = np.unique(reader.locate(rows)[0])
        if split == "train" and not isinstance(group, str):
            by_split.append(as_array(group))
        elif split == "train" or all(_names_ids(entries, reader.parts[number], group) for number in numbers):
            by_split.append(np.concatenate([_ids(entries, number, group, "group") for number in numbers]))
        else:
            by_split.append(None)
    return by_split


def _names_ids(entries: Entries, part: NamedDataset, name: Any) -> bool:
    """Whether `name` is a key of the rows or an attribute of the part's Dataset."""
    return isinstance(name, str) and (name in entries.small or hasattr(part.dataset, name))
