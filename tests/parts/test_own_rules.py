"""An aggregator or an attack of the user's own is a plain function."""

import numpy as np
import pytest
import torch

from fl_experiments import InputError
from fl_experiments.records import checkpoints
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, trained, trainer

DATA = clients_of([13, 4, 9, 22, 6, 8, 7])
WORLD = f"{ALL_TRAIN} model.hidden=[5] model.norm=batch"
FAULTY = f"{WORLD} faults.fraction=0.3"


def own(function, **keys):
    return {"_target_": f"{__name__}.{function.__name__}", **keys}


def median(updates):
    return updates.quantile(0.5, dim=0)


def with_history(updates, senders, rng, memory, keep):
    history = memory.setdefault("history", updates.new_zeros(7, updates.shape[1]))
    history[senders] = keep * history[senders] + updates
    return history[rng.choice(senders, 2)].mean(0)


def flipped(updates, scale):
    return -scale * updates


def against_the_mean(updates, honest):
    return -2 * honest.mean(0)


def noisy(updates, rng):
    return updates + torch.from_numpy(rng.normal(size=updates.shape)) + torch.randn_like(updates)


@pytest.mark.parametrize("more", ["", "mixing=nnm", "algo=fedbuff algo.buffer=3", "compression=top_k engine.block=2"])
def test_an_aggregator_equals_the_built_in_one(more):
    expected = trained(f"{FAULTY} {more} aggregator=median", 3, data=DATA)
    assert_same_model(trained(f"{FAULTY} {more}", 3, data=DATA, aggregator=own(median)), expected)


def test_an_aggregators_memory_and_draws_resume_and_do_not_depend_on_the_block(tmp_path):
    given = {"data": DATA, "aggregator": own(with_history, keep=0.5)}
    config = f"{WORLD} clients_per_round=4"
    first = trained(config, 2, **given)
    state = first.state()
    first.advance(3)  # which must not change the state that was taken
    (tmp_path / "state").write_bytes(checkpoints.encode(state, tmp_path))
    again = trainer(f"{config} engine.block=1", **given)
    again.restore(checkpoints.read(tmp_path / "state"))
    again.advance(3)
    assert_same_model(again, first)


@pytest.mark.parametrize(
    ("attack", "built_in"),
    [(own(flipped, scale=3), "faults.scale=3"), (own(against_the_mean), "faults.kind=ipm faults.scale=2")],
)
def test_an_attack_equals_the_built_in_one(attack, built_in):
    config = f"{FAULTY} engine.block=2 aggregator=trimmed_mean"
    made = trained(config, 3, data=DATA, attack=attack)
    assert_same_model(made, trained(f"{config} {built_in}", 3, data=DATA))
    assert made.by_client(np.arange(7))["faulty"].sum() == 2


def test_an_attacks_draws_do_not_depend_on_the_block():
    assert_same_model(*(trained(f"{FAULTY} engine.block={size}", 2, data=DATA, attack=own(noisy)) for size in (2, 7)))


@pytest.mark.parametrize(
    ("config", "nodes", "message"),
    [
        ("privacy=central model.norm=group", {"aggregator": own(median)}, "aggregator median is no weighted mean"),
        ("privacy=central model.norm=group", {"attack": own(against_the_mean)}, "reads the honest uploads"),
        ("mixing=bucketing", {"aggregator": own(with_history, keep=1)}, "a bucket has none"),
        ("", {"aggregator": own(with_history)}, "missing a required argument: 'keep'"),
        ("", {"aggregator": own(flipped, scale=1)}, r"gave the shape \[7, \d+\]"),
    ],
)
def test_mistakes_are_named(config, nodes, message):
    with pytest.raises(InputError, match=message):
        trained(f"{FAULTY} {config}", 1, data=DATA, **nodes)
