"""Who takes part in a round, and who of those straggles."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.values import Survey
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.gaussian import CentralPrivacy

Sampler = Callable[..., np.ndarray]
ScoreClients = Callable[[np.ndarray], np.ndarray]
"""Gives the global model's loss for some clients."""


def uniform(population: np.ndarray, size: int, round: int, rng: np.random.Generator) -> np.ndarray:
    """`size` clients without replacement. A sampler of your own takes the same arguments."""
    return rng.choice(population, size, replace=False)


def poisson(population: np.ndarray, size: int, round: int, rng: np.random.Generator) -> np.ndarray:
    """Each client by itself, with the chance that gives `size` on average. Central privacy assumes it."""
    return uniform(population, rng.binomial(len(population), size / len(population)), round, rng)


def blocks(clients: int, most: int) -> list[slice]:
    """As few as will do, of even sizes."""
    count = -(-clients // most)
    return [slice(clients * number // count, clients * (number + 1) // count) for number in range(count)]


@dataclass(frozen=True)
class Stragglers:
    """The config's `stragglers` keys."""

    fraction: float = 0.0
    keep: bool = True

    def effort(self, cohort: int, rng: np.random.Generator, independent: bool = False) -> np.ndarray:
        """1 for a client that does all its work, and a draw from [0, 1) for a straggler.

        Central privacy needs `independent` draws: one client's presence must not decide whether another straggles.
        So does asynchronous training, where a fraction of its few clients would be rounded away.
        """
        straggles = (
            rng.random(cohort) < self.fraction
            if independent
            else rng.permutation(cohort) < round(self.fraction * cohort)
        )
        return np.where(straggles, rng.random(cohort), 1.0)


@dataclass(frozen=True, eq=False)
class Cohort:
    """The clients of one round."""

    ids: np.ndarray
    """The clients that train, the largest first, so that a block's clients take similar numbers of steps."""
    effort: np.ndarray | None
    """For each of them, if some straggle."""
    drawn: int
    """Their number, with the stragglers that are dropped."""
    asked: int
    """The scores that the sampler asked for."""
    passed_over: int
    """The clients that it asked but did not draw."""


@dataclass(eq=False)
class Attendance:
    """Who took part in a round, for the accounts of bytes and of privacy."""

    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The clients that were trained."""
    started: int = 0
    """The jobs that began, each with a download."""
    ended: int = 0
    """The jobs that ended, with an upload or without."""
    asked: int = 0
    passed_over: int = 0
    """These two are as in `Cohort`."""


class Selector:
    """Draws each round's cohort, of `size` clients or on average so many, and with over-selection `spare` more."""

    def __init__(
        self,
        federation: Federation,
        seed: int,
        clients_per_round: int,
        sampler: Sampler,
        stragglers: Stragglers,
        privacy: CentralPrivacy | None,
        over_selection: float = 0.0,
    ) -> None:
        self.federation, self.seed, self.sampler, self.stragglers = federation, seed, sampler, stragglers
        self.size = min(clients_per_round, len(federation.trainable))
        self.spare = min(math.ceil(over_selection * self.size - 1e-9), len(federation.trainable) - self.size)
        self.central = privacy if privacy and privacy.central else None
        survey = inspect.signature(sampler).parameters.get("survey")
        self.surveys = survey is not None and survey.default is survey.empty
        if self.surveys:  # so that it refuses its settings before the run starts
            self.draw(1)

    def draw(
        self,
        round: int,
        score: ScoreClients = np.zeros_like,
        population: np.ndarray | None = None,
        size: int | None = None,
        again: tuple[int, ...] = (),
    ) -> Cohort:
        """A cohort from the `population`, by default all clients.

        Asynchronous training draws several in a round. It gives their `size`, and `again` tells their draws apart.
        """
        sizes, asked = self.federation.train.sizes, list[int]()
        parts: tuple[int | str, ...] = self.seed, "cohort", round, *again
        population = self.federation.trainable if population is None else population
        wanted = min(size or self.size + self.spare, len(population))

        def counted(ids: np.ndarray) -> np.ndarray:
            asked.extend(ids := np.asarray(ids))
            return score(ids)

        sampler: Sampler = poisson if self.central else self.sampler
        # Under central privacy, who takes part is a secret too.
        rng = self.central.generator(*parts) if self.central else randomness.generator(*parts)
        more = {"survey": Survey(sizes, counted)} if self.surveys and not self.central else {}
        drawn = np.sort(sampler(population, wanted, round, rng, **more))
        if len(population) < len(self.federation.trainable):
            self._require_among(drawn, population)
        order = np.argsort(-sizes[drawn], kind="stable")
        ids, effort = drawn[order], None
        if self.stragglers.fraction:
            effort = self.stragglers.effort(len(ids), rng, independent=bool(self.central or size))[order]
            if not self.stragglers.keep:
                ids, effort = ids[effort == 1], None
        return Cohort(ids, effort, len(drawn), len(asked), len(np.setdiff1d(asked, drawn)) if asked else 0)

    def _require_among(self, drawn: np.ndarray, population: np.ndarray) -> None:
        """The population is sorted, and may be too large to go through for each draw."""
        if len(absent := drawn[population.take(population.searchsorted(drawn), mode="clip") != drawn]):
            raise InputError(
                f"The sampler chose client number {absent[0]}, which is offline or at work. "
                "Let it choose among the numbers in its argument population."
            )

    @property
    def chance(self) -> float:
        """For privacy: the chance that a release includes a client. Only a secret cohort makes it less than 1."""
        return self.size / len(self.federation.trainable) if self.central else 1.0

    def participations(self, rounds: int) -> Counter[int]:
        """For privacy: how often each client is drawn in so many synchronous rounds, if all are online."""
        everyone = copy.copy(self)
        everyone.stragglers = Stragglers()
        return Counter(client for round in range(1, rounds + 1) for client in everyone.draw(round).ids.tolist())
