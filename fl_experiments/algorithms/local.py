"""Training without a server, and the base of the methods whose clients keep some tensors to themselves."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.fedavg import FedAvg, Traits
from fl_experiments.algorithms.uploads import Trained
from fl_experiments.core.layout import Layout, Model, Segments, ServerState


@dataclass(frozen=True)
class Local(FedAvg):
    """Every client trains alone. Extend it, and override `kept_by_clients`, for a method that shares some tensors."""

    traits = Traits(personal=True)

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return {*layout.weights.names, *layout.buffers.names}

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return self.keeping(clients, clients.fit(self.personal(clients, server)))

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return self.own_model(clients, server)

    def own_model(self, clients: Clients, server: ServerState) -> Model:
        """For each client, the global model with the tensors that the client has kept in place of the global ones."""
        layout = clients.context.layout
        shared = server.others.get(clients.architecture, server)
        kept = self.kept_by_clients(layout)
        weights = _with_recalled(clients, "weights", shared.weights, _spans(layout.weights, kept))
        buffers = _with_recalled(clients, "buffers", shared.buffers, _spans(layout.buffers, kept))
        return Model(weights, buffers)

    def keeping(self, clients: Clients, trained: Trained) -> Trained:
        """Add the kept tensors to the `memory` of a fit's result, where `own_model` finds them in later rounds."""
        layout = clients.context.layout
        kept = self.kept_by_clients(layout)
        weights = _within(trained.weights, _spans(layout.weights, kept))
        buffers = _within(trained.buffers, _spans(layout.buffers, kept))
        return replace(trained, memory={**trained.memory, "weights": weights, "buffers": buffers})


def _with_recalled(clients: Clients, name: str, flat: Tensor, spans: list[slice]) -> Tensor:
    """A copy of the vector for each client, whose spans hold what that client has stored under the name."""
    vectors = flat.repeat(len(clients), 1)
    recalled = clients.recall(name, _within(flat, spans))
    sizes = [span.stop - span.start for span in spans]
    for span, values in zip(spans, recalled.split(sizes, 1), strict=True):
        vectors[:, span] = values
    return vectors


def _spans(segments: Segments, names: Collection[str]) -> list[slice]:
    """Where the named tensors lie in the flat vector. Indexing by a mask would need a host-device sync."""
    spans = [slice(0, 0)]  # so that there is always one to concatenate
    for name, size, stop in zip(segments.names, segments.sizes, accumulate(segments.sizes), strict=True):
        if name not in names:
            continue
        start = stop - size
        if spans[-1].stop == start:  # adjacent tensors share a span
            start = spans.pop().start
        spans.append(slice(start, stop))
    return spans


def _within(flat: Tensor, spans: list[slice]) -> Tensor:
    """The values in these spans of the last axis, end to end."""
    return torch.cat([flat[..., span] for span in spans], -1)
