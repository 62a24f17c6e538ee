import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    InputError,
    Loss,
    Model,
    Objective,
    Pass,
    Server,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeteroFl(FedAvg):
    """A client trains only the first units of each hidden layer (Diao et al., ICLR 2021).

    Of m widths, client k has number k mod m. With `redraw` it draws one in every round. Each coordinate becomes the
    mean over the clients that held it.
    """

    widths: Sequence[float]
    scaler: bool
    mask_classes: bool
    redraw: bool
    traits = Traits(weighting="uniform", partial_models=True)

    def check(self, context: TrainingContext, federation: Federation) -> None:
        if not self.widths:
            raise InputError("algo.widths is empty. Give at least one, as in algo.widths=[1,0.5].")
        if max(self.widths) < 1:
            log.warning("No client has the width 1, so %s.", self.describe_untrained_units(context))

    def describe_untrained_units(self, context: TrainingContext) -> str:
        """What becomes of the units beyond the widest slice, for a warning."""
        return "some units stay untrained"

    def first_unit(self, round: int) -> int:
        """Where each layer's window of units begins."""
        return 0

    def run_round(self, server: Server) -> ServerState:
        cohort = server.select()
        if self.redraw:
            width_numbers = server.generator("widths").integers(len(self.widths), size=len(cohort))
        else:
            width_numbers = cohort % len(self.widths)
        uploads: list[str | Upload] = ["update"]
        if self.mask_classes:
            uploads.append(Upload("classes", (server.context.task.spec.outputs,), exact=True))

        sums = torch.zeros_like(server.state.weights)
        holders = torch.zeros_like(sums)  # for each coordinate, the total weight of the clients that held it
        with server.in_parallel():
            for number, width in enumerate(self.widths):
                narrow = server.narrowed(width, scaled=self.scaler, offset=self.first_unit(server.state.round))
                members = cohort[width_numbers == number]
                replies = server.exchange(members, self.train, architecture=narrow, uploads=uploads)
                held = Model(torch.ones_like(replies.means["update"]), server.state.buffers)
                if self.mask_classes:  # a row of the head is held by those that have its class
                    shares = replies.means["classes"]
                    held = narrow.context.layout.with_head(held, shares[:, None], shares)
                sums[narrow.weight_index] += replies.weights.sum() * replies.means["update"]
                holders[narrow.weight_index] += replies.weights.sum() * held.weights
        if not holders.any():
            return server.state

        is_held = holders > 0
        before = server.state.weights
        after = server.step(sums / holders.where(is_held, 1)).weights
        weights = after.where(is_held, before)  # the optimizer's momentum must not move what nobody held
        return server.state.with_model(Model(weights, self.buffers_for(server, weights)))

    def buffers_for(self, server: Server, weights: Tensor) -> Tensor:
        """The buffers of a round's new global model. Those of narrower models do not fit it, so they are measured."""
        return server.batch_statistics(weights)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        if not self.mask_classes:
            return clients.fit(server.weights)
        has_class = (clients.class_counts > 0).to(server.weights)
        trained = clients.fit(server.weights, objective=Objective(masked_loss, tensors={"has_class": has_class}))
        update = Model(server.weights - trained.weights, trained.buffers)
        matrix, bias = clients.context.layout.head_of(update)
        update = clients.context.layout.with_head(update, matrix * has_class[..., None], bias * has_class)
        return replace(trained, uploads={"update": update.weights, "classes": has_class})


def masked_loss(step: Pass) -> Loss:
    """The task's loss, with logits of 0 for the classes that a client lacks."""
    return step.task.training_loss(step.forward() * step.tensor("has_class"), step.batch)
