"""The options of the config's `shift` group: ways in which the clients' data differs, beyond who holds which rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.data.dataset import Spec
from fl_experiments.data.inputs import has_whole_inputs
from fl_experiments.errors import InputError


@dataclass(frozen=True, eq=False)
class ShiftBatch:
    """What a `Shift` knows of the rows that it is changing. They may belong to several clients.

    Attributes:
        level: Each row's client's entry of `Shift.levels`, as a tensor of shape (rows,).
        spec: The data's `Spec`.
        keys: The int64 keys behind each row's random draws.
    """

    level: Tensor
    spec: Spec
    keys: Tensor

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Draws from [0, 1) of shape (rows, *shape). They depend only on the split's seed, the row and the purpose."""
        return randomness.uniform(self.keys, purpose, *shape)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """Standard normal draws, keyed as those of `uniform` are."""
        return randomness.normal(self.keys, purpose, *shape)


class Shift(ABC):
    """Changes each client's rows after the partition. Subclass it, write `levels`, and override `inputs` or `labels`.

    The keys of the shift's YAML file are the arguments of the class. Rows may come in any batches and more than once,
    so a row's result must depend only on the row, its level and the draws of the `ShiftBatch`. Tensors are on the CPU.

    Attributes:
        relabels_held_out: Whether `labels` changes all of a client's rows, as when a class means something else to
            it. Otherwise only the labelled training rows change, and the scores are against the true labels.
    """

    relabels_held_out: ClassVar[bool] = False

    def check(self, spec: Spec) -> None:  # noqa: B027
        """Raise an `InputError` if the shift does not suit this data."""

    @abstractmethod
    def levels(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        """One number for each of so many clients, such as its group or its strength of noise. Draw only from `rng`."""

    def inputs(self, x: Tensor, batch: ShiftBatch) -> Tensor:
        """The changed inputs of some rows, in the shape of `x`. It applies to all of a client's rows."""
        return x

    def labels(self, y: Tensor, batch: ShiftBatch) -> Tensor:
        """The changed labels of some rows, in the shape of `y`."""
        return y


def none() -> None:
    """No shift."""


@dataclass(frozen=True)
class Rotation(Shift):
    """Turns the images of each of several equal groups of clients by the group's angle, which is the level."""

    groups: int
    degrees: float | None

    def check(self, spec: Spec) -> None:
        if len(spec.shape) < 2:
            raise InputError("shift=rotation needs images or clips, and this data has neither. Use another shift.")
        has_a_target_for_each_pixel = spec.target != "class" and spec.outputs % math.prod(spec.shape[-2:]) == 0
        if spec.target == "segmentation" or "target_shape" in spec.encoding or has_a_target_for_each_pixel:
            raise InputError("shift=rotation would turn the images, but not their masks. Use another shift.")

    def levels(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        if clients < self.groups:
            raise InputError(f"shift.groups={self.groups} exceeds the {clients} clients. Lower it.")
        degrees = 360 / self.groups if self.degrees is None else self.degrees
        return rng.permutation(clients) % self.groups * degrees

    def inputs(self, x: Tensor, batch: ShiftBatch) -> Tensor:
        for angle in batch.level.unique().tolist():
            chosen = batch.level == angle
            x[chosen] = _rotate(x[chosen], angle)
        return x


def _rotate(images: Tensor, degrees: float) -> Tensor:
    """Anticlockwise about the centre. Unless pixels fall on pixels, they are interpolated, and the corners are 0."""
    height, width = images.shape[-2:]
    if degrees % (90 if height == width else 180) == 0:
        return images.rot90(int(degrees // 90), (-2, -1))
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    planes = images.reshape(1, -1, height, width).to(torch.promote_types(images.dtype, torch.float32))
    # The grid's units are half the width and half the height.
    matrix = planes.new_tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(matrix, list(planes.shape), align_corners=False)
    return F.grid_sample(planes, grid, align_corners=False).reshape(images.shape).to(images.dtype)


@dataclass(frozen=True)
class Noise(Shift):
    """Adds Gaussian noise to the inputs. The clients' levels are standard deviations, evenly spaced from 0 to `std`."""

    std: float

    def check(self, spec: Spec) -> None:
        if spec.vocabulary or has_whole_inputs(spec):
            raise InputError("shift=noise needs inputs that are numbers, and these are tokens. Use another shift.")

    def levels(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(np.linspace(self.std, 0, clients))

    def inputs(self, x: Tensor, batch: ShiftBatch) -> Tensor:
        std = batch.level.to(x.dtype).view(-1, *[1] * (x.dim() - 1))
        return x + std * batch.normal("noise", *x.shape[1:])


@dataclass(frozen=True)
class LabelNoise(Shift):
    """A share of the clients has wrong training labels. A client's level is the chance that a label is wrong."""

    fraction: float
    rate: float

    def check(self, spec: Spec) -> None:
        if spec.target != "class" or spec.labels_per_step:
            raise InputError("shift=label_noise needs one class for each row. Use another shift.")

    def levels(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        noisy = round(self.fraction * clients)
        if self.fraction and not noisy:
            raise InputError(f"shift.fraction={self.fraction} is none of {clients} clients. Raise it.")
        return np.where(rng.permutation(clients) < noisy, self.rate, 0.0)

    def labels(self, y: Tensor, batch: ShiftBatch) -> Tensor:
        classes = batch.spec.outputs
        other = (y + 1 + (batch.uniform("other class").double() * (classes - 1)).long()) % classes
        return torch.where(batch.uniform("wrong") < batch.level, other, y)
