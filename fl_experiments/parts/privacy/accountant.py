"""ε of sampled Gaussian releases, and the noise that reaches an ε, by Google's dp-accounting.

A release is one use of the Gaussian mechanism: a step of DP-SGD, a round's noisy sum, or a client's noisy upload.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np

from fl_experiments.errors import InputError, import_extra

History = tuple[tuple[float, int], ...]
"""The releases that may have included a client or a row: pairs of the chance that one did, and their number."""
Account = tuple[float, tuple[History, ...]]
"""What a finished run has spent: its noise in units of the sensitivity, and the histories of its clients."""
Spent = tuple[Account, ...]
"""The accounts of the runs that a model has passed through before."""

NOISE_RANGE = (0.1, 1e5)
NOISE_LEVELS = 2**14
FINE_GRID = 1e-4
"""dp-accounting's default, on which every reported ε of the PLD accountant is computed."""


@contextmanager
def _accounting() -> Iterator[Any]:
    """The module dp_accounting, kept from warning of each Rényi order that it skips, and from adding a log handler."""
    library = import_extra("dp_accounting", "privacy", "Privacy accounting")
    handlers = list(logging.root.handlers)
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield library
    finally:
        logger.setLevel(level)
        logging.root.handlers[:] = handlers


def _event(library: Any, multiplier: float, rate: float) -> Any:
    """dp-accounting's description of one release."""
    event = library.GaussianDpEvent(multiplier)
    return library.PoissonSampledDpEvent(rate, event) if rate < 1 else event


@cache
def _rdp_of_release(multiplier: float, rate: float) -> Any:
    """An accountant with the Rényi divergences of one release. They take a tenth of a second to compute."""
    with _accounting() as library:
        return library.rdp.RdpAccountant().compose(_event(library, multiplier, rate))


def _rdp_of_history(history: History, multiplier: float) -> Any:
    """The Rényi divergence at each order, summed over the releases."""
    nothing = np.zeros_like(_rdp_of_release(1.0, 1.0).rdp)
    return sum((_rdp_of_release(multiplier, rate).rdp * count for rate, count in history if count), nothing)


@lru_cache(maxsize=8)
def _spent_rdp(spent: Spent) -> Any:
    """The Rényi divergences of earlier runs: at each order, the sum over the runs of the largest of any client."""
    total: Any = 0
    for noise, histories in spent:
        candidates = [(), *_undominated(histories)]
        total = total + np.max([_rdp_of_history(history, noise) for history in candidates], 0)
    return total


@lru_cache(maxsize=8)
def _sampled_loss_distribution(multiplier: float, rate: float, grid: float) -> Any:
    """The privacy loss distribution of one release, which takes seconds."""
    with _accounting() as library:
        make = library.pld.privacy_loss_distribution.from_gaussian_mechanism
        return make(multiplier, sampling_prob=rate, value_discretization_interval=grid)


@lru_cache(maxsize=2**16)
def epsilon_after(
    history: History, multiplier: float, delta: float, method: str, grid: float = FINE_GRID, spent: Spent = ()
) -> float:
    """ε of releases whose noise is `multiplier` times their sensitivity.

    `method` is "rdp" or "pld", which rounds the privacy loss up to multiples of `grid`. If earlier runs have `spent`
    something, RDP is always used, as if the same client had spent the most in each run.
    """
    history = tuple((rate, count) for rate, count in history if count)
    if not history and not spent:
        return 0.0
    with _accounting() as library:
        if method == "rdp" or spent:
            total = _rdp_of_history(history, multiplier) + _spent_rdp(spent)
            return float(library.rdp.compute_epsilon(_rdp_of_release(1.0, 1.0).orders, total, delta)[0])
        if multiplier and all(0 < rate < 1 for rate, _ in history):
            parts = (_sampled_loss_distribution(multiplier, rate, grid).self_compose(count) for rate, count in history)
            composed = reduce(lambda first, second: first.compose(second), parts)
            return float(composed.get_epsilon_for_delta(delta))
        accountant = library.pld.PLDAccountant(value_discretization_interval=grid)
        for rate, count in history:
            accountant.compose(_event(library, multiplier, rate), count)
        return float(accountant.get_epsilon(delta))


def _undominated(histories: Collection[History]) -> list[History]:
    """Those of the histories that may have the largest ε."""
    candidates = sorted(history for history in histories if len(history) > 1)
    with_one_rate = [history[0] for history in histories if len(history) == 1]
    most_releases = 0
    for rate, releases in sorted(with_one_rate, reverse=True):
        if releases > most_releases:  # else another has a higher rate and as many releases
            candidates.append(((rate, releases),))
            most_releases = releases
    return candidates


def worst_of(
    histories: Collection[History], multiplier: float, delta: float, method: str, spent: Spent = ()
) -> tuple[float, History]:
    """The largest ε of any of the histories, and that history."""
    epsilon = partial(epsilon_after, multiplier=multiplier, delta=delta, spent=spent)
    worst: tuple[float, History] = epsilon((), method="rdp"), ()
    # RDP is looser than PLD and much quicker, so a history whose RDP bound is below the worst so far is skipped.
    bounds = {history: epsilon(history, method="rdp") for history in _undominated(histories)}
    for history in sorted(bounds, key=bounds.__getitem__, reverse=True):
        if bounds[history] > worst[0]:
            worst = max(worst, (epsilon(history, method=method), history))
    return worst


def calibrated_noise(
    epsilon: float, delta: float, histories: Collection[History], sensitivity: float, method: str, spent: Spent = ()
) -> float:
    """The least noise with which none of the histories exceeds ε, in the units of `sensitivity`."""
    # Calibrate to the history that is likely the worst. If another then exceeds ε, calibrate to that one.
    history = max(sorted(histories), key=lambda candidate: sum(rate**2 * count for rate, count in candidate))
    while True:
        noise = _least_noise(epsilon, delta, history, sensitivity, "rdp" if spent else method, spent)
        reached, history = worst_of(histories, noise / sensitivity, delta, method, spent)
        if reached <= epsilon:
            return noise


@cache
def _least_noise(
    epsilon: float, delta: float, history: History, sensitivity: float, method: str, spent: Spent
) -> float:
    """The least noise that reaches ε, among `NOISE_LEVELS` values that rise by equal factors through `NOISE_RANGE`."""

    def noise_at(level: int) -> float:
        return NOISE_RANGE[0] * (NOISE_RANGE[1] / NOISE_RANGE[0]) ** (level / NOISE_LEVELS)

    def reached(level: int, grid: float = FINE_GRID) -> float:
        return epsilon_after(history, noise_at(level) / sensitivity, delta, method, grid, spent)

    def enough(level: int, grid: float = FINE_GRID) -> bool:
        return reached(level, grid) <= epsilon

    if not enough(NOISE_LEVELS):
        raise InputError(f"No amount of noise reaches privacy.epsilon={epsilon}. Raise it, or privacy.delta.")
    if method == "rdp":
        return noise_at(_least_level(enough, _guess_level(reached, epsilon)))
    # The fine grid takes seconds for each try at little noise, so coarser ones tell it where to look.
    level = NOISE_LEVELS // 4
    for grid in (100 * FINE_GRID, 10 * FINE_GRID, FINE_GRID):
        level = _least_level(partial(enough, grid=grid), level)
    return noise_at(level)


def _guess_level(reached: Callable[[int], float], epsilon: float) -> int:
    """A level that about reaches ε, by the secant method. The logarithm of ε is nearly linear in the level."""
    before, level = NOISE_LEVELS // 4, NOISE_LEVELS // 5
    for _ in range(8):
        if not 0 < reached(level) < math.inf or not 0 < reached(before) < math.inf or reached(level) == reached(before):
            break
        slope = math.log(reached(level) / reached(before)) / (level - before)
        step = math.ceil(math.log(epsilon / reached(level)) / slope)
        before, level = level, min(max(level + step, 1), NOISE_LEVELS)
    return level


def _least_level(enough: Callable[[int], bool], guess: int) -> int:
    """The least level from 1 to `NOISE_LEVELS` that is enough. A right guess takes two tries."""
    too_low = 0
    high_enough = NOISE_LEVELS
    level = min(guess, NOISE_LEVELS - 1)
    stride = 1
    while too_low < level < high_enough:  # in growing strides, until the answer lies between two tries
        if enough(level):
            high_enough = level
            level = level - stride
        else:
            too_low = level
            level = level + stride
        stride *= 2
    return too_low + 1 + bisect_left(range(too_low + 1, high_enough), True, key=enough)
