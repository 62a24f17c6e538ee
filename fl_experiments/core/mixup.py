"""Mixup (Zhang et al., ICLR 2018): a row is blended with a partner from its own batch, and so is any loss on it."""

from collections.abc import Callable

import numpy as np
import torch

from fl_experiments.core import randomness
from fl_experiments.core.loss import Batch, Loss
from fl_experiments.core.transfer import to_device

PARTNER = "partner/"
"""The prefix of the columns that hold the partner's labels."""
PARTNER_SHARE = "partner_share"


def mixed_batch(batch: Batch, keys: np.ndarray, real: np.ndarray, alpha: float, parts: int) -> Batch:
    """Blend each row with a partner. The row keeps the larger share, which is drawn from Beta(alpha, alpha).

    Args:
        batch: The rows of one or more batches, end to end.
        keys: Each row's random key, of shape (..., width), where the last axis runs over one batch.
        real: Which of those rows are no padding.
        alpha: The larger, the more even the shares.
        parts: With n, every n-th row belongs to the same one of n interleaved batches.
    """
    from scipy.special import betaincinv

    x = batch["x"]
    partner = to_device(_partners(keys, real, parts), x.device)
    lower_half = randomness.fractions(keys, randomness.key("mixup's share")).reshape(-1) / 2
    share = to_device(betaincinv(alpha, alpha, lower_half), x.device, x.dtype)
    labels = {PARTNER + name: column[partner] for name, column in batch.items() if name not in ("x", "key")}
    return batch | labels | {"x": x.lerp(x[partner], share.view(-1, *[1] * (x.dim() - 1))), PARTNER_SHARE: share}


def _partners(keys: np.ndarray, real: np.ndarray, parts: int) -> np.ndarray:
    """A random permutation of each batch's real rows, which does not depend on how much padding follows them."""
    row = np.arange(keys.size).reshape(keys.shape)
    width = keys.shape[-1]
    group = np.where(real, row // width * parts + row % width % parts, -1 - row).reshape(-1)
    draws = randomness.mix(keys, randomness.key("mixup's partner")).reshape(-1)
    partner = np.empty(keys.size, np.int64)
    partner[np.argsort(group, kind="stable")] = np.lexsort((draws, group))
    return partner


def mixed_loss(loss_on: Callable[[Batch], Loss], batch: Batch) -> Loss:
    """The loss on a batch. On a mixed one, the blend of those with a row's own labels and its partner's."""
    own = loss_on(batch)
    if PARTNER_SHARE not in batch:
        return own
    other = loss_on(batch | {name.removeprefix(PARTNER): batch[name] for name in batch if name.startswith(PARTNER)})
    share = batch[PARTNER_SHARE]

    def blend(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return (1 - share) * first + share * second

    shares = {
        name: (blend(numerator, other.shares[name][0]), blend(denominator, other.shares[name][1]))
        for name, (numerator, denominator) in own.shares.items()
    }
    return Loss(blend(own.total, other.total), blend(own.denominator, other.denominator), shares)
