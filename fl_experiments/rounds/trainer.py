"""What the run loop needs of a trainer, and the parts that every trainer is made from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.algorithms import Clients
from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.requests import Engine
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.optim.scheduled import Scheduled
from fl_experiments.optim.schedules import Schedule, ScheduledSampling
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.parts.privacy.gaussian import ExamplePrivacy, GaussianPrivacy
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.dp_sgd.fits import DpSgd, PrivateEngine
from fl_experiments.rounds.evaluation import Evaluation, Evaluator, Scoring
from fl_experiments.tasks.context import TrainingContext

Metrics = dict[str, float]
EPSILON = "privacy/epsilon"


@dataclass(frozen=True, eq=False)
class Setup:
    """The parts that every trainer is made from."""

    seed: int
    rounds: int
    horizon: int
    """The rounds that the run was started with. Schedules and noise are fitted to it, also if `rounds` is raised."""
    federation: Federation
    context: TrainingContext
    engine: Engine
    schedule: Schedule = field(default_factory=Schedule)
    sampling: ScheduledSampling = field(default_factory=ScheduledSampling)
    scoring: Scoring = field(default_factory=Scoring)
    client_state_bytes: float = float("inf")
    """How much of what clients keep may lie in memory."""
    privacy: ExamplePrivacy | None = None
    """With it, all training is DP-SGD. The other forms of privacy concern uploads, and are a round's settings."""


class Trainer(ABC):
    """Advances a global `model` round by round, scores it, and saves and restores all of its state."""

    model: Model
    optimizer: Scheduled
    """The optimizer whose state lasts across rounds: the server's, or the centralized one."""
    personal = False
    has_global_model = True
    """If not, `model` holds initial values for what the clients keep, and is neither scored nor handed out."""
    rate = 0.0
    """The clients' rate in the last round."""
    show: Callable[[Metrics], None] | None = None
    """Takes running values during a long round."""

    def __init__(self, setup: Setup, model: Model) -> None:
        self.setup, self.context = setup, setup.context
        self.model, self.client_state = model, ClientState(setup.client_state_bytes)
        self.privacy: GaussianPrivacy | None = setup.privacy
        self.paths: list[str] = []
        """The ways in which the engine has trained so far, in words."""
        self.evaluator = Evaluator(setup.federation, setup.context, setup.engine, setup.scoring, setup.seed)
        if setup.sampling and not hasattr(setup.context.module, "sampling_rate"):
            raise InputError("scheduled_sampling needs a model that can feed itself, such as lstm_lm. Remove it.")
        self.dp_sgd = DpSgd(setup.privacy, setup.context, setup.federation, setup.seed) if setup.privacy else None
        if setup.privacy and setup.scoring.finetune_steps:
            raise InputError(
                "Under privacy=example, eval.finetune_steps would train outside of the account. Remove it."
            )

    def foreseen_histories(self) -> Collection[History]:
        """Under `privacy=example`: try the training out, and give what each account will hold at the horizon."""
        raise InputError(f"{type(self).__name__} trains in its own way, so privacy=example cannot apply. Remove it.")

    def engine_for(self, purpose: str) -> Engine:
        """The engine that algorithms get. Under `privacy=example` it serves private fits only."""
        return PrivateEngine(self.dp_sgd, self.setup.engine, purpose) if self.dp_sgd else self.setup.engine

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Its own columns of clients.csv."""
        return {EPSILON: self.dp_sgd.ledger.epsilons(ids)} if self.dp_sgd else {}

    @abstractmethod
    def advance(self, round: int) -> Metrics:
        """Train for one round or epoch. Raises Diverged."""

    def evaluate(self, round: int) -> Evaluation:
        found = self.evaluator.score_global(self.model) if self.has_global_model else Evaluation()
        if steps := self.setup.scoring.finetune_steps:
            found |= self.evaluator.score_each("finetuned", lambda ids: self._finetuned(ids, round, steps))
        return found

    def _finetuned(self, ids: np.ndarray, round: int, steps: int) -> Model:
        work = replace(self.context.work, epochs=None, steps=steps, max_samples=None)
        rate = self.rate or self.setup.schedule.rate(1)
        clients = self.clients(ids, "finetuning", round, rate, self.context.optimizer.weight_decay)
        return clients.fit(self.model, work=work)

    def clients(
        self,
        ids: np.ndarray,
        purpose: str,
        round: int,
        rate: float,
        weight_decay: float,
        rows: Rows | None = None,
        effort: np.ndarray | None = None,
    ) -> Clients:
        """A block of clients, whose random draws are keyed by the seed, the purpose and the round."""
        setup, rows = self.setup, self.setup.federation.rows if rows is None else rows
        return Clients(
            ids=ids,
            keys=randomness.mix(randomness.key(setup.seed, purpose, round), ids),
            federation=self.dp_sgd.federation if self.dp_sgd else setup.federation,
            rows=self.dp_sgd.sealed(rows) if self.dp_sgd else rows,
            context=setup.context,
            engine=self.engine_for(purpose),
            memory=self.client_state,
            buffers=self.model.buffers,
            rate=rate,
            weight_decay=weight_decay,
            effort=effort,
            sampling_rate=setup.sampling.rate(round),
            scoring_rows=self.evaluator.batch_size,
            paths=self.paths,
        )

    def scored_clients(self, ids: np.ndarray, round: int) -> Clients:
        """The clients as an algorithm's `personal` gets them. `load_model` makes the same from a checkpoint."""
        optimizer = self.context.optimizer  # its rate is 0 where a schedule owns the rate
        clients = self.clients(ids, "scoring", round, optimizer.rate or self.rate, optimizer.weight_decay)
        return replace(clients, sampling_rate=0.0)

    def schedules(self) -> list[Schedule]:
        return [self.setup.schedule]

    def remarks(self) -> dict[str, Any]:
        """Its own entries for result.json."""
        privacy = self.setup.privacy.remarks() if self.setup.privacy else {}
        return privacy | ({"paths": list(self.paths)} if self.paths else {})

    def state(self) -> dict[str, Any]:
        """Everything needed to continue. It must stay valid while training goes on."""
        own = {"model": self.context.layout.named(self.model), "optimizer": self.optimizer.state(), "rate": self.rate}
        return own | ({"ledger": self.dp_sgd.ledger.state()} if self.dp_sgd else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        self.model, self.rate = self.context.layout.from_named(state["model"]), state["rate"]
        self.optimizer.restore(state["optimizer"])
        if self.dp_sgd:
            self.dp_sgd.ledger.restore(state["ledger"])

    def rewind(self, state: Mapping[str, Any]) -> None:
        """Take the models of an earlier `state`, to score and save them. Privacy that was spent since stays spent."""
        self.model, self.rate = self.context.layout.from_named(state["model"]), state["rate"]

    def note(self, round: int, metrics: Metrics) -> None:  # noqa: B027
        """See all of a round's metrics."""

    def write_extras(self, folder: Path) -> None:  # noqa: B027
        """Write files of its own. Every rank calls it, at each checkpoint."""
