"""The interface for writing an algorithm or a sampler. The built-in methods lie in a folder for each family."""

from fl_experiments.algorithms.asynchronous import Asynchronous
from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.fedavg import Combined, FedAvg, Traits
from fl_experiments.algorithms.local import Local
from fl_experiments.algorithms.low_rank import LowRank
from fl_experiments.algorithms.semi_supervised import SemiSupervised, Views
from fl_experiments.algorithms.server import Architecture, Cut, Server, Submodel
from fl_experiments.algorithms.topology import Topology
from fl_experiments.algorithms.uploads import Reduced, Replies, Trained, Upload
from fl_experiments.core.layout import Layout, Model, ServerState
from fl_experiments.core.loss import Loss
from fl_experiments.core.objective import Objective, Pass, Step, unit
from fl_experiments.core.plan import Work
from fl_experiments.core.values import Features, Pull, Survey
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError
from fl_experiments.models.adapters import Adapters
from fl_experiments.tasks.context import TrainingContext

__all__ = [
    "Adapters",
    "Architecture",
    "Asynchronous",
    "Clients",
    "Combined",
    "Cut",
    "Features",
    "FedAvg",
    "Federation",
    "InputError",
    "Layout",
    "Local",
    "Loss",
    "LowRank",
    "Model",
    "Objective",
    "Pass",
    "Pull",
    "Reduced",
    "Replies",
    "SemiSupervised",
    "Server",
    "ServerState",
    "Step",
    "Submodel",
    "Survey",
    "Topology",
    "Trained",
    "TrainingContext",
    "Traits",
    "Upload",
    "Views",
    "Work",
    "unit",
]
