"""The class, the client and the split of each image in a folder, by the names that lead to it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fl_experiments.data.files.folders import PATH_KEYS, SPLIT_WORDS, File, split_of, warn_unused
from fl_experiments.data.files.images.pictures import list_images
from fl_experiments.data.files.reading import Paths
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

Folder = tuple[str, ...]
"""The names that lead to a folder from the one that the user gave."""
Annotations = dict[tuple[Path, str], str]
"""The class of an image, by the folder of the list that gives it and by the image's name."""


@dataclass(frozen=True)
class Picture:
    """An image file. `levels` are its class, or its client and its class."""

    path: Path
    levels: tuple[str, ...]


def read_image_folders(paths: Paths) -> dict[str, list[Picture]]:
    """The pictures of train, then any of val, test and server. Names in the training folder may mark splits."""
    by_split: dict[str, list[Picture]] = {}
    all_images: dict[Path, File] = {}
    for split, folder in paths.items():
        images, others = list_images(folder)
        all_images |= {file.path.absolute(): file for file in images}
        lists = [file.path for file in others if file.path.name.lower().endswith("annotations.txt")]
        warn_unused(folder, "files", [file.path.name for file in others if file.path not in lists])

        marked = _by_mark(images, _read_annotations(lists), use_marks=paths.marks is not False)
        if split == "train":
            by_split |= {held_out: marked[held_out] for held_out in ("val", "test") if held_out in marked}
        mark = "train" if split == "server" else split
        by_split[split] = marked.get(mark) or marked.get(None) or []
        if not by_split[split]:
            raise InputError(f"{folder} holds images of other splits only. Check {PATH_KEYS[split]}.")

    _remove_images_of_other_keys(by_split, paths)
    by_split = {split: by_split[split] for split in PATH_KEYS if by_split.get(split) and split not in paths.unwanted}
    by_split = _with_classes(by_split, paths)

    used = {picture.path.absolute() for pictures in by_split.values() for picture in pictures}
    unused = [file.relative_name for path, file in all_images.items() if path not in used]
    advice = "They have no class, or lie outside the splits that are used."
    if list(by_split) == ["train", "val"]:
        advice += " To test on the validation images, name their folder in data.test_path."
    warn_unused(paths["train"], "images", unused, advice)
    return by_split


def _remove_images_of_other_keys(by_split: dict[str, list[Picture]], paths: Paths) -> None:
    """An image in a folder that a key such as `data.test_path` names has only that key's split."""
    for split in paths:
        if split == "train":
            continue
        taken = {picture.path.absolute() for picture in by_split[split]}
        for other, pictures in by_split.items():
            rest = [picture for picture in pictures if picture.path.absolute() not in taken]
            if rest or other not in paths:
                by_split[other] = rest


def _read_annotations(lists: list[Path]) -> Annotations:
    """Read lists with an image's name and its class on each line, as Tiny ImageNet has for its validation images."""
    classes: Annotations = {}
    for path in lists:
        table = read_table(path, FileFormat(header_row=0), [])
        if len(table.columns) > 1:
            names = cells.texts(table, "1").to_pylist()
            labels = cells.texts(table, "2").to_pylist()
            classes |= {(path.parent, name): label for name, label in zip(names, labels, strict=True)}
    return classes


def _by_mark(files: list[File], annotations: Annotations, use_marks: bool) -> dict[str | None, list[Picture]]:
    """The pictures by the split that a folder's or a file's name marks, without that folder among their levels."""
    subfolders: dict[Folder, set[str]] = {}
    for file in files:
        for depth, name in enumerate(file.names[:-1]):
            subfolders.setdefault(file.names[:depth], set()).add(name)
    marks = _marked_folders(subfolders) if use_marks else {}
    no_levels = marks.keys() | _wrapper_folders(subfolders, marks)
    file_names_mark = use_marks and not marks and _file_names_mark_splits(files)

    marked: dict[str | None, list[Picture]] = defaultdict(list)
    for file in files:
        folders = [file.names[:depth] for depth in range(1, len(file.names))]
        levels = tuple(folder[-1] for folder in folders if folder not in no_levels)
        if annotations:
            for parent in file.path.parents[:2]:
                if (parent, file.path.name) in annotations:
                    levels = (annotations[parent, file.path.name],)
        if file_names_mark:
            split = split_of(file.path.stem)
        else:
            split = split_of(*(marks[folder] for folder in folders if folder in marks))
        marked[split].append(Picture(file.path, levels))
    return marked


def _file_names_mark_splits(files: list[File]) -> bool:
    splits = {split_of(file.path.stem) for file in files}
    return "train" in splits and ("val" in splits or "test" in splits)


def _marked_folders(subfolders: dict[Folder, set[str]]) -> dict[Folder, str]:
    """The split of each folder that marks one."""
    marks = {(*parent, name): split for parent in subfolders for name, split in _marks_in(parent, subfolders).items()}
    depths = set(map(len, marks))
    for parent, names in subfolders.items():  # CLASS/train may lack its sister CLASS/test.
        if len(parent) + 1 in depths and all(name.lower() in SPLIT_WORDS for name in names):
            marks |= {(*parent, name): SPLIT_WORDS[name.lower()] for name in names}
    return marks


def _marks_in(parent: Folder, subfolders: dict[Folder, set[str]]) -> dict[str, str]:
    """The split of each folder in `parent` that marks one. A class may be called "train" or "test tube"."""
    marks = {name: split for name in subfolders[parent] if (split := split_of(name))}
    with_subfolders = {name: split for name, split in marks.items() if (*parent, name) in subfolders}
    has_several_splits = "train" in marks.values() and len(set(marks.values())) > 1
    if has_several_splits and (with_subfolders or len(marks) == len(subfolders[parent])):
        return marks
    return {name: split for name, split in with_subfolders.items() if name.lower() in SPLIT_WORDS}


def _wrapper_folders(subfolders: dict[Folder, set[str]], marks: dict[Folder, str]) -> set[Folder]:
    """The folders that archives leave, and that say nothing: any around all the splits, or seg_train in seg_train."""
    wrappers = {(*folder, folder[-1]) for folder in marks if subfolders.get(folder) == {folder[-1]}}
    depth_of_marks = min(map(len, marks), default=0)
    folder: Folder = ()
    while len(folder) + 1 < depth_of_marks and len(subfolders[folder]) == 1:
        folder = (*folder, *subfolders[folder])
        wrappers.add(folder)
    return wrappers


def _with_classes(by_split: dict[str, list[Picture]], paths: Paths) -> dict[str, list[Picture]]:
    """The splits whose pictures lie in folders of classes, without the levels that tell no two pictures apart."""
    last_levels = {picture.levels[-1:] for picture in by_split["train"]}
    has_filler = len(last_levels) == 1 and len(by_split["train"][0].levels) > 1  # as in CLASS/images/
    filler = last_levels.pop() if has_filler else None

    result = {}
    for split, pictures in by_split.items():
        levels = [picture.levels[:-1] if picture.levels[-1:] == filler else picture.levels for picture in pictures]
        levels = _without_constant_levels(levels)
        if split not in paths and set(levels) <= {(), ("images",), ("unknown",)}:  # test images without labels
            continue
        folder = paths.get(split, paths["train"])
        for picture, names in zip(pictures, levels, strict=True):
            if len(names) not in (1, 2) or len(names) != len(levels[0]):
                raise InputError(
                    f"{picture.path} is misplaced. Put all images in {folder}/CLASS, or all in {folder}/CLIENT/CLASS. "
                    "Or list them in a table with their labels, and name that table in data.path."
                )
        result[split] = [Picture(picture.path, names) for picture, names in zip(pictures, levels, strict=True)]
    return result


def _without_constant_levels(levels: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Drop the levels that all pictures share, as in DOMAIN/images/CLASS/, until two are left."""
    for depth in reversed(range(len(levels[0]) - 1)):
        if len(levels[0]) > 2 and len({names[depth : depth + 1] for names in levels}) == 1:
            levels = [names[:depth] + names[depth + 1 :] for names in levels]
    return levels
