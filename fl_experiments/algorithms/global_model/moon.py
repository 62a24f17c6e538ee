from dataclasses import dataclass, replace

import torch.nn.functional as F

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
)


@dataclass(frozen=True)
class Moon(FedAvg):
    """Representations are drawn toward the global model's and away from the client's last (Li et al., CVPR 2021).

    The representation is the input of the last linear layer. At a client's first visit, its last model is the global.
    """

    mu: float
    temperature: float

    def check(self, context: TrainingContext, federation: Federation) -> None:
        layout = context.layout  # its head may be frozen, since only the head's input is compared
        if federation.spec.sequential or not layout.head_layer or layout.head >= set(layout.weights.names):
            raise InputError(
                "MOON needs plain rows, and a model with trainable layers before a last linear one. Use model=mlp."
            )

    def train(self, clients: Clients, server: ServerState) -> Trained:
        previous = Model(clients.recall("weights", server.weights), clients.recall("buffers", server.buffers))
        numbers = {"mu": self.mu, "temperature": self.temperature}
        objective = Objective(contrastive, numbers, {"global": server, "previous": previous})
        trained = clients.fit(server.weights, objective=objective)
        return replace(trained, memory={"weights": trained.weights, "buffers": trained.buffers})


def contrastive(step: Pass) -> Loss:
    output, features = step.forward(features=True)
    near, far = (
        F.cosine_similarity(features.flatten(1), step.teacher(name, features=True)[1].flatten(1))
        for name in ("global", "previous")
    )
    term = -F.logsigmoid((near - far) / step.number("temperature"))
    return step.task.training_loss(output, step.batch).plus(term, step.number("mu"), "train/contrastive_loss")
