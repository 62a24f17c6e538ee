from dataclasses import dataclass

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    Loss,
    Objective,
    Pass,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
)
from fl_experiments.algorithms.requirements import require_hard_labels

ABSENT = 1e-8
"""The count of a class that a client lacks. Its margin is then so large that training ignores the class."""


@dataclass(frozen=True)
class FedLc(FedAvg):
    """In training, each logit is lowered by tau / (the client's rows of its class)^(1/4) (Zhang et al., ICML 2022)."""

    tau: float
    traits = Traits(class_labels=True)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_hard_labels("FedLC", context)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        margins = self.tau * clients.class_counts.clamp(min=ABSENT) ** -0.25
        return clients.fit(server.weights, objective=Objective(calibrated_loss, tensors={"margins": margins}))


def calibrated_loss(step: Pass) -> Loss:
    margins = step.tensor("margins")
    return step.task.training_loss(step.forward()[:, : margins.shape[1]] - margins, step.batch)
