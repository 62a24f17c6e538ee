from dataclasses import dataclass, replace

from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Combined,
    FedAvg,
    Reduced,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)


@dataclass(frozen=True)
class FedExp(FedAvg):
    """The more the updates disagree, the further the server steps along their mean (Jhunjhunwala et al., ICLR 2023).

    The iterates oscillate, so the global model is the mean of the last two. Clients get the last one, which lies half
    of the server's last step beyond that mean.
    """

    epsilon: float
    traits = Traits(exact_updates=True, own_server_step=True)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("squared_norm", (), exact=True)]

    def sent_weights(self, server: ServerState) -> Tensor:
        return server.weights - server.recall("step") / 2

    def train(self, clients: Clients, server: ServerState) -> Trained:
        trained = clients.fit(server.weights)
        return replace(trained, uploads={"squared_norm": (server.weights - trained.weights).square().sum(1)})

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        rate = means["squared_norm"] / (2 * (means["update"].square().sum() + self.epsilon))
        step = rate.clamp(min=1) * means["update"]
        return (server.recall("step") + step) / 2, {"step": step}
