import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.optim import Adam

from fl_experiments.algorithms import Clients, FedAvg, Loss, Model, Objective, Pass, Server, ServerState, Traits, Work


@dataclass(frozen=True)
class FedDf(FedAvg):
    """The server distils the cohort's models, on its own rows, into the mean of each architecture (Lin et al., 2020).

    It takes a fixed number of steps. The paper stops on validation data, which would need labels at the server.
    """

    steps: int
    lr: float
    batch_size: int
    temperature: float
    traits = Traits(class_labels=True, server_fraction=0.1)

    def run_round(self, server: Server) -> ServerState:
        cohort = server.select()
        replies = {}
        with server.in_parallel():
            for architecture in server.architectures:
                members = architecture.among(cohort)
                replies[architecture] = server.exchange(members, self.train, architecture=architecture, keep="each")
        if not any(replies.values()):
            return server.state
        logits = torch.cat([server.logits(reply.models, architecture) for architecture, reply in replies.items()])
        targets = (logits.mean(0) / self.temperature).softmax(1)

        state = server.state
        for architecture, reply in replies.items():
            rows = server.as_client_of(architecture).with_columns(targets=targets)
            student = reply.mean_model
            if self.steps:
                student = self.distil(rows, student)
            state = state.with_model(student, architecture.name)
        return state

    def distil(self, rows: Clients, student: Model) -> Model:
        """The student after training on the server's rows, whose column `targets` has the teachers' probabilities."""
        objective = Objective(divergence, numbers={"temperature": self.temperature})
        work = Work(steps=self.steps, batch_size=self.batch_size, clip_norm=5.0)
        trained = rows.fit(student, objective=objective, work=work, optimizer=Adam, rate=self.lr, schedule=cosine)
        return trained.at(0)


def divergence(step: Pass) -> Loss:
    student = (step.forward() / step.number("temperature")[:, None]).log_softmax(1)
    total = F.kl_div(student, step.batch["targets"], reduction="none").sum(1)
    return Loss(total, torch.ones_like(total))


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
