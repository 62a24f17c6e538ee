"""FedCM, FedSpeed, FedDecorr, FedVARP and CCVR."""

import torch
import torch.nn.functional as F

from tests.algorithms.transcriptions import BODY, HEAD, RATE, features, gradient, loss, mean, sgd

NEEDS = {"ccvr": "algo.every=1 algo.samples=4 algo.epochs=2 algo.batch_size=5 algo.lr=0.05"}
AS_TRANSCRIBED = {"fedspeed": "weighting=uniform", "fedcm": "algo.alpha=0.3", "feddecorr": "algo.beta=0.3"}
IDENTITIES = [
    ("fedcm", "algo.alpha=1", "optimizer.weight_decay=0.1"),
    ("feddecorr", "algo.beta=0", ""),
    ("fedvarp", "", "clients_per_round=6 server_optimizer=adam"),
    ("ccvr", "algo.lr=0", "server_optimizer.momentum=0.9"),
]


def fedcm(w, world, alpha):
    direction = torch.zeros_like(w)
    for cohort in world.rounds:

        def leaning(theta, x, y, direction=direction):
            return alpha * loss(theta, x, y) + (1 - alpha) * direction @ theta

        after = mean({k: sgd(w, batches, leaning) for k, batches in cohort.items()}, world.sizes)
        direction = (w - after) / (RATE * mean({k: len(batches) for k, batches in cohort.items()}, world.sizes))
        w = after
    return w, None


def fedspeed(w, world, alpha, rho):
    linear = dict.fromkeys(world.sizes, 0)
    h = 0
    for cohort in world.rounds:
        local = {}
        for k, batches in cohort.items():
            theta = w
            for batch in batches:
                g = gradient(loss, theta, *batch)
                g = gradient(loss, theta + rho * g / (g.norm() + 1e-12), *batch)
                theta = theta - RATE * (g - linear[k] + alpha * (theta - w))
            local[k] = theta
            linear[k] = linear[k] - alpha * (theta - w)
        h = h - alpha / len(world.sizes) * sum(theta - w for theta in local.values())
        w = sum(local.values()) / len(local) - h / alpha
    return w, None


def feddecorr(w, world, beta):
    def decorrelated(theta, x, y):
        if len(x) == 1:
            return loss(theta, x, y)
        f = features(theta, x)
        f = (f - f.mean(0)) / (f.var(0) + 1e-8).sqrt()
        off_diagonal = (f.T @ f)[~torch.eye(5, dtype=torch.bool)]
        return loss(theta, x, y) + beta * off_diagonal.square().mean() / len(x)

    for cohort in world.rounds:
        w = mean({k: sgd(w, batches, decorrelated) for k, batches in cohort.items()}, world.sizes)
    return w, None


def fedvarp(w, world):
    last = dict.fromkeys(world.sizes, 0)
    for cohort in world.rounds:
        updates = {k: w - sgd(w, batches) for k, batches in cohort.items()}
        w = w - mean({k: updates[k] - last[k] for k in cohort}, world.sizes) - mean(last, world.sizes)
        last |= updates
    return w, None


def head_loss(head, f, y):
    return F.cross_entropy(f @ head[:15].view(3, 5).T + head[15:], y)


def shuffled_sgd(theta, function, columns, epochs, batch_size, rate, rng):
    """What a server does with the rows that it has made of the uploads."""
    for _ in range(epochs):
        for batch in torch.from_numpy(rng.permutation(len(columns[0]))).split(batch_size):
            theta = theta - rate * gradient(function, theta, *(column[batch] for column in columns))
    return theta


def ccvr(w, world, samples, epochs, lr, batch_size, every):
    """The Gaussians are those of the pooled rows."""
    for cohort in world.rounds:
        w = mean({k: sgd(w, batches) for k, batches in cohort.items()}, world.sizes)
    x, y = map(torch.cat, zip(*world.rows.values(), strict=True))
    rng = world.generator("calibration", 3)
    virtual = []
    for c, normal in enumerate(torch.from_numpy(rng.standard_normal((3, samples, 5)))):
        f = features(w, x[y == c])
        _, deviations, directions = torch.linalg.svd((f - f.mean(0)) / (len(f) - 1) ** 0.5)
        virtual.append(f.mean(0) + normal @ directions.T @ deviations.diag() @ directions)
    rows = torch.cat(virtual), torch.arange(3).repeat_interleave(samples)
    return torch.cat([w[BODY], shuffled_sgd(w[HEAD], head_loss, rows, epochs, batch_size, lr, rng)]), None
