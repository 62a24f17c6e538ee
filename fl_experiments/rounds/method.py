"""An algorithm and the server's optimizer as parts, so that what they need is checked like the rest."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fl_experiments.algorithms import Asynchronous, FedAvg, Federation, Layout, Local, LowRank, TrainingContext, Upload
from fl_experiments.algorithms.uploads import BUFFERS, UPDATE
from fl_experiments.errors import InputError
from fl_experiments.optim.optimizers import ServerOptimizer
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.messages import Shared
from fl_experiments.parts.part import Part, RoundRecord

ABOUT_UPLOADS = Fact.ALTERS_UPLOADS | Fact.FAULTS | Fact.ROBUST | Fact.WEIGHTING


def has_global_model(algorithm: FedAvg, layout: Layout) -> bool:
    """False if clients train tensors that they never send. The server then has only the initial values of those.

    Unsent tensors may also stay fixed for everyone, as FFA-LoRA's factor A and FedBABU's head do. The rest of the model
    has then been trained to work with them. Such an algorithm has no personal models, or adapts the global one.
    """
    if isinstance(algorithm, Asynchronous) and algorithm.client is not None:
        algorithm = algorithm.client
    traits = algorithm.traits
    trains_what_it_keeps = isinstance(algorithm, Local) or (traits.personal and not traits.adapts)
    return not (trains_what_it_keeps and algorithm.kept_by_clients(layout))


class Method(Part):
    """The run's algorithm, and what follows from its traits and declarations.

    Attributes:
        label: Its name in messages.
        has_own_round: Whether it overrides `run_round`.
        model_count: How many `models` its server keeps, if several.
    """

    name = "method"

    def __init__(self, algorithm: FedAvg, context: TrainingContext, federation: Federation) -> None:
        self.algorithm = algorithm
        self.traits = algorithm.traits
        self.context = context
        # An asynchronous algorithm's traits are those of its clients' part, so that is named too.
        client = algorithm.client if isinstance(algorithm, Asynchronous) else None
        self.label = " with ".join(type(each).__name__ for each in (algorithm, client) if each)
        self.has_own_round = type(algorithm).run_round is not FedAvg.run_round
        self.model_count: int | None = None
        self.has_acted = False
        self._shared: dict[TrainingContext, Shared] = {}
        self._uploads: dict[TrainingContext, list[str | Upload]] = {}
        if self.traits.class_labels and (federation.spec.target != "class" or federation.spec.sequential):
            raise InputError(f"{self.label} needs images or vectors with one class each. Use algo=fedavg.")
        algorithm.check(context, federation)
        if self.traits.plain_sgd and not context.optimizer.plain_sgd:
            raise InputError(
                f"{self.label}'s formulas hold for plain SGD only. Use optimizer=sgd with optimizer.momentum=0."
            )

    def shared(self, context: TrainingContext) -> Shared:
        """What travels of a model of this architecture."""
        if context not in self._shared:
            unsent = {*self.algorithm.kept_by_clients(context.layout), *context.server_only}
            self._shared[context] = Shared(context.layout, unsent)
        return self._shared[context]

    def uploads(self, context: TrainingContext) -> list[str | Upload]:
        """What its clients send, unless an exchange says otherwise."""
        if context not in self._uploads:
            self._uploads[context] = [UPDATE, *self.algorithm.declared_uploads(context), BUFFERS]
        return self._uploads[context]

    def sends_no_model(self, context: TrainingContext) -> bool:
        """Whether all tensors of a model of this architecture stay with its client."""
        return not (self.shared(context).weights.sizes or self.shared(context).buffers.sizes)

    @property
    def takes_any_architecture(self) -> bool:
        """Whether its round is the default one, and serves each client with an architecture of its own."""
        is_default_round = not self.has_own_round and not isinstance(self.algorithm, Asynchronous)
        return is_default_round and self.sends_no_model(self.context)

    def does(self) -> Iterator[Does]:
        if self.traits.own_weights:
            what = f"{self.label} weighs updates by what clients report"
            yield Does(Fact.OWN_WEIGHTS, what, self.traits.without_own_weights)
        if self.model_count:
            yield Does(Fact.SEVERAL_MODELS | Fact.SLOTS, f"{self.label}'s clients choose among several models")
        if any(isinstance(each, Upload) and each.slots for each in self.uploads(self.context)):
            yield Does(Fact.SLOTS, f"with {self.label} the choice of what a client sends gives its data away")
        if self.has_own_round:
            yield Does(Fact.OWN_ROUND, f"{self.label} has a round of its own")

    def rules_out(self) -> Iterator[RulesOut]:
        name = self.label
        traits = self.traits
        if traits.own_weights:
            yield RulesOut(Fact.ROBUST, f"{name} relies on a weighted mean", traits.without_own_weights)
        if traits.tracks_population:
            why = f"{name} relies on a weighted mean with client weights that stay fixed"
            yield RulesOut(Fact.ROBUST | Fact.CHANGING_WEIGHTS | Fact.QUEUE, why)
        if traits.ignores_weighting:
            yield RulesOut(Fact.WEIGHTING, f"{name} weighs the clients itself")
        if traits.exact_updates:
            yield RulesOut(Fact.ALTERS_UPLOADS | Fact.ROBUST, f"{name}'s step needs the exact mean of the updates")
        if traits.own_server_step:
            yield RulesOut(Fact.SERVER_STEP, f"{name} takes the server's step by its own rule")
        if traits.long_jobs:
            why = f"{name} needs some jobs that take far longer than the rest"
            yield RulesOut(Fact.DEADLINE | Fact.OVER_SELECTION, why)
        if traits.acts_in_some_rounds:
            yield RulesOut(Fact.USES_EVERY_MODEL, f"{name} does not train on from the model that it is scored by")
        if isinstance(self.algorithm, LowRank) and self.algorithm.restarts:
            yield RulesOut(Fact.FORGES_FROM_HONEST, f"{name}'s uploads are comparable only once each is multiplied out")
        if not self.has_own_round:
            yield from self._of_the_default_round()

    def _of_the_default_round(self) -> Iterator[RulesOut]:
        """For any other round, a rehearsal shows what it leaves unused."""
        if not self.takes_any_architecture:
            yield RulesOut(Fact.SEVERAL_ARCHITECTURES, f"{self.label} trains one architecture", "use algo=feddf")
        yield RulesOut(Fact.TOPOLOGY, f"{self.label}'s clients talk to the server only", "use algo=gossip")
        if not self.shared(self.context).weights.sizes:
            if not any(isinstance(each, Upload) for each in self.uploads(self.context)):
                yield RulesOut(ABOUT_UPLOADS | Fact.SERVER_STEP, f"With {self.label} nothing is sent")
            yield RulesOut(Fact.SERVER_STEP, f"With {self.label} no weights are sent")

    def finish(self, round: RoundRecord) -> None:
        if self.traits.activity and round.metrics.get(self.traits.activity, 0) > 0:
            self.has_acted = True

    def remarks(self) -> dict[str, Any]:
        if self.has_acted and self.traits.acts_in_some_rounds:
            return {"scored_rounds_have": self.traits.activity}
        if self.has_acted or not self.traits.activity:
            return {}
        return {"inactive": f"{self.label} was inactive: {self.traits.activity} was never above 0."}

    def state(self) -> dict[str, Any]:
        return {"has_acted": self.has_acted}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.has_acted = state["has_acted"]


class ServerStep(Part):
    """The server's optimizer, with its schedule and the clipping of its pseudo-gradient."""

    def __init__(self, optimizer: ServerOptimizer, clip_norm: float | None) -> None:
        self.optimizer = optimizer
        self.clip_norm = clip_norm
        self.schedules = [optimizer.schedule]
        self.rate = 0.0
        self.weight_decay = 0.0

    def does(self) -> Iterator[Does]:
        recipe = self.optimizer.recipe
        changed = {
            "server_optimizer": not recipe.plain_sgd or recipe.rate != 1 or recipe.weight_decay,
            "server_scheduler": type(self.optimizer.schedule) is not Schedule,
            "server_clip_norm": self.clip_norm,
        }
        for key, is_changed in changed.items():
            if is_changed:
                yield Does(Fact.SERVER_STEP, f"{key} is set", f"remove the {key} settings")

    def begin(self, round: int) -> None:
        """Take this round's rate and weight decay from the schedule."""
        self.rate, self.weight_decay = self.optimizer.begin(round)

    def __call__(self, weights: Tensor, gradient: Tensor) -> tuple[Tensor, float]:
        """The weights after a step, and the gradient's norm before it was clipped."""
        norm = float(torch.linalg.vector_norm(gradient))
        if self.clip_norm and norm > self.clip_norm:
            gradient = gradient * (self.clip_norm / norm)
        return self.optimizer.step(weights, gradient, self.rate, self.weight_decay), norm
