from dataclasses import dataclass, replace

from fl_experiments.algorithms import Clients, FedAvg, ServerState, Trained


@dataclass(frozen=True)
class DiLoCo(FedAvg):
    """Each client's optimizer keeps its state from round to round (Douillard et al., 2023).

    The rest of the method is its config, which chooses AdamW for the clients and Nesterov's momentum for the server.
    """

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights, work=replace(clients.context.work, keep_optimizer=True))
