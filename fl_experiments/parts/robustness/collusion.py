"""Attacks in which all faulty clients send one vector, which they work out from the round's honest uploads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
from torch import Tensor

from fl_experiments.algorithms.uploads import Message

Accumulates = Mapping[str, tuple[str, float]]


class Moments:
    """The count, mean and deviation of rows that arrive block by block (Chan et al., 1979)."""

    def __init__(self, rows: Tensor) -> None:
        self.count, self.mean = len(rows), rows.mean(0)
        self.squares = (rows - self.mean).square().sum(0)

    def absorb(self, other: "Moments") -> None:
        gap, count = other.mean - self.mean, self.count + other.count
        self.squares = self.squares + other.squares + gap.square() * (self.count * other.count / count)
        self.count, self.mean = count, self.mean + gap * (other.count / count)

    @property
    def deviation(self) -> Tensor:
        """The sample standard deviation of each coordinate. It is 0 for a single row."""
        return (self.squares / max(self.count - 1, 1)).sqrt()


@dataclass(frozen=True)
class InnerProductManipulation:
    """Sends `-scale` times the honest mean (Xie et al., 2019)."""

    scale: float

    def __call__(self, honest: Moments, attackers: int) -> Tensor:
        return -self.scale * honest.mean


@dataclass(frozen=True)
class LittleIsEnough:
    """Sends the honest mean less `scale` × z standard deviations, in each coordinate (ALIE, Baruch et al., 2019)."""

    scale: float
    z: float | None

    def __call__(self, honest: Moments, attackers: int) -> Tensor:
        z = papers_z(honest.count, attackers) if self.z is None else self.z
        return honest.mean - self.scale * z * honest.deviation


def papers_z(honest: int, attackers: int) -> float:
    """The z beyond which just enough honest clients lie to make a majority with the attackers."""
    supporters = max((honest + attackers) // 2 + 1 - attackers, 1)
    return NormalDist().inv_cdf(1 - supporters / honest) if supporters < honest else 0.0


@dataclass(eq=False)
class Collusion:
    """Holds the attackers' messages back until it has seen all of a round's honest ones, and then forges them.

    The attackers see honest uploads as the server does: compressed, clipped, and with any local noise. Where no honest
    client has sent an upload, the attackers' own true values stand in for theirs.
    """

    attack: InnerProductManipulation | LittleIsEnough
    attackers: np.ndarray
    honest: dict[str, Moments] = field(default_factory=dict)
    waiting: list[tuple[list[Message], Accumulates]] = field(default_factory=list)
    """The attackers' part of each block, with that block's `Trained.accumulates`."""

    def hold_back(self, messages: Sequence[Message], accumulates: Accumulates) -> list[Message]:
        """Keep the attackers' part of a block's messages, and return the honest part."""
        theirs, honest = [], []
        for message in messages:
            attacks = np.isin(message.clients, self.attackers)
            theirs += [message.sent_by(np.flatnonzero(attacks))] if attacks.any() else []
            honest += [] if attacks.all() else [message.sent_by(np.flatnonzero(~attacks))]
        self.waiting += [(theirs, accumulates)] if theirs else []
        return honest

    def observe(self, honest: Sequence[Message]) -> None:
        """See honest messages on their way to the server."""
        _add_moments(self.honest, honest)

    def release(self) -> Iterator[tuple[list[Message], Accumulates]]:
        """End the round: give the blocks that were held back, with forged values."""
        waiting, honest, own = self.waiting, self.honest, dict[str, Moments]()
        self.waiting, self.honest = [], {}
        for messages, _ in waiting:
            _add_moments(own, messages)
        forged = {name: self.attack(honest.get(name, theirs), theirs.count) for name, theirs in own.items()}

        def forge(message: Message) -> Message:
            if message.upload.exact:
                return message
            return message.with_values(forged[message.name].repeat(len(message.clients), 1))

        return ((list(map(forge, messages)), accumulates) for messages, accumulates in waiting)


def _add_moments(moments: dict[str, Moments], messages: Sequence[Message]) -> None:
    for message in messages:
        if not message.upload.exact:
            block = Moments(message.values.dense())
            if moments.setdefault(message.name, block) is not block:
                moments[message.name].absorb(block)
