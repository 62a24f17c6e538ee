from dataclasses import dataclass, replace

from fl_experiments.algorithms import (
    Clients,
    Federation,
    Local,
    Model,
    Server,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
    Work,
)
from fl_experiments.algorithms.class_means import (
    class_means_upload,
    for_own_features,
    labelled_class_means,
    with_class_means,
)
from fl_experiments.algorithms.requirements import require_linear_head
from fl_experiments.algorithms.server_training import descend, head_loss


@dataclass(frozen=True)
class FedGh(Local):
    """The server trains a shared head on the clients' class means, and sends only that head (Yi et al., 2023)."""

    server_lr: float
    server_epochs: int
    server_batch_size: int
    traits = Traits(personal=True, ignores_weighting=True, class_labels=True, broadcast=("matrix", "bias"))

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_linear_head("FedGH", context)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [class_means_upload(context)]

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        matrix, bias = context.layout.head_of(server)
        return replace(server, memory={"matrix": matrix.clone(), "bias": bias.clone()})

    def run_round(self, server: Server) -> ServerState:
        state = server.state
        replies = server.exchange(server.select(), self.train, architecture=server.architectures, keep="each")
        rows = labelled_class_means(replies)
        head = state.memory["matrix"], state.memory["bias"]
        work = Work(self.server_epochs, batch_size=self.server_batch_size)
        matrix, bias = descend(head, head_loss, rows, work, self.server_lr, server.generator("head"))
        return replace(state, memory={"matrix": matrix, "bias": bias})

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return with_class_means(clients, super().train(clients, server), server.memory["matrix"].shape[1])

    def personal(self, clients: Clients, server: ServerState) -> Model:
        matrix = for_own_features(server.memory["matrix"], clients.context)
        return clients.context.layout.with_head(self.own_model(clients, server), matrix, server.memory["bias"])
