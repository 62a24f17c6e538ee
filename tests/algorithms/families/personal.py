"""FedALA, FedPAC and CFL."""

import math
from functools import partial
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import AgglomerativeClustering

from tests.algorithms.transcriptions import BODY, HEAD, features, gradient, joined_loss, loss, mean, sgd

NEEDS = {
    "fedala": "algo.tolerance=1e-7 algo.max_epochs=12",
    "cfl": "algo.mean_below=10 algo.largest_above=0 algo.burn_in=1",
}
AS_TRANSCRIBED = {"fedala": "clients_per_round=5 algo.lr=5", "fedpac": "algo.head_lr=0.2 algo.head_epochs=2"}
VARIANTS = [("fedala", "algo.tolerance=0.001 algo.share=0.5"), ("cfl", "clients_per_round=6 algo.burn_in=0")]
IDENTITIES = [("fedala", "algo.lr=0", ""), ("cfl", "algo.largest_above=1e9", "")]
RESUMED_WITH = {"cfl": ""}
OTHER_VALUES = {"mean_below": 1e-9, "largest_above": 100, "head_lr": 0.03}


def fedala(w, world, layers, lr, share, tolerance, max_epochs):
    own = {}
    blends = {}

    def blended(k):
        return torch.cat([w[BODY], own[k] + blends[k] * (w[HEAD] - own[k])]) if k in blends else w

    for round, cohort in enumerate(world.rounds, start=1):
        local = {}
        for k, batches in cohort.items():
            if k not in own:
                passes = 0
            elif k in blends:
                passes = 1
            else:
                passes = max_epochs
            epoch = world.batches(k, round, epochs=1)
            epoch = epoch[: math.ceil(share * len(epoch))]
            losses = []
            while len(losses) < passes and not (len(losses) >= 10 and np.std(losses[-10:]) < tolerance):
                blends.setdefault(k, torch.ones(18))
                total = 0
                for x, y in epoch:
                    total += loss(blended(k), x, y).item() * len(y)
                    step = lr * gradient(loss, blended(k), x, y)[HEAD] * (w[HEAD] - own[k])
                    blends[k] = (blends[k] - step).clamp(0, 1)
                losses.append(total / sum(len(y) for _, y in epoch))
            local[k] = sgd(blended(k), batches)
            own[k] = local[k][HEAD]
        w = mean(local, world.sizes)
    return w, [blended(k) for k in world.sizes]


def on_the_simplex(matrix):
    """The minimiser of aᵀ·matrix·a: the best of the stationary points of all faces that lie within their face."""
    candidates = []
    for size in range(1, len(matrix) + 1):
        for face in map(list, combinations(range(len(matrix)), size)):
            a = torch.zeros_like(matrix[0])
            a[face] = torch.linalg.solve(matrix[face][:, face], torch.ones_like(a[face]))
            a = a / a.sum()
            if (a >= 0).all():
                candidates.append(a)
    return min(candidates, key=lambda a: a @ matrix @ a)


def fedpac(w, world, lam, head_epochs, head_lr):
    body = w[BODY]
    heads = dict.fromkeys(world.sizes, w[HEAD])
    prototypes = {}

    def aligned(head, body, x, y):
        found = features(torch.cat([body, head]), x)
        targets = torch.stack([prototypes.get(c, row.detach()) for row, c in zip(found, y.tolist(), strict=True)])
        return joined_loss(body, head, x, y) + lam * F.mse_loss(found, targets)

    for round, cohort in enumerate(world.rounds, start=1):
        bodies = {}
        h = {}
        variance = {}
        seen = {}
        for k, batches in cohort.items():
            x, y = world.rows[k]
            f = features(torch.cat([body, heads[k]]), x)
            h[k] = torch.stack([f[y == c].sum(0) / len(y) for c in range(3)]).flatten()
            variance[k] = (f.square().sum(1).mean() - h[k].square().sum()) / len(y)
            for batch in world.batches(k, round, epochs=head_epochs):
                heads[k] = heads[k] - head_lr * gradient(partial(joined_loss, body), heads[k], *batch)
            bodies[k] = sgd(body, batches, partial(aligned, heads[k]))
            for c in y.unique().tolist():
                seen.setdefault(c, []).append(features(torch.cat([bodies[k], heads[k]]), x[y == c]))
        body = mean(bodies, world.sizes)
        prototypes |= {c: torch.cat(each).mean(0) for c, each in seen.items()}
        sent = torch.stack([heads[k] for k in cohort])
        for i in cohort:
            gaps = torch.stack([h[i] - h[j] for j in cohort])
            heads[i] = on_the_simplex(torch.stack(list(variance.values())).diag() + gaps @ gaps.T) @ sent
    return torch.cat([body, w[HEAD]]), [torch.cat([body, head]) for head in heads.values()]


def cfl(w, world, mean_below, largest_above, burn_in):
    models = [w]
    cluster = dict.fromkeys(world.sizes, 0)
    for round, cohort in enumerate(world.rounds, start=1):
        updates = {k: models[cluster[k]] - sgd(models[cluster[k]], batches) for k, batches in cohort.items()}
        for number, model in enumerate(list(models)):
            members = [k for k in cohort if cluster[k] == number]
            if len(members) > 2 and round > burn_in:
                own = torch.stack([updates[k] for k in members])
                if own.mean(0).norm() < mean_below and own.norm(dim=1).max() > largest_above:
                    sides = AgglomerativeClustering(2, metric="cosine", linkage="complete").fit_predict(own)
                    leaves = sides != sides[0]
                    if 2 * leaves.sum() > len(sides):
                        leaves = ~leaves
                    cluster |= {k: len(models) for k, goes in zip(members, leaves, strict=True) if goes}
                    models.append(model)
        for number in {cluster[k] for k in cohort}:
            models[number] = models[number] - torch.stack([updates[k] for k in cohort if cluster[k] == number]).mean(0)
    return models[np.bincount(list(cluster.values())).argmax()], [models[cluster[k]] for k in world.sizes]
