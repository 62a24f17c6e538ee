"""How much of a client's text its update gives away. These are heuristics, not a guarantee."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.algorithms import Clients, Model, Trained
from fl_experiments.core.plan import PADDING, Groups, plan_scoring
from fl_experiments.core.requests import NOBODY, Score, moved, tables_of
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.part import Block, Counts, ExchangeRecord, Part
from fl_experiments.tasks.context import TrainingContext


@dataclass
class TokenPrivacy(Part):
    """The config's `token_privacy` keys, and their measurement."""

    extraction: bool
    leakage: bool
    rare_share: float
    max_extraction: float | None
    max_leakage: float | None

    def __bool__(self) -> bool:
        return self.extraction or self.leakage

    def bind(self, context: TrainingContext, federation: Federation) -> None:
        """Check the keys against the data and the model, and find the token embedding and the rare tokens."""
        if self and not federation.spec.vocabulary:
            raise InputError("The token_privacy metrics need text. Use data=text, or remove them.")
        if self.leakage and federation.spec.target != "tokens":
            raise InputError("token_privacy.leakage needs a language model. Remove it, or data.label.")
        if self.extraction:
            self.embedding = _token_embedding(context, federation.spec.vocabulary)
            self.rare = self._rare_tokens(federation, len(context.layout.weights.tensors[self.embedding]))

    def does(self) -> Iterator[Does]:
        yield Does(Fact.READS_ROWS, "the token_privacy metrics read the rows", "remove them")
        if self.max_extraction is not None or self.max_leakage is not None:
            yield Does(Fact.DROPS_BY_DATA, "the thresholds of token_privacy drop clients", "remove them")

    def rules_out(self) -> Iterator[RulesOut]:
        why = "The token_privacy metrics measure updates of the global model"
        yield RulesOut(Fact.OWN_ROUND, why, "remove them")

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterator[Block]:
        for block in blocks:
            block.counts &= ~self.exposed(block.clients, block.start, block.trained, exchange.counts)
            yield block

    def _rare_tokens(self, federation: Federation, vocabulary: int) -> Tensor:
        """For each token, whether it is among the least frequent `rare_share` in the training rows."""
        counts = torch.zeros(vocabulary, dtype=torch.long)
        rows = federation.train.rows
        for start in range(0, len(rows), 4096):
            counts += torch.bincount(_tokens(federation, rows[start : start + 4096]), minlength=vocabulary)
        return counts <= counts[counts > 0].double().quantile(self.rare_share)

    def exposed(self, clients: Clients, server: Model, trained: Trained, counts: Counts) -> np.ndarray:
        """Measure each client into the counts, and say which are above a threshold."""
        above = np.zeros(len(clients), bool)
        for client in np.flatnonzero(trained.samples).tolist():
            batches = clients.plan.of(client)
            rows = np.unique(batches[batches != PADDING])
            local = Model(trained.weights[client], trained.buffers[client])
            start = server.for_clients(len(clients)).at(client)
            if self.extraction:
                extraction = self._extraction(clients, rows, start, local, counts)
                above[client] |= _exceeds(extraction, self.max_extraction)
            if self.leakage:
                leakage = self._leakage(clients, rows, start, local, counts)
                above[client] |= _exceeds(leakage, self.max_leakage)
        return above

    def _extraction(self, clients: Clients, rows: np.ndarray, server: Model, local: Model, counts: Counts) -> float:
        """The share of the client's n distinct tokens that are among the n whose embeddings have moved most."""
        tokens = _tokens(clients.federation, rows).unique()
        update = clients.context.layout.weights.split(local.weights - server.weights)[self.embedding]
        guessed = update.norm(dim=1).topk(len(tokens)).indices.cpu()
        recovered = torch.isin(tokens, guessed).double()
        counts.count("token_privacy/extraction", float(recovered.mean()), 1)
        rare = self.rare[tokens]
        if rare.any():
            counts.count("token_privacy/rare_extraction", float(recovered[rare].mean()), 1)
        return float(recovered.mean())

    def _leakage(self, clients: Clients, rows: np.ndarray, server: Model, local: Model, counts: Counts) -> float:
        """The largest rise in the log-probability of one of the client's tokens, from the server's model to its own."""
        plan = plan_scoring(Groups.single(rows), clients.plan.batches.shape[1])
        before, after = (
            clients.engine.score(Score(NOBODY, tables_of(clients.rows, 1), plan, model.for_clients(1)))["token_nll"]
            for model in (server, local)
        )
        rise = float((before - after).max()) if len(before) else 0.0
        counts.count("token_privacy/leakage", rise, 1)
        return rise


def _token_embedding(context: TrainingContext, vocabulary: int) -> int:
    """The number of the token embedding among the trainable tensors."""
    tables = {id(layer.weight) for layer in context.module.modules() if isinstance(layer, nn.Embedding)}
    for number, tensor in enumerate(context.layout.weights.tensors):
        if id(tensor) in tables and len(tensor) >= vocabulary:
            return number
    raise InputError("token_privacy.extraction reads the token embedding's update, but none trains. Remove it.")


def _tokens(federation: Federation, rows: np.ndarray) -> Tensor:
    """The tokens of these rows end to end, without padding."""
    batch = moved(federation.rows.take(rows), "cpu")
    return batch["x"][torch.arange(batch["x"].shape[1]) < batch["length"][:, None]]


def _exceeds(value: float, threshold: float | None) -> bool:
    return threshold is not None and value > threshold
