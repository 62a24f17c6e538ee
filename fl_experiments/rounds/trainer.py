"""What the run loop needs of a trainer, and what every trainer is made from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.algorithms import Architecture, Clients
from fl_experiments.algorithms.clients import WorkLog
from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.requests import Engine
from fl_experiments.data.federation import Federation
from fl_experiments.optim.optimizers import Scheduled
from fl_experiments.optim.schedules import Schedule, ScheduledSampling
from fl_experiments.parts.conflicts import Does, Fact
from fl_experiments.parts.part import Metrics, Part, Rehearsal, RoundRecord, Use
from fl_experiments.parts.privacy.audit.part import Membership
from fl_experiments.parts.privacy.gaussian import GaussianPrivacy
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.architectures import Architectures
from fl_experiments.rounds.evaluation import Evaluation, Evaluator, Scoring
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True, eq=False)
class Setup:
    """What every trainer is made from."""

    seed: int
    rounds: int
    horizon: int
    """The rounds that the run was started with. Schedules and noise are fitted to it, also if `rounds` is raised."""
    federation: Federation
    architectures: Architectures
    schedule: Schedule
    sampling: ScheduledSampling
    scoring: Scoring
    client_state_bytes: float
    """How much of what clients keep may lie in memory."""
    privacy: GaussianPrivacy | None
    audit: Membership | None

    @property
    def context(self) -> TrainingContext:
        """That of the config's `model`."""
        return self.architectures[0].context

    @property
    def engine(self) -> Engine:
        """That of the config's `model`."""
        return self.architectures[0].engine

    def does(self) -> Iterator[Does]:
        """What these settings do that a part may rule out."""
        if self.scoring.finetune_steps:
            yield Does(Fact.READS_ROWS, "eval.finetune_steps would train outside of the account", "remove it")
        if len(self.architectures) > 1:
            yield Does(Fact.SEVERAL_ARCHITECTURES, "client_models is set", "remove it")


class Trainer(ABC):
    """Advances a global `model` round by round, scores it, and saves and restores its own state and its parts'."""

    model: Model
    optimizer: Scheduled
    """The optimizer whose state lasts across rounds: the server's, or the centralized one."""
    personal = False
    """Whether clients have models of their own, which are scored."""
    selects_personal = False
    """Whether those are what the method is for, so that they are selected and compared by default."""
    has_global_model = True
    """If not, `model` holds initial values for what the clients keep, and is neither scored nor handed out."""
    rate = 0.0
    """The clients' rate in the last round."""
    show: Callable[[Metrics], None] | None = None
    """Takes running values during a long round."""

    def __init__(self, setup: Setup, model: Model) -> None:
        self.setup = setup
        self.context = setup.context
        self.model = model
        self.parts: list[Part] = []
        self.client_state = ClientState(setup.client_state_bytes)
        self.paths: list[str] = []
        """The ways in which the engine has trained so far, in words."""
        self.evaluator = Evaluator(setup.federation, setup.architectures[0], setup.scoring, setup.seed)

    def prepare(self, rehearsal: Rehearsal) -> None:
        """Ready the parts, before the first round."""
        for part in self.parts:
            self.evaluator.add(part.scored_sets)
            part.prepare(rehearsal)

    @abstractmethod
    def advance(self, round: int) -> Metrics:
        """Train for one round or epoch. Raises Diverged."""

    def rates(self, round: int) -> tuple[float, float]:
        """The learning rate and the weight decay of the clients that start in this round."""
        decay = self.setup.schedule.weight_decay(round)
        return self.setup.schedule.rate(round), self.context.optimizer.weight_decay if decay is None else decay

    def finish(self, round: RoundRecord) -> Metrics:
        """Let the parts end a round, and give all its metrics."""
        if self.setup.sampling:
            round.metrics["train/sampling_rate"] = self.setup.sampling.rate(round.number)
        for part in self.parts:
            part.finish(round)
        return round.metrics

    def clients(
        self,
        ids: np.ndarray,
        purpose: str,
        round: int,
        rate: float = 0.0,
        weight_decay: float = 0.0,
        *,
        use: Use = Use.SCORING,
        architecture: Architecture | None = None,
        keys: np.ndarray | None = None,
        **others: Any,
    ) -> Clients:
        """A block of clients, as the parts equip it. Its draws are keyed by the seed, the purpose and the round.

        `others` are further fields of `Clients`.
        """
        setup = self.setup
        architecture = architecture or setup.architectures[0]
        defaults: dict[str, Any] = {
            "federation": setup.federation,
            "engine": architecture.engine,
            "buffers": self.model.buffers,
            "sampling_rate": setup.sampling.rate(round),
        }
        paths = None if use is Use.REHEARSAL else self.paths
        clients = Clients(
            ids=ids,
            keys=randomness.mix(randomness.key(setup.seed, purpose, round), ids) if keys is None else keys,
            rows=setup.federation.rows,
            context=architecture.context,
            memory=self.client_state,
            rate=rate,
            weight_decay=weight_decay,
            scoring_rows=self.evaluator.batch_size,
            architecture=architecture.name,
            log=WorkLog(paths, keeps_optimizers=use in (Use.TRAINING, Use.REHEARSAL)),
            **defaults | others,
        )
        for part in self.parts:
            clients = part.equip(clients, use)
        return clients

    def evaluate(self, round: int) -> Evaluation:
        """Score the global model, and if the config says so, what each client makes of it in a few steps."""
        scores = self.evaluator.score_global(self.model) if self.has_global_model else Evaluation()
        if steps := self.setup.scoring.finetune_steps:
            everyone = [replace(self.setup.architectures[0], _turn=(0, 1))]
            scores |= self.evaluator.score_each(
                "finetuned", lambda ids, _: self._finetuned(ids, round, steps), everyone
            )
        return scores

    def _finetuned(self, ids: np.ndarray, round: int, steps: int) -> Model:
        work = replace(self.context.work, epochs=None, steps=steps, max_samples=None)
        rate = self.rate or self.setup.schedule.rate(1)
        clients = self.clients(ids, "finetuning", round, rate, self.context.optimizer.weight_decay)
        return clients.fit(self.model, work=work)

    def schedules(self) -> list[Schedule]:
        """All that follow the validation score, if they are of that kind."""
        return [self.setup.schedule, *(schedule for part in self.parts for schedule in part.schedules)]

    def by_client(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Its own columns of clients.csv."""
        return {name: column for part in self.parts for name, column in part.by_client(ids).items()}

    def remarks(self) -> dict[str, Any]:
        """Its own entries for result.json."""
        remarks = {name: value for part in self.parts for name, value in part.remarks().items()}
        if self.paths:
            remarks["paths"] = list(self.paths)
        return remarks

    def state(self) -> dict[str, Any]:
        """Everything needed to continue. It must stay valid while training goes on."""
        return {
            "model": self.context.layout.named(self.model),
            "optimizer": self.optimizer.state(),
            "rate": self.rate,
            "parts": {part.name: part.state() for part in self.parts if part.name},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self.rewind(state)
        self.optimizer.restore(state["optimizer"])
        for part in self.parts:
            if part.name:
                part.restore(state["parts"][part.name])

    def rewind(self, state: Mapping[str, Any]) -> None:
        """Take the models of an earlier `state`, to score and save them. Privacy that was spent since stays spent."""
        self.model = self.context.layout.from_named(state["model"])
        self.rate = state["rate"]

    def note(self, round: int, metrics: Metrics) -> None:  # noqa: B027
        """See all of a round's metrics."""

    def write_extras(self, folder: Path) -> None:  # noqa: B027
        """Write files of its own. Every rank calls it, at each checkpoint."""
