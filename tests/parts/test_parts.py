import numpy as np
import pytest
import torch

from fl_experiments.algorithms import Upload
from fl_experiments.core.requests import DenseUpdates
from fl_experiments.parts.aggregation import Mean, ReducerState
from fl_experiments.parts.messages import Message
from fl_experiments.parts.robustness.reducers import Median
from tests.built_in import Krum, Quantize, TopK, TrimmedMean
from tests.helpers import ALL_TRAIN, clients_of, kept, trained, trainer

UPDATES = torch.tensor([[1.0, 0], [2, 0], [4, 1], [5, 0], [100, -50]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("reducer", "expected"),
    [
        (Mean(), [(1 + 2 + 4 + 5 + 600) / 10, (1 - 300) / 10]),
        (Median(), [4, 0]),
        (TrimmedMean(0.2), [11 / 3, 0]),
        (Krum(0.2), [3, 0.25]),
        (Krum(0.2, keep=1), [2, 0]),  # its two nearest neighbours lie 1 and 5 away, squared; the third row's 2 and 5
    ],
)
def test_reducers_by_hand_over_two_blocks(reducer, expected):
    reduction = reducer.start()
    for rows, weights in ((slice(3), [1, 1, 1]), (slice(3, 5), [1, 6])):
        ids = np.arange(5)[rows]
        reduction.add(
            [Message(Upload("update"), None, ids, ids, DenseUpdates(UPDATES[rows]), [2], np.log(weights), ids < 0)]
        )
    assert reduction.result(ReducerState())["update"].tolist() == pytest.approx(expected)


def test_quantization_by_hand():
    values = torch.tensor([[0.0, 0.4, 1.6, 3.0, 7.0, 7.0]])
    keys = torch.arange(1)
    assert Quantize(bits=2)(values, [4, 2], keys).tolist() == [[0, 0, 2, 3, 7, 7]]
    assert Quantize(bits=2).bytes([4, 2], 4) == (1 + 8) + (1 + 8)
    many = Quantize(bits=2, stochastic=True)(values.repeat(4000, 1), [4, 2], torch.arange(4000))
    assert many.mean(0).tolist() == pytest.approx(values[0].tolist(), abs=0.03)


def test_top_k_by_hand():
    assert TopK(0.5)(torch.tensor([[1.0, -5, 2, 0]]), [2, 2], torch.arange(1)).tolist() == [[0, -5, 2, 0]]
    assert TopK(0.5).bytes([2, 2], 4) == 16


def test_error_feedback_loses_nothing():
    made = trainer(f"{ALL_TRAIN} model=linear compression=top_k compression.fraction=0.2", data=clients_of([8]))
    start = made.model.weights
    wanted = 0
    for round in (1, 2, 3):
        alone = made.clients(np.arange(1), "batches", round, 0.1, 0.0).fit(made.model)
        wanted = wanted + made.model.weights - alone.weights[0]
        metrics = made.advance(round)
    torch.testing.assert_close(start - made.model.weights + kept(made, "lost update")[0], wanted)
    assert (metrics["bytes/up"], metrics["bytes/down"]) == (3 * 3 * 12, 3 * 15 * 8)


def test_only_what_is_shared_and_trainable_is_sent():
    sent = {
        each: trained(f"{each} clients_per_round=1", 1).history[0]["bytes/up"] / 8
        for each in ("algo=scaffold", "algo=fedper", "params.train=[output]", "algo=local")
    }
    assert list(sent.values()) == [2 * 4810, 4160, 650, 0]


def accuracy(overrides):
    common = "partition=iid partition.clients=10 model=linear optimizer.lr=0.5 drop_non_finite=true"
    return trained(f"{common} {overrides}", 25).evaluate(25).metrics["test/accuracy"]


@pytest.mark.parametrize("reducer", ["median", "trimmed_mean", "krum"])
def test_robust_reducers_withstand_a_fifth_of_flipped_and_scaled_updates(reducer):
    clean = accuracy(f"aggregator={reducer}")
    assert clean > 0.9
    assert accuracy(f"aggregator={reducer} faults.fraction=0.2 faults.scale=10") > clean - 0.05


@pytest.mark.parametrize("kind", ["sign_flip", "label_flip", "noise"])
def test_the_mean_fails_under_each_fault(kind):
    assert accuracy(f"faults.fraction=0.2 faults.scale=10 faults.kind={kind}") < 0.6


@pytest.mark.parametrize(("algo", "name"), [("scaffold", "control"), ("feddyn", "gradient")])
@pytest.mark.parametrize(
    "lossy", ["privacy=central privacy.noise=0 privacy.clip=0.3", "privacy=local", "compression=top_k"]
)
def test_the_servers_state_stays_the_mean_of_the_clients(algo, name, lossy):
    made = trained(f"algo={algo} weighting=uniform model=linear {lossy}", 4)
    torch.testing.assert_close(made.held.memory[name], sum(kept(made, name).values()) / 20)
