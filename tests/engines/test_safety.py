"""Ordinary modules train to one model under engine=auto and engine=loop, and the plain ones are stacked."""

import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from fl_experiments import InputError, load_model, run
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, needs_torchscript, trained, trainer

pytestmark = pytest.mark.usefixtures("real_proof")
DATA = clients_of([11, 4, 1, 9])
WORLD = f"{ALL_TRAIN} local.batch_size=4 algo=fedprox algo.mu=0.5"
CALLS = 0


class Net(nn.Module):
    """Three layers. `middle` is what differs, and `held` names the layers that stay in eval mode."""

    def __init__(self, middle=lambda net, h: net.b(h), held=(), **parts):
        super().__init__()
        self.a = nn.Linear(4, 6)
        self.b = nn.Linear(6, 6)
        self.c = nn.Linear(6, 3)
        self.held = held
        self.middle = middle
        self.gate = nn.Parameter(torch.zeros(1))
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.c(self.middle(self, self.a(x).tanh()))

    def train(self, mode=True):  # as many do, it returns nothing
        super().train(mode)
        for name in self.held:
            getattr(self, name).eval()


class PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-50, 50)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def without_gradient(net, h):
    with torch.no_grad():
        scale = 1 + 1e-9 * h
    return h * scale


def counting(net, h):
    net.calls += 1
    return h * (1 + (net.calls > 12))


def counting_globally(net, h):
    global CALLS
    CALLS += net.training
    return h * (1 + (CALLS > 12))


def hooking(net, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-50, 50))
    return h


def clamping(net, h):
    net.b.weight.data.clamp_(-50, 50)
    return net.b(h)


def aliasing(net, h):
    skip = h = h * 1
    h += net.gate * net.b(skip.clone())
    return h + skip


def masked():
    net = Net(mask=(torch.rand(6, 4) > 0.2).double())
    net.a.weight.register_hook(lambda gradient: gradient * net.mask)
    return net


def closing():
    net = Net()
    net.middle = lambda _, h: net.b(h)
    return net


def changed(change):
    net = Net()
    with warnings.catch_warnings(action="ignore"):
        change(net.b)
    return net


STACKED = {
    "residual": lambda: Net(lambda net, h: h + net.b(h)),
    "shared": lambda: Net(lambda net, h: net.b(net.b(h).relu())),
    "tied": lambda: Net(lambda net, h: F.linear(net.b(h), net.b.weight.t())),
    "normalised": lambda: Net(lambda net, h: net.norm(net.b(h)), norm=nn.BatchNorm1d(6, eps=0.1)),
    "held batch norm": lambda: Net(
        lambda net, h: net.drop(net.norm(h)), ["norm"], norm=nn.BatchNorm1d(6), drop=nn.Dropout(1e-12)
    ),
    "held dropout": lambda: Net(lambda net, h: net.back(h), ["back"], back=nn.Sequential(nn.Dropout(0.5))),
    "a constant from a shape": lambda: Net(lambda net, h: h * torch.arange(h.size(1))),
    "an alias behind a gate": lambda: Net(aliasing),
    "lazy": lambda: Net(lambda net, h: net.norm(net.late(h)), late=nn.LazyLinear(6), norm=nn.LazyBatchNorm1d(0.1)),
    "a closure over itself": closing,
    "a mask of -inf": lambda: Net(
        lambda net, h: (h + net.mask).softmax(1), mask=torch.tensor([0.0] * 5 + [-torch.inf])
    ),
    "padding_idx": lambda: Net(lambda net, h: h + F.embedding((h[:, 0] > 0).long(), net.b.weight, padding_idx=1)),
    "an array of names": lambda: Net(names=np.array(["a", "b"], object)),
}
REFUSED = {
    "changes grad mode": lambda: Net(without_gradient),
    "a backward pass of its own": lambda: Net(lambda net, h: PassThrough.apply(h)),
    "'a.weight' holds a hook": masked,
    "'b' holds a hook": lambda: changed(nn.utils.weight_norm),
    "holds a hook": lambda: changed(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
    "a hook on a tensor": lambda: Net(hooking),
    "changes 'calls'": lambda: Net(counting, calls=0),
    "changes 'CALLS'": lambda: Net(counting_globally),
    "changes its own tensors": lambda: Net(clamping),
    "holds 'rng'": lambda: Net(lambda net, h: h * (net.rng.random() > 0.01), rng=random.Random(0)),
    "draws random numbers": lambda: Net(lambda net, h: h * (np.random.rand() > 0.3) if net.training else h),
    "dropout on in eval mode": lambda: Net(lambda net, h: F.dropout(h, 1e-12)),
    "buffer 'norm.running_mean'": lambda: Net(
        lambda net, h: net.norm(h.view(-1, 2, 3)).flatten(1), norm=nn.InstanceNorm1d(2, track_running_stats=True)
    ),
    "rows of a batch": lambda: Net(lambda net, h: h + net.gate * h.mean(0)),
    "of a batch affect": lambda: Net(lambda net, h: torch.where(h.norm() > 99, h / h.norm(), h)),
    "affect each other": lambda: Net(lambda net, h: h * ((h.nan_to_num() > 0).double().mean() > 0)),
    "scale_grad_by_freq": lambda: Net(
        lambda net, h: h + F.embedding((h[:, 0] > 5).long(), net.b.weight, scale_grad_by_freq=True)
    ),
    "its output differs": lambda: Net(lambda net, h: h * (2 if len(h) == 1 else 1)),
}


def both(make):
    global CALLS
    module = make()
    made = []
    for engine in ("loop", "auto"):
        CALLS = 0
        made.append(trained(f"{WORLD} engine={engine}", 3, module, DATA))
    assert_same_model(*made)
    return made[1]


@pytest.mark.parametrize("name", STACKED)
def test_a_plain_module_is_stacked(name):
    assert both(STACKED[name]).setup.engine.name == "stacked"


@pytest.mark.parametrize("reason", REFUSED)
def test_any_other_takes_the_loop_engine_with_the_reason(reason):
    assert both(REFUSED[reason]).setup.engine.name == "loop"
    with pytest.raises(InputError, match=reason):
        trainer(f"{WORLD} engine=stacked", REFUSED[reason](), DATA)


def test_a_branch_for_large_batches_is_seen_at_the_runs_batch_size():
    ghost = Net(lambda net, h: h - h.mean(0) if len(h) >= 48 else h)
    assert trainer(f"{ALL_TRAIN} local.batch_size=64", ghost, clients_of([70, 50])).setup.engine.name == "loop"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_a_scripted_module_trains():
    plain = nn.Sequential(nn.Linear(4, 3))
    assert_same_model(trained(WORLD, 2, torch.jit.script(plain), DATA), trained(WORLD, 2, plain, DATA))


def test_a_given_module_keeps_its_hooks_and_closures_and_stays_as_it_was():
    net = masked()
    made = trained(WORLD, 2, net, DATA)
    moved = made.context.layout.named(made.model)["a.weight"] != net.a.weight
    assert torch.equal(moved, net.mask.bool())

    net = closing()
    made = trained(WORLD, 2, net, DATA)
    assert net.b.weight.grad is None and (made.context.layout.named(made.model)["b.weight"] != net.b.weight).all()


def test_what_no_copy_can_keep_is_refused_in_a_sentence():
    with pytest.raises(InputError, match="cannot be copied"):
        trainer(WORLD, Net(lock=threading.Lock()), DATA)
    net = Net()
    layers = [net.b]
    net.middle = lambda _, h: layers[0](h)
    with pytest.raises(InputError, match="through the variable 'layers'"):
        trainer(WORLD, net, DATA)


def test_a_pull_follows_weights_that_forward_replaces():
    def replacing(net, h):
        net.b.weight.data = net.b.weight.data.clone()
        return net.b(h)

    net = Net(replacing)
    plain = Net()
    plain.load_state_dict(net.state_dict())
    assert_same_model(trained(WORLD, 2, net, DATA), trained(WORLD, 2, plain, DATA))


class Wrapping(nn.Linear):
    def __init__(self, wrap):
        super().__init__(4, 3)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x), x)


@pytest.mark.parametrize(
    "wrap", [lambda z, x: (z, x), lambda z, x: (x, None, z), lambda z, x: {"aux": -z, "logits": z}]
)
def test_the_logits_are_found_in_a_tuple_or_a_dict(wrap):
    wrapped = Wrapping(wrap)
    plain = nn.Linear(4, 3)
    plain.load_state_dict(wrapped.state_dict())
    assert_same_model(trained(WORLD, 2, wrapped, DATA), trained(WORLD, 2, plain, DATA))
    with pytest.raises(InputError, match="no tensor has the data's 3 outputs"):
        trainer(WORLD, Wrapping(lambda z, x: (x, x)), DATA)


def lazy(outputs):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(outputs))


def test_a_lazy_model_trains_and_loads_again(cli, tmp_path):
    (tmp_path / "own/model").mkdir(parents=True)
    (tmp_path / "own/model/lazy.yaml").write_text(f"_target_: {__name__}.lazy")
    ended = run("model=lazy", "rounds=2", config_dir="own", quiet=True)
    assert torch.equal(load_model(ended.folder, trust=[__name__])[1].weight, ended.model[1].weight)


@pytest.mark.parametrize(
    "overrides",
    ["local.epochs=1000000", "local.steps=100000000000", "model.hidden=[1000000,1000000]", "replay.epochs=1000000"],
)
def test_an_absurd_size_is_refused_by_its_key(cli, overrides):
    code, _, error = cli(overrides, "replay.fraction=0.1")
    assert code == 2 and overrides in error and "limit" in error


def test_many_epochs_under_a_cap_on_samples_are_not_planned():
    assert_same_model(*(trained(f"local.epochs={epochs} local.max_samples=200") for epochs in (200, 10**9)))


def test_an_error_in_the_models_forward_names_its_line():
    with pytest.raises(InputError, match=r"test_safety\.py, line \d+"):
        trainer(WORLD, Net(lambda net, h: net.c(net.c(h))), DATA)
