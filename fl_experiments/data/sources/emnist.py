"""EMNIST (Cohen et al., 2017), from NIST's archive or from the idx files in it."""

import zipfile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.files.arrays.files import parse_idx, read_idx
from fl_experiments.data.files.download import fetch
from fl_experiments.data.files.reading import PathLike, existing, reading, unpacked
from fl_experiments.data.sources.mnist import image_set
from fl_experiments.errors import InputError

ADDRESS = "https://biometrics.nist.gov/cs_links/EMNIST/"
ARCHIVE = "gzip.zip"
CHECKSUM = "58c8d27c78d21e728a6bc7b3cc06412e"
MERGED = digits + ascii_uppercase + "abdefghnqrt"
"""The other small letters look like their capitals, and share their classes."""
NAMES = {
    "balanced": MERGED,
    "bymerge": MERGED,
    "byclass": digits + ascii_uppercase + ascii_lowercase,
    "letters": ascii_lowercase,
    "digits": digits,
    "mnist": digits,
}


def emnist(path: PathLike | None, subset: str) -> Dataset:
    """The source `data=emnist`. Without a `path` it is downloaded once."""
    place = existing(path) if path else fetch("emnist", ADDRESS, {ARCHIVE: CHECKSUM})
    stems = [f"emnist-{subset}-{split}" for split in ("train", "test")]
    images = [_read(place, f"{stem}-images-idx3-ubyte", axes=3) for stem in stems]
    labels = [_read(place, f"{stem}-labels-idx1-ubyte", axes=1).astype(np.int64) for stem in stems]
    upright = [np.ascontiguousarray(part.transpose(0, 2, 1))[:, None] for part in images]  # stored column by column
    first = 1 if subset == "letters" else 0
    names = NAMES[subset]
    if not all(np.isin(part - first, range(len(names))).all() for part in labels):
        raise InputError(
            f"{place}: the labels of {subset} must be from {first} to {first + len(names) - 1}. Fetch it again."
        )
    return image_set(upright, [part - first for part in labels], [place / each for each in stems], names, mirror=False)


def _read(place: Path, name: str, axes: int) -> np.ndarray:
    """One idx file, from the archive, a folder that holds it, or a folder where it was unpacked."""
    loose = [folder / (name + ending) for folder in (place, place / "gzip") for ending in ("", ".gz")]
    archive = place / ARCHIVE if place.is_dir() else place
    if file := next(filter(Path.is_file, loose), None):
        array = read_idx(file)
    elif archive.is_file():
        with reading(archive, "EMNIST's archive"), zipfile.ZipFile(archive) as members:
            content = unpacked(members.open(f"gzip/{name}.gz"), archive)
        array = parse_idx(content, archive / name)
    else:
        raise InputError(f"{place} lacks {name}.gz. Set data.path to NIST's {ARCHIVE}, or to the folder of its files.")
    if array.ndim != axes:
        raise InputError(f"{place}: {name} is not an idx file with {axes} axes. Fetch it again.")
    return array
