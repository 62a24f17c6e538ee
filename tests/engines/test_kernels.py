"""The compiled kernels against torch. conftest.py has Numba check the bounds of every access."""

import logging
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from fl_experiments import run
from fl_experiments.core import randomness
from fl_experiments.engines import choice, machine
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels import availability
from fl_experiments.engines.stacked.kernels.geometry import geometry_of, pooled_convolutions
from fl_experiments.errors import Diverged
from tests.helpers import assert_same_model, clients_of, metrics_of, trained, trainer

pytest.importorskip("numba")
operations = availability.operations()
KERNELS = "device=cpu device.dtype=float32 engine.kernels=true"


def pairs(lowest, highest):
    return st.tuples(*[st.integers(lowest, highest)] * 2)


@st.composite
def blocks(draw):
    """A convolution, a pooling, and an input size that they fit."""
    channels = draw(st.sampled_from([1, 2, 3, 7, 17])), draw(st.sampled_from([1, 6, 8, 9, 16, 20, 33]))
    stride, dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2), ((1, 3), (2, 1))]))
    padding = draw(st.one_of(pairs(0, 3), st.just("same" if stride == 1 else "valid")))
    convolution = nn.Conv2d(*channels, draw(pairs(1, 6)), stride, padding, dilation, bias=draw(st.booleans()))
    pools = [(2,), (2,), (3,), (3, 2), (3, 2, 1), ((2, 1),), (2, 1, 0, 2)]
    pooling = nn.MaxPool2d(*draw(st.sampled_from(pools)), ceil_mode=draw(st.booleans()))
    size = draw(pairs(3, 13))
    try:
        pooling(convolution(torch.zeros(channels[0], *size)))
    except RuntimeError:
        assume(False)
    return convolution, pooling, size


def ours_and_torchs(block, x, own):
    """The output and the gradients of half its weighted square, whose gradient is NaN where the output is."""
    convolution, pooling, size = block
    shape = geometry_of(convolution, pooling, size, operations.LANES, operations.TILE)
    leaves = [tensor for tensor in (*own.values(), x) if tensor.requires_grad]

    def with_gradients(y):
        weights = torch.arange(y.numel()).view(y.shape) % 4 - 1  # with zeros, as padded rows have
        return [y.detach(), *torch.autograd.grad((y.square() * weights).sum() / 2, leaves)]

    theirs = [
        torch.func.functional_call(convolution, {name: each[client] for name, each in own.items()}, x[client]).relu()
        for client in range(len(x))
    ]
    theirs = torch.stack([pooling(each) for each in theirs])
    return with_gradients(operations._pooled_convolution(lambda _: shape, None, own, x)), with_gradients(theirs)


def small_integers(block, clients, rows, seed):
    """They tie often, and their sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    convolution = block[0]

    def drawn(*shape):
        return torch.randint(-1, 2, (clients, *shape), generator=generator).float()

    own = {name: drawn(*each.shape).requires_grad_() for name, each in convolution.named_parameters()}
    return drawn(rows, convolution.in_channels, *block[2]), own


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=150)
@given(blocks(), st.integers(1, 3), st.integers(1, 3), st.integers(0, 99), st.booleans())
def test_a_pooled_convolution_equals_torch_to_the_bit_with_ties(block, clients, rows, seed, is_first_layer):
    x, own = small_integers(block, clients, rows, seed)
    ours, theirs = ours_and_torchs(block, x.requires_grad_(not is_first_layer), own)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(blocks(), st.integers(0, 10**6), st.sampled_from(["x", "weight"]), st.booleans())
def test_nan_spreads_as_in_torch_and_reaches_no_other_client(block, seed, where, is_first_layer):
    x, own = small_integers(block, 3, 2, seed)
    spoilt = (x if where == "x" else own["weight"]).detach()[1].view(-1)
    spoilt[seed % len(spoilt)] = torch.nan
    is_padded = any(block[0]._reversed_padding_repeated_twice)
    assume(where == "x" or not is_padded)  # torch's own paths differ on NaN · padding
    ours, theirs = ours_and_torchs(block, x.requires_grad_(not is_first_layer), own)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close([each[::2] for each in ours], [each[::2] for each in theirs], rtol=0, atol=0)
    if ours[0].isnan().any():
        assert ours[1][1].isnan().any()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(blocks(), st.integers(0, 99))
def test_a_convolution_by_patches_equals_torchs(block, seed):
    x, own = small_integers(block, 2, 3, seed)
    leaves = [x.requires_grad_(), *own.values()]
    found = [rule(block[0], None, own, x) for rule in (layers.convolution_by_patches, layers.convolution)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in found), rtol=0, atol=0)


@given(st.tuples(st.integers(1, 3), st.integers(1, 32), st.integers(1, 900), st.integers(1, 9)), st.integers(0, 99))
def test_a_linear_layers_step_equals_torchs(sizes, seed):
    (clients, rows, inputs, outputs) = sizes
    generator = torch.Generator().manual_seed(seed)
    shapes = (rows, inputs), (rows, outputs), (outputs, inputs)
    x, change, weight = (torch.randint(-1, 2, (clients, *each), generator=generator).float() for each in shapes)
    change[0, 0, 0] = torch.nan if seed % 2 else 0
    expected = change @ weight, weight + 0.5 * change.mT @ x
    earlier = operations.linear.run(x.numpy(), change.numpy(), weight.numpy(), 0.5)
    torch.testing.assert_close((torch.from_numpy(earlier), weight), expected, rtol=0, atol=0, equal_nan=True)


def test_an_access_out_of_bounds_would_be_noticed():
    shape = geometry_of(nn.Conv2d(1, 1, 1), nn.MaxPool2d(1), (2, 2), operations.LANES, operations.TILE)
    x, one, y = (np.ones(size, np.float32) for size in (4, 1, 4))  # y lacks the room for one more vector
    with pytest.raises(IndexError):
        operations.forward.run(shape, x, one, one, y, y.copy())


@pytest.mark.parametrize(("chance", "count"), [(0.25, 4001), (0.5, 4000), (0.9, 3999), (0.0, 7)])
def test_dropouts_masks_are_those_without_kernels_and_have_its_chance(chance, count):
    keys = torch.arange(20).view(4, 5) * 0x1234567890ABCDE
    mask = operations._masks(keys, "dropout 1", chance, 3.0, count, torch.float32)
    assert torch.equal(mask, 3.0 * randomness.keeps(keys, "dropout 1", chance, count))
    dropped = (mask == 0).flatten().float()
    assert float(dropped.mean()) == pytest.approx(chance, abs=0.006)
    for gap in (1, 2, 3, 4, count):  # the draws of one hash, of the next, and of the next row
        assert float((dropped[gap:] * dropped[:-gap]).mean()) == pytest.approx(chance**2, abs=0.01)


class Functions(nn.Module):
    """The pattern in both orders, with functions in place of layers."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(5, 2, 3, 3) / 4)
        self.bias = nn.Parameter(torch.zeros(5))
        self.second = nn.Conv2d(5, 9, 2)
        self.drop = nn.Dropout2d(0)
        self.output = nn.Linear(36, 3)

    def forward(self, x):
        x = F.max_pool2d(torch.relu(F.conv2d(x, self.filters, self.bias, padding=1)), 2, 2)
        x = F.relu(torch.max_pool2d(self.drop(self.second(x)), 2))
        return F.log_softmax(self.output(x.view(x.size(0), -1)), dim=1)


IMAGES = clients_of([13, 6, 9, 1], (2, 11, 10))


@pytest.mark.parametrize(
    ("overrides", "model", "path"),
    [
        ("model=lenet optimizer.momentum=0.9 algo=fedprox", None, "the fused SGD step"),
        ("model=lenet algo=moon local.clip_norm=1", None, "the general step"),
        ("model=cnn model.hidden=[1100]", None, "the fused SGD step"),
        ("algo=ditto", Functions, "the fused SGD step"),
    ],
)
def test_the_engines_agree_with_kernels_and_padded_rows(overrides, model, path):
    module = model and model()
    settings = f"{overrides} local.batch_size=4 device.dtype=float32"
    loop, stacked = (trained(f"{settings} {each}", 2, module, IMAGES) for each in ("engine=loop", KERNELS))
    engine = stacked.setup.engine.engine
    assert engine.has_kernels and next(iter(stacked.paths)).startswith(path)
    assert sum(op.rule is None and op.layer is None and bool(op.inputs) for op in engine.training.ops) >= 4
    assert_same_model(loop, stacked, 1e-5)
    assert stacked.evaluate(2).metrics == pytest.approx(loop.evaluate(2).metrics, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"padding": (1, 1)}, {"stride": 2}, {"padding": (1,)}, {"weight": nn.Parameter(torch.ones(4, 2, 2, 3) / 9)}],
)
def test_a_convolution_that_was_edited_after_it_was_made(change, real_proof):
    layer = nn.Conv2d(1 if "weight" in change else 2, 4, 3)
    for name, value in change.items():
        setattr(layer, name, value)
    module = nn.Sequential(layer, nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    loop, stacked = (trained(each, 1, module, IMAGES) for each in ("engine=loop device.dtype=float32", KERNELS))
    assert stacked.setup.engine.engine.has_kernels
    assert_same_model(loop, stacked, 1e-5)


@pytest.mark.parametrize(
    "overrides",
    ["", "algo=fedprox algo.mu=1 optimizer.weight_decay=0.1", "algo=scaffold loss.reduction=sum", "algo=ditto"],
)
def test_softmax_regression_equals_the_loops(overrides, monkeypatch):
    kernel = Mock(wraps=operations.regression.run)
    monkeypatch.setattr(operations.regression, "run", kernel)
    settings = f"model=linear local.batch_size=4 local.epochs=2 {overrides}"
    data = clients_of([13, 6, 9, 1], (19,))
    loop, stacked = (trained(f"{settings} {each}", data=data) for each in ("engine=loop device.dtype=float32", KERNELS))
    assert_same_model(loop, stacked, 1e-5)
    assert kernel.call_count > 1  # the first call only loads the kernel
    assert stacked.history[1] == pytest.approx(loop.history[1], abs=1e-5)


def test_softmax_regression_that_diverges_is_noticed():
    with pytest.raises(Diverged):
        trained(f"{KERNELS} model=linear optimizer.lr=3e38 local.batch_size=1", data=clients_of([13, 6], (19,)))


def test_kernels_that_give_other_outputs_are_not_taken(monkeypatch):
    monkeypatch.setattr(operations.forward, "run", lambda shape, x, weight, bias, y, winners: y.fill(1))
    assert not trainer(f"{KERNELS} model=lenet", data=IMAGES).setup.engine.engine.has_kernels


def test_both_pooled_convolutions_of_functions_are_found_and_one_with_a_second_reader_is_not():
    class Skipping(Functions):
        def forward(self, x):
            x = self.second(F.conv2d(x, self.filters, self.bias)[..., :3, :3])
            return self.output((F.max_pool2d(x, 1).relu() + x).flatten(1))

    programs = (trainer("", model(), IMAGES).setup.engine.engine.training for model in (Functions, Skipping))
    assert [len(pooled_convolutions(program)) for program in programs] == [2, 0]


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.weight = nn.Parameter(torch.eye(3, 5))
        self.bias = nn.Parameter(torch.ones(1))

    def forward(self, x):
        x = self.first(x)
        F.dropout(x, 1.0, self.training, inplace=True)
        return F.linear(x, self.weight, self.bias)


class OneBias(InPlace):
    def forward(self, x):
        return F.linear(self.first(x), self.weight, self.bias)


@pytest.mark.parametrize("model", [InPlace, OneBias])
def test_functions_that_are_not_quite_a_layer(model):
    module = model()
    data = clients_of([5, 12])
    assert_same_model(*(trained(f"engine={engine}", 1, module, data) for engine in ("loop", "auto")))


def test_a_run_with_kernels_dropout_and_cores_resumes_exactly_and_equals_one_without(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "PYTHON_PRODUCTS", {"stacked": 1})
    settings = f"{KERNELS} model=lenet model.dropout=0.3 device.threads=2 optimizer.momentum=0.9".split()
    whole = run(*settings, "rounds=3", data=IMAGES, folder=tmp_path / "whole", quiet=True)
    run(*settings, "rounds=1", data=IMAGES, folder=tmp_path / "parts", quiet=True)
    parts = run(f"resume={tmp_path / 'parts'}", "rounds=3", data=IMAGES, quiet=True)
    assert metrics_of(whole.folder) == metrics_of(parts.folder)
    log = (parts.folder / "run.log").read_text()
    assert "Kernels: Numba's" in log and "on 2 cores" in log
    plain = run(*settings, "rounds=3", "engine.kernels=false", data=IMAGES, folder=tmp_path / "plain", quiet=True)
    assert metrics_of(plain.folder)[-1] == pytest.approx(metrics_of(whole.folder)[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "installed", "cached", "said"),
    [
        ("rounds=1", True, True, "too short to repay loading"),
        ("rounds=5000", True, True, "Kernels: Numba's"),
        ("rounds=5000", True, False, "compile in the background"),
        ("rounds=5000000", True, False, "compile now"),
        ("rounds=5000000", False, False, 'pip install ".[kernels]"'),
        ("rounds=5000000 device.dtype=float64", True, True, "for float32"),
    ],
)
def test_the_log_says_whose_convolutions_run(overrides, installed, cached, said, monkeypatch, caplog):
    started = []
    monkeypatch.setattr(availability, "find_spec", lambda name: installed)
    monkeypatch.setattr(availability, "_compile_in_background", lambda *files: started.append(True))
    monkeypatch.setattr(operations, "are_cached", lambda files: cached)
    with caplog.at_level(logging.INFO, "fl_experiments"):
        made = trainer(f"device=cpu device.dtype=float32 model=lenet {overrides}", data=IMAGES)
    assert said in caplog.text and bool(started) == ("background" in said)
    assert made.setup.engine.engine.has_kernels == (said in ("Kernels: Numba's", "compile now"))


@pytest.mark.parametrize(
    ("overrides", "cores", "engine"),
    [
        ("model=lenet", 2, "stacked"),
        ("model=lenet engine.kernels=false", 2, "stacked"),
        ("model=lenet", 64, "loop"),
        ("model=mlp", 2, "loop"),
    ],
)
def test_a_large_model_is_stacked_for_its_convolutions_if_its_clients_fill_the_cores(
    overrides, cores, engine, monkeypatch
):
    monkeypatch.setattr(choice, "CPU_STACKING_LIMIT", 1)
    monkeypatch.setattr(machine, "ALL_THREADS", cores)
    assert trainer(f"{KERNELS} {overrides}", data=IMAGES).setup.engine.name == engine


def test_compiling_fills_the_cache_on_disk():
    operations.compile_kernels()
    for kernel in operations.vectors.KERNELS:
        unloaded = type("Unloaded", (), {"signatures": [], "stats": kernel.stats})()
        unloaded.__qualname__ = kernel.__qualname__
        assert operations.vectors.is_cached(unloaded) and len(kernel.signatures) == 1
