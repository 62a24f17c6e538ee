"""What happens to uploads between a client's training and the reducer. Every stage has the signature `Stage`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import UPDATE, Message
from fl_experiments.core.transfer import uploaded
from fl_experiments.parts.compression import Uncompressed
from fl_experiments.parts.privacy.gaussian import CentralPrivacy, gaussian
from fl_experiments.parts.robustness.faults import Faults
from fl_experiments.records.client_state import ClientState


@dataclass
class Traffic:
    """What the stages know and count of one round."""

    round: int
    clients: int = 0
    clipped: Tensor | int = 0
    """It stays on the device until the round ends."""
    bytes: int = 0
    accumulates: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """The present block's `Trained.accumulates`."""

    def absorb(self, other: "Traffic") -> None:
        """Add what another rank has counted."""
        self.clients += other.clients
        self.clipped += other.clipped
        self.bytes += other.bytes


Stage = Callable[[list[Message], Traffic], list[Message]]


@dataclass(frozen=True, eq=False)
class Corrupt:
    """Faulty clients spoil their uploads."""

    faults: Faults
    faulty: np.ndarray

    def __call__(self, messages: list[Message], traffic: Traffic) -> list[Message]:
        return [each if each.upload.exact else self.faults.corrupt(each, self.faulty) for each in messages]


@dataclass(frozen=True, eq=False)
class Compress:
    """Uploads become what the server decodes. With error feedback, a client adds what was lost to its next one."""

    compression: Uncompressed
    state: ClientState

    def __call__(self, messages: list[Message], traffic: Traffic) -> list[Message]:
        # A difference from what the server holds corrects itself, and error feedback would correct it twice.
        tracked = {upload for upload, _ in traffic.accumulates.values()} - {UPDATE}
        names = list(dict.fromkeys(each.upload.name for each in messages if not each.upload.exact))
        return [
            each if each.upload.exact else self._decoded(each, names.index(each.upload.name), each.name not in tracked)
            for each in messages
        ]

    def _decoded(self, message: Message, number: int, feedback: bool) -> Message:
        values, lost = message.values.dense(), f"lost {message.name}"
        if feedback := feedback and self.compression.remembers_error:
            values = values + self.state.recall(lost, message.clients, torch.zeros_like(values[0]))
        purpose = number if message.slot is None else (message.slot + 1) << 8
        keys = uploaded(message.keys.view(np.int64) ^ purpose, values.device)
        decoded = self.compression(values, message.sizes, keys)
        if feedback:
            self.state.store(lost, message.clients, values - decoded)
        return message.with_values(decoded)


@dataclass(frozen=True, eq=False)
class Clip:
    """All of a client's uploads are scaled together, to a norm of at most the round's clip."""

    privacy: CentralPrivacy

    def __call__(self, messages: list[Message], traffic: Traffic) -> list[Message]:
        norms = torch.stack([each.values.norms() for each in messages]).norm(dim=0)
        traffic.clipped += (norms > (bound := self.privacy.bound)).sum()
        factors = bound / norms.clamp(min=bound)
        return [each.with_values(each.values.dense() * factors[:, None]) for each in messages]


@dataclass(frozen=True, eq=False)
class AddNoise:
    """Under local privacy, each client adds noise to its own uploads."""

    privacy: CentralPrivacy
    seed: int
    sent: Counter[tuple[int, int]] = field(default_factory=Counter)
    """This round's uploads, by round and client. In asynchronous training a client may send several."""

    def __call__(self, messages: list[Message], traffic: Traffic) -> list[Message]:
        if self.sent and next(iter(self.sent))[0] != traffic.round:
            self.sent.clear()
        noisy = [each.values.dense().clone() for each in messages]
        for position, client in enumerate(messages[0].clients):
            earlier = self.sent[traffic.round, client]  # the same noise twice could be subtracted away
            self.sent[traffic.round, client] += 1
            rng = self.privacy.generator(self.seed, "noise", traffic.round, client, *[earlier] * bool(earlier))
            for values in noisy:
                values[position] += gaussian(values[position], self.privacy.std, rng)
        return [each.with_values(values) for each, values in zip(messages, noisy, strict=True)]


@dataclass(frozen=True, eq=False)
class Accumulate:
    """Clients add what they really sent to their memory, as `Trained.accumulates` asks."""

    state: ClientState

    def __call__(self, messages: list[Message], traffic: Traffic) -> list[Message]:
        for name, (upload, factor) in traffic.accumulates.items():
            message = next(each for each in messages if each.name == upload)
            sent = message.values.dense().reshape(len(message.clients), *message.upload.shape_of(-1))
            before = self.state.recall(name, message.clients, torch.zeros_like(sent[0]))
            self.state.store(name, message.clients, before + factor * sent)
        return messages
