"""Schemas of simulated time and of the asynchronous algorithms."""

from dataclasses import dataclass
from typing import Any

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    below_one,
    between,
    keyless,
    one_of,
    option,
    path,
    up_to_one,
    value,
)

keyless("system", "none", ".parts.timing.system.none")


@dataclass
class System:
    speed: float = above(0)
    bandwidth: float = above(0)
    download_bandwidth: float | None = above(0)
    availability: float = up_to_one()
    period: float = at_least(1e-6)
    dropout: float = below_one()
    deadline: float | None = above(0)
    over_selection: float = between(0, 1_000_000)


@option("system", "uniform", ".parts.timing.system.Uniform")
class Uniform(System):
    spread: float = below_one()


@option("system", "lognormal", ".parts.timing.system.LogNormal")
class LogNormal(System):
    sigma: float = between(0, 10)


@option("system", "trace", ".parts.timing.trace.Trace")
class Trace(System):
    path: str | None = path()


@dataclass
class Asynchronous:
    staleness: str = one_of("polynomial", "hinge", "constant")
    exponent: float = at_least(0)
    hinge_after: int = at_least(0)
    hinge_slope: float = at_least(0)
    mu: float = at_least(0)
    client: Any = value()


@option("algo", "fedbuff", ".algorithms.buffered.fedbuff.FedBuff")
class FedBuff(Asynchronous):
    buffer: int = between(1, 1_000_000)


@option("algo", "fedasync", ".algorithms.buffered.fedasync.FedAsync")
class FedAsync(Asynchronous):
    alpha: float = up_to_one()
