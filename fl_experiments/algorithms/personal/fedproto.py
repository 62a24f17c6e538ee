from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Combined,
    Federation,
    Local,
    Model,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)
from fl_experiments.algorithms.class_means import (
    class_means_upload,
    empty_prototypes,
    for_own_features,
    toward_prototypes,
    with_class_means,
)
from fl_experiments.algorithms.requirements import require_linear_head


@dataclass(frozen=True)
class FedProto(Local):
    """Clients share only each class's mean feature, its prototype, and predict the nearest (Tan et al., AAAI 2022)."""

    lam: float
    predict: str
    traits = Traits(personal=True, ignores_weighting=True, class_labels=True, broadcast=("prototypes",))

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [class_means_upload(context)]

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_linear_head(type(self).__name__, context)

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        return replace(server, memory=empty_prototypes(context))

    def train(self, clients: Clients, server: ServerState) -> Trained:
        objective = toward_prototypes(server, self.lam)
        trained = self.keeping(clients, clients.fit(self.own_model(clients, server), objective=objective))
        trained = with_class_means(clients, trained, server.memory["prototypes"].shape[1])
        classes = trained.senders["prototypes"].to(server.weights)  # so that predicting needs no training rows
        return replace(trained, memory={**trained.memory, "classes": classes})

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
        matrix = for_own_features(2 * prototypes, clients.context)
        head = torch.cat([matrix, -prototypes.square().sum(1, keepdim=True)], 1)
        competes = self._competing_classes(clients, server).to(head)[..., None]
        # Any other class scores 1 below the mean of those that compete. It is never predicted, and its loss is finite.
        ruled_out = competes.mT @ head / competes.sum(-2, keepdim=True).clamp(min=1)
        ruled_out[..., -1] -= 1
        head = torch.where(competes > 0, head, ruled_out)
        return clients.context.layout.with_head(own, head[..., :-1], head[..., -1])

    def _competing_classes(self, clients: Clients, server: ServerState) -> Tensor:
        """The classes that can be predicted, as booleans of shape (classes,) or (clients, classes)."""
        known = server.memory["known"]
        if self.predict == "all_prototypes":
            return known
        has_class = clients.recall("classes", server.weights.new_zeros(len(known))) > 0
        own = known & has_class
        return own.where(own.any(1, keepdim=True), known)  # a client that has not trained yet rules nothing out
