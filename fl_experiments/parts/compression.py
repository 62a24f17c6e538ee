"""Lossy forms of an upload. Each gives the values that the server decodes, and counts the bytes that were sent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import UPDATE
from fl_experiments.core import randomness
from fl_experiments.core.transfer import to_device
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.messages import Message, uncompressed
from fl_experiments.parts.part import ExchangeRecord, Part
from fl_experiments.records.client_state import ClientState

INDEX_BYTES = 4


@dataclass(frozen=True)
class Uncompressed:
    """Sends every value as it is. The lossy forms extend it."""

    lossy = False

    @property
    def remembers_error(self) -> bool:
        """Whether a client adds what was lost to its next upload."""
        return False

    def __call__(self, values: Tensor, sizes: Sequence[int], keys: Tensor) -> Tensor:
        """`values` is clients × coordinates, and `sizes` says where its tensors end."""
        return values

    def bytes(self, sizes: Sequence[int], value_bytes: int) -> int:
        return uncompressed(sizes, value_bytes)


@dataclass(frozen=True)
class Quantize(Uncompressed):
    """2 ** bits evenly spaced levels from each tensor's smallest value to its largest."""

    lossy = True
    bits: int
    stochastic: bool

    def __call__(self, values: Tensor, sizes: Sequence[int], keys: Tensor) -> Tensor:
        parts = []
        for number, part in enumerate(values.split(list(sizes), 1)):
            low, high = part.aminmax(dim=1, keepdim=True)
            spacing = (high - low) / (2**self.bits - 1)
            offset = randomness.uniform(keys, f"rounding {number}", part.shape[1]) if self.stochastic else 0.5
            level = ((part - low) / spacing.where(spacing > 0, 1) + offset).floor().clamp(max=2**self.bits - 1)
            parts.append(low + level * spacing)
        return torch.cat(parts, 1)

    def bytes(self, sizes: Sequence[int], value_bytes: int) -> int:
        return sum(math.ceil(size * self.bits / 8) + 2 * value_bytes for size in sizes)


@dataclass(frozen=True)
class TopK(Uncompressed):
    """The coordinates of largest magnitude in the whole upload, each with its index."""

    lossy = True
    fraction: float
    error_feedback: bool

    @property
    def remembers_error(self) -> bool:
        return self.error_feedback

    def __call__(self, values: Tensor, sizes: Sequence[int], keys: Tensor) -> Tensor:
        largest = values.abs().topk(self._count(sizes), sorted=False).indices
        return torch.zeros_like(values).scatter_(1, largest, values.gather(1, largest))

    def bytes(self, sizes: Sequence[int], value_bytes: int) -> int:
        return self._count(sizes) * (value_bytes + INDEX_BYTES)

    def _count(self, sizes: Sequence[int]) -> int:
        return max(1, round(self.fraction * sum(sizes)))


class Compression(Part):
    """Uploads become what the server decodes. With error feedback, a client adds what was lost to its next one."""

    def __init__(self, form: Uncompressed) -> None:
        self.form = form
        self.encoding = form.bytes

    def does(self) -> Iterator[Does]:
        yield Does(Fact.ALTERS_UPLOADS, "compression changes the uploads", "use compression=none")

    def rules_out(self) -> Iterator[RulesOut]:
        if isinstance(self.form, TopK):
            why = "compression=top_k leaves out what has changed little"
            yield RulesOut(Fact.WHOLE_MODELS, why, "use compression=quantize")

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        names = list(dict.fromkeys(each.upload.name for each in messages if not each.upload.exact))
        return [
            each if each.upload.exact else self._decoded(each, names.index(each.upload.name), exchange.client_state)
            for each in messages
        ]

    def _decoded(self, message: Message, number: int, state: ClientState) -> Message:
        values = message.values.dense()
        lost = f"lost {message.name}"
        # A difference from what the server holds corrects itself, and error feedback would correct it twice.
        has_feedback = self.form.remembers_error and (message.upload.name == UPDATE or not message.accumulates)
        if has_feedback:
            values = values + state.recall(lost, message.clients, torch.zeros_like(values[0]))
        purpose = number if message.slot is None else (message.slot + 1) << 8  # each message rounds by its own draws
        keys = to_device(message.keys.view(np.int64) ^ purpose, values.device)
        decoded = self.form(values, message.sizes, keys)
        if has_feedback:
            state.store(lost, message.clients, values - decoded)
        return message.with_values(decoded)
