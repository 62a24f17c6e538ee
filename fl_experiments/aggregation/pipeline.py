"""The way of every upload: faults, compression and privacy at the client, then one reducer at the server."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.aggregation.compression import Uncompressed
from fl_experiments.aggregation.faults import Faults
from fl_experiments.aggregation.memory import ClientMemory
from fl_experiments.aggregation.privacy import CentralPrivacy, gaussian
from fl_experiments.aggregation.reducers import UPDATE, Mean, Reducer, RunningMean, Uploads
from fl_experiments.core.layout import Segments
from fl_experiments.core.requests import Trained
from fl_experiments.errors import InputError

BUFFERS = "buffers"


class Sent:
    """The part of a flat vector that travels: all but the tensors that stay with the clients."""

    def __init__(self, segments: Segments, kept: Collection[str]) -> None:
        self.kept = segments.mask(kept)
        self.index = (~self.kept).nonzero()[:, 0] if self.kept.any() else None
        sent = [tensor for name, tensor in zip(segments.names, segments.tensors, strict=True) if name not in kept]
        self.sizes, self.bytes = [tensor.numel() for tensor in sent], sum(tensor.nbytes for tensor in sent)

    def of(self, flat: Tensor) -> Tensor:
        return flat if self.index is None else flat[..., self.index]

    def into(self, flat: Tensor, values: Tensor) -> Tensor:
        return values if self.index is None else flat.index_copy(0, self.index, values)


@dataclass
class Pipeline:
    """Buffers go straight to the reducer: compression or noise could make a running variance negative."""

    weights: Sent
    memory: ClientMemory
    seed: int
    reducer: Reducer = field(default_factory=Mean)
    compression: Uncompressed = field(default_factory=Uncompressed)
    privacy: CentralPrivacy | None = None
    faults: Faults = field(default_factory=Faults)
    faulty: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def __post_init__(self) -> None:
        self.late = RunningMean()
        changes_uploads = self.privacy or self.compression.lossy or len(self.faulty) or self.weights.index is not None
        self.only_sums = type(self.reducer) is Mean and not changes_uploads
        """Whether an update may stay in factors."""

    def begin(self, round: int) -> None:
        self.round, self.reduction = round, self.reducer.start()
        self.clients = self.clipped = self.bytes = 0
        if self.late.means:
            self.reduction, self.late = self.late, RunningMean()

    def add(
        self, clients: np.ndarray, keys: np.ndarray, trained: Trained, uploads: Uploads, weights: np.ndarray
    ) -> None:
        """Take a block's uploads, each clients × coordinates, and its weights where the algorithm gives none."""
        size, late = len(self.weights.kept), trained.late
        sized = {name: each for name, each in uploads.items() if name != BUFFERS and each.shape[1] == size}
        if self.privacy and (sized.keys() != uploads.keys() or trained.log_weights or late is not None):
            raise InputError(
                "Privacy covers uploads of the model's size and equal weight, and this algorithm sends others. "
                "Use privacy=none."
            )
        vectors = {name: self.weights.of(each) for name, each in sized.items()}
        # A difference from what the server holds corrects itself, and error feedback would correct it twice.
        self.tracked = {upload for upload, _ in trained.accumulates.values()} - {UPDATE}
        if len(self.faulty) and (faulty := np.isin(clients, self.faulty)).any():
            vectors = self.faults.corrupt(vectors, faulty, keys)
        if self.privacy is None:
            vectors = self._compressed(vectors, clients, keys)
        elif self.privacy.central:  # compression after clipping would break the bound
            vectors = self._clipped(self.privacy, self._compressed(vectors, clients, keys))
        else:
            vectors = self._compressed(
                self._noisy(self.privacy, self._clipped(self.privacy, vectors), clients), clients, keys
            )
        for name, values in uploads.items():
            if name in vectors:
                self.bytes += len(clients) * self.compression.bytes(self.weights.sizes, values.element_size())
            elif name != BUFFERS:
                self.bytes += values.nbytes
        self.clients += len(clients)
        for name, (upload, factor) in trained.accumulates.items():
            before = self.memory.recall(name, clients, torch.zeros_like(vectors[upload][0]))
            self.memory.store(name, clients, before + factor * vectors[upload])

        with np.errstate(divide="ignore"):
            default = trained.log_weights.get(UPDATE, np.log(weights))
        log_weights = {name: trained.log_weights.get(name, default) for name in uploads}
        if late is not None and late.any():
            self.late.add(
                uploads | vectors, {name: np.where(late, each, -np.inf) for name, each in log_weights.items()}
            )
            log_weights = {name: np.where(late, -np.inf, each) for name, each in log_weights.items()}
        self.reduction.add(uploads | vectors, log_weights)

    def finish(self, expected_clients: int, names: Sequence[str], like: Tensor) -> Uploads:
        """The reduced uploads. Under central privacy each of `names` gets noise, also if nobody sent it."""
        reduced = self.reduction.result()
        if self.privacy is not None and self.privacy.central:
            for name in names:
                total = reduced[name] * self.clients if name in reduced else torch.zeros_like(self.weights.of(like))
                noise = gaussian(total, self.privacy.std, self.privacy.generator(self.seed, "noise", self.round, name))
                reduced[name] = (total + noise) / expected_clients
        return reduced

    def _compressed(self, vectors: Uploads, clients: np.ndarray, keys: np.ndarray) -> Uploads:
        if not self.compression.lossy:
            return vectors
        decoded = {}
        for number, (name, values) in enumerate(vectors.items()):
            if feedback := self.compression.remembers_error and name not in self.tracked:
                values = values + self.memory.recall(f"lost {name}", clients, torch.zeros_like(values[0]))
            own_keys = torch.from_numpy(keys.view(np.int64) ^ number).to(values.device)
            decoded[name] = self.compression(values, self.weights.sizes, own_keys)
            if feedback:
                self.memory.store(f"lost {name}", clients, values - decoded[name])
        return decoded

    def _clipped(self, privacy: CentralPrivacy, vectors: Uploads) -> Uploads:
        vectors, clipped = privacy.clipped(vectors)
        self.clipped += int(clipped.sum())
        return vectors

    def _noisy(self, privacy: CentralPrivacy, vectors: Uploads, clients: np.ndarray) -> Uploads:
        for position, client in enumerate(clients):
            rng = privacy.generator(self.seed, "noise", self.round, client)
            for values in vectors.values():
                values[position] += gaussian(values[position], privacy.std, rng)
        return vectors

    def state(self) -> dict[str, Any]:
        late = {name: values.clone() for name, values in self.late.means.items()}  # the next round adds in place
        return {"late": late, "late_log_weights": dict(self.late.log_totals)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.late.means = {
            name: values.to(self.weights.kept.device, copy=True) for name, values in state["late"].items()
        }
        self.late.log_totals = dict(state["late_log_weights"])
