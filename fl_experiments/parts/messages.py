"""Uploads on their way to the server: what an exchange has declared, and a block's result as messages."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.algorithms.uploads import BUFFERS, UPDATE, WEIGHTS, Trained, Upload
from fl_experiments.core.layout import Layout, Segments
from fl_experiments.core.requests import DenseUpdates, Updates
from fl_experiments.core.transfer import to_device
from fl_experiments.errors import InputError

Encoding = Callable[[Sequence[int], int], int]
"""From the lengths of an upload's tensors, and the bytes of one value, to the bytes that are sent."""


def uncompressed(sizes: Sequence[int], value_bytes: int) -> int:
    """The `Encoding` that sends every value as it is."""
    return sum(sizes) * value_bytes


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
    accumulates: Mapping[str, float] = field(default_factory=dict)
    """The names of the clients' memory that grows by what they send here, each with its factor."""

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
        return replace(self, values=DenseUpdates(values[to_device(positions, values.device)]), **arrays)


def message_name(upload: Upload, slot: int | None) -> str:
    """The key of an upload, or of one of its slots, in a reduction and in a checkpoint."""
    return upload.name if slot is None else f"{upload.name}[{slot}]"


def slot_in(name: str) -> int | None:
    """The slot that a `message_name` was made from."""
    match = re.search(r"\[(\d+)\]$", name)
    return int(match[1]) if match else None


class SentPart:
    """The part of a flat vector that travels: all but the tensors that stay with the clients."""

    def __init__(self, segments: Segments, kept: Collection[str]) -> None:
        mask = segments.mask(kept)
        self.index = (~mask).nonzero()[:, 0] if mask.any() else None
        sent = {name: each for name, each in zip(segments.names, segments.tensors, strict=True) if name not in kept}
        self.names = list(sent)
        self.sizes = [tensor.numel() for tensor in sent.values()]
        self.bytes = sum(tensor.nbytes for tensor in sent.values())

    def of(self, flat: Tensor) -> Tensor:
        """This part of whole vectors."""
        return flat if self.index is None else flat[..., self.index]

    def of_updates(self, updates: Updates) -> Updates:
        return updates if self.index is None else DenseUpdates(self.of(updates.dense()))

    def into(self, flat: Tensor, values: Tensor) -> Tensor:
        """Whole vectors with new values for this part."""
        return values if self.index is None else flat.index_copy(-1, self.index, values)


class Shared:
    """What travels of a model: its `weights` and `buffers`, less the tensors that clients keep."""

    def __init__(self, layout: Layout, kept: Collection[str]) -> None:
        self.layout = layout
        self.weights = SentPart(layout.weights, kept)
        self.buffers = SentPart(layout.buffers, kept)
        self.has_infinite_buffers = any(each.isinf().any() for each in layout.buffers.tensors)  # as a mask has


class Declarations:
    """The uploads of one exchange.

    Attributes:
        uploads: Each by its name: the update or the weights, then the algorithm's own, then the buffers.
        sizes: For each name, the lengths of the tensors in one value.
        has_whole_models: Whether the clients' weights are sent as they are.
    """

    def __init__(self, wanted: Sequence[str | Upload], shared: Shared, models: int | None, encoding: Encoding) -> None:
        """With several `models` on the server, the update and the buffers have a slot for each."""
        self.shared = shared
        self.encoding = encoding
        self.has_whole_models = WEIGHTS in wanted
        for each in wanted:
            if not isinstance(each, Upload) and each not in (UPDATE, WEIGHTS, BUFFERS):
                raise InputError(f"{each!r} is no upload. Use 'update', 'weights', 'buffers', or an Upload(...).")
        uploads = [Upload(UPDATE, slots=models)] if UPDATE in wanted else []
        if self.has_whole_models:
            uploads.append(Upload(WEIGHTS, (shared.layout.weights.size,)))
        uploads += [each for each in wanted if isinstance(each, Upload)]
        if BUFFERS in wanted and shared.buffers.sizes:  # exact, since compression could make a variance negative
            uploads.append(Upload(BUFFERS, (sum(shared.buffers.sizes),), models, exact=True))
        self.uploads = {each.name: each for each in uploads}
        self.sizes = {
            each.name: shared.weights.sizes if each.shape is None else [math.prod(each.shape)] for each in uploads
        }
        if self.has_whole_models:
            self.sizes[WEIGHTS] = shared.layout.weights.sizes

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of one value of an upload, as the server gets it."""
        shape = self.uploads[name].shape
        return (sum(self.sizes[name]),) if shape is None else tuple(shape)

    def message_names(self, name: str) -> list[str]:
        """The names under which an upload is reduced: its own, or one for each slot."""
        upload = self.uploads[name]
        return [message_name(upload, slot) for slot in range(upload.slots)] if upload.slots else [name]

    def check(self, trained: Trained) -> None:
        """Refuse a block's result that does not agree with what was declared."""
        like_weights = (self.shared.layout.weights.size,)
        for name, values in trained.uploads.items():
            if name not in self.uploads:
                shape = tuple(values.shape[1:])
                declaration = f"Upload({name!r})" if shape == like_weights else f"Upload({name!r}, shape={shape})"
                raise InputError(
                    f"The algorithm sends the upload '{name}', but does not declare it. Let its "
                    f"declared_uploads(context) return [{declaration}], or name that in exchange(uploads=...)."
                )
            upload = self.uploads[name]
            slots = (upload.slots,) if upload.slots and name != UPDATE else ()
            shape = (len(trained.steps), *slots, *(like_weights if upload.shape is None else upload.shape))
            if values.shape != shape:
                raise InputError(
                    f"The upload '{name}' has the shape {list(values.shape)}, but is declared as {list(shape)}."
                )

    def bytes_of(self, trained: Trained) -> np.ndarray:
        """What each client of a block sends to one receiver."""
        total = np.zeros(len(trained.steps), np.int64)
        for name in self._sent_by(trained):
            upload = self.uploads[name]
            encoding = uncompressed if upload.exact else self.encoding
            value_bytes = trained.uploads.get(name, trained.steps).element_size()
            size = self.shared.buffers.bytes if name == BUFFERS else encoding(self.sizes[name], value_bytes)
            count = self._senders(upload, trained).sum(1) if upload.slots else 1
            total += count * size
        return total

    def messages(
        self, clients: np.ndarray, keys: np.ndarray, trained: Trained, update: Updates | None, weights: np.ndarray
    ) -> Iterator[Message]:
        """A block's uploads. `update` is the default one, and `weights` apply where the algorithm gives none."""
        late = np.zeros(len(clients), bool) if trained.late is None else trained.late
        with np.errstate(divide="ignore"):
            for_means = trained.log_weights.get(UPDATE, np.log(weights))
        for name in self._sent_by(trained):
            upload = self.uploads[name]
            by_default = for_means if upload.reduce == "mean" else np.zeros(len(clients))
            log_weights = trained.log_weights.get(name, by_default)
            accumulates = {kept: factor for kept, (sent, factor) in trained.accumulates.items() if sent == name}
            values = self._values(upload, trained, update)
            whole = Message(upload, None, clients, keys, values, self.sizes[name], log_weights, late, accumulates)
            if upload.slots:
                yield from _by_slot(whole, self._senders(upload, trained))
            else:
                yield whole

    def _sent_by(self, trained: Trained) -> list[str]:
        """The names of the uploads that a block sends, and that are not empty."""
        models = [UPDATE, WEIGHTS] if self.has_whole_models else [UPDATE]
        names = dict.fromkeys([*models, *trained.uploads, BUFFERS])
        return [name for name in names if name in self.uploads and any(self.sizes[name])]

    def _values(self, upload: Upload, trained: Trained, update: Updates | None) -> Updates:
        if upload.name == BUFFERS:
            return DenseUpdates(self.shared.buffers.of(trained.buffers))
        if upload.name not in trained.uploads:
            return update if upload.name == UPDATE and update is not None else DenseUpdates(trained.weights)
        values = trained.uploads[upload.name]
        values = self.shared.weights.of(values) if upload.shape is None else values
        return DenseUpdates(values.reshape(len(values), values[0].numel()).to(trained.steps))

    def _senders(self, upload: Upload, trained: Trained) -> np.ndarray:
        """Which clients send which of an upload's slots."""
        if upload.name in (UPDATE, BUFFERS) and trained.model_index is not None:
            return F.one_hot(trained.model_index, upload.slots or 1).bool().cpu().numpy()
        senders = trained.senders.get(upload.name)
        if senders is None or senders.shape != (len(trained.steps), upload.slots):
            raise InputError(f"The upload '{upload.name}' has slots. Say in Trained.senders which clients send which.")
        return senders.bool().cpu().numpy()


def _by_slot(whole: Message, senders: np.ndarray) -> Iterator[Message]:
    """A message for each slot that somebody sends. A client's value may stand for all of its slots."""
    values = whole.values.dense().reshape(len(senders), -1, sum(whole.sizes)).expand(-1, senders.shape[1], -1)
    for slot in np.flatnonzero(senders.any(0)).tolist():
        yield replace(whole, slot=slot).with_values(values[:, slot]).sent_by(np.flatnonzero(senders[:, slot]))
