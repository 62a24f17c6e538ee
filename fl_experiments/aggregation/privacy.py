"""Differential privacy for whole clients, accounted by Google's dp-accounting."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.ranks import from_all
from fl_experiments.core.transfer import uploaded
from fl_experiments.errors import InputError, import_extra

log = logging.getLogger(__name__)

DEFAULT_NOISE = 1.0
NOISE_RANGE, NOISE_LEVELS = (0.1, 1e5), 2**14
FINE_GRID = 1e-4
"""dp-accounting's default, on which every reported ε of the PLD accountant is computed."""


def gaussian(like: Tensor, std: float, rng: np.random.Generator) -> Tensor:
    """Normal noise with the shape, type and device of a tensor."""
    return uploaded(rng.standard_normal(like.shape), like.device, like.dtype) * std


@contextmanager
def _accounting() -> Iterator[Any]:
    """dp-accounting, which would warn of each Rényi order that it leaves out, and add a log handler to do so."""
    tools, handlers = import_extra("dp_accounting", "privacy", "Privacy accounting"), list(logging.root.handlers)
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield tools
    finally:
        logger.setLevel(level)
        logging.root.handlers[:] = handlers


def _release(tools: Any, multiplier: float, rate: float) -> Any:
    event = tools.GaussianDpEvent(multiplier)
    return tools.PoissonSampledDpEvent(rate, event) if rate < 1 else event


@lru_cache(maxsize=2)
def _sampled_loss_distribution(multiplier: float, rate: float, grid: float) -> Any:
    """The privacy loss distribution of one release. It takes seconds to make, and is the same in every round."""
    with _accounting() as tools:
        make = tools.pld.privacy_loss_distribution.from_gaussian_mechanism
        return make(multiplier, sampling_prob=rate, value_discretization_interval=grid)


class Accountant:
    """ε after a number of Gaussian releases, each of which includes a client with the chance `rate`.

    `method` is "rdp" or "pld". The latter rounds the privacy loss up to multiples of `grid`.
    """

    def __init__(
        self, multiplier: float, rate: float, delta: float, method: str = "rdp", grid: float = FINE_GRID
    ) -> None:
        self.multiplier, self.rate, self.delta, self.grid = multiplier, rate, delta, grid
        with _accounting() as tools:
            self.tools, self.event = tools, _release(tools, multiplier, rate)
            self.once = tools.rdp.RdpAccountant().compose(self.event) if method == "rdp" else None

    def epsilon(self, releases: int) -> float:
        if not releases:
            return 0.0
        if self.once is not None:
            return float(self.tools.rdp.compute_epsilon(self.once.orders, self.once.rdp * releases, self.delta)[0])
        if 0 < self.rate < 1 and self.multiplier:
            composed = _sampled_loss_distribution(self.multiplier, self.rate, self.grid).self_compose(releases)
            return float(composed.get_epsilon_for_delta(self.delta))
        accountant = self.tools.pld.PLDAccountant(value_discretization_interval=self.grid)
        return float(accountant.compose(self.event, releases).get_epsilon(self.delta))


@cache
def calibrated_noise(
    epsilon: float, delta: float, rate: float, releases: int, sensitivity: float, method: str
) -> float:
    """The least noise that reaches ε, among `NOISE_LEVELS` values that rise by equal factors through `NOISE_RANGE`."""

    def noise_at(level: int) -> float:
        return NOISE_RANGE[0] * (NOISE_RANGE[1] / NOISE_RANGE[0]) ** (level / NOISE_LEVELS)

    def enough(level: int, grid: float = FINE_GRID) -> bool:
        return Accountant(noise_at(level) / sensitivity, rate, delta, method, grid).epsilon(releases) <= epsilon

    if not enough(NOISE_LEVELS):
        raise InputError(f"No amount of noise reaches privacy.epsilon={epsilon}. Raise it, or privacy.delta.")
    if method == "rdp":
        return noise_at(1 + bisect_left(range(1, NOISE_LEVELS), True, key=enough))
    # The fine grid takes seconds for each try at little noise, so coarser ones tell it where to look.
    level = NOISE_LEVELS // 4
    for grid in (100 * FINE_GRID, 10 * FINE_GRID, FINE_GRID):
        level = _least_level(partial(enough, grid=grid), level)
    return noise_at(level)


def _least_level(enough: Callable[[int], bool], guess: int) -> int:
    """The least level from 1 to `NOISE_LEVELS` that is enough. A right guess takes two tries."""
    too_low, high_enough, level, stride = 0, NOISE_LEVELS, min(guess, NOISE_LEVELS - 1), 1
    while too_low < level < high_enough:  # in growing strides, until the answer lies between two tries
        if enough(level):
            high_enough, level = level, level - stride
        else:
            too_low, level = level, level + stride
        stride *= 2
    return too_low + 1 + bisect_left(range(too_low + 1, high_enough), True, key=enough)


@dataclass
class CentralPrivacy:
    """The server adds noise once to the sum of clipped uploads (McMahan et al., 2018).

    `noise` is the standard deviation in units of `clip`.
    """

    central: ClassVar[bool] = True
    sensitivity: ClassVar[float] = 1.0
    """In units of `clip`."""

    clip: float = 1.0
    noise: float | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    accountant: str = "rdp"
    seeded: bool = True

    def __post_init__(self) -> None:
        if self.noise is not None and self.epsilon is not None:
            raise InputError("privacy.noise and privacy.epsilon are both set, but each decides the other. Remove one.")

    def calibrate(self, rate: float, releases: int) -> None:
        """Settle the noise, for so many releases that each include a client with the chance `rate`."""
        noise, self.rate = DEFAULT_NOISE if self.noise is None else self.noise, rate
        if self.epsilon is not None:
            noise = calibrated_noise(
                self.epsilon, self.delta, rate, max(releases, 1), self.sensitivity, self.accountant
            )
            log.info("Privacy: noise %.4f gives ε = %g at δ = %g", noise, self.epsilon, self.delta)
        self.use(noise)

    def use(self, noise: float) -> None:
        """Add and account for noise of this standard deviation, in units of `clip`."""
        self.multiplier, self.std = noise, noise * self.clip
        self.spent = Accountant(noise / self.sensitivity, self.rate, self.delta, self.accountant).epsilon

    def generator(self, *parts: Any) -> np.random.Generator:
        """Keyed, or else from the system's entropy. Every rank must draw alike."""
        if self.seeded:
            return randomness.generator(*parts)
        return np.random.default_rng(from_all(np.random.SeedSequence().entropy)[0])


@dataclass
class LocalPrivacy(CentralPrivacy):
    """Each client adds noise to its own clipped uploads. Any two of those differ by up to twice the clip."""

    central = False
    sensitivity = 2.0


def none() -> None:
    return None
