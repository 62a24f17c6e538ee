import json

import h5py
import numpy as np
import pytest
from PIL import Image

from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import leaf
from tests.data.sources.helpers import encoded, whole, write
from tests.helpers import real_data

X = {"007": [[1, 200], [3, 4]], "7": [[5, 6]], "idle": []}
Y = {"007": [0.0, 2.0], "7": [2.0], "idle": []}
TOGETHER = {user: {"x": X[user], "y": Y[user]} for user in X}
LAYOUTS = {
    "together": {"user_data": TOGETHER},
    "labels apart": {"user_data": {user: {"x": x} for user, x in X.items()}, "user_data_label": Y},
    "bare lists": {"user_data": X, "user_data_label": Y},
    "labels under x": {"user_data": X, "user_data_label": {user: {"x": y} for user, y in Y.items()}},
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
    path = real_data("fedprox_synthetic/synthetic_1_1_test.json")
    dataset, content = leaf(path), json.loads(path.read_text())
    assert np.bincount(dataset.client).tolist() == content["num_samples"]
    assert encoded(dataset)[0]["x"][0].tolist() == pytest.approx(content["user_data"]["f_00000"]["x"][0])


def texts_of(dataset):
    batch, spec = encoded(dataset)
    tokens = ["", "?", "", "", *spec.encoding["tokens"][4:]]
    return ["".join(tokens[token] for token in row) for row in batch["x"].tolist()]


def test_sent140s_text_is_its_fifth_field(tmp_path):
    rows = [["14", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", "u", text, "training"] for text in ("so sad", "yay")]
    path = save(tmp_path / "t.json", {"user_data": {"u": {"x": rows, "y": [0, 1]}}})
    assert (texts_of(leaf(path)), texts_of(leaf(path, input="4"))) == (["so sad", "yay"], ["u", "u"])
    batch, spec = encoded(leaf(path, input="4"))
    assert whole(read_unseen(path, spec))["x"].equal(batch["x"])


def test_reddits_words_are_joined_and_its_facts_are_no_labels(tmp_path, caplog):
    x = [[["<BOS>", "a", "b"], ["c", "<EOS>", "<PAD>"]], [["<BOS>", "7", "<EOS>"]]]
    y = [{"target_tokens": rows, "subreddit": name} for rows, name in zip(x, "pq", strict=True)]
    path = save(tmp_path / "t.json", {"user_data": {"u": {"x": x, "y": y}}})
    assert (texts_of(leaf(path)), encoded(leaf(path))[1].target) == (["a b c", "7"], "tokens")
    assert "'y.subreddit'" in caplog.text
    assert leaf(path, label="subreddit").classes.tolist() == [0, 1]


def test_celebas_file_names_are_opened(tmp_path):
    for folder in ("train", "raw/img_align_celeba"):
        (tmp_path / folder).mkdir(parents=True)
    save(tmp_path / "train/all.json", {"user_data": {"u": {"x": ["1.png", "2.png"], "y": [0, 1]}}})
    with pytest.raises(InputError, match=r"'1\.png' names an image file.*data\.image_dir"):
        leaf(tmp_path / "train")
    for name, shade in (("1.png", 0), ("2.png", 255)):
        Image.new("L", (1, 1), shade).save(tmp_path / "raw/img_align_celeba" / name)
    for path in (tmp_path, tmp_path / "train", tmp_path / "train/all.json"):
        assert encoded(leaf(path))[0]["x"].flatten().tolist() == [0, 1]


@pytest.mark.parametrize("shape", [None, [3, 6, 5], [6, 5, 3]])
def test_tffs_pictures_have_their_channels_moved(tmp_path, caplog, shape):
    pixels = np.random.default_rng(0).integers(256, size=(2, 6, 5, 3), dtype=np.uint8)
    with h5py.File(path := tmp_path / "t.h5", "w") as file:
        file["examples/a/image"], file["examples/a/label"], file["examples/a/coarse_label"] = pixels, [0, 1], [1, 0]
    batch, spec = encoded(leaf(path, shape=shape))
    assert batch["x"].numpy() == pytest.approx(pixels.transpose(0, 3, 1, 2) / 255)
    assert whole(read_unseen(path, spec))["x"].equal(batch["x"])
    assert "'coarse_label'" in caplog.text and leaf(path, label="coarse_label").classes.tolist() == [1, 0]
    with pytest.raises(InputError, match="would mix their pixels"):
        leaf(path, shape=[3, 5, 6])


def test_a_folder_with_test_files_does_not_train_on_them(tmp_path):
    for name in ("all_data_niid_0_train_9.json", "all_data_niid_0_test_9.json"):
        save(tmp_path / name, LAYOUTS["together"])
    assert leaf(tmp_path).is_test.tolist() == [False] * 3 + [True] * 3
