"""Simulated faulty clients, to try the robust aggregators against."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fl_experiments.algorithms.uploads import Message
from fl_experiments.core import randomness
from fl_experiments.data.augment import Crop
from fl_experiments.data.federation import Federation, ScoredSet
from fl_experiments.data.poisoning import Backdoor, FlippedLabels
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.gaussian import gaussian
from fl_experiments.parts.robustness.collusion import Collusion, InnerProductManipulation, LittleIsEnough, papers_z

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Faults:
    """The config's `faults` keys, and whether they come from a run that is being `resumed`."""

    fraction: float = 0.0
    kind: str = "sign_flip"
    scale: float = 1.0
    z: float | None = None
    target: int = 0
    patch: int = 3
    poisoned: float = 0.5
    resumed: bool = False

    @property
    def colludes(self) -> bool:
        """Whether the faulty clients forge their uploads from the honest ones, instead of each spoiling its own."""
        return bool(self.fraction) and self.kind in ("alie", "ipm")

    def check(self, cohort: int, central_noise: bool) -> None:
        """Refuse an attack that cannot work with so many uploads in a round, or whose run would mislead."""
        for problem in self._problems(cohort, central_noise):
            if not self.resumed:
                raise InputError(problem)
            log.warning("This run goes on as it began, but a new one would be refused: %s", problem)

    def _problems(self, cohort: int, central_noise: bool) -> Iterator[str]:
        if self.colludes and central_noise:
            yield (
                f"With faults.kind={self.kind}, the attackers pass on honest uploads before the server adds its noise, "
                "so ε would not hold. Use privacy=local or another faults.kind, or privacy.noise=0 to clip only."
            )
        if not self.fraction or self.kind != "alie":
            return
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
