"""The federated trainer. A round is the algorithm's `run_round`, and then each part's `finish`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fl_experiments.algorithms import Architecture, Clients, Model, ServerState
from fl_experiments.core import randomness
from fl_experiments.core.clock import clock
from fl_experiments.core.requests import moved
from fl_experiments.errors import Diverged, InputError
from fl_experiments.parts.part import Metrics, RoundRecord
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.assembly import RoundSettings, assemble
from fl_experiments.rounds.evaluation import Evaluation
from fl_experiments.rounds.exchange import BATCHES
from fl_experiments.rounds.method import Method, has_global_model
from fl_experiments.rounds.rehearsal import FederatedRehearsal
from fl_experiments.rounds.server import RoundServer
from fl_experiments.rounds.trainer import Setup, Trainer


class Federated(Trainer):
    """Holds the server's state and the parts. One of those is a barrier, or for asynchronous training a queue."""

    def __init__(self, setup: Setup, settings: RoundSettings) -> None:
        context = setup.context
        self.algorithm = settings.algorithm
        method = Method(self.algorithm, context, setup.federation)
        for other in setup.architectures[1:]:
            self.algorithm.check(other.context, setup.federation)
        self.held = self._initial_state(setup)
        """The server's state between rounds."""
        method.model_count = None if self.held.models is None else len(self.held.models.weights)
        super().__init__(setup, self.held)
        self.has_global_model = has_global_model(self.algorithm, context.layout)
        self.selects_personal = method.traits.personal or not self.has_global_model
        self.personal = self.selects_personal or method.traits.own_models or len(setup.architectures) > 1
        setup.schedule.bind(context.optimizer.rate, setup.horizon)

        self.assembly = assemble(setup, settings, method, self.held, self._planned)
        self.optimizer = self.assembly.server_step.optimizer
        self.rehearsal = FederatedRehearsal(self, self.assembly, self.held)
        self.parts = self.assembly.parts
        if method.has_own_round:
            self.rehearsal.check_own_round()
        self.prepare(self.rehearsal)

    def _initial_state(self, setup: Setup) -> ServerState:
        context = setup.context
        model = context.layout.read()
        others = {each.name: each.context.layout.read() for each in setup.architectures[1:]}
        randomness.seed_torch(randomness.key(setup.seed, "server", 0), context.device)
        state = self.algorithm.initial_state(ServerState(model.weights, model.buffers, others=others), context)
        context.layout.write(model)
        return state

    def _planned(self, ids: np.ndarray, keys: np.ndarray, effort: np.ndarray | None) -> Clients:
        return self.clients(ids, BATCHES, 1, keys=keys, effort=effort)

    @property
    def model(self) -> Model:
        return self.held

    @model.setter
    def model(self, model: Model) -> None:
        self.held = self.held.with_model(model)

    def server_state(self, round: int) -> ServerState:
        """The server's state as an algorithm gets it in this round."""
        return replace(self.held, round=round)

    def advance(self, round: int) -> Metrics:
        began = clock()
        assembly = self.assembly
        self.rate = self.rates(round)[0]
        assembly.server_step.begin(round)
        server = RoundServer(self, assembly, self.server_state(round))
        record = server.record
        record.state = self._settled(server.run(), round)
        record.metrics = self._metrics_of(record) | record.metrics
        if batches := record.counts.totals[BATCHES]:
            record.metrics["time/train_ms_per_batch"] = 1000 * (clock() - began) / batches
        metrics = self.finish(record)
        self.held = record.state
        return metrics | {"time/train_seconds": clock() - began}

    def _settled(self, state: ServerState, round: int) -> ServerState:
        """The state exactly as a checkpoint will hold it. Raises Diverged."""
        if self.assembly.method.has_own_round:
            state = self._in_stored_types(state)
        if not all(model.is_finite() for model in (state.models or state, *state.others.values())):
            raise Diverged(f"Round {round}: the global model is not finite after the server's step.")
        return state

    def _in_stored_types(self, state: ServerState) -> ServerState:
        """An algorithm's own round may give models of any type, and by mistake of another shape."""
        for architecture in self.setup.architectures:
            model = architecture.model_in(state)
            layout = architecture.context.layout
            if model.weights.shape != (layout.weights.size,) or model.buffers.shape != (layout.buffers.size,):
                raise InputError(
                    f"run_round gave weights of the shape {list(model.weights.shape)} and buffers of the shape "
                    f"{list(model.buffers.shape)}. Give one model, such as trained.at(0)."
                )
            model = Model(model.weights.detach().to(layout.weights.dtype), layout.buffers.rounded(model.buffers))
            state = state.with_model(model, architecture.name)
        return state

    def _metrics_of(self, round: RoundRecord) -> Metrics:
        senders = round.counts.senders
        is_one_exchange = len(round.exchanges) == 1 or not senders
        metrics = round.counts.metrics() | {
            "train/rate": self.rate,
            "train/clients": round.uploads if is_one_exchange else len(np.unique(np.concatenate(senders))),
            "train/clients_dropped": sum(each.ended for each in round.exchanges) - round.uploads,
        }
        if self.rehearsal.steps:
            metrics["train/server_rate"] = self.assembly.server_step.rate
        return metrics

    def evaluate(self, round: int) -> Evaluation:
        scores = super().evaluate(round)
        state = self.server_state(round)
        if self.has_global_model:
            for other in self.setup.architectures[1:]:
                scores |= self.evaluator.score_global(other.model_in(state), other)
        if self.personal:
            scores |= self.evaluator.score_each(
                "personal",
                lambda ids, architecture: self.algorithm.personal(self.scored_clients(ids, round, architecture), state),
                self.setup.architectures,
            )
        return scores

    def scored_clients(self, ids: np.ndarray, round: int, architecture: Architecture | None = None) -> Clients:
        """The clients as an algorithm's `personal` gets them. `load_model` makes the same from a checkpoint."""
        architecture = architecture or self.setup.architectures[0]
        optimizer = self.context.optimizer  # its rate is 0 where a schedule owns the rate
        return self.clients(
            ids,
            "scoring",
            round,
            optimizer.rate or self.rate,
            optimizer.weight_decay,
            architecture=architecture,
            buffers=architecture.model_in(self.held).buffers,
            sampling_rate=0.0,
        )

    def remarks(self) -> dict[str, Any]:
        timing = self.assembly.timing
        rehearsal = self.rehearsal
        cohort = len(self.setup.federation.trainable) if rehearsal.takes_everyone else timing.uploads_per_round
        return super().remarks() | {"uploads_per_round": round(cohort * (rehearsal.cohort_shares or 1))}

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "server_memory": dict(self.held.memory),
            "server_models": self.held.models and vars(self.held.models),
            "server_others": {name: vars(model) for name, model in self.held.others.items()},
            "schedule": self.setup.schedule.state(),
            "client_state": self.client_state.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.setup.schedule.restore(state["schedule"])

    def rewind(self, state: Mapping[str, Any]) -> None:
        super().rewind(state)
        self.held = restored_state(self.held, state)
        self.client_state = ClientState(self.setup.client_state_bytes)
        self.client_state.restore(state["client_state"])


def restored_state(model: Model, saved: Mapping[str, Any], round: int = 0) -> ServerState:
    """The server's state in a trainer's part of a checkpoint, around its global model."""
    names = "server_memory", "server_models", "server_others"
    memory, models, others = (moved(saved[name], model.weights.device) for name in names)
    return ServerState(
        model.weights,
        model.buffers,
        round,
        memory,
        Model(**models) if models else None,
        {name: Model(**each) for name, each in others.items()},
    )
