"""The traps of gradient tracking, HierFAVG and SplitFed, and the bytes and seconds of their links."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import InputError
from fl_experiments.rounds.server import RoundServer
from tests.algorithms.test_different_models import IMAGES, Residual
from tests.algorithms.test_exact_answers import client_losses, minimiser
from tests.algorithms.transcriptions import sgd
from tests.algorithms.world import DATA, WORLD, World, model, overrides
from tests.helpers import ALL_TRAIN, assert_same_model, kept, trained, trainer

MODEL_BYTES = 53 * 8
EVERYONE = f"{ALL_TRAIN} clients_per_round=null local.batch_size=null"
SYSTEM = "system=uniform system.spread=0 system.speed=10 system.bandwidth=100"


@pytest.mark.parametrize("more", ["", "compression=quantize compression.bits=2", "system=uniform system.dropout=0.3"])
def test_the_corrections_of_gradient_tracking_add_up_to_zero(more):
    made = trained(overrides("gradient_tracking", f"clients_per_round=5 {more}"), 3, model(), DATA)
    corrections = torch.stack(list(kept(made, "correction").values()))
    assert corrections.sum(0).abs().max() < 1e-12 < 0.01 < corrections.abs().max()


def test_a_node_without_labels_passes_the_others_directions_on():
    """So the nodes that have labels still reach their pooled minimiser."""
    config = f"{EVERYONE} algo=gradient_tracking data.labelled_fraction=0.1 optimizer.lr=0.2 model=linear"
    made = trained(f"{config} optimizer.weight_decay=0.5", 200, data=DATA)
    sizes = made.setup.federation.train.sizes
    losses = [loss for loss, size in zip(client_losses(made, 0.5), sizes, strict=True) if size]
    assert 2 <= len(losses) < 6
    best = minimiser(lambda w: sum(loss(w) for loss in losses), made.model.weights.shape)
    torch.testing.assert_close(made.model.weights, best, rtol=0, atol=1e-5)


def test_the_noise_for_an_epsilon_is_fitted_to_the_cohorts_that_the_edges_draw():
    config = (
        "algo=hierfavg algo.edge_rounds=1 clients_per_round=4 model=linear rounds=10 privacy=local privacy.epsilon=8"
    )
    assert trained(config, 10).history[-1]["privacy/epsilon"] == pytest.approx(8, rel=0.02)


def test_two_vectors_cross_each_edge_in_each_direction():
    metrics = trained(f"{EVERYONE} algo=gradient_tracking", 1, model(), DATA).history[0]
    assert (metrics["bytes/up"], metrics["bytes/down"]) == (6 * 2 * 2 * MODEL_BYTES, 0)


def test_one_edge_is_fedavg_for_more_rounds():
    hierarchy = trained(f"{EVERYONE} algo=hierfavg algo.edges=1 algo.edge_rounds=3", 2, model(nn.BatchNorm1d), DATA)
    assert_same_model(hierarchy, trained(EVERYONE, 6, model(nn.BatchNorm1d), DATA))


def test_each_edge_draws_among_its_own_clients_and_anew_in_each_of_its_rounds():
    made = trainer(f"{WORLD} algo=hierfavg algo.edge_rounds=6 clients_per_round=4", model(), DATA)
    server = RoundServer(made, made.assembly, made.server_state(1))
    server.run()
    cohorts = np.array([each.cohort.ids for each in server.exchanges]).reshape(2, 6, 2)
    assert [np.unique(each).tolist() for each in cohorts] == [[0, 2, 4], [1, 3, 5]]
    assert made.remarks()["uploads_per_round"] == 24


def test_edges_work_side_by_side_and_each_pays_for_its_link_to_the_cloud():
    config = f"{EVERYONE} algo=hierfavg algo.edge_rounds=3 {SYSTEM} system.backhaul_bandwidth=8"
    metrics = trained(config, 2, model(), DATA).history[1]
    assert metrics["bytes/up"] == metrics["bytes/down"] == 2 * (3 * 6 + 2) * MODEL_BYTES
    assert metrics["bytes/backhaul"] == 2 * 4 * MODEL_BYTES
    slowest_job = 22 / 10 + 2 * MODEL_BYTES / 100
    assert metrics["simulated/seconds"] == pytest.approx(2 * (3 * slowest_job + 2 * MODEL_BYTES / 8))


def test_splitfed_without_a_front_is_training_on_one_client_after_another():
    made = trainer(overrides("splitfed", "algo.client_layers=0"), model(), DATA)
    world = World(made)
    order = world.generator("order", 1).permutation(list(world.rounds[0]))
    expected = sgd(made.model.weights, [batch for k in order for batch in world.rounds[0][k]])
    assert made.advance(1)["bytes/down"] == 0
    torch.testing.assert_close(made.model.weights, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("version", [1, 2])
def test_splitfed_sends_the_front_and_each_rows_activations(version):
    """The front has 25 weights, 20 of the 35 multiply-adds, and 5 outputs. All 56 rows are seen twice."""
    config = f"{EVERYONE} local.epochs=2 algo=splitfed algo.version={version} {SYSTEM}"
    metrics = trained(config, 1, model(), DATA).history[0]
    assert metrics["bytes/up"] == 8 * (6 * 25 + 2 * 56 * (5 + 1))
    assert metrics["bytes/down"] == 8 * (6 * 25 + 2 * 56 * 5)
    jobs = [2 * rows * 20 / 35 / 10 + 8 * (2 * 25 + 2 * rows * 11) / 100 for rows in (13, 4, 9, 22, 6, 2)]
    assert metrics["simulated/seconds"] == pytest.approx(max(jobs) if version == 1 else sum(jobs))


def cut_of(module, data, layers):
    made = trainer(f"{ALL_TRAIN} algo=splitfed algo.client_layers={layers}", module, data)
    return RoundServer(made, made.assembly, made.server_state(1)).cut(layers)


def test_a_shortcut_that_passes_the_cut_counts_too():
    assert [cut_of(Residual(), IMAGES, layers).bytes_down // 8 for layers in range(6)] == [0, 80, 128, 80, 7, 0]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.linear(self.second(self.first(x)), self.first.weight))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("algo=splitfed", "weights of the front behind the cut"),
        ("algo=splitfed algo.client_layers=4", "3 trainable layers"),
        ("algo=hierfavg algo.edges=7", "more than the 6 clients"),
        ("algo=hierfavg algo.edges=6 clients_per_round=2", "Raise it to 6"),
    ],
)
def test_what_cannot_be_built_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{WORLD} {config}", Tied(), DATA)
