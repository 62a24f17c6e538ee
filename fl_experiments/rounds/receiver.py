"""The third stage of a round: the server checks a block's results, and passes those that count to the pipeline."""

import numpy as np
from torch import Tensor

from fl_experiments.algorithms import ServerState, Trained
from fl_experiments.core.requests import LOSS, updates_from
from fl_experiments.core.transfer import downloaded
from fl_experiments.core.trees import select
from fl_experiments.core.updates import Updates
from fl_experiments.data.federation import Federation
from fl_experiments.errors import Diverged, InputError
from fl_experiments.parts.pipeline import Pipeline
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.accounts import ClientAccounts
from fl_experiments.rounds.blocks import TrainedBlock
from fl_experiments.rounds.settings import RoundSettings
from fl_experiments.rounds.tally import RoundTally, with_gradient_statistics


class Receiver:
    """Takes in the blocks of a round. `population_weight` is the weight in the mean of all clients together."""

    def __init__(
        self,
        settings: RoundSettings,
        federation: Federation,
        pipeline: Pipeline,
        client_state: ClientState,
        accounts: ClientAccounts,
    ) -> None:
        self.settings, self.federation, self.pipeline = settings, federation, pipeline
        self.client_state, self.accounts, self.shared = client_state, accounts, pipeline.declared.weights
        self.population_weight = self._weights(federation.trainable, None).sum()
        self.has_infinite_buffers = bool(accounts.server.state.buffers.isinf().any())  # as an attention mask has

    def aggregate(self, round: int, block: TrainedBlock, tally: RoundTally) -> None:
        """Leave out the clients whose work does not count. The others are tallied, store their memory, and upload."""
        clients, start, trained = block.clients, block.start, block.trained
        ids, keys, update = clients.ids, clients.keys, self._update(start, trained)
        drift, shares = update.norms(), with_gradient_statistics(trained).shares
        # The block's one wait for the device.
        checks, drift, *measured = downloaded([drift + self._sum_of_all(trained), drift, *shares.values()])
        shares = dict(zip(shares, measured, strict=True))

        counts = self._counting(round, block, np.isfinite(checks.numpy()), tally)
        tally.batches += int(clients.plan.steps.sum()) if self.federation.spec.target == "tokens" else 0
        if not counts.all():
            if not len(counted := np.flatnonzero(counts)):
                return
            ids, keys, drift = ids[counted], keys[counted], drift[counted]
            trained, shares = select(trained, counted), select(shares, counted)
            update = self._update(select(start, counted) if start.weights.dim() > 1 else start, trained)
        self.accounts.require_constant_buffers(trained)

        weights = self._weights(ids, trained.samples)
        tally.add(shares, trained.samples)
        tally.add_block(weights, drift if self.shared.sizes else None, trained.model_index)
        for name, values in trained.memory.items():
            self.client_state.store(name, ids, values)
        self.pipeline.add(ids, keys, trained, update, weights)

    def bytes_sent(self, block: TrainedBlock) -> np.ndarray:
        """The size of each client's uploads."""
        return self.pipeline.bytes_of(block.trained, self._update(block.start, block.trained))

    def _counting(self, round: int, block: TrainedBlock, is_finite: np.ndarray, tally: RoundTally) -> np.ndarray:
        """Which clients count: those that arrived, that the algorithm keeps, and that pass the config's checks."""
        trained = block.trained
        counts = np.ones(len(is_finite), bool) if trained.dropped is None else ~trained.dropped
        if block.arrived is not None:
            counts &= block.arrived
        if not is_finite[counts].all() and not self.settings.drop_non_finite:
            name = self.federation.names[block.clients.ids[counts & ~is_finite][0]]
            raise Diverged(f"Round {round}: the update of client {name} is not finite.")
        counts &= is_finite
        if self.settings.token_privacy:
            counts &= ~self.settings.token_privacy.exposed(block.clients, block.start, trained, tally)
        return counts

    def _sum_of_all(self, trained: Trained) -> Tensor:
        """For each client, a number that is finite only if its loss, buffers, uploads and memory are."""
        total = trained.shares[LOSS][:, 0]
        for values in (trained.buffers, *trained.uploads.values(), *trained.memory.values()):
            if values.numel():
                values = values.clamp(-1, 1) if self.has_infinite_buffers else values
                total = total + values.reshape(len(total), -1).sum(1)
        return total

    def _update(self, server: ServerState, trained: Trained) -> Updates:
        """The shared part of the weights that the clients got from the server, less theirs."""
        if (server.models is None) != (trained.model_index is None):
            raise InputError("Trained.model_index goes with several models on the server. Give both, or neither.")
        start = server if trained.model_index is None else server.model_at(trained.model_index)
        return self.shared.of_updates(updates_from(start.weights, trained))

    def _weights(self, ids: np.ndarray, samples: np.ndarray | None) -> np.ndarray:
        weighting = self.settings.actual_weighting
        if weighting == "processed" and samples is not None:
            return samples
        return np.ones(len(ids)) if weighting == "uniform" else self.federation.train.sizes[ids]
