import numpy as np

from fl_experiments.algorithms import Survey


def by_size(population: np.ndarray, size: int, round: int, rng: np.random.Generator, survey: Survey) -> np.ndarray:
    """Draw clients one after another, each with a chance in proportion to its training rows, and none twice."""
    rows = survey.sizes[population]
    if not rows.any():  # those that are idle or online may all lack labelled rows
        return population[:0]
    size = min(size, int((rows > 0).sum()))
    return rng.choice(population, size, replace=False, p=rows / rows.sum())
