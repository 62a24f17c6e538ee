"""The one protocol of all that a config adds to a round: privacy, faults, compression, staleness, time, bytes, replay.

A trainer holds a list of parts, and calls each hook on all of them in the list's order.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from fl_experiments.algorithms import Clients, Cut, Federation, ServerState, Trained, Upload
from fl_experiments.algorithms.fitting import gradient_statistics
from fl_experiments.algorithms.uploads import with_shares
from fl_experiments.core.loss import LOSS
from fl_experiments.core.requests import GRADIENT_MEAN, GRADIENT_SQUARE
from fl_experiments.data.federation import ScoredSet
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.conflicts import Does, RulesOut
from fl_experiments.parts.messages import Declarations, Encoding, Message
from fl_experiments.records.client_state import ClientState

Metrics = dict[str, float]
UP = "bytes/up"
DOWN = "bytes/down"
BACKHAUL = "bytes/backhaul"


def diagnostics_of(trained: Trained) -> Mapping[str, Tensor]:
    """A result's diagnostics, with each client's gradient statistics in place of the sums that they come from."""
    if GRADIENT_MEAN not in trained.shares:
        return trained.shares
    statistics = gradient_statistics(trained)
    trained = with_shares(trained, {name: each for name, each in trained.shares.items() if name != GRADIENT_SQUARE})
    for name, values in statistics.items():
        trained = trained.reporting(f"gradient/{name}", values)
    return trained.shares


class Counts:
    """What an exchange has measured. Parts count into it, so that all counts add up over ranks and exchanges alike."""

    def __init__(self) -> None:
        self.ratios: dict[str, tuple[float, float]] = {}
        """The numerator and the denominator of each metric."""
        self.totals: Counter[str] = Counter()
        self.seconds = 0.0
        """The simulated length of the longest job."""
        self.senders: list[np.ndarray] = []
        """For each block, the clients whose work counted."""
        self.weights: list[np.ndarray] = []
        """Their weights in the mean."""
        self.votes: Counter[int] = Counter()
        """How many clients trained each of the server's several models."""

    def count(self, name: str, numerator: float, denominator: float) -> None:
        """Add to a metric's numerator and denominator."""
        before = self.ratios.get(name, (0.0, 0.0))
        self.ratios[name] = before[0] + float(numerator), before[1] + float(denominator)

    def add(self, diagnostics: Mapping[str, Tensor], samples: np.ndarray | None = None) -> None:
        """Count a block's diagnostics. With `samples`, the clients' mean losses are weighted by them."""
        for name, sums in diagnostics.items():
            numerator, denominator = sums.cpu().numpy().astype(float).T
            if name == LOSS and samples is not None:
                numerator = numerator / np.where(denominator, denominator, 1) * samples
                denominator = samples * (denominator != 0)
            self.count(name, numerator.sum(), denominator.sum())

    def merge(self, other: "Counts") -> None:
        """Add what another rank or exchange has counted."""
        for name, ratio in other.ratios.items():
            self.count(name, *ratio)
        self.totals.update(other.totals)
        self.seconds = max(self.seconds, other.seconds)
        self.senders += other.senders
        self.weights += other.weights
        self.votes.update(other.votes)

    def metrics(self) -> Metrics:
        """Each metric's value. One whose denominator is 0 is left out."""
        return {name: total / count for name, (total, count) in self.ratios.items() if count}


class Use(Enum):
    """What a block of clients is made for."""

    TRAINING = auto()
    REHEARSAL = auto()
    SURVEY = auto()
    SCORING = auto()


@dataclass(eq=False)
class Block:
    """Some clients after their work. Each array has an entry for each.

    Attributes:
        clients: What the algorithm was given.
        start: What they downloaded. Where that differs among them, it has a leading client axis.
        trained: What the algorithm returned.
        counts: Whose work still counts. A part may strike clients out.
        staleness: The server's steps since each client's download.
        receivers: How many get each client's uploads: the server, or its neighbours.
        bytes_down: What each got from the server. Those along a graph also get as much as they send.
        further_bytes: What each got beyond that.
        cut: Under split learning, what of the model is the clients'.
    """

    clients: Clients
    start: ServerState
    trained: Trained
    counts: np.ndarray
    staleness: np.ndarray | int = 0
    receivers: np.ndarray | None = None
    declared: Declarations | None = None
    bytes_down: int = 0
    further_bytes: np.ndarray | int = 0
    cut: Cut | None = None

    @cached_property
    def samples(self) -> np.ndarray:
        """What each client processed in all of its fits."""
        return self.clients.log.samples_of(self.clients.ids)

    @cached_property
    def bytes_up(self) -> np.ndarray:
        """What each client sends."""
        assert self.declared
        if self.cut:
            return self.cut.front_bytes + self.cut.bytes_up * self.samples.astype(np.int64)
        return self.declared.bytes_of(self.trained) * (1 if self.receivers is None else self.receivers)

    @property
    def bytes_in_steps(self) -> np.ndarray:
        """What each client gets while it trains: the gradients at a cut."""
        return (self.cut.bytes_down if self.cut else 0) * self.samples.astype(np.int64)


@dataclass(eq=False)
class ExchangeRecord:
    """One exchange, as parts see it.

    Attributes:
        round: The present round.
        present: The server's state.
        declared: What the clients upload.
        client_state: What they keep.
        clients: Those that work.
        started: The jobs that began, each with a download of `bytes_down`. Dropped stragglers are among them.
        ended: The jobs that ended, with an upload or without.
        further_bytes: What each of the `clients` got beyond `bytes_down`, and then each that did not work.
    """

    round: int
    present: ServerState
    declared: Declarations
    client_state: ClientState
    clients: np.ndarray
    started: int
    ended: int
    bytes_down: int
    counts: Counts = field(default_factory=Counts)
    further_bytes: np.ndarray | None = None

    @property
    def bytes_before_work(self) -> int:
        """What all jobs that began have downloaded."""
        further = 0 if self.further_bytes is None else int(self.further_bytes.sum())
        return self.started * self.bytes_down + further


@dataclass(frozen=True, eq=False)
class Aggregate:
    """One upload, or one of its slots, after the reducer.

    Attributes:
        mean: The reducer's result, which is 0 if nobody sent it.
        weight: The sum of its senders' weights.
        value: What the algorithm gets: the mean, or for an upload that is summed, the mean times the weight.
    """

    upload: Upload
    mean: Tensor
    weight: float
    value: Tensor
    is_received: bool


@dataclass(eq=False)
class Outcome:
    """What the server has of an exchange: an `Aggregate` for each message's name, and the weight of all senders."""

    aggregates: dict[str, Aggregate]
    weight: float
    is_empty: bool


@dataclass(eq=False)
class RoundRecord:
    """A round after the algorithm's work. A part may add `metrics`, and replace `state`.

    Attributes:
        counts: Those of all its exchanges.
        seconds: Their simulated length.
        uploads: How many times a client's work counted.
        polled: The scores that the sampler asked for.
        polled_not_selected: The clients that it asked but did not draw.
    """

    number: int
    state: ServerState
    metrics: Metrics = field(default_factory=dict)
    exchanges: list[ExchangeRecord] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    seconds: float = 0.0
    uploads: int = 0
    polled: int = 0
    polled_not_selected: int = 0


class Rehearsal(Protocol):
    """A dry run before the first round. It changes nothing, and costs no privacy."""

    federation: Federation
    horizon: int

    def train(self, ids: np.ndarray, see: Callable[[int, Block], None], in_full: bool = False) -> None:
        """Try the first and the last round with these clients, and show each block to `see`, with its round.

        Each fit takes a single step. With `in_full` it takes them all, and only the first round is tried.
        """

    def score(self) -> None:
        """Try what is asked of clients outside of training: a sampler's survey, and their personal models."""

    def participations(self) -> Counter[int]:
        """The most rounds in which each client takes part, up to the horizon."""


class Part:
    """Every hook does nothing until a subclass overrides it."""

    name: ClassVar[str] = ""
    """The key of its state in a checkpoint, if it has one."""
    encoding: Encoding | None = None
    """How it changes the size of an upload that is not exact."""
    needs_whole_cohort = False
    """Whether it must see every client of an exchange, so that the ranks cannot each serve a share."""
    schedules: Sequence[Schedule] = ()
    """Those of its own, which follow the validation score."""
    scored_sets: Mapping[str, ScoredSet] = {}
    """Further rows to score in every evaluation."""

    # Before the run

    def does(self) -> Iterable[Does]:
        """What it does that another part may rule out."""
        return ()

    def rules_out(self) -> Iterable[RulesOut]:
        """What it cannot work with."""
        return ()

    def prepare(self, rehearsal: Rehearsal) -> None:
        """Settle or refuse what only a dry run can show."""

    # In each exchange, in this order

    def equip(self, clients: Clients, use: Use) -> Clients:
        """A block of clients as the algorithm is to get it."""
        return clients

    def collect(self, block: Block) -> None:
        """Take back what `equip` gave, once the block's work has succeeded. Only these two act in a rehearsal too."""

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterable[Block]:
        """Pass the blocks on after their work. It may hold some back, to decide whose work counts."""
        return blocks

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        """At the clients: a block's messages as they are to be sent. Those that it keeps come from `release`."""
        return messages

    def on_arrival(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        """At the server: a block's messages as the reducer is to get them."""
        return messages

    def release(self) -> Iterator[list[Message]]:
        """After the last block: the messages that it has kept. They go on through the parts after it."""
        return iter(())

    def merge(self) -> None:
        """After the ranks have each served a share of the cohort: agree on all that is not in the exchange's counts."""

    def on_reduced(self, outcome: Outcome, exchange: ExchangeRecord) -> None:
        """Change what the algorithm is about to get."""

    # After each round

    def finish(self, round: RoundRecord) -> None:
        """Add its metrics, and do any work of its own."""

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Its columns of clients.csv."""
        return {}

    def remarks(self) -> dict[str, Any]:
        """Its entries for result.json."""
        return {}

    def state(self) -> dict[str, Any]:
        """All that it needs to go on. It must stay valid while training goes on."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
