"""The interface of the server that `FedAvg.run_round` gets. `rounds/server.py` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.topology import Topology
from fl_experiments.algorithms.uploads import Replies, Trained, Upload
from fl_experiments.core.layout import Model, ServerState
from fl_experiments.core.requests import Engine
from fl_experiments.data.federation import Federation
from fl_experiments.tasks.context import TrainingContext

ClientWork = Callable[[Clients, ServerState], Trained]


@dataclass(frozen=True, eq=False)
class Architecture:
    """A kind of model that clients can train, with an engine of its own.

    Attributes:
        name: "model" for the config's `model`, or the architecture's key under `client_models`.
        context: Its `TrainingContext`.
    """

    name: str
    context: TrainingContext
    engine: Engine
    _turn: tuple[int, int] = (0, 1)

    def among(self, clients: np.ndarray) -> np.ndarray:
        """The given clients that have this architecture. Of m architectures, client k has number k mod m."""
        number, count = self._turn
        return clients[clients % count == number]

    def model_in(self, state: ServerState) -> Model:
        """The server's model of this architecture."""
        return state.model_of(self.name)


@dataclass(frozen=True, eq=False, kw_only=True)
class Submodel(Architecture):
    """A narrower form of the global model, from `Server.narrowed`. `model_in` cuts it out of the global model.

    Attributes:
        weight_index: The position of each of its weights in the global model's weights.
        buffer_index: The same for its buffers.
    """

    weight_index: Tensor
    buffer_index: Tensor

    def model_in(self, state: ServerState) -> Model:
        return Model(state.weights[self.weight_index], state.buffers[self.buffer_index])


@dataclass(frozen=True, eq=False)
class Cut:
    """Where split learning divides the global model, from `Server.cut`. Clients run the front, and the server the back.

    Attributes:
        front: For each weight and for each buffer, whether it belongs to the front.
        front_bytes: The size of the front, in bytes.
        bytes_up: What a client sends for each row that it trains on: all values that cross the cut, and the label.
        bytes_down: What it receives for that row: the gradient at the cut.
        client_share: The front's share of the model's multiply-adds.
    """

    front: Model
    front_bytes: int
    bytes_up: int
    bytes_down: int
    client_share: float

    def joined(self, front: Model, back: Model) -> Model:
        """The model with the front of one model and the back of another."""
        weights = front.weights.where(self.front.weights, back.weights)
        return Model(weights, front.buffers.where(self.front.buffers, back.buffers))


class Server(ABC):
    """The server in one round. `exchange` applies privacy, faults and compression, and counts bytes and time.

    Attributes:
        state: The `ServerState` at the start of the round, or after the last `step`. You may assign another.
        is_last_round: Whether this is the last of the config's `rounds`. A resumed run may still be given more.
        rate: The clients' learning rate in this round.
        context: The run's `TrainingContext`.
        federation: The run's data.
        architectures: The config's `model`, and then each of its `client_models`.
    """

    state: ServerState
    is_last_round: bool
    rate: float
    context: TrainingContext
    federation: Federation
    architectures: Sequence[Architecture]

    @abstractmethod
    def select(self, everyone: bool = False, among: np.ndarray | None = None) -> np.ndarray:
        """Draw a cohort with the config's sampler. Each call draws anew.

        Args:
            everyone: Whether to take all clients that are online instead.
            among: Draw only from these clients, and take the same share of them as `clients_per_round` is of all.

        Returns:
            The clients' numbers. Stragglers that the config drops are left out.
        """

    @abstractmethod
    def weights_of(self, clients: np.ndarray) -> np.ndarray:
        """The weight of each of these clients under the config's `weighting`, whether it takes part or not."""

    @abstractmethod
    def exchange(
        self,
        cohort: np.ndarray,
        work: ClientWork,
        *,
        start: Model | Tensor | None = None,
        send_model: bool = True,
        send: Mapping[str, Tensor] | None = None,
        send_each: Mapping[str, Tensor] | None = None,
        further_bytes: Callable[[np.ndarray], np.ndarray] | None = None,
        uploads: Sequence[str | Upload] | None = None,
        keep: Literal["mean", "each"] = "mean",
        architecture: Architecture | Sequence[Architecture] | None = None,
        along: Topology | None = None,
        cut: Cut | None = None,
    ) -> Replies:
        """Send a model or other tensors to some clients, let them work, and collect their replies.

        What they put in `Trained.memory` is stored when the exchange ends. The first time in a round that a client runs
        a given `work`, it gets the batches that it would get under FedAvg. Each further time, they are drawn anew.

        Args:
            cohort: The clients' numbers.
            work: A function like `FedAvg.train`, which is called for each block of the cohort. Its second argument
                holds what was sent: the model as `weights` and `buffers`, and the rest in `memory`.
            start: The model to send in place of the global one, or with a leading axis one for each client.
            send_model: False if no model is sent, because the clients have it already or start from their own.
            send: Further tensors for all clients, by name.
            send_each: Tensors with an entry for each client of the cohort, by name. A block gets its own entries.
            further_bytes: A function from clients' numbers to the extra bytes that each downloads, for a download that
                the other arguments cannot express. It is called once, with the cohort and with the clients that
                download but do no work, such as dropped stragglers.
            uploads: All that the clients send back: "update", "weights", "buffers", or an `Upload` of your own. By
                default, the update, the buffers, and the algorithm's `declared_uploads`.
            keep: With "each", the replies hold every client's uploads as well as their means.
            architecture: What the clients train, if not the config's `model`. If no weights are sent, it can be all
                `architectures`, and each client then trains its own.
            along: A graph. Each client then sends its uploads to its neighbours in the cohort, and bytes and time are
                counted for each edge.
            cut: For split learning. It changes only the costs: the clients send and compute just the front of the
                model, and each row that they train on costs bytes.

        Returns:
            The `Replies`.
        """

    @abstractmethod
    def step(
        self, gradient: Tensor, memory: Mapping[str, Tensor] | None = None, *, buffers: Tensor | None = None
    ) -> ServerState:
        """Move the global model by the config's `server_optimizer`.

        Args:
            gradient: The pseudo-gradient, in the shape of an update. The default optimizer subtracts it.
            memory: The server's whole new memory. By default it is unchanged.
            buffers: The model's new buffers. By default, those aggregated in the last exchange that had buffers.

        Returns:
            The new `state`.
        """

    @abstractmethod
    def record_metric(self, name: str, value: float | Tensor) -> None:
        """Add a number to this round's metrics, under a name such as "train/trust"."""

    @abstractmethod
    def in_parallel(self) -> AbstractContextManager[None]:
        """A `with` block whose exchanges run at the same simulated time, and not one after another."""

    @abstractmethod
    def in_turn(self) -> AbstractContextManager[None]:
        """Within `in_parallel`, a `with` block whose own exchanges run one after another."""

    @abstractmethod
    def backhaul(self, up: int = 0, down: int = 0) -> None:
        """Count the bytes and the simulated time of a transfer between an edge server and the cloud."""

    @abstractmethod
    def generator(self, purpose: str) -> np.random.Generator:
        """A generator for the server's random draws, fixed by the seed, the round and the purpose."""

    @property
    @abstractmethod
    def as_client(self) -> Clients:
        """The server's own rows as one client, which can `fit`, `score` and give `logits` at no cost in bytes or time.

        The rows come from `data.server_fraction` or `data.server_path`.
        """

    @abstractmethod
    def as_client_of(self, architecture: Architecture) -> Clients:
        """As `as_client`, for models of another architecture."""

    @abstractmethod
    def logits(self, models: Model, architecture: Architecture | None = None) -> Tensor:
        """The outputs of several models on the server's own rows, of shape (models, rows, outputs)."""

    @abstractmethod
    def narrowed(self, width: float, scaled: bool = False, offset: int = 0) -> Submodel:
        """The global model with only the first ⌈width × d⌉ of each hidden layer's d units.

        With `scaled`, those layers' outputs are divided by the width in training. With an `offset`, the units are
        (offset + i) mod d.
        """

    @abstractmethod
    def cut(self, layers: int) -> Cut:
        """The `Cut` of the global model after its first `layers` trainable layers."""

    @abstractmethod
    def batch_statistics(self, weights: Tensor) -> Tensor:
        """The global model's buffers, with BatchNorm's statistics measured for these weights on all training rows."""

    @property
    @abstractmethod
    def topology(self) -> Topology:
        """The graph of the config's `topology`."""

    @abstractmethod
    def store(self, name: str, clients: np.ndarray, values: Tensor, *, at_clients: bool = False) -> None:
        """Store a tensor for each of these clients, for later rounds. `values` has a leading client axis.

        By default the server holds them. With `at_clients` they go into the memory that `Clients.recall` reads, at no
        cost in bytes. Use that to simulate what clients do by themselves. Under privacy per client, `recall` refuses to
        read that memory.
        """

    @abstractmethod
    def recall(self, name: str, clients: np.ndarray, default: Tensor, *, at_clients: bool = False) -> Tensor:
        """What `store` has kept for each of these clients, or else the `default`, with a leading client axis."""
