"""Simulated faulty clients, to try the robust aggregators against."""

import logging
from dataclasses import dataclass

import numpy as np

from fl_experiments.aggregation.collusion import Collusion, InnerProductManipulation, LittleIsEnough, papers_z
from fl_experiments.aggregation.privacy import gaussian
from fl_experiments.aggregation.uploads import Message
from fl_experiments.core import randomness
from fl_experiments.data.augment import Crop
from fl_experiments.data.federation import Federation, ScoredSet
from fl_experiments.data.poisoning import Backdoor, FlippedLabels
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Faults:
    """The config's `faults` keys."""

    fraction: float = 0.0
    kind: str = "sign_flip"
    scale: float = 1.0
    z: float | None = None
    target: int = 0
    patch: int = 3
    poisoned: float = 0.5

    @property
    def colludes(self) -> bool:
        """Whether the faulty clients forge their uploads from the honest ones, instead of each spoiling its own."""
        return bool(self.fraction) and self.kind in ("alie", "ipm")

    def check(self, cohort: int, central_privacy: bool) -> None:
        """Refuse an attack that cannot work with so many uploads in a round, and warn of one that would mislead."""
        if self.colludes and central_privacy:
            log.warning(
                "faults.kind=%s reads the honest uploads before the server adds its noise. privacy/epsilon does not "
                "cover what the attackers pass on of them.",
                self.kind,
            )
        if not self.fraction or self.kind != "alie":
            return
        if cohort < 3:
            raise InputError(
                f"faults.kind=alie needs the deviation of two honest uploads beside its own, but a round has {cohort}. "
                "Raise that number, or use faults.kind=ipm."
            )
        attackers = max(round(self.fraction * cohort), 1)
        if self.z is None and attackers < cohort and (z := papers_z(cohort - attackers, attackers)) <= 0:
            log.warning(
                "With %d attackers among %d clients, ALIE's formula gives z = %.2f, which is hardly an attack. "
                "Set faults.z=1.5, or raise clients_per_round.",
                *(attackers, cohort, z),
            )

    def choose(self, federation: Federation, seed: int) -> np.ndarray:
        """The faulty clients, which stay the same for the whole run."""
        count = round(self.fraction * len(federation.trainable))
        if self.fraction and not count:
            raise InputError(
                f"faults.fraction={self.fraction} is none of {len(federation.trainable)} clients. Raise it."
            )
        return randomness.generator(seed, "faults").choice(federation.trainable, count, replace=False)

    def poison(
        self, federation: Federation, faulty: np.ndarray, seed: int, crop: Crop | None
    ) -> tuple[Rows, dict[str, ScoredSet]]:
        """The rows as the clients train on them, and any test set that measures the attack, for `Evaluator.add`."""
        if len(faulty) and self.kind == "label_flip":
            return FlippedLabels(federation, faulty), {}
        if len(faulty) and self.kind == "backdoor":
            backdoor = Backdoor(federation, self.target, self.patch, crop)
            return backdoor.training_rows(faulty, self.poisoned, seed), backdoor.test_sets()
        return federation.rows, {}

    def collusion(self, faulty: np.ndarray) -> Collusion | None:
        """What the pipeline needs for an attack that `colludes`."""
        if not self.colludes:
            return None
        attack = LittleIsEnough(self.scale, self.z) if self.kind == "alie" else InnerProductManipulation(self.scale)
        return Collusion(attack, faulty)

    def corrupt(self, message: Message, faulty: np.ndarray) -> Message:
        """Scale the faulty clients' values, flip them too, or add noise of standard deviation `scale`."""
        if not len(positions := np.flatnonzero(np.isin(message.clients, faulty))):
            return message
        values = message.values.dense().clone()
        for position in positions:
            if self.kind == "noise":
                rng = randomness.generator(message.keys[position], "fault", message.name)
                values[position] += gaussian(values[position], self.scale, rng)
            else:
                values[position] *= -self.scale if self.kind == "sign_flip" else self.scale
        return message.with_values(values)
