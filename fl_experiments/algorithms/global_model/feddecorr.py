from dataclasses import dataclass

from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    InputError,
    Loss,
    Objective,
    Pass,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
)
from fl_experiments.algorithms.requirements import require_features

TERM = "train/correlation_loss"


@dataclass(frozen=True)
class FedDecorr(FedAvg):
    """A penalty on the features' correlation keeps them from collapsing into few directions (Shi et al., ICLR 2023)."""

    beta: float
    traits = Traits(activity=TERM)  # a batch of one row has no correlation

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_features("FedDecorr", context, at_least=2)
        if context.work.micro_batch_size:
            raise InputError("FedDecorr measures correlations over a whole batch. Remove local.micro_batch_size.")

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights, objective=Objective(decorrelation_loss, {"beta": self.beta}))


def decorrelation_loss(step: Pass) -> Loss:
    output, features = step.forward(features=True)
    term = step.per_client(correlation, features.flatten(1))
    return step.task.training_loss(output, step.batch).plus(term, step.number("beta"), TERM)


def correlation(features: Tensor) -> Tensor:
    """The mean square of XᵀX off its diagonal, divided by the number of rows. X is the standardised features."""
    rows, width = features.shape
    centred = features - features.mean(0)
    standard = centred * (centred.square().sum(0) / max(rows - 1, 1) + 1e-8).rsqrt()
    products = standard @ standard.T if rows < width else standard.T @ standard  # their squares have the same sum
    off_diagonal = products.square().sum() - standard.square().sum(0).square().sum()
    return off_diagonal / (width * (width - 1) * rows)
