from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fl_experiments.algorithms import Clients, FedAvg, Loss, Objective, Pass, ServerState, Trained, Traits

TERM = "train/distillation_loss"


@dataclass(frozen=True)
class FedNtd(FedAvg):
    """Clients distil the global model's view of the classes that are not the true one (Lee et al., NeurIPS 2022)."""

    beta: float
    temperature: float
    traits = Traits(class_labels=True, activity=TERM)  # with two classes, the term is always 0

    def train(self, clients: Clients, server: ServerState) -> Trained:
        numbers = {"beta": self.beta, "temperature": self.temperature}
        return clients.fit(server.weights, objective=Objective(not_true_distillation, numbers, {"global": server}))


def not_true_distillation(step: Pass) -> Loss:
    logits = step.forward()
    temperature = step.number("temperature")
    # The true class is removed before the softmax. Masking it with -inf would give NaN in the divergence.
    places = torch.arange(step.task.spec.outputs - 1, device=logits.device)
    not_true = places + (places >= step.batch["y"][:, None])
    student = (logits.gather(1, not_true) / temperature[:, None]).log_softmax(1)
    teacher = (step.teacher("global").gather(1, not_true) / temperature[:, None]).log_softmax(1)
    divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
    return step.task.training_loss(logits, step.batch).plus(temperature**2 * divergence, step.number("beta"), TERM)
