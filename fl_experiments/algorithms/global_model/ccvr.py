from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import (
    Clients,
    FedAvg,
    Federation,
    InputError,
    Reduced,
    Server,
    ServerState,
    Trained,
    TrainingContext,
    Traits,
    Upload,
    Work,
)
from fl_experiments.algorithms.requirements import require_linear_head
from fl_experiments.algorithms.server_training import descend, head_loss

MOST_VALUES = 2**26
"""The limit on the size of one client's covariances."""
CALIBRATION_NORM = "train/calibration_norm"


@dataclass(frozen=True)
class Ccvr(FedAvg):
    """After FedAvg, the head is retrained on features drawn from each class's Gaussian (Luo et al., NeurIPS 2021).

    Training always goes on from the head as it was before, so a calibration changes no later round.
    """

    samples: int
    epochs: int
    lr: float
    batch_size: int
    every: int | None
    traits = Traits(
        class_labels=True, own_weights=True, activity=CALIBRATION_NORM, acts_in_some_rounds=True, long_jobs=True
    )

    def check(self, context: TrainingContext, federation: Federation) -> None:
        require_linear_head("CCVR", context)
        classes, width = context.layout.head_shape
        if classes * width**2 > MOST_VALUES:
            raise InputError(
                f"A client's covariances would have {classes:,} × {width:,}² values, and CCVR's limit is "
                f"{MOST_VALUES:,}. Use a model with fewer features."
            )

    def run_round(self, server: Server) -> ServerState:
        if uncalibrated := server.state.memory:
            model = server.context.layout.with_head(server.state, uncalibrated["matrix"], uncalibrated["bias"])
            server.state = replace(server.state.with_model(model), memory={})
        state = super().run_round(server)
        if server.is_last_round or (self.every and state.round % self.every == 0):
            return self.calibrate(server, state)
        return state

    def calibrate(self, server: Server, state: ServerState) -> ServerState:
        """The state with a retrained head. Its memory has the head as it was before."""
        layout = server.context.layout
        classes, width = layout.head_shape
        uploads = [
            Upload("counts", (classes,), reduce="sum", exact=True),
            Upload("sums", (width,), slots=classes, reduce="sum", exact=True),
            Upload("products", (width, width), slots=classes, reduce="sum", exact=True),
        ]
        moments = server.exchange(server.federation.trainable, self.report_moments, uploads=uploads).means
        rng = server.generator("calibration")
        rows = [column.to(state.weights.device) for column in virtual_rows(moments, self.samples, rng)]
        matrix, bias = layout.head_of(state)
        head = descend((matrix, bias), head_loss, rows, Work(self.epochs, batch_size=self.batch_size), self.lr, rng)
        calibrated = layout.with_head(state, *head)
        server.record_metric(CALIBRATION_NORM, (calibrated.weights - state.weights).norm())
        return replace(state.with_model(calibrated), memory={"matrix": matrix.clone(), "bias": bias.clone()})

    def report_moments(self, clients: Clients, server: ServerState) -> Trained:
        """Each class's count, and the sums of its features and of their products. They add up over the clients."""
        features = clients.features(server)
        counts = clients.class_counts
        order = (features.client * counts.shape[1] + features.labels).argsort(stable=True)
        groups = features.values[order].split(counts.flatten().long().tolist())
        sums = torch.stack([group.sum(0) for group in groups]).unflatten(0, counts.shape)
        products = torch.stack([group.T @ group for group in groups]).unflatten(0, counts.shape)
        reply = clients.reply(counts=counts, sums=sums, products=products)
        return replace(reply, senders=dict.fromkeys(("sums", "products"), counts > 0))


def virtual_rows(moments: Reduced, samples: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw `samples` features from the Gaussian of each class that has rows. Returns them and their labels, on CPU."""
    counts, sums, products = (moments[name].cpu().double() for name in ("counts", "sums", "products"))
    dtype = moments["sums"].dtype
    present = (counts > 0.5).nonzero()[:, 0]
    counts = counts[present].round()[:, None, None]
    means = sums[present, None] / counts
    scatter = products[present] - counts * means.mT @ means
    # The covariance is often singular, and rounding leaves small or negative eigenvalues where it should have 0.
    values, vectors = torch.linalg.eigh(scatter)
    rounding = 4 * torch.finfo(dtype).eps * products[present].diagonal(0, 1, 2).sum(1, keepdim=True)
    deviations = (values.where(values > rounding, 0)[:, None] / (counts - 1).clamp(min=1)).sqrt()
    normal = torch.from_numpy(rng.standard_normal((len(present), samples, means.shape[2])))
    features = means + normal @ (vectors * deviations) @ vectors.mT
    return features.flatten(0, 1).to(dtype), present.repeat_interleave(samples)
