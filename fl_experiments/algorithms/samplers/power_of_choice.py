import numpy as np

from fl_experiments.algorithms import InputError, Survey
from fl_experiments.algorithms.samplers.by_size import by_size


def power_of_choice(
    population: np.ndarray,
    size: int,
    round: int,
    rng: np.random.Generator,
    survey: Survey,
    candidates: int | None,
) -> np.ndarray:
    """Of candidates drawn by their number of rows, those with the highest loss train (Cho et al., AISTATS 2022)."""
    candidates = candidates or 2 * size
    if candidates < size:
        raise InputError(f"sampler.candidates={candidates} is fewer than the {size} clients of a round. Raise it.")
    drawn = by_size(population, candidates, round, rng, survey)
    highest_first = np.argsort(-survey.score(drawn), kind="stable")
    return drawn[highest_first[:size]]
