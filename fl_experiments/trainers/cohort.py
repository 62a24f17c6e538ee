"""Who takes part in a round, and who of those straggles."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fl_experiments.aggregation.privacy import CentralPrivacy
from fl_experiments.core import randomness
from fl_experiments.core.values import Survey
from fl_experiments.data.federation import Federation

Sampler = Callable[..., np.ndarray]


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


class Selector:
    """Draws each round's cohort, of `size` clients or on average so many."""

    def __init__(
        self,
        federation: Federation,
        seed: int,
        clients_per_round: int,
        sampler: Sampler,
        stragglers: Stragglers,
        privacy: CentralPrivacy | None,
    ) -> None:
        self.federation, self.seed, self.sampler, self.stragglers = federation, seed, sampler, stragglers
        self.size, self.central = (
            min(clients_per_round, len(federation.trainable)),
            privacy if privacy and privacy.central else None,
        )
        survey = inspect.signature(sampler).parameters.get("survey")
        self.surveys = survey is not None and survey.default is survey.empty
        if self.surveys:  # so that it refuses its settings before the run starts
            self.draw(1)

    def draw(self, round: int, score: Callable[[np.ndarray], np.ndarray] = np.zeros_like) -> Cohort:
        """`score` gives the global model's loss for some clients."""
        sizes, asked, parts = self.federation.train.sizes, list[int](), (self.seed, "cohort", round)

        def counted(ids: np.ndarray) -> np.ndarray:
            asked.extend(ids := np.asarray(ids))
            return score(ids)

        sampler: Sampler = poisson if self.central else self.sampler
        rng = (
            self.central.generator(*parts) if self.central else randomness.generator(*parts)
        )  # it is part of the secret
        more = {"survey": Survey(sizes, counted)} if self.surveys and not self.central else {}
        drawn = np.sort(sampler(self.federation.trainable, self.size, round, rng, **more))
        order = np.argsort(-sizes[drawn], kind="stable")
        ids, effort = drawn[order], None
        if self.stragglers.fraction:
            effort = self.stragglers.effort(len(ids), rng, independent=bool(self.central))[order]
            if not self.stragglers.keep:
                ids, effort = ids[effort == 1], None
        return Cohort(ids, effort, len(drawn), len(asked), len(np.setdiff1d(asked, drawn)) if asked else 0)

    def exposure(self, rounds: int) -> tuple[float, int]:
        """For privacy: the chance that a release includes a client, and the most releases that may."""
        if self.central:
            return self.size / len(self.federation.trainable), rounds
        # Cohorts are keyed, so the most frequent participant is known in advance.
        everyone = copy.copy(self)
        everyone.stragglers = Stragglers()
        visits = Counter(client for round in range(1, rounds + 1) for client in everyone.draw(round).ids.tolist())
        return 1.0, max(visits.values(), default=0)
