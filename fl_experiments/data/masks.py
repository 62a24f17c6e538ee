"""Masks as targets: which value of a pixel means which class."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fl_experiments.data.files.quoting import brief, quoted
from fl_experiments.data.rows import Batch, Rows, RowsView
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

IGNORED = -100
"""The `y` of a pixel that neither trains nor scores. torch's losses ignore it by default."""
MOST_CLASSES = 255
FEW_CLASSES = 32
"""Up to this value, a mask's values are numbers of classes even if most numbers are left out."""
_BY_KEYS = (
    "If a value marks pixels to leave out, name it, as in data.ignore=255. If each is a class, list them, as in "
    "data.mask_values=[0,128,255]. For black and white with blurred edges, set data.mask_threshold=128."
)
BY_PROGRAM = f"Number the classes from 0, and give the pixels to leave out the value {IGNORED}."


@dataclass(frozen=True)
class MaskKeys:
    """The keys in conf/data/_masks.yaml."""

    ignore: int | None = None
    mask_values: Sequence[int] | None = None
    mask_threshold: int | None = None


class WithMasks(RowsView):
    """Images with their masks, which are held as a byte for each pixel."""

    def __init__(self, rows: Rows, masks: np.ndarray) -> None:
        super().__init__(rows)
        self.masks = masks

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        y = torch.from_numpy(self.masks[index]).to(batch["x"].device).long()
        return batch | {"y": y.masked_fill_(y == MOST_CLASSES, IGNORED)}


def fits(shape: tuple[int, ...], sides: tuple[int, ...]) -> bool:
    """Whether a mask of this shape has one value for each pixel."""
    return shape in (sides, (1, *sides), (*sides, 1))


def is_whole(mask: np.ndarray) -> bool:
    """Whether an array holds only whole numbers."""
    return mask.dtype.kind in "biu" or (mask.dtype.kind == "f" and bool((mask == np.rint(mask.clip(-1e9, 1e9))).all()))


def from_arrays(
    parts: Sequence[np.ndarray], shape: tuple[int, ...], places: Sequence[object], keys: MaskKeys, fix: str = _BY_KEYS
) -> tuple[np.ndarray, dict[str, Any]]:
    """As `number_pixels`, for the masks of the training part and any others, whose images have this `shape`."""
    if len(shape) != 3:
        raise InputError(f"{places[0]}: segmentation needs images, but a row has the shape {list(shape)}. Reshape x.")
    sides = tuple(shape[1:])
    masks = []
    for part, place in zip(parts, places, strict=True):
        if not fits(part.shape[1:], sides):
            raise InputError(
                f"{place}: the masks have the shape {list(part.shape[1:])}, but the images {sides[0]} × {sides[1]} "
                "pixels. Give y as rows × height × width, with the number of each pixel's class."
            )
        if not is_whole(part):
            raise InputError(f"{place}: a mask must hold a whole number for each pixel. Round the masks.")
        masks += list(part.reshape(len(part), *sides))
    starts = np.cumsum([0, *map(len, parts)])

    def place_of(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return f"{places[part]}, row {row - starts[part] + 1}"

    return number_pixels(masks, len(parts[0]), place_of, keys, fix)


def from_tensors(
    parts: Sequence[np.ndarray], shape: tuple[int, ...], places: Sequence[object]
) -> tuple[np.ndarray, dict[str, Any]]:
    """A program's masks as a batch has them, and the fields of `Spec`. No key says what their values mean."""
    numbered, label_spec = from_arrays(parts, shape, places, MaskKeys(ignore=IGNORED), BY_PROGRAM)
    return np.where(numbered == MOST_CLASSES, IGNORED, numbered.astype(np.int64)), label_spec


def number_pixels(
    masks: Sequence[np.ndarray], training: int, place_of: Callable[[int], object], keys: MaskKeys, fix: str = _BY_KEYS
) -> tuple[np.ndarray, dict[str, Any]]:
    """The masks as `WithMasks` takes them, and the fields of `Spec`. The first `training` decide the classes."""
    found = [np.unique(mask).astype(np.int64) for mask in masks]
    trained = sorted({*np.concatenate(found[:training]).tolist()} - {keys.ignore})
    values = _class_values(trained, place_of(0), keys, fix)
    number = {value: position for position, value in enumerate(values)}
    numbered = np.empty((len(masks), *masks[0].shape), np.uint8)
    for row, (mask, own) in enumerate(zip(masks, found, strict=True)):
        classes = own >= keys.mask_threshold if keys.mask_threshold else [number.get(each, -1) for each in own.tolist()]
        table = np.where(own == keys.ignore, MOST_CLASSES, classes)
        if table.min() < 0:
            raise InputError(
                f"{place_of(row)}: the mask has the value {quoted(own[table.argmin()])}, but the classes are "
                f"{brief([*map(str, values)])}. {fix}"
            )
        numbered[row] = table[np.searchsorted(own, mask)]
    if not any(((mask > 0) & (mask < MOST_CLASSES)).any() for mask in numbered[:training]):
        raise InputError(
            f"{place_of(0)}: this mask and all others show only the background. Check the masks"
            f"{', data.ignore and data.mask_threshold' * (fix is _BY_KEYS)}."
        )
    if len({value >= keys.mask_threshold if keys.mask_threshold else value for value in trained}) < 2:
        by_keys = " Remove data.ignore: the Dice score leaves out the background anyway." * (fix is _BY_KEYS)
        raise InputError(
            f"{place_of(0)}: all pixels that count in this mask and the others have one class, so any model would "
            f"score 1. Let the background's pixels count.{by_keys * (keys.ignore is not None)}"
        )
    names = tuple(map(str, values))
    log.info("Masks: %d classes (%s), of which the first is the background.", len(names), brief(names))
    return numbered, {"target": "segmentation", "outputs": len(names), "names": names}


def _class_values(found: list[int], place: object, keys: MaskKeys, fix: str) -> list[int]:
    """The value of each class, given those of the training masks that are not ignored."""
    if keys.mask_threshold:
        if keys.mask_values is not None:
            raise InputError("data.mask_threshold and data.mask_values each say what the classes are. Remove one.")
        return [0, 255]
    if keys.mask_values is not None:
        values = list(keys.mask_values)
        if not 2 <= len(set(values)) == len(values) <= MOST_CLASSES or keys.ignore in values[1:]:
            raise InputError(f"data.mask_values needs 2 to {MOST_CLASSES} different values, without data.ignore.")
        return values
    if found in ([0, 255], [255]):
        return [0, 255]
    largest = max(found, default=0)
    if min(found, default=0) < 0 or largest >= min(MOST_CLASSES, max(FEW_CLASSES, 2 * len(found))):
        shown = found if len(found) < 7 else [*found[:3], *found[-2:]]
        raise InputError(
            f"{place}: this mask and the others hold {len(found)} values, such as {brief([*map(str, shown)])}, which "
            f"are no classes from 0. {fix}"
        )
    # An ignored 0 leaves a background that no pixel has, so that every real class counts in the Dice score.
    return [value for value in range(largest + 1) if value != keys.ignore or not value]
