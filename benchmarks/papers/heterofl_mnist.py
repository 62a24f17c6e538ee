"""What is particular to HeteroFL's experiment on MNIST (Diao et al., ICLR 2021; Flower's baselines/heterofl)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from fl_experiments import Partition
from fl_experiments.algorithms import Clients, Model, Server, ServerState
from fl_experiments.algorithms.different_models.heterofl import HeteroFl


def conv(rate: float) -> nn.Module:
    """The paper's CNN, with the share `rate` of its 64, 128, 256 and 512 channels."""
    layers: list[nn.Module] = []
    inputs = 1
    for full in (64, 128, 256, 512):
        outputs = math.ceil(rate * full)
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        inputs = outputs
    head = nn.Linear(inputs, 10)
    nn.init.zeros_(head.bias)
    return nn.Sequential(*layers[:-1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@dataclass(frozen=True)
class TwoShards(Partition):
    """Each digit is cut into equal shards, and each client draws two. They may be of the same digit."""

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        client = np.empty(len(rows), np.int64)
        for digit, owners in enumerate(rng.permutation(2 * self.clients).reshape(10, -1) // 2):
            count = np.count_nonzero(classes == digit)
            client[classes == digit] = owners[np.arange(count) * len(owners) // count]
        return client


@dataclass(frozen=True)
class MeasuredWhenScored(HeteroFl):
    """Measures BatchNorm's statistics only `every` so many rounds. Training never reads them, so no score changes."""

    every: int

    def buffers_for(self, server: Server, weights: Tensor) -> Tensor:
        is_scored = server.is_last_round or server.state.round % self.every == 0
        return super().buffers_for(server, weights) if is_scored else server.state.buffers


@dataclass(frozen=True)
class WithLocalAccuracy(MeasuredWhenScored):
    """Scores the global model once more on each client's test rows, with logits of 0 for the classes that it lacks."""

    traits = replace(HeteroFl.traits, personal=True)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        has = (clients.class_counts > 0).to(server.weights)
        models = Model(server.weights, server.buffers).for_clients(len(clients))
        matrix, bias = clients.context.layout.head_of(models)
        return clients.context.layout.with_head(models, matrix * has[..., None], bias * has)
