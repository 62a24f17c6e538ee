import numpy as np
import pytest
import torch

from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import sequences
from tests.data.sources.helpers import encoded, whole, write
from tests.helpers import real_data

STEPS = "who,trial,x,state,kind\nb,1,1,up,p\na,1,10,up,q\nb,1,3,down,p\nb,2,5,up,q\nb,1,2,down,p\n"


def load(tmp_path, **options):
    return sequences(write(tmp_path / "t.csv", STEPS), sequence="trial", client="who", columns=["x"], **options)


def test_steps_are_grouped_by_client_and_sequence_in_the_order_of_the_file(tmp_path):
    dataset = load(tmp_path, label="state", scale="none")
    batch, spec = encoded(dataset)
    assert batch["x"][..., 0].tolist() == [[1, 3, 2], [10, 0, 0], [5, 0, 0]]
    assert (spec.labels_per_step, batch["y"].tolist()) == (True, [[1, 0, 0], [1, 0, 0], [1, 0, 0]])
    assert (dataset.classes.tolist(), dataset.client.tolist()) == ([0, 1, 1], [1, 0, 1])
    assert torch.equal(whole(read_unseen(tmp_path / "t.csv", spec))["x"], batch["x"])


@pytest.mark.parametrize(
    ("options", "y"), [({"label": "kind"}, [0, 1, 1]), ({"label": "state", "per_step": False}, [0, 1, 1])]
)
def test_labels_per_sequence_and_scaling_by_training_sequences(tmp_path, options, y):
    batch, spec = encoded(load(tmp_path, **options), train=[1, 2])
    assert (spec.labels_per_step, batch["y"].tolist()) == (False, y)
    assert batch["x"][1:, 0, 0].tolist() == [1, -1]


@pytest.mark.parametrize("lazy", [False, True])
def test_clips_are_cut_to_their_length(tmp_path, lazy):
    arrays = {"x": np.full((2, 3, 5, 6, 3), 51, np.uint8), "y": [[1, 0, 0], [1, -1, -1]], "length": [3, 1]}
    np.savez(tmp_path / "clips.npz", **arrays)
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    dataset = sequences(tmp_path if lazy else tmp_path / "clips.npz")
    rows, spec = dataset.encode(np.arange(2), np.zeros(2, np.int64))
    batch = rows.take(np.array([1, 0, 1]))
    assert (rows.lazy, spec.shape, spec.labels_per_step, dataset.classes.tolist()) == (lazy, (3, 5, 6), True, [0, 1])
    assert batch["x"].mean((2, 3, 4)).numpy() == pytest.approx(np.array([[0.2, 0, 0], [0.2] * 3, [0.2, 0, 0]]))
    assert (batch["y"].tolist(), batch["length"].tolist()) == ([[1, 0, 0]] * 3, [1, 3, 1])
    assert rows.take(np.array([1]))["x"].shape == (1, 1, 3, 5, 6)
    assert torch.equal(whole(read_unseen(tmp_path / "clips.npz", spec))["x"], whole(rows)["x"])


def test_axes_can_be_permuted_and_test_clips_may_be_longer(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(6.0).reshape(2, 1, 3), y=[0, 1])
    np.savez(tmp_path / "b.npz", x=np.ones((1, 1, 4)), y=[1])
    batch, _ = encoded(sequences(tmp_path / "a.npz", tmp_path / "b.npz", axes=[0, 2, 1]))
    assert batch["x"][..., 0].tolist() == [[0, 1, 2, 0], [3, 4, 5, 0], [1, 1, 1, 1]]


def test_an_empty_sequence_is_refused(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.ones((2, 3, 1)), y=[0, 1], length=[3, 0])
    with pytest.raises(InputError, match="row 2: the length is 0"):
        sequences(tmp_path / "t.npz")


def test_activity():
    dataset = sequences(real_data("activity.csv"), sequence="trial", label="activity", drop=["seconds"])
    batch, spec = encoded(dataset)
    assert (dataset.size, spec.shape, spec.outputs, spec.labels_per_step) == (87, (7,), 4, True)
    assert (batch["length"].sum(), batch["length"].min(), batch["length"].max()) == (75_128, 7, 4_638)
