"""The simulated time of a run: when an exchange ends, and whose uploads have arrived by then."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.part import Block, ExchangeRecord, Part, RoundRecord
from fl_experiments.parts.timing.system import Fleet


class _Timed(NamedTuple):
    """A block, the seconds until each of its jobs ends, and whether each one's upload arrives."""

    block: Block
    seconds: np.ndarray
    arrives: np.ndarray


class Clock(Part):
    """An exchange lasts until its last job has ended or, with over-selection, until `wanted` uploads have arrived.

    Attributes:
        now: The seconds since the start of the run. Without `wanted`, a queue times the jobs and sets this.
    """

    name = "clock"

    def __init__(self, fleet: Fleet, wanted: int | None, counts_lengths: bool) -> None:
        """`counts_lengths` says that a job's work is counted in tokens or frames."""
        self.fleet = fleet
        self.wanted = wanted
        self.counts_lengths = counts_lengths
        self.needs_whole_cohort = bool(fleet.system.over_selection)
        self.now = 0.0
        self.has_arrivals = False

    def does(self) -> Iterator[Does]:
        system = self.fleet.system
        if system.over_selection:
            facts = Fact.OVER_SELECTION | Fact.DROPS_THE_SLOW
            yield Does(facts, "system.over_selection takes the fastest clients", "remove system.over_selection")
        if system.deadline:
            facts = Fact.DEADLINE | Fact.DROPS_THE_SLOW
            yield Does(facts, "system.deadline drops the slow clients", "remove system.deadline")
        if self.wanted is None:
            yield Does(Fact.DROPS_THE_SLOW, "the fast clients come first", "use a synchronous algorithm")
        if not self.fleet.is_always_online:
            yield Does(Fact.OFFLINE, "some clients are offline at times", "set every availability to 1")
        if self.counts_lengths:
            yield Does(Fact.READS_ROWS, "simulated time would give the rows' lengths away", "remove system")

    def rules_out(self) -> Iterator[RulesOut]:
        if self.fleet.system.over_selection:
            why = "system.over_selection ends a round with its first uploads"
            yield RulesOut(Fact.SEVERAL_EXCHANGES | Fact.OWN_COHORT, why, "remove system.over_selection")

    def online(self) -> np.ndarray:
        """The clients that can start now. If nobody can, the server waits."""
        self.now = self.fleet.first_online(self.now)
        return self.fleet.online(self.now)

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterable[Block]:
        return blocks if self.wanted is None else self._with_arrivals(blocks, self.wanted, exchange)

    def _with_arrivals(self, blocks: Iterable[Block], wanted: int, exchange: ExchangeRecord) -> Iterator[Block]:
        timed: Iterable[_Timed] = map(self._timed, blocks)
        if self.fleet.system.over_selection:  # the whole cohort is held, since any client may be among the first
            timed = _first_arrivals([*timed], wanted)
        for block, seconds, arrives in timed:
            exchange.counts.seconds = max(exchange.counts.seconds, float(seconds.max()))
            block.counts &= arrives
            yield block

    def _timed(self, block: Block) -> _Timed:
        clients = block.clients
        bytes_down = block.bytes_down + block.further_bytes + block.bytes_in_steps
        if block.receivers is not None:  # along a graph, a client gets as much as it sends
            bytes_down = bytes_down + block.bytes_up
        samples = block.samples
        if block.cut:  # under split learning, a client computes only its share of the model
            samples = samples * block.cut.client_share
        seconds, arrives = self.fleet.jobs(clients.ids, clients.keys, samples, block.bytes_up, bytes_down)
        return _Timed(block, seconds, arrives)

    def backhaul_seconds(self, size: int) -> float:
        """How long so many bytes take between an edge server and the cloud."""
        system = self.fleet.system
        return size / (system.backhaul_bandwidth or system.bandwidth)

    def finish(self, round: RoundRecord) -> None:
        self.now += round.seconds
        self.has_arrivals |= round.uploads > 0
        round.metrics["simulated/seconds"] = self.now

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[ids] for name, values in vars(self.fleet.profiles).items()}

    def remarks(self) -> dict[str, Any]:
        if self.has_arrivals or not self.now:
            return {}
        return {"inactive": "No upload ever counted: all were late, lost or dropped. See system.deadline."}

    def state(self) -> dict[str, Any]:
        return {"now": self.now, "has_arrivals": self.has_arrivals}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.now = state["now"]
        self.has_arrivals = state["has_arrivals"]


def _first_arrivals(timed: list[_Timed], wanted: int) -> list[_Timed]:
    """All jobs end with the arrival that completes the round. The clients' random keys break ties."""
    arrivals = sorted(
        (second, key)
        for block, seconds, arrives in timed
        for second, key in zip(seconds[arrives], block.clients.keys[arrives], strict=True)
    )
    if len(arrivals) < wanted:
        return timed
    end, _ = arrivals[wanted - 1]
    first = np.array([key for _, key in arrivals[:wanted]])
    return [_Timed(block, seconds.clip(max=end), np.isin(block.clients.keys, first)) for block, seconds, _ in timed]
