"""The rows of torch Datasets, read when they are taken. Whatever a row draws at random depends only on its key."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image

from fl_experiments.core import randomness
from fl_experiments.data import masks
from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.files.quoting import HIDDEN, are_cells_hidden, listed
from fl_experiments.data.inputs import Input
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError, as_one_line, place_in_own_code, with_place

_CPU = torch.device("cpu")
MOST_COMPARED_VALUES = 1 << 14
"""A larger row is compared with others by a hash of it."""
Fields = dict[Any, Any]
"""A row's entries by key or position."""
Result = TypeVar("Result")


class NamedDataset(NamedTuple):
    """One of the user's Datasets, and what messages call it."""

    place: str
    dataset: Any


@dataclass(eq=False)
class Reader:
    """Reads rows of several Datasets, which are numbered end to end.

    Attributes:
        parts: The Datasets.
        held_by: Gives all objects that a Dataset's code can reach.
        is_private: Whether messages must not quote the Datasets' errors, which may show a cell.
    """

    parts: Sequence[NamedDataset]
    held_by: Callable[[Any], list[Any]]
    is_private: bool = False
    pid: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        self.starts = np.cumsum([0, *(len(part.dataset) for part in self.parts)])
        self.generators = [
            [each for each in self.held_by(part.dataset) if isinstance(each, randomness.GENERATORS)]
            for part in self.parts
        ]

    def held(self) -> list[Any]:
        """What any of the Datasets can reach now, each object once."""
        return list({id(each): each for part in self.parts for each in self.held_by(part.dataset)}.values())

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's part, and its position there."""
        part = self.starts.searchsorted(index, side="right") - 1
        return part, index - self.starts[part]

    def place(self, row: int) -> str:
        """A row's name in messages, such as `train[7]`."""
        part, position = self.locate(np.array([row]))
        return f"{self.parts[part[0]].place}[{position[0]}]"

    def read(self, index: np.ndarray, keys: np.ndarray | None, use: Callable[[int, Fields], Result]) -> list[Result]:
        """What `use` makes of each row. Without `keys`, the draws are those of evaluation, which never change."""
        parts, positions = self.locate(index)
        seeds = randomness.mix(positions if keys is None else keys, 1) >> np.uint64(1)
        wanted = list(zip(index.tolist(), seeds.tolist(), strict=True))
        results = {}
        with self._isolated():
            for (row, seed), part, position in zip(wanted, parts.tolist(), positions.tolist(), strict=True):
                if (row, seed) not in results:  # padding repeats a row
                    results[row, seed] = use(row, self._row(row, seed, part, position))
        return [results[row, seed] for row, seed in wanted]

    def _row(self, row: int, seed: int, part: int, position: int) -> Fields:
        randomness.seed_globals(seed, _CPU)
        for number, generator in enumerate(self.generators[part]):
            randomness.seed_generator(generator, randomness.key(seed, number))
        try:
            item = self.parts[part].dataset[position]
        except Exception as error:
            is_hidden = self.is_private or are_cells_hidden()
            cause = f"{type(error).__name__}: {HIDDEN if is_hidden else as_one_line(error)[:300]}"
            raise InputError(
                f"{self.place(row)} cannot be loaded: {with_place(cause, place_in_own_code(error))}. Repair the row, "
                "or leave it out with torch.utils.data.Subset."
            ) from (None if is_hidden else error)
        return fields_of(item)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Use one thread, since rounding depends on their number, and restore the global generators afterwards."""
        if self.pid != os.getpid():
            self.pid = os.getpid()
            for file in self.held():
                _reopen(file)
        generators = randomness.GlobalGenerators()
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            generators.restore()


def _reopen(file: Any) -> None:
    """Open a file anew in a forked process. All of a sweep's would share one position in it, and read wrong rows."""
    if not isinstance(file, io.FileIO | io.BufferedReader | io.BufferedRandom | io.TextIOWrapper) or file.closed:
        return
    with suppress(io.UnsupportedOperation):  # it lies in memory
        if not (file.readable() and file.seekable()):
            return
        number = file.fileno()
        reopened = os.open(f"/proc/self/fd/{number}", os.O_RDWR if file.writable() else os.O_RDONLY)
        os.lseek(reopened, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(reopened, number)
        os.close(reopened)


def fields_of(row: Any) -> Fields:
    """The entries of a dict, a tuple or a single value."""
    if isinstance(row, Mapping):
        return dict(row)
    return dict(enumerate(row)) if isinstance(row, tuple | list) else {0: row}


def as_array(value: Any) -> np.ndarray:
    """A copy of a value, since a Dataset may reuse its buffer. A PIL image becomes what ToTensor makes of it."""
    if isinstance(value, Image.Image) and value.mode in ("L", "RGB", "RGBA"):
        return np.atleast_3d(np.asarray(value)).transpose(2, 0, 1) / np.float32(255)
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    try:
        return np.array(value)
    except ValueError:  # ragged lists
        return np.array(None)


def mask_array(value: Any) -> np.ndarray:
    """As `as_array`, but a PIL image keeps its values, which are classes."""
    return np.array(value) if _is_image(value) else as_array(value)


def row_mask(value: Any, sides: tuple[int, ...], place: str) -> np.ndarray:
    """A row's mask as int64 of height × width."""
    array = mask_array(value)
    if not masks.fits(array.shape, sides):
        raise InputError(
            f"{place}: the mask has the shape {list(array.shape)}, but the image {sides[0]} × {sides[1]} pixels, if it "
            "is channels × height × width. Resize or crop both alike, and give one class's number for each pixel."
        )
    if not masks.is_whole(array):
        raise InputError(
            f"{place}: a mask must hold a whole number for each pixel. Resize and turn masks by the nearest pixel, "
            "and do not scale them, as ToTensor does."
        )
    return array.reshape(sides).astype(np.int64)


def input_values(fields: Fields, names: Sequence[Any]) -> Fields:
    """The entries that are inputs. One that holds several arrays, as in `((image, age), label)`, stands for those."""
    only = fields[names[0]]
    has_arrays = isinstance(only, tuple | list) and any(getattr(each, "ndim", 0) or _is_image(each) for each in only)
    if len(names) == 1 and (has_arrays or isinstance(only, Mapping)):
        return fields_of(only)
    return {name: fields[name] for name in names}


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image)


def inputs_like(values: Fields, place: str) -> list[Input]:
    """The model's inputs, from those of one row. Whole numbers stay so, for embeddings, but bytes become floats."""
    inputs = []
    for number, (name, value) in enumerate(values.items(), start=1):
        array = as_array(value)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{place}: the entry {name!r} is a {type(value).__name__}, and no array of numbers. Convert it in the "
                "Dataset, or name the model's inputs with from_dataset's inputs=."
            )
        if array.dtype.kind == "b":
            kind = "float" if number == 1 else "bool"
        elif array.dtype.kind == "f" or array.dtype == np.uint8:
            kind = "float"
        else:
            kind = "int64"
        keyword = name if isinstance(name, str) and len(values) > 1 else None
        shape = array.shape if array.ndim or len(values) > 1 else (1,)
        column = f"x{number}" if number > 1 else "x"
        inputs.append(Input(column, keyword, shape, kind))
    return inputs


class LabelFormat(NamedTuple):
    """How a row's label becomes its `y`.

    Attributes:
        name: Its key or position in a row.
        shape: Its shape there.
        given: For classes, each row's label as the Dataset gives it. None for labels that a transform may change.
        classes: For classes, each row's `y`.
        is_binary: Whether it may hold only 0 and 1.
        mask_values: For masks, the value of each class.
    """

    name: Any
    shape: tuple[int, ...]
    given: np.ndarray | None = None
    classes: np.ndarray | None = None
    is_binary: bool = False
    mask_values: Sequence[int] | None = None


@dataclass(eq=False)
class DatasetRows(Rows):
    """Batches of checked rows. `names` are the keys or positions of a row's inputs."""

    reader: Reader
    names: Sequence[Any]
    inputs: Sequence[Input]
    labels: LabelFormat | None
    entries: int | None = None
    """The length of a row, if the label was taken to be its last entry."""
    random = True  # a sample of rows cannot prove that no row has a random transform

    def __len__(self) -> int:
        return int(self.reader.starts[-1])

    def take(self, index: np.ndarray) -> Batch:
        return _collate(self.reader.read(index, None, self.columns))

    def draw(self, index: np.ndarray, keys: np.ndarray) -> Batch:
        return _collate(self.reader.read(index, keys, self.columns))

    def columns(self, row: int, fields: Fields) -> dict[str, np.ndarray]:
        """One row's inputs and label."""
        require_entries(self.reader, row, fields, self.names)
        if self.labels:
            require_entries(self.reader, row, fields, [self.labels.name])
        if self.entries not in (None, len(fields)):
            raise InputError(
                f"{self.reader.place(row)} has {len(fields)} entries, and the first training row {self.entries}. Give "
                "all rows the same ones, or name their positions with from_dataset's inputs= and label=."
            )
        values = input_values(fields, self.names)
        if len(values) != len(self.inputs) or any(each.keyword not in (None, *values) for each in self.inputs):
            raise InputError(
                f"{self.reader.place(row)} has other inputs than the first training row. Give all rows the same ones."
            )
        columns = {}
        for expected, entry in zip(self.inputs, values, strict=True):
            name = expected.keyword or entry
            array = self._numbers(row, f"the input {name!r}", values[name], expected.shape)
            if expected.dtype != "float" and array.dtype.kind == "f":
                raise InputError(
                    f"{self.reader.place(row)}: the input {name!r} holds floats, but in the first training row "
                    f"{expected.dtype}. Give it one type in all rows."
                )
            floats = np.float64 if array.dtype == np.float64 else np.float32
            columns[expected.column] = array.astype(floats if expected.dtype == "float" else expected.dtype, copy=False)
        if self.labels:
            columns["y"] = self._label(row, fields[self.labels.name], self.labels)
        return columns

    def _numbers(self, row: int, what: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        array = as_array(value)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise InputError(f"{self.reader.place(row)}: {what} must hold finite numbers. Repair or remove the row.")
        if (array.shape or (1,)) != (shape or (1,)):
            raise other_shape(self.reader.place(row), what, array.shape, shape)
        return array.reshape(shape)

    def _label(self, row: int, value: Any, labels: LabelFormat) -> np.ndarray:
        if labels.mask_values is not None:
            return self._mask(self.reader.place(row), value, labels.shape, labels.mask_values)
        if labels.given is None or labels.classes is None:
            array = self._numbers(row, "the label", value, labels.shape)
            if labels.is_binary and not np.isin(array, (0, 1)).all():
                raise InputError(f"{self.reader.place(row)}: multi-label targets must be 0 or 1. Check task=.")
            return array.reshape(-1).astype(np.float32)
        if not np.array_equal(as_array(value).ravel(), np.ravel(labels.given[row])):
            raise InputError(
                f"{self.reader.place(row)} gives another class than when the rows were split. A row must keep its "
                "class. If the Dataset has an attribute targets or labels, make that agree with its rows."
            )
        return labels.classes[row]

    def _mask(self, place: str, value: Any, sides: tuple[int, ...], values: Sequence[int]) -> np.ndarray:
        mask = row_mask(value, sides, place)
        if not np.isin(mask, [*values, masks.IGNORED]).all():
            raise InputError(
                f"{place}: the mask has a value that is none of the {len(values)} classes of the training masks. "
                f"{masks.FIX_IN_CODE} If it is a class, give their number in from_dataset's classes=."
            )
        return np.where(mask == masks.IGNORED, mask, np.searchsorted(values, mask))


def other_shape(place: str, what: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> InputError:
    """The error for an entry whose shape differs from that in the first row."""
    return InputError(
        f"{place}: {what} has the shape {list(shape)}, but in the first training row {list(wanted)}. All rows need "
        "one shape, so resize, crop or pad them in the Dataset."
    )


def require_entries(reader: Reader, row: int, fields: Fields, names: Sequence[Any]) -> None:
    """Refuse a row that lacks one of the named entries."""
    for name in names:
        if name not in fields:
            raise InputError(
                f"{reader.place(row)} has no entry {name!r}, only {listed([*fields])}. Every row must be a tuple or "
                "dict with the inputs and the label. from_dataset's inputs= and label= name them."
            )


def _collate(rows: Sequence[Mapping[str, np.ndarray]]) -> Batch:
    return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}


class Originals(Rows):
    """For finding copies: each row as it was before its Dataset's `transform`, or else under one draw for all rows."""

    def __init__(self, rows: DatasetRows) -> None:
        self.rows = rows
        self.width = 0
        self.seen: list[np.ndarray] = []
        self.transforms: list[tuple[dict[str, Any], str]] = []
        """For each transform, the attributes of the Dataset that holds it, and its name among them."""
        for held in rows.reader.held():
            is_dataset = hasattr(type(held), "__getitem__") and hasattr(type(held), "__len__") and not callable(held)
            if not is_dataset:
                continue
            for name in ("transform", "transforms"):
                if callable(getattr(held, "__dict__", {}).get(name)):
                    self.transforms.append((vars(held), name))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Batch:
        if self.transforms:
            with suppress(InputError):  # the Dataset may do more with its transform than call it
                return self._take_recording(index)
            self.transforms = []
            self.seen.clear()
        return self._take_recording(index)

    def _take_recording(self, index: np.ndarray) -> Batch:
        before = [attributes[name] for attributes, name in self.transforms]
        try:
            for attributes, name in self.transforms:
                attributes[name] = _RecordingTransform(attributes[name], self.seen)
            values = self.rows.reader.read(index, np.zeros(len(index), np.uint64), self._values)
        finally:
            for (attributes, name), transform in zip(self.transforms, before, strict=True):
                attributes[name] = transform
        return {"x": torch.from_numpy(np.stack(values))}

    def _values(self, row: int, fields: Fields) -> np.ndarray:
        """A row's inputs as one vector. All are as long as the first, so any other is replaced by a hash of it."""
        columns = self.rows.columns(row, fields)
        inputs = [columns[each.column] for each in self.rows.inputs]
        if self.seen:
            inputs[0] = self.seen[0]
            self.seen.clear()
        values = np.concatenate([array.ravel() for array in inputs], dtype=np.float32)
        if not self.width:
            self.width = len(values) if len(values) <= MOST_COMPARED_VALUES else 64
        if len(values) == self.width:
            return values
        return randomness.generator(fingerprint(values)).random(self.width, np.float32)


class _RecordingTransform:
    """Wraps a transform, and records the first array that it gets."""

    def __init__(self, transform: Any, seen: list[np.ndarray]) -> None:
        self._transform = transform
        self._seen = seen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        if arguments and not self._seen:
            array = as_array(arguments[0])
            if array.dtype.kind in "biuf":
                self._seen.append(array)
        return self._transform(*args, **kwargs)
