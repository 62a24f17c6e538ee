"""The way of every upload: a list of stages at the clients, then one reducer at the server."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import BUFFERS, UPDATE, Message, Reduced, Upload, message_name
from fl_experiments.core import randomness
from fl_experiments.core.requests import Trained
from fl_experiments.core.trees import moved
from fl_experiments.core.updates import Updates
from fl_experiments.parts.compression import Uncompressed
from fl_experiments.parts.declarations import Declarations
from fl_experiments.parts.privacy.gaussian import CentralPrivacy, gaussian
from fl_experiments.parts.reductions import ReducerState, RunningMean, Vectors
from fl_experiments.parts.robustness.collusion import Collusion
from fl_experiments.parts.robustness.faults import Faults
from fl_experiments.parts.robustness.reducers import Reducer
from fl_experiments.parts.stages import Accumulate, AddNoise, Clip, Compress, Corrupt, Stage, Traffic
from fl_experiments.records.client_state import ClientState


def stages_for(
    faults: Faults,
    faulty: np.ndarray,
    compression: Uncompressed,
    privacy: CentralPrivacy | None,
    state: ClientState,
    seed: int,
) -> list[Stage]:
    """The stages that these settings need, in their order."""
    stages: list[Stage] = [Corrupt(faults, faulty)] if len(faulty) and not faults.colludes else []
    if privacy and not privacy.central:
        stages += [Clip(privacy), AddNoise(privacy, seed)]
    if compression.lossy:
        stages.append(Compress(compression, state))
    if privacy and privacy.central:  # last, since compression after clipping would break the bound
        stages.append(Clip(privacy))
    return [*stages, Accumulate(state)]


class Pipeline:
    """In each round, call `begin`, then `add` for each block of clients, then `finish`.

    Attributes:
        server_stages: What the server does to uploads before the reducer, such as discounting stale ones.
        traffic: What this round's clients have sent.
        reduction: Holds this round's uploads.
        late: Holds those that will arrive only in the next round.
    """

    def __init__(
        self,
        declared: Declarations,
        stages: Sequence[Stage],
        reducer: Reducer,
        compression: Uncompressed,
        privacy: CentralPrivacy | None,
        seed: int,
        collusion: Collusion | None = None,
    ) -> None:
        self.declared, self.stages, self.reducer = declared, stages, reducer
        self.compression, self.privacy, self.seed = compression, privacy, seed
        self.collusion, self.late = collusion, reducer.start()
        self.server_stages: list[Stage] = []
        self.reducer_memory: Vectors = {}

    @property
    def is_divisible(self) -> bool:
        """Whether each rank may pass only its own clients through. A robust rule or a collusion needs all of them."""
        return isinstance(self.late, RunningMean) and self.collusion is None

    @property
    def has_uploads(self) -> bool:
        """Whether any upload has come in this round."""
        return bool(self.reduction.log_totals or (self.collusion and self.collusion.waiting))

    def begin(self, round: int) -> None:
        """The uploads that were late in the last round are the first of this one."""
        self.traffic, self.reduction, self.late = Traffic(round), self.late, self.reducer.start()

    def add(
        self, clients: np.ndarray, keys: np.ndarray, trained: Trained, update: Updates, weights: np.ndarray
    ) -> None:
        """Take a block's uploads. `update` is the default one, and `weights` apply where the algorithm gives none."""
        self.declared.check(trained, self.privacy, self.reducer)
        messages = list(self._messages(clients, keys, trained, update, weights))
        self.traffic.clients += len(clients)
        if self.collusion:
            honest = self.collusion.hold_back(messages, trained.accumulates)
            self.collusion.observe(self._send(honest, trained.accumulates))
        else:
            self._send(messages, trained.accumulates)

    def _send(self, messages: list[Message], accumulates: Mapping[str, tuple[str, float]]) -> list[Message]:
        """Pass a block's messages through the stages to the reducer. Returns them as the clients sent them."""
        self.traffic.accumulates = accumulates
        sent = self._through(self.stages, messages)
        arrived = self._through(self.server_stages, sent)
        self.late.add([each.counting(each.late) for each in arrived if each.late.any()])
        self.reduction.add([each.counting(~each.late) if each.late.any() else each for each in arrived])
        return sent

    def _through(self, stages: Sequence[Stage], messages: list[Message]) -> list[Message]:
        for stage in stages if messages else ():
            messages = stage(messages, self.traffic)
        return messages

    def _messages(
        self, clients: np.ndarray, keys: np.ndarray, trained: Trained, update: Updates, weights: np.ndarray
    ) -> Iterator[Message]:
        """Turn a block's uploads into messages, and count their bytes."""
        late = np.zeros(len(clients), bool) if trained.late is None else trained.late
        with np.errstate(divide="ignore"):
            for_means = trained.log_weights.get(UPDATE, np.log(weights))
        for upload, values, senders in self.declared.sent_by(trained, update):
            sizes = upload.sizes(self.declared.weights)
            default = for_means if upload.reduce == "mean" else np.zeros(len(clients))
            log_weights, each = trained.log_weights.get(upload.name, default), self._bytes(upload, sizes, trained)
            whole = Message(upload, None, clients, keys, values, sizes, log_weights, late)
            for message in [whole] if senders is None else _by_slot(whole, senders):
                self.traffic.bytes += len(message.clients) * each
                yield message

    def bytes_of(self, trained: Trained, update: Updates) -> np.ndarray:
        """What each client of a block would send."""
        self.declared.check(trained, self.privacy, self.reducer)
        total = np.zeros(len(trained.steps), np.int64)
        for upload, _, senders in self.declared.sent_by(trained, update):
            each = self._bytes(upload, upload.sizes(self.declared.weights), trained)
            total += each if senders is None else each * senders.sum(1)
        return total

    def _bytes(self, upload: Upload, sizes: list[int], trained: Trained) -> int:
        """The size of one client's message."""
        if upload.name == BUFFERS:
            return self.declared.buffers.bytes
        value_bytes = trained.uploads.get(upload.name, trained.steps).element_size()
        return (Uncompressed() if upload.exact else self.compression).bytes(sizes, value_bytes)

    def finish(self, expected_clients: int, like: Tensor) -> Reduced:
        """The reduced uploads. Under central privacy every declared one gets noise, also if nobody sent it."""
        for forged, accumulates in self.collusion.release() if self.collusion else ():
            self._send(forged, accumulates)
        state = ReducerState(randomness.key(self.seed, "reducer", self.traffic.round), self.reducer_memory)
        means, values, received = self.reduction.result(state), {}, {}
        for upload in self.declared.uploads.values():
            size, slots = sum(upload.sizes(self.declared.weights)), (upload.slots,) if upload.slots else ()
            names = [message_name(upload, slot) for slot in range(upload.slots)] if upload.slots else [upload.name]
            parts = []
            for name in names:
                mean = means[name] if name in means else like.new_zeros(size)
                parts.append(self._reduced(upload, name, mean, expected_clients))
            values[upload.name] = (torch.stack(parts) if slots else parts[0]).reshape(slots + upload.shape_of(size))
            noisy = bool(self.privacy and self.privacy.central)  # whether anybody came is then a secret
            received[upload.name] = [name in means for name in names] if slots else noisy or upload.name in means
        return Reduced(values, received)

    def _reduced(self, upload: Upload, name: str, mean: Tensor, expected_clients: int) -> Tensor:
        weight = (
            math.exp(self.reduction.log_totals.get(name, -math.inf)) if self.privacy or upload.reduce == "sum" else 1
        )
        if self.privacy is None or not self.privacy.central:
            return mean * weight if upload.reduce == "sum" else mean
        rng = self.privacy.generator(self.seed, "noise", self.traffic.round, name)
        total = mean * round(weight) + gaussian(mean, self.privacy.std, rng)
        return total if upload.reduce == "sum" else total / expected_clients

    def state(self) -> dict[str, Any]:
        """For a checkpoint: the late uploads, and what the reducer remembers."""
        return {
            "late": dict(self.late.held),
            "late_log_weights": dict(self.late.log_totals),
            "reducer_memory": dict(self.reducer_memory),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        device = self.declared.weights.kept.device
        self.reducer_memory = moved(dict(state.get("reducer_memory", {})), device)
        self.late.held = moved(dict(state["late"]), device)
        self.late.log_totals = dict(state["late_log_weights"])


def _by_slot(whole: Message, senders: np.ndarray) -> Iterator[Message]:
    """A message for each slot that somebody sends. A client's value may stand for all of its slots."""
    values = whole.values.dense().reshape(len(senders), -1, sum(whole.sizes)).expand(-1, senders.shape[1], -1)
    for slot in np.flatnonzero(senders.any(0)).tolist():
        yield replace(whole, slot=slot).with_values(values[:, slot]).sent_by(np.flatnonzero(senders[:, slot]))
