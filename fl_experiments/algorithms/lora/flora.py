import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fl_experiments.algorithms import Federation, InputError, LowRank, Server, ServerState, TrainingContext, Traits

PAPERS_RANKS = (64, 32, 16, 16, 8, 8, 4, 4, 4, 4)


def mixed_ranks(rank: int) -> list[int]:
    """The ten ranks of FLoRA's paper, scaled so that the largest is `rank`."""
    return [math.ceil(papers_rank * rank / max(PAPERS_RANKS)) for papers_rank in PAPERS_RANKS]


@dataclass(frozen=True)
class FLora(LowRank):
    """The clients' adapters are stacked and merged into the base, and each round has new ones (Wang et al., 2024).

    A client's α is in proportion to its rank, so all have the model's scale.
    """

    ranks: Sequence[int] | None
    restarts = True
    traits = Traits(
        exact_updates=True,
        own_server_step=True,
        partial_models=True,
        merges_adapters=True,
        activity="train/base_change",
    )

    def ranks_in_turn(self, rank: int) -> Sequence[int]:
        return mixed_ranks(rank) if self.ranks is None else self.ranks

    def check(self, context: TrainingContext, federation: Federation) -> None:
        super().check(context, federation)
        if context.work.keep_optimizer:
            raise InputError("FLoRA's adapters are new in every round. Remove local.keep_optimizer.")

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        """Merge an adapter from `init_from` into the base first, since the clients start from new ones."""
        adapters = context.adapters
        given = adapters.read(server.weights)
        emptied = adapters.written(server.weights, adapters.scaled(given, 0.0))
        return replace(server, weights=adapters.merged(emptied, given))

    def aggregate(self, server: Server, components: Tensor, held: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        adapters = server.context.adapters
        return adapters.read(server.state.weights), adapters.scaled(components, shares)[held]
