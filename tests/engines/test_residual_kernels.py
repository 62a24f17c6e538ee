"""The kernels for Winograd's form, normalisation and recurrence, against torch in float64."""

import copy
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fl_experiments.engines.stacked import layers, recurrence
from fl_experiments.engines.stacked.layers import Mode
from tests.engines.modules import Packing
from tests.helpers import ALL_TRAIN, clients_of, trained

pytest.importorskip("numba")
from fl_experiments.engines.stacked.kernels import operations, recurrent, residual
from fl_experiments.engines.stacked.kernels.compiled import winograd
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES


def assert_agrees(ours, reference, tensors, tolerance=5e-5):
    """Both map the tensors by name to a value. Its gradients, and the tensors afterwards, must agree too."""
    results = []
    for function, dtype in ((ours, torch.float32), (reference, torch.float64)):
        own = {name: each.to(dtype if each.is_floating_point() else None, copy=True) for name, each in tensors.items()}
        leaves = [each.requires_grad_() for name, each in own.items() if not name.startswith(("running", "num"))]
        y = function(own)
        direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        results.append([y, *torch.autograd.grad(y, leaves, direction, materialize_grads=True), *own.values()])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).double().norm() <= tolerance * (expected.double().norm() + 0.1)


@settings(max_examples=25)
@given(st.sampled_from([3, 5]), st.integers(0, 2), st.lists(st.integers(1, 5), min_size=7, max_size=7), st.booleans())
def test_winograds_form(size, padding, sizes, bias):
    torch.manual_seed(0)
    clients, rows, height, width, inputs, outputs, tiles = sizes
    layer = nn.Conv2d(inputs * LANES, outputs * LANES, size, padding=padding, bias=bias)
    tensors = {name: torch.randn(clients % 2 + 1, *each.shape) for name, each in layer.named_parameters()}
    tensors["x"] = torch.randn(clients % 2 + 1, rows, layer.in_channels, 2 * height + 3, width + 4)

    def ours(own):
        return residual._Winograd.apply(own["x"], own["weight"], own.get("bias"), padding)

    with pytest.MonkeyPatch.context() as patch:  # so that there are several batches of tiles and of filters
        patch.setattr(winograd, "CACHED_VALUES", 0)
        patch.setattr(winograd, "TILES_FOR_LARGE_FILTERS", 3 * tiles)
        assert_agrees(ours, lambda own: layers.convolution(layer, Mode(1), own, own["x"]), tensors)


@settings(max_examples=40)
@given(
    st.sampled_from(["training", "padded", "eval", 1, 2, 8]),
    st.lists(st.integers(1, 3), min_size=4, max_size=4),
    st.sampled_from(["sum", (1, 1), (2, 2), (1, 2), (2, 3)]),
    st.booleans(),
)
def test_normalisation_with_a_shortcut_or_pooling_and_relu(kind, sizes, then, relu):
    torch.manual_seed(0)
    rows = sizes[0] + 1
    channels = sizes[1] * LANES
    height = sizes[2] + 1
    width = sizes[3] + 2
    adds = then == "sum"
    window = (1, 1) if adds else then
    layer = nn.GroupNorm(kind, channels) if isinstance(kind, int) else nn.BatchNorm2d(channels).train(kind != "eval")
    tensors = {name: each + torch.rand(2, *each.shape).to(each.dtype) for name, each in layer.state_dict().items()}
    tensors |= {name: torch.randn(2, rows, channels, height, width) for name in ("x", "shortcut")}
    tensors["weight"][:, ::2] *= -1  # then the smallest input wins a window
    tensors["x"][:, :, :, 0, 1] = tensors["x"][:, :, :, 0, 0]  # a tie goes to the first
    tensors["x"] += 30  # far from 0, where a sum of raw squares would lose the variance
    real = torch.arange(rows) < torch.tensor([[rows], [1 if kind == "padded" else rows]])
    mode = Mode(2, real if kind == "padded" else None)

    def ours(own):
        y = residual.fused_normalisation(layer, relu, mode, own, own["x"], own["shortcut"] if adds else None, window)
        return y[real]

    def reference(own):
        outputs = []
        for client in range(2):
            tensors = {name: own[name][client] for name in layer.state_dict()}
            y = torch.func.functional_call(layer, tensors, own["x"][client, real[client]])
            outputs.append(F.max_pool2d(y + adds * own["shortcut"][client, real[client]], window))
        return torch.cat(outputs).relu() if relu else torch.cat(outputs)

    assert_agrees(ours, reference, tensors, tolerance=2e-4)


@settings(max_examples=25)
@given(
    st.booleans(),
    st.integers(1, 12),
    st.integers(1, 5),
    st.sampled_from([1, 7, 16, 33, 64, 112]),
    st.sampled_from([1, 100]),
)
def test_recurrence(is_lstm, rows, time, width, scale):
    torch.manual_seed(0)
    gates = (4 if is_lstm else 3) * width
    inputs = 1 + 8 * time
    state_names = "hc" if is_lstm else "h"
    tensors = {"x": scale * torch.randn(2, time, rows, inputs), "first": torch.randn(2, gates, inputs) / inputs**0.5}
    tensors |= {
        "weight": torch.randn(2, gates, width) / width**0.5,
        "bias": torch.randn(2, gates),
        "offset": torch.randn(2, gates),
    }
    tensors |= {name: torch.randn(2, rows, width) for name in state_names}

    lengths = torch.randint(1, time + 1, (2, rows))

    def by(function, own):
        start = tuple(own[name] for name in state_names)
        found = function(own["x"], start, {"weight": own["first"], "bias": own["offset"]}, own)
        return torch.cat([each.flatten() for each in found])

    def plain(*given):
        states = recurrence.states_of(recurrence.lstm if is_lstm else recurrence.gru, *given)
        real = torch.arange(time)[:, None] < lengths[:, None]
        last = torch.arange(2)[:, None], lengths - 1, torch.arange(rows)
        return states[0] * real[..., None], *(each[last] for each in states)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrent, "ROWS_AT_ONCE", 12)
        assert_agrees(partial(by, partial(recurrent.recur, lengths=lengths)), partial(by, plain), tensors)


def test_nan_reaches_its_own_rows_later_steps_and_nothing_else():
    x = torch.randn(2, 4, 3, 4 * 5)
    x[0, 1, 2] = torch.nan
    hidden, *_ = recurrent.recur(
        x, (torch.zeros(2, 3, 5),) * 2, *({"weight": torch.randn(2, 20, size)} for size in (20, 5))
    )
    assert hidden.isnan().all(3).nonzero().tolist() == [[0, 1, 2], [0, 2, 2], [0, 3, 2]] and hidden.isnan().sum() == 15


class Block(nn.Module):
    """Both sides of a sum are normalised, one sum broadcasts, and one normalised value is read twice."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 16, 3)
        self.first = nn.Conv2d(16, 16, 3, 1, 1)
        self.second = nn.Conv2d(16, 16, 5, 1, 2)
        self.norms = nn.ModuleList([nn.BatchNorm2d(16), nn.GroupNorm(2, 16), nn.BatchNorm2d(16), nn.GroupNorm(4, 16)])
        self.offset = nn.Parameter(torch.randn(6))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        x = F.max_pool2d(self.norms[0](self.stem(x)), (2, 1))
        y = self.norms[1](self.first(x.relu()))
        y += self.norms[2](self.second(x))
        y = F.relu(self.offset + self.norms[3](y.relu()))
        return self.last(y.mean((2, 3)))


@pytest.mark.parametrize(
    "overrides", ["optimizer.momentum=0.9 optimizer.nesterov=true", "algo=moon params.freeze=[norms.2.*]"]
)
def test_a_residual_network_trains_as_in_the_loop(overrides):
    torch.manual_seed(0)
    module = Block()
    data = clients_of([9, 4, 1], (1, 8, 8))
    words = f"{ALL_TRAIN} device=cpu device.dtype=float32 local.batch_size=4 optimizer.lr=0.02 {overrides}"
    ours, loop = (
        trained(f"{words} {engine}", 2, copy.deepcopy(module), data)
        for engine in ("engine.kernels=true", "engine=loop")
    )
    assert ours.setup.engine.engine.has_kernels and not any("one client" in path for path in ours.paths)
    torch.testing.assert_close(vars(ours.model), vars(loop.model), rtol=0, atol=2e-5)


class Flipping(nn.Module):
    """Without biases, padding in front leaves its state at zero. So it may be stacked, but must see all steps."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 3, bias=False)
        self.last = nn.Linear(3, 3)

    def forward(self, x):
        return self.last(self.gru(x.flip(0))[0].flip(0))


class Pondering(Flipping):
    """Its recurrence takes a fixed number of steps, which some batches' time equals."""

    def forward(self, x):
        return self.last(self.gru(x[:1].expand(8, -1, -1))[0][-1]) + x[..., :1]


class Plain(Flipping):
    def forward(self, x):
        return self.last(self.gru(x)[0])


class Sorting(Flipping):
    """Its recurrence sees the rows in another order than the batch's lengths have."""

    def forward(self, x, lengths):
        order = lengths.sort(descending=True)[1]
        return self.last(self.gru(x.index_select(1, order))[0].index_select(1, order.sort()[1]))


@pytest.mark.parametrize(
    ("model", "skips"), [(Packing, True), (Plain, True), (Flipping, False), (Pondering, False), (Sorting, False)]
)
def test_recurrence_skips_padding_only_where_that_changes_nothing(model, skips, sensors):
    words = sensors.replace("model.hidden=[5]", "device=cpu device.dtype=float32 local.batch_size=3 local.epochs=2")
    module = model()
    ours, loop = (trained(f"{words} {engine}", 1, module) for engine in ("engine.kernels=true", "engine=loop"))
    assert ours.setup.engine.engine.has_kernels and ours.setup.engine.engine.training.skips_padding == skips
    torch.testing.assert_close(ours.model.weights, loop.model.weights, rtol=0, atol=1e-5)


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 13), st.sampled_from([LANES, 5 * LANES, 7]), st.sampled_from([3, LANES, 70]))
def test_the_products_of_a_first_layer_in_factors(clients, rows, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(clients, rows, inputs)
    matrix = torch.randn(outputs, inputs)
    changes = torch.randn(clients, rows, outputs)
    found = *operations._LinearKernels().project(x, matrix), operations._LinearKernels().add_up(changes, x)
    expected = x.flatten(0, 1) @ matrix.T, x @ x.mT, torch.einsum("cro,cri->oi", changes, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("overrides", ["model.hidden=[48]", "model.hidden=[53] algo=fedprox algo.mu=1 local.epochs=2"])
def test_a_hidden_layer_in_factors_trains_in_the_kernel_as_in_the_loop(overrides, monkeypatch):
    kernel = Mock(wraps=operations.regression.run)
    monkeypatch.setattr(operations.regression, "run", kernel)
    words = f"{ALL_TRAIN} device=cpu device.dtype=float32 local.batch_size=4 optimizer.lr=0.1 {overrides}"
    data = clients_of([9, 14, 1, 6], (400,))
    ours, loop = (trained(f"{words} {engine}", 2, data=data) for engine in ("engine.kernels=true", "engine=loop"))
    hidden_layers = [call.args[-1] for call in kernel.call_args_list]
    assert len(hidden_layers) > 2 and all(hidden_layers[1:])  # the first call loads the kernel
    torch.testing.assert_close(ours.model.weights, loop.model.weights, rtol=0, atol=2e-6)
    assert ours.history[1]["train/loss"] == pytest.approx(loop.history[1]["train/loss"], rel=1e-5)
