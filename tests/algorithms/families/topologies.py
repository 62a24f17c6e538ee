"""Gradient tracking, HierFAVG and SplitFed."""

import torch
import torch.nn.functional as F

from tests.algorithms.transcriptions import RATE, SIZES, gradient, loss, mean, sgd

AS_TRANSCRIBED = {
    "gradient_tracking": "clients_per_round=null local.epochs=null local.steps=1",
    "hierfavg": "clients_per_round=6 local.batch_size=null",
}
IDENTITIES = [
    ("gradient_tracking", "topology=complete", "clients_per_round=6 local.epochs=null local.steps=1"),
    ("hierfavg", "algo.edge_rounds=1 algo.edges=4", "clients_per_round=6 server_optimizer=adam"),
    ("splitfed", "algo.version=1", "optimizer.momentum=0.9"),
    ("splitfed", "algo.client_layers=3", "stragglers.fraction=0.4"),
]
RESUMED_WITH = {"gradient_tracking": "topology=regular"}
OTHER_VALUES = {"version": 1}


def gradient_tracking(w, world):
    n = len(world.sizes)
    ring = sum(torch.eye(n, dtype=w.dtype).roll(shift, 1) for shift in (-1, 0, 1)) / 3
    x = w.repeat(n, 1)
    c = torch.zeros(n, len(w), dtype=w.dtype)
    for cohort in world.rounds:
        g = torch.stack([gradient(loss, x[k], *cohort[k][0]) for k in range(n)])
        y = g + c
        x = ring @ (x - RATE * y)
        c = ring @ y - g
    return x.mean(0), list(x)


def hierfavg(w, world, edges, edge_rounds):
    groups = [[k for k in world.sizes if k % edges == edge] for edge in range(edges)]
    for _ in world.rounds:
        models = dict.fromkeys(range(edges), w)
        for _ in range(edge_rounds):
            for edge, members in enumerate(groups):
                models[edge] = mean({k: sgd(models[edge], [world.rows[k]] * 2) for k in members}, world.sizes)
        w = mean(models, [sum(world.sizes[k] for k in members) for members in groups])
    return w, None


def splitfed(w, world, client_layers, version):
    """The two sides pass activations and gradients to each other, and neither differentiates the whole."""

    def at_server(back, activations, y):
        gain, offset, head, bias = back.split(SIZES[2:])
        return F.cross_entropy((F.layer_norm(activations, (5,)) * gain + offset).relu() @ head.view(3, 5).T + bias, y)

    front = w[:25]
    back = w[25:]
    for round, cohort in enumerate(world.rounds, start=1):
        fronts = dict.fromkeys(cohort, front)
        for k in world.generator("order", round).permutation(list(cohort)).tolist():
            for x, y in cohort[k]:
                activations = x @ fronts[k][:20].view(5, 4).T + fronts[k][20:]
                at_back, at_cut = torch.func.grad(at_server, (0, 1))(back, activations, y)
                back = back - RATE * at_back
                fronts[k] = fronts[k] - RATE * torch.cat([(at_cut.T @ x).flatten(), at_cut.sum(0)])
        front = mean(fronts, world.sizes)
    return torch.cat([front, back]), None
