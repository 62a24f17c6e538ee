"""What the semi-supervised methods share: a weak and a strong view of each row, and the check of the data."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fl_experiments.algorithms.fedavg import FedAvg, Traits
from fl_experiments.core.objective import Pass
from fl_experiments.data.augment import Crop, strong_view, weak_view
from fl_experiments.data.federation import Federation
from fl_experiments.data.inputs import has_whole_inputs
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True)
class Views:
    """Makes a weak and a strong view of a batch, inside an objective's loss. Get it from `SemiSupervised.views`.

    Random draws come from each row's `key`, so they are new in every step and equal on all engines. The objective
    must have the numbers `noise` and `magnitude`, which `SemiSupervised.numbers` gives.

    Attributes:
        pad: The pixels by which the weak view may shift an image.
        mirror: Whether the weak view flips half the images.
    """

    pad: int = 0
    mirror: bool = False

    def weak(self, step: Pass) -> Tensor:
        """Shift and flip images, or add Gaussian noise to vectors.

        Args:
            step: The loss's argument.

        Returns:
            A tensor in the shape of `step.batch["x"]`.
        """
        crop = Crop(pad=self.pad, mirror=self.mirror)
        return weak_view(step.batch["x"], step.batch["key"], crop, step.number("noise"))

    def strong(self, step: Pass, weak: Tensor) -> Tensor:
        """Apply one RandAugment operation to each image, or mask features of vectors.

        Args:
            step: The loss's argument.
            weak: The weak view of its batch.

        Returns:
            A tensor of the same shape.
        """
        return strong_view(weak, step.batch["key"], step.number("magnitude"))


@dataclass(frozen=True, kw_only=True)
class SemiSupervised(FedAvg):
    """The base of methods that classify images or vectors from few labels, with a weak and a strong view of each row.

    Unless `data.labelled_fraction` is set, a fifth of the rows keep their label.

    Attributes:
        pad: The pixels by which the weak view may shift an image. None is a fourteenth of its shorter side.
        mirror: Whether the weak view flips images, where the data says that this keeps their label.
        noise: The standard deviation of the weak view's noise on vectors.
        magnitude: The strong view's strength, from 0 to 1. On vectors, half of it is the share of features masked.
        needs_unlabelled_rows: A class attribute that says whether `check` refuses data in which all rows have labels.
    """

    pad: int | None
    mirror: bool
    noise: float
    magnitude: float
    needs_unlabelled_rows: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        """Sets the default of `data.labelled_fraction`. A subclass adds its traits with `dataclasses.replace`."""
        return Traits(labelled_fraction=0.2)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        """Refuse data that has no single class for each row, or no unlabelled rows if the method needs them."""
        name = type(self).__name__
        if federation.spec.target != "class" or federation.spec.sequential:
            raise InputError(f"{name} needs images or vectors with one class each. Use algo=fedavg for this data.")
        if self.needs_unlabelled_rows and not len(federation.unlabelled.rows):
            raise InputError(f"{name} needs unlabelled rows. Lower data.labelled_fraction.")

    def views(self, federation: Federation) -> Views:
        """Make the `Views` for this data, from `pad` and `mirror`.

        Args:
            federation: The run's data, which is `clients.federation`.

        Returns:
            The views. Make your loss a frozen dataclass with them as a field, so that a sweep's jobs train together.
        """
        spec = federation.spec
        if has_whole_inputs(spec):
            raise InputError(
                "This algorithm's views change the inputs by small amounts, and these are whole numbers, such as ids. "
                "Let the Dataset return floats as its first input, or choose another algorithm."
            )
        pad = min(spec.shape[1:], default=0) // 14 if self.pad is None else self.pad
        return Views(pad, self.mirror and spec.mirror)

    def numbers(self, *names: str) -> dict[str, float]:
        """Gather settings for `Objective.numbers`.

        Args:
            names: The algorithm's fields that its loss reads with `Pass.number`.

        Returns:
            Their values by name, with `noise` and `magnitude`, which the views read.
        """
        return {name: getattr(self, name) for name in (*names, "noise", "magnitude")}
