"""DP-SGD as a part: algorithms get sealed rows and an engine that serves private fits only, and each is charged."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fl_experiments.algorithms import Clients, Federation, TrainingContext
from fl_experiments.data.rows import Rows
from fl_experiments.engines.loop.row_trial import require_layers_for_single_rows
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Fact, RulesOut
from fl_experiments.parts.part import Block, Part, Rehearsal, RoundRecord, Use
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.parts.privacy.dp_sgd.fits import PrivateEngine
from fl_experiments.parts.privacy.dp_sgd.ledger import Ledger, with_steps
from fl_experiments.parts.privacy.dp_sgd.sealing import SealedRows, unmarked
from fl_experiments.parts.privacy.gaussian import EPSILON, ExamplePrivacy


class DpSgd(Part):
    """Privacy for each example. `ledger` has what the run has cost."""

    name = "dp_sgd"

    def __init__(self, privacy: ExamplePrivacy, contexts: Iterable[TrainingContext]) -> None:
        for context in contexts:
            require_layers_for_single_rows(context.module)
            if context.bptt.mode == "streaming":
                raise InputError(
                    "privacy=example accounts for each step by itself, but bptt.mode=streaming carries a row from step "
                    "to step. Use bptt.mode=chunked."
                )
        self.privacy = privacy
        self.ledger = Ledger(privacy)
        self._sealed_rows: dict[Rows, SealedRows] = {}
        self._sealed_federations: dict[Federation, Federation] = {}
        self._rows_at_once: dict[Any, int] = {}

    def rules_out(self) -> Iterator[RulesOut]:
        yield RulesOut(Fact.READS_ROWS, "Under privacy=example only noisy steps may depend on the training rows")
        yield RulesOut(Fact.DROPS_NON_FINITE, "Under privacy=example, being dropped would give a client's rows away")

    def prepare(self, rehearsal: Rehearsal) -> None:
        histories = self._planned_histories(rehearsal)
        rehearsal.score()
        self.privacy.calibrate(histories)

    def _planned_histories(self, rehearsal: Rehearsal) -> set[History]:
        """Upper bounds on the clients' histories at the end of the run. Only `privacy.epsilon` needs them."""
        labelled = rehearsal.federation.train.sizes
        unlabelled = rehearsal.federation.unlabelled.sizes
        if self.privacy.epsilon is None:  # the largest clients are rehearsed all the same, for what must be refused
            largest = [sizes.argmax() for sizes in (labelled, unlabelled) if sizes.any()]
            _steps_in_a_round(rehearsal, np.unique(largest))
            return set()

        # Clients with the same numbers of rows train alike, so the most frequent one stands for them all.
        frequent: dict[tuple[int, int], tuple[int, int]] = {}
        for client, rounds in rehearsal.participations().most_common():
            frequent.setdefault((labelled[client], unlabelled[client]), (client, rounds))
        steps = _steps_in_a_round(rehearsal, np.array([client for client, _ in frequent.values()], np.int64))
        return {
            with_steps((), [(rate, count * rounds) for rate, count in steps[client].items()])
            for client, rounds in frequent.values()
        }

    def equip(self, clients: Clients, use: Use) -> Clients:
        real = clients.federation
        if real not in self._sealed_federations:
            self._sealed_federations[real] = replace(real, rows=self._sealed(real.rows), classes=None)
        federation = self._sealed_federations[real]
        rows = self._sealed(clients.rows)
        tables = {rows: (clients.rows, real.train), federation.without_labels: (real.without_labels, real.unlabelled)}
        engine = PrivateEngine(clients.engine, clients.context, self.ledger, tables, use, self._rows_at_once)
        return replace(clients, federation=federation, rows=rows, engine=engine)

    def _sealed(self, rows: Rows) -> SealedRows:
        return self._sealed_rows.setdefault(rows, SealedRows(rows))

    def collect(self, block: Block) -> None:
        """A block is charged only now, so an attempt that ran out of memory costs nothing."""
        block.trained = unmarked(block.trained)
        engine = _engine_of(block)
        if engine.use is Use.TRAINING:
            self.ledger.enter(engine.take_charges())

    def merge(self) -> None:
        self.ledger.merge()

    def finish(self, round: RoundRecord) -> None:
        round.metrics[EPSILON] = self.ledger.settle()

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {EPSILON: self.ledger.epsilons(ids)}

    def remarks(self) -> dict[str, Any]:
        return self.privacy.remarks()

    def state(self) -> dict[str, Any]:
        return self.ledger.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.ledger.restore(state)


def _engine_of(block: Block) -> PrivateEngine:
    assert isinstance(block.clients.engine, PrivateEngine)
    return block.clients.engine


def _steps_in_a_round(rehearsal: Rehearsal, ids: np.ndarray) -> dict[int, Counter[float]]:
    """Each client's most steps in any rehearsed round, by sampling rate."""
    steps = defaultdict[tuple[int, int], Counter[float]](Counter)

    def note(round: int, block: Block) -> None:
        for charge in _engine_of(block).take_charges():
            steps[round, charge.client][charge.rate] += charge.steps

    rehearsal.train(ids, note)
    most = defaultdict[int, Counter[float]](Counter)
    for (_, client), counts in steps.items():
        most[client] |= counts
    return most
