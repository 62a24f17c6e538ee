"""The server of one round: it selects, starts exchanges, and steps. `algorithms/server.py` says what each call does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Architecture,
    Clients,
    Cut,
    Model,
    Replies,
    Server,
    ServerState,
    Submodel,
    Topology,
    Upload,
)
from fl_experiments.algorithms.server import ClientWork
from fl_experiments.algorithms.uploads import BUFFERS, UPDATE
from fl_experiments.core import randomness
from fl_experiments.core.requests import code_of, select
from fl_experiments.data.private import private_server_rows
from fl_experiments.engines.blocks import blocks_of
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Does, Fact, Rules, RulesOut
from fl_experiments.parts.messages import Declarations
from fl_experiments.parts.part import BACKHAUL, DOWN, UP, ExchangeRecord, RoundRecord, Use
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.assembly import Assembly
from fl_experiments.rounds.batch_statistics import batch_norms, measured_buffers
from fl_experiments.rounds.cohort import Attendance, Cohort, Download, Version
from fl_experiments.rounds.cutting import cut_after
from fl_experiments.rounds.exchange import BATCHES, Exchange, positions_with
from fl_experiments.rounds.trainer import Trainer


class RoundServer(Server):
    """`record` collects what the round has done, and `used` the names of what the algorithm has asked for."""

    def __init__(self, trainer: Trainer, assembly: Assembly, state: ServerState) -> None:
        self.state = state
        last_round = trainer.setup.horizon if assembly.use is Use.REHEARSAL else trainer.setup.rounds
        self.is_last_round = state.round >= last_round
        self.context = trainer.context
        self.federation = trainer.setup.federation
        self.record = RoundRecord(state.round, state)
        self.used: set[str] = set()
        self.selections: list[Cohort] = []
        self.groups: list[np.ndarray | None] = []
        """For each of the `selections`, the clients that it was drawn among, if not all."""
        self.exchanges: list[Exchange] = []
        self._trainer = trainer
        self._assembly = assembly
        self._method = assembly.method
        self._round = state.round
        self.rate, self._weight_decay = trainer.rates(state.round)
        self._unserved = Attendance()
        """The jobs of the last selection beyond those of its clients, such as dropped stragglers."""
        self._seconds: list[float] | None = None
        """Within `in_parallel` or `in_turn`, the simulated lengths of what the innermost block has done."""
        if self._method.has_own_round:
            self._seed_torch("before exchanges")

    def run(self) -> ServerState:
        """Let the algorithm do its round."""
        state = self._method.algorithm.run_round(self)
        if not isinstance(state, ServerState):
            raise InputError(
                f"{self._method.label}.run_round gave a {type(state).__name__}. "
                "Return server.step(...), or another ServerState."
            )
        return state

    @property
    def architectures(self) -> Sequence[Architecture]:  # type: ignore[override]
        self.used.add("architectures")
        return self._trainer.setup.architectures

    def select(self, everyone: bool = False, among: np.ndarray | None = None) -> np.ndarray:
        if everyone:
            self._does(Fact.OWN_COHORT, "takes every client")
        self.used.add("everyone" if everyone else "sampler")
        timing = self._assembly.timing
        if among is not None:
            self._does(Fact.OWN_COHORT | Fact.DIVIDES_COHORT, "draws a cohort for each group of clients")
            among = np.intersect1d(among, self.federation.trainable)
        cohort = timing.select(self._round, self.survey, everyone, len(self.selections), among)
        self.selections.append(cohort)
        self.groups.append(among)
        self.record.polled += cohort.attendance.polled
        self.record.polled_not_selected += cohort.attendance.polled_not_selected
        self._unserved.started += cohort.attendance.started - len(cohort.ids)
        self._unserved.ended += cohort.attendance.ended - len(cohort.ids)
        self._unserved.idle += cohort.attendance.idle
        return cohort.ids.copy()

    def weights_of(self, clients: np.ndarray) -> np.ndarray:
        self.used.add("weights")
        return self._assembly.aggregation.weights(np.asarray(clients))

    def survey(self, ids: np.ndarray) -> np.ndarray:
        """For a sampler that asks: each client's loss at the model that it would start from."""
        state = self.state
        method = self._method
        is_whole = state.models is None and (method.shared(self.context).weights.index is None or method.traits.adapts)
        losses = np.zeros(len(ids))
        for architecture in self._trainer.setup.architectures:
            members = positions_with(architecture, ids)
            for part in blocks_of(len(members), architecture.engine):
                block = members[part]
                clients = self._trainer.clients(
                    ids[block], "survey", self._round, use=Use.SURVEY, architecture=architecture
                )
                model = architecture.model_in(state) if is_whole else method.algorithm.personal(clients, state)
                losses[block] = clients.score(model).cpu().numpy()
        return losses

    def exchange(
        self,
        cohort: np.ndarray,
        work: ClientWork,
        *,
        start: Model | Tensor | None = None,
        send_model: bool = True,
        send: Mapping[str, Tensor] | None = None,
        send_each: Mapping[str, Tensor] | None = None,
        further_bytes: Callable[[np.ndarray], np.ndarray] | None = None,
        uploads: Sequence[str | Upload] | None = None,
        keep: Literal["mean", "each"] = "mean",
        architecture: Architecture | Sequence[Architecture] | None = None,
        along: Topology | None = None,
        cut: Cut | None = None,
    ) -> Replies:
        if keep not in ("mean", "each"):
            raise InputError(f"exchange(keep={keep!r}) is unknown. Use 'mean' or 'each'.")
        if keep == "each" or along:
            self._does(Fact.SEES_EACH, "needs single uploads")
        if self.exchanges:
            self._does(Fact.SEVERAL_EXCHANGES, "has several exchanges in a round")
        is_chosen = architecture is not None
        architectures = self._architectures(architecture)
        architecture = architectures[0]
        clients = self._cohort(np.asarray(cohort), work)
        declared = self._declared(uploads, architecture)
        if len(architectures) > 1:
            shares_weights = not all(self._method.sends_no_model(each.context) for each in architectures)
            if start is not None or declared.has_whole_models or (is_chosen and shares_weights):
                raise InputError("An exchange for several architectures sends no weights. Make one for each of them.")
        present = Version(self.state, self.rate, self._weight_decay)
        if keep == "each" and not all(each.exact for each in declared.uploads.values()):
            self._does(Fact.BYPASSES_AGGREGATOR, "uses single uploads by its own rule")
        download = Download.of(
            present, self._method, architecture, len(clients.ids), start, send_model, send or {}, send_each or {}
        )
        unserved = self._unserved
        self._unserved = Attendance()
        record = ExchangeRecord(
            self._round,
            self.state,
            declared,
            self._trainer.client_state,
            clients.ids,
            started=len(clients.ids) + unserved.started,
            ended=len(clients.ids) + unserved.ended,
            bytes_down=cut.front_bytes if cut else download.bytes,
        )
        if further_bytes:
            record.further_bytes = further_bytes(np.array([*clients.ids, *unserved.idle], np.int64))
        exchange = Exchange(
            self._trainer,
            self._assembly,
            record,
            clients,
            work,
            download,
            architectures,
            number=len(self.exchanges),
            keeps_each=keep == "each",
            receivers=along.degrees(clients.ids) if along else None,
            cut=cut,
        )
        replies = exchange.run(self._note_use)
        self._add_to_record(exchange)
        return replies

    def _architectures(self, wanted: Architecture | Sequence[Architecture] | None) -> Sequence[Architecture]:
        """Those that an exchange's clients train."""
        if wanted is None:
            configured = self._trainer.setup.architectures
            return configured if len(configured) > 1 and self._method.takes_any_architecture else configured[:1]
        return [wanted] if isinstance(wanted, Architecture) else wanted

    def _cohort(self, ids: np.ndarray, work: ClientWork) -> Cohort:
        """These clients, with their efforts as they were drawn, and new keys for those that do this work again."""
        if self.selections and np.array_equal(ids, self.selections[-1].ids):
            cohort = self.selections[-1]
        else:
            self._does(Fact.OWN_COHORT, "chooses the clients of an exchange itself")
            is_valid = ids.ndim == 1 and (ids.dtype.kind in "iu" or not len(ids)) and len(np.unique(ids)) == len(ids)
            if not is_valid or not np.isin(ids, self.federation.trainable).all():
                raise InputError("An exchange needs the numbers of distinct clients that train. Use server.select().")
            efforts: dict[int, float] = {}
            for each in self.selections:
                if each.effort is not None:
                    efforts.update(zip(each.ids, each.effort, strict=True))
            effort = np.array([efforts.get(client, 1.0) for client in ids]) if efforts else None
            cohort = Cohort(ids.astype(np.int64), effort, Attendance())
        earlier = [each.cohort.ids for each in self.exchanges if code_of(each.work) == code_of(work)]
        if not earlier:
            return cohort
        times = sum(np.isin(cohort.ids, each).astype(int) for each in earlier)
        keys = randomness.mix(randomness.key(self._trainer.setup.seed, BATCHES, self._round), cohort.ids)
        return replace(cohort, keys=np.where(times, randomness.mix(keys ^ randomness.key("again"), times), keys))

    def _declared(self, uploads: Sequence[str | Upload] | None, architecture: Architecture) -> Declarations:
        if uploads is None and architecture.name in self._assembly.usual_uploads:
            return self._assembly.usual_uploads[architecture.name]
        wanted = self._method.uploads(architecture.context) if uploads is None else uploads
        if isinstance(wanted, str | Upload):
            raise InputError(f"exchange(uploads=...) takes a list. Write uploads=[{wanted!r}].")
        if not self._assembly.rules.allow(Fact.BUFFERS):
            wanted = [each for each in wanted if each != BUFFERS]
        shared = self._method.shared(architecture.context)
        declared = Declarations(wanted, shared, self._method.model_count, self._assembly.encoding)
        if declared.has_whole_models:
            self._does(Fact.WHOLE_MODELS, "sends whole models")
        if uploads is not None and any(each.slots for each in declared.uploads.values()):
            self._does(Fact.SLOTS, "lets clients choose what to send, which gives their data away")
        if uploads is None:
            self._assembly.usual_uploads[architecture.name] = declared
        return declared

    def _add_to_record(self, exchange: Exchange) -> None:
        counts = exchange.record.counts
        self.exchanges.append(exchange)
        self.record.exchanges.append(exchange.record)
        self.record.counts.merge(counts)
        self.record.counts.totals[DOWN] += exchange.record.bytes_before_work
        self.record.uploads += sum(map(len, counts.senders))
        self._spend(counts.seconds)
        self._seed_torch(*randomness.repetition(exchange.number))

    def _seed_torch(self, *moment: int | str) -> None:
        """A user's algorithm may draw from torch's generator, which no checkpoint holds."""
        key = randomness.key(self._trainer.setup.seed, "server", self._round, *moment)
        randomness.seed_torch(key, self.context.device)

    def _note_use(self, name: str) -> None:
        self.used.add(name)
        if name != "means":
            self._does(Fact.SEES_EACH, "asks who has replied")

    def _does(self, facts: Fact, what: str) -> None:
        """Refuse what the algorithm is about to do, if a part rules it out."""
        self._assembly.rules.check(Does(facts, f"{self._method.label} {what}"))

    def step(
        self, gradient: Tensor, memory: Mapping[str, Tensor] | None = None, *, buffers: Tensor | None = None
    ) -> ServerState:
        self.used.add("step")
        state = self.state if memory is None or memory is self.state.memory else replace(self.state, memory=memory)
        shared = self._method.shared(self.context)
        before = state.models or state
        if not shared.weights.sizes:
            self.state = state
            return state
        weights = shared.weights.of(before.weights)
        if not isinstance(gradient, Tensor) or gradient.shape != weights.shape:
            found = list(getattr(gradient, "shape", ()))
            raise InputError(f"The algorithm gave a pseudo-gradient of the shape {found}, not {list(weights.shape)}.")
        weights, self.record.metrics["train/update_norm"] = self._assembly.server_step(weights, gradient.to(weights))
        buffers = self._reduced_buffers(before.buffers) if buffers is None else buffers
        after = Model(shared.weights.into(before.weights, weights), buffers)
        self.state = state.with_model(after) if state.models is None else self._with_models(state, after)
        return self.state

    def _reduced_buffers(self, before: Tensor) -> Tensor:
        """The clients' mean buffers. Neither the algorithm nor the server's optimizer acts on them."""
        exchange = self._last_with(BUFFERS)
        if exchange is None:
            return before
        sent = exchange.declared.shared.buffers.into(before, exchange.means[BUFFERS].to(before))
        return self.context.layout.buffers.rounded(sent.where(exchange.means.received(BUFFERS)[..., None], before))

    def _with_models(self, state: ServerState, after: Model) -> ServerState:
        """One of several models that nobody trained stays as it is, whatever the optimizer's momentum."""
        assert state.models
        if exchange := self._last_with(UPDATE):
            trained = exchange.means.received(UPDATE)[:, None]
            after = Model(after.weights.where(trained, state.models.weights), after.buffers)
        votes = np.array([self.record.counts.votes[number] for number in range(len(after.weights))])
        self.record.metrics["train/other_models_share"] = float(1 - votes.max() / max(votes.sum(), 1))
        return replace(state.with_model(after.at(int(votes.argmax()))), models=after)

    def _last_with(self, upload: str) -> Exchange | None:
        """The last exchange of the global model's architecture that brought an upload."""
        fitting = (each for each in reversed(self.exchanges) if each.architecture.context is self.context)
        return next((each for each in fitting if upload in each.means), None)

    def record_metric(self, name: str, value: float | Tensor) -> None:
        self.record.metrics[name] = float(value)

    def in_parallel(self) -> AbstractContextManager[None]:
        return self._timed(max)

    def in_turn(self) -> AbstractContextManager[None]:
        return self._timed(sum)

    @contextmanager
    def _timed(self, length_of: Callable[[list[float]], float]) -> Iterator[None]:
        outer = self._seconds
        self._seconds = inner = [0.0]
        yield
        self._seconds = outer
        self._spend(length_of(inner))

    def _spend(self, seconds: float) -> None:
        if self._seconds is None:
            self.record.seconds += seconds
        else:
            self._seconds.append(seconds)

    def backhaul(self, up: int = 0, down: int = 0) -> None:
        self.record.counts.totals.update({UP: up, DOWN: down, BACKHAUL: up + down})
        if clock := self._assembly.timing.clock:
            self._spend(clock.backhaul_seconds(up + down))

    def generator(self, purpose: str) -> np.random.Generator:
        return randomness.generator(self._trainer.setup.seed, "server's draws", purpose, self._round)

    @property
    def as_client(self) -> Clients:
        return self.as_client_of(self._trainer.setup.architectures[0])

    def as_client_of(self, architecture: Architecture, copies: int = 1) -> Clients:
        federation = self._assembly.server_federation
        if not len(federation.train.rows):
            raise InputError(
                f"{self._method.label} needs rows at the server. Set data.server_fraction, or data.server_path."
            )
        if not federation.has_server_data:
            what = f"{self._method.label} uses the server's share of the training rows"
            fix = "use public rows from data.server_path, in place of data.server_fraction"
            self._assembly.rules.check(Does(Fact.READS_ROWS, what, fix))
            if federation.is_protected:
                raise private_server_rows(federation.spec)
        ids = np.zeros(copies, np.int64)
        return Clients(
            ids=ids,
            keys=randomness.mix(randomness.key(self._trainer.setup.seed, "server's batches", self._round), ids),
            federation=federation,
            rows=federation.rows,
            context=architecture.context,
            engine=architecture.engine,
            memory=ClientState(),
            buffers=architecture.model_in(self.state).buffers,
            rate=self.rate,
            weight_decay=self._weight_decay,
            scoring_rows=self._trainer.evaluator.batch_size,
            architecture=architecture.name,
        )

    def logits(self, models: Model, architecture: Architecture | None = None) -> Tensor:
        architecture = architecture or self._trainer.setup.architectures[0]
        models = models.for_clients(len(models.weights) if models.weights.dim() > 1 else 1)
        rows = len(self.as_client_of(architecture).federation.train.rows)
        if not len(models.weights):
            return models.weights.new_zeros(0, rows, self.context.task.spec.outputs)
        logits = []
        for block in blocks_of(len(models.weights), architecture.engine):
            clients = self.as_client_of(architecture, block.stop - block.start)
            logits.append(clients.logits(select(models, block)).unflatten(0, (-1, rows)))
        return torch.cat(logits)

    def narrowed(self, width: float, scaled: bool = False, offset: int = 0) -> Submodel:
        return self._trainer.setup.architectures.narrowed(width, scaled, offset)

    def cut(self, layers: int) -> Cut:
        self._does(Fact.READS_CLIENTS | Fact.READS_ROWS, "sends each row's activations and label")
        why = f"{self._method.label} trains the back of the model at the server, so only a part of an update is sent"
        Rules([RulesOut(Fact.ALTERS_UPLOADS | Fact.FAULTS, why)]).check(*self._assembly.done)
        if layers not in self._assembly.cuts:
            self._assembly.cuts[layers] = cut_after(self.context, self.federation, layers)
        return self._assembly.cuts[layers]

    def batch_statistics(self, weights: Tensor) -> Tensor:
        if not batch_norms(self.context):
            return self.state.buffers
        what = f"{self._method.label} measures BatchNorm's statistics on all training rows"
        self._assembly.rules.check(Does(Fact.READS_CLIENTS | Fact.READS_ROWS, what, "use model.norm=group"))
        if self._assembly.use is Use.REHEARSAL:
            return self.state.buffers
        model = Model(weights, self.state.buffers)
        return measured_buffers(self.context, self.federation, model, self._trainer.evaluator.batch_size)

    @property
    def topology(self) -> Topology:
        self.used.add("topology")
        if self._assembly.topology is None:
            raise InputError(f"{self._method.label} needs a graph. Use topology=ring, or another.")
        return self._assembly.topology

    def recall(self, name: str, clients: np.ndarray, default: Tensor, *, at_clients: bool = False) -> Tensor:
        if at_clients:
            self._does(Fact.READS_CLIENTS, "reads what clients keep")
        if not len(clients):
            return default.new_zeros(0, *default.shape)
        return self._trainer.client_state.recall(_place(name, at_clients), np.asarray(clients), default)

    def store(self, name: str, clients: np.ndarray, values: Tensor, *, at_clients: bool = False) -> None:
        if len(values) != len(clients):
            raise InputError(f"server.store('{name}', ...) needs a first axis with an entry for each of the clients.")
        self._trainer.client_state.store(_place(name, at_clients), np.asarray(clients), values)
        self._trainer.client_state.commit()


def _place(name: str, at_clients: bool) -> str:
    """What the server keeps for each client lies beside what the clients keep, so it has the same budget of memory."""
    return name if at_clients else f"the server's {name}"
