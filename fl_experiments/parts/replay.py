"""Server replay: after each round, the server trains the global model on rows that it holds itself."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fl_experiments.algorithms import Federation, Model, TrainingContext
from fl_experiments.core import randomness
from fl_experiments.core.loss import LOSS
from fl_experiments.core.ranks import from_first
from fl_experiments.core.requests import computed, ratios
from fl_experiments.data.federation import Role
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.engines.pooled import Pooled, Training
from fl_experiments.errors import Diverged
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.part import Part, RoundRecord


class Replay(Part):
    """Training on the server's rows, with an optimizer that lasts across rounds."""

    name = "replay"

    def __init__(self, context: TrainingContext, federation: Federation, training: Training, horizon: int) -> None:
        held = np.flatnonzero(federation.role == Role.SERVER)
        self.pooled = Pooled(ModuleLearner(context), federation.rows, held, training, horizon)
        self.schedules = [training.schedule]
        self.seed = context.seed

    def does(self) -> Iterator[Does]:
        what = "replay trains the model on the server's rows"
        yield Does(Fact.SERVER_STEP | Fact.READS_ROWS | Fact.USES_EVERY_MODEL, what, "remove replay.fraction")

    def rules_out(self) -> Iterator[RulesOut]:
        yield RulesOut(Fact.SEVERAL_MODELS, "Replay trains one model", "remove replay.fraction")

    def finish(self, round: RoundRecord) -> None:
        """Raises Diverged."""
        self.pooled.round = round.number
        request = self.pooled.request(round.state, randomness.key(self.seed, "replay", round.number))
        fitted = from_first(self.pooled.fit(request))  # every rank replays, but a GPU may not repeat itself to the bit
        model = Model(computed(fitted.weights), fitted.buffers).at(0)
        if not model.is_finite():
            raise Diverged(f"Round {round.number}: the global model is not finite after the server's replay.")
        round.state = round.state.with_model(model)
        round.metrics["replay/loss"] = float(ratios(fitted.metric_sums[LOSS]))
        round.metrics["replay/rate"] = self.pooled.rate
        round.metrics["replay/samples"] = int(fitted.samples[0])

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.pooled.optimizer.state(), "batches": self.pooled.batches}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.pooled.optimizer.restore(state["optimizer"])
        self.pooled.batches = state["batches"]
