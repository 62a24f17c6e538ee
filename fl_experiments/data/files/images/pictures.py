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
from fl_experiments.data.files.folders import File, walk, warn_unused
from fl_experiments.data.files.images.cache import decoded_once
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Pillow may open only these. Otherwise it would hand a PostScript file to an interpreter, whatever its extension."""
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
IMAGE_ENCODING = {"source": "images", "white": 255}
DECODER_VERSION = 1
"""Raise this when a file decodes to other pixels than before, so that cached ones are not used."""

Locate = Callable[[int], tuple[str, Path | bytes]]
"""Takes a row's position. Gives its name for messages, and its file's path or content."""


def find_images(folder: Path) -> list[Path]:
    """Every image under the folder, in the order of their paths. Hidden files and folders do not count."""
    images, others = list_images(folder)
    warn_unused(folder, "files", [file.path.name for file in others])
    return [file.path for file in images]


def list_images(folder: Path) -> tuple[list[File], list[File]]:
    """The image files under the folder, and its other files. A folder without images is refused."""
    files = walk(folder)
    images = [file for file in files if file.path.suffix.lower() in SUFFIXES]
    if not images:
        raise InputError(f"{folder} holds no images. Their names must end in {', '.join(SUFFIXES)}.")
    return images, [file for file in files if file.path.suffix.lower() not in SUFFIXES]


class ImageRows(Rows):
    """Images in [0, 1], scaled and centre-cropped to one size."""

    lazy = True

    def __init__(self, count: int, locate: Locate, y: np.ndarray | None, size: Any, channels: int | None) -> None:
        """`size` is a side or [height, width]. Without it, the first image's size is taken.

        Without `channels`, there is one if a sample of the images is grey, and otherwise there are three.
        """
        self.count = count
        self.locate = locate
        self.y = y
        self.sample = np.unique(np.linspace(0, count - 1, 32).astype(np.int64))
        if size is None:
            first = self._open(0)
            sides = [first.height, first.width]
        else:
            sides = list(size) if np.iterable(size) else [size, size]
        if len(sides) != 2 or not all(isinstance(side, int) and 0 < side <= 16384 for side in sides):
            raise InputError(f"data.size must be a side or [height, width], from 1 to 16384 pixels, not {size}.")
        if not channels:
            are_grey = all(self._open(row).mode == "L" for row in self.sample)
            channels = 1 if are_grey else 3
        self.shape = (channels, sides[0], sides[1])
        check_limit(len(self.sample) * math.prod(self.shape), "values", "A batch of images", "Set a smaller data.size.")
        self._cached_pixels = np.empty((0, *self.shape), np.uint8)
        """The bytes of the first rows. The others are decoded when they are taken."""

    def __len__(self) -> int:
        return self.count

    def _open(self, row: Any) -> Image.Image:
        """The image upright, in 8-bit grey or RGB."""
        place, file = self.locate(int(row))
        source = io.BytesIO(file) if isinstance(file, bytes) else file
        with reading(place, "an image"), Image.open(source, formats=FORMATS) as raw:
            image = ImageOps.exif_transpose(raw)
            if image.mode == "F":
                raise InputError(f"{place} holds floats, whose range is unknown. Use data=arrays for such images.")
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
                return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            if image.mode in ("1", "L", "LA"):
                return image.convert("L")
            return image.convert("RGBA").convert("RGB")  # Pillow warns if a palette with transparency skips RGBA.

    def _decode(self, rows: range | np.ndarray) -> np.ndarray:
        channels, height, width = self.shape
        mode = "L" if channels == 1 else "RGB"
        pixels = np.empty((len(rows), *self.shape), np.uint8)
        for out, row in zip(pixels, rows, strict=True):
            image = ImageOps.fit(self._open(row).convert(mode), (width, height))
            out[:] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return pixels

    def cached(self) -> "ImageRows":
        """These rows, after all that fit the cache's budget have been decoded."""
        self._cached_pixels = decoded_once(self._decode, (self.count, *self.shape), self._identity)
        self.lazy = len(self._cached_pixels) < self.count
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
                    stat = file.stat()
                states.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return fingerprint(repr((places, self.shape))), fingerprint(repr((states, DECODER_VERSION, Image.__version__)))

    def take(self, index: np.ndarray) -> Batch:
        is_cached = index < len(self._cached_pixels)
        if is_cached.all():
            pixels = self._cached_pixels.take(index, axis=0)
        else:
            pixels = np.empty((len(index), *self.shape), np.uint8)
            pixels[is_cached] = self._cached_pixels[index[is_cached]]
            pixels[~is_cached] = self._decode(index[~is_cached])
        batch = {"x": torch.from_numpy(np.divide(pixels, 255, dtype=np.float32))}
        if self.y is not None:
            batch["y"] = torch.from_numpy(self.y[index])
        return batch

    def fingerprint(self, *more: Any) -> str:
        """A hash of a sample of the images, and of `more`."""
        return fingerprint(self.take(self.sample)["x"], *more)
