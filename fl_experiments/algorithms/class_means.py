"""What FedProto, FedPAC, FedGH and FedTGP share: their clients send each class's mean feature, its prototype.

Prototypes have the width of the features of the config's `model`. Features of other architectures are pooled to it.
"""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Loss,
    Objective,
    Pass,
    Replies,
    ServerState,
    Trained,
    TrainingContext,
    Upload,
)


def class_means_upload(context: TrainingContext) -> Upload:
    """The declaration of the upload "prototypes", which has a slot for each class."""
    classes, width = context.layout.head_shape
    return Upload("prototypes", (width,), slots=classes)


def empty_prototypes(context: TrainingContext) -> dict[str, Tensor]:
    """A server's first memory: each class's `prototypes`, and whether it is `known` yet."""
    prototypes = torch.zeros(context.layout.head_shape, dtype=context.dtype, device=context.device)
    return {"prototypes": prototypes, "known": torch.zeros_like(prototypes[:, 0]).bool()}


def with_class_means(clients: Clients, trained: Trained, width: int) -> Trained:
    """The result with the upload "prototypes": the mean feature of each class that a client has."""
    means = pooled(clients.features(trained).class_means(), width)
    return replace(trained, uploads={"prototypes": means}, senders={"prototypes": clients.class_counts > 0})


def labelled_class_means(replies: Replies) -> tuple[Tensor, Tensor]:
    """After `keep="each"`: all class means that were sent, of shape (means, width), and the class of each."""
    sent = replies.sent("prototypes")
    return replies["prototypes"][sent], sent.nonzero()[:, 1]


def toward_prototypes(server: ServerState, strength: float) -> Objective:
    """The task's loss, plus a multiple of the features' mean squared distance from their class's known prototype."""
    tensors = {name: server.memory[name][None] for name in ("prototypes", "known")}
    return Objective(_prototype_loss, {"lam": strength}, tensors=tensors)


def _prototype_loss(step: Pass) -> Loss:
    output, features = step.forward(features=True)
    label = step.batch["y"]
    prototypes = step.tensor("prototypes", label)
    distance = (pooled(features.flatten(1), prototypes.shape[1]) - prototypes).square().mean(1)
    distance = distance * step.tensor("known", label)
    return step.task.training_loss(output, step.batch).plus(distance, step.number("lam"), "train/prototype_loss")


def pooled(features: Tensor, width: int) -> Tensor:
    """The features, average-pooled to another width as by `adaptive_avg_pool1d`."""
    own_width = features.shape[-1]
    if own_width == width:
        return features
    return features @ _pooling(width, own_width, features.dtype, features.device).T


def for_own_features(matrix: Tensor, context: TrainingContext) -> Tensor:
    """Turn a head's matrix for pooled features into one that gives the same logits from unpooled features."""
    width = matrix.shape[-1]
    own_width = context.layout.head_shape[1]
    if own_width == width:
        return matrix
    return matrix @ _pooling(width, own_width, matrix.dtype, matrix.device)


@lru_cache(16)
def _pooling(outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The pooling as a matrix. With both spread over one length, an output is the mean of the inputs it overlaps."""
    output = torch.arange(outputs)[:, None]
    given = torch.arange(inputs)
    overlaps = (given * outputs < (output + 1) * inputs) & ((given + 1) * outputs > output * inputs)
    return (overlaps.to(dtype) / overlaps.sum(1, keepdim=True)).to(device)
