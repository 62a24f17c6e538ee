"""The three forms of differential privacy: their settings, their noise and their ε."""

import hashlib
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.device_memory import has_own_memory
from fl_experiments.core.noise import normal_rows
from fl_experiments.core.transfer import to_device
from fl_experiments.errors import InputError, import_extra
from fl_experiments.parts.privacy.accountant import History, Spent, calibrated_noise, worst_of

log = logging.getLogger(__name__)

EPSILON = "privacy/epsilon"
DEFAULT_NOISE = 1.0
DEFAULT_DELTA = 1e-5
TINY_CLIP = 1e-30
HUGE_CLIP = 1e30
"""An adaptive clip stays between these. Updates of 0 would make it underflow, and a very noisy count overflow."""


def gaussian(like: Tensor, std: float, rng: np.random.Generator, same_on_all_ranks: bool = False) -> Tensor:
    """Normal noise with the shape, type and device of a tensor."""
    drawn_on = like.device if has_own_memory(like.device) else torch.device("cpu")
    noise = normal_rows([rng], like.numel(), drawn_on, torch.float64, same_on_all_ranks)
    return to_device(noise.view(like.shape), like.device, like.dtype) * std


@dataclass
class GaussianPrivacy:
    """What all forms share: values are clipped to a norm of `clip`, and get noise with the std `noise` × `clip`."""

    unit: ClassVar[str]
    """What ε protects: two data sets are neighbours if they differ in one of these."""
    sensitivity: ClassVar[float] = 1.0
    """In units of `clip`."""

    clip: float
    noise: float | None
    epsilon: float | None
    delta: float
    accountant: str
    seeded: bool

    def __post_init__(self) -> None:
        if self.noise is not None and self.epsilon is not None:
            raise InputError("privacy.noise and privacy.epsilon are both set, but each decides the other. Remove one.")
        import_extra("dp_accounting", "privacy", "Privacy accounting")
        self.secret: bytes | None = None
        """The key of all its draws. Without one they follow the seed, which only simulates privacy."""
        self.spent: Spent = ()
        """What the runs behind `init_from` have already spent on these rows."""

    def calibrate(self, histories: Collection[History]) -> None:
        """Settle the noise. With `epsilon`, it is the least with which none of these histories exceeds that."""
        noise = DEFAULT_NOISE if self.noise is None else self.noise
        outcome = "; ε is counted"
        if self.epsilon is not None:
            noise = self._noise_for(self.epsilon, histories)
            outcome = f" gives ε = {self.epsilon:g}"
        log.info("Privacy: noise %.4f%s per %s at δ = %g", noise, outcome, self.unit, self.delta)
        if self.secret is None:
            log.info("The data counts as public, so the noise follows the seed. This run only simulates privacy.")
        else:
            log.info("ε covers model.safetensors, config.json and the exports. Keep the rest of the folder private.")
        self.use(noise)

    def _noise_for(self, epsilon: float, histories: Collection[History]) -> float:
        if self.spent:
            before, _ = worst_of([], 1.0, self.delta, "rdp", self.spent)
            if before >= epsilon:
                raise InputError(
                    f"init_from has spent ε = {before:.4g} on these rows, and privacy.epsilon={epsilon:g} is for "
                    "both runs together. Raise it."
                )
        histories = [history for history in histories if any(count for _, count in history)]
        if not histories:  # a run that releases nothing is calibrated for a single release
            histories = [((1.0, 1),)]
        return calibrated_noise(epsilon, self.delta, histories, self.sensitivity, self.accountant, self.spent)

    def use(self, noise: float) -> None:
        """Add and account for noise of this standard deviation, in units of `clip`."""
        self.multiplier = noise

    def worst_epsilon(self, histories: Collection[History]) -> float:
        """The largest ε of any of these histories."""
        return worst_of(histories, self.multiplier / self.sensitivity, self.delta, self.accountant, self.spent)[0]

    def require_within_target(self, epsilon: float) -> None:
        """Refuse a round that takes a client beyond `privacy.epsilon`."""
        if self.epsilon is not None and epsilon > self.epsilon:
            raise InputError(
                f"This round would take a client to ε = {epsilon:.4g} per {self.unit}, beyond privacy.epsilon="
                f"{self.epsilon:g}, since it trains more than was foreseen at the start. "
                "Set privacy.noise in place of privacy.epsilon."
            )

    def generator(self, *parts: Any) -> np.random.Generator:
        """A generator for one purpose. With a secret, nobody can make it again from the seed."""
        if self.secret is None:
            return randomness.generator(*parts)
        digest = hashlib.blake2b("/".join(map(str, parts)).encode(), key=self.secret).digest()
        return np.random.default_rng(int.from_bytes(digest))

    def remarks(self) -> dict[str, Any]:
        """Its entries for result.json."""
        return {
            "noise": self.multiplier,
            "delta": self.delta,
            "epsilon_unit": self.unit,
            "has_secret": bool(self.secret),
        }


@dataclass
class ExamplePrivacy(GaussianPrivacy):
    """DP-SGD (Abadi et al., CCS 2016): each step adds noise to the sum of its rows' clipped gradients."""

    unit = "example"


@dataclass
class CentralPrivacy(GaussianPrivacy):
    """The server adds noise once to the sum of clipped uploads (McMahan et al., 2018).

    With `clip_quantile`, the clip moves toward that quantile of the uploads' norms (Andrew et al., NeurIPS 2021).
    """

    unit = "client"
    central: ClassVar[bool] = True

    clip_quantile: float | None
    clip_rate: float
    count_noise: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bound = self.clip
        """The clip of the present round."""

    @property
    def std(self) -> float:
        """The standard deviation of the noise on the uploads. An adaptive clip's count takes a part of the budget."""
        if self.clip_quantile is None or not self.multiplier:
            return self.multiplier * self.bound
        assert self.count_noise
        return self.bound / math.sqrt(self.multiplier**-2 - (2 * self.count_noise) ** -2)

    def expect(self, cohort: int) -> None:
        """Once the noise is settled: take note of the cohort's expected size, which an adaptive clip needs."""
        self.cohort = cohort
        if self.count_noise is None:
            self.count_noise = cohort / 20
        if self.clip_quantile is not None and self.multiplier and self.multiplier >= 2 * self.count_noise:
            raise InputError(
                f"With noise of {self.count_noise:g} on it, the count of an adaptive clip would alone use up the "
                f"privacy of noise={self.multiplier:.4g}. Set privacy.count_noise above {self.multiplier / 2:.4g}, "
                "or raise clients_per_round."
            )

    def adapt(self, clients: int, clipped: int, generator: np.random.Generator) -> None:
        """Move the clip after a round, once its noise has been added. Each client counts ±½, which halves the noise."""
        assert self.clip_quantile is not None and self.count_noise is not None
        votes = (clients - 2 * clipped) / 2 + self.count_noise * generator.standard_normal()
        unclipped = votes / self.cohort + 0.5
        step = min(-self.clip_rate * (unclipped - self.clip_quantile), math.log(HUGE_CLIP))
        self.bound = min(max(self.bound * math.exp(step), TINY_CLIP), HUGE_CLIP)


@dataclass
class LocalPrivacy(CentralPrivacy):
    """Each client adds noise to its own clipped uploads. Any two of those differ by up to twice the clip."""

    central = False
    sensitivity = 2.0
    # Its clip never adapts.
    clip_quantile: None = field(default=None, init=False)
    clip_rate: float = field(default=0.0, init=False)
    count_noise: None = field(default=None, init=False)


def none() -> None:
    """The option `privacy=none`."""
