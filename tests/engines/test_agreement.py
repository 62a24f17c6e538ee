"""The stacked engine against the loop engine, and the loop engine against plain torch."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from fl_experiments import Classification, InputError, from_tensors
from fl_experiments.engines.stacked.kernels import fused
from tests.engines.modules import Branching
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, trained, trainer

SIZES = [11, 4, 1, 9, 5]  # in batches of 4: a short last batch, an exact fit, one row, one more than a batch


def both(overrides, model=None, data=None, tolerance=1e-9):
    common = f"{ALL_TRAIN} local.batch_size=4 {overrides}"
    loop, stacked = (
        trained(f"{common} engine={name}", 2, model, data or clients_of(SIZES)) for name in ("loop", "stacked")
    )
    assert_same_model(loop, stacked, tolerance)
    assert stacked.history[1] == pytest.approx(loop.history[1], abs=100 * tolerance)
    return stacked


@pytest.mark.parametrize(
    "overrides",
    [
        "local.epochs=2",
        "local.steps=4 local.max_samples=13 weighting=processed",
        "algo=fedprox algo.mu=0.7 optimizer.weight_decay=0.1",
        "algo=feddyn optimizer.weight_decay=0.1 params.lr_scale=[{match:output,scale:2}]",
        "optimizer.momentum=0.9 optimizer.dampening=0.3 optimizer.weight_decay=0.1",
        "optimizer.momentum=0.9 optimizer.nesterov=true",
        "optimizer=adam optimizer.amsgrad=true optimizer.weight_decay=0.1 local.epochs=3",
        "optimizer=adamw optimizer.correct_bias=false optimizer.amsgrad=true",
        "algo=fedprox algo.mu=3 local.clip_norm=0.2 local.clip_value=0.01 gradients.statistics=true",
        "loss.weight=[1,5,0.2]",
        "loss.weight=[0,0,1] optimizer=adam model.norm=batch",
        "loss=cross_entropy loss.ignore_index=0 local.batch_size=1 optimizer.momentum=0.9 optimizer.weight_decay=0.1",
        "loss=bce loss.weight=[1,2,3]",
        "params.freeze=[hidden1.weight,output.bias]",
        "params.train=[output]",
        "model.norm=batch local.micro_batch_size=3",
        "model.norm=batch stragglers.fraction=0.6 local.epochs=3",
    ],
)
def test_engines_agree(overrides):
    both(overrides, tolerance=1e-7 if "adam" in overrides else 1e-9)


@pytest.mark.parametrize("model", ["lenet model.norm=batch", "cnn model.norm=group model.hidden=[4]"])
def test_engines_agree_on_augmented_images(model):
    both(f"model={model} augment.pad=1 augment.mirror=true", data=clients_of(SIZES, (2, 8, 8)))


def test_engines_agree_in_float32_on_a_short_run():
    both("device.dtype=float32 model=lenet", data=clients_of(SIZES, (1, 16, 16)), tolerance=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd optimizer.momentum=0.9", "adam"])
def test_the_loop_engine_is_plain_torch(optimizer):
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
    data = clients_of([9])
    overrides = f"{ALL_TRAIN} engine=loop optimizer={optimizer} local.epochs=3 local.clip_norm=0.1 loss.weight=[1,2,3]"
    made = trained(overrides, 1, model, data)
    theirs = made.context.optimizer(model.parameters())
    rows = made.setup.federation.rows.columns
    for _ in range(3):
        theirs.zero_grad()
        F.cross_entropy(model(rows["x"]), rows["y"], torch.tensor([1.0, 2, 3]).double()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        theirs.step()
    torch.testing.assert_close(made.context.layout.named(made.model), dict(model.state_dict()))


LAYERS = {
    "linear": lambda: nn.Linear(6, 6),
    "no bias": lambda: nn.Linear(6, 6, bias=False),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "layer norm": lambda: nn.LayerNorm(6),
    "group norm": lambda: nn.GroupNorm(2, 6),
    "batch norm": lambda: nn.BatchNorm1d(6, eps=0.1),
    "cumulative batch norm": lambda: nn.BatchNorm1d(6, eps=0.1, momentum=None, affine=False),
}
FRONTS = {
    "vector": ((4,), lambda: [nn.Linear(4, 6)]),
    "image": (
        (2, 6, 6),
        lambda: [nn.Conv2d(2, 6, 3, groups=2), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten()],
    ),
    "signal": ((2, 3), lambda: [nn.Conv1d(2, 2, 3, padding="same"), nn.BatchNorm1d(2), nn.Flatten()]),
    "steps": ((3, 4), lambda: [nn.Linear(4, 2), nn.Flatten()]),
}


@pytest.mark.usefixtures("real_proof")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(FRONTS)),
    st.lists(st.sampled_from([*LAYERS, "used twice", "tied"]), max_size=5),
    st.lists(st.integers(1, 13), min_size=3, max_size=5),
    st.sampled_from(
        ["", "optimizer.momentum=0.8", "optimizer=adam optimizer.eps=0.01", "optimizer=adamw optimizer.eps=0.01"]
    ),
    st.lists(
        st.sampled_from(["algo=fedprox", "optimizer.weight_decay=0.05", "local.clip_norm=0.5", "engine.block=2"]),
        unique=True,
    ),
)
def test_engines_agree_on_random_stacks(front, names, sizes, optimizer, overrides):
    torch.manual_seed(0)
    shape, first = FRONTS[front]
    shared = nn.Linear(6, 6)
    layers = first()
    for name in names:
        if name == "tied":
            twin = nn.Linear(6, 6)
            twin.weight = shared.weight
            layers += [shared, nn.Tanh(), twin]
        elif name == "used twice":
            layers += [shared, nn.ReLU(), shared]
        else:
            layers.append(LAYERS[name]())
    made = both(" ".join([optimizer, *overrides]), nn.Sequential(*layers, nn.Linear(6, 3)), clients_of(sizes, shape))
    assert made.setup.engine.engine.training.path == "layers"


class Functional(nn.Module):
    """As researchers write them: functions, views, a residual, a bare parameter."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3)
        self.mix = nn.Linear(12, 12)
        self.out = nn.Linear(24, 3)
        self.gain = nn.Parameter(torch.ones(12))

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        x = x.view(x.size(0), -1)
        left, right = (x + self.mix(x) * self.gain).chunk(2, dim=1)
        return F.log_softmax(self.out(torch.cat([right, left, x], 1)), dim=1)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, padding_idx=0)
        self.out = nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.embedding(x.long()).mean(1))


class Centring(Branching):
    def forward(self, x):
        return self.out(self.hidden(x - x.mean(0)))


class Counting(Branching):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.seen += x.shape[0] * self.training
        return super().forward(x)


class Halting(Branching):
    def forward(self, x):
        with torch.no_grad():
            x = self.hidden(x)
        return self.out(x)


class Averaging(Branching):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        self.rows = self.rows + len(x) * self.training
        return super().forward(x)


def test_a_buffer_that_forward_replaces_is_still_each_clients_own():
    made = trained(f"{ALL_TRAIN} weighting=uniform", 2, Averaging(), clients_of(SIZES))
    assert made.model.buffers.item() == pytest.approx(2 * sum(SIZES) / len(SIZES))


def test_a_functional_model_takes_the_fused_path():
    made = both("algo=fedprox", Functional(), clients_of(SIZES, (2, 6, 6)))
    assert fused.obstacle(made.context, made.setup.engine.engine.training) is None


def test_an_embedding_keeps_its_padding_row():
    tokens = torch.randint(5, (30, 6), generator=torch.Generator().manual_seed(0)).double()
    made = both("", Bag(), from_tensors(tokens, torch.arange(30) % 3, client=torch.arange(30) % 4))
    assert not made.context.layout.named(made.model)["embedding.weight"][0].any()


@pytest.mark.parametrize("algo", ["fedavg", "moon"])
def test_a_model_that_cannot_be_traced_goes_through_vmap(algo):
    assert both(f"algo={algo}", Branching()).setup.engine.engine.training.path == "vmap"


@pytest.mark.parametrize("model", [Centring, Counting, Halting])
def test_what_stacking_would_get_wrong_falls_back_to_the_loop(model):
    assert trained(ALL_TRAIN, 1, model(), clients_of(SIZES)).setup.engine.name == "loop"
    with pytest.raises(InputError, match="engine=stacked cannot run this"):
        trainer("engine=stacked", model(), clients_of(SIZES))


def test_dropout_does_not_depend_on_the_block():
    small = trained("model.dropout=0.5 engine.block=3")
    large = trained("model.dropout=0.5")
    without = trained()
    assert_same_model(small, large)
    assert not torch.allclose(large.model.weights, without.model.weights, atol=1e-3)


@pytest.mark.parametrize(
    "overrides", ["model=lenet model.norm=batch device.dtype=float32", "loss=bce local.clip_norm=1"]
)
def test_one_clients_nan_reaches_no_other(overrides):
    data = clients_of([8] * 5, (1, 16, 16))
    poisoned = copy.deepcopy(data.encode(None, None)[0])
    poisoned.columns["x"][16:24] = torch.nan
    made = trainer(f"{ALL_TRAIN} local.batch_size=4 engine=stacked {overrides}", data=data)
    clients = made.clients(made.setup.federation.trainable, "test", 1, 0.1, 0.0)
    clean, dirty = (each.fit(made.model).weights for each in (clients, replace(clients, rows=poisoned)))
    assert dirty[2].isnan().any() and torch.equal(dirty[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_micro_batches_equal_the_whole_batch(engine):
    common = f"engine={engine} loss.weight=[1,2,3,4,5,6,7,8,9,10] optimizer.momentum=0.9 algo=fedprox"
    assert_same_model(trained(common), trained(f"{common} local.micro_batch_size=3"))


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_mixed_precision_stays_near_full_precision(engine):
    mixed, full = (trained(f"engine={engine} device.dtype={dtype}") for dtype in ("bfloat16", "float32"))
    assert mixed.model.weights.dtype == torch.float32 and not torch.equal(mixed.model.weights, full.model.weights)
    assert_same_model(mixed, full, 5e-3)
    assert mixed.evaluate(2).metrics["test/loss"] == pytest.approx(full.evaluate(2).metrics["test/loss"], abs=0.01)


class Penalised(Classification):
    def training_loss(self, output, batch):
        loss = self.loss(output, batch)
        return replace(loss, total=loss.total + output.square().sum(1))


def test_engines_agree_on_spare_outputs_and_on_a_tasks_own_training_loss():
    both("", nn.Linear(4, 5))
    task = {"_target_": f"{__name__}.Penalised"}
    assert_same_model(*(trained(f"engine={engine}", task=task) for engine in ("loop", "stacked")))


def test_a_frozen_batch_norm_keeps_its_statistics():
    made = both("model.norm=batch params.freeze=[hidden1_norm]")
    assert made.context.layout.named(made.model)["hidden1_norm.running_var"].unique().tolist() == [1]


@pytest.mark.parametrize("overrides", ["", "optimizer.weight_decay=0.1", "optimizer=adam", "engine=auto"])
def test_a_sparse_embedding_trains_as_a_dense_one(overrides):
    class Lookup(nn.Embedding):
        def forward(self, x):
            return super().forward(x.argmax(1))

    dense = Lookup(4, 3)
    sparse = Lookup.from_pretrained(dense.weight.detach(), freeze=False, sparse=True)
    common = f"{ALL_TRAIN} engine=loop {overrides}"
    assert_same_model(*(trained(common, 1, model, clients_of(SIZES)) for model in (dense, sparse)))


@pytest.mark.parametrize("optimizer", ["adam optimizer.weight_decay=0.1", "adamw"])
def test_fused_adam_which_serves_only_float32_equals_the_loops(optimizer):
    words = f"device.dtype=float32 model.hidden=[5] optimizer={optimizer} optimizer.lr=0.01 optimizer.eps=0.001"
    loop, stacked = (trained(f"{words} engine={each}", 2, data=clients_of([19, 6, 32])) for each in ("loop", "stacked"))
    assert_same_model(loop, stacked, 1e-5)
