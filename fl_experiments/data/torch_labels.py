"""The labels of torch Datasets: what kind they are, and which classes they have."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fl_experiments.data import masks
from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.keys import LabelKeys
from fl_experiments.data.tensors import read_targets
from fl_experiments.data.torch_rows import (
    Fields,
    LabelFormat,
    NamedDataset,
    Reader,
    as_array,
    mask_array,
    other_shape,
    require_entries,
    row_mask,
)
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


class Entries:
    """Reads the entries of rows that are no inputs, such as labels and ids.

    Attributes:
        sample: The rows that are tried out.
        shapes: The shape of each entry in the first row.
        small: The names of the entries that are scalars or vectors, and so fit in memory for all rows.
    """

    def __init__(self, reader: Reader, sample: np.ndarray, first: Fields, names: Sequence[Any]) -> None:
        self.reader = reader
        self.sample = sample
        self.shapes = {name: as_array(first[name]).shape for name in names}
        self.small = [name for name, shape in self.shapes.items() if len(shape) < 2]
        self._all_rows: dict[Any, np.ndarray] = {}

    def read(self, index: np.ndarray, names: Sequence[Any]) -> dict[Any, np.ndarray]:
        """The named entries of these rows, each stacked into one array."""
        rows = self.reader.read(index, None, partial(self._values, names))
        return {name: np.stack([row[name] for row in rows]) for name in names}

    def whole(self, name: Any) -> np.ndarray:
        """A small entry of all rows. The first call reads all the small entries in one pass."""
        if not self._all_rows:
            log.info("Reading all rows once, for their entries %s.", listed(self.small))
            self._all_rows = self.read(np.arange(self.reader.starts[-1]), self.small)
        return self._all_rows[name]

    def _values(self, names: Sequence[Any], row: int, fields: Fields) -> dict[Any, np.ndarray]:
        require_entries(self.reader, row, fields, names)
        values = {name: as_array(fields[name]) for name in names}
        for name, value in values.items():
            if value.dtype.kind not in "biufUS":
                raise InputError(f"{self.reader.place(row)}: the entry {name!r} must be a text or numbers. Convert it.")
            if value.shape != self.shapes[name]:
                raise other_shape(self.reader.place(row), f"the entry {name!r}", value.shape, self.shapes[name])
        return values


def read_labels(
    entries: Entries, name: Any, spans: Mapping[str, np.ndarray], keys: LabelKeys
) -> tuple[LabelFormat, dict[str, Any], str]:
    """How labels are read, the fields of `Spec` that describe them, and their hash."""
    reader = entries.reader
    shape = entries.shapes[name]
    sampled = entries.read(entries.sample, [name])[name]
    if name not in entries.small:  # masks may not fit in memory, so the sample stands for all
        parts = [sampled[np.isin(entries.sample, rows)] for rows in spans.values()]
        _, spec = read_targets(parts, [*spans], keys, task_key="task")
        if spec["target"] == "class":
            raise InputError(f"The label has the shape {list(shape)}, which is no class. Flatten it, or set task=.")
        return LabelFormat(name, shape, is_binary=spec["target"] == "multilabel"), spec, ""
    given = _listed_labels([part.dataset for part in reader.parts], shape)
    is_listed = given is not None and np.array_equal(given[entries.sample], sampled)
    if given is None or not is_listed:
        given = entries.whole(name)
    y, spec = read_targets([given[rows] for rows in spans.values()], [*spans], keys, task_key="task")
    if spec["target"] != "class":
        return LabelFormat(name, shape, is_binary=spec["target"] == "multilabel"), spec, fingerprint(y)
    classes = _class_names(reader.parts) if is_listed else None
    if classes and spec["names"] == tuple(map(str, range(len(classes)))):
        spec["names"] = classes
    return LabelFormat(name, shape, given, y), spec, fingerprint(y)


def _listed_labels(datasets: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray | None:
    """The Datasets' labels end to end, if each lists them as torchvision's do."""
    parts = []
    for dataset in datasets:
        if isinstance(dataset, Subset):
            labels = _listed_labels([dataset.dataset], shape)
            if labels is not None:
                labels = labels[np.asarray(dataset.indices)]
        elif isinstance(dataset, ConcatDataset):
            labels = _listed_labels(dataset.datasets, shape)
        else:
            labels = as_array(getattr(dataset, "targets", getattr(dataset, "labels", None)))
        if labels is None or labels.shape != (len(dataset), *shape):
            return None
        parts.append(labels)
    return np.concatenate(parts)


def _class_names(parts: Sequence[NamedDataset]) -> tuple[str, ...] | None:
    """The Datasets' attribute `classes`. Each ImageFolder numbers its own folders, so all must have the same."""
    places: dict[tuple[str, ...], str] = {}
    waiting = list(parts)
    while waiting:
        place, dataset = waiting.pop(0)
        classes = getattr(dataset, "classes", None)
        if isinstance(dataset, Subset | ConcatDataset):
            inner = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
            waiting += [NamedDataset(place, each) for each in inner]
        elif isinstance(classes, list | tuple) and all(isinstance(each, str) for each in classes):
            places.setdefault(tuple(classes), place)
    names = max(places, key=len, default=())
    for other, place in places.items():
        if other != names[: len(other)]:
            raise InputError(
                f"{place} and {places[names]} differ in their attribute classes, so one label would stand for two "
                "classes. Number the classes alike in all Datasets, as by giving each the same class folders."
            )
    return names if len(set(names)) == len(names) else None


def are_masks(entries: Entries, name: Any, image: tuple[int, ...]) -> bool:
    """Whether the sample's labels have a whole number for each pixel of an input of the shape `image`."""

    def is_mask(row: int, fields: Fields) -> bool:
        array = mask_array(fields.get(name))
        return masks.fits(array.shape, image[1:]) and masks.is_whole(array)

    return len(image) == 3 and all(entries.reader.read(entries.sample, None, is_mask))


def read_masks(
    reader: Reader, name: Any, image: tuple[int, ...], training: int, classes: int | None
) -> tuple[LabelFormat, dict[str, Any], str]:
    """As `read_labels`. All masks are read, since a class may be rare. The first `training` decide the classes."""
    if len(image) != 3:
        raise InputError(
            f"{reader.place(0)}: segmentation needs an image of channels × height × width as the first input, but "
            f"that has the shape {list(image)}. Reshape it in the Dataset."
        )
    if classes is not None and not (isinstance(classes, int) and 2 <= classes <= masks.MOST_CLASSES):
        raise InputError(f"classes= must be the number of classes, from 2 to {masks.MOST_CLASSES}.")
    values: set[int] = set()

    def scan(row: int, fields: Fields) -> str:
        require_entries(reader, row, fields, [name])
        mask = row_mask(fields[name], image[1:], reader.place(row))
        if row < training:
            values.update(np.unique(mask).tolist())
        return fingerprint(mask)

    log.info("Reading all rows once, for the classes of their masks.")
    hashes = reader.read(np.arange(reader.starts[-1]), None, scan)
    keys = masks.MaskKeys(masks.IGNORED, None if classes is None else range(classes))
    fix = f"{masks.FIX_IN_CODE} If the labels are no classes, give from_dataset task='regression'."
    _, spec = masks.number_pixels([np.array([*values])], 1, lambda _: reader.place(0), keys, fix)
    return LabelFormat(name, image[1:], mask_values=[*map(int, spec["names"])]), spec, fingerprint(*hashes)
