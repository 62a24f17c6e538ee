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
_RUN_TOGETHER = re.compile(
    r"^(?:([xy])(train|val|test)|(train|val|test)([xy]|labels?|images?))(?![a-z])", re.IGNORECASE
)
"""Two words without a separator, as in `ytest` and `trainlabels`."""
_NOT_DATA = re.compile(r"readme|licen[cs]e|citation", re.IGNORECASE)
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX")


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    """The words and numbers in a name such as `X_train`, `ytest` or `trainImages2`, as they are written."""
    name = name.replace("t10k-", "test-")  # MNIST's name for its test files
    return tuple(_WORD.findall(_RUN_TOGETHER.sub(r"\1\3_\2\4", name)))


def _splits_in(name: str) -> set[str]:
    """The splits for which the name has a word."""
    return {SPLIT_WORDS[word.lower()] for word in words_of(name) if word.lower() in SPLIT_WORDS}


@lru_cache(maxsize=1024)
def split_of(*names: str) -> str | None:
    """The split that these names mark: train, val, test or None.

    A name of two splits, such as `train_test`, marks none. Where names disagree, the rows are kept out of training.
    """
    marks = [_splits_in(name) for name in names]
    return next((split for split in ("test", "val", "train") if {split} in marks), None)


def without_split(name: str) -> str:
    """`A` of `A_train`, so that a client's training and test files have the same name."""
    pieces = _WORD.sub(lambda word: "\0" if word[0].lower() in SPLIT_WORDS else word[0], name).split("\0")
    if len(pieces) == 1:
        return name
    return "_".join(filter(None, (piece.strip("_-. ") for piece in pieces)))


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
        if not self.names:
            return ""
        names = [*self.names[:-1], stem_of(self.path)]
        if self.has_marks:
            names = [without_split(name) for name in names]
        return "/".join(filter(None, names))

    @property
    def relative_name(self) -> str:
        """The path from the folder that the user gave, for a message."""
        return "/".join(self.names)


FileFilter = Callable[[list[File]], list[File]]
"""Picks the data files among the files of a folder."""


def walk(path: Path) -> list[File]:
    """The file, or all files in the folder or pattern, in the order of their paths. Hidden ones do not count."""
    with reading(path, "a folder"):
        if not is_pattern(path):
            return _files_below(path, ())
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern is absolute)
        root = next(parent for parent in path.parents if not is_pattern(parent))
        files = (file for match in matches for file in _files_below(match, match.relative_to(root).parts))
        return list(dict.fromkeys(files))


def _files_below(path: Path, names: tuple[str, ...]) -> list[File]:
    if not path.is_dir():
        return [File(path, names)]
    check_limit(len(names) + 1, "levels of nesting", path, "Remove the link that loops, or flatten the folders.")
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith(_HIDDEN_PREFIXES))
    return [file for entry in entries for file in _files_below(entry, (*names, entry.name))]


def warn_unused(place: object, kind: str, names: Sequence[object], advice: str = "") -> None:
    """Warn that these files, arrays or columns of the user's data are not used. Without `names`, do nothing."""
    if names:
        log.warning("%s", f"{place}: {kind} that are not used ({len(names):,}): {listed(names)}. {advice}".strip())


def with_suffix(*choices: Sequence[str]) -> FileFilter:
    """A filter for `files_by_split`. It keeps the files of the first group of extensions that any file has.

    Of files that differ only in their format, as `data.csv` and `data.parquet` do, it keeps the first.
    """

    def pick(files: list[File]) -> list[File]:
        files = [file for file in files if not _NOT_DATA.fullmatch(stem_of(file.path))]
        for suffixes in choices:
            if matching := [file for file in files if suffix_of(file.path) in suffixes]:
                return _in_one_format(matching)
        return []

    return pick


def _in_one_format(files: list[File]) -> list[File]:
    firsts: dict[tuple[object, ...], File] = {}
    for file in files:
        split = split_of(suffix_of(file.path))  # `adult.test` is no copy of `adult.data`
        firsts.setdefault((file.names[:-1], stem_of(file.path), split), file)
    return list(firsts.values())


def files_by_split(paths: Paths, pick: FileFilter, kind: str) -> dict[str, list[File]]:
    """The files of train, then of any of val, test and server. A warning names every other file.

    Args:
        paths: What the user gave for each split. The training path may hold all three, marked by their names.
        pick: Picks the data files among the files of a folder.
        kind: What such files are called in a message.
    """
    by_split: dict[str, list[File]] = {}
    all_files: list[File] = []
    for split, path in paths.items():
        files = walk(path)
        all_files += files
        data_files = pick(files)
        if not data_files and not path.is_dir():  # The user named them, so any extension will do.
            data_files = files
        if not data_files:
            others = f", only {listed([file.path.name for file in files])}" if files else ""
            raise InputError(f"{path} holds no {kind}{others}. Check {PATH_KEYS[split]}, and the source in data=.")

        if paths.marks is False:
            by_split[split] = _shallowest([replace(file, has_marks=False) for file in data_files])
        elif split == "train":
            by_split |= _divide_training_path(path, data_files, refuse_doubtful=paths.marks is None)
        else:
            by_split[split] = _files_for(split, data_files)

    _remove_files_of_other_keys(by_split, paths)
    by_split = {
        split: sorted(by_split[split], key=lambda file: file.path)
        for split in PATH_KEYS
        if by_split.get(split) and split not in paths.unwanted
    }
    _log_choice(paths["train"], by_split, all_files)
    return by_split


def _divide_training_path(path: Path, files: list[File], refuse_doubtful: bool) -> dict[str, list[File]]:
    """The files of `data.path`: those to train on, and any whose names mark them for validation or testing."""
    marked = _by_mark(files)
    if refuse_doubtful:
        _refuse_doubtful_marks(path, marked)
    training = marked.get("train", [])
    unmarked = marked.get(None, [])
    if not training and not unmarked:
        if len(marked) > 1:
            raise InputError(f"{path} holds validation and test files, but none to train on. Check data.path.")
        return {"train": _shallowest(files)}

    held_out = {split: _shallowest(marked[split]) for split in ("val", "test") if split in marked}
    # Beside train.csv and test.csv, or above a folder train/, a file without a mark is something else.
    are_unmarked_unused = bool(training) and (bool(held_out) or _depth(training) > _depth(unmarked))
    if not are_unmarked_unused:
        training = training + unmarked
    return held_out | {"train": _shallowest(training)}


def _files_for(split: str, files: list[File]) -> list[File]:
    """The files to read among those of `data.val_path`, `data.test_path` or `data.server_path`."""
    marked = _by_mark(files)
    if split == "server":
        return _shallowest(marked.get("train", []) + marked.get(None, []) or files)
    fitting = marked.get(split) or [file for file in files if split_of(*file.names) != "train"]
    return _shallowest(fitting) or files


def _remove_files_of_other_keys(by_split: dict[str, list[File]], paths: Paths) -> None:
    """A file in the folder of `data.path` that another key names, such as `data.test_path`, has only that split."""
    for split in paths:
        if split == "train":
            continue
        taken = {file.path.absolute() for file in by_split[split]}
        for other, files in by_split.items():
            rest = [file for file in files if file.path.absolute() not in taken]
            if other not in paths or (other == "train" and rest):
                by_split[other] = rest


def _by_mark(files: list[File]) -> dict[str | None, list[File]]:
    """The files by the split that their names mark.

    A folder that holds all the files, such as `test_run`, marks them only if no name below it does.
    """
    levels = zip(*(file.names[:-1] for file in files), strict=False)
    shared_levels = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    start = shared_levels if any(split_of(*file.names[shared_levels:]) for file in files) else 0
    marked: dict[str | None, list[File]] = {}
    for file in files:
        marked.setdefault(split_of(*file.names[start:]), []).append(file)
    return marked


def _refuse_doubtful_marks(path: Path, marked: dict[str | None, list[File]]) -> None:
    """Refuse names in which a word such as "val" may mark a split, or be part of a site's name."""
    training = marked.get("train", []) + marked.get(None, [])
    held_out = marked.get("val", []) + marked.get("test", [])
    if not training and len(marked) == 1 and held_out[0].names:
        names = listed([file.path.name for file in held_out], 4)
        raise InputError(
            f"{path} holds no training files, by their names: {names}. Name the "
            "training files in data.path. To train on these all the same, set data.marks=false."
        )

    doubtful = []
    has_pairs = {file.client for file in marked.get("train", [])} & {file.client for file in held_out}
    if None in marked and not has_pairs:  # as val_d_aosta.csv beside rome.csv
        clients = {"", *(file.client for file in training)}
        doubtful = [file for file in held_out if file.client not in clients and not _has_bare_mark(file)]
    doubtful += [file for file in training + held_out if _has_two_marks(file)]
    if doubtful:
        raise InputError(
            f"{doubtful[0].path}: a word in the name may mark test or validation rows, or belong to the name of a "
            "site. If the names mark splits, set data.marks=true. If none does, set data.marks=false. Or else rename "
            "the file."
        )


def _has_bare_mark(file: File) -> bool:
    """Whether the file or one of its folders is named by nothing but a split, as in test/rome.csv."""
    return any(stem_of(Path(name)).lower() in SPLIT_WORDS for name in file.names)


def _has_two_marks(file: File) -> bool:
    """Whether a site's name and its mark may both be there, as in train/val_d_aosta.csv or val_d_aosta_test.csv."""
    if not file.names:
        return False
    splits = _splits_in(file.path.name)
    folder = file.names[-2].lower() if len(file.names) > 1 else ""
    if folder in SPLIT_WORDS:  # A folder such as test_run does not count.
        splits.add(SPLIT_WORDS[folder])
    return len(splits) > 1 and bool(without_split(stem_of(file.path)))


def _depth(files: list[File]) -> int:
    return min((len(file.names) for file in files), default=0)


def _shallowest(files: list[File]) -> list[File]:
    """The files at the least depth. Those in deeper folders are mostly raw or earlier forms of the same data."""
    depth = _depth(files)
    return [file for file in files if len(file.names) == depth]


def _log_choice(path: Path, by_split: dict[str, list[File]], all_files: list[File]) -> None:
    used = {file.path for files in by_split.values() for file in files}
    unused = [file.relative_name for file in all_files if file.path not in used]
    warn_unused(path, "files", list(dict.fromkeys(unused)))
    for split, files in by_split.items():
        if files[0].names:
            log.info("Files for %s (%d): %s.", split, len(files), listed([file.relative_name for file in files], 4))
    first = by_split["train"][0]
    if not first.names and (mark := split_of(first.path.name)) in ("val", "test"):
        log.warning("%s: the name marks this as a %s file. It trains, as data.path names it.", first.path, mark)


def as_clients(by_split: dict[str, list[File]]) -> dict[str, list[str] | None]:
    """For each split, the client of each file; None if its files name no clients, as a single file does."""
    clients: dict[str, list[str] | None] = dict.fromkeys(by_split)
    training_clients = {file.client for file in by_split["train"]}
    if len(training_clients) < 2:
        return clients
    for split, files in by_split.items():
        # A file that was given by itself, as in data.test_path=A_test.csv, may be named after a client too.
        names = [replace(file, names=file.names or (file.path.name,)).client for file in files]
        if len(set(names)) > 1 or names[0] in training_clients - {""}:
            clients[split] = [name or stem_of(file.path) for name, file in zip(names, files, strict=True)]
    return clients
