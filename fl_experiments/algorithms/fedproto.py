from dataclasses import dataclass, replace

import torch

from fl_experiments.algorithms import (
    Clients,
    Combined,
    Federation,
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
    traits = Traits(personal=True, ignores_weighting=True, broadcast=("prototypes",))

    def check(self, context: TrainingContext, federation: Federation) -> None:
        spec, layout = federation.spec, context.layout
        if spec.target != "class" or spec.sequential or len(layout.head) != 2 or layout.head_shape[0] != spec.outputs:
            raise InputError("FedProto needs one class for each row, and a last linear layer with a trainable bias.")

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        classes, features = context.layout.head_shape
        return [Upload("prototypes", (features,), slots=classes)]

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        prototypes = server.weights.new_zeros(context.layout.head_shape)
        return replace(server, memory={"prototypes": prototypes, "known": torch.zeros_like(prototypes[:, 0]).bool()})

    def train(self, clients: Clients, server: ServerState) -> Trained:
        objective = Objective(
            toward_prototypes, {"lam": self.lam}, tensors={n: t[None] for n, t in server.memory.items()}
        )
        trained = self.keeping(clients, clients.fit(self.own_model(clients, server), objective=objective))
        means = clients.features(trained).class_means()
        return replace(trained, uploads={"prototypes": means}, senders={"prototypes": clients.class_counts > 0})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        sent = means.received("prototypes")
        prototypes = torch.where(sent[:, None], means["prototypes"], server.memory["prototypes"])
        return means["update"], {"prototypes": prototypes, "known": server.memory["known"] | sent}

    def personal(self, clients: Clients, server: ServerState) -> Model:
        """The nearest prototype P has the largest 2·P·f - ‖P‖², so that is the personal model's head."""
        prototypes = server.memory["prototypes"]
        bias = torch.where(server.memory["known"], -prototypes.square().sum(1), -1e6)
        return clients.context.layout.with_head(self.own_model(clients, server), 2 * prototypes, bias)


def toward_prototypes(step: Pass) -> Loss:
    (output, features), label = step.forward(features=True), step.batch["y"]
    distance = (features.flatten(1) - step.tensor("prototypes", label)).square().mean(1) * step.tensor("known", label)
    return step.task.training_loss(output, step.batch).plus(distance, step.number("lam"), "train/prototype_loss")
