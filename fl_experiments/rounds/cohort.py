"""Who takes part in a round, what they download, and the barrier at which the server waits for them."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fl_experiments.algorithms import Architecture, Clients, Model, ServerState
from fl_experiments.algorithms.server import ClientWork
from fl_experiments.core import randomness
from fl_experiments.core.requests import select
from fl_experiments.core.values import Survey
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Does, Fact
from fl_experiments.parts.part import Block, Part
from fl_experiments.parts.timing.clock import Clock
from fl_experiments.rounds.method import Method

Sampler = Callable[..., np.ndarray]
ScoreClients = Callable[[np.ndarray], np.ndarray]
"""Gives the global model's loss for some clients."""


def uniform(population: np.ndarray, size: int, round: int, rng: np.random.Generator) -> np.ndarray:
    """`size` clients without replacement. A sampler of your own takes the same arguments."""
    return rng.choice(population, size, replace=False)


def poisson(population: np.ndarray, size: int, round: int, rng: np.random.Generator) -> np.ndarray:
    """Each client by itself, with the chance that gives `size` on average. Central privacy assumes it."""
    return uniform(population, rng.binomial(len(population), size / len(population)), round, rng)


@dataclass(frozen=True)
class Stragglers:
    """The config's `stragglers` keys."""

    fraction: float
    keep: bool

    def effort(self, cohort: int, rng: np.random.Generator, independent: bool = False) -> np.ndarray:
        """1 for a client that does all its work, and a draw from [0, 1) for a straggler.

        Central privacy needs `independent` draws: one client's presence must not decide whether another straggles.
        So does asynchronous training, where a fraction of its few clients would be rounded away.
        """
        if independent:
            straggles = rng.random(cohort) < self.fraction
        else:
            straggles = rng.permutation(cohort) < round(self.fraction * cohort)
        return np.where(straggles, rng.random(cohort), 1.0)


@dataclass(eq=False)
class Attendance:
    """The counts that bytes and dropped clients follow from."""

    started: int = 0
    """The jobs that began, each with a download."""
    ended: int = 0
    """The jobs that ended, with an upload or without."""
    polled: int = 0
    """The scores that the sampler asked for."""
    polled_not_selected: int = 0
    idle: tuple[int, ...] = ()
    """The clients that download but do not work: dropped stragglers, and those that were only asked."""


@dataclass(frozen=True, eq=False)
class Cohort:
    """The clients of an exchange. Each array has an entry for each."""

    ids: np.ndarray
    """As drawn, the largest stand first, so that a block's clients take similar numbers of steps."""
    effort: np.ndarray | None
    """None unless some may straggle."""
    attendance: Attendance
    keys: np.ndarray | None = None
    """For their random draws, if those do not follow from the round."""
    started_in: np.ndarray | None = None
    """The round in which each downloaded the model, if that is not the present one."""
    turns: Sequence[int] = ()
    """If a client stands twice: the lengths of consecutive runs in which none does."""


@dataclass(frozen=True, eq=False)
class Version:
    """What clients download, and how they are to train from it."""

    server: ServerState
    rate: float
    weight_decay: float

    def settings(self) -> dict[str, Any]:
        """The fields of `Clients` that follow from it."""
        return {"buffers": self.server.buffers, "rate": self.rate, "weight_decay": self.weight_decay}


@dataclass(frozen=True, eq=False)
class Download:
    """What an exchange sends down.

    Attributes:
        version: The model, which may have a leading client axis, and the memory that all clients get.
        each: Further tensors, with an entry for each client.
        bytes: What one client gets in all.
    """

    version: Version
    each: Mapping[str, Tensor]
    bytes: int

    @classmethod
    def of(
        cls,
        present: Version,
        method: Method,
        architecture: Architecture,
        clients: int,
        start: Model | Tensor | None,
        send_model: bool,
        send: Mapping[str, Tensor],
        send_each: Mapping[str, Tensor],
    ) -> "Download":
        """From the server's `present` state, and the arguments of `Server.exchange`."""
        state = present.server
        traits = method.traits
        if (sent := method.algorithm.sent_weights(state)) is not state.weights:
            state = replace(state, weights=sent)
        model = architecture.model_in(state)
        if start is not None:
            model = start if isinstance(start, Model) else Model(start, model.buffers)
            width = architecture.context.layout.weights.size
            shapes = [width], [clients, width]
            if (shape := list(model.weights.shape)) not in shapes:
                raise InputError(f"exchange(start=...) has the shape {shape}. Give {shapes[0]}, or {shapes[1]}.")
        for name, values in send_each.items():
            if values.shape[:1] != (clients,):
                raise InputError(f"send_each['{name}'] needs a first axis with an entry for each of {clients} clients.")

        size = sum(each.nbytes for each in send.values()) + sum(each[:1].nbytes for each in send_each.values())
        if send_model:
            shared = method.shared(architecture.context)
            size += (method.model_count or 1) * (traits.downloads * shared.weights.bytes + shared.buffers.bytes)
            size += sum(state.memory[name].nbytes for name in traits.broadcast if name in state.memory)
        gets_memory = not method.has_own_round or (send_model and (traits.downloads > 1 or traits.broadcast))
        memory = {**state.memory, **send} if gets_memory else _Sent(send, withheld=state.memory)
        received = ServerState(model.weights, model.buffers, state.round, memory, state.models, state.others)
        return cls(Version(received, present.rate, present.weight_decay), send_each, size)

    def for_block(self, positions: np.ndarray) -> Version:
        """What the clients at these positions of the cohort get."""
        server = self.version.server
        if not self.each and server.weights.dim() == 1:
            return self.version
        memory: Any = server.memory
        memory = memory | select(dict(self.each), positions)
        return replace(self.version, server=replace(start_of(server, positions), memory=memory))


def start_of(start: ServerState, positions: np.ndarray) -> ServerState:
    """What some clients got of a download that may have a model for each."""
    if start.weights.dim() == 1:
        return start
    return start.with_model(select(start.for_clients(len(start.weights)), positions))


class _Sent(dict[str, Tensor]):
    """What an exchange has sent. The rest of the server's memory is refused, since its bytes would not be counted."""

    def __init__(self, sent: Mapping[str, Tensor], withheld: Mapping[str, Tensor]) -> None:
        super().__init__(sent)
        self.withheld = withheld

    def __or__(self, more: Any) -> Any:
        return _Sent({**self, **more}, self.withheld)

    def _refuse_withheld(self, name: object) -> None:
        if name in self.withheld and not super().__contains__(name):
            raise InputError(f"The clients read '{name}', which was not sent. Use exchange(send={{'{name}': ...}}).")

    def __contains__(self, name: object) -> bool:
        self._refuse_withheld(name)
        return super().__contains__(name)

    def __missing__(self, name: str) -> Tensor:
        self._refuse_withheld(name)
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._refuse_withheld(name)
        return super().get(name, default)


class Selector:
    """Draws cohorts of `size` clients, or on average so many, and with over-selection `spare` more."""

    def __init__(
        self,
        federation: Federation,
        seed: int,
        clients_per_round: int,
        sampler: Sampler,
        stragglers: Stragglers,
        secret_draws: Callable[..., np.random.Generator] | None,
        over_selection: float,
    ) -> None:
        """With `secret_draws`, each client joins by itself, and who does is a secret."""
        self.federation = federation
        self.seed = seed
        self.sampler = sampler
        self.stragglers = stragglers
        self.secret_draws = secret_draws
        self.size = clients_per_round
        self.spare = min(math.ceil(over_selection * self.size - 1e-9), len(federation.trainable) - self.size)
        if over_selection and not self.spare:
            raise InputError(
                f"system.over_selection needs spare clients, but all {self.size} take part in every round. "
                "Lower clients_per_round, or remove it."
            )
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
        again: int = 0,
        everyone: bool = False,
    ) -> Cohort:
        """A cohort from the `population`, by default all clients. `again` counts the round's earlier draws.

        A draw for asynchronous training, or among some of the clients, has its own `size`.
        """
        sizes = self.federation.train.sizes
        population = self.federation.trainable if population is None else population
        wanted = min(size or self.size + self.spare, len(population))
        polled: list[int] = []

        def counted(ids: np.ndarray) -> np.ndarray:
            ids = np.asarray(ids)
            polled.extend(ids)
            return score(ids)

        generator = self.secret_draws or randomness.generator
        rng = generator(self.seed, "cohort", round, *randomness.repetition(again))
        if everyone:
            drawn = population
        elif self.secret_draws:
            drawn = np.sort(poisson(population, wanted, round, rng))
        else:
            more = {"survey": Survey(sizes, counted)} if self.surveys else {}
            drawn = np.sort(self.sampler(population, wanted, round, rng, **more))
        if len(population) < len(self.federation.trainable):
            self._require_among(drawn, population)
        order = np.argsort(-sizes[drawn], kind="stable")
        ids = drawn[order]
        effort = None
        if self.stragglers.fraction:
            effort = self.stragglers.effort(len(ids), rng, independent=bool(self.secret_draws or size))[order]
            if not self.stragglers.keep:
                ids = ids[effort == 1]
                effort = None
        not_selected = len(np.setdiff1d(polled, drawn)) if polled else 0
        idle = tuple(np.setdiff1d([*drawn, *polled], ids)) if not_selected or len(ids) < len(drawn) else ()
        return Cohort(ids, effort, Attendance(len(drawn), len(drawn), len(polled), not_selected, idle))

    def size_among(self, clients: np.ndarray) -> int:
        """How many of these clients a cohort has, if it is drawn among them alone."""
        everyone = len(self.federation.trainable)
        size = math.floor(self.size * len(clients) / everyone + 0.5)
        if len(clients) and not size:
            raise InputError(
                f"The algorithm draws a cohort among {len(clients)} of the {everyone} clients, and their share of "
                f"clients_per_round={self.size} is none. Raise it to {math.ceil(everyone / len(clients))}."
            )
        return size

    def _require_among(self, drawn: np.ndarray, population: np.ndarray) -> None:
        """The population is sorted, and may be too large to go through for each draw."""
        if len(absent := drawn[population.take(population.searchsorted(drawn), mode="clip") != drawn]):
            raise InputError(
                f"The sampler chose client number {absent[0]}, which is offline or at work. "
                "Let it choose among the numbers in its argument population."
            )


class Barrier(Part):
    """Synchronous training: a whole cohort starts from the present model, and the server waits for it."""

    def __init__(self, selector: Selector, clock: Clock | None) -> None:
        self.selector = selector
        self.clock = clock
        self.uploads_per_round = selector.size

    def does(self) -> Iterator[Does]:
        selector = self.selector
        if selector.surveys:
            yield Does(Fact.SURVEY, "the sampler chooses by sizes or losses", "remove the sampler")
        if selector.sampler not in (uniform, poisson):
            yield Does(Fact.OTHER_SAMPLER, "another sampler is set", "remove the sampler")
        if selector.stragglers.fraction and not selector.stragglers.keep:
            yield Does(Fact.DROPS_STRAGGLERS, "stragglers are dropped", "remove stragglers.keep=false")

    def check(self) -> None:
        """Refuse a fraction of stragglers that rounds to none."""
        fraction = self.selector.stragglers.fraction
        size = self.selector.size
        if fraction and not round(fraction * size) and not self.selector.secret_draws:
            raise InputError(f"stragglers.fraction={fraction} is none of a cohort of {size}. Raise it.")

    def select(
        self, round: int, score: ScoreClients, everyone: bool = False, draw: int = 0, among: np.ndarray | None = None
    ) -> Cohort:
        """Who takes part, of all clients or of some. `draw` counts the round's earlier cohorts."""
        population = self.clock.online() if self.clock else None
        size = None
        if among is not None:
            size = self.selector.size_among(among)
            population = among if population is None else np.intersect1d(population, among)
            if not len(population):
                return Cohort(population, None, Attendance())
        return self.selector.draw(round, score, population, size, again=draw, everyone=everyone)

    def train(
        self, work: ClientWork, clients: Clients, present: Version, cohort: Cohort, positions: np.ndarray, seed: int
    ) -> list[Block]:
        """Let the clients at these positions of the cohort work, each from its version. `seed` is for torch."""
        randomness.seed_torch(seed, clients.context.device)
        return [Block(clients, present.server, work(clients, present.server), np.ones(len(clients), bool))]

    def participations(self, rounds: int) -> Counter[int]:
        """The most times that each client trains in so many rounds."""
        return self.participations_among([None], rounds)

    def participations_among(self, groups: Sequence[np.ndarray | None], rounds: int) -> Counter[int]:
        """The most rounds in which each client is drawn, if a round draws a cohort among each of the groups."""
        if self.clock and not self.clock.fleet.is_always_online:  # who is online when is not known in advance
            return Counter(dict.fromkeys(self.selector.federation.trainable.tolist(), rounds))
        selector = copy.copy(self.selector)
        selector.stragglers = Stragglers(0.0, True)
        rehearsed = Barrier(selector, None)
        counts: Counter[int] = Counter()
        for round in range(1, rounds + 1):
            drawn: dict[int, int] = {}
            for number, group in enumerate(groups):
                cohort = rehearsed.select(round, np.zeros_like, draw=number, among=group)
                drawn |= dict.fromkeys(cohort.ids.tolist(), 1)
            counts.update(drawn)
        return counts
