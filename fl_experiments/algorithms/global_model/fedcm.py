from dataclasses import dataclass, replace

from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    Objective,
    Reduced,
    ServerState,
    Step,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)


@dataclass(frozen=True)
class FedCm(FedAvg):
    """Each local step mixes its gradient with the direction of the last round's steps (Xu et al., 2021).

    That direction is the mean update divided by the mean of rate × steps, with that round's rate.
    """

    alpha: float
    traits = Traits(downloads=2, plain_sgd=True, own_weights=True)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("summed_rate", (), exact=True)]

    def train(self, clients: Clients, server: ServerState) -> Trained:
        scales = clients.context.layout.weights.spread(clients.context.rate_scales)
        direction = server.recall("direction") / scales.where(scales > 0, 1)  # the optimizer scales it once more
        objective = Objective(numbers={"alpha": self.alpha})
        shift = (1 - self.alpha) * direction
        trained = clients.fit(server.weights, objective=objective, gradient=scaled_gradient, shift=shift)
        return replace(trained, uploads={"summed_rate": clients.rate * trained.steps})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        rate = means["summed_rate"]  # 0 in a round of a warm-up, which says nothing of the direction
        direction = (means["update"] / rate).where(rate > 0, server.recall("direction"))
        return means["update"], {"direction": direction}


def scaled_gradient(step: Step) -> Tensor:
    return step.number("alpha") * step.gradient(step.weights)
