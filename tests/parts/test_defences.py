"""The robust aggregators and the mixing rules, against transcriptions in NumPy and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from fl_experiments import InputError, run
from fl_experiments.parts.aggregation import Mean, ReducerState, Uploads
from fl_experiments.parts.robustness.geometry import cosines, distances_to, squared_distances
from fl_experiments.parts.robustness.reducers import Median
from fl_experiments.parts.robustness.selection import RunningScores, chosen_by_bulyan
from tests.built_in import Bucketing, Bulyan, CenteredClip, GeometricMedian, Krum, NearestNeighbourMixing, TrimmedMean
from tests.helpers import EXACT, assert_same_model, clients_of, metrics_of, trained, trainer

TIE_TOLERANCE = Krum().tie_tolerance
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
    left = list(ROWS)
    chosen = []
    for _ in range(16 - 2 * 3):
        chosen.append(left.pop(np.argmin(krum_scores(np.array(left), 3))))
    columns = [sorted(each, key=lambda x, each=each: abs(x - np.median(each))) for each in np.transpose(chosen)]
    assert reduced(Bulyan(0.18), ROWS) == pytest.approx([np.mean(each[: 16 - 4 * 3]) for each in columns])
    assert reduced(Bulyan(0.18), ROWS[:10]) == pytest.approx(np.median(ROWS[:10], 0))  # two faulty ones need 11


def chosen_one_by_one(distances, faulty):
    """Bulyan's choice from whole numbers, in which a tie is exact and goes to the earlier row."""
    left = list(range(len(distances)))
    while len(left) > 2 * faulty:
        neighbours = max(len(left) - faulty - 2, 1)
        scores = [sum(sorted(distances[row][other] for other in left)[1 : neighbours + 1]) for row in left]
        left.pop(scores.index(min(scores)))
    return sorted(set(range(len(distances))) - set(left))


@pytest.mark.parametrize("faulty", [0, 1, 2, 9])
@pytest.mark.parametrize("spread", [2, 100])
def test_bulyan_chooses_as_it_would_in_whole_numbers(faulty, spread):
    points = np.random.default_rng(faulty).integers(spread, size=(40, 2))
    exact = ((points[:, None] - points) ** 2).sum(2)
    found = chosen_by_bulyan(torch.from_numpy(exact / 7), faulty, torch.tensor(1.0), TIE_TOLERANCE)
    assert sorted(found) == chosen_one_by_one(exact.tolist(), faulty)


@pytest.mark.parametrize("huge", [1e30, math.inf])
def test_a_huge_distance_leaves_no_trace_in_the_running_scores(huge):
    distances = cdist(ROWS, ROWS, "sqeuclidean")
    distances[:5, 5:] = distances[5:, :5] = huge  # five are too many for the scores to leave out
    running = RunningScores(distances, 2)
    for leaving in range(9):
        running.remove(leaving)
    assert running.scores[9:] == pytest.approx(krum_scores(ROWS[9:], 2), rel=1e-12)


def test_bulyan_takes_the_lower_of_two_values_that_are_equally_near_the_median():
    # Krum leaves out the last two. Of the eight others, six count. Rounding puts the median of the first column nearer
    # to its upper value, and that of the second nearer to its lower one.
    rows = np.array([[0.1, 0.1]] * 4 + [[0.2, 0.7]] * 4 + [[9, 9], [-9, -9]])
    assert reduced(Bulyan(), rows) == pytest.approx([(4 * 0.1 + 2 * 0.2) / 6, (4 * 0.1 + 2 * 0.7) / 6])


CHOOSING = [Krum(), Krum(keep=1), Bulyan(), NearestNeighbourMixing(Median()), NearestNeighbourMixing(Bulyan())]


@pytest.mark.parametrize("reducer", CHOOSING, ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_decides_no_tie(reducer, dtype):
    rng = np.random.default_rng(0)
    for _ in range(10):
        rows = (rng.integers(1, 4, (10, 3)) / 10).astype(dtype)  # on a grid, many distances are equal
        rounded = np.nextafter(rows, rng.choice([0, 1], rows.shape).astype(dtype))
        assert reduced(reducer, rounded) == pytest.approx(reduced(reducer, rows), abs=1e-6)


def test_the_engines_agree_under_bulyan_with_mixing():
    assert_same_model(*(trained(f"aggregator=bulyan mixing=nnm engine={name}", 3) for name in ("loop", "stacked")))


def test_the_geometric_median():
    point = np.zeros(6)
    for _ in range(8):
        point = np.average(ROWS, 0, 1 / np.linalg.norm(ROWS - point, axis=1))
    assert reduced(GeometricMedian(), ROWS) == pytest.approx(point)
    least = minimize(lambda each: np.linalg.norm(ROWS - each, axis=1).sum(), point).x
    assert reduced(GeometricMedian(iterations=60), ROWS) == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize("radius", [0.7, None])
def test_centred_clipping_goes_on_from_the_last_round(radius):
    centre = np.zeros(6)
    state = ReducerState()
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
    assert (seen[0] > 0).sum(1).tolist() == [3] * 5 + [1]
    assert ((seen[0] > 0).sum(0) == 1).all()
    assert seen[0].sum(1) == pytest.approx(1)
    assert (seen[0] == seen[1]).all()
    assert (seen[0] != seen[2]).any()
    trimmed = np.sort(seen[0] @ ROWS, 0)[2:-2].mean(0)  # an eighth of the 16 clients, not of the 6 buckets
    assert reduced(Bucketing(TrimmedMean(0.125), 3), ROWS) == pytest.approx(trimmed)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.float64, 1e10)])
def test_distances_do_not_cancel_or_suffer_from_a_huge_row(dtype, offset):
    rows = torch.tensor(ROWS + offset, dtype=dtype)
    expected = cdist(rows[2:], rows[2:], "sqeuclidean")
    rows[0] = 1e38
    rows[1, 3] = math.nan
    found = squared_distances(rows)
    assert found[2:, 2:].numpy() == pytest.approx(expected, rel=1e-9)
    assert torch.equal(found, found.T)
    assert (found[0, 2:] > 1e76).all()
    assert found[1, 2:].isinf().all()


def test_uploads_that_take_several_pieces_give_scipys_distances():
    rows = np.random.default_rng(0).normal(size=(16, 20_000))  # two pieces and a part of a third
    tensor = torch.from_numpy(rows)
    assert squared_distances(tensor).numpy() == pytest.approx(cdist(rows, rows, "sqeuclidean"))
    assert cosines(tensor).numpy() == pytest.approx(1 - cdist(rows, rows, "cosine"))
    expected = cdist(rows[:1], rows)[0]
    tensor[3, -1] = math.nan
    expected[3] = math.inf
    assert distances_to(tensor[0], tensor).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("reducer", DEFENCES, ids=repr)
@pytest.mark.parametrize("bad", [1e15, 3e38, -math.inf, math.nan])
def test_huge_and_non_finite_uploads_do_no_harm(reducer, bad):
    rows = np.random.default_rng(0).normal(1, 0.1, (16, 6)).astype(np.float32)
    rows[0] = bad
    rows[5] = bad
    rows[9, 2] = bad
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
