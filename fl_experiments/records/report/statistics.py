"""Means over seeds, paired t-tests and Holm's correction."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

CONFIDENCE = 0.95
ROUNDING = 1e-9
"""A deviation below this share of the mean is rounding error."""


class Spread(NamedTuple):
    """Mean and sample standard deviation over seeds. One seed has no deviation, and none has no mean."""

    mean: float | None
    std: float | None
    seeds: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        """From one value for each seed."""
        known = list(values)
        mean = fmean(known) if known else None
        std = stdev(known) if len(known) > 1 else None
        return cls(mean, std, len(known))

    def columns(self, name: str) -> dict[str, float | None]:
        """The mean and the deviation under their headings in a CSV file."""
        return {f"{name}_mean": self.mean, f"{name}_std": self.std}


class PairedTest(NamedTuple):
    """The confidence interval of a mean difference, and the two-sided p value of its being 0."""

    low: float
    high: float
    p_value: float


def paired_test(differences: Spread) -> PairedTest | None:
    """Student's t-test on seed-paired differences. None if there is only one, or if they are all equal.

    Equal differences would give a p value of 0, but are no such proof: accuracy on a small test set has few values.
    """
    mean, std, seeds = differences
    if mean is None or std is None or std <= ROUNDING * abs(mean):
        return None
    from scipy.special import stdtr, stdtrit  # Student's distribution; scipy.stats takes a second longer to import

    error = std / math.sqrt(seeds)
    margin = error * float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2))
    return PairedTest(mean - margin, mean + margin, 2 * float(stdtr(seeds - 1, -abs(mean) / error)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment of a family of p values, in their given order."""
    adjusted = [0.0] * len(p_values)
    largest = 0.0
    for rank, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - rank) * p_values[position])
        adjusted[position] = min(1.0, largest)
    return adjusted
