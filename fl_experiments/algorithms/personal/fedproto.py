from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Combined,
    InputError,
    Local,
    Loss,
    Model,
    Objective,
    Pass,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)


@dataclass(frozen=True)
class FedProto(Local):
    """Clients share only each class's mean feature, its prototype, and predict the nearest (Tan et al., AAAI 2022)."""

    lam: float
    predict: str
    traits = Traits(personal=True, ignores_weighting=True, class_labels=True, broadcast=("prototypes",))

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("prototypes", context.layout.head_shape[1:], slots=context.task.spec.outputs)]

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        if len(context.layout.head) != 2 or context.layout.head_shape[0] != context.task.spec.outputs:
            raise InputError("FedProto needs a last linear layer with a trainable bias and an output for each class.")
        prototypes = server.weights.new_zeros(context.layout.head_shape)
        return replace(server, memory={"prototypes": prototypes, "known": torch.zeros_like(prototypes[:, 0]).bool()})

    def train(self, clients: Clients, server: ServerState) -> Trained:
        tensors = {name: tensor[None] for name, tensor in server.memory.items()}
        objective = Objective(toward_prototypes, {"lam": self.lam}, tensors=tensors)
        trained = self.keeping(clients, clients.fit(self.own_model(clients, server), objective=objective))
        means = clients.features(trained).class_means()
        has_class = clients.class_counts > 0
        memory = {**trained.memory, "classes": has_class.to(means.dtype)}  # so that predicting needs no training rows
        return replace(trained, uploads={"prototypes": means}, senders={"prototypes": has_class}, memory=memory)

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        sent = means.received("prototypes")
        prototypes = torch.where(sent[:, None], means["prototypes"], server.memory["prototypes"])
        return means["update"], {"prototypes": prototypes, "known": server.memory["known"] | sent}

    def personal(self, clients: Clients, server: ServerState) -> Model:
        """The prototype P nearest to the features f has the largest 2·P·f - ‖P‖², which a linear head can compute."""
        own = self.own_model(clients, server)
        if self.predict == "trained_head":
            return own
        prototypes = server.memory["prototypes"]
        head = torch.cat([2 * prototypes, -prototypes.square().sum(1, keepdim=True)], 1)
        competes = self._competing_classes(clients, server).to(head)[..., None]
        # Any other class scores 1 below the mean of those that compete. It is never predicted, and its loss is finite.
        beaten = competes.mT @ head / competes.sum(-2, keepdim=True).clamp(min=1)
        beaten[..., -1] -= 1
        head = torch.where(competes > 0, head, beaten)
        return clients.context.layout.with_head(own, head[..., :-1], head[..., -1])

    def _competing_classes(self, clients: Clients, server: ServerState) -> Tensor:
        """The classes that can be predicted, as booleans of shape (classes,) or (clients, classes)."""
        known = server.memory["known"]
        if self.predict == "all_prototypes":
            return known
        own = known & (clients.recall("classes", server.weights.new_zeros(len(known))) > 0)
        return own.where(own.any(1, keepdim=True), known)  # a client that has not trained yet rules nothing out


def toward_prototypes(step: Pass) -> Loss:
    output, features = step.forward(features=True)
    label = step.batch["y"]
    distance = (features.flatten(1) - step.tensor("prototypes", label)).square().mean(1) * step.tensor("known", label)
    return step.task.training_loss(output, step.batch).plus(distance, step.number("lam"), "train/prototype_loss")
