"""Which arrays of a file or folder are the inputs, labels and clients of training, validation and testing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.axes import axis_of_examples, examples_first
from fl_experiments.data.files.arrays.files import BUNDLES, IDX, TEXTS, as_array, read_arrays
from fl_experiments.data.files.arrays.marks import divide_by_marks, splits_of_rows, with_marks_gathered
from fl_experiments.data.files.arrays.names import MEANINGS, Meanings, meaning_of
from fl_experiments.data.files.arrays.rows import ROW_FIELDS, ArrayPart
from fl_experiments.data.files.folders import (
    PATH_KEYS,
    File,
    files_by_split,
    split_of,
    walk,
    warn_unused,
    with_suffix,
    without_split,
)
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.files.reading import Paths, stem_of, suffix_of
from fl_experiments.data.files.tables.ids import alike_within, is_named_as_id
from fl_experiments.data.tensors import check_shapes, check_sizes
from fl_experiments.errors import InputError

_BINARY = (".npy", IDX, *BUNDLES)
_KEYS = {"x": "data.input", "y": "data.label", "client": "data.client", "group": "data.group"}
_ADVICE = "data.input, data.label, data.client and data.group name the arrays to use."


@dataclass(frozen=True, eq=False)
class _Array:
    """An array as it was found.

    Attributes:
        key: What it holds by its name, such as "x"; or None.
        rank: Of several arrays with one key, that of the lowest rank is used.
        owner: The client's file or folder, or "". Arrays of the same rows have the same owner.
    """

    file: File
    name: str
    value: Any
    key: str | None
    rank: int
    owner: str

    def to_numpy(self) -> np.ndarray:
        return as_array(self.value, str(self.file.path))

    def __str__(self) -> str:
        if self.file.names and suffix_of(self.file.path) not in BUNDLES:
            return self.file.relative_name
        return "/".join([*self.file.names, self.name])


ByKey = dict[str, _Array]
"""Arrays that describe the same rows."""
ByOwner = dict[str, ByKey]
"""The arrays of one split."""


def holds_arrays(path: Path) -> bool:
    """Whether the file, or a file of the folder or pattern, is in a binary format of arrays."""
    return any(suffix_of(file.path) in _BINARY for file in walk(path))


def read_parts(paths: Paths, axes: Sequence[int] | None, **names: str | None) -> list[ArrayPart]:
    """The arrays of train, then any of val, test and server.

    Args:
        paths: What the user gave for each split.
        axes: `data.axes`, the order into which the axes of the inputs are brought.
        names: The user's names for the arrays `x`, `y`, `client` and `group`; None to look for the usual ones.
    """
    meanings = MEANINGS | {key: (name,) for key, name in names.items() if name is not None}

    def pick(files: list[File]) -> list[File]:
        return with_suffix(_BINARY)(files) or with_suffix(TEXTS)([file for file in files if _has_key(file, meanings)])

    files = files_by_split(paths, pick, "arrays")
    content = {file: _arrays_in(file, meanings) for split_files in files.values() for file in split_files}
    arrays = {split: [array for file in files[split] for array in content[file]] for split in files}
    if paths.marks is False:
        _refuse_marked_names(arrays["train"], paths["train"])
    splits = _choose_arrays(arrays, paths, [key for key, name in names.items() if name])
    if len(splits["train"]) > 1 and all(suffix_of(file.path) == IDX for file in files["train"]):
        first = next(iter(splits["train"].values()))["x"].file.path
        pattern = first.with_name(f"{first.name.partition('train')[0]}*")
        raise InputError(f"{paths['train']} holds several data sets. Choose one, as in 'data.path={pattern}'.")

    chosen = [by_key for by_owner in splits.values() for by_key in by_owner.values()]
    matlab_axis = _matlab_axis(chosen)
    parts = []
    for split, by_owner in splits.items():
        pieces = [_as_part(by_key, split, axes, matlab_axis, paths.marks) for by_key in by_owner.values()]
        part = _concat(pieces, f"{paths.get(split, paths['train'])} ({split})")
        if part.client is None and (clients := _owners_as_clients(by_owner, set(splits["train"]))):
            part = replace(part, client=np.repeat(clients, [len(piece.x) for piece in pieces]))
        parts.append(part)

    used = {str(array) for by_key in chosen for array in by_key.values()}
    unused = [array for file_arrays in content.values() for array in file_arrays if str(array) not in used]
    warn_unused(paths["train"], "arrays", list(dict.fromkeys(map(str, unused))), _ADVICE)
    if subjects := next(filter(_names_subjects, unused), None):
        parts[0] = replace(parts[0], doubt=alike_within(without_split(subjects.name), paths["train"]))
    return [part for part in divide_by_marks(parts) if part.split not in paths.unwanted]


def read_inputs(path: Path, axes: Sequence[int] | None, name: str | None, matlab_axis: int | None) -> ArrayPart:
    """Only `x` and any `length` of a new file: those for testing if it has such. The other arguments are training's."""
    input_names = (name, *MEANINGS["x"]) if name else MEANINGS["x"]
    meanings = {"x": input_names, "length": MEANINGS["length"]}
    files = walk(path)
    if path.is_dir():
        files = with_suffix(_BINARY, TEXTS)(files)
    files = [file for file in files if not file.names or suffix_of(file.path) not in TEXTS or _has_key(file, meanings)]
    arrays = [array for file in files for array in _arrays_in(file, meanings)]
    if len(arrays) == 1:
        arrays = [replace(arrays[0], key="x")]

    for split in ("test", None, "val", "train"):
        by_owner = _by_owner([array for array in arrays if split_of(array.name, *array.file.names) == split])
        if inputs := {owner: by_key for owner, by_key in by_owner.items() if "x" in by_key}:
            chosen = [inputs[""]] if "" in inputs else list(inputs.values())
            pieces = [_as_part(by_key, "test", axes, matlab_axis, use_marks=False) for by_key in chosen]
            return _concat(pieces, f"{path} (test)")
    raise InputError(f"{path} has no array 'x', only {[*map(str, arrays)]}. Save it as numpy.savez(file, x=x).")


def _meanings_in(file: File, meanings: Meanings) -> Meanings:
    """The `meanings`, with "subject" as a name for the clients in text files, as sets of sensor readings have it."""
    if suffix_of(file.path) in TEXTS and meanings.get("client") == MEANINGS["client"]:
        return meanings | {"client": (*MEANINGS["client"], "subject", "subjects")}
    return meanings


def _has_key(file: File, meanings: Meanings) -> bool:
    """Whether the file's name says what it holds, as X_train.txt does."""
    return meaning_of(stem_of(file.path), _meanings_in(file, meanings)).key is not None


def _arrays_in(file: File, meanings: Meanings) -> list[_Array]:
    is_bundle = suffix_of(file.path) in BUNDLES
    content = read_arrays(file.path)
    if is_bundle:
        content = with_marks_gathered(content)
    arrays = []
    for name, value in content.items():
        *containers, last_name = name.split("/")
        key, rank, rest = meaning_of(last_name, _meanings_in(file, meanings))
        if name.lower() == "split":
            key = "split"
            rest = ""
        if is_bundle or containers:
            # The file, and any dict or struct in it, is the owner. A name such as x_mean is another kind of array.
            containers = [outer for outer in containers if outer not in ("data", "arr_0", stem_of(file.path))]
            owner = [file.client, *map(without_split, containers)]
            if rest:
                key = None
        else:  # The name is the file's, and may hold the owner, as x_site1.npy does.
            folders = map(without_split, file.names[:-1]) if file.has_marks else file.names[:-1]
            owner = [*folders, rest]
        arrays.append(_Array(file, name, value, key, rank, "/".join(filter(None, owner))))
    return arrays


def _refuse_marked_names(arrays: list[_Array], path: Path) -> None:
    """Refuse `data.marks=false` if the names of the inputs would keep any from training, as `x_test` does."""
    inputs = [array for array in arrays if array.key == "x"]
    splits = {split_of(array.name) for array in inputs}
    if splits <= {None} or splits == {"train"}:
        return
    marked = [str(array) for array in inputs if split_of(array.name)]
    raise InputError(
        f"{path}: data.marks=false does not apply to the names of arrays, such as {listed(marked, 4)}. If they mark "
        "the split, set data.marks=true. If they do not, rename the arrays without words such as train, val and test."
    )


def _choose_arrays(arrays: dict[str, list[_Array]], paths: Paths, named_keys: list[str]) -> dict[str, ByOwner]:
    """The arrays to use for each split, given all those in each split's files. `named_keys` must exist in training."""
    splits = {}
    for split in PATH_KEYS:
        in_its_files = arrays.get(split, [])
        # Unless a key gives a split its own path, the training files may hold it too, as x_test.
        in_training_files = [] if split in paths else arrays["train"]
        mark = "train" if split == "server" and split in paths else split
        by_owner = _by_owner([array for array in in_its_files + in_training_files if split_of(array.name) == mark])

        unmarked = [array for array in in_its_files if not split_of(array.name)]
        by_owner = by_owner or _by_owner(unmarked)
        if split == "train":
            _add_unmarked(by_owner, unmarked)
        elif not by_owner and len({split_of(array.name) for array in in_its_files}) == 1:
            by_owner = _by_owner(in_its_files)  # The key says what they are, so the split in their names is ignored.

        needed = {"x", "y", *named_keys} if split == "train" else {"x", "y"}
        complete = {owner: by_key for owner, by_key in by_owner.items() if needed <= by_key.keys()}
        if not complete and split in paths:
            raise _incomplete_error(by_owner, in_its_files, needed, paths[split], split)
        if split == "train" and "" in complete:  # Beside x.npy and y.npy, a pair such as x_old and y_old is no client.
            complete = {"": complete[""]}
        if complete and split not in paths.unwanted:
            splits[split] = complete
    return splits


def _by_owner(arrays: list[_Array]) -> ByOwner:
    """Each owner's best array for each key; nothing if no owner has inputs."""
    by_owner: ByOwner = defaultdict(dict)
    for array in sorted(arrays, key=lambda array: array.rank):
        if array.key:
            by_owner[array.owner].setdefault(array.key, array)
    if not any("x" in by_key for by_key in by_owner.values()):
        return {}
    return dict(sorted(by_owner.items()))


def _add_unmarked(by_owner: ByOwner, unmarked: list[_Array]) -> None:
    """Add the flags, clients and groups that describe the rows of `x_train`, although their names mark no split."""
    for array in unmarked:
        by_key = by_owner.get(array.owner)
        if by_key is None:
            continue
        if array.key == "split" and isinstance(array.value, dict):
            by_key.setdefault("split", array)
        elif array.key and array.key in ("client", "group") and "y" in by_key:
            has_as_many_rows = array.to_numpy().shape[:1] == by_key["y"].to_numpy().shape[:1]
            if has_as_many_rows:
                by_key.setdefault(array.key, array)


def _incomplete_error(by_owner: ByOwner, arrays: list[_Array], needed: set[str], path: Path, split: str) -> InputError:
    """The error for a path in which no owner has all the `needed` keys."""
    if not by_owner and split == "train" and any(array.key == "x" for array in arrays):
        return InputError(
            f"{path} has inputs for testing or validation only. Name it in data.test_path or data.val_path, "
            "and the training arrays in data.path."
        )
    absent = needed - {key for by_key in by_owner.values() for key in by_key}
    key = next((key for key in _KEYS if key in absent), "y")
    return InputError(
        f"{path} has no array '{key}' for {split}, only {listed([*map(str, arrays)], 20)}. Name it in "
        f"{_KEYS[key]}, or save it as numpy.savez(file, x=x, y=y). For arrays in files of their own, name their folder."
    )


def _matlab_axis(chosen: list[ByKey]) -> int | None:
    """The axis that counts the examples in the data's MATLAB files, if their shapes show it."""
    in_matlab = [by_key for by_key in chosen if suffix_of(by_key["x"].file.path) == ".mat"]
    return axis_of_examples((by_key["x"].to_numpy().shape, by_key["y"].to_numpy().shape) for by_key in in_matlab)


def _as_part(
    by_key: ByKey, split: str, axes: Sequence[int] | None, matlab_axis: int | None, use_marks: bool | None
) -> ArrayPart:
    """One owner's arrays, with the rows on their first axis."""
    file = by_key["x"].file.path
    is_matlab = suffix_of(file) == ".mat"
    place = f"{file} ({split})" if split_of(by_key["x"].name) and suffix_of(file) in BUNDLES else str(file)
    arrays: dict[str, Any] = {key: array.to_numpy() for key, array in by_key.items() if key != "split"}
    x = arrays.pop("x")
    y = arrays.get("y")

    is_typed = suffix_of(by_key.get("y", by_key["x"]).file.path) not in (".mat", *TEXTS)
    client = arrays.get("client")
    if not is_typed and client is not None and client.dtype.kind == "f" and not (client % 1).any():
        arrays["client"] = client.astype(np.int64)

    if axes is not None:
        if sorted(axes) != list(range(x.ndim)):
            raise InputError(
                f"data.axes must hold each of 0 to {x.ndim - 1} once, as x in {place} has the shape {x.shape}."
            )
        x = x.transpose(list(axes))
    elif is_matlab:
        x = examples_first(x, y, matlab_axis, place)
    if is_matlab and y is not None and y.shape[:1] != x.shape[:1] and y.shape[-1:] == x.shape[:1]:
        arrays["y"] = y.T
    check_sizes(place, x=x, **arrays)

    marks = splits_of_rows(by_key["split"].value, len(x), file, use_marks) if "split" in by_key else None
    return ArrayPart(place, x, marks=marks, split=split, is_typed=is_typed, matlab_axis=matlab_axis, **arrays)


def _concat(parts: list[ArrayPart], place: str) -> ArrayPart:
    """The parts end to end. `place` names the whole, if there are several."""
    places = [part.place for part in parts]
    check_shapes([part.x.shape[1:] for part in parts], places)
    check_shapes([np.shape(part.y)[1:] for part in parts], places)
    if len(parts) == 1:
        return parts[0]

    fields = [field for field in ROW_FIELDS if any(getattr(part, field) is not None for part in parts)]
    for part in parts:
        for field in fields:
            if getattr(part, field) is None:
                raise InputError(f"{part.place} has no array '{field}', but other files have. Make them agree.")
    arrays: dict[str, Any] = {field: np.concatenate([getattr(part, field) for part in parts]) for field in fields}
    if any(part.marks is not None for part in parts):  # A file without marks holds training rows only.
        marks = [np.full(len(part.x), "train") if part.marks is None else part.marks for part in parts]
        arrays["marks"] = np.concatenate(marks)
    return replace(parts[0], place=place, **arrays)


def _owners_as_clients(by_owner: ByOwner, training_owners: set[str]) -> list[str] | None:
    """The client of each owner in a split, if training has several owners; else None."""
    if len(training_owners) < 2:
        return None
    names = list(by_owner)
    if names == [""]:  # A single test file belongs to the client that it is named after, if there is one.
        names = [without_split(stem_of(by_owner[""]["x"].file.path))]
    return names if len(names) > 1 or names[0] in training_owners else None


def _names_subjects(array: _Array) -> bool:
    """Whether an array is called as ids or groups are, and has each of its values for several rows."""
    name = without_split(array.name)
    if not (is_named_as_id(name.removesuffix("s")) or name.lower() in ("group", "groups")):
        return False
    values = array.to_numpy().squeeze()
    return values.ndim == 1 and 1 < len(set(values.tolist())) < 0.9 * len(values)
