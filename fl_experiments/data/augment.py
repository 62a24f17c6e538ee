"""Augmentation of whole batches. Each row draws from its own key, so its view does not depend on its neighbours."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.transfer import to_device
from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Batch
from fl_experiments.errors import InputError


@dataclass(frozen=True)
class Crop:
    """Pad, crop and mirror images (rows × C × H × W) or clips (rows × time × C × H × W), one draw for a whole row.

    Attributes:
        masks: The columns of a batch that have a value for each pixel. They move with their image.
        target_scale: If `y` is such a column and is standardised, the data's `Spec.target_scale`.
        target_shift: Likewise its `Spec.target_shift`.
        operations: How many of RandAugment's follow the crop, each at a strength up to `magnitude`.
        cutout: The side of the square that is set to 0 after the normalisation.
        mixup: Its alpha. Mixup needs a row's neighbours, so the engines' feed applies it.
    """

    pad: int = 0
    size: int | None = None
    mirror: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    masks: tuple[str, ...] = ()
    target_scale: tuple[float, ...] = ()
    target_shift: tuple[float, ...] = ()
    operations: int = 0
    magnitude: float = 0.0
    cutout: int = 0
    mixup: float = 0.0

    @property
    def moves(self) -> bool:
        """Whether pixels change their place, so that masks must follow."""
        return bool(self.pad or self.size or self.mirror)

    @property
    def random(self) -> bool:
        """Whether a training batch needs keys to draw from."""
        return self.moves or bool(self.operations or self.cutout or self.mixup)

    def for_data(self, spec: Spec, example: Batch) -> "Crop":
        """This crop with `masks` filled in from an `example` batch. Refuses targets that it cannot move."""
        if self.mixup and (spec.target == "segmentation" or spec.is_forecast):
            raise InputError("augment.mixup is for labels of whole rows, not for masks or forecasts. Remove it.")
        can_blend = not spec.sequential and example.keys() == {"x", "y"} and example["x"].is_floating_point()
        if self.mixup and not can_blend:
            raise InputError(
                "augment.mixup blends rows that are one image or vector with its targets, and this data's rows are "
                "sequences or texts, or have several inputs or further columns. Remove augment.mixup."
            )
        if not (self.moves or self.operations):
            return self
        sides = spec.shape[-2:]
        masks = [name for name, column in example.items() if name not in ("x", "y") and column.shape[1:][-2:] == sides]
        targets_move = "y" in example and _is_mask(spec, example["y"], self.size)
        if self.operations and (masks or targets_move):
            raise InputError(
                "augment.randaugment turns and shears images, and their masks would not follow. Remove it. "
                "augment.pad, augment.crop and augment.mirror move masks too."
            )
        if targets_move:
            return replace(self, masks=("y", *masks), target_scale=spec.target_scale, target_shift=spec.target_shift)
        return replace(self, masks=tuple(masks))

    def seen(self, spec: Spec) -> Spec:
        """The spec of the data after the crop, which is what a model gets."""
        if not self.size:
            return spec
        cropped = replace(spec, shape=(spec.shape[0], self.size, self.size))
        if "y" not in self.masks or spec.outputs % math.prod(spec.shape[-2:]):  # the outputs may be a pixel's classes
            return cropped
        kept = self._move_mask(torch.arange(spec.outputs)[None], spec.shape[-2:], None)[0].tolist()
        by_output: dict[str, Any] = {}
        for name in ("names", "target_scale", "target_shift"):
            if values := getattr(spec, name):
                by_output[name] = tuple(values[output] for output in kept)
        if shape := spec.encoding.get("target_shape"):
            by_output["encoding"] = spec.encoding | {"target_shape": [*shape[:-2], self.size, self.size]}
        return replace(cropped, outputs=len(kept), **by_output)

    def on_batch(self, batch: Batch, keys: Tensor | None) -> Batch:
        """The batch with a view of its images, and the same view of their masks. Prediction has no masks."""
        sides = tuple(batch["x"].shape[-2:])
        changed = {name: self._move_column(name, batch[name], sides, keys) for name in self.masks if name in batch}
        return batch | changed | {"x": self(batch["x"], keys)}

    def __call__(self, x: Tensor, keys: Tensor | None, purpose: str = "crop") -> Tensor:
        """A random view, or without keys the centre crop."""
        x = self._move(x, keys, purpose)
        if keys is not None and self.operations:
            x = self._rand_augment(x, keys)
        if self.mean:
            x = x - _by_channel(self.mean, x)
        if self.std:
            x = x / _by_channel(self.std, x)
        if keys is not None and self.cutout:
            x = _cut_out(x, keys, self.cutout)
        return x

    def _rand_augment(self, x: Tensor, keys: Tensor) -> Tensor:
        """All frames of a clip get the same operations."""
        frames = x.flatten(0, -4)
        keys = keys[:, None].expand(-1, math.prod(x.shape[1:-3])).flatten()
        for number in range(self.operations):
            frames = rand_augment(frames, keys, self.magnitude, f"randaugment {number}")
        return frames.reshape(x.shape)

    def _move(self, x: Tensor, keys: Tensor | None, purpose: str = "crop") -> Tensor:
        """Padded with zeros, cropped and mirrored, but not normalised."""
        height, width = (self.size, self.size) if self.size else x.shape[-2:]
        if keys is not None and self.moves:
            return self._random_crop(F.pad(x, (self.pad,) * 4), height, width, randomness.uniform(keys, purpose, 3))
        top = (x.shape[-2] - height) // 2
        left = (x.shape[-1] - width) // 2
        return x[..., top : top + height, left : left + width]

    def _move_column(self, name: str, mask: Tensor, sides: tuple[int, ...], keys: Tensor | None) -> Tensor:
        """A standardised target moves in its own units, since each pixel may have another scale."""
        if name != "y" or not self.target_scale:
            return self._move_mask(mask, sides, keys)
        scale_and_shift = to_device(self._scale_and_shift, mask.device, mask.dtype).view(2, *mask.shape[1:])
        scale, shift = scale_and_shift
        cropped_scale, cropped_shift = self._move_mask(scale_and_shift, sides, None)
        moved = self._move_mask(mask * scale + shift, sides, keys)
        return (moved - cropped_shift) / cropped_scale

    @cached_property
    def _scale_and_shift(self) -> Tensor:
        return torch.tensor([self.target_scale, self.target_shift], dtype=torch.float64)

    def _move_mask(self, mask: Tensor, sides: tuple[int, ...], keys: Tensor | None) -> Tensor:
        """The mask keeps its layout, which has the image's two axes last or is flattened."""
        if mask.shape[1:][-2:] == sides:
            return self._move(mask, keys).contiguous()
        return self._move(mask.unflatten(-1, (-1, *sides)), keys).flatten(-3)

    def _random_crop(self, x: Tensor, height: int, width: int, draws: Tensor) -> Tensor:
        top = (draws[:, :1] * (x.shape[-2] - height + 1)).long()
        left = (draws[:, 1:2] * (x.shape[-1] - width + 1)).long()
        columns = left + torch.arange(width, device=x.device)
        if self.mirror:
            columns = torch.where(draws[:, 2:] < 0.5, columns.flip(1), columns)
        pixels = (top + torch.arange(height, device=x.device))[:, :, None] * x.shape[-1] + columns[:, None]
        planes = x.reshape(len(x), -1, x.shape[-2] * x.shape[-1])
        picked = planes.gather(2, pixels.view(len(x), 1, -1).expand(-1, planes.shape[1], -1))
        return picked.view(*x.shape[:-2], height, width)


def _cut_out(x: Tensor, keys: Tensor, side: int) -> Tensor:
    """Cutout (DeVries and Taylor, 2017). The square's centre is any pixel, so it may reach beyond the image."""
    draws = randomness.uniform(keys, "cutout", 2)
    inside = []
    for axis, length in enumerate(x.shape[-2:]):
        from_edge = torch.arange(length, device=x.device) - (draws[:, axis, None] * length).long() + side // 2
        inside.append((from_edge >= 0) & (from_edge < side))
    square = inside[0][:, :, None] & inside[1][:, None]
    return x.masked_fill(square.view(len(x), *[1] * (x.dim() - 3), *x.shape[-2:]), 0)


def _is_mask(spec: Spec, y: Tensor, size: int | None) -> bool:
    """Whether the targets have a value for each pixel. Those that might have one, in an unknown order, are refused."""
    sides = spec.shape[-2:]
    shape = tuple(spec.encoding.get("target_shape") or y.shape[2 if spec.labels_per_step else 1 :])
    values = math.prod(shape)
    if shape[-2:] == sides:
        if y.dim() == 1:
            raise InputError("Each mask marks one pixel, so y was read as classes. Set the data's task=multilabel.")
        return True
    has_several_axes = sum(length > 1 for length in shape) > 1
    fills_an_image = values > 1 and (values % math.prod(sides) == 0 or values == (size or 0) ** 2)
    if has_several_axes or fills_an_image:
        image = f"{sides[0]} × {sides[1]}"
        flatten = "Flatten targets that stay as they are. " if has_several_axes else ""
        raise InputError(
            f"augment.pad, crop, mirror and randaugment move the images' {image} pixels, and nothing says how "
            f"targets of the shape {list(shape)} move with them. Give masks as rows × {image}, or as rows × channels "
            f"× {image}. {flatten}Or remove these keys."
        )
    return False


def weak_view(x: Tensor, keys: Tensor, crop: Crop, noise: Tensor) -> Tensor:
    """A random crop of each image. Vectors get Gaussian noise, whose standard deviation is given for each row."""
    if x.dim() == 4:
        return crop(x, keys, "weak view")
    return x + _by_row(noise, x) * randomness.normal(keys, "weak view", *x.shape[1:]).to(x.dtype)


def strong_view(weak: Tensor, keys: Tensor, magnitude: Tensor) -> Tensor:
    """One RandAugment operation on each image. Vectors have a share of half the row's magnitude set to 0."""
    if weak.dim() == 4:
        return rand_augment(weak, keys, _by_row(magnitude, weak))
    draws = randomness.uniform(keys, "strong view", *weak.shape[1:])
    return weak * (draws >= _by_row(magnitude, draws) / 2)


def _by_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return to_device(torch.tensor(values, dtype=like.dtype), like.device).view(-1, 1, 1)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.dim() - 1))


def rand_augment(images: Tensor, keys: Tensor, magnitude: Tensor | float, purpose: str = "strong view") -> Tensor:
    """One random operation for each image, at a random strength up to `magnitude` (Cubuk et al., 2020)."""
    choice, strength = randomness.uniform(keys, purpose, 2).to(images.dtype).view(-1, 2, 1, 1, 1).unbind(1)
    operation = (choice * len(_OPERATIONS)).long()
    amount = (2 * strength - 1) * magnitude
    low = images.amin((1, 2, 3), keepdim=True).clamp(max=0)
    span = images.amax((1, 2, 3), keepdim=True).clamp(min=1) - low
    x = (images - low).div_(span)
    for number, change in enumerate(_OPERATIONS):
        if x.device.type == "cpu":
            rows = (operation == number).nonzero()[:, 0]
            if len(rows):
                x[rows] = change(x[rows], amount[rows])
        else:  # finding the rows would need a host-device sync
            x = torch.where(operation == number, change(x, amount), x)
    return x.clamp_(0, 1).mul_(span).add_(low)


def _warp(x: Tensor, **entries: Tensor) -> Tensor:
    """An affine transform whose matrix [[xx, xy, x1], [yx, yy, y1]] is the identity plus these entries."""
    zero = x.new_zeros(len(x), 1, 1, 1)
    identity = {"xx": 1, "xy": 0, "x1": 0, "yx": 0, "yy": 1, "y1": 0}
    matrix = torch.cat([entries.get(name, zero) + value for name, value in identity.items()], 1)
    grid = F.affine_grid(matrix.view(-1, 2, 3), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def _rotate(x: Tensor, amount: Tensor) -> Tensor:
    angle = amount * torch.pi / 6
    cos = torch.cos(angle)
    sin = torch.sin(angle)
    return _warp(x, xx=cos - 1, xy=-sin, yx=sin, yy=cos - 1)


def _posterise(x: Tensor, amount: Tensor) -> Tensor:
    levels = 2 ** (8 - 6 * amount.abs()).round() - 1
    return (x * levels).round() / levels


def _auto_contrast(x: Tensor, amount: Tensor) -> Tensor:
    darkest = x.amin((2, 3), keepdim=True)
    return (x - darkest) / (x.amax((2, 3), keepdim=True) - darkest).clamp(min=1e-6)


def _enhancer(degenerate: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An operation that moves an image toward or away from a degenerate one, as PIL's ImageEnhance does."""
    return lambda x, amount: torch.lerp(degenerate(x), x, 1 + 0.9 * amount)


_OPERATIONS: list[Callable[[Tensor, Tensor], Tensor]] = [
    _rotate,
    lambda x, amount: _warp(x, xy=0.3 * amount),  # shear
    lambda x, amount: _warp(x, yx=0.3 * amount),
    lambda x, amount: _warp(x, x1=0.6 * amount),  # shift
    lambda x, amount: _warp(x, y1=0.6 * amount),
    _enhancer(torch.zeros_like),  # brightness
    _enhancer(lambda x: x.mean((1, 2, 3), keepdim=True)),  # contrast
    _enhancer(lambda x: x.mean(1, keepdim=True)),  # colour
    _enhancer(lambda x: F.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)),  # sharpness
    lambda x, amount: torch.where(x > 1 - amount.abs(), 1 - x, x),  # solarise
    _posterise,
    _auto_contrast,
]
