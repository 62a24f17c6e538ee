from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    Federation,
    Layout,
    Local,
    Model,
    Server,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
)
from fl_experiments.algorithms.class_means import (
    class_means_upload,
    empty_prototypes,
    toward_prototypes,
    with_class_means,
)
from fl_experiments.algorithms.requirements import require_head_and_body, require_linear_head


@dataclass(frozen=True)
class FedPac(Local):
    """Features are aligned by prototypes, and each client gets a mixture of the cohort's heads (Xu et al., ICLR 2023).

    A mixture weighs the bias of other clients' data against the variance of few rows.
    """

    lam: float
    head_epochs: int
    head_lr: float
    traits = Traits(personal=True, class_labels=True, broadcast=("prototypes",))

    def kept_by_clients(self, layout: Layout) -> set[str]:
        return layout.head  # it is sent as the upload "head" instead

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_linear_head("FedPAC", context)
        require_head_and_body("FedPAC", context.layout)

    def declared_uploads(self, context: TrainingContext) -> list[Upload]:
        classes, width = context.layout.head_shape
        return [
            class_means_upload(context),
            Upload("head", (classes, width + 1), exact=True),
            Upload("centres", (width,), slots=classes, exact=True),
            Upload("counts", (classes,), exact=True),
            Upload("variance", (), exact=True),
        ]

    def initial_state(self, server: ServerState, context: TrainingContext) -> ServerState:
        return replace(server, memory=empty_prototypes(context))

    def run_round(self, server: Server) -> ServerState:
        replies = server.exchange(server.select(), self.train, keep="each")
        if not replies:
            return server.state
        before = server.state.memory
        counts = replies["counts"][..., None]
        totals = counts.sum(0)
        prototypes = ((counts * replies["prototypes"]).sum(0) / totals).where(totals > 0, before["prototypes"])
        known = before["known"] | (totals[:, 0] > 0)
        server.step(replies.means["update"], {"prototypes": prototypes, "known": known})

        shares = mixtures(replies["centres"].flatten(1), replies["variance"])
        server.record_metric("train/own_share", shares.diagonal().mean())
        heads = {"head": torch.tensordot(shares, replies["head"], 1)}
        server.exchange(replies.senders, self.take_head, send_model=False, send_each=heads, uploads=[])
        return server.state

    def train(self, clients: Clients, server: ServerState) -> Trained:
        layout = clients.context.layout
        own = self.own_model(clients, server)
        centres, variance = feature_statistics(clients, own)

        work = replace(clients.context.work, epochs=self.head_epochs, steps=None)
        with_head = clients.fit(own, only=layout.head, work=work, rate=self.head_lr)
        trained = clients.fit(with_head, only=layout.body, objective=toward_prototypes(server, self.lam))
        trained = self.keeping(clients, trained.after(with_head))

        trained = with_class_means(clients, trained, layout.head_shape[1])
        matrix, bias = layout.head_of(trained)
        head = torch.cat([matrix, bias[..., None]], 2)
        uploads = {"head": head, "centres": centres, "counts": clients.class_counts, "variance": variance}
        senders = dict.fromkeys(("prototypes", "centres"), trained.senders["prototypes"])
        return replace(trained, uploads={**trained.uploads, **uploads}, senders=senders)

    def take_head(self, clients: Clients, server: ServerState) -> Trained:
        """Each client replaces its head by the mixture that the server has sent."""
        head = server.memory["head"]
        own = clients.context.layout.with_head(self.own_model(clients, server), head[..., :-1], head[..., -1])
        return self.keeping(clients, clients.reply(own))


def feature_statistics(clients: Clients, model: Model) -> tuple[Tensor, Tensor]:
    """Each class's mean feature times its share of a client's rows, and the variance of that estimate."""
    features = clients.features(model)
    rows = clients.class_counts.sum(1).clamp(min=1)
    shares = clients.class_counts[..., None] / rows[:, None, None]
    centres = shares * features.class_means()
    squares = replace(features, values=features.values.square().sum(1, keepdim=True)).class_means()
    spread = (shares * squares).sum((1, 2)) - centres.square().sum((1, 2))
    return centres, spread.clamp(min=0) / rows


def mixtures(centres: Tensor, variances: Tensor) -> Tensor:
    """Row i has the shares a that minimise Σ a_j²·variance_j + ‖Σ a_j·(centre_i − centre_j)‖².

    The shares are at least 0 and add up to 1. They are found by non-negative least squares, with a further equation
    for their sum, and are then normalised.
    """
    from scipy.optimize import nnls

    points = torch.linalg.qr(centres.cpu().double().T, "r").R.numpy()  # the same distances, in few dimensions
    deviations = np.diag(variances.cpu().double().sqrt().numpy())
    shares = []
    for point in points.T:
        errors = np.vstack([deviations, point[:, None] - points])
        equations = np.vstack([errors / (abs(errors).max() or 1), np.ones(len(deviations))])
        solution = nnls(equations, np.append(np.zeros(len(errors)), 1))[0]
        shares.append(solution / solution.sum())
    return centres.new_tensor(np.array(shares))
