"""Clients on several threads, against the loop engine on one."""

import random
import threading

import pytest
import torch
from torch import nn

from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.engines import choice
from tests.helpers import EXACT, assert_same_model, job


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(choice, "THREADED_PRODUCTS", 0)
    yield
    torch.set_num_threads(1)


def both(overrides, config=None):
    def run(engine):
        made = job(f"{EXACT} {overrides} device.threads=2 engine={engine}").config
        made = build(made | {"model": config or made["model"]}, PythonParts())[0].trainer
        made.history = [made.advance(round) for round in (1, 2)]
        return made

    runs = map(run, ("loop", "auto"))
    assert_same_model(loop := next(runs), threaded := next(runs))
    timeless = [
        {name: each for name, each in run.history[1].items() if "time/" not in name} for run in (loop, threaded)
    ]
    assert timeless[0] == pytest.approx(timeless[1]) and torch.get_num_threads() == 2
    return threaded.setup.engine


@pytest.mark.parametrize("overrides", ["algo=fedprox optimizer=adam", "bptt.mode=streaming bptt.length=4"])
def test_threads_give_the_loops_model(verses, overrides):
    assert len(both(f"{verses} model.hidden=[6] {overrides}").workers) == 2


def test_teachers_buffers_and_frozen_tensors_are_each_threads_own():
    assert both("algo=moon optimizer=rmsprop model.norm=batch params.freeze=[hidden1.bias]").workers


@pytest.mark.parametrize("overrides", ["model.dropout=0.5", "scheduled_sampling.initial=0.5"])
def test_a_model_that_draws_keeps_its_keyed_draws(verses, overrides):
    assert not both(f"{verses} model.hidden=[6] {overrides}").workers


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.act, self.sizes = nn.Linear(64, 5), nn.Linear(5, 10), torch.tanh, (64, 5)

    def forward(self, x):
        return self.last(self.between(self.act(self.first(x.flatten(1)))))

    def between(self, x):
        return x


class Closing(Plain):
    def __init__(self):
        super().__init__()
        self.middle = nn.Linear(5, 5)
        self.between = lambda x: self.middle(x)


class Drawing(Plain):
    def __init__(self):
        super().__init__()
        random.seed(0)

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


@pytest.mark.parametrize("model", [Plain, Closing, Drawing, Remembering, Locking])
def test_only_a_module_that_copies_can_stand_for_is_threaded(model):
    engine = both("optimizer=rmsprop", config={"_target_": f"{__name__}.{model.__name__}"})
    assert bool(engine.workers) == (model in (Plain, Closing))
