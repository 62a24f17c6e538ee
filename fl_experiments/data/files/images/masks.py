"""Mask files: which image each belongs to, and the value of each pixel."""

import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fl_experiments.data.files.folders import File, without_split, words_of
from fl_experiments.data.files.images.pictures import FORMATS
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.reading import reading
from fl_experiments.errors import InputError

IMAGE_FOLDERS = {"image", "images", "img", "imgs"}
MASK_FOLDERS = {"mask", "masks", "label", "labels", "annotation", "annotations", "segmentation", "segmentations", "gt"}
_MASK_ENDING = re.compile(r"[_. -](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_LAYOUTS = "Use images/NAME.jpg with masks/NAME.png, or NAME.jpg with NAME_mask.png, or list the pairs in a table."


def _folder_word(folder: str) -> str:
    """The one word of a folder's name such as `train_masks`, without its split; else nothing."""
    words = words_of(without_split(folder))
    return words[0].lower() if len(words) == 1 else ""


def is_mask(file: File) -> bool:
    """Whether a file's folder or the end of its name says that it is a mask."""
    return bool(_MASK_ENDING.search(file.path.stem)) or any(
        _folder_word(name) in MASK_FOLDERS for name in file.names[:-1]
    )


def pair_with_masks(files: Sequence[File]) -> list[tuple[Path, Path, str]]:
    """Each image with its mask and its client, which the other folders on its way name. Nothing may be left over."""
    pairs: dict[tuple[str, str], dict[str, Path]] = {}
    for file in files:
        folders = [name for name in file.names[:-1] if _folder_word(name) not in IMAGE_FOLDERS | MASK_FOLDERS]
        if file.has_marks:
            folders = [without_split(name) for name in folders]
        client = "/".join(filter(None, folders))
        pair = pairs.setdefault((client, _MASK_ENDING.sub("", file.path.stem)), {})
        kind = "mask" if is_mask(file) else "image"
        if kind in pair:
            raise InputError(f"{pair[kind]} and {file.path} have one name, so their pairs are unclear. Rename one.")
        pair[kind] = file.path
    for pair in pairs.values():
        if "mask" not in pair:
            raise InputError(f"{pair['image']} has no mask. {_LAYOUTS}")
        if "image" not in pair:
            raise InputError(f"{pair['mask']} has no image. {_LAYOUTS}")
    return [(pair["image"], pair["mask"], client) for (client, _), pair in pairs.items()]


def read_masks(images: Sequence[Path], masks: Sequence[Path], sides: tuple[int, ...]) -> list[np.ndarray]:
    """The values of each mask, scaled and cropped as its image is, but by the nearest pixel."""
    check_limit(len(masks) * sides[0] * sides[1], "values", "The masks", "Set a smaller data.size.")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda image, mask: _read_mask(image, mask, sides), images, masks))
    first_seen: dict[int, tuple[tuple[int, ...], Path]] = {}
    for file, (_, colours) in zip(masks, results, strict=True):
        for value, colour in colours.items():
            first_colour, first_file = first_seen.setdefault(value, (colour, file))
            if colour != first_colour:
                raise InputError(
                    f"{first_file} and {file} give one index of their palettes different colours, so it may not "
                    "mean the same class. Save all masks with one palette, or as grey images of the classes' numbers."
                )
    return [values for values, _ in results]


def _read_mask(image: Path, file: Path, sides: tuple[int, ...]) -> tuple[np.ndarray, dict[int, tuple[int, ...]]]:
    """A mask's values and, if it has a palette, the colour of each."""
    with reading(image, "an image"), Image.open(image, formats=FORMATS) as raw:
        orientation = _orientation(raw)
        size = raw.size[::-1] if orientation > 4 else raw.size
        turning_changes_size = size != raw.size  # Then the check of the size shows whether the mask fits.
    with reading(file, "a mask"), Image.open(file, formats=FORMATS) as raw:
        if orientation != _orientation(raw) and not turning_changes_size:
            raise InputError(
                f"{image} and {file} have different EXIF orientations, so the mask may not lie on its image. Save "
                "both upright, without that tag."
            )
        mask = ImageOps.exif_transpose(raw)
        if mask.size != size:
            raise InputError(
                f"{file} has {mask.height} × {mask.width} pixels, but its image {image} has {size[1]} × {size[0]}. "
                "Save the mask in the size of its image."
            )
        colours = {}
        if mask.mode == "P":
            palette = mask.getpalette() or []
            used = np.unique(np.asarray(mask)).tolist()
            colours = {value: tuple(palette[3 * value : 3 * value + 3]) for value in used}
        values = Image.fromarray(_values(mask, file))
    return np.asarray(ImageOps.fit(values, (sides[1], sides[0]), Image.Resampling.NEAREST)), colours


def _orientation(image: Image.Image) -> int:
    """The EXIF tag, which is 1 for an upright image. From 5 on, height and width change places."""
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1


def _values(mask: Image.Image, file: Path) -> np.ndarray:
    """The indices of a palette, or else the levels of grey."""
    if mask.mode in ("L", "P"):
        return np.asarray(mask)
    if mask.mode == "1":
        return np.asarray(mask.convert("L"))
    if mask.mode.startswith(("I", "F")):
        values = np.asarray(mask)
        if (values % 1 != 0).any():
            raise InputError(f"{file} holds fractions, but a mask needs a whole number for each pixel. Round it.")
        return values.astype(np.int32)
    values = np.asarray(mask.convert("RGBA"))
    if np.ptp(values[..., :3], axis=2).any() or np.ptp(values[..., 3]):
        raise InputError(
            f"{file} has colours or transparency, which do not say what class a pixel has. Save the masks as grey or "
            "palette images, with the number of each pixel's class."
        )
    return values[..., 0].copy()


def write_masks(masks: Collection[np.ndarray], images: Iterable[str] | None, folder: Path) -> list[str]:
    """Save masks as grey PNG files in a new folder, and give their paths. They take their `images`' names, if any."""
    names = [str(row) for row in range(len(masks))] if images is None else [Path(image).stem for image in images]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{row}_{name}" for row, name in enumerate(names)]
    if any(mask.dtype not in (np.uint8, np.uint16) for mask in masks):
        raise InputError("PNG holds values from 0 to 65535, and these masks have others. Use predict_file in Python.")
    files = [folder / f"{name}.png" for name in names]
    try:
        folder.mkdir(parents=True)
        for mask, file in zip(masks, files, strict=True):
            Image.fromarray(mask).save(file)
    except OSError as error:
        raise InputError(f"The masks cannot be written to {folder} ({error}). Choose another --masks.") from error
    return [str(file) for file in files]
