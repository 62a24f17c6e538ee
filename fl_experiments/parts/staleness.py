"""The last change to an asynchronous upload: the server discounts it by its age."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import Asynchronous, Model
from fl_experiments.algorithms.uploads import BUFFERS, UPDATE
from fl_experiments.core.transfer import to_device
from fl_experiments.parts.messages import Message
from fl_experiments.parts.part import Block, ExchangeRecord, Part


class _StaleUpload(NamedTuple):
    """How much an upload counts, and the block and position at which to find the model that its client downloaded."""

    weight: float
    starts: Model
    position: int


class Discount(Part):
    """Scales uploads by the algorithm's `weight`. That is no weight in the mean, so stale ones make a shorter step."""

    def __init__(self, algorithm: Asynchronous) -> None:
        self.algorithm = algorithm
        self.uploads: dict[int, _StaleUpload] = {}
        """By the random key of their job, since a client may have several."""

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterator[Block]:
        self.uploads = {}
        for block in blocks:
            staleness = np.broadcast_to(block.staleness, len(block.clients))
            exchange.counts.count("train/staleness", staleness.sum(), len(staleness))
            weights = np.broadcast_to(self.algorithm.weight(staleness), len(staleness)).tolist()
            starts = block.start.for_clients(len(staleness))
            for position, (key, weight) in enumerate(zip(block.clients.keys.tolist(), weights, strict=True)):
                self.uploads[key] = _StaleUpload(weight, starts, position)
            yield block

    def on_arrival(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        return [each.with_values(self._discounted(each, exchange)) for each in messages]

    def _discounted(self, message: Message, exchange: ExchangeRecord) -> Tensor:
        shared = exchange.declared.shared
        values = message.values.dense()
        uploads = [self.uploads[key] for key in message.keys.tolist()]
        factors = to_device(np.array([each.weight for each in uploads]), values.device, values.dtype)[:, None]
        if message.upload.name == BUFFERS:  # they are sent whole, and move that part of the way
            present = shared.buffers.of(exchange.present.buffers)
            return values.where(values == present, present.lerp(values, factors))  # equal infinities stay
        if message.upload.exact:  # a count or a loss is no step, and does not shrink with age
            return values
        if self.algorithm.mixes_models and message.upload.name == UPDATE:
            starts = torch.stack([each.starts.weights[each.position] for each in uploads])
            values = values + shared.weights.of(exchange.present.weights - starts)
        return values * factors
