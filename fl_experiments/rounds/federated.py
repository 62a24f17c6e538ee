"""The federated round, in four stages: select a cohort, train it block by block, aggregate, and apply."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fl_experiments.algorithms import Model, ServerState
from fl_experiments.core import randomness
from fl_experiments.core.clock import clock
from fl_experiments.engines.loop.pieces import RankPart
from fl_experiments.errors import InputError
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.declarations import Declarations
from fl_experiments.parts.pipeline import Pipeline, stages_for
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.accounts import ClientAccounts
from fl_experiments.rounds.across_ranks import blocks_of, clients_at_once, on_all_ranks
from fl_experiments.rounds.blocks import TrainedBlock, train_block
from fl_experiments.rounds.cohort import Attendance, Cohort, blocks
from fl_experiments.rounds.conflicts import refuse_conflicts
from fl_experiments.rounds.dp_sgd.rehearsal import foreseen_histories
from fl_experiments.rounds.evaluation import Evaluation
from fl_experiments.rounds.global_model import has_global_model
from fl_experiments.rounds.memory import within_memory
from fl_experiments.rounds.receiver import Receiver
from fl_experiments.rounds.replay import Replay
from fl_experiments.rounds.server import Server
from fl_experiments.rounds.settings import RoundSettings
from fl_experiments.rounds.tally import RoundTally
from fl_experiments.rounds.timing.barrier import with_arrivals
from fl_experiments.rounds.timing.system import Fleet
from fl_experiments.rounds.trainer import EPSILON, Metrics, Setup, Trainer

Result = TypeVar("Result")


class Federated(Trainer):
    """Synchronous training: a round ends when its whole cohort has trained."""

    def __init__(self, setup: Setup, settings: RoundSettings) -> None:
        context, federation, privacy = setup.context, setup.federation, settings.privacy
        self.settings, self.algorithm = settings, settings.algorithm
        if self.algorithm.traits.class_labels and (federation.spec.target != "class" or federation.spec.sequential):
            raise InputError(f"{settings.algorithm_name} needs images or vectors with one class each. Use algo=fedavg.")
        self.algorithm.check(context, federation)
        self.server = server = Server(setup, settings, context.layout.read())
        super().__init__(setup, server.state)
        self.privacy = privacy or setup.privacy
        self.optimizer = server.optimizer
        self.has_global_model = has_global_model(self.algorithm, context.layout)
        self.personal = self.algorithm.traits.personal or not self.has_global_model
        setup.schedule.bind(context.optimizer.rate, setup.horizon)
        own = self.algorithm.declared_uploads(context)
        declared = Declarations(own, server.weights, server.buffers, not privacy, server.model_count)
        self.fleet = Fleet(settings.system, federation, setup.seed) if settings.system else None
        self.selector = settings.selector(setup)
        refuse_conflicts(settings, setup, declared, self.selector, self.fleet)
        settings.token_privacy.bind(context, federation)

        self.faulty = faulty = settings.faults.choose(federation, setup.seed)
        self.training_rows, attack_sets = settings.faults.poison(federation, faulty, setup.seed, context.task.crop)
        self.evaluator.add(attack_sets)
        stages = stages_for(settings.faults, faulty, settings.compression, privacy, self.client_state, setup.seed)
        collusion = settings.faults.collusion(faulty)
        self.pipeline = Pipeline(
            declared, stages, settings.reducer, settings.compression, privacy, setup.seed, collusion
        )
        self.accounts = ClientAccounts(privacy, server)
        self.receiver = Receiver(settings, federation, self.pipeline, self.client_state, self.accounts)
        self.replay = settings.replay and Replay(setup, settings.replay)
        self.bytes, self.has_acted = {"bytes/up": 0, "bytes/down": 0}, False
        self.has_arrivals = False
        self.seconds = 0.0
        """The simulated time since the start of the run."""
        self.accounts.open(self, self.selector, self.participations)

    @property
    def model(self) -> Model:
        return self.server.state

    @model.setter
    def model(self, model: Model) -> None:
        self.server.state = replace(self.server.state, weights=model.weights, buffers=model.buffers)

    def advance(self, round: int) -> Metrics:
        began = clock()
        self.pipeline.begin(round)
        tally, attendance = self.gather(round)
        metrics = tally.metrics() | self.apply(round, tally)
        self._count_bytes(attendance)

        traffic = self.pipeline.traffic
        metrics |= {"train/rate": self.rate, "train/clients": traffic.clients}
        metrics["train/clients_dropped"] = attendance.ended - traffic.clients
        self.has_acted |= metrics.get(self.algorithm.traits.activity or "", 0) > 0
        self.has_arrivals |= traffic.clients > 0
        if tally.batches:
            metrics["time/train_ms_per_batch"] = 1000 * (clock() - began) / tally.batches
        if self.setup.sampling:
            metrics["train/sampling_rate"] = self.setup.sampling.rate(round)
        if self.fleet:
            metrics["simulated/seconds"] = self.seconds
        if self.dp_sgd:
            metrics[EPSILON] = self.dp_sgd.ledger.settle()
        metrics |= self.bytes | self.accounts.charge(round, attendance.trained, traffic)
        if self.replay:
            self.model, replayed = self.replay.after(round, self.model)
            metrics |= replayed
        return metrics | {"time/train_seconds": clock() - began}

    def gather(self, round: int) -> tuple[RoundTally, Attendance]:
        """The first three stages, which leave the round's uploads in the pipeline."""
        server, cohort = self.sent_state(round), self.select(round)

        def train_and_aggregate(part: RankPart) -> RoundTally:
            tally, trained = RoundTally(self.server.model_count), self.train(cohort, server, part)
            if self.fleet:
                up, down = self.receiver.bytes_sent, self.server.download_bytes()
                trained = with_arrivals(trained, self.fleet, self.selector.size, up, down, tally)
            for block in trained:
                self.receiver.aggregate(round, block, tally)  # stage 3
            return tally

        if self.selector.spare:  # every rank must see every arrival to know the first ones
            tally = train_and_aggregate(RankPart())
        else:
            tally = on_all_ranks(train_and_aggregate, self.pipeline, self.client_state, self.paths)
        self.seconds += tally.seconds
        return tally, Attendance(cohort.ids, cohort.drawn, cohort.drawn, cohort.asked, cohort.passed_over)

    def select(self, round: int) -> Cohort:
        """Stage 1: who takes part. If nobody is online, the server waits."""
        if self.fleet is None:
            return self.selector.draw(round, partial(self.score, round))
        self.seconds = self.fleet.first_online(self.seconds)
        return self.selector.draw(round, partial(self.score, round), self.fleet.online(self.seconds))

    def score(self, round: int, ids: np.ndarray) -> np.ndarray:
        """For a sampler that asks: each client's loss at the model that it would start from."""
        server, losses = self.server_state(round), [np.zeros(0)]
        is_whole = server.models is None and (self.server.weights.index is None or self.algorithm.traits.adapts)
        for block in self.blocks(len(ids)):
            clients = self.clients(ids[block], "survey", round, 0.0, 0.0, self.training_rows)
            model = server if is_whole else self.algorithm.personal(clients, server)
            losses.append(clients.score(model).cpu().numpy())
        return np.concatenate(losses)

    def train(self, cohort: Cohort, server: ServerState, part: RankPart) -> Iterator[TrainedBlock]:
        """Stage 2: the local work of this rank's clients, a block at a time, so that memory stays bounded."""
        round, (rate, decay) = server.round, self.rates(server.round)

        def train(block: np.ndarray) -> TrainedBlock:
            effort = None if cohort.effort is None else cohort.effort[block]
            clients = self.clients(cohort.ids[block], "batches", round, rate, decay, self.training_rows, effort)
            seed = randomness.key(self.setup.seed, "clients", round, block[0])
            return train_block(self.algorithm, clients, server, seed)

        return self.in_memory(blocks_of(part, cohort, self.setup), train)

    def in_memory(self, blocks: Sequence[np.ndarray], train: Callable[[np.ndarray], Result]) -> Iterator[Result]:
        """Train each block, in halves if it does not fit the memory. An attempt that fails costs no privacy."""
        train = self.dp_sgd.ledger.undone_on_error(train) if self.dp_sgd else train
        return within_memory(blocks, self.setup.engine, train)

    def rates(self, round: int) -> tuple[float, float]:
        """The learning rate and the weight decay of the clients that start in this round."""
        self.rate, decay = self.setup.schedule.rate(round), self.setup.schedule.weight_decay(round)
        return self.rate, self.context.optimizer.weight_decay if decay is None else decay

    def apply(self, round: int, tally: RoundTally) -> Metrics:
        """Stage 4: the server's step. Only now does what the clients have stored take effect."""
        central, pipeline = self.settings.central_privacy, self.pipeline
        anything = central or pipeline.has_uploads or (pipeline.traffic.clients and not self.server.weights.sizes)
        means = pipeline.finish(self.selector.size, self.model.weights) if anything else None
        participation = (self.selector.size if central else tally.weight) / self.receiver.population_weight
        metrics = self.server.apply(round, means, participation, tally.votes)
        self.client_state.commit()
        return metrics

    def foreseen_histories(self) -> Collection[History]:
        return foreseen_histories(self)

    def participations(self) -> Counter[int]:
        """The most times that each client trains up to the horizon. Who is online when is not known in advance."""
        if self.fleet and not self.fleet.is_always_online:
            return Counter(dict.fromkeys(self.setup.federation.trainable.tolist(), self.setup.horizon))
        return self.selector.participations(self.setup.horizon)

    def server_state(self, round: int) -> ServerState:
        return self.server.state_in(round)

    def sent_state(self, round: int) -> ServerState:
        """The server's state as the clients of a round receive it."""
        server = self.server_state(round)
        return replace(server, weights=self.algorithm.sent_weights(server))

    def blocks(self, clients: int) -> list[slice]:
        """The blocks in which all ranks together go through so many clients."""
        return blocks(clients, clients_at_once(self.setup.engine))

    def _count_bytes(self, attendance: Attendance) -> None:
        """A client that the sampler asks gets the model, which it keeps if it is chosen, and sends one number."""
        model = self.server.weights.bytes + self.server.buffers.bytes
        self.bytes["bytes/up"] += self.pipeline.traffic.bytes + attendance.asked * self.context.dtype.itemsize
        self.bytes["bytes/down"] += attendance.started * self.server.download_bytes() + attendance.passed_over * model

    def evaluate(self, round: int) -> Evaluation:
        found, server = super().evaluate(round), self.server_state(round)
        if self.personal:
            found |= self.evaluator.score_each(
                "personal", lambda ids: self.algorithm.personal(self.scored_clients(ids, round), server)
            )
        return found

    def rewind(self, state: Mapping[str, Any]) -> None:
        super().rewind(state)
        self.server.restore(state)
        self.client_state = ClientState(self.setup.client_state_bytes)
        self.client_state.restore(state)

    def schedules(self) -> list[Schedule]:
        replay = [self.replay.optimizer.schedule] if self.replay else []
        return [self.setup.schedule, self.settings.server_schedule, *replay]

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        faulty = {"faulty": np.isin(ids, self.faulty)} if len(self.faulty) else {}
        profiles = {name: values[ids] for name, values in vars(self.fleet.profiles).items()} if self.fleet else {}
        return super().by_client(ids) | faulty | profiles

    def remarks(self) -> dict[str, Any]:
        found, activity = super().remarks(), self.algorithm.traits.activity
        if activity and not self.has_acted:
            found["inactive"] = f"{self.settings.algorithm_name}'s own part never acted: {activity} was never above 0."
        if self.seconds and not self.has_arrivals:
            found["inactive"] = "No upload ever counted: all were late, lost or dropped. See system.deadline."
        return found | self.accounts.remarks() | {"uploads_per_round": self.settings.buffer or self.selector.size}

    def state(self) -> dict[str, Any]:
        return (
            super().state()
            | self.server.saved()
            | self.accounts.state()
            | {
                "schedule": self.setup.schedule.state(),
                "client_state": self.client_state.state(),
                "pipeline": self.pipeline.state(),
                "replay": self.replay and self.replay.state(),
                "bytes": dict(self.bytes),
                "has_acted": self.has_acted,
                "has_arrivals": self.has_arrivals,
                "simulated_seconds": self.seconds,
            }
        )

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.setup.schedule.restore(state["schedule"])
        self.server.restore(state)
        self.client_state.restore(state)
        self.pipeline.restore(state["pipeline"])
        if self.replay:
            self.replay.restore(state["replay"])
        self.accounts.restore(state)
        self.bytes, self.seconds = dict(state["bytes"]), state.get("simulated_seconds", 0.0)
        self.has_acted = state.get("has_acted", True)  # format 1 does not say, so nothing is claimed
        self.has_arrivals = state.get("has_arrivals", True)
