"""FedLabels (Cho, Joshi and Dimitriadis, ICCV 2023): a student learns from the more confident of two teachers."""

from dataclasses import dataclass, replace

import numpy as np

from fl_experiments.algorithms import (
    Clients,
    Combined,
    Model,
    Objective,
    Pull,
    Reduced,
    SemiSupervised,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)
from fl_experiments.algorithms.few_labels.pseudo_labels import KEPT, StudentLoss


@dataclass(frozen=True)
class FedLabels(SemiSupervised):
    """Each client trains a local model on its labels, and then a student on its other rows. Both changes are sent.

    conf/algo/fedlabels.yaml explains the settings.
    """

    temperature: float
    threshold: float
    burn_in: int
    student_steps: int
    student_batch_size: int
    student_lr: float | None
    label_weight: float
    kl_weight: float
    anchor_weight: float
    confidence: str
    kl_target: str
    server_rule: str
    weigh_by_kept: bool
    strong_view: bool

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits,
            own_weights=self.weigh_by_kept,
            without_own_weights="set algo.weigh_by_kept=false",
            activity=KEPT,
        )

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        return [Upload("student")]

    def train(self, clients: Clients, server: ServerState) -> Trained:
        local = clients.fit(server.weights)
        if server.round < self.burn_in:
            return local
        student = self.train_student(clients, server, local)
        log_weights = {}
        if self.weigh_by_kept:
            log_weights["student"] = np.log(np.maximum(rows_kept(student), 1))
        return replace(
            local,
            uploads={"student": server.weights - student.weights},
            log_weights=log_weights,
            shares={**student.shares, "fedlabels/student_loss": student.shares["train/loss"], **local.shares},
        )

    def train_student(self, clients: Clients, server: ServerState, local: Model) -> Trained:
        """Train from the global model on the unlabelled rows, with it and the local model as teachers."""
        loss = StudentLoss(self.views(clients.federation), self.confidence, self.kl_target, self.strong_view)
        numbers = self.numbers("temperature", "threshold", "label_weight", "kl_weight")
        objective = Objective(loss, numbers, {"global": server, "local": local}, may_skip=True)
        sizes = clients.context.layout.weights.sizes
        pull = Pull(server.weights, [2 * self.anchor_weight / size for size in sizes])  # c · Σ mean((w_U - w)²)
        work = replace(
            clients.context.work,
            epochs=None,
            steps=self.student_steps,
            max_samples=None,
            batch_size=self.student_batch_size,
            micro_batch_size=None,
        )
        return clients.fit(
            server.weights, objective=objective, pull=pull, work=work, rate=self.student_lr, unlabelled=True
        )

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        if server.round < self.burn_in:
            return means["update"], server.memory
        factor = 0.5 if self.server_rule == "half" else 1
        return (means["update"] + means["student"]) * factor, server.memory


def rows_kept(student: Trained) -> np.ndarray:
    """How many pseudo-labels each client's student has trained on."""
    if KEPT not in student.shares:  # no client of the block took a step
        return np.zeros(len(student.samples))
    return student.shares[KEPT][:, 0].cpu().double().numpy()
