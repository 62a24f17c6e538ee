"""Pools the clients' diagnostics into a round's metrics."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from fl_experiments.algorithms.fitting import gradient_statistics
from fl_experiments.core.requests import GRADIENT_MEAN, GRADIENT_SQUARE, LOSS, Trained


def with_gradient_statistics(trained: Trained) -> Trained:
    """With each client's statistics in place of the sums that they come from."""
    if GRADIENT_MEAN not in trained.shares:
        return trained
    statistics = gradient_statistics(trained)
    trained = replace(trained, shares={name: each for name, each in trained.shares.items() if name != GRADIENT_SQUARE})
    for name, values in statistics.items():
        trained = trained.reporting(f"gradient/{name}", values)
    return trained


class RoundTally:
    """Sums over the blocks of a round."""

    def __init__(self, models: int | None = None) -> None:
        self.sums: dict[str, tuple[float, float]] = {}
        self.weight, self.batches = 0.0, 0
        self.seconds = 0.0
        """The simulated length of a synchronous round: that of its longest job."""
        self.votes = np.zeros(models or 0, np.int64)
        """The clients that trained each of the server's several models."""

    def add_block(self, weights: np.ndarray, drift: Tensor | None, model_index: Tensor | None) -> None:
        """Count clients with these weights in the mean, norms of their updates, and choices among the models."""
        self.weight += float(weights.sum())
        if drift is not None:
            self.count("train/drift", float(drift.sum()), len(drift))
        if model_index is not None:
            self.votes += np.bincount(model_index.cpu().numpy(), minlength=len(self.votes))

    def count(self, name: str, top: float, bottom: float) -> None:
        before = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = before[0] + float(top), before[1] + float(bottom)

    def add(self, shares: Mapping[str, Tensor], samples: np.ndarray | None = None) -> None:
        """With `samples`, the clients' mean losses are weighted by them."""
        for name, share in shares.items():
            top, bottom = share.cpu().numpy().astype(float).T
            if name == LOSS and samples is not None:
                top, bottom = top / np.where(bottom, bottom, 1) * samples, samples * (bottom != 0)
            self.count(name, top.sum(), bottom.sum())

    def absorb(self, other: "RoundTally") -> None:
        """Add what another rank has counted."""
        self.weight, self.batches = self.weight + other.weight, self.batches + other.batches
        self.votes += other.votes
        self.seconds = max(self.seconds, other.seconds)
        for name, (top, bottom) in other.sums.items():
            self.count(name, top, bottom)

    def metrics(self) -> dict[str, float]:
        """What had nothing to be measured on is absent."""
        return {name: top / bottom for name, (top, bottom) in self.sums.items() if bottom}
