"""The control for semi-supervised methods: it shows what their augmentation gains without any unlabelled row."""

from dataclasses import dataclass

from fl_experiments.algorithms import Clients, Loss, Objective, Pass, SemiSupervised, ServerState, Trained, Views


@dataclass(frozen=True)
class StrongView(SemiSupervised):
    """FedAvg on the strong view of the labelled rows."""

    needs_unlabelled_rows = False

    def train(self, clients: Clients, server: ServerState) -> Trained:
        loss = StrongViewLoss(self.views(clients.federation))
        return clients.fit(server.weights, objective=Objective(loss, self.numbers()))


@dataclass(frozen=True)
class StrongViewLoss:
    """The task's loss on the strong view."""

    views: Views

    def __call__(self, step: Pass) -> Loss:
        x = self.views.strong(step, self.views.weak(step))
        return step.task.training_loss(step.forward(x), step.batch | {"x": x})
