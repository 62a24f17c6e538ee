"""The files behind a path, which may be a folder or a pattern, and what their names say about splits and clients."""

import glob
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import listed
from fl_experiments.data.files.reading import Paths, is_pattern, reading, stem_of, suffix_of
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "traindata", "mytrain"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "validset", "dev", "devset"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "testdata", "mytest", "eval"), "test"),
}
PATH_KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path", "server": "data.server_path"}
"""In the order of a dataset's rows. The server's come last, so that no other row's index depends on them."""
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_JOINED = re.compile(r"^(?:([xy])(train|val|test)|(train|val|test)([xy]|labels?|images?))(?![a-z])", re.IGNORECASE)
_NOTES = re.compile(r"readme|licen[cs]e|citation", re.IGNORECASE)


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    """The words and numbers in a name such as `X_train`, `ytest` or `trainImages2`, as they are written."""
    return tuple(_WORD.findall(_JOINED.sub(r"\1\3_\2\4", name.replace("t10k-", "test-"))))


@lru_cache(maxsize=1024)
def split_of(*names: str) -> str | None:
    """The split that these names mark: train, val, test or None.

    A name of two splits, such as `train_test`, marks none. Where names disagree, the rows are kept out of training.
    """
    marks = [{SPLIT_WORDS.get(word.lower()) for word in words_of(name)} - {None} for name in names]
    return next((split for split in ("test", "val", "train") if {split} in marks), None)


def without_split(name: str) -> str:
    """`A` of `A_train`, so that a client's training and test files have the same name."""
    rest = _WORD.sub(lambda word: "\0" if word[0].lower() in SPLIT_WORDS else word[0], name)
    return "_".join(filter(None, (piece.strip("_-. ") for piece in rest.split("\0")))) if "\0" in rest else name


@dataclass(frozen=True)
class File:
    """A file, with the names that lead to it from the folder that the user gave. A file given by itself has none."""

    path: Path
    names: tuple[str, ...] = ()
    has_marks: bool = field(default=True, compare=False)
    """Whether words such as "test" in its names mark a split, and so are no part of its client's name."""

    @property
    def client(self) -> str:
        """The names without the extension and the split, or "" if nothing else is in them."""
        names = [*self.names[:-1], stem_of(self.path)] if self.names else []
        return "/".join(filter(None, map(without_split, names) if self.has_marks else names))


def walk(path: Path) -> list[File]:
    """The file, or all files in the folder or pattern, in the order of their paths. Hidden ones do not count."""

    def below(place: Path, names: tuple[str, ...]) -> list[File]:
        if not place.is_dir():
            return [File(place, names)]
        check_limit(len(names) + 1, "levels of nesting", place, "Remove the link that loops, or flatten the folders.")
        entries = sorted(entry for entry in place.iterdir() if not entry.name.startswith((".", "~$", "__MACOSX")))
        return [file for entry in entries for file in below(entry, (*names, entry.name))]

    with reading(path, "a folder"):
        if not is_pattern(path):
            return below(path, ())
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern is absolute)
        root = next(parent for parent in path.parents if not is_pattern(parent))
        found = (file for match in matches for file in below(match, match.relative_to(root).parts))
        return list(dict.fromkeys(found))


def name_unused(place: object, kind: str, names: Sequence[object], advice: str = "") -> None:
    """Warn that these files, arrays or columns of the user's data are not used."""
    if names:
        log.warning("%s", f"{place}: {kind} that are not used ({len(names):,}): {listed(names)}. {advice}".strip())


def with_suffix(*choices: Sequence[str]) -> Callable[[list[File]], list[File]]:
    """A filter for `files_by_split`. It keeps the files of the first group of extensions that any file has.

    Of files that differ only in their format, as `data.csv` and `data.parquet` do, it keeps the first.
    """

    def readable(files: list[File]) -> list[File]:
        data = [file for file in files if not _NOTES.fullmatch(stem_of(file.path))]
        chosen = next(filter(None, ([file for file in data if suffix_of(file.path) in each] for each in choices)), [])
        firsts: dict[tuple[object, ...], File] = {}
        for file in chosen:
            firsts.setdefault((file.names[:-1], stem_of(file.path), split_of(suffix_of(file.path))), file)
        return [*firsts.values()]

    return readable


def files_by_split(paths: Paths, readable: Callable[[list[File]], list[File]], kind: str) -> dict[str, list[File]]:
    """The files of train, then of any of val, test and server. Every other file is named as unused.

    Args:
        paths: What the user gave for each split. The training path may hold all three, marked by their names.
        readable: Picks the data files among the files of a folder.
        kind: What such files are called in a message.
    """
    found: dict[str, list[File]] = {}
    seen: list[File] = []
    for split, path in paths.items():
        seen += (files := walk(path))
        chosen = readable(files) if path.is_dir() else (readable(files) or files)
        if not chosen:
            others = f", only {listed([file.path.name for file in files])}" if files else ""
            raise InputError(f"{path} holds no {kind}{others}. Check {PATH_KEYS[split]}, and the source in data=.")
        if paths.marks is False:
            found[split] = _nearest([replace(file, has_marks=False) for file in chosen])
            continue
        marked = _by_mark(chosen)
        if split == "train" and paths.marks is None:
            _refuse_doubtful_marks(path, marked)
        if split == "server":
            found[split] = _nearest(marked.get("train", []) + marked.get(None, []) or chosen)
        elif split != "train":
            found[split] = _nearest(marked.get(split) or [file for file in chosen if split_of(*file.names) != "train"])
            found[split] = found[split] or chosen
        elif "train" in marked or None in marked:
            found = {each: _nearest(marked[each]) for each in ("val", "test") if each in marked}
            is_labelled = "train" in marked and (found or _depth(marked["train"]) > _depth(marked.get(None, chosen)))
            found["train"] = _nearest(
                marked["train"] if is_labelled else marked.get("train", []) + marked.get(None, [])
            )
        elif len(marked) == 1:
            found["train"] = _nearest(chosen)
        else:
            raise InputError(f"{path} holds validation and test files, but none to train on. Check data.path.")
    for split in paths.keys() - {"train"}:  # A file of a folder that another key names has that key's split.
        taken = {file.path.absolute() for file in found.get(split, ())}
        for other in found.keys() - {split}:
            if other not in paths or (other == "train" and found[other][0].names):
                rest = [file for file in found[other] if file.path.absolute() not in taken]
                found[other] = rest or (found[other] if other == "train" else [])
    splits = [split for split in PATH_KEYS if found.get(split) and split not in paths.unwanted]
    found = {split: sorted(found[split], key=lambda file: file.path) for split in splits}
    _announce(paths["train"], found, seen)
    return found


def _by_mark(files: list[File]) -> dict[str | None, list[File]]:
    """The files by the split that their names mark.

    A folder that holds all the files, such as `test_run`, marks them only if no name below it does.
    """
    levels = zip(*(file.names[:-1] for file in files), strict=False)
    shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    start = shared if any(split_of(*file.names[shared:]) for file in files) else 0
    marked: dict[str | None, list[File]] = {}
    for file in files:
        marked.setdefault(split_of(*file.names[start:]), []).append(file)
    return marked


def _refuse_doubtful_marks(path: Path, marked: dict[str | None, list[File]]) -> None:
    """Refuse names in which a word such as "val" may mark a split, or be part of a site's name."""
    training = marked.get("train", []) + marked.get(None, [])
    held = marked.get("val", []) + marked.get("test", [])
    if not training and len(marked) == 1 and held[0].names:
        raise InputError(
            f"{path} holds no training files, by their names: {listed([file.path.name for file in held], 4)}. Name the "
            "training files in data.path. To train on these all the same, set data.marks=false."
        )
    known = {"", *(file.client for file in training)}
    is_paired = {file.client for file in marked.get("train", [])} & {file.client for file in held}
    strangers = [file for file in held if file.client not in known] if None in marked and not is_paired else []
    strangers = [file for file in strangers if not any(stem_of(Path(n)).lower() in SPLIT_WORDS for n in file.names)]
    for file in strangers + [file for file in training + held if _has_two_marks(file)]:
        raise InputError(
            f"{file.path}: a word in the name may mark test or validation rows, or belong to the name of a site. If "
            "the names mark splits, set data.marks=true. If none does, set data.marks=false. Or else rename the file."
        )


def _has_two_marks(file: File) -> bool:
    """Whether a site's name and its mark may both be there, as in train/val_d_aosta.csv or val_d_aosta_test.csv."""
    names = [*file.names[-2:-1], file.path.name] if file.names else []
    if names[:1] and names[0].lower() not in SPLIT_WORDS:  # a folder such as test_run
        names = names[-1:]
    splits = {SPLIT_WORDS.get(word.lower()) for name in names for word in words_of(name)} - {None}
    return len(splits) > 1 and bool(without_split(stem_of(file.path)))


def _depth(files: list[File]) -> int:
    return min((len(file.names) for file in files), default=0)


def _nearest(files: list[File]) -> list[File]:
    """The files at the least depth. Those in deeper folders are mostly raw or earlier forms of the same data."""
    depth = _depth(files)
    return [file for file in files if len(file.names) == depth]


def _announce(path: Path, found: dict[str, list[File]], seen: list[File]) -> None:
    used = {file.path for files in found.values() for file in files}
    name_unused(path, "files", list(dict.fromkeys("/".join(file.names) for file in seen if file.path not in used)))
    for split, files in found.items():
        if files[0].names:
            log.info("Files for %s (%d): %s.", split, len(files), listed(["/".join(file.names) for file in files], 4))
    first = found["train"][0]
    if not first.names and (mark := split_of(first.path.name)) in ("val", "test"):
        log.warning("%s: the name marks this as a %s file. It trains, as data.path names it.", first.path, mark)


def as_clients(found: dict[str, list[File]]) -> dict[str, list[str] | None]:
    """For each split, the client of each file; None if its files name no clients, as a single file does."""
    known = {file.client for file in found["train"]}
    clients: dict[str, list[str] | None] = dict.fromkeys(found)
    for split, files in found.items() if len(known) > 1 else ():
        names = [(file if file.names else replace(file, names=(file.path.name,))).client for file in files]
        if len(set(names)) > 1 or names[0] in known - {""}:
            clients[split] = [name or stem_of(file.path) for name, file in zip(names, files, strict=True)]
    return clients
