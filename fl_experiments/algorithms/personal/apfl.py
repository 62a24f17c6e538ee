from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Model, ServerState, Trained, Traits


@dataclass(frozen=True)
class Apfl(FedAvg):
    """A client's model is alpha × its own weights + (1 - alpha) × the global ones (Deng et al., 2020).

    Both move in every step, so the steps are taken one at a time. A step of SGD from the mixture is -rate × its
    gradient, from which the chain rule gives the steps of the own weights and of alpha.

    As in the authors' code, an adaptive alpha moves in a round's first step only. Later steps compare the own weights
    with a copy of the global ones that has been fitted to the client too, which drives alpha to 0 for many clients.
    """

    alpha: float
    adaptive: bool
    alpha_steps: int | None
    traits = Traits(personal=True, plain_sgd=True)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        own, buffers, alpha = self._recall(clients, server)
        shared: Model = server
        for number, step in enumerate(clients.stepwise()):
            mixture = alpha * own + (1 - alpha) * shared.weights
            mixed = step.fit(Model(mixture, buffers))
            buffers = mixed.buffers
            change = mixed.weights - mixture
            own_change = alpha * change
            if self.adaptive and (self.alpha_steps is None or number < self.alpha_steps):
                alpha_change = ((own - shared.weights) * change).sum(1, keepdim=True)
                alpha = (alpha + alpha_change).clamp(0, 1)
            own = own + own_change
            trained = step.fit(shared).after(shared)  # `after` adds up the steps and losses so far
            shared = trained
        trained = trained.reporting("train/alpha", alpha[:, 0])
        return replace(trained, memory={"weights": own, "buffers": buffers, "alpha": alpha})

    def personal(self, clients: Clients, server: ServerState) -> Model:
        own, buffers, alpha = self._recall(clients, server)
        return Model(torch.lerp(server.weights, own, alpha), buffers)

    def _recall(self, clients: Clients, server: ServerState) -> tuple[Tensor, Tensor, Tensor]:
        alpha = clients.recall("alpha", server.weights.new_full((1,), self.alpha))
        return clients.recall("weights", server.weights), clients.recall("buffers", server.buffers), alpha
