"""FLoRA, FlexLoRA and FedEx-LoRA on `LoraNet`. A client has factors of just its own rank, and M is formed in full."""

import numpy as np
import torch
import torch.nn.functional as F

from fl_experiments.core import randomness
from tests.algorithms.transcriptions import mean, sgd

RANK = 2
VARIANTS = [
    ("flora", "algo.ranks=[2]"),
    ("flora", "algo.ranks=[1,2,2] clients_per_round=6"),
    ("flexlora", "algo.ranks=[1,2]"),
    ("flexlora", "algo.ranks=[1] clients_per_round=1"),
    ("fedex_lora", "clients_per_round=6"),
]
RESUMED_WITH = {"flora": "optimizer=adam", "flexlora": "optimizer=adam", "fedex_lora": "optimizer=adam"}
OTHER_VALUES = {"ranks": "[2]"}


def rank_of(k, ranks):
    ranks = ranks or [2] + [1] * 9
    return ranks[k % len(ranks)]


def trained(base, a, b, rest, batches, scale=1.0):
    """One client's A, B and other tensors after its steps."""

    def parts(theta):
        flat_a, flat_b, others = theta.split([a.numel(), b.numel(), len(rest)])
        return flat_a.view(a.shape), flat_b.view(b.shape), others

    def loss(theta, x, y):
        own_a, own_b, others = parts(theta)
        gain, offset, weight, bias = others.split([5, 5, 15, 3])
        hidden = F.layer_norm(x @ (base + scale * own_b @ own_a).T, (5,)) * gain + offset
        return F.cross_entropy(hidden.relu() @ weight.view(3, 5).T + bias, y)

    return parts(sgd(flat(a, b, rest), batches, loss))


def flat(*tensors):
    return torch.cat([each.flatten() for each in tensors])


def factors(w):
    return w[:8].view(2, 4), w[8:18].view(5, 2), w[18:]


def new_a(round, k):
    keys = randomness.mix(randomness.key(0, "adapter", round), k)
    return randomness.uniform(torch.from_numpy(keys.view(np.int64)), "adapter", RANK, 9)[0, :, :4].double() - 0.5


def flora(w, world, ranks):
    base = w[:20].view(5, 4)
    a, b, rest = factors(w[20:])
    for round, cohort in enumerate(world.rounds, start=1):
        local = {}
        for k, batches in cohort.items():
            rank = rank_of(k, ranks)
            local[k] = trained(base, new_a(round, k)[:rank], torch.zeros_like(b[:, :rank]), rest, batches)
        base = base + mean({k: own_b @ own_a for k, (own_a, own_b, _) in local.items()}, world.sizes)
        rest = mean({k: own[2] for k, own in local.items()}, world.sizes)
    return flat(base, a, b, rest), None


def flexlora(w, world, ranks):
    a, b, rest = factors(w)
    for cohort in world.rounds:
        products = {}
        rests = {}
        for k, batches in cohort.items():
            rank = rank_of(k, ranks)
            scale = RANK / rank
            own_a, own_b, rests[k] = trained(*world.frozen, a[:rank], b[:, :rank] / scale, rest, batches, scale)
            products[k] = scale * own_b @ own_a
        u, values, vh = torch.linalg.svd(mean(products, world.sizes))
        a = a.clone()
        b = torch.zeros_like(b)
        rest = mean(rests, world.sizes)
        for j in range(min(RANK, int((values > 1e-12).sum()))):
            sign = max(vh[j], key=abs).sign()
            a[j] = sign * vh[j]
            b[:, j] = sign * values[j] * u[:, j]
    return flat(a, b, rest), None


def fedex_lora(w, world):
    base = w[:20].view(5, 4)
    a, b, rest = factors(w[20:])
    for cohort in world.rounds:
        local = [trained(base, a, b, rest, batches) for batches in cohort.values()]
        a, b, rest = (sum(each) / len(local) for each in zip(*local, strict=True))
        base = base + sum(own_b @ own_a for own_a, own_b, _ in local) / len(local) - b @ a
    return flat(base, a, b, rest), None
