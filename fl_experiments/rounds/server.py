"""The server's state, and the last stage of a round: from the reduced uploads to the next global model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fl_experiments.algorithms.uploads import BUFFERS, UPDATE, Reduced, SentPart
from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.trees import moved
from fl_experiments.core.values import ServerState
from fl_experiments.errors import Diverged, InputError
from fl_experiments.optim.scheduled import ServerOptimizer
from fl_experiments.rounds.settings import RoundSettings
from fl_experiments.rounds.trainer import Metrics, Setup


class Server:
    """`weights` and `buffers` say which part of a model is shared."""

    def __init__(self, setup: Setup, settings: RoundSettings, model: Model) -> None:
        context, algorithm = setup.context, settings.algorithm
        self.setup, self.settings, self.layout = setup, settings, context.layout
        kept = algorithm.kept_by_clients(context.layout)
        self.weights, self.buffers = SentPart(self.layout.weights, kept), SentPart(self.layout.buffers, kept)
        randomness.seed_torch(randomness.key(setup.seed, "server", 0), context.device)
        self.state = algorithm.initial_state(ServerState(model.weights, model.buffers), context)
        self.layout.write(model)
        self.model_count = None if self.state.models is None else len(self.state.models.weights)
        settings.server_schedule.bind(settings.server_optimizer.rate, setup.horizon)
        like = self.weights.of((self.state.models or self.state).weights)
        self.optimizer = ServerOptimizer(settings.server_optimizer, settings.server_schedule, like)

    def state_in(self, round: int) -> ServerState:
        state = self.state
        return ServerState(state.weights, state.buffers, round, state.memory, state.models)

    def download_bytes(self) -> int:
        """What one client of the cohort receives."""
        traits, memory = self.settings.algorithm.traits, self.state.memory
        models = (self.model_count or 1) * (traits.downloads * self.weights.bytes + self.buffers.bytes)
        return models + sum(memory[name].nbytes for name in traits.broadcast if name in memory)

    def apply(self, round: int, means: Reduced | None, participation: float, votes: np.ndarray) -> Metrics:
        """Step along what the algorithm makes of the uploads; None means that none came. Raises Diverged.

        `votes` counts the clients that trained each of several models.
        """
        rate, decay = self.optimizer.begin(round)
        if means is None:
            return {"train/server_rate": rate}
        state, before = self.state_in(round), self.state.models or self.state
        sent_buffers = means.pop(BUFFERS, None)  # they are averaged outside the algorithm and the optimizer
        randomness.seed_torch(randomness.key(self.setup.seed, "server", round), before.weights.device)
        gradient, memory = self.settings.algorithm.combine(state, means, participation)
        if not self.weights.sizes:
            self.state = replace(self.state, memory=memory)
            return {"train/server_rate": rate}
        if gradient.shape != (shared := self.weights.of(before.weights)).shape:
            raise InputError(
                f"combine gave a pseudo-gradient of the shape {list(gradient.shape)}, not {list(shared.shape)}."
            )
        norm, limit = torch.linalg.vector_norm(gradient), self.settings.server_clip_norm
        if limit and float(norm) > limit:
            gradient = gradient * (limit / float(norm))
        weights, buffers = (
            self.weights.into(before.weights, self.optimizer.step(shared, gradient, rate, decay)),
            before.buffers,
        )
        if sent_buffers is not None:
            received = means.received(BUFFERS)[..., None]
            buffers = self.layout.buffers.rounded(
                self.buffers.into(buffers, sent_buffers.to(buffers)).where(received, buffers)
            )
        metrics = {"train/server_rate": rate, "train/update_norm": float(norm)}
        model = after = Model(weights, buffers)
        if self.model_count:  # one that nobody trained stays as it is, whatever the optimizer's momentum
            after = Model(weights.where(means.received(UPDATE)[:, None], before.weights), buffers)
            model = after.at(int(votes.argmax()))
            metrics["train/other_models_share"] = float(1 - votes.max() / max(votes.sum(), 1))
        if not after.is_finite():
            raise Diverged(f"Round {round}: the global model is not finite after the server's step.")
        self.state = ServerState(
            model.weights, model.buffers, memory=memory, models=after if self.model_count else None
        )
        return metrics

    def saved(self) -> dict[str, Any]:
        """For a checkpoint. The trainer adds the global model and the optimizer."""
        return {
            "server_memory": dict(self.state.memory),
            "server_models": self.state.models and vars(self.state.models),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.state = restored_state(self.state, saved)


def restored_state(model: Model, saved: Mapping[str, Any], round: int = 0) -> ServerState:
    """The server's state in a checkpoint, around its global model."""
    memory, models = (moved(saved.get(name), model.weights.device) for name in ("server_memory", "server_models"))
    return ServerState(model.weights, model.buffers, round, memory or {}, Model(**models) if models else None)
