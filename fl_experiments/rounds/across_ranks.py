"""A round's cohort, divided among the processes of `torchrun`. With one process, nothing here has any effect.

Each rank trains its own clients and takes the mean of their uploads. The ranks then add up those means, and exchange
what their clients have stored. Afterwards each holds what one process would, and takes the server's step itself.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fl_experiments.core.ranks import from_all, is_connected, on_each, rank, ranks
from fl_experiments.core.requests import Engine
from fl_experiments.engines.division import by_work
from fl_experiments.engines.loop.pieces import RankPart
from fl_experiments.parts.pipeline import Pipeline
from fl_experiments.parts.reductions import RunningMean
from fl_experiments.parts.stages import Traffic
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.cohort import Cohort, blocks
from fl_experiments.rounds.tally import RoundTally
from fl_experiments.rounds.trainer import Setup


def clients_at_once(engine: Engine) -> int:
    """The size of a block that all ranks go through together. One may have lowered its own, for lack of memory."""
    return min(from_all(engine.block)) * ranks()


def blocks_of(part: RankPart, cohort: Cohort, setup: Setup) -> list[np.ndarray]:
    """One rank's blocks, as positions in the cohort. The ranks get about equal numbers of rows to train on."""
    mine, work = np.arange(len(cohort.ids)), setup.context.work
    if part.ranks > 1:
        sizes = setup.federation.train.sizes[cohort.ids]
        rows = (
            sizes * (work.epochs or 1) if work.steps is None else work.steps * sizes.clip(max=work.batch_size or np.inf)
        )
        rows = rows.clip(max=work.max_samples or np.inf) * (1 if cohort.effort is None else cohort.effort)
        mine = np.sort(by_work(np.ceil(rows), part.ranks)[part.rank])
    return [mine[block] for block in blocks(len(mine), clients_at_once(setup.engine))]


@dataclass(frozen=True)
class _Report:
    """What a rank tells the others about its part of a round. Its size does not depend on the number of clients."""

    tally: RoundTally
    traffic: Traffic
    paths: list[str]
    has_late: bool
    has_stored: bool


def on_all_ranks(
    train_and_aggregate: Callable[[RankPart], RoundTally], pipeline: Pipeline, state: ClientState, paths: list[str]
) -> RoundTally:
    """Let each rank do its part, and leave the whole cohort's outcome in the pipeline, the state and the paths."""
    if not (is_connected() and pipeline.is_divisible):
        # The pipeline needs every upload. So each rank goes through the whole cohort, and the engine divides.
        return train_and_aggregate(RankPart())
    part, device = RankPart(rank(), ranks()), pipeline.declared.weights.kept.device
    if part.rank:  # the last round's late uploads count once, on rank 0
        pipeline.reduction = RunningMean()

    def report() -> _Report:
        tally = train_and_aggregate(part)
        pipeline.traffic.clipped = int(pipeline.traffic.clipped)
        has_late = bool(pipeline.late.held)
        return _Report(tally, pipeline.traffic, paths, has_late, state.has_pending)

    reports = on_each(report)
    tally, pipeline.traffic = RoundTally(len(reports[0].tally.votes)), Traffic(pipeline.traffic.round)
    for each in reports:
        tally.absorb(each.tally)
        pipeline.traffic.absorb(each.traffic)
    paths[:] = dict.fromkeys(path for each in reports for path in each.paths)

    assert isinstance(pipeline.reduction, RunningMean) and isinstance(pipeline.late, RunningMean)
    pipeline.reduction.join_ranks(device)
    if any(each.has_late for each in reports):
        pipeline.late.join_ranks(device)
    if any(each.has_stored for each in reports):
        state.join_ranks()
    return tally
