from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    InputError,
    Loss,
    Model,
    Objective,
    Pass,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
)
from fl_experiments.algorithms.requirements import require_hard_labels

ABSENT = 1e-8
"""The count of a class that a client lacks. Its logarithm is finite, but so low that training ignores the class."""


@dataclass(frozen=True)
class FedRod(FedAvg):
    """A balanced softmax trains the shared model, and a client's own head adds to it (Chen and Chao, ICLR 2022)."""

    traits = Traits(personal=True, class_labels=True)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        if len(context.layout.head) != 2 or not context.head_gives_logits():
            raise InputError(
                "FedRoD needs a model whose logits come straight from a trainable linear layer with a bias. "
                "Use model=mlp."
            )
        if getattr(context.task.criterion, "name", "") in ("bce", "bce_with_logits"):
            raise InputError("FedRoD balances a softmax, and a binary loss has none. Use loss=cross_entropy.")
        require_hard_labels("FedRoD", context)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        log_counts = clients.class_counts.clamp(min=ABSENT).log()
        objective = Objective(decoupled_loss, tensors={"log_counts": log_counts}, variables=own_head(clients, server))
        trained = clients.fit(server.weights, objective=objective)
        return replace(trained, memory=trained.variables)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        """Both heads are linear in the same features, so the sum of their logits is that of one head."""
        layout = clients.context.layout
        own = own_head(clients, server)
        weight, bias = layout.head_of(server)
        return layout.with_head(server.for_clients(len(clients)), weight + own["weight"], bias + own["bias"])


def own_head(clients: Clients, server: ServerState) -> dict[str, Tensor]:
    """Each client's personal head. It starts at 0, so a new client predicts as the global model does."""
    weight, bias = clients.context.layout.head_of(server)
    return {
        "weight": clients.recall("weight", torch.zeros_like(weight)),
        "bias": clients.recall("bias", torch.zeros_like(bias)),
    }


def decoupled_loss(step: Pass) -> Loss:
    """The shared model's balanced loss, plus the personal head's loss, which gives the shared model no gradient."""
    logits, features = step.forward(features=True)
    shared = step.task.training_loss(logits + step.tensor("log_counts"), step.batch)
    own_logits = (step.tensor("weight") * features.detach().flatten(1)[:, None]).sum(2) + step.tensor("bias")
    personal = step.task.loss(logits.detach() + own_logits, step.batch)
    shares = {**shared.shares, "train/personal_loss": (personal.total, personal.denominator)}
    return Loss(shared.total + personal.total, shared.denominator, shares)
