"""What the run loop needs of a trainer, and the parts that every trainer is made from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.aggregation.client_state import ClientState
from fl_experiments.algorithms import Clients
from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.requests import Engine
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.optim.scheduled import Scheduled
from fl_experiments.optim.schedules import Schedule, ScheduledSampling
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.trainers.evaluation import Evaluation, Evaluator, Scoring

Metrics = dict[str, float]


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


class Trainer(ABC):
    """Advances a global `model` round by round, scores it, and saves and restores all of its state."""

    model: Model
    optimizer: Scheduled
    """The optimizer whose state lasts across rounds: the server's, or the centralized one."""
    personal = False
    rate = 0.0
    """The clients' rate in the last round."""
    show: Callable[[Metrics], None] | None = None
    """Takes running values during a long round."""

    def __init__(self, setup: Setup, model: Model) -> None:
        self.setup, self.context = setup, setup.context
        self.model, self.client_state = model, ClientState(setup.client_state_bytes)
        self.paths: list[str] = []
        """The ways in which the engine has trained so far, in words."""
        self.evaluator = Evaluator(setup.federation, setup.context, setup.engine, setup.scoring, setup.seed)
        if setup.sampling and not hasattr(setup.context.module, "sampling_rate"):
            raise InputError("scheduled_sampling needs a model that can feed itself, such as lstm_lm. Remove it.")

    @abstractmethod
    def advance(self, round: int) -> Metrics:
        """Train for one round or epoch. Raises Diverged."""

    def evaluate(self, round: int) -> Evaluation:
        found = self.evaluator.score_global(self.model)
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
        setup = self.setup
        return Clients(
            ids=ids,
            keys=randomness.mix(randomness.key(setup.seed, purpose, round), ids),
            federation=setup.federation,
            rows=setup.federation.rows if rows is None else rows,
            context=setup.context,
            engine=setup.engine,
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
        return {"paths": list(self.paths)} if self.paths else {}

    def state(self) -> dict[str, Any]:
        """Everything needed to continue. It must stay valid while training goes on."""
        return {"model": self.context.layout.named(self.model), "optimizer": self.optimizer.state(), "rate": self.rate}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.model, self.rate = self.context.layout.from_named(state["model"]), state["rate"]
        self.optimizer.restore(state["optimizer"])

    def note(self, round: int, metrics: Metrics) -> None:  # noqa: B027
        """See all of a round's metrics."""

    def write_extras(self, folder: Path) -> None:  # noqa: B027
        """Write files of its own. Every rank calls it, at each checkpoint."""
