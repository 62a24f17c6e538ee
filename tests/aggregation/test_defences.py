"""The robust aggregators and the mixing rules, against transcriptions in NumPy and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from fl_experiments import InputError, run
from fl_experiments.aggregation.geometry import squared_distances
from fl_experiments.aggregation.mixing import Bucketing, NearestNeighbourMixing
from fl_experiments.aggregation.reducers import Bulyan, CenteredClip, GeometricMedian, Krum, Mean, Median, TrimmedMean
from fl_experiments.aggregation.reductions import ReducerState, Uploads
from tests.helpers import EXACT, clients_of, metrics_of, trainer

ROWS = np.random.default_rng(0).normal(1, 1, (16, 6))
ROWS[[2, 7, 11]] *= -4
ROBUST = [Median(), TrimmedMean(), Krum(), Bulyan(0.18), GeometricMedian(), CenteredClip(), CenteredClip(1.0)]
DEFENCES = [*ROBUST, NearestNeighbourMixing(Median()), Bucketing(Median())]


def reduced(reducer, rows, state=None):
    uploads = Uploads({"update": torch.as_tensor(rows)}, len(rows), state or ReducerState())
    return reducer.reduce(uploads)["update"].numpy()


def krum_scores(rows, faulty):
    return [sum(sorted(each)[1 : len(rows) - faulty - 1]) for each in cdist(rows, rows, "sqeuclidean")]


def test_krum():
    best = np.argsort(krum_scores(ROWS, 4))
    assert reduced(Krum(0.2), ROWS) == pytest.approx(ROWS[best[:12]].mean(0))
    assert reduced(Krum(0.2, keep=1), ROWS) == pytest.approx(ROWS[best[0]])


def test_bulyan():
    left, chosen = list(ROWS), []
    for _ in range(16 - 2 * 3):
        chosen.append(left.pop(np.argmin(krum_scores(np.array(left), 3))))
    columns = [sorted(each, key=lambda x, each=each: abs(x - np.median(each))) for each in np.transpose(chosen)]
    assert reduced(Bulyan(0.18), ROWS) == pytest.approx([np.mean(each[: 16 - 4 * 3]) for each in columns])
    assert reduced(Bulyan(0.18), ROWS[:10]) == pytest.approx(np.median(ROWS[:10], 0))  # two faulty ones need 11


def test_the_geometric_median():
    point = np.zeros(6)
    for _ in range(8):
        point = np.average(ROWS, 0, 1 / np.linalg.norm(ROWS - point, axis=1))
    assert reduced(GeometricMedian(), ROWS) == pytest.approx(point)
    least = minimize(lambda each: np.linalg.norm(ROWS - each, axis=1).sum(), point).x
    assert reduced(GeometricMedian(iterations=60), ROWS) == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize("radius", [0.7, None])
def test_centred_clipping_goes_on_from_the_last_round(radius):
    centre, state = np.zeros(6), ReducerState()
    for rows in (ROWS, ROWS[3:] + 1):
        for _ in range(3):
            lengths = np.linalg.norm(rows - centre, axis=1, keepdims=True)
            centre = centre + ((rows - centre) * np.minimum(1, (radius or np.median(lengths)) / lengths)).mean(0)
        assert reduced(CenteredClip(radius), rows, state) == pytest.approx(centre)


@pytest.mark.parametrize("reducer", [Mean(), *ROBUST], ids=repr)
def test_nearest_neighbour_mixing_comes_before_any_reducer(reducer):
    mixed = np.array([ROWS[np.argsort(each)[:8]].mean(0) for each in cdist(ROWS, ROWS)])
    assert reduced(NearestNeighbourMixing(reducer, 0.49), ROWS) == pytest.approx(reduced(reducer, mixed))


def test_buckets_are_keyed_and_the_reducer_still_expects_every_faulty_client():
    class Recording(Mean):
        def reduce(self, uploads):
            seen.append(uploads.leading.numpy())
            return super().reduce(uploads)

    seen = []
    for key in (0, 0, 1):
        reduced(Bucketing(Recording(), 3), np.eye(16), ReducerState(key))
    assert (seen[0] > 0).sum(1).tolist() == [3] * 5 + [1] and ((seen[0] > 0).sum(0) == 1).all()
    assert seen[0].sum(1) == pytest.approx(1) and (seen[0] == seen[1]).all() and (seen[0] != seen[2]).any()
    trimmed = np.sort(seen[0] @ ROWS, 0)[2:-2].mean(0)  # an eighth of the 16 clients, not of the 6 buckets
    assert reduced(Bucketing(TrimmedMean(0.125), 3), ROWS) == pytest.approx(trimmed)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.float64, 1e10)])
def test_distances_do_not_cancel_or_suffer_from_a_huge_row(dtype, offset):
    rows = torch.tensor(ROWS + offset, dtype=dtype)
    expected = cdist(rows[2:], rows[2:], "sqeuclidean")
    rows[0], rows[1, 3] = 1e38, math.nan
    found = squared_distances(rows)
    assert found[2:, 2:].numpy() == pytest.approx(expected, rel=1e-9) and torch.equal(found, found.T)
    assert (found[0, 2:] > 1e76).all() and found[1, 2:].isinf().all()


@pytest.mark.parametrize("reducer", DEFENCES, ids=repr)
@pytest.mark.parametrize("bad", [1e15, 3e38, -math.inf, math.nan])
def test_huge_and_non_finite_uploads_do_no_harm(reducer, bad):
    rows = np.random.default_rng(0).normal(1, 0.1, (16, 6)).astype(np.float32)
    rows[0], rows[5], rows[9, 2] = bad, bad, bad
    assert abs(reduced(reducer, rows) - 1).max() < 0.5


@pytest.mark.parametrize("reducer", [*DEFENCES, Krum(keep=9), Bucketing(Krum()), Bucketing(Bulyan())], ids=repr)
def test_any_number_of_uploads_will_do(reducer):
    for count in range(1, 8):
        assert reduced(reducer, np.full((count, 3), 0.25)) == pytest.approx(0.25)
        assert np.isfinite(reduced(reducer, ROWS[:count])).all()


def test_other_uploads_follow_the_updates_weights():
    uploads = {"update": torch.tensor([[1.0], [2], [8]]), "buffers": torch.tensor([[3.0], [3], [12]])}
    found = CenteredClip(2.0, 1).reduce(Uploads(uploads, 3, ReducerState()))  # the factors are 1, 1 and 1/4
    assert (found["update"].item(), found["buffers"].item()) == pytest.approx((5 / 3, 9 / 2.25))


DATA = clients_of([9, 5, 12, 4, 7, 11, 6, 8])


@pytest.mark.parametrize("more", ["model.norm=batch faults.kind=backdoor", "algo=fedproto faults.kind=alie faults.z=1"])
def test_the_centre_and_the_buckets_resume(more, tmp_path):
    defence = "aggregator=centered_clip aggregator.iterations=1 mixing=bucketing"
    overrides = f"{EXACT} model.hidden=[4] shift=noise faults.fraction=0.25 {defence} {more}".split()
    for name, rounds in (("whole", 3), ("resumed", 1)):
        run(*overrides, f"rounds={rounds}", data=DATA, folder=tmp_path / name, quiet=True)
    run(f"resume={tmp_path / 'resumed'}", "rounds=3", data=DATA, quiet=True)
    assert metrics_of(tmp_path / "resumed") == metrics_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("aggregator=bulyan aggregator.fraction=0.2", "Bulyan needs at least 11 clients"),
        ("aggregator=krum mixing=bucketing", "Krum needs at least 7 buckets .* 8 clients in 4 buckets"),
        ("mixing=bucketing mixing.size=8", "in one bucket"),
        ("mixing=nnm clients_per_round=2", "no neighbour"),
        ("mixing=nnm algo=scaffold", "mixing=none"),
        ("mixing=bucketing privacy=central", "mixing=none"),
        ("mixing=nnm algo=centralized", "has no server"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides, data=DATA)
