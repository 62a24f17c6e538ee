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
_IGNORED_BYTE = 255
"""Stands for `IGNORED` where masks are held as bytes."""
FEW_CLASSES = 32
"""Below this, a mask's values are taken for class numbers even if most of the numbers do not occur."""
_FIX_BY_KEYS = (
    "If a value marks pixels to leave out, name it, as in data.ignore=255. If each is a class, list them, as in "
    "data.mask_values=[0,128,255]. For black and white with blurred edges, set data.mask_threshold=128."
)
FIX_IN_CODE = f"Number the classes from 0, and give the pixels to leave out the value {IGNORED}."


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
        return batch | {"y": y.masked_fill_(y == _IGNORED_BYTE, IGNORED)}


def fits(shape: tuple[int, ...], sides: tuple[int, ...]) -> bool:
    """Whether a mask of this shape has one value for each pixel."""
    return shape in (sides, (1, *sides), (*sides, 1))


def is_whole(mask: np.ndarray) -> bool:
    """Whether an array holds only whole numbers."""
    if mask.dtype.kind == "f":
        return bool((mask == np.rint(mask.clip(-1e9, 1e9))).all())
    return mask.dtype.kind in "biu"


def read_array_masks(
    parts: Sequence[np.ndarray],
    shape: tuple[int, ...],
    places: Sequence[object],
    keys: MaskKeys,
    fix: str = _FIX_BY_KEYS,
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


def read_tensor_masks(
    parts: Sequence[np.ndarray], shape: tuple[int, ...], places: Sequence[object]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The masks of `from_tensors` as int64 classes from 0 or `IGNORED`, and the fields of `Spec`."""
    numbered, label_spec = read_array_masks(parts, shape, places, MaskKeys(ignore=IGNORED), FIX_IN_CODE)
    return np.where(numbered == _IGNORED_BYTE, IGNORED, numbered.astype(np.int64)), label_spec


def number_pixels(
    masks: Sequence[np.ndarray],
    training: int,
    place_of: Callable[[int], object],
    keys: MaskKeys,
    fix: str = _FIX_BY_KEYS,
) -> tuple[np.ndarray, dict[str, Any]]:
    """The masks as `WithMasks` takes them, and the fields of `Spec` that describe them.

    Args:
        masks: Each row's mask, as height × width.
        training: The number of training rows. They come first, and decide the classes.
        place_of: Names a row, for messages.
        keys: They say what the values of pixels mean.
        fix: The advice for values that are no classes.
    """
    values_by_mask = [np.unique(mask).astype(np.int64) for mask in masks]
    trained = sorted({*np.concatenate(values_by_mask[:training]).tolist()} - {keys.ignore})
    values = _class_values(trained, place_of(0), keys, fix)
    number = {value: position for position, value in enumerate(values)}
    numbered = np.empty((len(masks), *masks[0].shape), np.uint8)
    for row, (mask, present) in enumerate(zip(masks, values_by_mask, strict=True)):
        if keys.mask_threshold:
            classes = present >= keys.mask_threshold
        else:
            classes = np.array([number.get(value, -1) for value in present.tolist()])
        lookup = np.where(present == keys.ignore, _IGNORED_BYTE, classes)
        if lookup.min() < 0:
            raise InputError(
                f"{place_of(row)}: the mask has the value {quoted(present[lookup.argmin()])}, but the classes are "
                f"{brief([*map(str, values)])}. {fix}"
            )
        numbered[row] = lookup[np.searchsorted(present, mask)]

    has_keys = fix is _FIX_BY_KEYS
    if not any(((mask > 0) & (mask != _IGNORED_BYTE)).any() for mask in numbered[:training]):
        suspects = "the masks, data.ignore and data.mask_threshold" if has_keys else "the masks"
        raise InputError(f"{place_of(0)}: this mask and all others show only the background. Check {suspects}.")
    trained_classes = {value >= keys.mask_threshold for value in trained} if keys.mask_threshold else trained
    if len(trained_classes) < 2:
        advice = "Let the background's pixels count."
        if has_keys and keys.ignore is not None:
            advice += " Remove data.ignore: the Dice score leaves out the background anyway."
        raise InputError(
            f"{place_of(0)}: all pixels that count in this mask and the others have one class, so any model would "
            f"score 1. {advice}"
        )
    names = tuple(map(str, values))
    log.info("Masks: %d classes (%s), of which the first is the background.", len(names), brief(names))
    return numbered, {"target": "segmentation", "outputs": len(names), "names": names}


def _class_values(trained: list[int], place: object, keys: MaskKeys, fix: str) -> list[int]:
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
    if trained in ([0, 255], [255]):
        return [0, 255]
    largest = max(trained, default=0)
    if min(trained, default=0) < 0 or largest >= min(MOST_CLASSES, max(FEW_CLASSES, 2 * len(trained))):
        shown = trained if len(trained) < 7 else [*trained[:3], *trained[-2:]]
        raise InputError(
            f"{place}: this mask and the others hold {len(trained)} values, such as {brief([*map(str, shown)])}, which "
            f"are no classes from 0. {fix}"
        )
    return values_from_zero(largest + 1, keys.ignore)


def values_from_zero(count: int, ignore: int | None) -> list[int]:
    """The values of classes that count from 0, without the ignored one.

    An ignored 0 stays, as a background that no pixel has, so that every real class counts in the Dice score.
    """
    return [value for value in range(count) if value != ignore or value == 0]
