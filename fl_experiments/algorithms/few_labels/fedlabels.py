"""FedLabels (Cho, Joshi and Dimitriadis, ICCV 2023): a student learns from the more confident of two teachers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fl_experiments.algorithms import (
    Clients,
    Combined,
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
        sizes = clients.context.layout.weights.sizes
        numbers = self.numbers("temperature", "threshold", "label_weight", "kl_weight")
        loss = StudentLoss(self.views(clients.federation), self.confidence, self.kl_target, self.strong_view)
        work: dict[str, Any] = {"steps": self.student_steps, "batch_size": self.student_batch_size}
        student = clients.fit(
            server.weights,
            objective=Objective(loss, numbers, {"global": server, "local": local}, may_skip=True),
            pull=Pull(server.weights, [2 * self.anchor_weight / size for size in sizes]),  # c · Σ mean((w_U - w)²)
            work=replace(clients.context.work, epochs=None, max_samples=None, micro_batch_size=None, **work),
            rate=self.student_lr,
            unlabelled=True,
        )
        weighs = self.weigh_by_kept and KEPT in student.shares
        kept = student.shares[KEPT][:, 0].cpu().double().numpy() if weighs else np.zeros(len(clients))
        return replace(
            local,
            uploads={"student": server.weights - student.weights},
            log_weights={"student": np.log(np.maximum(kept, 1))} if self.weigh_by_kept else {},
            shares={**student.shares, "fedlabels/student_loss": student.shares["train/loss"], **local.shares},
        )

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        if server.round < self.burn_in:
            return means["update"], server.memory
        return (means["update"] + means["student"]) * (0.5 if self.server_rule == "half" else 1), server.memory
