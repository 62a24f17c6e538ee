"""BatchNorm's statistics, measured in one pass over the training rows."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_experiments.algorithms import Federation, Model, TrainingContext
from fl_experiments.engines.feed import prepared
from fl_experiments.models.structure import is_frozen


def batch_norms(context: TrainingContext) -> list[_BatchNorm]:
    """The layers whose running statistics training moves."""
    layers = (layer for layer in context.module.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in layers if layer.track_running_stats and not is_frozen(layer)]


@torch.no_grad()
def measured_buffers(context: TrainingContext, federation: Federation, model: Model, batch_size: int) -> Tensor:
    """The model's buffers with the means over all batches of their statistics. Each batch is one client's."""
    layers: list[nn.Module] = [*batch_norms(context)]
    momenta = [layer.momentum for layer in layers]
    context.layout.write(model)
    context.module.eval()
    seen = 0
    try:
        for rows in _batches(federation, batch_size):
            seen += len(rows)
            for layer in layers:
                layer.train()
                layer.momentum = len(rows) / seen  # type: ignore[assignment]
            batch = prepared(context, federation.rows.take(rows), rows.astype(np.uint64), training=False)
            context.task.forward(context.module, batch)
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.eval()
            layer.momentum = momentum
    return context.layout.read().buffers


def _batches(federation: Federation, batch_size: int) -> Iterator[np.ndarray]:
    """Each client's rows in batches of nearly equal size. A batch of one row is left out, since it has no variance."""
    for client in federation.trainable.tolist():
        rows = federation.train[client]
        count = max(-(-len(rows) // batch_size), 1)
        yield from (batch for batch in np.array_split(rows, count) if len(batch) > 1)
