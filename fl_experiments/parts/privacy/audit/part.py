"""The options of the config's `audit` group, and the parts that carry an audit out. They change nothing in a round."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import Clients, Federation, ServerState, TrainingContext
from fl_experiments.algorithms.uploads import UPDATE
from fl_experiments.core import randomness
from fl_experiments.core.loss import Columns
from fl_experiments.core.plan import Groups
from fl_experiments.core.ranks import from_all
from fl_experiments.data.federation import Role, ScoredSet
from fl_experiments.parts.messages import Message
from fl_experiments.parts.part import Block, ExchangeRecord, Outcome, Part, RoundRecord
from fl_experiments.parts.privacy.audit.pairs import matched_pairs
from fl_experiments.parts.privacy.audit.scores import directions_of, fedmia, row_gradients, success
from fl_experiments.records.outcome import AUDIT, ON_UPLOADS


def none() -> None:
    """The run is not audited."""


@dataclass(frozen=True)
class Membership:
    """The keys of `audit=membership`."""

    pairs: int
    uploads_every: int | None

    def parts(
        self, federation: Federation, context: TrainingContext, clients: np.ndarray, shows_uploads: bool
    ) -> list[Part]:
        """The attacks on the rows of these clients."""
        is_attacked = np.zeros(len(federation.role), bool)
        is_attacked[matched_pairs(federation, context, clients, self.pairs)] = True
        attacked = Groups.by_client(is_attacked, federation.client, len(federation.names))
        parts: list[Part] = [LossAttack(federation, attacked)]
        if shows_uploads and self.uploads_every:
            parts.append(UploadAttacks(federation, attacked, self.uploads_every))
        return parts


class LossAttack(Part):
    """A row with a low loss is taken for a member (Yeom et al., 2018). Every model that is scored is attacked."""

    def __init__(self, federation: Federation, attacked: Groups) -> None:
        self.role = federation.role
        self.scored_sets = {AUDIT: ScoredSet(federation.rows, attacked, attacked.rows[:0], summary=self._success)}

    def _success(self, columns: Columns) -> dict[str, float]:
        total, denominator, rows = (columns[name].numpy() for name in ("loss", "denominator", "row"))
        has_loss = denominator > 0
        losses = total[has_loss] / denominator[has_loss]
        return success(-losses, self.role[rows[has_loss]] == Role.TRAIN)


class _Update(NamedTuple):
    """An update as it reached the server, at the length 1. `key` is its job's, since a client may have several."""

    client: int
    key: int
    slot: int | None
    direction: Tensor


class UploadAttacks(Part):
    """The server compares a row's gradient with the updates that it gets: the cosine attack, and FedMIA.

    Attributes:
        sums: For each of the two attacks and each attacked row, the sum of its scores so far, and their number.
        updates: The updates of the present exchange.
        jobs: By key, the model that an attacked client was sent for that exchange, and the block that it worked in.
        shares_work: Whether several ranks have each served a part of that exchange.
    """

    name = "audit"

    def __init__(self, federation: Federation, attacked: Groups, every: int) -> None:
        self.federation = federation
        self.attacked = attacked
        self.every = every
        self.sums = np.zeros((len(ON_UPLOADS), 2, len(attacked.rows)))
        self.updates: list[_Update] = []
        self.jobs: dict[int, tuple[ServerState, Clients]] = {}
        self.shares_work = False

    def _watches(self, exchange: ExchangeRecord) -> bool:
        return (exchange.round - 1) % self.every == 0 and UPDATE in exchange.declared.uploads

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterator[Block]:
        for block in blocks:
            clients = block.clients
            is_attacked = (self.attacked.sizes[clients.ids] > 0) & self._watches(exchange)
            for position in np.flatnonzero(is_attacked).tolist():
                download = block.start.for_clients(len(clients)).at(position)
                self.jobs[int(clients.keys[position])] = block.start.with_model(download), clients
            yield block

    def on_arrival(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        for message in messages:
            if message.upload.name == UPDATE and self._watches(exchange):
                directions = directions_of(message.values.dense())
                arrived = zip(message.clients.tolist(), message.keys.tolist(), directions, strict=True)
                self.updates += [_Update(client, key, message.slot, direction) for client, key, direction in arrived]
        return messages

    def merge(self) -> None:
        """Each rank attacks the clients that it has served, and needs the others' updates to compare with."""
        self.updates = [update for of_rank in from_all(self.updates) for update in of_rank]
        self.shares_work = True

    def on_reduced(self, outcome: Outcome, exchange: ExchangeRecord) -> None:
        if self.updates:
            generators = randomness.GlobalGenerators()  # a user's model may draw in eval mode too
            scores: Any = self._scores(exchange)
            generators.restore()
            if self.shares_work:
                scores = sum(from_all(scores))
            self.sums = self.sums + scores  # a new array, since a checkpoint may still refer to the old one
        self.updates = []
        self.jobs = {}
        self.shares_work = False

    def _scores(self, exchange: ExchangeRecord) -> np.ndarray:
        """What this exchange adds to the sums."""
        added = np.zeros_like(self.sums)
        directions = torch.stack([update.direction for update in self.updates])
        for position, upload in enumerate(self.updates):
            if upload.key not in self.jobs:
                continue
            cosines = self._cosines(upload, directions, exchange)
            others = [other.client != upload.client and other.slot == upload.slot for other in self.updates]
            scores = [cosines[:, position]]
            if sum(others) > 1:  # a Gaussian needs two values
                scores.append(fedmia(cosines[:, position], cosines[:, others]))
            first = self.attacked.starts[upload.client]
            rows = slice(first, first + len(cosines))
            for attack, row_scores in enumerate(scores):
                total, count = added[attack]
                total[rows] += row_scores
                count[rows] += 1
        return added

    def _cosines(self, upload: _Update, directions: Tensor, exchange: ExchangeRecord) -> np.ndarray:
        """The attacked rows of an upload's client × the directions. Only the tensors that travel are compared."""
        start, clients = self.jobs[upload.key]
        context = clients.context
        context.layout.write(start if upload.slot is None else start.model_at(upload.slot))
        randomness.seed_globals(randomness.key(context.seed, "audit", upload.key), context.device)
        # The stacked engine has proven that the model keeps no state and treats its rows apart.
        may_stack = clients.engine.name == "stacked" and not self.federation.spec.sequential
        gradients = row_gradients(context, self.federation.rows, self.attacked[upload.client], may_stack)
        sent = exchange.declared.shared.weights
        cosines = [directions_of(sent.of(chunk)) @ directions.T for chunk in gradients]
        return torch.cat(cosines).cpu().double().numpy()

    def finish(self, round: RoundRecord) -> None:
        is_member = self.federation.role[self.attacked.rows] == Role.TRAIN
        for prefix, (total, count) in zip(ON_UPLOADS, self.sums, strict=True):
            is_scored = count > 0
            metrics = success(total[is_scored] / count[is_scored], is_member[is_scored])
            round.metrics |= {prefix + name: value for name, value in metrics.items()}

    def state(self) -> dict[str, Any]:
        return {"rows": torch.from_numpy(self.attacked.rows), "sums": torch.from_numpy(self.sums)}

    def restore(self, state: Mapping[str, Any]) -> None:
        if np.array_equal(state["rows"], self.attacked.rows):  # or else the data has changed, and the sums start anew
            self.sums = state["sums"].numpy()
