"""What asynchronous algorithms share: weights for stale uploads, and a choice of how the clients train."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.fedavg import FedAvg, Traits
from fl_experiments.algorithms.uploads import Trained
from fl_experiments.core.layout import Layout, Model, ServerState
from fl_experiments.core.values import Pull
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError
from fl_experiments.tasks.context import TrainingContext

_CLIENT_METHODS = {"traits", "check", "train", "kept_by_clients", "personal"}
"""The methods of FedAvg that an `Asynchronous.client` may override."""


@dataclass(frozen=True, kw_only=True)
class Asynchronous(FedAvg):
    """The server steps whenever `buffer` uploads have arrived, while the other clients go on with older models.

    An upload's staleness is the number of the server's steps since its client's download. `train` is called once for
    each version of the global model among a buffer's clients, with the server's state as they downloaded it.

    Attributes:
        buffer: The number of uploads in one step of the server.
        staleness: The form of `weight`: "polynomial", "hinge" or "constant".
        exponent: The polynomial weight is (1 + staleness) ** -exponent.
        hinge_after: The hinge weight is 1 up to this staleness.
        hinge_slope: Beyond it, the weight is 1 / (1 + hinge_slope * (staleness - hinge_after)).
        mu: The strength of FedProx's pull toward the model that a client downloaded.
        client: Another algorithm whose `train` the clients use. It must not override the server's part of a round.
        mixes_models: Whether an update is measured from the server's present model, not from the downloaded one.
    """

    buffer: int = 1
    staleness: str = "polynomial"
    exponent: float = 0.5
    hinge_after: int = 6
    hinge_slope: float = 10.0
    mu: float = 0.0
    client: FedAvg | None = None
    mixes_models: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.staleness not in ("polynomial", "hinge", "constant"):
            raise InputError(f"algo.staleness must be polynomial, hinge or constant, not '{self.staleness}'.")
        if self.buffer < 1:
            raise InputError(f"algo.buffer must be at least 1, not {self.buffer}.")
        if self.client is None:
            return
        if not isinstance(self.client, FedAvg) or isinstance(self.client, Asynchronous):
            raise InputError("algo.client must be a synchronous algorithm, as in +algo@algo.client=fedsam.")
        client_class = type(self.client)
        server_methods = sorted({name for name in vars(FedAvg) if not name.startswith("_")} - _CLIENT_METHODS)
        overridden = [name for name in server_methods if getattr(client_class, name) is not getattr(FedAvg, name)]
        if overridden:
            raise InputError(
                f"{client_class.__name__} has its own {' and '.join(overridden)}, for a server that waits for a whole "
                "round. Choose an algo.client that changes only how clients train, such as fedprox or fedsam."
            )

    def weight(self, staleness: np.ndarray) -> np.ndarray:
        """The factor on each client's uploads, from an array of stalenesses. `exact` uploads are not scaled."""
        if self.staleness == "hinge":
            return 1 / (1 + self.hinge_slope * (staleness - self.hinge_after).clip(min=0))
        if self.staleness == "polynomial":
            return (1.0 + staleness) ** -self.exponent
        return np.ones_like(staleness, float)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        if self.client:
            return self.client.train(clients, server)
        pull = Pull(server.weights, self.mu) if self.mu else None
        return clients.fit(server.weights, pull=pull)

    @property
    def takes_a_start_for_each(self) -> bool:
        """Whether one call of `train` can take clients that downloaded different versions, which is faster."""
        return type(self).train is Asynchronous.train and self.client is None

    @cached_property
    def _client_algorithm(self) -> FedAvg:
        return self.client or FedAvg()

    @property
    def traits(self) -> Traits:
        return self._client_algorithm.traits

    def check(self, context: TrainingContext, federation: Federation) -> None:
        self._client_algorithm.check(context, federation)

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return self._client_algorithm.kept_by_clients(layout)

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return self._client_algorithm.personal(clients, server)
