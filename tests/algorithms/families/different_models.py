"""FedRolex, FedGH and FedTGP."""

import math

import torch
import torch.nn.functional as F

from tests.algorithms.families.global_model import head_loss, shuffled_sgd
from tests.algorithms.transcriptions import BODY, HEAD, SHAPES, SIZES, features, loss, sgd

NEEDS = {
    "fedrolex": "algo.widths=[0.8,0.6,0.4]",
    "fedgh": "algo.server_lr=0.1 algo.server_batch_size=4",
    "fedtgp": "algo.lam=1 algo.server_epochs=2 algo.max_margin=0.05",
}
AS_TRANSCRIBED = {"fedgh": "algo.server_epochs=2"}
VARIANTS = [("fedtgp", "algo.max_margin=100")]
IDENTITIES = [("fedrolex", "algo.widths=[1,1]", "weighting=examples")]
RESUMED_WITH = {"fedgh": "compression=quantize", "fedtgp": ""}


def fedrolex(w, world, widths, **_):
    for round, cohort in enumerate(world.rounds, start=1):
        total = torch.zeros_like(w)
        count = torch.zeros_like(w)
        for k, batches in cohort.items():
            width = widths[k % len(widths)]
            kept = [(i - round) % 5 for i in range(math.ceil(5 * width))]

            def narrow(theta, x, y, kept=kept, width=width):
                a, b, gain, offset, head, bias = (p.view(s) for p, s in zip(theta.split(SIZES), SHAPES, strict=True))
                hidden = F.layer_norm((x @ a[kept].T + b[kept]) / width, (len(kept),)) * gain[kept] + offset[kept]
                return F.cross_entropy(hidden.relu() @ head[:, kept].T + bias, y)

            units = torch.isin(torch.arange(5), torch.tensor(kept))
            held = torch.cat([units.repeat_interleave(4), units, units, units, units.repeat(3), torch.ones(3)])
            total += held * sgd(w, batches, narrow)
            count += held
        w = torch.where(count > 0, total / count, w)
    return w, None


def class_means(models, world, cohort):
    """Each class's mean feature on each client that has it, and those classes."""
    pairs = [(k, c) for k in cohort for c in world.rows[k][1].unique().tolist()]
    means = [features(models[k], world.rows[k][0][world.rows[k][1] == c]).mean(0) for k, c in pairs]
    return torch.stack(means), torch.tensor([c for _, c in pairs])


def fedgh(w, world, server_lr, server_epochs, server_batch_size):
    own = dict.fromkeys(world.sizes, w)
    head = w[HEAD]
    for round, cohort in enumerate(world.rounds, start=1):
        own |= {k: sgd(torch.cat([own[k][BODY], head]), batches) for k, batches in cohort.items()}
        rows = class_means(own, world, cohort)
        rng = world.generator("head", round)
        head = shuffled_sgd(head, head_loss, rows, server_epochs, server_batch_size, server_lr, rng)
    return w, [torch.cat([theta[BODY], head]) for theta in own.values()]


def fedtgp(w, world, lam, predict, server_lr, server_epochs, max_margin):
    own = dict.fromkeys(world.sizes, w)
    prototypes = None
    parts = [world.memory[name] for name in ("embedding", "matrix 1", "bias 1", "matrix 2", "bias 2")]
    network = torch.cat([part.flatten() for part in parts])

    def generated(network):
        embedding, first, offset, second, bias = network.split([15, 25, 5, 25, 5])
        return (embedding.view(3, 5) @ first.view(5, 5).T + offset).relu() @ second.view(5, 5).T + bias

    def regularised(theta, x, y):
        return loss(theta, x, y) + (0 if prototypes is None else lam * F.mse_loss(features(theta, x), prototypes[y]))

    for round, cohort in enumerate(world.rounds, start=1):
        own |= {k: sgd(own[k], batches, regularised) for k, batches in cohort.items()}
        means, classes = class_means(own, world, cohort)
        centres = [means[classes == c].mean(0) for c in range(3)]
        margin = min(max_margin, max(min((a - b).norm() for b in centres if b is not a) for a in centres))

        def contrastive(network, u, y, margin=margin):
            distances = (u[:, None] - generated(network)).square().sum(2).sqrt()
            return F.cross_entropy(-distances - margin * F.one_hot(y, 3).double(), y)

        rng = world.generator("prototypes", round)
        network = shuffled_sgd(network, contrastive, (means, classes), server_epochs, 4, server_lr, rng)
        prototypes = generated(network)
    nearest = torch.cat([2 * prototypes.flatten(), -prototypes.square().sum(1)])
    return w, [torch.cat([theta[BODY], nearest]) for theta in own.values()]
