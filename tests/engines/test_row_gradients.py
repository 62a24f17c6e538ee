"""DP-SGD's step: the clipped sum, its noise and its batches."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn

from fl_experiments import from_tensors
from fl_experiments.core.plan import PADDING, Groups, plan_poisson
from fl_experiments.parts.part import Use
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, trained, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
ONE_STEP = f"{ALL_TRAIN} privacy=example privacy.noise=0 local.batch_size=null optimizer.lr=1"
SIZES = [7, 4]


class Codes(nn.Module):
    """Reads each feature as one of five codes."""

    def __init__(self, padding=None):
        super().__init__()
        self.table = nn.Embedding(5, 3, padding_idx=padding)
        self.norm = nn.LayerNorm(3)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.norm(self.table((3 * x).abs().long() % 5)).flatten(1))


def stack(*layers):
    def make():
        model = nn.Sequential(*copy.deepcopy(layers))
        for layer in model:  # so that the weights come from the test's seed
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
        return model

    return make


LAYERS = {
    "linear": ((4,), stack(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3, bias=False))),
    "linear over steps": ((2, 4), stack(nn.Linear(4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3))),
    "conv2d and group norm": (
        (2, 7, 8),
        stack(
            *(nn.Conv2d(2, 4, (3, 2), stride=2, padding=(1, 0)), nn.GroupNorm(2, 4), nn.Tanh(), nn.MaxPool2d(2, 1)),
            *(nn.Conv2d(4, 6, 2, dilation=2, groups=2, padding=1, bias=False), nn.Flatten(), nn.Linear(54, 3)),
        ),
    ),
    "conv1d": ((2, 5), stack(nn.Conv1d(2, 3, 4, padding="same"), nn.Tanh(), nn.Conv1d(3, 3, 5), nn.Flatten())),
    "embedding and layer norm": ((4,), Codes),
}


def clients_batches(made):
    federation = made.setup.federation
    return [federation.rows.take(federation.train[client]) for client in range(len(federation.names))]


def flat(gradients):
    return torch.cat([each.flatten() for each in gradients])


def private_gradients(made):
    """Of each client, from a step at the rate 1."""
    clients = made.clients(np.arange(len(made.setup.federation.names)), "batches", 1, 1.0, 0.0, use=Use.TRAINING)
    return made.model.weights - clients.fit(made.model).weights


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize("name", LAYERS)
def test_clipped_gradients_equal_those_of_opacus(name, engine):
    shape, make = LAYERS[name]
    model = make().double()
    data = clients_of(SIZES, shape)
    rows = data.encode(np.arange(sum(SIZES)), None)[0].take(np.arange(sum(SIZES)))
    wrapped = GradSampleModule(copy.deepcopy(model))
    F.cross_entropy(wrapped(rows["x"].double()), rows["y"]).backward()
    clip = float(torch.cat([each.grad_sample.flatten(1) for each in wrapped.parameters()], 1).norm(dim=1).median())

    made = trainer(f"{ONE_STEP} privacy.clip={clip} engine={engine} local.micro_batch_size=4", model, data)
    for found, batch in zip(private_gradients(made), clients_batches(made), strict=True):
        wrapped = GradSampleModule(copy.deepcopy(model))
        sgd = torch.optim.SGD(wrapped.parameters(), lr=1)
        optimizer = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=len(batch["y"]))
        F.cross_entropy(wrapped(batch["x"].double()), batch["y"]).backward()
        optimizer.step()
        # Opacus adds 1e-6 to the norm that it divides by.
        torch.testing.assert_close(found, flat(each.grad for each in wrapped.parameters()), rtol=0, atol=1e-6)
    assert made.paths[0].startswith("one client" if engine == "loop" else "the general step")


class Tied(nn.Module):
    """One weight serves twice as a layer's and once by itself, an activation works in place, and a layer lies idle."""

    def __init__(self):
        super().__init__()
        self.square = nn.Linear(4, 4)
        self.idle = nn.Linear(2, 2)
        self.head = nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        return F.linear(self.square(F.relu(self.square(x), inplace=True)) @ self.square.weight, self.head)


class Attending(nn.Module):
    """Its rows lie on the second axis."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(1, 4)
        self.attention = nn.MultiheadAttention(4, 2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.up(x.T[..., None])
        return self.head(self.attention(x, x, x)[0].mean(0))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 2))[0][:, -1]


def hooked():
    model = nn.Sequential(nn.Linear(4, 3))
    model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model


def by_autograd(model, loss_of_row, rows, clip):
    total = 0
    for row in range(rows):
        gradient = flat(torch.autograd.grad(loss_of_row(row), list(model.parameters()), materialize_grads=True))
        total = total + gradient * min(1, clip / gradient.norm())
    return total / rows


@pytest.mark.parametrize(
    ("make", "unit"),
    [
        (Tied, "client"),
        (lambda: Codes(padding=1), "client"),
        (Attending, "client"),
        (Recurrent, "row"),
        (hooked, "row"),
    ],
)
def test_any_module_gets_the_gradients_of_its_single_rows_with_their_class_weights(make, unit):
    torch.manual_seed(0)
    model = make().double()
    weight = torch.tensor([0.2, 1, 3], dtype=torch.float64)
    made = trainer(f"{ONE_STEP} privacy.clip=0.9 engine=loop loss.weight=[0.2,1,3]", model, clients_of([7]))
    x, y = clients_batches(made)[0].values()
    expected = by_autograd(model, lambda n: weight[y[n]] * F.cross_entropy(model(x[n, None])[0], y[n]), 7, 0.9)
    torch.testing.assert_close(private_gradients(made)[0], expected)
    assert made.paths == [f"one {unit} at a time"]
    if make is Tied:
        made = trainer(f"{ONE_STEP} privacy.clip=0.9 engine=stacked loss.weight=[0.2,1,3]", model, clients_of([7]))
        torch.testing.assert_close(private_gradients(made)[0], expected)
        assert made.paths[0].startswith("the general step")


class MeanOverTime(nn.Module):
    """It takes no lengths, so padding would change its output."""

    batch_first = True

    def __init__(self, features, outputs):
        super().__init__()
        self.head = nn.Linear(features, outputs)

    def forward(self, x):
        return self.head(x.mean(1))


def test_a_sequence_is_not_padded_to_the_length_of_another(sensors):
    spec = trainer(sensors).setup.federation.spec
    model = MeanOverTime(*spec.shape, spec.outputs).double()
    made = trainer(f"{sensors} {ONE_STEP} privacy.clip=0.5", model)
    federation = made.setup.federation
    rows = [federation.rows.take(row) for row in federation.train[0][:, None]]
    assert len({int(row["length"]) for row in rows}) > 1

    def loss(n):
        return F.cross_entropy(model(rows[n]["x"].double()), rows[n]["y"].flatten()[-1:])

    torch.testing.assert_close(private_gradients(made)[0], by_autograd(model, loss, len(rows), 0.5))


@pytest.mark.parametrize(
    "overrides", ["engine=stacked", "algo=centralized loss.reduction=sum", "algo=moon", "algo=fedsam"]
)
def test_without_clip_and_noise_it_is_ordinary_training(overrides):
    x = torch.randn(9, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    data = from_tensors(x, x[:, :2].square(), client=["a"] * 5 + ["b"] * 4)
    common = f"{ALL_TRAIN} model.hidden=[3] local.batch_size=null local.epochs=2 optimizer.momentum=0.5 {overrides}"
    private = trained(f"{common} privacy=example privacy.noise=0 privacy.clip=1e9", data=data)
    assert_same_model(private, trained(common, data=data))


def test_a_sequences_chunks_of_time_make_one_gradient(sensors):
    one_row = f"{sensors} {ALL_TRAIN} partition=iid partition.clients=16 bptt.mode=chunked bptt.length=3"
    assert_same_model(trained(f"{one_row} privacy=example privacy.noise=0 privacy.clip=1e9", 1), trained(one_row, 1))
    made = trainer(f"{one_row} {ONE_STEP} privacy.clip=1e-4")
    torch.testing.assert_close(private_gradients(made).norm(dim=1), torch.full((16,), 1e-4, dtype=torch.float64))


@pytest.mark.parametrize(("overrides", "factor"), [("engine=stacked", 1), ("engine=loop", 1), ("algo=fedsam", 2**0.5)])
def test_the_noise_is_what_the_accountant_assumes_also_for_empty_batches(overrides, factor):
    """The clip is so small beside the noise that the steps are noise alone. FedSAM takes two gradients of a batch."""
    keys = "privacy=example privacy.noise=1e4 privacy.clip=1e-6 local.batch_size=2 local.steps=25 optimizer.lr=1"
    made = trainer(f"{ALL_TRAIN} {keys} model.hidden=[600] {overrides}", data=clients_of([40, 40, 1]))
    clients = made.clients(np.arange(3), "batches", 1, 1.0, 0.0, use=Use.TRAINING)
    moves = made.algorithm.train(clients, made.server_state(1)).weights - made.model.weights
    # A batch of the first two is empty with the chance 0.95⁴⁰ = 0.13. Skipping those would cost 7% of the deviation.
    expected = 1e4 * 1e-6 * factor * 25**0.5 / torch.tensor([2.0, 2.0, 1.0], dtype=torch.float64)
    torch.testing.assert_close(moves.std(1), expected, rtol=0.03, atol=0)
    assert stats.kstest(moves[0] / expected[0], "norm").pvalue > 0.001
    assert abs(torch.corrcoef(moves)[0, 1]) < 0.05


def test_each_row_joins_each_batch_by_itself():
    groups = Groups(np.arange(100, 130), np.array([20, 0, 10]))
    plan = plan_poisson(groups, np.array([1, 2, 3], np.uint64), np.array([4000, 0, 3]), np.array([0.1, 1, 1]))
    assert (plan.of(2)[:, :10] == np.arange(120, 130)).all() and plan.steps.tolist() == [4000, 0, 3]
    joined = (plan.of(0)[..., None] == np.arange(100, 120)).sum(1)
    assert joined.max() == 1 and joined.sum() == (plan.of(0) != PADDING).sum()
    assert stats.chi2(19).sf(((joined.sum(0) - 400) ** 2 / 400).sum()) > 0.001
    sizes = np.bincount(joined.sum(1).clip(max=6))
    binomial = stats.binom(20, 0.1)
    assert stats.chisquare(sizes, 4000 * np.append(binomial.pmf(range(6)), binomial.sf(5))).pvalue > 0.001


def test_both_engines_and_all_blocks_agree_with_noise_and_empty_batches():
    common = f"{ALL_TRAIN} privacy=example local.batch_size=1 optimizer=adam algo=fedprox model.hidden=[5]"
    data = clients_of([9, 6, 1, 3])
    assert_same_model(trained(f"{common} engine=loop", data=data), trained(f"{common} engine=stacked", data=data))
    dropout = f"{common} engine=stacked model.dropout=0.3"
    assert_same_model(trained(f"{dropout} engine.block=1", data=data), trained(dropout, data=data))
