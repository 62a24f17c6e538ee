"""Which arrays of a file or folder are the inputs, labels and clients of training, validation and testing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.data.files.arrays.axes import examples_first, shown_axis
from fl_experiments.data.files.arrays.files import BUNDLES, IDX, TEXTS, as_array, read_arrays
from fl_experiments.data.files.arrays.marks import by_marks, marks_of_rows, with_marks_joined
from fl_experiments.data.files.arrays.names import MEANINGS, meaning_of
from fl_experiments.data.files.arrays.rows import Part
from fl_experiments.data.files.folders import (
    PATH_KEYS,
    File,
    files_by_split,
    name_unused,
    split_of,
    walk,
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
    """An array as it was found. `key` is its meaning, such as "x". Arrays of the same rows have the same `group`."""

    file: File
    name: str
    value: Any
    key: str | None
    rank: int
    group: str

    @property
    def shape(self) -> tuple[int, ...]:
        return as_array(self.value, str(self.file.path)).shape

    def __str__(self) -> str:
        inside = [self.name] if suffix_of(self.file.path) in BUNDLES or not self.file.names else []
        return "/".join([*self.file.names, *inside])


Groups = dict[str, dict[str, _Array]]
"""The arrays of one split by their group, such as a client's file, and then by their meaning."""


def holds_arrays(path: Path) -> bool:
    """Whether the file, or a file of the folder or pattern, is in a binary format of arrays."""
    return any(suffix_of(file.path) in _BINARY for file in walk(path))


def read_parts(paths: Paths, axes: Sequence[int] | None, **names: str | None) -> list[Part]:
    """The arrays of train, then any of val, test and server. `names` are the user's for `x`, `y`, `client`, `group`."""
    meanings = MEANINGS | {key: (name,) for key, name in names.items() if name is not None}

    def readable(files: list[File]) -> list[File]:
        named = (file for file in files if meaning_of(stem_of(file.path), _meanings_in(file, meanings))[0])
        return with_suffix(_BINARY)(files) or with_suffix(TEXTS)(list(named))

    found = files_by_split(paths, readable, "arrays")
    content = {file: _arrays_in(file, meanings) for files in found.values() for file in files}
    splits: dict[str, Groups] = {}
    for split in PATH_KEYS:
        own = [array for file in found.get(split, ()) for array in content[file]]
        beside = [] if split in paths else [array for file in found["train"] for array in content[file]]
        mark = "train" if split == "server" and split in paths else split
        groups = _groups([array for array in own + beside if split_of(array.name) == mark])
        groups = groups or _groups([array for array in own if not split_of(array.name)])
        for array in own if split == "train" else ():  # Marks, clients and groups may go with x_train too.
            if array.group in groups and not split_of(array.name) and _goes_with(array, groups[array.group]):
                groups[array.group].setdefault(array.key or "", array)
        if not groups and split != "train" and len({split_of(array.name) for array in own}) == 1:
            groups = _groups(own)  # data.val_path or data.test_path names them, so the split in their names is ignored.
        if split in paths or groups:
            splits[split] = _complete(groups, own or beside, paths, split, [key for key in names if names[key]])
    if len(splits["train"]) > 1 and all(suffix_of(file.path) == IDX for file in found["train"]):
        first = next(iter(splits["train"].values()))["x"].file.path
        pattern = first.with_name(f"{first.name.partition('train')[0]}*")
        raise InputError(f"{paths['train']} holds several data sets. Choose one, as in 'data.path={pattern}'.")
    splits = {split: groups for split, groups in splits.items() if split not in paths.unwanted}
    used = {str(array) for groups in splits.values() for group in groups.values() for array in group.values()}
    unused = [array for arrays in content.values() for array in arrays if str(array) not in used]
    matlab_axis = _matlab_axis(splits)
    parts = [
        _part(groups, paths.get(split, paths["train"]), split, axes, matlab_axis, set(splits["train"]), paths.marks)
        for split, groups in splits.items()
        if groups
    ]
    name_unused(paths["train"], "arrays", list(dict.fromkeys(map(str, unused))), _ADVICE)
    if subjects := next(filter(_names_subjects, unused), None):
        parts[0] = replace(parts[0], doubt=alike_within(without_split(subjects.name), paths["train"]))
    return [part for part in by_marks(parts) if part.split not in paths.unwanted]


def _names_subjects(array: _Array) -> bool:
    """Whether an array is called as ids or groups are, and has each of its values for several rows."""
    name = without_split(array.name)
    if not (is_named_as_id(name.removesuffix("s")) or name.lower() in ("group", "groups")):
        return False
    values = np.asarray(as_array(array.value, str(array.file.path))).squeeze()
    return values.ndim == 1 and 1 < len(set(values.tolist())) < 0.9 * len(values)


def read_inputs(path: Path, axes: Sequence[int] | None, name: str | None, matlab_axis: int | None) -> Part:
    """Only `x` and any `length` of a new file: those for testing if it has such. The other arguments are training's."""
    meanings = {"x": (*filter(None, [name]), *MEANINGS["x"]), "length": MEANINGS["length"]}
    files = walk(path)
    files = with_suffix(_BINARY, TEXTS)(files) if path.is_dir() else files
    files = [file for file in files if suffix_of(file.path) not in TEXTS or _is_input(file, meanings)]
    arrays = [array for file in files for array in _arrays_in(file, meanings)]
    if len(arrays) == 1:
        arrays = [replace(arrays[0], key="x")]
    for split in ("test", None, "val", "train"):
        groups = _groups([array for array in arrays if split_of(array.name, *array.file.names) == split])
        if groups := {name: group for name, group in groups.items() if "x" in group}:
            return _part({"": groups[""]} if "" in groups else groups, path, "test", axes, matlab_axis, set(), False)
    raise InputError(f"{path} has no array 'x', only {[*map(str, arrays)]}. Save it as numpy.savez(file, x=x).")


def _is_input(file: File, meanings: dict[str, tuple[str, ...]]) -> bool:
    return not file.names or meaning_of(stem_of(file.path), meanings)[0] is not None


def _meanings_in(file: File, meanings: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """The `meanings`, with "subject" as a name for the clients in text files, as sets of sensor readings have it."""
    is_text = suffix_of(file.path) in TEXTS and meanings.get("client") == MEANINGS["client"]
    return meanings | {"client": (*MEANINGS["client"], "subject", "subjects")} if is_text else meanings


def _arrays_in(file: File, meanings: dict[str, tuple[str, ...]]) -> list[_Array]:
    arrays = []
    is_bundle = suffix_of(file.path) in BUNDLES
    content = read_arrays(file.path)
    for name, value in (with_marks_joined(content) if is_bundle else content).items():
        own = name.rpartition("/")[2]
        key, rank, rest = meaning_of(own, _meanings_in(file, meanings))
        if name.lower() == "split":
            key = "split"
            rest = ""
        if is_bundle or own != name:  # The file is the group. Only a file's name may hold one, as x_site1.npy does.
            outer = [each for each in name.split("/")[:-1] if each not in ("data", "arr_0", stem_of(file.path))]
            key = None if rest else key
            group = [file.client, *map(without_split, outer)]
        else:
            group = [*map(without_split, file.names[:-1]), rest]
        arrays.append(_Array(file, name, value, key, rank, "/".join(filter(None, group))))
    return arrays


def _groups(arrays: list[_Array]) -> Groups:
    """The best fit for each meaning in each group, if any group has inputs."""
    groups: Groups = defaultdict(dict)
    for array in sorted(arrays, key=lambda array: array.rank):
        if array.key:
            groups[array.group].setdefault(array.key, array)
    return dict(sorted(groups.items())) if any("x" in group for group in groups.values()) else {}


def _goes_with(array: _Array, group: dict[str, _Array]) -> bool:
    """Whether an array whose name marks no split describes the rows of a group of training arrays."""
    if array.key == "split":
        return isinstance(array.value, dict)
    return array.key in ("client", "group") and "y" in group and array.shape[:1] == group["y"].shape[:1]


def _complete(groups: Groups, arrays: list[_Array], paths: dict[str, Path], split: str, named: list[str]) -> Groups:
    """The groups that have inputs, labels and all that the user named. A split that the user gave must have one."""
    needed = {"x", "y", *(named if split == "train" else ())}
    complete = {name: group for name, group in groups.items() if needed <= group.keys()}
    if not groups and split == "train" and any(array.key == "x" for array in arrays):
        raise InputError(
            f"{paths[split]} has inputs for testing or validation only. Name it in data.test_path or data.val_path, "
            "and the training arrays in data.path."
        )
    if not complete and split in paths:
        lacking = min(needed - {key for group in groups.values() for key in group} or {"y"}, key=[*_KEYS].index)
        key = _KEYS[lacking]
        raise InputError(
            f"{paths[split]} has no array '{lacking}' for {split}, only {listed([*map(str, arrays)], 20)}. Name it in "
            f"{key}, or save it as numpy.savez(file, x=x, y=y). For arrays in files of their own, name their folder."
        )
    return {"": complete[""]} if "" in complete and split == "train" else complete


def _part(
    groups: Groups,
    path: Path,
    split: str,
    axes: Sequence[int] | None,
    matlab_axis: int | None,
    clients: set[str],
    trusted: bool | None,
) -> Part:
    """The groups end to end. If training has several groups (`clients`) and no array of clients, each is a client."""
    parts = [_one_group(group, split, axes, matlab_axis, trusted) for group in groups.values()]
    check_shapes([part.x.shape[1:] for part in parts], [part.place for part in parts])
    check_shapes([np.shape(part.y)[1:] for part in parts], [part.place for part in parts])
    whole = parts[0]
    if len(parts) > 1:
        if any(part.marks is not None for part in parts):  # A file without marks holds training rows only.
            parts = [replace(p, marks=np.full(len(p.x), "train")) if p.marks is None else p for p in parts]
        keys = ("x", "y", "client", "length", "group", "marks")
        present = [key for key in keys if any(getattr(part, key) is not None for part in parts)]
        if lacking := [(part.place, key) for part in parts for key in present if getattr(part, key) is None]:
            raise InputError(f"{lacking[0][0]} has no array '{lacking[0][1]}', but other files have. Make them agree.")
        joined: dict[str, Any] = {key: np.concatenate([getattr(part, key) for part in parts]) for key in present}
        whole = replace(whole, place=f"{path} ({split})", **joined)
    names = list(groups)
    if names == [""]:  # A single test file belongs to the client that it is named after, if there is one.
        names = [without_split(stem_of(groups[""]["x"].file.path))]
    if whole.client is None and len(clients) > 1 and (len(names) > 1 or names[0] in clients):
        whole = replace(whole, client=np.repeat(names, [len(part.x) for part in parts]))
    return whole


def _matlab_axis(splits: dict[str, Groups]) -> int | None:
    """The axis that counts the examples in the data's MATLAB files, if their shapes show it."""
    groups = (group for groups in splits.values() for group in groups.values())
    pairs = ((group["x"], group["y"]) for group in groups if suffix_of(group["x"].file.path) == ".mat")
    return shown_axis((x.shape, y.shape) for x, y in pairs)


def _one_group(
    group: dict[str, _Array], split: str, axes: Sequence[int] | None, matlab_axis: int | None, trusted: bool | None
) -> Part:
    file = group["x"].file.path
    place = f"{file} ({split})" if split_of(group["x"].name) and suffix_of(file) in BUNDLES else str(file)
    found = {key: as_array(array.value, f"{array.file.path}") for key, array in group.items() if key != "split"}
    is_typed = suffix_of(group.get("y", group["x"]).file.path) not in (".mat", *TEXTS)
    if not is_typed and "client" in found and found["client"].dtype.kind == "f" and not (found["client"] % 1).any():
        found["client"] = found["client"].astype(np.int64)
    x = found.pop("x")
    if axes is not None and sorted(axes) != list(range(x.ndim)):
        raise InputError(
            f"data.axes must hold each of 0 to {x.ndim - 1} once, as x in {place} has the shape {x.shape}."
        )
    if axes is not None:
        x = x.transpose(list(axes))
    elif suffix_of(file) == ".mat":
        x = examples_first(x, found.get("y"), matlab_axis, place)
    if suffix_of(file) == ".mat" and "y" in found and found["y"].shape[:1] != x.shape[:1] == found["y"].shape[-1:]:
        found["y"] = found["y"].T
    check_sizes(place, x=x, **found)
    marks = marks_of_rows(group["split"].value, len(x), file, trusted) if "split" in group else None
    return Part(place, x, marks=marks, split=split, is_typed=is_typed, matlab_axis=matlab_axis, doubt=None, **found)
