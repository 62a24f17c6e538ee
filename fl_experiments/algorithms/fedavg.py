"""FedAvg, which is also the base class of every other algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fl_experiments.algorithms.clients import Clients
from fl_experiments.algorithms.server import Server
from fl_experiments.algorithms.uploads import Reduced, Trained, Upload
from fl_experiments.core.layout import Layout, Model, ServerState
from fl_experiments.data.federation import Federation
from fl_experiments.tasks.context import TrainingContext

Combined = tuple[Tensor, Mapping[str, Tensor]]
"""What `combine` returns: the pseudo-gradient for the server's optimizer, and the server's new memory."""


@dataclass(frozen=True)
class Traits:
    """Facts about an algorithm that the run needs to know. A config that conflicts with one is refused.

    Attributes:
        downloads: How many vectors of the model's size a client downloads for each of the server's models.
        plain_sgd: Its formulas assume SGD without momentum.
        tracks_population: The server keeps a mean over all clients. Their weights must then be fixed, and the
            aggregator must be the mean.
        own_weights: It weighs uploads by values that the clients report. That rules out privacy and robust aggregators.
        ignores_weighting: It counts all clients alike, or weighs them itself, so `weighting` does not apply.
        personal: Each client has its own model, which `FedAvg.personal` returns. Those models are scored and compared.
        gradient_statistics: It needs the statistics that `gradients.statistics=true` collects.
        labelled_fraction: Its default for `data.labelled_fraction`.
        broadcast: The entries of the server's memory that clients download with the model. Their bytes are counted.
        activity: The name of a metric that is above 0 when the method differs from FedAvg. If it never is, the run
            warns that the method was inactive.
        class_labels: It needs images or vectors with one class each.
        without_own_weights: How a user switches `own_weights` off, such as "set algo.x=false". Error messages show it.
        exact_updates: Its formulas need the exact mean of the updates. That rules out privacy per client, lossy
            compression and robust aggregators.
        own_server_step: It computes the whole step of the server itself. That rules out `server_optimizer`,
            `server_clip_norm` and replay.
        adapts: `FedAvg.personal` fine-tunes the global model on each client's rows at every evaluation.
        own_models: Each client has its own model, as with `personal`, but the global model is the one that selects
            the best round and that tables compare.
        partial_models: Some clients cannot train the whole global model, so a sweep adds no fine-tuned score.
        weighting: Its default for `weighting`: "examples" or "uniform".
        server_fraction: Its default for `data.server_fraction`.
        merges_adapters: Its server changes the frozen base matrices of LoRA's layers. They are then part of the
            weights, and `context.server_only` has their names.
        acts_in_some_rounds: Only the rounds that record `activity` end with the method's own model, so a table scores
            only those rounds. That rules out `select.patience`, `select.fall_back` and replay.
        long_jobs: Some of its jobs take far longer than the rest, so dropping slow clients would bias it. That rules
            out `system.deadline` and `system.over_selection`.
    """

    downloads: int = 1
    plain_sgd: bool = False
    tracks_population: bool = False
    own_weights: bool = False
    ignores_weighting: bool = False
    personal: bool = False
    gradient_statistics: bool = False
    labelled_fraction: float | None = None
    broadcast: tuple[str, ...] = ()
    activity: str | None = None
    class_labels: bool = False
    without_own_weights: str = ""
    exact_updates: bool = False
    own_server_step: bool = False
    adapts: bool = False
    own_models: bool = False
    partial_models: bool = False
    weighting: str = "examples"
    server_fraction: float = 0.0
    merges_adapters: bool = False
    acts_in_some_rounds: bool = False
    long_jobs: bool = False


@dataclass(frozen=True)
class FedAvg:
    """Clients train from the global model, and the server takes their mean (McMahan et al., AISTATS 2017).

    To write an algorithm, extend this class as a frozen dataclass, and override the methods in which it differs. The
    fields are its config keys. Keep no state on `self`, and change no tensor in place.

    Example:
        >>> from dataclasses import dataclass
        >>> import fl_experiments as fl
        >>> from fl_experiments.algorithms import FedAvg
        >>> @dataclass(frozen=True)
        ... class HeadOnly(FedAvg):
        ...     def train(self, clients, server):
        ...         return clients.fit(server.weights, only=clients.context.layout.head)
        >>> fl.run(f"algo._target_={__name__}.HeadOnly", "rounds=2", quiet=True).status
        'finished'
    """

    @property
    def traits(self) -> Traits:
        """The algorithm's `Traits`. A subclass may set `traits = Traits(...)` instead."""
        return Traits()

    def check(self, context: TrainingContext, federation: Federation) -> None:
        """Raise an `InputError` if the model, the optimizer or the data does not suit the algorithm.

        It is called before the run, once for each architecture.
        """

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        """The server's state before round 1. Return `server` with `memory` or `models` replaced to start with them."""
        return server

    def declared_uploads(self, context: TrainingContext) -> Sequence[Upload]:
        """An `Upload` for each value that the clients send in addition to their update and buffers."""
        return ()

    def sent_weights(self, server: ServerState) -> Tensor:
        """The weights that the clients download. By default they are those of the global model, which is scored.

        `train` finds them in `server.weights`, and the clients' updates are measured from them.
        """
        return server.weights

    def run_round(self, server: Server) -> ServerState:
        """Run one round, and return the server's next state.

        Override it if a round is more than sending one model and averaging the replies. It is also called in a dry
        run on scratch state, which finds the settings that it cannot take.
        """
        replies = server.exchange(server.select(), self.train)
        if not replies:
            return server.state
        return server.step(*self.combine(server.state, replies.means, replies.participation))

    def train(self, clients: Clients, server: ServerState) -> Trained:
        """The clients' part of a round. It is called once for each block, which is some of the round's clients.

        Args:
            clients: The block.
            server: What they have downloaded: the model as `weights` and `buffers`, and the server's `memory`.

        Returns:
            The result of `clients.fit`, with any further `uploads` and `memory`.
        """
        return clients.fit(server.weights)

    def combine(self, server: ServerState, means: Reduced, participation: float) -> Combined:
        """The server's part of a round. It is not called if no client replied.

        Args:
            server: The server's state at the start of the round.
            means: The aggregated uploads. `means["update"]` is the mean of the sent weights minus the trained ones.
            participation: The senders' share of the total weight of all clients, from 0 to 1.

        Returns:
            The pseudo-gradient, in the shape of `means["update"]`, and the server's whole new memory.
        """
        return means["update"], server.memory

    def kept_by_clients(self, layout: Layout) -> set[str]:
        """The names of the tensors that are never sent. `Local` also keeps them for each client between rounds."""
        return set()

    def personal(self, clients: Clients, server: ServerState) -> Model:
        """Each client's own model, for an algorithm with `Traits.personal`. It is scored, and `load_model` returns it.

        If it calls `clients.fit`, set `Traits.adapts`. The rate of that fit is `optimizer.lr`, without the schedule.
        """
        return server.model_of(clients.architecture)
