"""Simulated faulty clients, to try the robust aggregators against."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fl_experiments.algorithms import Clients, TrainingContext
from fl_experiments.core import randomness
from fl_experiments.data.federation import Federation
from fl_experiments.data.poisoning import Backdoor, FlippedLabels
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Does, Fact
from fl_experiments.parts.messages import Message
from fl_experiments.parts.part import ExchangeRecord, Part, Use
from fl_experiments.parts.privacy.gaussian import gaussian
from fl_experiments.parts.robustness.collusion import (
    FromMoments,
    InnerProductManipulation,
    LittleIsEnough,
    OwnAttack,
    papers_z,
)
from fl_experiments.parts.robustness.own import OwnFunction

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Faults:
    """The config's `faults` keys, and whether they come from a run that is being `resumed`."""

    fraction: float
    clients: str
    kind: str
    scale: float
    z: float | None
    target: int
    patch: int
    poisoned: float
    resumed: bool = False

    def parts(
        self, federation: Federation, context: TrainingContext, cohort: int, attack: OwnFunction | None
    ) -> list[Part]:
        """The parts that simulate these faults, or the user's own `attack`, in rounds of `cohort` uploads."""
        if not self.fraction:
            return []
        count = round(self.fraction * len(federation.trainable))
        if not count:
            raise InputError(
                f"faults.fraction={self.fraction} is none of {len(federation.trainable)} clients. Raise it."
            )
        if self.clients == "last":
            faulty = federation.trainable[-count:]
        else:
            faulty = randomness.generator(context.seed, "faults").choice(federation.trainable, count, replace=False)
        if attack:
            return [FaultyClients(faulty), OwnAttack(attack, faulty)]
        if self.kind not in ("alie", "ipm"):
            return [Corruption(self, faulty, federation, context)]
        self.check(cohort)
        what = f"with faults.kind={self.kind} the attackers pass on honest uploads before that"
        forges = Does(Fact.FORGES_FROM_HONEST, what, "use another faults.kind", is_tolerated=self.resumed)
        rule = LittleIsEnough(self.scale, self.z) if self.kind == "alie" else InnerProductManipulation(self.scale)
        return [FaultyClients(faulty), FromMoments(rule, faulty, [forges])]

    def check(self, cohort: int) -> None:
        """Refuse an attack that cannot work with so many uploads in a round."""
        if self.kind != "alie":
            return
        for problem in self._problems_of_alie(cohort):
            if not self.resumed:
                raise InputError(problem)
            log.warning("This run goes on as it began, but a new one would be refused: %s", problem)

    def _problems_of_alie(self, cohort: int) -> Iterator[str]:
        if cohort < 3:
            yield (
                f"faults.kind=alie needs the deviation of two honest uploads beside its own, but a round has {cohort}. "
                "Raise that number, or use faults.kind=ipm."
            )
        if self.z is not None and self.z <= 0:
            yield f"ALIE needs a faults.z above 0, not {self.z:g}. Use faults.z=1.5, or faults.fraction=0."
        attackers = max(round(self.fraction * cohort), 1)
        if self.z is None and attackers < cohort and (z := papers_z(cohort - attackers, attackers)) <= 0:
            yield (
                f"With {attackers} of a round's {cohort} clients attacking, ALIE's formula gives z = {z:.2f}, "
                "which is no attack. Use faults.z=1.5, or raise faults.fraction."
            )


def by_kind() -> None:
    """The option of `attack` that leaves the choice to `faults.kind`."""


class FaultyClients(Part):
    """Knows which clients are faulty. They stay the same for the whole run."""

    def __init__(self, faulty: np.ndarray) -> None:
        self.faulty = faulty

    def does(self) -> Iterator[Does]:
        yield Does(Fact.FAULTS, "faults.fraction is set", "remove it")

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"faulty": np.isin(ids, self.faulty)}


class Corruption(FaultyClients):
    """Each faulty client acts alone: it trains on poisoned rows, or spoils its uploads."""

    def __init__(self, faults: Faults, faulty: np.ndarray, federation: Federation, context: TrainingContext) -> None:
        super().__init__(faulty)
        self.faults = faults
        self.poisoned: Rows | None = None
        if faults.kind == "label_flip":
            self.poisoned = FlippedLabels(federation, faulty)
        if faults.kind == "backdoor":
            backdoor = Backdoor(federation, faults.target, faults.patch, context.task.crop)
            self.poisoned = backdoor.training_rows(faulty, faults.poisoned, context.seed)
            self.scored_sets = backdoor.test_sets()

    def equip(self, clients: Clients, use: Use) -> Clients:
        if self.poisoned is None or use is Use.SCORING:
            return clients
        return replace(clients, rows=self.poisoned)

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        return [message if message.upload.exact else self._corrupt(message) for message in messages]

    def _corrupt(self, message: Message) -> Message:
        """Scale the faulty clients' values, flip them too, or add noise of standard deviation `scale`."""
        positions = np.flatnonzero(np.isin(message.clients, self.faulty))
        if not len(positions):
            return message
        kind = self.faults.kind
        scale = self.faults.scale
        values = message.values.dense().clone()
        for position in positions:
            if kind == "noise":
                rng = randomness.generator(message.keys[position], "fault", message.name)
                values[position] += gaussian(values[position], scale, rng)
            else:
                values[position] *= -scale if kind == "sign_flip" else scale
        return message.with_values(values)
