"""Asynchronous training: the stages of a round, with an event queue in place of the barrier."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from fl_experiments.algorithms import Asynchronous, Clients, ServerState
from fl_experiments.core.trees import moved
from fl_experiments.engines.packing import Packed, run_together
from fl_experiments.parts.staleness import Discount, StaleUpload
from fl_experiments.rounds.blocks import TrainedBlock, joined, train_block
from fl_experiments.rounds.cohort import Attendance
from fl_experiments.rounds.federated import Federated
from fl_experiments.rounds.settings import RoundSettings
from fl_experiments.rounds.tally import RoundTally
from fl_experiments.rounds.timing.estimate import JobTimer
from fl_experiments.rounds.timing.events import EventQueue, Job
from fl_experiments.rounds.timing.system import Fleet
from fl_experiments.rounds.trainer import Setup


@dataclass(frozen=True, eq=False)
class Version:
    """What the clients that start in one round download."""

    server: ServerState
    rate: float
    weight_decay: float


class Buffered(Federated):
    """A round is one step of the server, after a buffer of uploads has arrived.

    A job is only trained once it has arrived, from the version of the model that it downloaded.
    """

    algorithm: Asynchronous

    def __init__(self, setup: Setup, settings: RoundSettings) -> None:
        super().__init__(setup, settings)
        self.discount = Discount(self.server.weights, self.server.buffers, self.algorithm.mixes_models)
        self.pipeline.server_stages.append(self.discount)
        self.queue = EventQueue(self.selector, self.algorithm.buffer, self.fleet, self._time_jobs)
        self.versions: dict[int, Version] = {}
        """By round. A version is kept as long as a job that started from it is under way."""
        self.timer = self._try_a_job(self.fleet) if self.fleet else None

    def gather(self, round: int) -> tuple[RoundTally, Attendance]:
        server, tally = self.server_state(round), RoundTally()
        self.versions[round] = Version(self.sent_state(round), *self.rates(round))
        jobs, attendance = self.queue.fill_buffer(round, partial(self.score, round))
        self.seconds = self.queue.now

        staleness = round - np.array([job.round for job in jobs])
        tally.count("train/staleness", staleness.sum(), len(jobs))
        weights = np.broadcast_to(self.algorithm.weight(staleness), len(jobs)).tolist()
        self.discount.present = server
        self.discount.uploads = {
            job.key: StaleUpload(weight, self.versions[job.round].server)
            for job, weight in zip(jobs, weights, strict=True)
        }
        for number, turn in enumerate(_turns(jobs)):
            if number:  # a client's second job needs what it stored in its first
                self.client_state.commit()
            positions = [np.arange(len(turn))[block] for block in self.blocks(len(turn))]
            for blocks in self.in_memory(positions, partial(self._train_together, turn)):
                for block in blocks:
                    self.receiver.aggregate(round, block, tally)
        self.versions = {kept: self.versions[kept] for kept in sorted({job.round for job in self.queue.jobs})}
        return tally, attendance

    def participations(self) -> Counter[int]:
        """The order of events needs no result of training, so it can be played through in advance."""
        queue = EventQueue(self.selector, self.algorithm.buffer, self.fleet, self._time_jobs)
        return Counter(job.client for round in range(self.setup.horizon) for job in queue.fill_buffer(round + 1)[0])

    def _train_together(self, turn: Sequence[Job], positions: np.ndarray) -> list[TrainedBlock]:
        """Train a block of jobs as one stack."""
        jobs = [turn[position] for position in positions]
        ids, keys = np.array([job.client for job in jobs]), np.array([job.key for job in jobs], np.uint64)
        everyone = self._clients(ids, keys, np.array([job.effort for job in jobs]))
        is_built_in = type(self.algorithm).train is Asynchronous.train and self.algorithm.client is None
        if is_built_in and not self.setup.sampling:
            blocks = [self._in_one_call(jobs, everyone)]
        else:
            blocks = self._by_version(jobs, everyone)
        if self.timer:
            self.timer.compare(everyone, np.concatenate([block.samples for block in blocks]))
        return joined(blocks)

    def _in_one_call(self, jobs: Sequence[Job], everyone: Clients) -> TrainedBlock:
        """The built-in training takes a model and a rate for each client. That spares a call for each version."""
        versions = [self.versions[job.round] for job in jobs]
        weights = torch.stack([each.server.weights for each in versions])
        buffers = torch.stack([each.server.buffers for each in versions])
        rates: Any = np.array([(each.rate, each.weight_decay) for each in versions]).T
        clients = replace(everyone, buffers=buffers, rate=rates[0], weight_decay=rates[1])
        return train_block(self.algorithm, clients, ServerState(weights, buffers), jobs[0].key >> 1, everyone.plan)

    def _by_version(self, jobs: Sequence[Job], everyone: Clients) -> list[TrainedBlock]:
        """Any other training gets each version's clients as in a synchronous round, and their requests are joined."""
        engine, done = Packed(everyone.engine, signature=None), dict[int, TrainedBlock]()

        def train_version(round: int, own: slice) -> None:
            version = self.versions[round]
            clients = replace(
                everyone,
                ids=everyone.ids[own],
                keys=everyone.keys[own],
                effort=None if everyone.effort is None else everyone.effort[own],
                engine=engine,
                buffers=version.server.buffers,
                rate=version.rate,
                weight_decay=version.weight_decay,
                sampling_rate=self.setup.sampling.rate(round),
            )
            seed = jobs[own.start].key >> 1
            done[round] = train_block(self.algorithm, clients, version.server, seed, everyone.plan.select(own))

        counts = Counter(job.round for job in jobs)  # the jobs of a version stand together
        spans = [slice(*span) for span in pairwise(accumulate(counts.values(), initial=0))]
        run_together([partial(train_version, *each) for each in zip(counts, spans, strict=True)], len(counts))
        return [done[round] for round in counts]

    def _clients(self, ids: np.ndarray, keys: np.ndarray, effort: np.ndarray) -> Clients:
        """The clients of some jobs, as far as that does not depend on the version."""
        clients = self.clients(ids, "batches", 1, 0.0, 0.0, self.training_rows)
        return replace(clients, keys=keys, effort=effort if self.settings.stragglers.fraction else None)

    def _time_jobs(self, ids: np.ndarray, keys: np.ndarray, effort: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Without a system, every job takes equally long."""
        if self.fleet is None or self.timer is None:
            return np.ones(len(ids)), np.ones(len(ids), bool)
        return self.timer(self._clients(ids, keys, effort))

    def _try_a_job(self, fleet: Fleet) -> JobTimer:
        sizes, trainable = self.setup.federation.train.sizes, self.setup.federation.trainable
        largest = trainable[[sizes[trainable].argmax()]]
        clients = replace(self.clients(largest, "trial", 0, self.context.optimizer.rate, 0.0), paths=None)
        trial = train_block(self.algorithm, clients, self.server_state(1), seed=0)
        return JobTimer.from_trial(fleet, trial, int(self.receiver.bytes_sent(trial)[0]), self.server.download_bytes())

    def state(self) -> dict[str, Any]:
        versions = [vars(each) | {"server": vars(each.server)} for each in self.versions.values()]
        return super().state() | {"queue": self.queue.state(), "versions": versions}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.queue.restore(state["queue"])
        self.versions = {
            each["server"]["round"]: Version(**each | {"server": ServerState(**each["server"])})
            for each in moved(state["versions"], self.context.device)
        }


def _turns(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """The jobs in lists in which no client stands twice. A fast client may have several uploads in one buffer.

    Each list is sorted by version, so that the order of the uploads does not depend on the size of a block.
    """
    seen, turns = Counter[int](), dict[int, list[Job]]()
    for job in jobs:
        turns.setdefault(seen[job.client], []).append(job)
        seen[job.client] += 1
    yield from (sorted(turn, key=lambda job: job.round) for turn in turns.values())
