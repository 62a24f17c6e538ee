"""When a synchronous round ends, and whose uploads have arrived by then."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from fl_experiments.rounds.blocks import TrainedBlock
from fl_experiments.rounds.tally import RoundTally
from fl_experiments.rounds.timing.system import Fleet


def with_arrivals(
    blocks: Iterable[TrainedBlock],
    fleet: Fleet,
    wanted: int,
    bytes_up: Callable[[TrainedBlock], np.ndarray],
    bytes_down: int,
    tally: RoundTally,
) -> Iterator[TrainedBlock]:
    """The blocks with their arrivals marked. The round's length goes into the tally.

    A round lasts until its last job has ended or, with over-selection, until `wanted` uploads have arrived.
    """
    timed: Iterable[tuple[TrainedBlock, np.ndarray, np.ndarray]] = (
        (block, *fleet.jobs(block.clients.ids, block.clients.keys, block.samples, bytes_up(block), bytes_down))
        for block in blocks
    )
    if fleet.system.over_selection:
        timed = _first_arrivals([*timed], wanted)  # the whole cohort is held, since any client may be among the first
    for block, seconds, arrives in timed:
        tally.seconds = max(tally.seconds, float(seconds.max()))
        yield replace(block, arrived=arrives)


def _first_arrivals(
    timed: list[tuple[TrainedBlock, np.ndarray, np.ndarray]], wanted: int
) -> list[tuple[TrainedBlock, np.ndarray, np.ndarray]]:
    """All jobs end with the arrival that completes the round. The clients' random keys break ties."""
    arrivals = sorted(
        (second, key)
        for block, seconds, arrives in timed
        for second, key in zip(seconds[arrives], block.clients.keys[arrives], strict=True)
    )
    if len(arrivals) < wanted:
        return timed
    end, first = arrivals[wanted - 1][0], np.array([key for _, key in arrivals[:wanted]])
    return [(block, seconds.clip(max=end), np.isin(block.clients.keys, first)) for block, seconds, _ in timed]
