"""A block of clients on each core, against the loop engine on one."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fl_experiments.algorithms import FedAvg, Objective
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.engines import choice
from fl_experiments.engines.cores import AcrossCores
from tests.helpers import assert_same_model, clients_of, job

SIZES = [31, 4, 17, 9, 12, 1, 25]


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(choice, "PYTHON_PRODUCTS", {"stacked": 1, "loop": 1})
    yield
    torch.set_num_threads(1)


def two_rounds(overrides, data=None, **nodes):
    config = job(f"device=cpu device.dtype=float64 {overrides}").config
    made = build(config | nodes, PythonParts(data=data))[0].trainer
    made.advance(1)
    found = made.advance(2) | made.evaluate(2).metrics
    made.numbers = {name: each for name, each in found.items() if "time/" not in name}
    return made


def cores_of(made):
    engine = getattr(made.setup.engine, "engine", None)
    return next((each for each in (made.setup.engine, engine) if isinstance(each, AcrossCores)), None)


def both(overrides, reference="engine=loop", data=None, **nodes):
    one = two_rounds(f"{overrides} device.threads=1 {reference}", data, **nodes)
    several = two_rounds(f"{overrides} device.threads=3", data, **nodes)
    assert_same_model(one, several)
    assert several.numbers == pytest.approx(one.numbers)
    return several


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=fedprox optimizer.momentum=0.9",
        "algo=ditto engine.block=4 eval.batch_size=2",
        "algo=moon model.norm=batch aggregator=median",
        "algo=scaffold privacy=central privacy.noise=0.1",
        "privacy=example local.batch_size=null",
    ],
)
def test_stacked_blocks_on_cores_give_the_loops_numbers(overrides):
    made = both(f"{overrides} data.val_fraction=0.2 data.public=true", data=clients_of(SIZES))
    assert cores_of(made).workers == 3 and any(path.endswith("on 3 cores") for path in made.paths)


def test_each_core_may_leave_its_updates_in_factors():
    made = both("model.hidden=[200] algo=fedprox", data=clients_of(SIZES, (400,)))
    assert [*made.paths] == ["the fused SGD step with the first layer in factors, on 3 cores"]


def test_stacked_dropout_does_not_depend_on_the_cores():
    assert cores_of(both("model.dropout=0.4", reference="", data=clients_of(SIZES)))


def test_a_request_is_cut_into_runs_of_even_work():
    engine = cores_of(two_rounds("device.threads=2 model=linear", clients_of(SIZES)))

    class Request(list):
        class plan:
            steps = np.array([9, 3, 2, 2, 1, 1])

    assert engine._spans(Request(range(6))) == [slice(0, 1), slice(1, 6)]
    engine.part = 2
    assert max(span.stop - span.start for span in engine._spans(Request(range(6)))) == 2


@pytest.mark.parametrize(
    "overrides",
    ["algo=fedprox optimizer=adam", "bptt.mode=streaming bptt.length=4", "model.dropout=0.5 optimizer=rmsprop"],
)
def test_copies_of_a_sequence_model_give_the_loops_numbers_and_masks(verses, overrides):
    assert not cores_of(both(f"{verses} model.hidden=[6] {overrides}")).is_serial


def test_copies_take_private_steps_with_the_loops_masks():
    assert cores_of(
        both(
            "privacy=example local.batch_size=null optimizer=rmsprop model.dropout=0.3 data.public=true",
            data=clients_of(SIZES),
        )
    )


def test_scheduled_sampling_stays_on_one_core(verses):
    (path,) = both(f"{verses} model.hidden=[6] scheduled_sampling.initial=0.5").paths
    assert path.startswith("one client at a time") and "cores" not in path


def test_teachers_buffers_and_frozen_tensors_are_each_cores_own():
    overrides = "algo=moon optimizer=rmsprop model.norm=batch params.freeze=[hidden1.bias]"
    assert cores_of(both(overrides, data=clients_of(SIZES)))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.last = nn.Linear(5, 3)
        self.act = torch.tanh

    def forward(self, x):
        return self.last(self.between(self.act(self.first(x))))

    def between(self, x):
        return x


class Closing(Plain):
    def __init__(self):
        super().__init__()
        self.middle = nn.Linear(5, 5)
        self.between = lambda x: self.middle(x)


class Noisy(Plain):
    def between(self, x):
        return x + torch.randn_like(x) if self.training else x


class SometimesNoisy(Plain):
    """It does not draw on the two rows that it is watched on."""

    def between(self, x):
        return x + torch.randn_like(x) if self.training and len(x) > 5 else x


class Recomputing(Plain):
    def between(self, x):
        return checkpoint(lambda x: F.dropout(x, 0.5, self.training).tanh(), x, use_reentrant=False)


class AlwaysDropping(Plain):
    def between(self, x):
        return F.dropout(x, 0.5)


class Drawing(Plain):
    def between(self, x):
        return x * random.random() if self.training else x


class Remembering(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5), persistent=False)

    def between(self, x):
        return x - (self.mean.lerp_(x.detach().mean(0), 0.1) if self.training else self.mean)


class Locking(Plain):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "model", [Plain, Closing, Noisy, SometimesNoisy, Recomputing, AlwaysDropping, Drawing, Remembering, Locking]
)
def test_only_a_module_that_copies_can_stand_for_takes_several_cores(model):
    made = both("optimizer=rmsprop", data=clients_of(SIZES), model={"_target_": f"{__name__}.{model.__name__}"})
    assert bool(cores_of(made)) == (model in (Plain, Closing, Noisy, SometimesNoisy))
    assert bool(cores_of(made) and cores_of(made).is_serial) == (model is SometimesNoisy)


class Failing(FedAvg):
    def train(self, clients, server):
        return clients.fit(server.weights, objective=Objective(loss=lambda view: 1 / 0))


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        two_rounds("device.threads=2 optimizer=rmsprop", clients_of(SIZES), algo={"_target_": f"{__name__}.Failing"})
