import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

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
        kinds = server.architectures
        with server.in_parallel():
            replies = [
                server.exchange(kind.among(cohort), self.train, architecture=kind, keep="each") for kind in kinds
            ]
        if not any(replies):
            return server.state
        logits = torch.cat([server.logits(own.models, kind) for kind, own in zip(kinds, replies, strict=True)])
        targets = (logits.mean(0) / self.temperature).softmax(1)

        state = server.state
        for kind, own in zip(kinds, replies, strict=True):
            rows = server.as_client_of(kind).with_columns(targets=targets)
            state = state.with_model(self.distil(rows, own.mean_model) if self.steps else own.mean_model, kind.name)
        return state

    def distil(self, rows: Clients, student: Model) -> Model:
        objective = Objective(divergence, numbers={"temperature": self.temperature})
        work = Work(steps=self.steps, batch_size=self.batch_size, clip_norm=5.0)
        adam = torch.optim.Adam
        return rows.fit(student, objective=objective, work=work, optimizer=adam, rate=self.lr, schedule=cosine).at(0)


def divergence(step: Pass) -> Loss:
    student = (step.forward() / step.number("temperature")[:, None]).log_softmax(1)
    total = F.kl_div(student, step.batch["targets"], reduction="none").sum(1)
    return Loss(total, torch.ones_like(total))


def cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
