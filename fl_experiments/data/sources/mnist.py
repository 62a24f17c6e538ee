"""MNIST and Fashion-MNIST, from their idx files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files.arrays.files import read_idx
from fl_experiments.data.files.download import fetch
from fl_experiments.data.files.reading import PathLike, existing
from fl_experiments.data.keys import LabelKeys
from fl_experiments.data.rows import TensorRows
from fl_experiments.data.tensors import check_shapes, check_sizes, read_targets
from fl_experiments.errors import InputError

MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist/"
FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
CHECKSUMS = {  # MNIST's, then Fashion-MNIST's.
    "train-images-idx3-ubyte.gz": ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
    "train-labels-idx1-ubyte.gz": ("d53e105ee54ea40749a09fcbcd1e9432", "25c81989df183df01b3e8a0aad5dffbe"),
    "t10k-images-idx3-ubyte.gz": ("9fb629c4189551a2d022fa330f9573f3", "bef4ecab320f06d8554ea6380940ec79"),
    "t10k-labels-idx1-ubyte.gz": ("ec29112dd5afa0611ce80d1b7f02629c", "bb300cfdad3c16e7a12a480ee83cd310"),
}
GARMENTS = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def mnist(path: PathLike | None) -> Dataset:
    """The source `data=mnist`. Without a `path` it is downloaded once."""
    folder = existing(path) if path else fetch("mnist", MNIST, {file: md5[0] for file, md5 in CHECKSUMS.items()})
    return _read_folder(folder, "0123456789", mirror=False)


def fashion_mnist(path: PathLike | None) -> Dataset:
    """The source `data=fashion_mnist`. Without a `path` it is downloaded once."""
    checksums = {file: md5[1] for file, md5 in CHECKSUMS.items()}
    folder = existing(path) if path else fetch("fashion_mnist", FASHION, checksums)
    return _read_folder(folder, GARMENTS, mirror=True)


def _read_folder(folder: Path, names: Sequence[str], mirror: bool) -> Dataset:
    files = [_find(folder, name) for name in CHECKSUMS]
    label_files = files[1::2]
    images = [_read_idx(file, axes=3)[:, None] for file in files[::2]]
    labels = [_read_idx(file, axes=1) for file in label_files]
    return image_set(images, labels, label_files, names, mirror)


def _find(folder: Path, name: str) -> Path:
    plain = name.removesuffix(".gz")
    for candidate in (plain, plain.replace("-idx", ".idx"), name):
        if (folder / candidate).is_file():
            return folder / candidate
    raise InputError(f"{folder} lacks {name}. Set data.path to a folder with {', '.join(CHECKSUMS)} (or unpacked).")


def _read_idx(file: Path, axes: int) -> np.ndarray:
    array = read_idx(file)
    if array.ndim != axes:
        raise InputError(f"{file} is not an idx file with {axes} axes. Fetch it again.")
    return array


def image_set(
    images: list[np.ndarray], labels: list[np.ndarray], files: list[Path], names: Sequence[str], mirror: bool
) -> Dataset:
    """A dataset of training and test images, each given as bytes of rows × channels × height × width."""
    for file, pixels, part in zip(files, images, labels, strict=True):
        check_sizes(file, images=pixels, labels=part)
    check_shapes([part.shape[1:] for part in images], files)
    y, _ = read_targets(labels, files, LabelKeys(task="class"), len(names))
    pixels = np.concatenate(images)
    rows = TensorRows({"x": torch.from_numpy(np.divide(pixels, 255, dtype=np.float32)), "y": torch.from_numpy(y)})
    encoding = {"source": "arrays", "white": 255}
    spec = Spec("class", pixels.shape[1:], len(names), tuple(names), mirror=mirror, encoding=encoding)
    is_test = np.arange(len(y)) >= len(labels[0])
    return Dataset.of(rows, spec, fingerprint(pixels, y), classes=y, is_test=is_test, is_published=True)
