"""What is counted while the blocks of an exchange arrive, and the metrics that come of it."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from fl_experiments.algorithms.fitting import gradient_statistics
from fl_experiments.algorithms.uploads import Trained, with_shares
from fl_experiments.core.requests import GRADIENT_MEAN, GRADIENT_SQUARE, LOSS

Metrics = dict[str, float]
UP = "bytes/up"


def diagnostics_of(trained: Trained) -> Mapping[str, Tensor]:
    """A result's shares, with each client's gradient statistics in place of the sums that they come from."""
    if GRADIENT_MEAN not in trained.shares:
        return trained.shares
    statistics = gradient_statistics(trained)
    trained = with_shares(trained, {name: each for name, each in trained.shares.items() if name != GRADIENT_SQUARE})
    for name, values in statistics.items():
        trained = trained.reporting(f"gradient/{name}", values)
    return trained.shares


class Counts:
    """Parts count here and not in themselves, so that ranks and a round's exchanges add up in one way."""

    def __init__(self) -> None:
        self.ratios: dict[str, tuple[float, float]] = {}
        """The numerator and the denominator of each metric."""
        self.totals: Counter[str] = Counter()
        self.seconds = 0.0
        """The simulated length of the longest job."""
        self.senders: list[np.ndarray] = []
        """For each block, the clients whose work counted."""
        self.weights: list[np.ndarray] = []
        """Their weights in the mean."""
        self.votes: Counter[int] = Counter()
        """How many clients trained each of the server's several models."""

    def count(self, name: str, top: float, bottom: float) -> None:
        """Add to a metric's numerator and denominator."""
        before = self.ratios.get(name, (0.0, 0.0))
        self.ratios[name] = before[0] + float(top), before[1] + float(bottom)

    def add(self, diagnostics: Mapping[str, Tensor], samples: np.ndarray | None = None) -> None:
        """Count a block's diagnostics. With `samples`, the clients' mean losses are weighted by them."""
        for name, sums in diagnostics.items():
            top, bottom = sums.cpu().numpy().astype(float).T
            if name == LOSS and samples is not None:
                top = top / np.where(bottom, bottom, 1) * samples
                bottom = samples * (bottom != 0)
            self.count(name, top.sum(), bottom.sum())

    def merge(self, other: "Counts") -> None:
        """Add what another rank or exchange has counted."""
        for name, (top, bottom) in other.ratios.items():
            self.count(name, top, bottom)
        self.totals.update(other.totals)
        self.seconds = max(self.seconds, other.seconds)
        self.senders += other.senders
        self.weights += other.weights
        self.votes.update(other.votes)

    def metrics(self) -> Metrics:
        """What had nothing to be measured on is absent."""
        return {name: top / bottom for name, (top, bottom) in self.ratios.items() if bottom}
