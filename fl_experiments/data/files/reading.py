"""From a path to bytes, text or JSON, with one message for each way that can fail."""

import bz2
import glob
import gzip
import json
import logging
import lzma
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_experiments.core.encoding import detect_encoding
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import quoted, unless_hidden
from fl_experiments.errors import InputError, as_one_line, suggest

log = logging.getLogger(__name__)

PathLike = str | Path
_UNPACKERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ": lzma.open}
"""How a compressed file starts, and what unpacks it."""


def is_pattern(path: Path) -> bool:
    """Whether the path stands for all the files that it matches, as `data/*.csv` does."""
    return bool(re.search(r"[*?\[]", str(path))) and not path.exists()


def existing(path: PathLike | None, key: str = "data.path") -> Path:
    """The path with `~` expanded. It is refused under the name `key` if it is not set or does not exist."""
    if path is None:
        raise InputError(f"{key} is not set. Add {key}=FILE.")
    path = Path(path).expanduser()
    if is_pattern(path):
        if not any(glob.iglob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
            raise InputError(f"{key}: no file matches {path}. Check the pattern.")
    elif not path.exists():
        message = f"{key}: {path} does not exist."
        if path.parent.is_dir() and (siblings := sorted(entry.name for entry in path.parent.iterdir())):
            message += " " + suggest(path.name, siblings)
        raise InputError(message)
    return path


class Paths(dict[str, Path]):
    """The path of train, and those of val, test and server that the user set."""

    marks: bool | None = None
    """Whether names and columns mark rows as train, val or test. With None they do, but doubtful ones are refused."""
    unwanted: tuple[str, ...] = ()
    """The splits whose marked rows are not to be used."""


def paths_by_split(
    path: PathLike | None,
    test_path: PathLike | None,
    val_path: PathLike | None,
    server_path: PathLike | None,
    marks: bool | None,
) -> Paths:
    """Check the `data` keys of these names. An empty path says that the data's own rows of that split are unwanted."""
    paths = Paths(train=existing(path))
    paths.marks = marks
    for split, given in (("val", val_path), ("test", test_path)):
        if given == "":
            paths.unwanted += (split,)
        elif given is not None:
            paths[split] = existing(given, f"data.{split}_path")
    if server_path:
        server = existing(server_path, "data.server_path")
        if server.resolve() in map(Path.resolve, paths.values()):
            raise InputError(
                f"data.server_path={server} holds the rows that train or score. Name other rows or, to give the server "
                "a share of the training rows, set data.server_fraction in its place."
            )
        paths["server"] = server
    return paths


def _stem_and_suffix(path: Path) -> tuple[str, str]:
    if idx := re.fullmatch(r"(.*)[-.]idx\d-ubyte(?:\.gz)?", path.name):  # as MNIST's files are named
        return idx[1], ".idx"
    stem, suffix = os.path.splitext(path.name)  # noqa: PTH122 (pathlib is slow for thousands of files)
    return os.path.splitext(stem) if suffix.lower() in (".gz", ".bz2", ".xz") else (stem, suffix)  # noqa: PTH122


def suffix_of(path: Path) -> str:
    """The extension in lower case, looking past that of a compressed file."""
    return _stem_and_suffix(path)[1].lower()


def stem_of(path: Path) -> str:
    """The name without the extension, and without that of a compressed file."""
    return _stem_and_suffix(path)[0]


@contextmanager
def reading(path: object, form: str) -> Iterator[None]:
    """Turns whatever a library's parser raises into one message, that `path` cannot be read as `form`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {form} ({unless_hidden(as_one_line(error)[:300])}). "
            "If it is cut short or damaged, save it again."
        ) from error


def read_bytes(path: Path) -> bytes | bytearray:
    """The content of a file, unpacked if it is gzip, bzip2 or xz."""
    with reading(path, "a file"), path.open("rb") as file:
        check_limit(path.stat().st_size, "bytes", path)
        if _unpacker(file):
            return unpacked(file, path)
        return file.read(path.stat().st_size) + file.read()  # A known size saves a copy, and a pipe has none.


def _unpacker(file: Any) -> Any:
    """The function that opens a compressed file, chosen by its first bytes; None if it is not compressed."""
    return next((unpack for start, unpack in _UNPACKERS.items() if re.match(start, file.peek(10))), None)


def unpacked(file: Any, path: Path) -> bytearray:
    """The content of an open gzip, bzip2 or xz file. `path` names it in messages."""
    unpack = _unpacker(file) or gzip.open  # which raises an error for any other content
    content = bytearray()
    stream = unpack(file)
    while chunk := stream.read(1 << 24):
        content += chunk
        check_limit(len(content), "bytes", path)
    return content


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with "\\n" for every line ending. Without an `encoding`, it is detected."""
    content = read_bytes(path)
    encoding = encoding or _encoding_of(content, path)
    try:
        text = content.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
    except LookupError:
        raise InputError(f"data.encoding: '{encoding}' is unknown. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {line}: not valid {encoding}, at byte {error.start + 1:,}. If the file is cut short or "
            "damaged, correct it there. If it has another encoding, name that in data.encoding."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds zero bytes. Check its extension, or set data.encoding.")
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Name a file that holds data.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _encoding_of(content: bytes | bytearray, path: Path) -> str:
    if content.isascii() and 0 not in content:
        return "utf-8"
    encoding = detect_encoding(content)
    if encoding == "cp1252":
        if not content.decode(errors="ignore").isascii():
            return "utf-8"  # Some of it is UTF-8, so it is damaged, and another encoding would garble the rest.
        log.warning("%s is not valid UTF-8 and is read as Windows-1252. If that is wrong, set data.encoding.", path)
    return encoding


def plain(text: str) -> str:
    """The text trimmed, with composed accents and ordinary spaces, so that texts that look the same are equal."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").replace("\u200b", "").strip()


def check_archive(path: Path) -> None:
    """Refuse a zip file whose content would be over the limit."""
    with zipfile.ZipFile(path) as archive:
        check_limit(sum(entry.file_size for entry in archive.infolist()), "bytes", f"{path}, once unpacked")


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = next(key for key, count in counts.items() if count > 1)
        raise ValueError(f"the key {quoted(repeated)} appears twice in one object")
    return result


def json_values(text: str, path: Path, **options: Any) -> Iterator[tuple[int, Any]]:
    """Each top-level value with the line on which it starts: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_dict_with_unique_keys, **options)
    non_space = re.compile(r"\S")
    line = 1
    start = 0
    end = 0
    while match := non_space.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, row {error.lineno}: not valid JSON at column {error.colno} ({error.msg}). "
                "Correct it there or, if the file is cut short, save it again."
            ) from None
        except (RecursionError, ValueError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"{path}, row {line}: {cause}. Correct the JSON.") from None
        yield line, value
