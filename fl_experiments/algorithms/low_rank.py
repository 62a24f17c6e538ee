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
        """The clients' ranks, given the model's. Of m ranks, client k has number k mod m."""
        return [rank]

    def relative_scales(self, ranks: np.ndarray, rank: int) -> np.ndarray:
        """The scale s of clients with these ranks, as a multiple of that of the model, which has `rank`."""
        return np.ones(len(ranks))

    def aggregate(self, server: Server, components: Tensor, held: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The server's rule. `server.context.adapters` says what components are.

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
        if not (ranks := self.ranks_in_turn(rank)):
            raise InputError(f"algo.ranks is empty. Give at least one, as in algo.ranks=[{rank}].")
        if max(ranks) > rank:
            raise InputError(
                f"algo.ranks goes up to {max(ranks)}, but the model's adapters have the rank {rank}. "
                f"Set model.lora.rank={max(ranks)}, or lower algo.ranks."
            )

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return Adapters(layout).names  # they travel as components

    def declared_uploads(self, context: TrainingContext) -> Sequence[Upload]:
        return [Upload(COMPONENTS, (context.adapters.width,), slots=context.adapters.rank)]

    def run_round(self, server: Server) -> ServerState:
        context = server.context
        adapters = context.adapters
        state = server.state
        replies = server.exchange(server.select(), self.train, keep="each", further_bytes=partial(self._send, server))
        if not replies or not replies.weights.any():
            return state
        start, held, scales = self._start(context, state, replies.senders)
        shares = to_device(replies.weights / replies.weights.sum(), context.device, context.dtype)[:, None, None]
        own, change = self.aggregate(server, adapters.scaled(start - replies[COMPONENTS], scales), held, shares)
        mean = replies.mean_model
        weights = adapters.written(mean.weights, own)
        if len(change):
            merged = adapters.merged(weights, change)
            server.record_metric("train/base_change", (merged - weights).norm())
            weights = merged
            before = _merged_so_far(state)[1]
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
            own = adapters.scaled(held[..., None].to(start).expand_as(start), scales)
            objective = Objective(tensors={"factors": adapters.written(torch.ones_like(server.weights), own)})
            trained = clients.fit(weights, objective=objective, gradient=_at_own_rank)
        # An update, since a fault that flips the signs of both factors would leave their product as it is.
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

    def _send(self, server: Server, ids: np.ndarray) -> np.ndarray:
        """Bring these clients up to date, and give the bytes of each one's adapter and of the base's changes."""
        context = server.context
        adapters = context.adapters
        values = self._ranks_of(ids, adapters.rank) * (0 if self.restarts else adapters.width)
        before_last, total = _merged_so_far(server.state)
        if total and len(ids):
            has = server.recall(MERGED, ids, torch.zeros((), dtype=torch.long, device=context.device))
            server.store(MERGED, ids, torch.full_like(has, total))
            lacks = total - has.cpu().numpy()[:, None]
            sides = adapters.sides[adapters.within(context.server_only)]  # a W that trains comes with the model
            as_factors = lacks * sides.sum(1)
            # A client that missed rounds gets W itself where that is smaller than all it missed.
            values += np.where(lacks > total - before_last, as_factors.clip(max=sides.prod(1)), as_factors).sum(1)
        return values * context.dtype.itemsize


def _merged_so_far(state: ServerState) -> list[int]:
    """How many components the base had taken in before its last change, and how many it has now."""
    return state.memory[MERGED].tolist() if MERGED in state.memory else [0, 0]


def _at_own_rank(step: Step) -> Tensor:
    """The gradient of an adapter with a lower rank and another scale. The mask also keeps DP-SGD's noise within it."""
    factors = step.tensor("factors")
    return factors * step.gradient(factors * step.weights)
