from dataclasses import dataclass, replace

import numpy as np

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    InputError,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)

LEAST_LOSS = 1e-10


@dataclass(frozen=True)
class QFfl(FedAvg):
    """Clients with a higher loss F count more, as F^q, so that scores become more even (Li et al., ICLR 2020).

    With L = 1 / rate, the paper's step is Σ F^q·L·Δ / Σ (q·F^(q-1)·‖L·Δ‖² + L·F^q). That is the mean of Δ over the mean
    of 1 + q·L·‖Δ‖² / F, both weighted by F^q. In this form, no large q can overflow.
    """

    q: float
    traits = Traits(own_weights=True, ignores_weighting=True)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("curvature", (), exact=True)]

    def train(self, clients: Clients, server: ServerState) -> Trained:
        loss = clients.score(server) + LEAST_LOSS
        trained = clients.fit(server.weights)
        losses = loss.cpu().double().numpy()
        if (losses <= 0).any():
            raise InputError("q-FFL weighs clients by a power of their loss, but one is negative. Use another loss.")
        squared_norm = (server.weights - trained.weights).square().sum(1)
        curvature = 1 + self.q * squared_norm / (loss * (clients.rate or 1))  # at a rate of 0, nothing has moved
        return replace(trained, uploads={"curvature": curvature}, log_weights={"update": self.q * np.log(losses)})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        return means["update"] / means["curvature"], server.memory
