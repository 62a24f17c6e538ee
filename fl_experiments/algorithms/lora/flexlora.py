import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Adapters,
    Federation,
    InputError,
    LowRank,
    Server,
    ServerState,
    TrainingContext,
    Traits,
)
from fl_experiments.algorithms.lora.flora import mixed_ranks


@dataclass(frozen=True)
class FlexLora(LowRank):
    """Each client gets the leading singular vectors of the mean of the clients' s·B·A (Bai et al., NeurIPS 2024).

    All clients have the model's α. The global model is what a client of the model's rank would get.
    """

    ranks: Sequence[int] | None
    traits = Traits(exact_updates=True, own_server_step=True, partial_models=True)

    def ranks_in_turn(self, rank: int) -> Sequence[int]:
        return mixed_ranks(rank) if self.ranks is None else self.ranks

    def relative_scales(self, ranks: np.ndarray, rank: int) -> np.ndarray:
        return rank / ranks

    def check(self, context: TrainingContext, federation: Federation) -> None:
        super().check(context, federation)
        if context.work.keep_optimizer:
            raise InputError("FlexLoRA's factors have another basis in every round. Remove local.keep_optimizer.")

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        """Order an adapter from `init_from` by singular value, so that a client of low rank gets its largest part."""
        given = context.adapters.read(server.weights)
        ordered, _ = truncated_svd(context.adapters, given, given)
        return replace(server, weights=context.adapters.written(server.weights, ordered))

    def aggregate(self, server: Server, components: Tensor, held: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        adapters = server.context.adapters
        stack = adapters.scaled(components, shares)[held]
        adapter, error = truncated_svd(adapters, stack, adapters.read(server.state.weights))
        server.record_metric("train/truncation_error", error)
        return adapter, stack[:0]  # nothing is merged into the base


def truncated_svd(adapters: Adapters, stack: Tensor, before: Tensor) -> tuple[Tensor, float]:
    """The best adapter of the model's rank for a stack's product, and its error as a share of that product's norm.

    Where the product has a lower rank, B is 0 and A stays as `before`: a singular vector would be rounding noise
    there, and an A of 0 would never train.
    """
    best = adapters.scaled(before, 0.0).cpu()
    lost_squares = 0.0
    all_squares = 0.0
    for (b, a), (new_b, new_a) in zip(adapters.split(stack.cpu().double()), adapters.split(best), strict=True):
        basis, triangle = torch.linalg.qr(a.T)  # so the product is never formed at its full size
        u, values, vh = torch.linalg.svd(b @ triangle.T, full_matrices=False)
        rounding = 100 * torch.finfo(stack.dtype).eps * values[0]
        rank = min(adapters.rank, int((values > rounding).sum()))
        rows = vh[:rank] @ basis.T
        signs = rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()  # an SVD leaves them open
        new_a[:rank] = rows * signs
        new_b[:, :rank] = u[:, :rank] * values[:rank] * signs.T
        lost_squares += float(values[rank:].square().sum())
        all_squares += float(values.square().sum())
    return best.to(stack.device), math.sqrt(lost_squares / (all_squares or 1))
