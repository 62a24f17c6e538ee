"""FedAvg, which is also the interface that every other algorithm changes a part of."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fl_experiments.algorithms.clients import Clients, ServerState
from fl_experiments.core.layout import Layout, Model
from fl_experiments.core.requests import Trained
from fl_experiments.data.federation import Federation
from fl_experiments.tasks.context import TrainingContext

Combined = tuple[Tensor, Mapping[str, Tensor]]
"""The pseudo-gradient for the server's optimizer, and the server's new memory."""


@dataclass(frozen=True)
class Traits:
    """What an algorithm needs. The trainer refuses the settings that conflict with it."""

    uploads: tuple[str, ...] = ("update",)
    downloads: int = 1
    """Model-sized vectors that each client receives."""
    plain_sgd: bool = False
    """Its formulas assume SGD without momentum."""
    tracks_population: bool = False
    """The server keeps a mean over all clients, so their weights must be fixed and the reducer a mean."""
    own_weights: bool = False
    """It weighs uploads by what the clients report, which only the mean honours, and no privacy guarantee covers."""
    ignores_weighting: bool = False
    personal: bool = False
    gradient_statistics: bool = False
    labelled_fraction: float | None = None
    """What `data.labelled_fraction=null` means."""


@dataclass(frozen=True)
class FedAvg:
    """Clients train from the global model, and the server takes their mean (McMahan et al., AISTATS 2017)."""

    @property
    def traits(self) -> Traits:
        return Traits()

    def check(self, context: TrainingContext, federation: Federation) -> None:
        """Raise an InputError if the model, optimizer or data does not suit."""

    def train(self, clients: Clients, server: ServerState) -> Trained:
        return clients.fit(server.weights)

    def combine(self, server: ServerState, means: Mapping[str, Tensor], share: float) -> Combined:
        """`means` holds the reduced uploads; `share` is the part of the population's weight that sent them."""
        return means["update"], server.memory

    def kept_by_clients(self, layout: Layout) -> set[str]:
        """The names of the tensors that are never sent."""
        return set()

    def personal(self, clients: Clients, server: ServerState) -> Model:
        """Each client's own model, which is scored if the traits say `personal`."""
        return server
