"""Differential privacy for whole clients, accounted by Google's dp-accounting."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.aggregation.reducers import Uploads
from fl_experiments.core import randomness
from fl_experiments.engines.distributed import from_all
from fl_experiments.errors import InputError, import_extra

log = logging.getLogger(__name__)

DEFAULT_NOISE = 1.0


def gaussian(like: Tensor, std: float, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape)).to(like) * std


class Accountant:
    """ε after a number of Gaussian releases, each of which includes a client with the chance `rate`."""

    def __init__(self, multiplier: float, rate: float, delta: float, method: str = "rdp") -> None:
        self.tools = tools = import_extra("dp_accounting", "privacy", "Privacy accounting")
        self.delta, self.method = delta, method
        self.event = tools.GaussianDpEvent(multiplier)
        if rate < 1:
            self.event = tools.PoissonSampledDpEvent(rate, self.event)
        if method == "rdp":
            logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each Rényi order that it leaves out
            handlers = list(logging.root.handlers)
            self.once = tools.rdp.RdpAccountant().compose(self.event)
            logging.root.handlers[:] = handlers  # and adds a handler to do so, which would repeat all our lines

    def epsilon(self, releases: int) -> float:
        if not releases:
            return 0.0
        if self.method == "pld":
            return float(self.tools.pld.PLDAccountant().compose(self.event, releases).get_epsilon(self.delta))
        return float(self.tools.rdp.compute_epsilon(self.once.orders, self.once.rdp * releases, self.delta)[0])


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
        noise = DEFAULT_NOISE if self.noise is None else self.noise
        if self.epsilon is not None:
            noise = self._noise_for(self.epsilon, rate, max(releases, 1))
            log.info("Privacy: noise %.4f gives ε = %g at δ = %g", noise, self.epsilon, self.delta)
        self.std = noise * self.clip
        self.spent = Accountant(noise / self.sensitivity, rate, self.delta, self.accountant).epsilon

    def _noise_for(self, epsilon: float, rate: float, releases: int) -> float:
        def enough(noise: float) -> bool:
            return Accountant(noise / self.sensitivity, rate, self.delta, self.accountant).epsilon(releases) <= epsilon

        low, high = 0.1, 1e5
        if not enough(high):
            raise InputError(f"No amount of noise reaches privacy.epsilon={epsilon}. Raise it, or privacy.delta.")
        while high > 1.001 * low:
            middle = (low * high) ** 0.5
            low, high = (low, middle) if enough(middle) else (middle, high)
        return high

    def generator(self, *parts: Any) -> np.random.Generator:
        """Keyed, or else from the system's entropy. Every rank must draw alike."""
        if self.seeded:
            return randomness.generator(*parts)
        return np.random.default_rng(from_all(np.random.SeedSequence().entropy)[0])

    def clipped(self, uploads: Uploads) -> tuple[Uploads, Tensor]:
        """Each client's uploads, scaled together to a norm of at most `clip`, and whether they had to be."""
        norm = torch.stack([values.norm(dim=1) for values in uploads.values()]).norm(dim=0)
        factor = self.clip / norm.clamp(min=self.clip)
        return {name: values * factor[:, None] for name, values in uploads.items()}, norm > self.clip


@dataclass
class LocalPrivacy(CentralPrivacy):
    """Each client adds noise to its own clipped uploads. Any two of those differ by up to twice the clip."""

    central = False
    sensitivity = 2.0


def none() -> None:
    return None
