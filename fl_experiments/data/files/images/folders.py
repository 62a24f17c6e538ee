"""The class, the client and the split of each image in a folder, by the names that lead to it."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, File, name_unused, split_of, walk
from fl_experiments.data.files.images.pictures import SUFFIXES
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Picture:
    """An image file. `levels` are its class, or its client and its class."""

    path: Path
    levels: tuple[str, ...]


def read_image_folders(paths: dict[str, Path]) -> dict[str, list[Picture]]:
    """The pictures of train, then any of val, test and server. Names in the training folder may mark splits."""
    found: dict[str, list[Picture]] = {}
    images: dict[Path, File] = {}
    for split, folder in paths.items():
        files = walk(folder)
        own = [file for file in files if file.path.suffix.lower() in SUFFIXES]
        if not own:
            raise InputError(f"{folder} holds no images. Their names must end in {', '.join(SUFFIXES)}.")
        lists = [file.path for file in files if file.path.name.lower().endswith("annotations.txt")]
        others = [
            file.path.name for file in files if file.path.suffix.lower() not in SUFFIXES and file.path not in lists
        ]
        name_unused(folder, "files", others)
        images |= {file.path.absolute(): file for file in own}
        marked = _by_split(own, _annotations(lists))
        if split == "train":
            found = {each: marked[each] for each in ("val", "test") if each in marked}
            found["train"] = marked.get("train") or marked.get(None) or []
        else:
            found[split] = marked.get("train" if split == "server" else split) or marked.get(None) or []
        if not found[split]:
            raise InputError(f"{folder} holds images of other splits only. Check {PATH_KEYS[split]}.")
    for split in paths.keys() - {"train"}:  # An image of a folder that another key names has that key's split.
        taken = {picture.path.absolute() for picture in found[split]}
        for other in found.keys() - {split}:
            rest = [picture for picture in found[other] if picture.path.absolute() not in taken]
            found[other] = rest or (found[other] if other in paths else [])
    found = _with_classes({split: found[split] for split in PATH_KEYS if found.get(split)}, paths)
    used = {picture.path.absolute() for pictures in found.values() for picture in pictures}
    unused = ["/".join(file.names) for path, file in images.items() if path not in used]
    advice = "To test on the validation images, name their folder in data.test_path." * ([*found] == ["train", "val"])
    name_unused(paths["train"], "images", unused, f"They have no class, or lie outside the splits. {advice}")
    return found


def _annotations(lists: list[Path]) -> dict[tuple[Path, str], str]:
    """The class of each image by its list's folder and its name. Tiny ImageNet's validation images have such a list."""
    classes: dict[tuple[Path, str], str] = {}
    for path in lists:
        table = read_table(path, FileFormat(header_row=0), [])
        if len(table.columns) > 1:
            names, labels = (cells.texts(table, column).to_pylist() for column in "12")
            classes |= {(path.parent, name): label for name, label in zip(names, labels, strict=True)}
    return classes


def _by_split(files: list[File], listed: dict[tuple[Path, str], str]) -> dict[str | None, list[Picture]]:
    """The pictures by the split that a folder's or a file's name marks, without that folder among their levels."""
    inside: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for file in files:
        for depth, name in enumerate(file.names[:-1]):
            inside[file.names[:depth]].add(name)
    marks = {(*parent, name): split for parent in inside for name, split in _split_folders(parent, inside).items()}
    depths = set(map(len, marks))
    for parent, names in inside.items():  # CLASS/train may lack its sister CLASS/test.
        if len(parent) + 1 in depths and all(name.lower() in SPLIT_WORDS for name in names):
            marks |= {(*parent, name): SPLIT_WORDS[name.lower()] for name in names}
    # Archives leave folders that say nothing: one around all the splits, or seg_train inside seg_train.
    wrappers = {(*folder, folder[-1]) for folder in marks if inside[folder] == {folder[-1]}}
    above_all: tuple[str, ...] = ()
    while len(inside[above_all]) == 1 and len(above_all) + 1 < min(depths, default=0):
        wrappers.add(above_all := (*above_all, *inside[above_all]))
    by_file = [] if marks else [split_of(file.path.stem) for file in files]
    files_mark = "train" in by_file and bool({"val", "test"} & set(by_file))
    found: dict[str | None, list[Picture]] = defaultdict(list)
    for position, file in enumerate(files):
        folders = [file.names[: depth + 1] for depth in range(len(file.names) - 1)]
        split = split_of(*(marks[folder] for folder in folders if folder in marks)) if marks else None
        levels = tuple(folder[-1] for folder in folders if folder not in marks and folder not in wrappers)
        for above in file.path.parents[:2] if listed else ():
            levels = (listed[above, file.path.name],) if (above, file.path.name) in listed else levels
        found[by_file[position] if files_mark else split].append(Picture(file.path, levels))
    return found


def _split_folders(parent: tuple[str, ...], inside: dict[tuple[str, ...], set[str]]) -> dict[str, str]:
    """The split of each folder in `parent` that marks one. A class may be called "train" or "test tube"."""
    marks = {name: split for name in inside[parent] if (split := split_of(name))}
    upper = {name: split for name, split in marks.items() if (*parent, name) in inside}
    if "train" in marks.values() and len(set(marks.values())) > 1 and (upper or len(marks) == len(inside[parent])):
        return marks
    return {name: split for name, split in upper.items() if name.lower() in SPLIT_WORDS}


def _with_classes(found: dict[str, list[Picture]], paths: dict[str, Path]) -> dict[str, list[Picture]]:
    """The splits whose pictures lie in folders of classes, without the levels that tell no two pictures apart."""
    kept = {}
    lasts = {picture.levels[-1:] for picture in found["train"]}
    filler = lasts.pop() if len(lasts) == 1 and len(found["train"][0].levels) > 1 else None  # As in CLASS/images/.
    for split, pictures in found.items():
        levels = [each.levels[:-1] if each.levels[-1:] == filler else each.levels for each in pictures]
        for depth in reversed(range(len(levels[0]) - 1)):  # As in DOMAIN/images/CLASS/.
            if len(levels[0]) > 2 and len({each[depth : depth + 1] for each in levels}) == 1:
                levels = [each[:depth] + each[depth + 1 :] for each in levels]
        if split not in paths and set(levels) <= {(), ("images",), ("unknown",)}:
            continue
        folder = paths.get(split, paths["train"])
        for picture, names in zip(pictures, levels, strict=True):
            if len(names) not in (1, 2) or len(names) != len(levels[0]):
                raise InputError(
                    f"{picture.path} is misplaced. Put all images in {folder}/CLASS, or all in {folder}/CLIENT/CLASS. "
                    "Or list them in a table with their labels, and name that table in data.path."
                )
        kept[split] = [Picture(picture.path, names) for picture, names in zip(pictures, levels, strict=True)]
    return kept
