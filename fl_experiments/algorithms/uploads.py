"""What clients send back: the result of their work, how an algorithm declares its uploads, and the server's replies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, cast

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import LOSS
from fl_experiments.core.requests import Updates, Weights, computed, ratios, updates_from
from fl_experiments.core.transfer import to_device
from fl_experiments.errors import InputError, suggest

UPDATE = "update"
"""The weights that a client started from, minus those that it ended with."""
WEIGHTS = "weights"
"""A client's weights themselves."""
BUFFERS = "buffers"


@dataclass(frozen=True, eq=False)
class Trained(Model):
    """The result of a block's local work. Return it from `train` as it is, or `dataclasses.replace` its fields.

    Attributes:
        weights: The clients' trained weights, of shape (clients, weights).
        buffers: Their buffers, of shape (clients, buffers).
        steps: The optimizer steps that each client took, of shape (clients,).
        samples: The examples, tokens or frames that each processed, as an array.
        shares: The loss and the other diagnostics by name, each of shape (clients, 2): a numerator and a denominator.
        uploads: What the clients send, by the names of the declared uploads, each with a leading client axis.
            Unless it is given here, `update` is the server's weights minus the trained ones.
        log_weights: For an upload's name, an array with the logarithm of each client's weight in that upload's mean.
            It replaces the config's `weighting`.
        memory: What the clients keep for `Clients.recall` in later rounds, by name, each with a leading client axis.
        accumulates: Memory that sums an upload over the rounds, as `{memory's name: (upload's name, factor)}`. It
            starts at 0, and grows by the factor times the upload after clipping and compression. So it stays
            consistent with a server that tracks the mean of the uploads.
        dropped: A boolean array that marks the clients whose work does not count.
        late: A boolean array that marks the clients whose uploads count in the next round.
        senders: For each upload with slots, which clients send which: booleans of shape (clients, slots).
        model_index: If the server keeps several `models`, the one that each client trained, of shape (clients,).
        variables: The last values of `Objective.variables`, each with a leading client axis.
    """

    steps: Tensor
    samples: np.ndarray
    shares: Mapping[str, Tensor]
    uploads: Mapping[str, Tensor] = field(default_factory=dict)
    log_weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    accumulates: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    dropped: np.ndarray | None = None
    late: np.ndarray | None = None
    senders: Mapping[str, Tensor] = field(default_factory=dict)
    model_index: Tensor | None = None
    variables: Mapping[str, Tensor] = field(default_factory=dict)
    path: str = ""
    _weights: ClassVar[Weights]
    """The weights, or a cheaper form of them from the engine. That becomes a tensor only if `weights` is read."""

    @property  # type: ignore[misc]
    def weights(self) -> Tensor:
        return computed(self._weights)

    @weights.setter
    def weights(self, weights: Weights) -> None:
        object.__setattr__(self, "_weights", weights)

    def mean(self, share: str = LOSS) -> Tensor:
        """Each client's value of a diagnostic, by default its training loss. It is 0 where nothing was measured."""
        return ratios(self.shares[share])

    def after(self, start: Model) -> "Trained":
        """This result plus the steps, samples and diagnostics of `start`, if `start` is the result of a fit too."""
        if not isinstance(start, Trained):
            return self
        sums = {name: share + start.shares.get(name, 0) for name, share in self.shares.items()}
        shares = {**start.shares, **sums}
        return replace(self, steps=self.steps + start.steps, samples=self.samples + start.samples, shares=shares)

    def reporting(self, name: str, values: Tensor) -> "Trained":
        """This result with one more metric: the mean of `values`, of shape (clients,), over clients that trained."""
        stepped = (self.steps > 0).to(values.dtype)
        return with_shares(self, {**self.shares, name: torch.stack([values * stepped, stepped], 1)})


def filled_slots(upload: str) -> str:
    """The name under which an exchange records which client has sent which slots of an upload."""
    return f"{upload} (slots)"


def with_shares(trained: Trained, shares: Mapping[str, Tensor]) -> Trained:
    """The result with other diagnostics. Its weights are not read, and so not computed."""
    return replace(trained, weights=cast(Tensor, trained._weights), shares=shares)


def update_of(start: Tensor, trained: Trained) -> Updates:
    """`start` minus each client's weights, in the engine's cheaper form if it has one."""
    return updates_from(start, trained._weights)


@dataclass(frozen=True)
class Upload:
    """Declares a value that each client sends, so that it is counted, compressed, made private and aggregated.

    Attributes:
        name: Its key in `Trained.uploads`, and in the `means` that `combine` gets.
        shape: The shape of one client's value. None means that of the weights, without the tensors that clients keep.
        slots: If set, the upload is this many values of that shape, such as one for each class. A client sends only
            those that `Trained.senders` marks, and each slot is aggregated over its own senders. Privacy refuses this.
        reduce: "mean" applies the config's aggregator and weighting. "sum" is the aggregator's unweighted result times
            the number of senders.
        exact: Whether it is exempt from compression and simulated faults, as a count or a loss should be.
    """

    name: str
    shape: tuple[int, ...] | None = None
    slots: int | None = None
    reduce: Literal["mean", "sum"] = "mean"
    exact: bool = False

    def __post_init__(self) -> None:
        if self.reduce not in ("mean", "sum"):
            raise InputError(f"The upload '{self.name}' has reduce={self.reduce!r}. Use 'mean' or 'sum'.")


class Reduced(dict[str, Tensor]):
    """An exchange's aggregated uploads, as a dict by name.

    Each has its declared shape, after an axis of slots if it has those. An upload or slot that nobody sent is 0.
    """

    def __init__(self, values: Mapping[str, Tensor], received: Mapping[str, bool | list[bool]]) -> None:
        super().__init__(values)
        self._received = received

    def received(self, name: str) -> Tensor:
        """Whether anybody sent an upload: a boolean tensor, of shape (slots,) if it has those."""
        return to_device(np.array(self._received[name]), next(iter(self.values())).device)


@dataclass(frozen=True, eq=False)
class Replies:
    """The result of an exchange. It is false in an `if` when no client's work counted.

    After `keep="each"`, `replies[name]` has each sender's value of an upload, of shape (senders, *its declared shape).

    Attributes:
        participation: The senders' share of the total weight of all clients, from 0 to 1.
    """

    participation: float
    _is_empty: bool
    _means: Reduced
    _each: Mapping[str, Tensor] | None
    _senders_and_weights: Callable[[], tuple[np.ndarray, np.ndarray]]
    _model_from: Callable[[bool], Model]
    _note_use: Callable[[str], None]

    def __bool__(self) -> bool:
        return not self._is_empty

    def __getitem__(self, name: str) -> Tensor:
        uploads = self._single_uploads()
        if name not in uploads:
            raise InputError(f"The exchange has no upload '{name}'. {suggest(name, uploads)}")
        return uploads[name]

    def sent(self, name: str) -> Tensor:
        """After `keep="each"`: which slots of an upload each sender has sent, as booleans of shape (senders, slots)."""
        return self[filled_slots(name)]

    @property
    def senders(self) -> np.ndarray:
        """The clients whose work counted, in the cohort's order. The others were late, lost or dropped."""
        self._note_use("senders")
        return self._senders_and_weights()[0]

    @property
    def weights(self) -> np.ndarray:
        """Each sender's weight under the config's `weighting`, as a NumPy array."""
        self._note_use("weights")
        return self._senders_and_weights()[1]

    @property
    def means(self) -> Reduced:
        """The uploads by name, aggregated by the config's aggregator and weighting."""
        self._note_use("means")
        return self._means

    @cached_property
    def mean_model(self) -> Model:
        """The aggregate of the senders' models, from `means`. If nobody replied, it is the model that was sent."""
        self._note_use("means")
        return self._model_from(False)

    @cached_property
    def models(self) -> Model:
        """After `keep="each"`: every sender's model as rebuilt from its uploads, with a leading axis."""
        self._single_uploads()  # raises if they were not kept
        return self._model_from(True)

    def _single_uploads(self) -> Mapping[str, Tensor]:
        if self._each is None:
            raise InputError("The exchange kept only the means. Use replies.means, or exchange(..., keep='each').")
        return self._each
