from dataclasses import dataclass, replace

from fl_experiments.algorithms import Clients, InputError, Layout, Local, ServerState, Trained


@dataclass(frozen=True)
class FedRep(Local):
    """A client first trains its own head on the fixed body, and then the shared body (Collins et al., ICML 2021)."""

    head_epochs: int

    def kept_by_clients(self, layout: Layout) -> set[str]:
        if layout.has_head_and_body:
            return layout.head
        raise InputError(
            "FedRep needs a model with trainable layers before a trainable last linear one. Use model=mlp."
        )

    def train(self, clients: Clients, server: ServerState) -> Trained:
        layout = clients.context.layout
        work = replace(clients.context.work, epochs=self.head_epochs, steps=None)
        with_head = clients.fit(self.own_model(clients, server), only=layout.head, work=work)
        return self.keeping(clients, clients.fit(with_head, only=layout.body).after(with_head))
