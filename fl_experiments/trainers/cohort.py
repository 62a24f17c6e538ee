"""Who takes part in a round, and who of those straggles."""

from dataclasses import dataclass

import numpy as np


def uniform(population: np.ndarray, size: int, round: int, rng: np.random.Generator) -> np.ndarray:
    """`size` clients without replacement. A sampler of your own takes the same arguments."""
    return rng.choice(population, size, replace=False)


def poisson(population: np.ndarray, size: int, round: int, rng: np.random.Generator) -> np.ndarray:
    """Each client by itself, with the chance that gives `size` on average. Central privacy assumes it."""
    return uniform(population, rng.binomial(len(population), size / len(population)), round, rng)


def blocks(clients: int, most: int) -> list[slice]:
    """As few as will do, of even sizes."""
    count = -(-clients // most)
    return [slice(clients * number // count, clients * (number + 1) // count) for number in range(count)]


@dataclass(frozen=True)
class Stragglers:
    fraction: float = 0.0
    keep: bool = True

    def effort(self, cohort: int, rng: np.random.Generator, independent: bool = False) -> np.ndarray:
        """1 for a client that does all its work, and a draw from [0, 1) for a straggler.

        Central privacy needs `independent` draws: one client's presence must not decide whether another straggles.
        """
        share = (
            rng.random(cohort) < self.fraction
            if independent
            else rng.permutation(cohort) < round(self.fraction * cohort)
        )
        return np.where(share, rng.random(cohort), 1.0)
