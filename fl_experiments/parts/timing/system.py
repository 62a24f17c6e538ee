"""The config's `system` group: each client's speed, bandwidth and availability, and the time that its job takes.

A job is one client's download of the model, its training and its upload.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from fl_experiments.core import randomness
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError

MOST_WAITS = 10_000
"""After so many periods or lost jobs in a row, a run stops waiting for an upload."""
MOST_SECONDS = 1e100
"""The longest job. Sums of longer ones could overflow the clock."""


@dataclass(frozen=True, eq=False)
class Profiles:
    """What the clients can do. Each is an array by client number, in the unit of the config key of its name."""

    speed: np.ndarray
    bandwidth: np.ndarray
    download_bandwidth: np.ndarray
    availability: np.ndarray
    dropout: np.ndarray


@dataclass(frozen=True, kw_only=True)
class System(ABC):
    """The keys that all options of `system` have. A trace refuses one that it also has, unless it is at its default."""

    speed: float = 100.0
    bandwidth: float = 1.25e6
    download_bandwidth: float | None = None
    backhaul_bandwidth: float | None = None
    availability: float = 1.0
    period: float = 600.0
    dropout: float = 0.0
    deadline: float | None = None
    over_selection: float = 0.0

    @abstractmethod
    def profiles(self, federation: Federation, seed: int) -> Profiles:
        """The speed, bandwidths, availability and dropout of all the federation's clients."""


@dataclass(frozen=True, kw_only=True)
class Drawn(System):
    """Each client's speed and bandwidth are the config's, times two factors that are drawn for it."""

    @abstractmethod
    def factors(self, draws: np.ndarray) -> np.ndarray:
        """The quantile function of the factors: one for each draw from [0, 1)."""

    def profiles(self, federation: Federation, seed: int) -> Profiles:
        clients = np.arange(len(federation.names))

        def draw(purpose: str) -> np.ndarray:
            return randomness.fractions(randomness.key(seed, "system", purpose), clients)

        link = self.factors(draw("bandwidth"))
        return Profiles(
            speed=self.speed * self.factors(draw("speed")),
            bandwidth=self.bandwidth * link,
            download_bandwidth=(self.download_bandwidth or self.bandwidth) * link,
            availability=draw("availability") ** (1 / self.availability - 1),  # this power has the wanted mean
            dropout=np.full(len(clients), self.dropout),
        )


@dataclass(frozen=True, kw_only=True)
class Uniform(Drawn):
    """The factors lie evenly between 1 - `spread` and 1 + `spread`."""

    spread: float

    def factors(self, draws: np.ndarray) -> np.ndarray:
        return 1 + self.spread * (2 * draws - 1)


@dataclass(frozen=True, kw_only=True)
class LogNormal(Drawn):
    """The factors' logarithms are normal, with the standard deviation `sigma`."""

    sigma: float

    def factors(self, draws: np.ndarray) -> np.ndarray:
        normal = torch.special.ndtri(torch.from_numpy(draws.clip(min=2.0**-53))).numpy()
        return np.exp(self.sigma * normal)


def none() -> None:
    """No time is simulated."""


class Fleet:
    """A run's clients under a `System`: who is online, and how their jobs end."""

    def __init__(self, system: System, federation: Federation, seed: int) -> None:
        self.system = system
        self.seed = seed
        self.clients = federation.trainable
        self.profiles = system.profiles(federation, seed)
        self.is_always_online = bool((self.profiles.availability[self.clients] == 1).all())
        self._period = -1
        self._online = self.clients
        """The clients that are online in `_period`."""

    def period_at(self, now: float) -> int:
        """The number of the period that a time lies in. Within one, nobody comes online or goes offline."""
        # The margin is relative, so that rounding never puts a period's start into the one before, however late.
        return 0 if self.is_always_online else math.floor(now / self.system.period * (1 + 1e-12))

    def next_period(self, now: float) -> float:
        """The start of the next period, when other clients may be online."""
        return math.inf if self.is_always_online else (self.period_at(now) + 1) * self.system.period

    def online(self, now: float) -> np.ndarray:
        """The clients that can start a job at this time."""
        period = self.period_at(now)
        if not self.is_always_online and period != self._period:
            draws = randomness.fractions(randomness.key(self.seed, "online", period), self.clients)
            self._period = period
            self._online = self.clients[draws < self.profiles.availability[self.clients]]
        return self._online

    def first_online(self, now: float) -> float:
        """The earliest time, from `now` on, at which some client is online."""
        for _ in range(MOST_WAITS):
            if len(self.online(now)):
                return now
            now = self.next_period(now)
        raise InputError(f"No client was online in {MOST_WAITS:,} periods. Raise system.availability.")

    def jobs(
        self,
        clients: np.ndarray,
        keys: np.ndarray,
        samples: np.ndarray,
        bytes_up: np.ndarray | int,
        bytes_down: np.ndarray | int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each client, the seconds until its job ends, and whether it ends with the arrival of its upload.

        A client that drops out does so at a random moment of its job, and the server notices at once.
        """
        profiles = self.profiles
        deadline = self.system.deadline or math.inf
        with np.errstate(all="ignore"):
            seconds = (
                bytes_down / profiles.download_bandwidth[clients]
                + samples / profiles.speed[clients]
                + bytes_up / profiles.bandwidth[clients]
            )
        if not (seconds <= MOST_SECONDS).all():
            raise InputError(f"A job would take over {MOST_SECONDS:g} seconds. Raise the system's speed or bandwidth.")
        stays = np.ones(len(clients), bool)
        chance = profiles.dropout[clients]
        if chance.any():
            stays = randomness.fractions(keys, randomness.key("dropout")) >= chance
            share_done = randomness.fractions(keys, randomness.key("dropout moment"))
            seconds = np.where(stays, seconds, seconds * share_done)
        return seconds.clip(max=deadline), stays & (seconds <= deadline)
