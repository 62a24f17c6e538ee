"""Simulated faulty clients, to try the robust reducers against."""

from dataclasses import dataclass

import numpy as np
import torch

from fl_experiments.aggregation.privacy import gaussian
from fl_experiments.aggregation.uploads import Message
from fl_experiments.core import randomness
from fl_experiments.core.transfer import uploaded
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError


@dataclass(frozen=True)
class Faults:
    """The config's `faults` keys."""

    fraction: float = 0.0
    kind: str = "sign_flip"
    scale: float = 1.0

    def choose(self, federation: Federation, seed: int) -> np.ndarray:
        """The faulty clients, which stay the same for the whole run."""
        count = round(self.fraction * len(federation.trainable))
        if self.fraction and not count:
            raise InputError(
                f"faults.fraction={self.fraction} is none of {len(federation.trainable)} clients. Raise it."
            )
        return randomness.generator(seed, "faults").choice(federation.trainable, count, replace=False)

    def training_rows(self, federation: Federation, faulty: np.ndarray) -> Rows:
        if self.kind != "label_flip" or not len(faulty):
            return federation.rows
        if federation.spec.target != "class":
            raise InputError("faults.kind=label_flip needs class labels. Use sign_flip or noise.")
        return _Flipped(federation.rows, np.isin(federation.client, faulty), federation.spec.outputs)

    def corrupt(self, message: Message, faulty: np.ndarray) -> Message:
        """Scale the faulty clients' values, flip them too, or add noise of standard deviation `scale`."""
        if not len(positions := np.flatnonzero(np.isin(message.clients, faulty))):
            return message
        values = message.values.dense().clone()
        for client in positions:
            if self.kind == "noise":
                rng = randomness.generator(message.keys[client], "fault", message.name)
                values[client] += gaussian(values[client], self.scale, rng)
            else:
                values[client] *= -self.scale if self.kind == "sign_flip" else self.scale
        return message.with_values(values)


class _Flipped(Rows):
    """Class c becomes class C - 1 - c in the marked rows."""

    def __init__(self, rows: Rows, marked: np.ndarray, classes: int) -> None:
        self.rows, self.marked, self.classes, self.lazy, self.lengths = rows, marked, classes, rows.lazy, rows.lengths

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Batch:
        batch = self.rows.take(index)
        label = batch["y"]
        marked = uploaded(self.marked[index], label.device).view(-1, *[1] * (label.dim() - 1))
        return batch | {"y": torch.where(marked, self.classes - 1 - label, label)}
