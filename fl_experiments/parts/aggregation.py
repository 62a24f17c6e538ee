"""How the server weighs and reduces uploads. While they arrive it holds a running mean, or every one of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.ranks import from_all, summed
from fl_experiments.core.requests import moved
from fl_experiments.data.federation import Federation
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.messages import Message, slot_in
from fl_experiments.parts.part import Aggregate, ExchangeRecord, Part
from fl_experiments.records.client_state import ClientState

Vectors = dict[str, Tensor]
"""One flat vector for each message's name."""


@dataclass(frozen=True)
class ReducerState:
    """What a reducer may use beside a round's uploads."""

    key: int = 0
    """For its random draws in this round."""
    memory: Vectors = field(default_factory=dict)
    """What it keeps from round to round. It may replace the entries, and they go into the checkpoint."""
    exact: frozenset[str] = frozenset()
    """The names of the messages that are no updates, such as buffers and counts."""
    of_clients: ClientState = field(default_factory=ClientState)
    """Where it may keep a tensor for each client, within the run's budget of memory."""


class Uploads(dict[str, Tensor]):
    """Uploads that the same clients sent, by name, each as a matrix with a row for each client or bucket.

    Attributes:
        clients: How many clients sent them. After bucketing, there are fewer rows.
        state: The reducer's.
        senders: Each row's client. After bucketing, there is none.
    """

    def __init__(
        self, matrices: Mapping[str, Tensor], clients: int, state: ReducerState, senders: np.ndarray | None = None
    ) -> None:
        super().__init__(matrices)
        self.clients = clients
        self.state = state
        self.senders = senders

    @property
    def leading(self) -> Tensor:
        """The first upload, usually the update. Where a reducer chooses or weighs rows, this decides for the others."""
        return next(iter(self.values()))


class Reduction(ABC):
    """A reducer's work on one round. Weights come as logarithms, so that a softmax can stream without overflow."""

    def __init__(self) -> None:
        self.held: dict[str, Any] = {}
        self.log_totals: dict[str, float] = {}
        """The logarithm of the weight that each message's name has got so far."""
        self.senders: dict[str, list[int]] = {}
        """The client of each row that is held, where rows are."""

    def add(self, messages: Sequence[Message]) -> None:
        """Take a block's messages. A client with the log weight -inf does not count."""
        for message in messages:
            if message.log_weights.max() > -math.inf:
                before = self.log_totals.get(message.name, -math.inf)
                total = float(np.logaddexp.reduce(message.log_weights, initial=before))
                self.held[message.name] = self._with(self.held.get(message.name), message, before, total)
                self.log_totals[message.name] = total

    @abstractmethod
    def _with(self, held: Any, message: Message, log_before: float, log_total: float) -> Any:
        """What to hold once the message is added. It must not change `held`, to which a checkpoint may refer."""

    @abstractmethod
    def result(self, state: ReducerState) -> Vectors:
        """The reduced value of each message's name. What nobody sent is absent."""


class RunningMean(Reduction):
    """A weighted mean that holds one vector for each upload, however large the cohort."""

    def _with(self, held: Tensor | None, message: Message, log_before: float, log_total: float) -> Tensor:
        part = message.values.weighted_sum(torch.from_numpy(np.exp(message.log_weights - log_total)))
        return part if held is None else part.add_(held, alpha=math.exp(log_before - log_total))

    def result(self, state: ReducerState) -> Vectors:
        return self.held

    def join_ranks(self, device: torch.device) -> None:
        """Become the mean of all ranks' clients. A rank sends one vector for each upload, however many it has had."""
        log_totals: dict[str, float] = {}
        forms = {}
        mine = [(name, self.log_totals[name], each.shape, each.dtype) for name, each in self.held.items()]
        for theirs in from_all(mine):
            for name, log_total, shape, dtype in theirs:
                log_totals[name] = float(np.logaddexp(log_totals.get(name, -math.inf), log_total))
                forms[name] = shape, dtype
        parts = [
            self.held[name] * math.exp(self.log_totals[name] - log_totals[name])
            if name in self.held
            else torch.zeros(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in forms.items()
        ]
        self.held = dict(zip(forms, summed(parts), strict=True))
        self.log_totals = log_totals


class Collection(Reduction):
    """Holds every client's row until the round ends, and then hands them all to `reduce`. Weights play no part."""

    def __init__(self, reduce: Callable[[Uploads], Vectors]) -> None:
        super().__init__()
        self.reduce = reduce

    def _with(self, held: list[Tensor] | None, message: Message, log_before: float, log_total: float) -> list[Tensor]:
        counts = message.log_weights > -math.inf
        self.senders[message.name] = [*self.senders.get(message.name, ()), *message.clients[counts].tolist()]
        return [*(held or ()), *compress(message.values.dense().unbind(), counts)]

    def result(self, state: ReducerState) -> Vectors:
        by_senders: dict[tuple[int | None, int], dict[str, Tensor]] = {}
        for name, rows in self.held.items():
            by_senders.setdefault((slot_in(name), len(rows)), {})[name] = torch.stack(rows)
        reduced: Vectors = {}
        for (_, clients), matrices in by_senders.items():
            senders = np.array(self.senders.get(next(iter(matrices)), ()))
            reduced |= self.reduce(Uploads(matrices, clients, state, senders))
        return reduced


class Reducer(ABC):
    """A rule for combining uploads. Unless it overrides `start`, it holds them all until the round ends."""

    weighted = False
    """Whether it honours the clients' weights. A robust rule does not, since a client could lie about its weight."""

    @property
    def name(self) -> str:
        """Its name in error messages."""
        return type(self).__name__

    def does(self) -> Iterable[Does]:
        """What it does beyond being no weighted mean."""
        return ()

    def rules_out(self) -> Iterable[RulesOut]:
        """What it cannot work with, beyond what no robust rule can."""
        return ()

    def check(self, cohort: int, buckets: int | None = None) -> None:  # noqa: B027
        """Refuse a cohort that is too small. With bucketing, `reduce` will get only `buckets` rows.

        A single round may still bring fewer uploads than planned, so `reduce` must work with any number from 1.
        """

    def start(self) -> Reduction:
        """An empty reduction, for one round."""
        return Collection(self.reduce)

    @abstractmethod
    def reduce(self, uploads: Uploads) -> Vectors:
        """One vector for each upload, with an equal say for each row."""


@dataclass(frozen=True)
class Mean(Reducer):
    """The weighted mean. It streams, unless a mixing rule comes before it."""

    weighted = True

    def start(self) -> Reduction:
        return RunningMean()

    def reduce(self, uploads: Uploads) -> Vectors:
        return {name: rows.mean(0) for name, rows in uploads.items()}


class Aggregation(Part):
    """The config's aggregator and weighting, and the uploads that will count only in the next round.

    Attributes:
        chosen: The config's `weighting`: "examples", "uniform" or "processed". If None, `default_weighting` applies.
        late: The reduction that the next round begins with.
    """

    name = "aggregation"

    def __init__(
        self, reducer: Reducer, chosen: str | None, federation: Federation, seed: int, device: torch.device
    ) -> None:
        self.reducer = reducer
        self.chosen = chosen
        self.federation = federation
        self.seed = seed
        self.device = device
        self.default_weighting = "examples"
        self.late = reducer.start()
        self.needs_whole_cohort = not isinstance(self.late, RunningMean)
        self.memory: Vectors = {}

    def does(self) -> Iterator[Does]:
        yield from self.reducer.does()
        if not self.reducer.weighted:
            yield Does(Fact.ROBUST, f"{self.reducer.name} is no weighted mean", "use aggregator=mean with mixing=none")
        if self.chosen:
            facts = Fact.WEIGHTING
            if self.chosen != "uniform":
                facts |= Fact.UNEQUAL_WEIGHTS
            if self.chosen == "processed":
                facts |= Fact.CHANGING_WEIGHTS
            yield Does(facts, f"weighting={self.chosen} is set", "remove weighting")

    def rules_out(self) -> Iterator[RulesOut]:
        yield from self.reducer.rules_out()
        if not self.reducer.weighted:
            name = self.reducer.name
            fix = "use aggregator=mean with mixing=none"
            yield RulesOut(
                Fact.UNEQUAL_WEIGHTS | Fact.OWN_WEIGHTS_IN_MEAN, f"{name} gives every client the same say", fix
            )
            yield RulesOut(Fact.DIVIDES_COHORT, f"{name} needs the whole cohort to outvote the faulty", fix)
            yield RulesOut(Fact.BYPASSES_AGGREGATOR, f"{name} protects only what passes through it", fix)

    def weights(self, ids: np.ndarray, samples: np.ndarray | None = None) -> np.ndarray:
        """The weights in the mean of these clients, which have processed so many samples."""
        weighting = self.chosen or self.default_weighting
        if weighting == "processed" and samples is not None:
            return samples
        return np.ones(len(ids)) if weighting == "uniform" else self.federation.train.sizes[ids]

    @cached_property
    def population_weight(self) -> float:
        """The weight of all clients together."""
        return float(self.weights(self.federation.trainable).sum())

    def start(self, is_first: bool) -> Reduction:
        """An exchange's reduction. The first of a round begins with the uploads that were late in the last."""
        if not is_first:
            return self.reducer.start()
        reduction = self.late
        self.late = self.reducer.start()
        return reduction

    def result(self, reduction: Reduction, exchange: ExchangeRecord, number: int) -> dict[str, Aggregate]:
        """Every declared upload, or each of its slots, after the reducer. `number` counts the earlier exchanges."""
        declared = exchange.declared
        names = {each: declared.message_names(each) for each in declared.uploads}
        exact = frozenset(name for each in declared.uploads.values() if each.exact for name in names[each.name])
        key = randomness.key(self.seed, "reducer", exchange.round, *randomness.repetition(number))
        means = reduction.result(ReducerState(key, self.memory, exact, exchange.client_state))
        dtype = declared.shared.layout.weights.dtype
        aggregates = {}
        for upload in declared.uploads.values():
            for name in names[upload.name]:
                size = sum(declared.sizes[upload.name])
                mean = means[name] if name in means else torch.zeros(size, dtype=dtype, device=self.device)
                log_weight = reduction.log_totals.get(name, -math.inf)
                weight = math.exp(min(log_weight, 700))  # an algorithm's own weights may have any size
                value = mean * weight if upload.reduce == "sum" else mean
                aggregates[name] = Aggregate(upload, mean, weight, value, name in means)
        return aggregates

    def state(self) -> dict[str, Any]:
        return {
            "late": dict(self.late.held),
            "late_log_weights": dict(self.late.log_totals),
            "late_senders": dict(self.late.senders),
            "memory": dict(self.memory),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.late.held = moved(dict(state["late"]), self.device)
        self.late.log_totals = dict(state["late_log_weights"])
        self.late.senders = dict(state["late_senders"])
        self.memory = moved(dict(state["memory"]), self.device)
