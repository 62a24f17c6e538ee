from dataclasses import dataclass, replace

import torch.nn.functional as F

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    Loss,
    Model,
    Objective,
    Pass,
    ServerState,
    Trained,
    TrainingContext,
)
from fl_experiments.algorithms.requirements import require_features


@dataclass(frozen=True)
class Moon(FedAvg):
    """Representations are drawn toward the global model's and away from the client's last (Li et al., CVPR 2021).

    The representation is the input of the last linear layer. At a client's first visit, its last model is the global.
    """

    mu: float
    temperature: float

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_features("MOON", context)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        previous = Model(clients.recall("weights", server.weights), clients.recall("buffers", server.buffers))
        numbers = {"mu": self.mu, "temperature": self.temperature}
        objective = Objective(contrastive_loss, numbers, {"global": server, "previous": previous})
        trained = clients.fit(server.weights, objective=objective)
        return replace(trained, memory={"weights": trained.weights, "buffers": trained.buffers})


def contrastive_loss(step: Pass) -> Loss:
    output, features = step.forward(features=True)
    _, global_features = step.teacher("global", features=True)
    near = F.cosine_similarity(features.flatten(1), global_features.flatten(1))
    _, previous_features = step.teacher("previous", features=True)
    far = F.cosine_similarity(features.flatten(1), previous_features.flatten(1))
    term = -F.logsigmoid((near - far) / step.number("temperature"))
    return step.task.training_loss(output, step.batch).plus(term, step.number("mu"), "train/contrastive_loss")
