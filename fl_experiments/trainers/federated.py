"""The federated round: draw a cohort, train it block by block, reduce, step the server, replay."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.aggregation.pipeline import BUFFERS, Pipeline, Sent
from fl_experiments.aggregation.reducers import UPDATE
from fl_experiments.algorithms import Clients, Model, ServerState, Trained
from fl_experiments.core import randomness
from fl_experiments.core.factors import norms
from fl_experiments.core.requests import LOSS, moved, select
from fl_experiments.data.federation import Role
from fl_experiments.engines.distributed import from_all, ranks
from fl_experiments.engines.loop.engine import ModuleLearner
from fl_experiments.engines.packing import clock
from fl_experiments.errors import Diverged
from fl_experiments.optim.scheduled import ServerOptimizer
from fl_experiments.optim.schedules import Schedule
from fl_experiments.trainers import cohort
from fl_experiments.trainers.evaluation import Evaluation
from fl_experiments.trainers.pooled import Pooled
from fl_experiments.trainers.rules import RoundSettings, Sampler
from fl_experiments.trainers.tally import RoundTally, with_gradient_statistics
from fl_experiments.trainers.trainer import Metrics, Setup, Trainer


class Federated(Trainer):
    optimizer: ServerOptimizer

    def __init__(self, setup: Setup, rules: RoundSettings) -> None:
        super().__init__(setup)
        context, federation = setup.context, setup.federation
        self.rules, self.algorithm, self.personal = rules, rules.algorithm, rules.algorithm.traits.personal
        kept = self.algorithm.kept_by_clients(context.layout)
        self.weights, self.buffers = Sent(context.layout.weights, kept), Sent(context.layout.buffers, kept)
        rules.check(setup, self.weights, self.buffers)
        rules.token_privacy.bind(context, federation)
        self.cohort_size = min(rules.clients_per_round, len(federation.trainable))
        self.population_weight = self._weights(federation.trainable, None).sum()

        setup.schedule.bind(context.optimizer.rate, setup.horizon)
        rules.server_schedule.bind(rules.server_optimizer.rate, setup.horizon)
        self.optimizer = ServerOptimizer(
            rules.server_optimizer, rules.server_schedule, self.weights.of(self.model.weights)
        )
        faulty = rules.faults.choose(federation, setup.seed)
        self.training_rows = rules.faults.training_rows(federation, faulty)
        self.pipeline = Pipeline(
            self.weights, self.memory, setup.seed, rules.reducer, rules.compression, rules.privacy, rules.faults, faulty
        )
        held = np.flatnonzero(federation.role == Role.SERVER)
        self.replay = rules.replay and Pooled(
            ModuleLearner(context), federation.rows, held, rules.replay, setup.horizon
        )
        self.server_memory: Mapping[str, Tensor] = {}
        self.bytes = {"bytes/up": 0, "bytes/down": 0}
        self.visits: Counter[int] = Counter()
        if rules.privacy and rules.privacy.central:
            rules.privacy.calibrate(self.cohort_size / len(federation.trainable), setup.horizon)
        elif rules.privacy:  # cohorts are keyed, so the most frequent participant is known in advance
            coming = Counter(
                client for round in range(1, setup.horizon + 1) for client in self._cohort(round)[0].tolist()
            )
            rules.privacy.calibrate(1.0, max(coming.values(), default=0))

    def advance(self, round: int) -> Metrics:
        rules, schedule, began = self.rules, self.setup.schedule, clock()
        self.rate, decay = schedule.rate(round), schedule.weight_decay(round)
        decay = self.context.optimizer.weight_decay if decay is None else decay
        server, (ids, effort) = self._server(round), self._cohort(round)
        drawn = len(ids)
        if effort is not None and not rules.stragglers.keep:
            ids, effort = ids[effort == 1], None
        self.pipeline.begin(round)
        tally, weight, steps = RoundTally(), 0.0, 0
        for block in cohort.blocks(len(ids), self.setup.engine.block):
            own_effort = None if effort is None else effort[block]
            clients = self.clients(ids[block], "batches", round, self.rate, decay, self.training_rows, own_effort)
            self._seed_torch("clients", round, block.start)
            weight += self._receive(clients, server, self.algorithm.train(clients, server), tally)
            steps += clients.plan.steps.sum() if self.setup.federation.spec.target == "tokens" else 0

        share = self.cohort_size if rules.central_privacy else weight
        metrics = tally.metrics() | self._step_server(server, share / self.population_weight)
        metrics |= {"train/rate": self.rate, "train/clients": self.pipeline.clients}
        metrics["train/clients_dropped"] = drawn - self.pipeline.clients
        self.bytes["bytes/up"] += self.pipeline.bytes + self.pipeline.clients * self.buffers.bytes
        self.bytes["bytes/down"] += drawn * (self.algorithm.traits.downloads * self.weights.bytes + self.buffers.bytes)
        if steps:
            metrics["time/train_ms_per_batch"] = 1000 * (clock() - began) / int(steps)
        if self.setup.sampling:
            metrics["train/sampling_rate"] = self.setup.sampling.rate(round)
        return metrics | self.bytes | self._privacy_spent(round, ids) | self._replay(round)

    def _seed_torch(self, *purpose: int | str) -> None:
        """An algorithm of the user's may draw from torch's generator, which no checkpoint holds."""
        randomness.seed_torch(randomness.key(self.setup.seed, *purpose), self.context.device)

    def _server(self, round: int) -> ServerState:
        return ServerState(self.model.weights, self.model.buffers, round, self.server_memory)

    def _cohort(self, round: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The round's clients, the largest first so that blocks are even, and their efforts if some straggle."""
        rules, federation, parts = self.rules, self.setup.federation, (self.setup.seed, "cohort", round)
        sampler: Sampler
        if rules.privacy and rules.privacy.central:  # the sample is part of the secret
            sampler, rng = cohort.poisson, rules.privacy.generator(*parts)
        else:
            sampler, rng = rules.sampler, randomness.generator(*parts)
        ids = np.sort(sampler(federation.trainable, self.cohort_size, round, rng))
        effort = rules.stragglers.effort(len(ids), rng, rules.central_privacy) if rules.stragglers.fraction else None
        order = np.argsort(-federation.train.sizes[ids], kind="stable")
        return ids[order], None if effort is None else effort[order]

    def _weights(self, ids: np.ndarray, samples: np.ndarray | None) -> np.ndarray:
        weighting = self.rules.actual_weighting
        if weighting == "processed" and samples is not None:
            return samples
        return np.ones(len(ids)) if weighting == "uniform" else self.setup.federation.train.sizes[ids]

    def _receive(self, clients: Clients, server: ServerState, trained: Trained, tally: RoundTally) -> float:
        """Pass a block's uploads on, and give the weight of those that count."""
        ids, keys = clients.ids, clients.keys
        update: Any = (
            trained.update_from(server.weights) if self.pipeline.only_sums else server.weights - trained.weights
        )
        drift = norms(self.weights.of(update))
        checks = drift + trained.shares[LOSS][:, 0]
        for values in (trained.buffers, *trained.uploads.values(), *trained.memory.values()):
            checks = checks + values.sum(1) if values.shape[1] else checks
        finite = np.isfinite(checks.cpu().numpy())
        counts = np.ones(len(ids), bool) if trained.dropped is None else ~trained.dropped
        if not finite[counts].all() and not self.rules.drop_non_finite:
            name = self.setup.federation.names[ids[counts & ~finite][0]]
            raise Diverged(f"Round {server.round}: the update of client {name} is not finite.")
        counts &= finite
        if self.rules.token_privacy:
            counts &= ~self.rules.token_privacy.exposed(clients, server, trained, tally)
        if not counts.all():
            if not len(counted := np.flatnonzero(counts)):
                return 0.0
            ids, keys, trained = ids[counted], keys[counted], select(trained, counted)
            update, drift = server.weights - trained.weights, drift[counted]

        tally.add(with_gradient_statistics(trained).shares, trained.samples)
        tally.count("train/drift", float(drift.sum()), len(ids) * bool(self.weights.sizes))
        for name, values in trained.memory.items():
            self.memory.store(name, ids, values)
        uploads = {UPDATE: update, **trained.uploads}
        if self.buffers.sizes:
            uploads[BUFFERS] = self.buffers.of(trained.buffers)
        weights = self._weights(ids, trained.samples)
        self.pipeline.add(ids, keys, trained, uploads, weights)
        return float(weights.sum())

    def _step_server(self, server: ServerState, share: float) -> Metrics:
        rate, decay = self.optimizer.begin(server.round)
        names, sent = self.algorithm.traits.uploads, self.weights.of(server.weights)
        means = self.pipeline.finish(self.cohort_size, names, server.weights)
        if not means or not self.weights.sizes:
            return {"train/server_rate": rate}
        buffers = server.buffers
        if BUFFERS in means:
            buffers = self.context.layout.buffers.rounded(self.buffers.into(buffers, means.pop(BUFFERS)))
        means |= {name: torch.zeros_like(sent) for name in names if name not in means}
        self._seed_torch("server", server.round)
        gradient, self.server_memory = self.algorithm.combine(server, means, share)
        norm = float(torch.linalg.vector_norm(gradient))
        if self.rules.server_clip_norm and norm > self.rules.server_clip_norm:
            gradient = gradient * (self.rules.server_clip_norm / norm)
        model = Model(self.weights.into(server.weights, self.optimizer.step(sent, gradient, rate, decay)), buffers)
        if not model.is_finite():
            raise Diverged(f"Round {server.round}: the global model is not finite after the server's step.")
        self.model = model
        return {"train/server_rate": rate, "train/update_norm": norm}

    def _privacy_spent(self, round: int, ids: np.ndarray) -> Metrics:
        if (privacy := self.rules.privacy) is None:
            return {}
        if not privacy.central:
            self.visits.update(ids.tolist())
        metrics = {"privacy/epsilon": privacy.spent(round if privacy.central else max(self.visits.values(), default=0))}
        return metrics | (
            {"privacy/clipped": self.pipeline.clipped / self.pipeline.clients} if self.pipeline.clients else {}
        )

    def _replay(self, round: int) -> Metrics:
        if not self.replay:
            return {}
        trained = self.replay.train(self.model, randomness.key(self.setup.seed, "replay", round), round)
        if ranks() > 1:  # every rank replays, but a GPU may not repeat itself to the bit
            trained = moved(from_all(moved(trained, "cpu"))[0], self.context.device)
        if not trained.is_finite():
            raise Diverged(f"Round {round}: the global model is not finite after the server's replay.")
        self.model = Model(trained.weights[0], trained.buffers[0])
        return {
            "replay/loss": float(trained.mean()),
            "replay/rate": self.replay.rate,
            "replay/samples": int(trained.samples[0]),
        }

    def evaluate(self, round: int) -> Evaluation:
        found, server = super().evaluate(round), self._server(round)
        if self.personal:
            found |= self.evaluator.each(
                "personal", lambda ids: self.algorithm.personal(self.clients(ids, "scoring", round, 0.0, 0.0), server)
            )
        return found

    def schedules(self) -> list[Schedule]:
        replay = [self.replay.optimizer.schedule] if self.replay else []
        return [self.setup.schedule, self.rules.server_schedule, *replay]

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "schedule": self.setup.schedule.state(),
            "server_memory": dict(self.server_memory),
            "client_memory": self.memory.state(),
            "pipeline": self.pipeline.state(),
            "replay": self.replay and {"optimizer": self.replay.optimizer.state(), "batches": self.replay.batches},
            "bytes": dict(self.bytes),
            "visits": list(self.visits.items()),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.setup.schedule.restore(state["schedule"])
        self.server_memory = moved(state["server_memory"], self.context.device)
        self.memory.restore(state["client_memory"])
        self.pipeline.restore(state["pipeline"])
        if self.replay:
            self.replay.optimizer.restore(state["replay"]["optimizer"])
            self.replay.batches = state["replay"]["batches"]
        self.bytes, self.visits = dict(state["bytes"]), Counter(dict(state["visits"]))
