"""One exchange: some clients get a download, work block by block, and their uploads pass through the parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import Architecture, Clients, Cut, Model, Reduced, Replies, ServerState, Trained
from fl_experiments.algorithms.server import ClientWork
from fl_experiments.algorithms.uploads import BUFFERS, UPDATE, WEIGHTS, update_of
from fl_experiments.core import randomness
from fl_experiments.core.loss import LOSS
from fl_experiments.core.plan import positions_of
from fl_experiments.core.ranks import is_connected, on_each, rank, ranks
from fl_experiments.core.requests import Updates, select
from fl_experiments.core.transfer import to_host
from fl_experiments.engines.blocks import blocks_of, within_memory
from fl_experiments.engines.division import by_work
from fl_experiments.errors import Diverged, InputError
from fl_experiments.parts.aggregation import RunningMean
from fl_experiments.parts.conflicts import Does, Fact
from fl_experiments.parts.each_upload import EachUpload
from fl_experiments.parts.messages import Message
from fl_experiments.parts.part import DOWN, UP, Block, Counts, ExchangeRecord, Outcome, Part, diagnostics_of
from fl_experiments.rounds.assembly import Assembly
from fl_experiments.rounds.cohort import Cohort, Download, start_of
from fl_experiments.rounds.trainer import Trainer

BATCHES = "batches"


def positions_with(architecture: Architecture, ids: np.ndarray) -> np.ndarray:
    """Where the clients that train this architecture stand among `ids`."""
    return np.flatnonzero(np.isin(ids, architecture.among(ids)))


class Exchange:
    """Carries out one call of `Server.exchange`. `number` counts the round's exchanges before it."""

    def __init__(
        self,
        trainer: Trainer,
        assembly: Assembly,
        record: ExchangeRecord,
        cohort: Cohort,
        work: ClientWork,
        download: Download,
        architectures: Sequence[Architecture],
        number: int,
        keeps_each: bool,
        receivers: np.ndarray | None,
        cut: Cut | None,
    ) -> None:
        self.trainer = trainer
        self.assembly = assembly
        self.record = record
        self.declared = record.declared
        self.cohort = cohort
        self.work = work
        self.download = download
        self.architectures = architectures
        self.architecture = architectures[0]
        self.cut = cut
        self.number = number
        self.receivers = receivers
        self.each = EachUpload(record) if keeps_each else None
        self.parts = [*assembly.parts, self.each] if self.each else assembly.parts
        self.reduction = assembly.aggregation.start(is_first=number == 0)

    def run(self, note_use: Callable[[str], None]) -> Replies:
        """Serve the cohort, and give the replies. `note_use` hears which of them the algorithm reads.

        Raises Diverged.
        """
        if is_connected() and not any(part.needs_whole_cohort for part in self.parts):
            self._serve_by_rank()
        else:  # under several ranks, each goes through the whole cohort, and the engine divides the requests
            self._serve(np.arange(len(self.cohort.ids)))
        self.record.client_state.commit()
        return self._replies(note_use)

    def _serve(self, positions: np.ndarray) -> None:
        """Train these clients of the cohort, a block at a time so that memory stays bounded, and take their uploads."""
        blocks: Iterable[Block] = self._blocks(positions)
        for part in self.parts:
            blocks = part.on_blocks(blocks, self.record)
        for block in blocks:
            self._receive(block)
        for number, part in enumerate(self.parts):
            for messages in part.release():
                self._send(messages, self.parts[number + 1 :])
        totals = self.record.counts.totals
        for name in totals:  # a part may have counted on the device
            totals[name] = int(totals[name])

    def _blocks(self, positions: np.ndarray) -> Iterator[Block]:
        turns = np.split(positions, np.cumsum(self.cohort.turns)[:-1]) if self.cohort.turns else [positions]
        for number, turn in enumerate(turns):
            if number:  # a client's second job needs what it stored in its first
                self.record.client_state.commit()
            for architecture in self.architectures:
                members = self._having(architecture, turn)
                engine = architecture.engine
                planned = [members[block] for block in blocks_of(len(members), engine)]
                for blocks in within_memory(planned, engine, partial(self._train, architecture)):
                    yield from blocks

    def _having(self, architecture: Architecture, positions: np.ndarray) -> np.ndarray:
        """Those of these positions in the cohort whose clients train an architecture."""
        if len(self.architectures) == 1:
            return positions
        return positions[positions_with(architecture, self.cohort.ids[positions])]

    def _train(self, architecture: Architecture, positions: np.ndarray) -> list[Block]:
        cohort = self.cohort
        version = self.download.for_block(positions)
        if architecture is not self.architecture:
            version = replace(version, server=version.server.with_model(architecture.model_in(self.record.present)))
        clients = self.trainer.clients(
            cohort.ids[positions],
            BATCHES,
            self.record.round,
            use=self.assembly.use,
            architecture=architecture,
            keys=None if cohort.keys is None else cohort.keys[positions],
            effort=None if cohort.effort is None else cohort.effort[positions],
            **version.settings(),
        )
        # A user's algorithm may draw from torch's generator, which no checkpoint holds.
        seed = randomness.key(self.trainer.setup.seed, "clients", self.record.round, positions[0]) + self.number
        blocks = self.assembly.timing.train(self._checked_work, clients, version, cohort, positions, seed)
        for block in blocks:
            block.declared = self.declared
            block.cut = self.cut
            block.bytes_down = self.record.bytes_down
            if self.record.further_bytes is not None:
                block.further_bytes = self.record.further_bytes[positions]
            block.receivers = None if self.receivers is None else self.receivers[positions]
            if block.trained.dropped is not None:
                block.counts &= ~block.trained.dropped
            for part in self.trainer.parts:
                part.collect(block)
        return blocks

    def _checked_work(self, clients: Clients, received: ServerState) -> Trained:
        """The algorithm's work, unless its result does what was not declared, or what a part rules out."""
        trained = self.work(clients, received)
        rules = self.assembly.rules
        if not isinstance(trained, Trained):
            raise InputError(
                f"The clients' work gave a {type(trained).__name__}. Return clients.fit(...) or clients.reply(...)."
            )
        self.declared.check(trained)
        if trained.log_weights:
            rules.check(Does(Fact.OWN_WEIGHTS_IN_MEAN, "this algorithm weighs its clients"))
        if trained.late is not None:
            rules.check(Does(Fact.DELAYS, "this algorithm delays its clients' uploads"))
            if self.number or self.each:
                raise InputError("Trained.late needs a round's first exchange, which keeps only the means. Remove it.")
        if trained.dropped is not None:
            rules.check(Does(Fact.DROPS_BY_DATA, "this algorithm drops clients"))
        return trained

    def _receive(self, block: Block) -> None:
        """Leave out the clients whose work does not count. The others are counted, store their memory, and upload."""
        clients = block.clients
        trained = block.trained
        counts = self.record.counts
        update = self._update(block.start, trained)
        drift = torch.zeros_like(trained.steps) if update is None else update.norms()
        diagnostics = diagnostics_of(trained)
        # The only host-device sync in a block.
        checks, drift, *measured = to_host([drift + self._checksum(block, update), drift, *diagnostics.values()])
        diagnostics = dict(zip(diagnostics, measured, strict=True))

        counted = np.flatnonzero(self._finite(block, np.isfinite(checks.numpy())))
        if clients.federation.spec.target == "tokens":
            counts.totals[BATCHES] += clients.plan.steps.sum()
        if block.cut:
            counts.totals[DOWN] += block.bytes_in_steps.sum()
        if not len(counted):
            return
        ids = clients.ids[counted]
        keys = clients.keys[counted]
        if len(counted) < len(clients):
            trained = select(trained, counted)
            diagnostics = select(diagnostics, counted)
            drift = drift[counted]
            update = self._update(start_of(block.start, counted), trained)

        weights = self.assembly.aggregation.weights(ids, trained.samples)
        counts.senders.append(ids)
        counts.weights.append(weights)
        counts.totals[UP] += block.bytes_up[counted].sum()
        counts.add(diagnostics, trained.samples)
        if update is not None and self.declared.shared.weights.sizes:
            counts.count("train/drift", float(drift.sum()), len(drift))
        if trained.model_index is not None:
            counts.votes.update(trained.model_index.tolist())
        self._store(clients, ids, trained.memory)
        self._send(list(self.declared.messages(ids, keys, trained, update, weights)), self.parts)

    def _update(self, start: ServerState, trained: Trained) -> Updates | None:
        """The shared part of the weights that the clients got, less theirs. None if the exchange asks for no update."""
        if UPDATE not in self.declared.uploads:
            return None
        if (start.models is None) != (trained.model_index is None):
            raise InputError("Trained.model_index goes with several models on the server. Give both, or neither.")
        model = start if trained.model_index is None else start.model_at(trained.model_index)
        return self.declared.shared.weights.of_updates(update_of(model.weights, trained))

    def _checksum(self, block: Block, update: Updates | None) -> Tensor:
        """For each client, a number that is finite only if its loss, buffers, uploads and memory are."""
        trained = block.trained
        total = trained.shares[LOSS][:, 0]
        weights = [trained.weights] if update is None else []  # or else the update's norm shows it
        for values in (*weights, trained.buffers, *trained.uploads.values(), *trained.memory.values()):
            if values.numel():
                values = values.clamp(-1, 1) if self.declared.shared.has_infinite_buffers else values
                total = total + values.reshape(len(total), -1).sum(1)
        return total

    def _finite(self, block: Block, is_finite: np.ndarray) -> np.ndarray:
        """Whose work counts, once those that are not finite have been dropped, if the config says so."""
        if not is_finite[block.counts].all() and not self.assembly.drops_non_finite:
            name = self.assembly.federation.names[block.clients.ids[block.counts & ~is_finite][0]]
            raise Diverged(f"Round {self.record.round}: the update of client {name} is not finite.")
        return block.counts & is_finite

    def _store(self, clients: Clients, counted: np.ndarray, memory: Mapping[str, Tensor]) -> None:
        state = self.record.client_state
        for name, values in memory.items():
            state.store(name, counted, values)
        for (name, _), (ids, states) in clients.log.optimizers.items():
            positions = np.flatnonzero(np.isin(ids, counted))
            state.store(name, ids[positions], select(states, positions))

    def _send(self, messages: list[Message], parts: Sequence[Part]) -> None:
        """Pass a block's messages through these parts at the clients, and through all at the server, to the reducer."""
        for part in parts:
            if messages:
                messages = part.on_upload(messages, self.record)
        for message in messages:
            self._accumulate(message)
        for part in self.parts:
            if messages:
                messages = part.on_arrival(messages, self.record)
        self.assembly.aggregation.late.add([each.counting(each.late) for each in messages if each.late.any()])
        self.reduction.add([each.counting(~each.late) if each.late.any() else each for each in messages])

    def _accumulate(self, message: Message) -> None:
        """Clients add what they really sent to their memory, as `Trained.accumulates` asks."""
        state = self.record.client_state
        for name, factor in message.accumulates.items():
            sent = message.values.dense().reshape(len(message.clients), *self.declared.shape_of(message.upload.name))
            before = state.recall(name, message.clients, torch.zeros_like(sent[0]))
            state.store(name, message.clients, torch.add(before, sent, alpha=factor))

    def _serve_by_rank(self) -> None:
        """Each rank serves a share of the cohort. Afterwards each holds what one process would."""
        cohort = self.cohort
        context = self.architecture.context
        record = self.record
        rows = context.work.rows_for(self.assembly.federation.train.sizes[cohort.ids])
        if cohort.effort is not None:
            rows = rows * cohort.effort
        mine = np.sort(by_work(np.ceil(rows), ranks())[rank()])
        late = self.assembly.aggregation.late
        paths = self.trainer.paths
        if rank():  # the last round's late uploads count once, on rank 0
            self.reduction = RunningMean()
        assert isinstance(self.reduction, RunningMean) and isinstance(late, RunningMean)

        def serve() -> tuple[Counts, list[str], bool, bool]:
            self._serve(mine)
            return record.counts, paths, bool(late.held) and self.number == 0, record.client_state.has_pending

        counts, their_paths, have_late, have_stored = zip(*on_each(serve), strict=True)
        record.counts = Counts()
        for each in counts:
            record.counts.merge(each)
        paths[:] = dict.fromkeys(path for each in their_paths for path in each)
        self.reduction.join_ranks(context.device)
        if any(have_late):
            late.join_ranks(context.device)
        if any(have_stored):
            record.client_state.join_ranks()
        for part in self.parts:
            part.merge()

    def _replies(self, note_use: Callable[[str], None]) -> Replies:
        aggregation = self.assembly.aggregation
        counts = self.record.counts
        declared = self.declared
        aggregates = aggregation.result(self.reduction, self.record, self.number)
        # Clients that send no weights have replied by working. Others may all have been late, or weigh nothing.
        needs_uploads = UPDATE in declared.uploads and declared.shared.weights.sizes
        is_empty = not self.reduction.log_totals and bool(needs_uploads or not counts.senders)
        outcome = Outcome(aggregates, sum(float(each.sum()) for each in counts.weights), is_empty)
        for part in self.parts:
            part.on_reduced(outcome, self.record)

        values = {}
        received = {}
        for name, upload in declared.uploads.items():
            slots = [outcome.aggregates[each] for each in declared.message_names(name)]
            value = torch.stack([slot.value for slot in slots]) if upload.slots else slots[0].value
            values[name] = value.reshape(value.shape[:-1] + declared.shape_of(name))
            received[name] = [slot.is_received for slot in slots] if upload.slots else slots[0].is_received
        self.means = Reduced(values, received)

        self.kept = self.each.of(self._senders[0]) if self.each else {}
        return Replies(
            outcome.weight / aggregation.population_weight,
            outcome.is_empty,
            self.means,
            self.kept if self.each else None,
            lambda: (self.cohort.ids[self._senders[0]], self._senders[1]),
            self._model,
            note_use,
        )

    @cached_property
    def _senders(self) -> tuple[np.ndarray, np.ndarray]:
        """The ascending positions in the cohort of the clients whose work counted, and their weights."""
        counts = self.record.counts
        positions = positions_of(np.concatenate([self.cohort.ids[:0], *counts.senders]), self.cohort.ids)
        order = np.argsort(positions, kind="stable")
        return positions[order], np.concatenate([np.zeros(0), *counts.weights])[order]

    def forget_uploads(self) -> None:
        """Free the memory of the single uploads and of the download."""
        del self.each, self.kept, self.parts, self.download

    def _model(self, each: bool) -> Model:
        """The model that the means describe, or the one of `each` sender."""
        shared = self.declared.shared
        start = self.download.version.server
        received = {name: value for name, value in self.means.items() if self.means.received(name).all()}
        sent = self.kept if each else received
        if self.assembly.method.model_count or (start.weights.dim() > 1 and not each):
            raise InputError("The clients started from different models, so the uploads give none. Use replies.means.")
        model = select(start.for_clients(len(self.cohort.ids)), self._senders[0]) if each else start
        weights = model.weights
        buffers = model.buffers
        if self.declared.has_whole_models:
            weights = sent.get(WEIGHTS, weights)
        elif UPDATE in sent:
            weights = shared.weights.into(weights, shared.weights.of(weights) - sent[UPDATE])
        if BUFFERS in sent:
            buffers = shared.buffers.into(buffers, sent[BUFFERS].to(buffers))
        return Model(weights, buffers)
