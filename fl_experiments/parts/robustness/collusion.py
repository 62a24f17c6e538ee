"""Attacks in which the faulty clients work out together what to send, once they have seen the honest uploads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.messages import Message
from fl_experiments.parts.part import ExchangeRecord, Part
from fl_experiments.parts.robustness.own import OwnFunction


class RowMean:
    """The count and mean of rows that arrive block by block."""

    def __init__(self, rows: Tensor) -> None:
        self.count = len(rows)
        self.mean = rows.mean(0)

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)
        block_mean = rows[0] if len(rows) == 1 else rows.mean(0)  # which spares a pass over a single row
        self.mean.lerp_(block_mean, len(rows) / self.count)


class Moments(RowMean):
    """The count, mean and standard deviation of rows that arrive block by block (Chan et al., 1979)."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self.squares = (rows - self.mean).square_().sum(0)

    def add(self, rows: Tensor) -> None:
        block = Moments(rows)
        gap = block.mean - self.mean
        weight = self.count * block.count / (self.count + block.count)
        self.squares += block.squares.addcmul_(gap, gap, value=weight)
        super().add(rows)

    @property
    def deviation(self) -> Tensor:
        """The sample standard deviation of each coordinate. It is 0 for a single row."""
        return (self.squares / max(self.count - 1, 1)).sqrt()


@dataclass(frozen=True)
class InnerProductManipulation:
    """Sends `-scale` times the honest mean (Xie et al., 2019)."""

    scale: float
    summary = RowMean

    def __call__(self, honest: RowMean, attackers: int) -> Tensor:
        return -self.scale * honest.mean


@dataclass(frozen=True)
class LittleIsEnough:
    """Sends the honest mean less `scale` × z standard deviations, in each coordinate (ALIE, Baruch et al., 2019)."""

    scale: float
    z: float | None
    summary = Moments

    def __call__(self, honest: Moments, attackers: int) -> Tensor:
        z = papers_z(honest.count, attackers) if self.z is None else self.z
        return honest.mean - self.scale * z * honest.deviation


def papers_z(honest: int, attackers: int) -> float:
    """The z beyond which just enough honest clients lie to make a majority with the attackers."""
    supporters = max((honest + attackers) // 2 + 1 - attackers, 1)
    return NormalDist().inv_cdf(1 - supporters / honest) if supporters < honest else 0.0


class Collusion(Part):
    """Holds the attackers' messages back until it has seen all of an exchange's honest ones, and then forges them.

    The attackers see honest uploads as the server does: compressed, clipped, and with any local noise. Where no honest
    client has sent an upload, the attackers' own true values stand in for theirs.
    """

    needs_whole_cohort = True

    def __init__(self, attackers: np.ndarray, does: Sequence[Does]) -> None:
        self.attackers = attackers
        self._does = does
        self.waiting: list[list[Message]] = []
        """The attackers' part of each block."""
        self.honest: dict[str, Any] = {}
        """By a message's name, what `_observe` has kept of the exchange's honest uploads."""

    def does(self) -> Sequence[Does]:
        return self._does

    def rules_out(self) -> Iterator[RulesOut]:
        if self.does():  # it reads the honest uploads
            why = "This attack is made from all of a round's honest uploads"
            yield RulesOut(Fact.DIVIDES_COHORT, why, "use faults.kind=sign_flip, noise or label_flip")

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        held_back = []
        honest = []
        for message in messages:
            is_attacker = np.isin(message.clients, self.attackers)
            if is_attacker.any():
                held_back.append(message.sent_by(np.flatnonzero(is_attacker)))
            if not is_attacker.all():
                honest.append(message.sent_by(np.flatnonzero(~is_attacker)))
        if held_back:
            self.waiting.append(held_back)
        return honest

    def on_arrival(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        for message in messages:
            if not message.upload.exact and message.clients[0] not in self.attackers:
                self._observe(message)
        return messages

    def release(self) -> Iterator[list[Message]]:
        waiting = self.waiting
        self.waiting = []
        by_name: dict[str, list[Message]] = {}
        for message in chain.from_iterable(waiting):
            if not message.upload.exact:
                by_name.setdefault(message.name, []).append(message)
        forged = {name: iter(self._forge(messages)) for name, messages in by_name.items()}
        self.honest = {}
        for messages in waiting:
            yield [
                message if message.upload.exact else message.with_values(next(forged[message.name]))
                for message in messages
            ]

    def _observe(self, honest: Message) -> None:
        """Keep in `self.honest` what the attack needs of an honest message."""
        raise NotImplementedError

    def _forge(self, held_back: Sequence[Message]) -> Iterable[Tensor]:
        """The new values of each of the attackers' messages of one name."""
        raise NotImplementedError


class FromMoments(Collusion):
    """All attackers send one vector, which needs only the mean and the deviation of the honest uploads."""

    def __init__(
        self, attack: InnerProductManipulation | LittleIsEnough, attackers: np.ndarray, does: Sequence[Does]
    ) -> None:
        super().__init__(attackers, does)
        self.attack = attack

    def _observe(self, honest: Message) -> None:
        if honest.name in self.honest:
            self.honest[honest.name].add(honest.values.dense())
        else:
            self.honest[honest.name] = self.attack.summary(honest.values.dense())

    def _forge(self, held_back: Sequence[Message]) -> Iterable[Tensor]:
        name = held_back[0].name
        if name not in self.honest:
            for message in held_back:
                self._observe(message)
        attackers = sum(len(message.clients) for message in held_back)
        vector = self.attack(self.honest[name], attackers)
        return (vector.repeat(len(message.clients), 1) for message in held_back)


class OwnAttack(Collusion):
    """A user's function of the attackers' true uploads. It gets the `honest` ones, and an `rng`, if it names them."""

    def __init__(self, attack: OwnFunction, attackers: np.ndarray) -> None:
        self.sees_honest = "honest" in attack.wanted
        does = []
        if self.sees_honest:
            what = "the attack reads the honest uploads before that"
            does.append(Does(Fact.FORGES_FROM_HONEST, what, "use another attack"))
        super().__init__(attackers, does)
        self.attack = attack

    def _observe(self, honest: Message) -> None:
        if self.sees_honest:
            self.honest.setdefault(honest.name, []).append(honest)

    def _forge(self, held_back: Sequence[Message]) -> Iterable[Tensor]:
        name = held_back[0].name
        updates = _rows_of(held_back)
        honest = _rows_of(self.honest.get(name, held_back))
        key = randomness.key(held_back[0].keys[0], "attack", name)
        forged = self.attack(updates, (updates.shape, updates.shape[1:]), key, honest=honest)
        return forged.expand_as(updates).split([len(message.clients) for message in held_back])


def _rows_of(messages: Sequence[Message]) -> Tensor:
    return torch.cat([message.values.dense() for message in messages])
