import numpy as np
import pytest
import torch

from fl_experiments.data.tensors import from_tensors
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import arrays
from tests.data.sources.helpers import encoded, whole, write

X = torch.arange(6, dtype=torch.float64).reshape(3, 2)


@pytest.mark.parametrize(
    ("y", "task", "target", "outputs", "expected"),
    [
        ([0, 3, 3], None, "class", 4, [0, 3, 3]),
        ([1, -1, 1], None, "class", 2, [1, 0, 1]),
        (["b", "a", "b"], None, "class", 2, [1, 0, 1]),
        ([[0, 1], [1, 0], [0, 1]], "class", "class", 2, [1, 0, 1]),
        ([0.0, 1.0, 2.0], None, "class", 3, [0, 1, 2]),
        ([0.0, 1.0, 2.0], "regression", "regression", 1, [[0], [1], [2]]),
        ([[0.0, 1], [1, 1], [0, 0]], None, "multilabel", 2, [[0, 1], [1, 1], [0, 0]]),
    ],
)
def test_from_tensors_infers_the_target(y, task, target, outputs, expected):
    batch, spec = encoded(from_tensors(X, y, task=task))
    assert (spec.target, spec.outputs, batch["y"].tolist(), batch["x"].dtype) == (target, outputs, expected, X.dtype)


def test_from_tensors_joins_test_rows_to_their_clients():
    dataset = from_tensors(X, [0, 1, 0], client=[10, 2, 10], test=(X[:2], [1, 1], [10, 5]))
    assert (dataset.client_names, dataset.client.tolist()) == (("2", "10"), [1, 0, 1, 1, -1])
    assert dataset.is_test.tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [0, 1]}, "x has 3, y has 2"),
        ({"y": [1, 1, 1]}, "two classes"),
        ({"x": 1 / (X - 3)}, "row 2: x holds inf"),
        ({"y": [0, 1, 10**9]}, "set task=class"),
        ({"y": [0, 1, 10**9], "task": "class"}, "classes are over the limit"),
        ({"test": (X, [0, 1, 2])}, "row 3: the label '2' is outside"),
        ({"test": (X[:, :1], [0, 1, 0])}, "shape"),
        ({"test": (X,)}, r"test= must be a tuple \(x, y\) or"),
        ({"client": [*"aab"], "val": (X, [0, 1, 0], [*"aab"], [1, 2, 3])}, "val= must be a tuple"),
        ({"test": (X, [0, 1, 0], [*"aab"])}, "names clients, but the training rows have none"),
    ],
)
def test_from_tensors_refuses(options, message):
    with pytest.raises(InputError, match=message):
        from_tensors(**{"x": X, "y": [0, 1, 0]} | options)


def test_an_npz_of_byte_images_with_its_own_test_rows(tmp_path):
    pixels = np.full((2, 5, 6), 255, np.uint8)
    np.savez(path := tmp_path / "t.npz", x_train=pixels, y_train=[0.0, 1.0], x_test=pixels[:1] // 5, y_test=[1.0])
    dataset = arrays(path, mirror=True)
    batch, spec = encoded(dataset)
    assert (spec.shape, spec.target, spec.mirror, dataset.is_test.sum()) == ((1, 5, 6), "class", True, 1)
    assert batch["x"][:, 0, 0, 0].tolist() == pytest.approx([1, 1, 0.2])
    assert torch.equal(whole(read_unseen(path, spec))["x"], batch["x"][2:])


def test_a_folder_is_mapped_and_equals_the_npz(tmp_path):
    content = {"x": X.numpy(), "y": [0, 1, 0], "client": ["007", "7", "7"]}
    np.savez(tmp_path / "t.npz", **content)
    for name, array in content.items():
        np.save(tmp_path / f"{name}.npy", array)
    dataset = arrays(tmp_path)
    rows, _ = dataset.encode(np.arange(3), dataset.client)
    assert rows.lazy
    assert rows.take(np.array([2, 0, 2]))["x"].tolist() == [[4, 5], [0, 1], [4, 5]]
    assert (dataset.client_names, dataset.fingerprint) == (("007", "7"), arrays(tmp_path / "t.npz").fingerprint)


def test_pickled_and_truncated_arrays_are_refused(tmp_path):
    np.savez(path := tmp_path / "t.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(InputError, match=r"t\.npz cannot be read.*Object arrays"):
        arrays(path)
    with pytest.raises(InputError, match="cut short"):
        arrays(write(path, path.read_bytes()[:100]))


@pytest.mark.parametrize("marked", ["x_test", "x_val_d_aosta"])
def test_names_of_arrays_that_mark_a_split_refuse_marks_false(tmp_path, marked):
    for name in ("x_rome", marked):
        np.save(tmp_path / f"{name}.npy", X)
        np.save(tmp_path / f"{name.replace('x', 'y')}.npy", [0, 1, 0])
    with pytest.raises(InputError, match=rf"data\.marks=false does not apply.*{marked}.*data\.marks=true"):
        arrays(tmp_path, marks=False)
    dataset = arrays(tmp_path, marks=True)
    assert (dataset.is_test if marked == "x_test" else dataset.is_val).sum() == 3


def test_marks_false_is_refused_for_an_npz_only_if_its_names_hold_rows_out(tmp_path):
    np.savez(path := tmp_path / "t.npz", x_train=X, y_train=[0, 1, 0], x_test=X, y_test=[0, 1, 0])
    with pytest.raises(InputError, match=r"data\.marks=false does not apply.*'x_test'"):
        arrays(path, marks=False)
    np.savez(path, x_train=X, y_train=[0, 1, 0])
    assert arrays(path, marks=False).size == 3


def test_folders_of_arrays_mark_nothing_if_the_user_says_so(tmp_path):
    for name in ("test", "train", "val_d_aosta"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", X)
        np.save(tmp_path / name / "y.npy", [0, 1, 0])
    dataset = arrays(tmp_path, marks=False)
    assert (dataset.size, dataset.client_names, dataset.is_test) == (9, ("test", "train", "val_d_aosta"), None)


def test_masks_refuse_the_key_that_mirrors_only_labelled_images(tmp_path):
    np.savez(path := tmp_path / "t.npz", x=np.zeros((2, 1, 2, 2)), y=[[[0, 1], [1, 0]]] * 2)
    with pytest.raises(InputError, match=r"data\.mirror has no effect.*augment\.mirror"):
        arrays(path, task="segmentation", mirror=True)
    assert encoded(arrays(path, task="segmentation"))[1].outputs == 2


@pytest.mark.parametrize(("label_map", "classes"), [(None, 3), ({2: 1}, 2)])
def test_the_number_of_classes_must_agree_with_one_hot_labels(tmp_path, label_map, classes):
    np.savez(path := tmp_path / "t.npz", x=X, y=np.eye(3))
    for wrong in (5 - classes, 5):
        with pytest.raises(InputError, match=rf"data\.classes={wrong}, but the one-hot.* give {classes} classes"):
            arrays(path, classes=wrong, label_map=label_map)
    assert encoded(arrays(path, classes=classes, label_map=label_map))[1].outputs == classes
