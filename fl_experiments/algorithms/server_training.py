"""SGD at the server, which trains a few tensors such as a head on values that the clients have sent."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.algorithms import Work


@torch.enable_grad()
def descend(
    tensors: Sequence[Tensor],
    loss: Callable[..., Tensor],
    columns: Sequence[Tensor],
    work: Work,
    rate: float,
    rng: np.random.Generator,
) -> list[Tensor]:
    """Run plain SGD on shuffled batches, and return the trained tensors.

    Args:
        tensors: Where to start. They are not changed.
        loss: Called as `loss(*batch, *tensors)`, where the batch has some rows of each column.
        columns: The training data, such as inputs and labels.
        work: Gives the epochs and the batch size.
        rate: The learning rate.
        rng: Shuffles the rows.
    """
    rows = len(columns[0])
    if not rows:
        return list(tensors)
    trained = [tensor.detach().clone().requires_grad_() for tensor in tensors]
    for _ in range(work.epochs or 1):
        order = torch.from_numpy(rng.permutation(rows)).to(columns[0].device)
        split_columns = [column[order].split(work.batch_size or rows) for column in columns]
        for batch in zip(*split_columns, strict=True):
            gradients = torch.autograd.grad(loss(*batch, *trained), trained)
            with torch.no_grad():
                for tensor, gradient in zip(trained, gradients, strict=True):
                    tensor.sub_(gradient, alpha=rate)
    return [tensor.detach() for tensor in trained]


def head_loss(features: Tensor, labels: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """The loss of softmax regression."""
    return F.cross_entropy(F.linear(features, matrix, bias), labels)
