"""A block of clients after its local training, on its way to the server."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fl_experiments.algorithms import Clients, FedAvg, ServerState, Trained
from fl_experiments.core import randomness
from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Plan
from fl_experiments.core.requests import Fit, Score
from fl_experiments.core.trees import join
from fl_experiments.rounds.dp_sgd.sealing import SealedRows, unmarked


@dataclass(frozen=True, eq=False)
class TrainedBlock:
    """What `FedAvg.train` was given and what it returned. Each array has an entry for each client."""

    clients: Clients
    start: ServerState
    """What the clients downloaded. Where those are several versions, it has a leading client axis."""
    trained: Trained
    samples: np.ndarray
    """What each client processed in all of its fits, also in those whose result the algorithm did not return."""
    arrived: np.ndarray | None = None
    """Under simulated time, whose upload reached the server in time."""


def train_block(
    algorithm: FedAvg, clients: Clients, server: ServerState, seed: int, plan: Plan | None = None
) -> TrainedBlock:
    """Let the algorithm train the clients, and count their work.

    `seed` is for torch's generator, from which a user's algorithm may draw, and which no checkpoint holds.
    `plan` is the clients' own, if it is known already.
    """
    meter, is_private = _Meter(clients), isinstance(clients.rows, SealedRows)
    clients = replace(clients, engine=meter)
    if plan is not None:
        vars(clients)["plan"] = plan  # where the cached property keeps it
    randomness.seed_torch(seed, clients.context.device)
    trained = algorithm.train(clients, server)
    return TrainedBlock(clients, server, unmarked(trained) if is_private else trained, meter.samples)


def joined(blocks: Sequence[TrainedBlock]) -> list[TrainedBlock]:
    """One block for all whose results have the same parts, so that they pass through the pipeline at once."""
    alike: dict[Hashable, list[TrainedBlock]] = {}
    for block in blocks:
        parts = tuple(tuple(each) if isinstance(each, dict) else each is None for each in vars(block.trained).values())
        factors = tuple(block.trained.accumulates.values())  # one for a whole block, and it may follow the rate
        alike.setdefault((parts, factors), []).append(block)
    return [_as_one(group) if len(group) > 1 else group[0] for group in alike.values()]


def _as_one(blocks: Sequence[TrainedBlock]) -> TrainedBlock:
    arrays = join([{name: getattr(each.clients, name) for name in ("ids", "keys", "effort")} for each in blocks])
    start = join([each.start.for_clients(len(each.clients)) for each in blocks])
    return TrainedBlock(
        replace(blocks[0].clients, **arrays),
        ServerState(start.weights, start.buffers),
        join([each.trained for each in blocks]),
        np.concatenate([each.samples for each in blocks]),
    )


class _Meter:
    """An engine that passes requests on, and adds up the samples of its fits."""

    def __init__(self, clients: Clients) -> None:
        self.engine, self.name, self.block = clients.engine, clients.engine.name, clients.engine.block
        self.ids, self.client_of_row, self.samples = clients.ids, clients.federation.client, np.zeros(len(clients))

    def fit(self, request: Fit) -> Trained:
        trained = self.engine.fit(request)
        if len(request) == len(self.ids):
            self.samples += trained.samples
        else:  # the algorithm has taken some clients apart, and their rows say which
            owners = self.client_of_row[request.plan.first_batches()[:, 0]]
            self.samples += (self.ids[:, None] == owners) @ trained.samples[request.plan.steps > 0]
        return trained

    def score(self, request: Score) -> Columns:
        return self.engine.score(request)
