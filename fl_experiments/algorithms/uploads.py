"""What clients send: how an algorithm declares it, and the form in which it passes through the pipeline."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import Tensor

from fl_experiments.core.layout import Segments
from fl_experiments.core.transfer import uploaded
from fl_experiments.core.updates import DenseUpdates, Updates
from fl_experiments.errors import InputError

UPDATE, BUFFERS = "update", "buffers"
"""The uploads that every algorithm has: the server's weights less a client's, and the client's buffers."""


@dataclass(frozen=True)
class Upload:
    """Declares something that each client sends, so that it is counted, compressed, made private and reduced rightly.

    Attributes:
        name: Its key in `Trained.uploads`, and in the `means` that `combine` gets.
        shape: Of one client's value. None means that of the model's weights, less the tensors that clients keep.
        slots: Makes it so many values of that shape, such as one for each class, of which a client sends only those
            that `Trained.senders` marks. Each slot is reduced over its own senders. Privacy does not cover this.
        reduce: "mean" is the config's aggregator and weighting. "sum" is its unweighted result times the senders.
        exact: Whether it is spared compression and simulated faults, as a count or a loss should be.
    """

    name: str
    shape: tuple[int, ...] | None = None
    slots: int | None = None
    reduce: Literal["mean", "sum"] = "mean"
    exact: bool = False

    def __post_init__(self) -> None:
        if self.reduce not in ("mean", "sum"):
            raise InputError(f"The upload '{self.name}' has reduce={self.reduce!r}. Use 'mean' or 'sum'.")

    def shape_of(self, size: int) -> tuple[int, ...]:
        """The shape of one value, given its length if it is like the weights."""
        return (size,) if self.shape is None else tuple(self.shape)

    def sizes(self, weights: "SentPart") -> list[int]:
        """The lengths of the tensors in one value."""
        return weights.sizes if self.shape is None else [math.prod(self.shape)]


class Reduced(dict[str, Tensor]):
    """A round's reduced uploads by name, each in its declared shape, after an axis of slots if it has those.

    What nobody sent is 0.
    """

    def __init__(self, values: Mapping[str, Tensor], received: Mapping[str, bool | list[bool]]) -> None:
        super().__init__(values)
        self._received = received

    def received(self, name: str) -> Tensor:
        """Whether anybody sent an upload: a boolean tensor, of shape (slots,) if it has those."""
        return uploaded(np.array(self._received[name]), self[UPDATE].device)


@dataclass(frozen=True, eq=False)
class Message:
    """One upload, or one of its slots, from the clients of a block that send it. Each array has an entry for each."""

    upload: Upload
    slot: int | None
    clients: np.ndarray
    keys: np.ndarray
    """For the clients' random draws."""
    values: Updates
    """Each client's value as a flat vector."""
    sizes: list[int]
    """The lengths of the tensors in that vector."""
    log_weights: np.ndarray
    late: np.ndarray
    """Whether a client's value reaches the server only in the next round."""

    @property
    def name(self) -> str:
        return message_name(self.upload, self.slot)

    def counting(self, counted: np.ndarray) -> "Message":
        """The same message, in which only the clients of this mask keep their weight."""
        return replace(self, log_weights=np.where(counted, self.log_weights, -np.inf))

    def with_values(self, values: Tensor) -> "Message":
        return replace(self, values=DenseUpdates(values))

    def sent_by(self, positions: np.ndarray) -> "Message":
        """The part of it that the clients at these ascending positions send."""
        if len(positions) == len(self.clients):
            return self
        values = self.values.dense()
        arrays = {name: getattr(self, name)[positions] for name in ("clients", "keys", "log_weights", "late")}
        return replace(self, values=DenseUpdates(values[uploaded(positions, values.device)]), **arrays)


def message_name(upload: Upload, slot: int | None) -> str:
    """The key of an upload, or of one of its slots, in a reduction and in a checkpoint."""
    return upload.name if slot is None else f"{upload.name}[{slot}]"


def slot_in(name: str) -> int | None:
    """The slot that a `message_name` was made from."""
    return int(found[1]) if (found := re.search(r"\[(\d+)\]$", name)) else None


class SentPart:
    """The part of a flat vector that travels: all but the tensors that stay with the clients."""

    def __init__(self, segments: Segments, kept: Collection[str]) -> None:
        self.kept = segments.mask(kept)
        self.index = (~self.kept).nonzero()[:, 0] if self.kept.any() else None
        sent = {name: each for name, each in zip(segments.names, segments.tensors, strict=True) if name not in kept}
        self.names, self.sizes = list(sent), [tensor.numel() for tensor in sent.values()]
        self.bytes = sum(tensor.nbytes for tensor in sent.values())

    def of(self, flat: Tensor) -> Tensor:
        """This part of whole vectors."""
        return flat if self.index is None else flat[..., self.index]

    def of_updates(self, updates: Updates) -> Updates:
        return updates if self.index is None else DenseUpdates(self.of(updates.dense()))

    def into(self, flat: Tensor, values: Tensor) -> Tensor:
        """Whole vectors with new values for this part."""
        return values if self.index is None else flat.index_copy(-1, self.index, values)
