"""One file per paper. The names here are all that an algorithm of your own needs."""

from fl_experiments.algorithms.clients import Clients, Pull, ServerState
from fl_experiments.algorithms.fedavg import Combined, FedAvg, Traits
from fl_experiments.core.layout import Model
from fl_experiments.core.requests import Objective, Trained
from fl_experiments.engines.step import Pass
from fl_experiments.tasks.task import Loss

__all__ = [
    "Clients",
    "Combined",
    "FedAvg",
    "Loss",
    "Model",
    "Objective",
    "Pass",
    "Pull",
    "ServerState",
    "Trained",
    "Traits",
]
