from dataclasses import dataclass, replace

from fl_experiments.algorithms import Clients, Layout, Local, ServerState, Trained
from fl_experiments.algorithms.requirements import require_head_and_body


@dataclass(frozen=True)
class FedRep(Local):
    """A client first trains its own head on the fixed body, and then the shared body (Collins et al., ICML 2021)."""

    head_epochs: int

    def kept_by_clients(self, layout: Layout) -> set[str]:
        require_head_and_body("FedRep", layout)
        return layout.head

    def train(self, clients: Clients, server: ServerState) -> Trained:
        layout = clients.context.layout
        work = replace(clients.context.work, epochs=self.head_epochs, steps=None)
        with_head = clients.fit(self.own_model(clients, server), only=layout.head, work=work)
        trained = clients.fit(with_head, only=layout.body).after(with_head)
        return self.keeping(clients, trained)
