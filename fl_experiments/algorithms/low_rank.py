"""The round of the methods whose server combines LoRA's products B·A, and not the factors one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.fedavg import FedAvg
from fl_experiments.algorithms.server import Server
from fl_experiments.algorithms.uploads import Trained, Upload
from fl_experiments.core import randomness
from fl_experiments.core.layout import Layout, Model, ServerState
from fl_experiments.core.objective import Objective, Step
from fl_experiments.core.transfer import to_device
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError
from fl_experiments.models.adapters import Adapters
from fl_experiments.tasks.context import TrainingContext

COMPONENTS = "components"
MERGED = "merged components"
"""How many components the base has taken in. The server stores the total, and for each client how many it has."""


@dataclass(frozen=True)
class LowRank(FedAvg):
    """Each client trains a LoRA adapter of its own rank, and the server gets every one. Override `aggregate`.

    All other trainable tensors, such as a head, are averaged. A client sends its rank's components, and downloads the
    same number and all that was merged into the base since it last took part.

    Attributes:
        restarts: Whether clients begin each round with a new adapter, and so download none.
    """

    restarts: ClassVar[bool] = False

    def ranks_in_turn(self, rank: int) -> Sequence[int]:
        """The ranks that clients can have, given the model's `rank`. Of m ranks, client k has number k mod m."""
        return [rank]

    def relative_scales(self, ranks: np.ndarray, rank: int) -> np.ndarray:
        """The scale s of clients with these ranks, as a multiple of that of the model, which has `rank`."""
        return np.ones(len(ranks))

    def aggregate(self, server: Server, components: Tensor, held: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Combine the senders' adapters. See `Adapters` for what a component is.

        Args:
            server: The round's server.
            components: The senders' trained adapters at the model's scale, of shape (senders, rank, width). Those
                beyond a sender's rank are 0.
            held: Whether a component is within its sender's rank, of shape (senders, rank).
            shares: The senders' weights, which add up to 1, of shape (senders, 1, 1).

        Returns:
            The global adapter's new components, and any number of components to merge into the base.
        """
        raise NotImplementedError

    def check(self, context: TrainingContext, federation: Federation) -> None:
        rank = context.adapters.rank
        ranks = self.ranks_in_turn(rank)
        if not ranks:
            raise InputError(f"algo.ranks is empty. Give at least one, as in algo.ranks=[{rank}].")
        if max(ranks) > rank:
            raise InputError(
                f"algo.ranks goes up to {max(ranks)}, but the model's adapters have the rank {rank}. "
                f"Set model.lora.rank={max(ranks)}, or lower algo.ranks."
            )

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return Adapters(layout).names  # they are sent as components instead

    def declared_uploads(self, context: TrainingContext) -> Sequence[Upload]:
        return [Upload(COMPONENTS, (context.adapters.width,), slots=context.adapters.rank)]

    def run_round(self, server: Server) -> ServerState:
        context = server.context
        adapters = context.adapters
        state = server.state
        further_bytes = partial(self._download_bytes, server)
        replies = server.exchange(server.select(), self.train, keep="each", further_bytes=further_bytes)
        if not replies or not replies.weights.any():
            return state

        start, held, scales = self._start(context, state, replies.senders)
        shares = to_device(replies.weights / replies.weights.sum(), context.device, context.dtype)[:, None, None]
        components = adapters.scaled(start - replies[COMPONENTS], scales)
        global_adapter, change = self.aggregate(server, components, held, shares)

        mean = replies.mean_model
        weights = adapters.written(mean.weights, global_adapter)
        if len(change):
            merged = adapters.merged(weights, change)
            server.record_metric("train/base_change", (merged - weights).norm())
            weights = merged
            _, before = _merged_so_far(state)
            totals = to_device(np.array([before, before + len(change)]), context.device)
            state = replace(state, memory={**state.memory, MERGED: totals})
        return state.with_model(Model(weights, mean.buffers))

    def train(self, clients: Clients, server: ServerState) -> Trained:
        adapters = clients.context.adapters
        start, held, scales = self._start(clients.context, server, clients.ids)
        weights = adapters.written(server.weights, start)
        ranks = np.array(self.ranks_in_turn(adapters.rank))
        if (ranks == adapters.rank).all() and (self.relative_scales(ranks, adapters.rank) == 1).all():
            trained = clients.fit(weights)
        else:
            mask = held[..., None].to(start).expand_as(start)
            factors = adapters.written(torch.ones_like(server.weights), adapters.scaled(mask, scales))
            objective = Objective(tensors={"factors": factors})
            trained = clients.fit(weights, objective=objective, gradient=_gradient_at_own_rank)
        # The update is sent, not the factors: a fault that flipped the signs of both would not change their product.
        update = start - adapters.read(trained.weights)
        return replace(trained, uploads={COMPONENTS: update}, senders={COMPONENTS: held})

    def _ranks_of(self, ids: np.ndarray, rank: int) -> np.ndarray:
        return np.take(self.ranks_in_turn(rank), ids, mode="wrap")

    def _start(self, context: TrainingContext, server: ServerState, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The components that clients start from, at their own scale; which of them they hold; and that scale."""
        adapters = context.adapters
        ranks = self._ranks_of(ids, adapters.rank)
        held = to_device(np.arange(adapters.rank) < ranks[:, None], context.device)
        scales = to_device(self.relative_scales(ranks, adapters.rank), context.device, context.dtype)[:, None, None]
        if self.restarts:
            start = adapters.new(randomness.mix(randomness.key(context.seed, "adapter", server.round), ids))
        else:
            start = adapters.scaled(adapters.read(server.weights), 1 / scales)
        return start * held[..., None], held, scales

    def _download_bytes(self, server: Server, ids: np.ndarray) -> np.ndarray:
        """The bytes of each client's adapter and of the base's changes that it lacks. Marks it as up to date."""
        context = server.context
        adapters = context.adapters
        values = np.zeros(len(ids), np.int64)
        if not self.restarts:
            values += self._ranks_of(ids, adapters.rank) * adapters.width
        before_last, total = _merged_so_far(server.state)
        if total and len(ids):
            received = server.recall(MERGED, ids, torch.zeros((), dtype=torch.long, device=context.device))
            server.store(MERGED, ids, torch.full_like(received, total))
            missing = total - received.cpu().numpy()[:, None]
            sides = adapters.sides[adapters.within(context.server_only)]  # a W that trains comes with the model
            as_factors = missing * sides.sum(1)
            as_matrices = sides.prod(1)
            # A client that missed rounds gets W itself where that is smaller than all it missed.
            missed_rounds = missing > total - before_last
            values += np.where(missed_rounds, np.minimum(as_factors, as_matrices), as_factors).sum(1)
        return values * context.dtype.itemsize


def _merged_so_far(state: ServerState) -> list[int]:
    """How many components the base had taken in before its last change, and how many it has now."""
    return state.memory[MERGED].tolist() if MERGED in state.memory else [0, 0]


def _gradient_at_own_rank(step: Step) -> Tensor:
    """The gradient of an adapter with a lower rank and another scale. The mask also keeps DP-SGD's noise within it."""
    factors = step.tensor("factors")
    return factors * step.gradient(factors * step.weights)
