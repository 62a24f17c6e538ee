"""Arrays as other projects name and store them."""

import os

import h5py
import numpy as np
import pytest
from scipy import io, sparse

from fl_experiments.data.sources.arrays import read_new_arrays
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import arrays
from tests.data.sources.helpers import encoded, whole

X, Y = np.arange(12.0).reshape(4, 3), np.array([0, 1, 1, 0])


def values(dataset):
    batch, _ = encoded(dataset)
    return batch["x"].tolist(), batch["y"].tolist()


def test_medmnists_names_give_all_three_splits(tmp_path):
    content = {}
    for split, shade in (("train", 255), ("val", 51), ("test", 0)):
        content[f"{split}_images"] = np.full((2, 5, 5, 3), (shade, 0, 0), np.uint8)
        content[f"{split}_labels"] = np.array([[0], [1]], np.uint8)
    np.savez(path := tmp_path / "t.npz", **content)
    batch, spec = encoded(dataset := arrays(path))
    assert batch["x"][::2].mean((2, 3)).numpy() == pytest.approx(np.array([[1, 0, 0], [0.2, 0, 0], [0, 0, 0]]))
    assert ((dataset.is_val + 2 * dataset.is_test).tolist(), spec.outputs) == ([0, 0, 1, 1, 2, 2], 2)
    assert whole(read_unseen(path, spec))["x"].equal(batch["x"][4:])


def test_every_array_is_used_or_named_and_the_advice_works(tmp_path, caplog):
    np.savez(path := tmp_path / "t.npz", x=X, y=Y, x_val=X[:1], y_val=Y[:1], site=list("aabb"), x_mean=X.mean(0))
    assert arrays(path, val_path="").size == 4
    assert "(4): 'x_val', 'y_val', 'site', 'x_mean'" in caplog.text
    dataset = arrays(path, client="site")
    assert (dataset.is_val.sum(), dataset.client.tolist()) == (1, [0, 0, 1, 1, -1])


def test_clients_and_groups_go_with_x_train(tmp_path):
    np.savez(
        path := tmp_path / "t.npz", x_train=X, y_train=Y, x_test=X[:1], y_test=Y[:1], client=[*"aabb"], p=[7, 8, 7, 9]
    )
    dataset = arrays(path, group="p")
    assert (dataset.client.tolist(), dataset.group.tolist()) == ([0, 0, 1, 1, -1], [0, 1, 0, 2, 3])


def test_idx_files_of_any_name(tmp_path):
    pixels = np.arange(4 * 25, dtype=np.uint8).reshape(4, 5, 5)
    for split, rows in (("train", slice(3)), ("t10k", slice(3, 4))):
        for kind, array in (("images", pixels[rows]), ("labels", np.uint8([0, 1, 1, 0])[rows])):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"mine-{split}-{kind}-idx{array.ndim}-ubyte").write_bytes(head + array.tobytes())
    batch, _ = encoded(dataset := arrays(tmp_path))
    assert batch["x"][:, 0].numpy() == pytest.approx(pixels / 255) and dataset.is_test.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("as_cells", [False, True])
def test_texts_of_matlab_7_3_are_texts(tmp_path, as_cells):
    def codes(words):
        return np.array([[*map(ord, word.ljust(max(map(len, words))))] for word in words], np.uint16).T

    words = ["ill", "well", "well", "ill"]
    path = tmp_path / "t.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["x"] = X.T
        for number, word in enumerate(words):
            file.create_dataset(f"#refs#/{number}", data=codes([word])).attrs["MATLAB_class"] = np.bytes_("char")
        cells = np.array([[file[f"#refs#/{number}"].ref for number in range(4)]], h5py.ref_dtype)
        y = file.create_dataset("y", data=cells if as_cells else codes(words))
        y.attrs["MATLAB_class"] = np.bytes_("cell" if as_cells else "char")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    batch, spec = encoded(arrays(path))
    assert (spec.names, batch["y"].tolist()) == (("ill", "well"), [0, 1, 1, 0])


def test_regression_targets_are_standardised_by_the_training_rows(tmp_path):
    np.savez(path := tmp_path / "t.npz", x=X, y=[100.5, 300.5, 900.5, 0.5])
    batch, spec = encoded(arrays(path), train=[0, 1])
    assert (batch["y"].ravel().tolist(), spec.target_shift, spec.target_scale) == ([-1, 1, 7, -2], (200.5,), (100,))
    assert encoded(arrays(path, scale_targets=False))[0]["y"][0] == 100.5


def test_arrays_of_any_name_and_an_array_of_splits(tmp_path):
    np.savez(path := tmp_path / "t.npz", genes=X, tumour=Y, split=["train", "train", "test", "train"])
    with pytest.raises(InputError, match=r"no array 'x'.*'genes'.*data\.input"):
        arrays(path)
    dataset = arrays(path, input="genes", label="tumour")
    assert (values(dataset)[0], dataset.is_test.sum()) == (X[[0, 1, 3, 2]].tolist(), 1)


@pytest.mark.parametrize("marks", [{"is_test": [0, 0, 1, 0]}, {"train_mask": [1, 1, 0, 1]}, {"test_idx": [2]}])
def test_flags_and_indices_keep_test_rows_out_of_training(tmp_path, marks):
    np.savez(path := tmp_path / "t.npz", x=X, y=Y, **marks)
    assert (values(arrays(path))[0], arrays(path).is_test.sum()) == (X[[0, 1, 3, 2]].tolist(), 1)


def test_test_arrays_alone_do_not_train(tmp_path):
    np.savez(path := tmp_path / "t.npz", x_test=X, y_test=Y)
    with pytest.raises(InputError, match="for testing or validation only"):
        arrays(path)


@pytest.mark.parametrize("form", ["plain", "pickled", "npy"])
def test_a_file_for_each_client(tmp_path, form):
    for split, client, rows in (("train", 0, [0, 1]), ("train", 1, [2]), ("test", 1, [3])):
        (folder := tmp_path / split).mkdir(exist_ok=True)
        content = {"x": X[rows], "y": Y[rows]}
        if form == "npy":
            for name, array in content.items():
                np.save(folder / f"{name}_{client}.npy", array)
        else:
            np.savez(folder / f"{client}.npz", **(content if form == "plain" else {"data": content}))
    for dataset in (arrays(tmp_path), arrays(tmp_path / "train", tmp_path / "test")):
        assert values(dataset) == (X.tolist(), Y.tolist())
        assert (dataset.client.tolist(), dataset.is_test.tolist()) == ([0, 0, 1, 1], [False] * 3 + [True])


def test_a_pickle_runs_no_code(tmp_path):
    class Asks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.savez(path := tmp_path / "t.npz", data={"x": Asks()})
    with pytest.raises(InputError, match="may not run code"):
        arrays(path)
    assert not (tmp_path / "made").exists()


def test_text_files_of_inputs_labels_and_subjects(tmp_path, caplog):
    for split, subjects in (("train", [1, 1, 30, 30]), ("test", [2] * 4)):
        (tmp_path / split / "signals").mkdir(parents=True)
        for name, array in {"X": X, "y": Y + 1, "subject": subjects, "signals/acc_x": X}.items():
            np.savetxt(tmp_path / split / f"{name}_{split}.txt", array, fmt="%16.7e" if name == "X" else "%d")
    (tmp_path / "activity_labels.txt").write_text("1 WALKING\n2 SITTING\n")
    dataset = arrays(tmp_path)
    assert values(dataset) == (X.tolist() * 2, Y.tolist() * 2)
    assert (dataset.client_names, dataset.unknown_client.sum()) == (("1", "30"), 4)
    assert "not used (3)" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        {"X": X, "Y": Y + 1.0},
        {"fea": sparse.csc_matrix(X), "gnd": Y[:, None] + 1},
        {"data": {"features": X.T, "labels": np.array(["no", "yes"], object)[Y]}},
        {"Xtrain": X[:2], "ytrain": Y[:2], "Xtest": X[2:], "ytest": Y[2:]},
        {"X": X.T, "Y": np.eye(2)[Y].T},
    ],
)
def test_matlab_files(tmp_path, content):
    io.savemat(path := tmp_path / "t.mat", content)
    assert values(arrays(path)) == (X.tolist(), Y.tolist())


def test_a_matlab_file_whose_first_axis_is_as_long_as_its_labels(tmp_path):
    x = np.arange(21.0).reshape(7, 3)
    y = np.arange(7) % 2
    path = tmp_path / "t.mat"
    io.savemat(path, {"X": x[:3].T, "Y": y[:3]})
    with pytest.raises(InputError, match=r"For the last, set data\.axes=\[1,0\]"):
        arrays(path)
    assert values(arrays(path, axes=[1, 0]))[0] == x[:3].tolist()
    assert values(arrays(path, axes=[0, 1]))[0] == x[:3].T.tolist()

    io.savemat(path, {"Xtrain": x[:4].T, "ytrain": y[:4], "Xtest": x[4:].T, "ytest": y[4:]})
    dataset = arrays(path)
    assert values(dataset) == (x.tolist(), y.tolist())
    io.savemat(path, {"X": x[4:].T})
    new = read_new_arrays(path, dataset.encode(np.arange(4), np.zeros(7, int))[1])
    assert new.take(np.arange(3))["x"].tolist() == x[4:].tolist()


def test_hdf5_and_matlabs_own_hdf5(tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["train/x"], file["train/y"], file["test/x"], file["test/y"] = X[:3], Y[:3], X[3:], Y[3:]
    with h5py.File(tmp_path / "t.mat", "w", userblock_size=512) as file:
        file["X"], file["Y"] = X.T, Y[None]
    with (tmp_path / "t.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    for name in ("t.h5", "t.mat"):
        assert values(arrays(tmp_path / name)) == (X.tolist(), Y.tolist())


def test_rows_that_the_training_indices_leave_out_do_not_train(tmp_path, caplog):
    np.savez(path := tmp_path / "t.npz", x=X, y=Y, train_idx=[0, 1], val_idx=[3])
    assert (values(arrays(path))[0], arrays(path).is_test.tolist()) == (X[[0, 1, 3, 2]].tolist(), [0, 0, 0, 1])
    np.savez(path, x=X, y=Y, train_idx=[0, 1], test_idx=[3])
    assert values(arrays(path))[0] == X[[0, 1, 3]].tolist()
    assert "rows that are not used (1): '2'" in caplog.text


def test_indices_beside_arrays_of_their_split_mark_nothing(tmp_path):
    np.savez(path := tmp_path / "t.npz", x_train=X, y_train=Y, x_test=X[:1], y_test=Y[:1], test_idx=[9], val_idx=[3])
    assert (arrays(path).is_val + 2 * arrays(path).is_test).tolist() == [0, 0, 0, 1, 2]


def test_the_marks_of_a_later_file_count(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez(tmp_path / "b.npz", x=X, y=Y, is_test=[0, 0, 0, 1])
    assert arrays(tmp_path).is_test.tolist() == [False] * 7 + [True]
    np.savez(tmp_path / "b.npz", x=X, y=Y, split=["train", "train", "test", "extra"])
    with pytest.raises(InputError, match="'extra' in the array 'split'"):
        arrays(tmp_path)
