from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    InputError,
    Layout,
    Model,
    Objective,
    ServerState,
    Step,
    Trained,
    TrainingContext,
    Traits,
)

OWN_SHARE = "train/own_share"
LOSSES_COMPARED = 10


@dataclass(frozen=True)
class FedAla(FedAvg):
    """A client learns, for each weight of its last layers, how far to take the global one (Zhang et al., AAAI 2023).

    With its own last weights v and the blend a, it starts from v + a·(w − v), which is also its personal model.
    """

    layers: int
    lr: float
    share: float
    tolerance: float
    max_epochs: int

    @property
    def traits(self) -> Traits:
        # A client's second visit takes up to `max_epochs` passes.
        return Traits(personal=True, activity=OWN_SHARE, long_jobs=self.max_epochs > 1)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        count = len(context.layout.trainable_layers)
        if self.layers > count:
            raise InputError(f"algo.layers={self.layers} is more than the model's {count} trainable layers. Lower it.")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        own, blend, top = self._recall(clients, server)
        visits = clients.recall("visits", server.weights.new_zeros(()))
        blend = self._learn_blend(clients, server, own, blend, visits.cpu().numpy())
        trained = clients.fit(torch.lerp(own, server.weights, blend))
        trained = trained.reporting(OWN_SHARE, 1 - blend[:, top].mean(1))
        return replace(trained, memory={"own": trained.weights[:, top], "blend": blend[:, top], "visits": visits + 1})

    def personal(self, clients: Clients, server: ServerState) -> Model:
        own, blend, _ = self._recall(clients, server)
        return Model(torch.lerp(own, server.weights, blend), server.buffers)

    def _learn_blend(
        self, clients: Clients, server: ServerState, own: Tensor, blend: Tensor, visits: np.ndarray
    ) -> Tensor:
        """Train the blend: not at a client's first visit, until its loss settles at the second, then for one pass."""
        work = replace(clients.context.work, epochs=1, steps=None, share=self.share, keep_optimizer=False)
        top = self._last_layers(clients.context.layout)
        losses = np.zeros((self.max_epochs, len(clients)))
        learning = np.flatnonzero(visits > 0)
        for epoch in range(self.max_epochs):
            if not len(learning):
                break
            index = learning.tolist()
            objective = Objective(
                numbers={"lr": self.lr}, tensors={"own": own[index]}, variables={"blend": blend[index]}
            )
            learnt = clients.subset(learning).fit(
                server.weights, objective=objective, gradient=update_blend, only=top, work=work, rate=0.0
            )
            blend[index] = learnt.variables["blend"]
            losses[epoch, learning] = learnt.mean().tolist()
            recent = losses[: epoch + 1, learning][-LOSSES_COMPARED:]
            has_settled = (len(recent) == LOSSES_COMPARED) & (recent.std(0) < self.tolerance)
            learning = learning[(visits[learning] == 1) & ~has_settled]
        return blend

    def _last_layers(self, layout: Layout) -> set[str]:
        return layout.within(layout.trainable_layers[-self.layers :])

    def _recall(self, clients: Clients, server: ServerState) -> tuple[Tensor, Tensor, Tensor]:
        """Each client's v and a for the whole model, and the positions of the last layers. It stores only those."""
        layout = clients.context.layout
        top = layout.weights.mask(self._last_layers(layout)).nonzero()[:, 0]
        own = server.weights.repeat(len(clients), 1)
        blend = torch.ones_like(own)
        own[:, top] = clients.recall("own", server.weights[top])
        blend[:, top] = clients.recall("blend", blend[0, top])
        return own, blend, top


def update_blend(step: Step) -> Tensor:
    """A gradient rule that takes one step of the blend, and leaves the weights at the global ones."""
    own = step.tensor("own")
    blend = step.tensor("blend")
    gradient = step.gradient(torch.lerp(own, step.weights, blend))
    step.assign("blend", (blend - step.number("lr") * gradient * (step.weights - own)).clamp(0, 1))
    return torch.zeros_like(gradient)
