import json

import h5py
import numpy as np
import pytest

from fl_experiments.data.sources.leaf import leaf
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.data.sources.helpers import encoded, real, whole, write

X = {"007": [[1, 200], [3, 4]], "7": [[5, 6]], "idle": []}
Y = {"007": [0.0, 2.0], "7": [2.0], "idle": []}
TOGETHER = {user: {"x": X[user], "y": Y[user]} for user in X}
LAYOUTS = {
    "together": {"user_data": TOGETHER},
    "labels apart": {"user_data": {user: {"x": x} for user, x in X.items()}, "user_data_label": Y},
    "bare lists": {"user_data": X, "user_data_label": Y},
}


def save(path, content):
    return write(path, json.dumps({"users": list(content["user_data"]), "num_samples": [9, 9, 9]} | content))


@pytest.mark.parametrize("layout", [*LAYOUTS, "folder", "hdf5"])
def test_every_layout_gives_the_same_unscaled_rows(tmp_path, layout):
    if layout == "folder":
        path = tmp_path
        for number, user in enumerate(X):
            save(path / f"{number}.json", {"user_data": {user: TOGETHER[user]}})
    elif layout == "hdf5":
        with h5py.File(path := tmp_path / "t.hdf5", "w") as file:
            file["users"] = [user.encode() for user in X]
            for user in X:
                file[f"user_data/{user}/x"], file[f"user_data_label/{user}"] = X[user], Y[user]
    else:
        path = save(tmp_path / "t.json", LAYOUTS[layout])
    dataset = leaf(path)
    rows, spec = dataset.encode(np.arange(3), dataset.client)
    batch = rows.take(np.array([2, 1, 0, 2]))
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[5, 6], [3, 4], [1, 200], [5, 6]], [2, 2, 0, 2])
    assert (dataset.client_names, dataset.client.tolist()) == (("007", "7"), [0, 0, 1])
    assert (spec.outputs, rows.lazy) == (3, layout == "hdf5")
    assert whole(read_unseen(path, spec))["x"].tolist() == [[1, 200], [3, 4], [5, 6]]


def test_test_users_are_the_same_clients(tmp_path):
    train = save(tmp_path / "a.json", LAYOUTS["together"])
    test = save(tmp_path / "b.json", {"user_data": {"new": {"x": [[0, 0]], "y": [3]}, "7": TOGETHER["7"]}})
    with pytest.raises(InputError, match=r"b\.json, row 1: the label '3' is outside"):
        leaf(train, test)
    dataset = leaf(train, test, classes=4, shape=[1, 1, 2])
    assert (dataset.client[3:].tolist(), encoded(dataset)[0]["x"].shape) == ([-1, 1], (5, 1, 1, 2))


def test_texts_with_the_next_character_as_label(tmp_path):
    path = save(tmp_path / "t.json", {"user_data": {"u": {"x": ["aab", "ab"], "y": [" ", "?"]}}})
    batch, spec = encoded(leaf(path))
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[2, 4, 4, 5, 3], [2, 4, 5, 3, 0]], [0, 1])
    assert whole(read_unseen(path, spec))["x"].tolist() == batch["x"].tolist()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"x": [[1, 2], [3]], "y": [0, 1]}, "rows of one shape"),
        ({"x": [[1, 2]], "y": [0, 1]}, "x has 1, y has 2"),
        ({"x": [[1, 2], [None, 3]], "y": [0, 1]}, "row 2: x holds nan"),
        ({"x": [[1, "n/a"]], "y": [0]}, "n/a"),
        ({"x": [[1, 2, 3]], "y": [0]}, "shape"),
        ({"x": [[1, 2]]}, "no labels"),
    ],
)
def test_a_fault_names_its_user(tmp_path, entry, message):
    with pytest.raises(InputError, match=rf"t\.json, user 'bad'.*{message}"):
        leaf(save(tmp_path / "t.json", {"user_data": TOGETHER | {"bad": entry}}))


def test_the_files_of_the_fedprox_authors():
    path = real() / "fedprox_synthetic/synthetic_1_1_test.json"
    dataset, content = leaf(path), json.loads(path.read_text())
    assert np.bincount(dataset.client).tolist() == content["num_samples"]
    assert encoded(dataset)[0]["x"][0].tolist() == pytest.approx(content["user_data"]["f_00000"]["x"][0])
