"""Image files, as rows of one size."""

import copy
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.files.folders import name_unused, walk
from fl_experiments.data.files.images.cache import decoded_once
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Pillow may open only these. Otherwise it would hand a PostScript file to an interpreter, whatever its extension."""
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
IMAGE_ENCODING = {"source": "images", "white": 255}
DECODING = 1
"""Raise this when a file decodes to other pixels than before, so that cached ones are not used."""

Locate = Callable[[int], tuple[str, Path | bytes]]
"""Takes a row's position. Gives its name for messages, and its file's path or content."""


def find_images(folder: Path) -> list[Path]:
    """Every image under the folder, in the order of their paths. Hidden files and folders do not count."""

    files = [file.path for file in walk(folder)]
    others = [file for file in files if file.suffix.lower() not in SUFFIXES]
    name_unused(folder, "files", [file.name for file in others])
    if len(others) == len(files):
        raise InputError(f"{folder} holds no images. Their names must end in {', '.join(SUFFIXES)}.")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


class ImageRows(Rows):
    """Images in [0, 1], scaled and centre-cropped to one size."""

    lazy = True

    def __init__(self, count: int, locate: Locate, y: np.ndarray | None, size: Any, channels: int | None) -> None:
        self.count = count
        self.locate = locate
        self.y = y
        self.sample = np.unique(np.linspace(0, count - 1, 32).astype(np.int64))
        sides = self._open(0).size[::-1] if size is None else list(size) if np.iterable(size) else [size, size]
        if len(sides) != 2 or not all(isinstance(side, int) and 0 < side <= 16384 for side in sides):
            raise InputError(f"data.size must be a side or [height, width], from 1 to 16384 pixels, not {size}.")
        channels = channels or (1 if all(self._open(row).mode == "L" for row in self.sample) else 3)
        self.shape = (channels, sides[0], sides[1])
        check_limit(len(self.sample) * math.prod(self.shape), "values", "A batch of images", "Set a smaller data.size.")
        self.kept = np.empty((0, *self.shape), np.uint8)
        """The bytes of the first rows. The others are decoded when they are taken."""

    def __len__(self) -> int:
        return self.count

    def _open(self, row: Any) -> Image.Image:
        place, file = self.locate(int(row))
        with (
            reading(place, "an image"),
            Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, "r", FORMATS) as raw,
        ):
            image = ImageOps.exif_transpose(raw)
            if image.mode == "F":
                raise InputError(f"{place} holds floats, whose range is unknown. Use data=arrays for such images.")
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
                return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            return image.convert("L") if image.mode in ("1", "L", "LA") else image.convert("RGBA").convert("RGB")

    def _decoded(self, rows: range | np.ndarray) -> np.ndarray:
        channels, height, width = self.shape
        pixels = np.empty((len(rows), *self.shape), np.uint8)
        for out, row in zip(pixels, rows, strict=True):
            image = ImageOps.fit(self._open(row).convert("L" if channels == 1 else "RGB"), (width, height))
            out[:] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return pixels

    def cached(self) -> "ImageRows":
        """These rows, after all that fit the cache's budget have been decoded."""
        self.kept = decoded_once(self._decoded, (self.count, *self.shape), self._identity)
        self.lazy = len(self.kept) < self.count
        return self

    def with_labels(self, y: np.ndarray) -> "ImageRows":
        """The same images, which share their decoded bytes, with these labels."""
        rows = copy.copy(self)
        rows.y = y
        return rows

    def _identity(self) -> tuple[str, str]:
        """A hash of the images' places and size, and one of their state. A copy that keeps mtime still sets ctime."""
        places = []
        states: list[object] = []
        for place, file in map(self.locate, range(self.count)):
            places.append(place)
            if isinstance(file, bytes):
                states.append(fingerprint(file))
            else:
                with reading(place, "an image"):
                    found = file.stat()
                states.append((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        return fingerprint(repr((places, self.shape))), fingerprint(repr((states, DECODING, Image.__version__)))

    def take(self, index: np.ndarray) -> Batch:
        is_kept = index < len(self.kept)
        if is_kept.all():
            pixels = self.kept.take(index, axis=0)
        else:
            pixels = np.empty((len(index), *self.shape), np.uint8)
            pixels[is_kept] = self.kept[index[is_kept]]
            pixels[~is_kept] = self._decoded(index[~is_kept])
        x = torch.from_numpy(np.divide(pixels, 255, dtype=np.float32))
        return {"x": x} | ({} if self.y is None else {"y": torch.from_numpy(self.y[index])})

    def fingerprint(self, *more: Any) -> str:
        return fingerprint(self.take(self.sample)["x"], *more)
