"""The first layer in factors, against the loop engine, which multiplies everything out."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from fl_experiments.algorithms.uploads import update_of
from fl_experiments.engines.stacked.kernels.factors import Factored
from fl_experiments.parts.part import Part
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, cohort_of, trained, trainer

SIZES = [11, 4, 1, 9, 5]
COMMON = f"{ALL_TRAIN} local.batch_size=4 model.hidden=[64,5]"
DATA = clients_of(SIZES, (1, 16, 16))


def fitted(overrides="", model=None, data=DATA, **changes):
    made = trainer(f"{COMMON} engine=stacked {overrides}", model, data)
    clients = replace(made.clients(cohort_of(made, 1), "test", 1, 0.1, 0.0), **changes)
    return made.algorithm.train(clients, made.server_state(1)), made.model.weights


@pytest.mark.parametrize(
    "overrides",
    [
        "local.epochs=2",
        "engine.block=2 weighting=uniform",
        "algo=fedprox algo.mu=0.7 params.lr_scale=[{match:hidden1.weight,scale:2}]",
        "algo=fedprox loss=mse loss.reduction=sum",
        "params.freeze=[hidden1.bias] local.max_samples=5",
        "algo=fednova",
        "aggregator=median",
    ],
)
def test_factors_give_the_loop_engines_model_and_metrics(overrides):
    loop, stacked = (trained(f"{COMMON} {overrides} engine={name}", 2, None, DATA) for name in ("loop", "stacked"))
    assert_same_model(loop, stacked)
    assert stacked.history[1] == pytest.approx(loop.history[1], abs=1e-9)


class LastFirst(nn.Module):
    """Its first layer's matrix lies between other tensors."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 3)
        self.first = nn.Linear(256, 64)

    def forward(self, x):
        return self.out(self.first(x.flatten(1)).relu())


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-10), ("float32", 1e-5)])
def test_norms_and_sums_of_factors_are_those_of_the_weights(dtype, tolerance):
    model = LastFirst()
    overrides = f"algo=fedprox device.dtype={dtype}"
    result, start = fitted(overrides, model)
    update = update_of(start, result)
    shares = torch.arange(5.0).to(start)
    assert isinstance(update, Factored) and update.offset
    torch.testing.assert_close(update.norms(), (start - result.weights).norm(dim=1), rtol=0, atol=tolerance)
    torch.testing.assert_close(update.weighted_sum(shares), shares @ (start - result.weights), rtol=0, atol=tolerance)
    runs = (trained(f"{COMMON} {overrides} engine={name}", 2, model, DATA) for name in ("loop", "stacked"))
    assert_same_model(*runs, tolerance)


@pytest.mark.parametrize("overrides", ["local.epochs=6", "augment.pad=1", "algo=scaffold", "model.norm=batch"])
def test_what_factors_cannot_hold_is_multiplied_out(overrides):
    result, start = fitted(overrides)
    assert not isinstance(update_of(start, result), Factored)


def test_one_clients_nan_stays_out_of_the_others_factors():
    poisoned = copy.deepcopy(DATA.encode(None, None)[0])
    poisoned.columns["x"][11:15] = torch.nan  # the client of four rows, which is the last but one by size
    clean = fitted()[0].weights
    dirty = fitted(rows=poisoned)[0].weights
    assert dirty[3].isnan().any() and torch.equal(dirty[[0, 1, 2, 4]], clean[[0, 1, 2, 4]])

    made = trainer(f"{COMMON} drop_non_finite=true", data=DATA)
    poisoning = Part()
    made.parts.append(poisoning)
    poisoning.equip = lambda clients, use: replace(clients, rows=poisoned)
    assert made.advance(1)["train/clients_dropped"] == 1 and made.model.is_finite()
