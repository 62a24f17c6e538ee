"""The last stage of an asynchronous upload: the server discounts it by its age."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import BUFFERS, UPDATE, Message, SentPart
from fl_experiments.core.layout import Model
from fl_experiments.core.transfer import uploaded
from fl_experiments.parts.stages import Traffic


class StaleUpload(NamedTuple):
    """How much an upload counts, and the model that its client downloaded."""

    weight: float
    start: Model


@dataclass(eq=False)
class Discount:
    """Scales uploads by their weights. Those are no weights of the mean, so a stale buffer makes a shorter step.

    The trainer sets `present` and `uploads` in each round.
    """

    weights: SentPart
    buffers: SentPart
    mixes_models: bool
    """Whether an update is to be measured from the present model, in place of the downloaded one."""
    present: Model = field(init=False)
    uploads: dict[int, StaleUpload] = field(init=False)
    """By the random key of their job, since a client may have several."""

    def __call__(self, messages: list[Message], traffic: Traffic) -> list[Message]:
        return [each.with_values(self._discounted(each)) for each in messages]

    def _discounted(self, message: Message) -> Tensor:
        values, uploads = message.values.dense(), [self.uploads[key] for key in message.keys.tolist()]
        factors = uploaded(np.array([each.weight for each in uploads]), values.device, values.dtype)[:, None]
        if message.upload.name == BUFFERS:  # they are sent whole, and move that part of the way
            present = self.buffers.of(self.present.buffers)
            return values.where(values == present, present.lerp(values, factors))  # equal infinities stay
        if message.upload.exact:  # a count or a loss is no step, and does not shrink with age
            return values
        if self.mixes_models and message.upload.name == UPDATE:
            values = values + self.weights.of(
                self.present.weights - torch.stack([each.start.weights for each in uploads])
            )
        return values * factors
