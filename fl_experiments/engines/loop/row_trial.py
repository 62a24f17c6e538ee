"""Before a private fit: refuse a model or loss that mixes rows, and find how many rows can be taken at once."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_experiments.core import randomness
from fl_experiments.core.loss import Batch
from fl_experiments.core.objective import Objective
from fl_experiments.core.requests import Fit
from fl_experiments.engines.feed import cloned
from fl_experiments.engines.learner import ClientConstants, Piece, RowsOfPiece
from fl_experiments.engines.loop.by_row import many_rows, one_row, single_rows
from fl_experiments.engines.loop.learner import ModuleLearner, batch_norm_guarded
from fl_experiments.errors import InputError, is_out_of_memory
from fl_experiments.models.state import left_unchanged
from fl_experiments.models.structure import hooked_part, is_frozen
from fl_experiments.tasks.context import TrainingContext

TRIAL_ROWS = 6
# The most bytes of gradients for the rows that are taken at once
CPU_BYTES = 8 << 20
ACCELERATOR_BYTES = 256 << 20
MOST_ROWS_AT_ONCE = 4096


def require_layers_for_single_rows(module: nn.Module) -> None:
    """Refuse torch's layers that are known to let one row act on the others."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and not (is_frozen(layer) and layer.track_running_stats):
            raise InputError(
                f"privacy=example clips each row's gradient, but the BatchNorm '{name}' mixes the rows of a batch. "
                "Use model.norm=group, or freeze that layer."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(
                f"The embedding '{name}' rescales the vectors that a row reads, without noise, which voids "
                "privacy=example. Remove its max_norm."
            )


def rows_at_once(context: TrainingContext, request: Fit, batch: Batch) -> int:
    """Try the objective of a request for one client on a batch of `TRIAL_ROWS` rows. 1 means one row after another."""
    learner = ModuleLearner(context)
    learner.constants = ClientConstants.of(context, request)
    learner.variables = request.objective.variables
    context.layout.write(request.start.at(0))
    with batch_norm_guarded(context.module), torch.enable_grad():
        if _mixes_rows(learner, request, batch):
            raise InputError(
                "privacy=example clips each row's gradient, but with this model and loss a row's result depends on "
                "other rows, in its batch or before it. Compute each row by itself, or use privacy=local."
            )
        # A sequence goes alone so that it is not padded: the padding would come from the other rows' lengths.
        if context.task.spec.sequential or hooked_part(context.module):
            return 1
        try:
            with context.training(under_vmap=True):
                values = _values_under_vmap(learner, request.objective, batch)
        except Exception as error:  # a user's code may raise anything under vmap
            if is_out_of_memory(error):
                raise
            values = None
    if values is None:
        return 1
    room = (CPU_BYTES if context.device.type == "cpu" else ACCELERATOR_BYTES) // context.dtype.itemsize
    return int(np.clip(room * TRIAL_ROWS // max(values, 1), 1, MOST_ROWS_AT_ONCE))


def _values_under_vmap(learner: ModuleLearner, objective: Objective, batch: Batch) -> int | None:
    """How many values the batch's gradients hold. None if `vmap` gives other gradients than single rows do."""
    context = learner.context

    def total(passes: Iterable[RowsOfPiece]) -> Tensor:
        sums = {number: weight.new_zeros(weight.shape) for number, weight in enumerate(learner.weights)}
        for gradients, loss, _ in passes:
            ones = torch.ones(1, len(loss.total), dtype=context.dtype, device=context.device)
            gradients.add_clipped(sums, ones, clip=ones[:, 0])
        return context.layout.weights.join(list(sums.values()))

    with left_unchanged(context.module) as state:
        context.module.train()
        values = many_rows(learner, objective, Piece(cloned(batch)))[0].values()
        if state.changed():  # it would keep a value that means nothing outside of vmap
            return None
        context.module.eval()  # dropout's masks would differ
        together = total([many_rows(learner, objective, Piece(cloned(batch)))])
        alone = total(one_row(learner, objective, [row]) for row in single_rows(cloned(batch)))
    return values if (together - alone).norm() <= _rounding(context) * alone.norm() else None


def _rounding(context: TrainingContext) -> float:
    """How far two ways to compute the same thing may differ, relative to its size. A GPU may convolve in TF32."""
    if context.bfloat16:
        return 0.1
    return 1e-8 if context.dtype == torch.float64 else 1e-2


def _mixes_rows(learner: ModuleLearner, request: Fit, batch: Batch) -> bool:
    """Whether the loss of some rows changes with the rows beside them, or with those of the pass before."""
    context = learner.context
    half = TRIAL_ROWS // 2
    rounding = _rounding(context)

    def losses(*batches: Batch, seed: int = 0) -> Tensor:
        """Those of the last batch, after a pass on each of the others."""
        with left_unchanged(context.module), torch.no_grad():
            context.module.train()
            randomness.seed_globals(seed, context.device)
            return [request.objective.loss(learner.view(Piece(cloned(each)))).total for each in batches][-1]

    def differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
        return bool((first - second).abs().max() > tolerance * first.abs().max())

    # Batches of one shape get the same dropout masks and the same kernels, so these must agree closely.
    rows = list(range(half)) + [0] * half  # the first half, with other neighbours
    other = {name: column[rows] for name, column in batch.items()}
    if "length" in batch:  # it decides the shape of packed sequences
        other["length"] = batch["length"]
    if differ(losses(batch, batch)[:half], losses(other, other)[:half], min(rounding, 1e-5)):
        return True
    together = losses(batch)
    if differ(together, losses(batch, seed=1), 0):  # with dropout, a row alone cannot be compared
        return False
    with left_unchanged(context.module):
        context.module.train()
        alone = one_row(learner, request.objective, single_rows(cloned(batch))[:1])[1].total
    return differ(together, torch.cat([alone, together[1:]]), rounding)
