"""FedAvg with FixMatch (Sohn et al., NeurIPS 2020): confident predictions on a weak view label a strong one."""

from dataclasses import dataclass, replace

import torch

from fl_experiments.algorithms import (
    Clients,
    Loss,
    Objective,
    Pass,
    SemiSupervised,
    ServerState,
    Trained,
    Traits,
    Views,
)

KEPT = "fixmatch/kept"


@dataclass(frozen=True)
class FixMatch(SemiSupervised):
    """Each local step adds weight × mean(1[max p ≥ threshold] × loss(strong view, argmax p)) over unlabelled rows."""

    threshold: float
    weight: float
    unlabelled_ratio: int

    @property
    def traits(self) -> Traits:
        return replace(super().traits, activity=KEPT)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        numbers = self.numbers("threshold", "weight", "unlabelled_ratio")
        objective = Objective(FixMatchLoss(self.views(clients.federation)), numbers)
        return clients.fit(server.weights, objective=objective, unlabelled_ratio=self.unlabelled_ratio)


@dataclass(frozen=True)
class FixMatchLoss:
    """The task's loss on the labelled rows' weak view, and with pseudo-labels on the other rows' strong view."""

    views: Views

    def __call__(self, step: Pass) -> Loss:
        unlabelled = step.batch["unlabelled"]
        weak = self.views.weak(step)
        with torch.no_grad():
            largest, guess = step.forward(weak).softmax(1).max(1)
        kept = (unlabelled & (largest >= step.number("threshold"))).to(largest.dtype)

        row_shape = (-1, *[1] * (weak.dim() - 1))
        x = torch.where(unlabelled.view(row_shape), self.views.strong(step, weak), weak)
        batch = step.batch | {"x": x, "y": torch.where(unlabelled, guess, step.batch["y"])}
        loss = step.task.training_loss(step.forward(x), batch)
        # The step divides by the labelled rows alone. A batch has `unlabelled_ratio` times as many unlabelled ones.
        factor = torch.where(unlabelled, kept * step.number("weight") / step.number("unlabelled_ratio"), 1)

        labelled = ~unlabelled
        shares = {name: (total * labelled, count * labelled) for name, (total, count) in loss.shares.items()}
        shares[KEPT] = kept, unlabelled.to(kept.dtype)
        shares["fixmatch/pseudo_label_accuracy"] = kept * (guess == step.batch["hidden_label"]), kept
        return Loss(loss.total * factor, loss.denominator * labelled, shares)
