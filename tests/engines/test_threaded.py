"""Clients on several threads, against the loop engine on one."""

import threading

import pytest
import torch
from torch import nn

from fl_experiments.engines import choice
from tests.helpers import assert_same_model, trained


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(choice, "THREADED_PRODUCTS", 0)
    yield
    torch.set_num_threads(1)


def both(overrides, model=None):
    runs = (trained(f"{overrides} device.threads=2 engine={name}", 2, model) for name in ("loop", "auto"))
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


def test_a_model_that_cannot_be_copied_trains_on_one_thread():
    made = trained("optimizer=rmsprop device.threads=2", 0, nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    made.kit.module.lock = threading.Lock()
    assert made.advance(1)["train/clients"] == 10 and not made.setup.engine.workers
