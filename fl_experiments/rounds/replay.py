"""Server replay: after each round, the server trains the global model on rows that it holds itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.ranks import from_first
from fl_experiments.data.federation import Role
from fl_experiments.engines.loop.learner import ModuleLearner
from fl_experiments.errors import Diverged
from fl_experiments.rounds.pooled import Pooled, Training
from fl_experiments.rounds.trainer import Metrics, Setup


class Replay(Pooled):
    """Training on the server's rows, with an optimizer that lasts across rounds."""

    def __init__(self, setup: Setup, training: Training) -> None:
        held = np.flatnonzero(setup.federation.role == Role.SERVER)
        super().__init__(ModuleLearner(setup.context), setup.federation.rows, held, training, setup.horizon)
        self.seed = setup.seed

    def after(self, round: int, model: Model) -> tuple[Model, Metrics]:
        """The model after this round's replay, and its metrics. Raises Diverged."""
        trained = self.fit(self.request(model, randomness.key(self.seed, "replay", round)), round)
        trained = from_first(trained)  # every rank replays, but a GPU may not repeat itself to the bit
        if not trained.is_finite():
            raise Diverged(f"Round {round}: the global model is not finite after the server's replay.")
        metrics = {"replay/loss": float(trained.mean()), "replay/rate": self.rate}
        return trained.at(0), metrics | {"replay/samples": int(trained.samples[0])}

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"optimizer": self.optimizer.state(), "batches": self.batches}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.optimizer.restore(state["optimizer"])
        self.batches = state["batches"]
