"""The cropped digits of Street View House Numbers (Netzer et al., 2011), from their MATLAB files."""

from pathlib import Path

import numpy as np

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.files.arrays.files import read_arrays
from fl_experiments.data.files.download import fetch
from fl_experiments.data.files.reading import PathLike, existing
from fl_experiments.data.sources.mnist import image_set
from fl_experiments.errors import InputError

ADDRESS = "http://ufldl.stanford.edu/housenumbers/"
CHECKSUMS = {
    "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
    "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
}


def svhn(path: PathLike | None) -> Dataset:
    """The source `data=svhn`. Without a `path` it is downloaded once."""
    folder = existing(path) if path else fetch("svhn", ADDRESS, CHECKSUMS)
    files = [folder / name for name in CHECKSUMS]
    images, labels = zip(*map(_read, files), strict=True)
    return image_set([*images], [*labels], files, "0123456789", mirror=False)


def _read(file: Path) -> tuple[np.ndarray, np.ndarray]:
    if not file.is_file():
        raise InputError(f"{file.parent} lacks {file.name}. Set data.path to a folder with {' and '.join(CHECKSUMS)}.")
    arrays = read_arrays(file)
    pixels = np.asarray(arrays.get("X"))
    labels = np.asarray(arrays.get("y"))
    if pixels.shape[:-1] != (32, 32, 3) or pixels.dtype != np.uint8 or not np.isin(labels, range(1, 11)).all():
        raise InputError(
            f"{file} is not in SVHN's form: X as 32 × 32 × 3 × rows bytes, and y from 1 to 10. Fetch it again, or "
            "read it with data=arrays."
        )
    return np.ascontiguousarray(pixels.transpose(3, 2, 0, 1)), labels.astype(np.int64) % 10  # 10 stands for the digit 0
