"""The traps of FedRolex, and of the methods whose clients have architectures of their own and send class means."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import InputError, load_model, run
from fl_experiments.algorithms.class_means import pooled
from fl_experiments.algorithms.different_models.fedtgp import margin_loss, widest_gap
from tests.algorithms.transcriptions import BODY
from tests.algorithms.world import DATA, WORLD, model, overrides, personal_weights
from tests.helpers import ALL_TRAIN, clients_of, kept, metrics_of, trained, trainer

IMAGES = clients_of([6, 5], (1, 6, 6))
TWO_KINDS = "model.hidden=[4] +model@client_models.deep=mlp client_models.deep.hidden=[3,6]"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 5, 3)
        self.inner = nn.Conv2d(5, 3, 3, padding=1)
        self.back = nn.Conv2d(3, 5, 1)
        self.hidden = nn.Linear(80, 7)
        self.head = nn.Linear(7, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.hidden((x + self.back(self.inner(x).relu())).flatten(1)).relu())


def test_in_as_many_rounds_as_a_layer_has_units_fedrolex_holds_each_equally_often():
    architectures = trainer(overrides("fedrolex"), model(), DATA).setup.architectures
    held = torch.cat([architectures.narrowed(0.5, False, -round).weight_index for round in range(1, 6)])
    assert held.bincount().tolist() == [3] * 50 + [5] * 3


@pytest.mark.parametrize("offset", [-1, -4, 9])
def test_a_rolled_slice_is_the_full_model_with_the_other_units_silenced(offset):
    """It has a residual sum, and a linear layer that reads sixteen values of each channel."""
    module = Residual().double()
    made = trainer(f"{ALL_TRAIN} algo=fedrolex algo.widths=[0.5]", module, IMAGES)
    narrow = made.setup.architectures.narrowed(0.5, False, offset)
    narrow.context.layout.write(narrow.model_in(made.held))
    for layer in (module.stem, module.inner, module.back, module.hidden):
        units = len(layer.weight)
        is_held = (torch.arange(units) - offset) % units < -(-units // 2)
        layer.register_forward_hook(lambda _, __, y, is_held=is_held: y * is_held.view(-1, *[1] * (y.dim() - 2)))
    x = torch.randn(3, 1, 6, 6, dtype=torch.float64)
    torch.testing.assert_close(narrow.context.module(x), module(x))


def test_fedrolex_trains_every_unit_where_heterofl_leaves_some(caplog):
    first = trainer(WORLD, model(), DATA).model.weights
    rolled, fixed = (
        trained(f"{WORLD} algo={name} algo.widths=[0.6]", 5, model(), DATA) for name in ("fedrolex", "heterofl")
    )
    assert (rolled.model.weights != first)[:25].all()
    assert (fixed.model.weights == first)[12:20].all()
    assert "untrained in a run of under 3 rounds" in caplog.text


def test_a_window_cannot_roll_over_frozen_layers():
    with pytest.raises(InputError, match=r"Remove params\.freeze"):
        trainer(overrides("fedrolex", "params.freeze=[0.*]"), model(), DATA)


@pytest.mark.parametrize(("own", "common"), [(6, 4), (4, 6), (84, 512), (7, 7)])
def test_features_are_pooled_as_torch_does(own, common):
    features = torch.randn(3, own)
    torch.testing.assert_close(pooled(features, common), F.adaptive_avg_pool1d(features, common))


def test_fedproto_across_architectures_takes_the_mean_over_all_clients_and_predicts_the_nearest():
    made = trained(f"{ALL_TRAIN} {TWO_KINDS} algo=fedproto algo.predict=all_prototypes", 2, data=DATA)
    federation = made.setup.federation
    prototypes = made.held.memory["prototypes"]
    means = {c: [] for c in range(3)}
    for client in range(6):
        kind = made.setup.architectures[client % 2]
        clients = made.scored_clients(federation.trainable[[client]], 2, kind)
        kind.context.layout.write(made.algorithm.personal(clients, made.held).at(0))
        x, y = federation.rows.take(federation.train[client]).values()
        features = F.adaptive_avg_pool1d(kind.context.module[:-1](x), 4).detach()
        for c in y.unique().tolist():
            means[c].append(features[y == c].mean(0))
        distances = torch.cdist(features, prototypes).square()
        torch.testing.assert_close(kind.context.module(x).log_softmax(1), (-distances).log_softmax(1))
    torch.testing.assert_close(prototypes, torch.stack([torch.stack(each).mean(0) for each in means.values()]))
    assert made.history[0]["bytes/up"] == 17 * 4 * 8
    assert made.history[0]["bytes/down"] == 6 * 3 * 4 * 8


@pytest.mark.parametrize("name", ["local", "fedproto", "fedgh", "fedtgp algo.server_epochs=2"])
def test_a_run_of_two_architectures_resumes_and_hands_out_each_clients_own(name, tmp_path):
    words = f"{TWO_KINDS} algo={name} clients_per_round=4 client_models.deep.norm=batch".split()
    given = {"data": DATA, "quiet": True}
    whole = run(*words, "rounds=3", folder=tmp_path / "whole", **given).folder
    parts = run(*words, "rounds=2", folder=tmp_path / "parts", **given).folder
    run(f"resume={parts}", "rounds=3", **given)
    assert metrics_of(parts)[-1] == metrics_of(whole)[-1]
    assert [load_model(whole, client=client)[-1].in_features for client in ("00", "03")] == [4, 6]


def test_a_method_that_sends_weights_refuses_several_architectures():
    for name in ("fedper", "fedamp", "fedpac"):
        with pytest.raises(InputError, match="one architecture"):
            trainer(f"{TWO_KINDS} algo={name}", data=DATA)


def test_fedghs_head_moves_and_is_all_that_comes_down():
    made = trainer(overrides("fedgh"), model(), DATA)
    before = made.held.memory["matrix"]
    assert made.advance(1)["bytes/down"] == 3 * 18 * 8
    assert not made.held.memory["matrix"].allclose(before)


def test_fedtgp_without_its_term_trains_the_bodies_as_local_training_does():
    fedtgp = trained(overrides("fedtgp", "algo.lam=0"), 3, model(), DATA)
    local = trained(overrides("local"), 3, model(), DATA)
    torch.testing.assert_close(personal_weights(fedtgp)[:, BODY], personal_weights(local)[:, BODY])
    torch.testing.assert_close(kept(fedtgp, "weights"), kept(local, "weights"))


def test_fedtgp_has_a_gradient_where_an_upload_lies_on_its_prototype():
    embedding = torch.eye(2).requires_grad_()
    identity = torch.eye(2), torch.zeros(2)
    loss = margin_loss(1.0, torch.eye(2), torch.arange(2), embedding, *identity, *identity)
    assert loss.item() == pytest.approx(F.softplus(torch.tensor(1 - 2**0.5)).item())
    assert torch.autograd.grad(loss, embedding)[0].isfinite().all()


def test_fedtgps_margin_leaves_out_the_classes_that_nobody_sent():
    uploads = torch.tensor([[[1.0], [0], [4], [10]], [[3.0], [0], [0], [0]]])
    assert widest_gap(uploads, uploads[..., 0] > 0) == 6
