import gzip
import io
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch

from fl_experiments.data.sources.digits import digits
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import cifar10, cifar100, emnist, fashion_mnist, mnist, svhn, synthetic
from tests.data.sources.helpers import encoded, whole, write


def test_digits_are_those_of_scikit_learn(tmp_path):
    from sklearn.datasets import load_digits

    reference = load_digits()
    batch, spec = encoded(digits())
    assert np.array_equal(batch["x"][:, 0] * 16, reference.images)
    assert np.array_equal(batch["y"], reference.target)
    np.savez(tmp_path / "new.npz", x=reference.data[:5] / 16)
    assert torch.equal(whole(read_unseen(tmp_path / "new.npz", spec))["x"], batch["x"][:5])


def test_each_load_of_the_digits_has_its_own_tensors():
    first = digits()
    rows, _ = first.encode(None, None)
    for column in rows.columns.values():
        column.zero_()
    assert digits().fingerprint == first.fingerprint


@pytest.mark.parametrize("options", [{"rows": 10}, {}, {"iid": True}])
def test_synthetic_rows_on_demand_equal_those_in_memory(options):
    batch, _ = encoded(synthetic(clients=12, **options))
    rows, _ = synthetic(clients=20, on_demand=True, **options).encode(None, None)
    index = np.random.default_rng(0).integers(len(batch["y"]), size=50)
    assert all(torch.equal(column, batch[name][index]) for name, column in rows.take(index).items())


def test_synthetic_inputs_have_the_spreads_of_the_paper():
    x = encoded(synthetic(beta=3, clients=400, rows=50, features=4))[0]["x"].reshape(400, 50, 4)
    assert x.var(1).mean(0).tolist() == pytest.approx([j**-1.2 for j in (1, 2, 3, 4)], rel=0.05)
    assert x.mean(1).var().item() == pytest.approx(3**2 + 1, rel=0.2)


def test_a_million_synthetic_clients():
    dataset = synthetic(clients=1_000_000, rows=10, on_demand=True)
    assert (dataset.client_names[-1], dataset.client[-1], dataset.client.dtype) == ("999999", 999_999, np.int32)
    assert dataset.encode(None, None)[0].take(np.array([dataset.size - 1]))["x"].shape == (1, 60)
    with pytest.raises(InputError, match=r"data\.rows"):
        synthetic(clients=1_000_000, on_demand=True)


def test_idx_files_packed_or_not(tmp_path):
    for split, pack, ending in (("train", gzip.compress, ".gz"), ("t10k", bytes, "")):
        pixels = struct.pack(">4I", 0x803, 2, 28, 28) + bytes([51] * 784 + [255] * 784)
        write(tmp_path / f"{split}-images-idx3-ubyte{ending}", pack(pixels))
        write(tmp_path / f"{split}-labels-idx1-ubyte{ending}", pack(struct.pack(">2I2B", 0x801, 2, 7, 1)))
    batch, spec = encoded(mnist(tmp_path))
    assert (spec.shape, spec.outputs, spec.mirror, batch["y"].tolist()) == ((1, 28, 28), 10, False, [7, 1, 7, 1])
    assert batch["x"].mean((1, 2, 3)).tolist() == pytest.approx([0.2, 1, 0.2, 1])
    write(tmp_path / "t10k-images-idx3-ubyte", pixels[:-1])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte is cut short"):
        mnist(tmp_path)


@pytest.mark.skipif("FL_EXPERIMENTS_FASHION_MNIST" not in os.environ, reason="no folder with Fashion-MNIST is named")
def test_fashion_mnist():
    dataset = fashion_mnist(os.environ["FL_EXPERIMENTS_FASHION_MNIST"])
    assert np.bincount(dataset.classes[~dataset.is_test]).tolist() == [6000] * 10
    assert np.bincount(dataset.classes[dataset.is_test]).tolist() == [1000] * 10


RED = bytes([255] * 1024 + [0] * 2048)


def archive(path, members):
    with tarfile.open(path, "w:gz") as file:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            file.addfile(entry, io.BytesIO(content))
    return path


def test_binary_cifar_is_read_without_writing_a_file(tmp_path):
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    members = {f"cifar/{name}.bin": bytes([label]) + RED for label, name in enumerate(names)}
    (folder := tmp_path / "inner").mkdir()
    path = archive(folder / "cifar-10-binary.tar.gz", members | {"../outside": b"x"})
    batch, spec = encoded(cifar10(folder))
    assert (batch["y"].tolist(), spec.mirror) == ([0, 1, 2, 3, 4, 5], True)
    assert batch["x"].mean((0, 2, 3)).tolist() == [1, 0, 0]
    assert sorted(tmp_path.rglob("*")) == [folder, path]


def test_pickled_cifar_is_read_as_data_and_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    part = pickle.dumps({b"data": np.frombuffer(RED * 2, np.uint8).reshape(2, -1), b"fine_labels": [99, 3]}, 4)
    batch, _ = encoded(cifar100(archive(tmp_path / "a.tar.gz", {"train": part, "test": part})))
    assert (batch["y"].tolist(), batch["x"].mean((0, 2, 3)).tolist()) == ([99, 3, 99, 3], [1, 0, 0])
    with pytest.raises(InputError, match="may not run code"):
        cifar100(archive(tmp_path / "b.tar.gz", {"train": pickle.dumps(Trap()), "test": part}))
    assert not (tmp_path / "ran").exists()


def test_svhn_has_its_rows_last_and_calls_zero_ten(tmp_path):
    from scipy.io import savemat

    pixels = np.zeros((32, 32, 3, 3), np.uint8)
    pixels[4, 9, 2, 1] = 255
    savemat(tmp_path / "train_32x32.mat", {"X": pixels, "y": np.uint8([[10], [1], [9]])}, do_compression=True)
    with pytest.raises(InputError, match=r"lacks test_32x32\.mat"):
        svhn(tmp_path)
    savemat(tmp_path / "test_32x32.mat", {"X": pixels[..., :2] * 0, "y": np.uint8([[9], [10]])})
    dataset = svhn(tmp_path)
    batch, spec = encoded(dataset)
    assert (batch["y"].tolist(), dataset.is_test.sum(), spec.outputs, spec.mirror) == ([0, 1, 9, 9, 0], 2, 10, False)
    assert (batch["x"] == 1).nonzero().tolist() == [[1, 2, 4, 9]]
    savemat(tmp_path / "test_32x32.mat", {"X": pixels})
    with pytest.raises(InputError, match="not in SVHN's form"):
        svhn(tmp_path)


@pytest.mark.parametrize(
    ("subset", "labels", "names", "classes"),
    [("letters", (1, 26), "az", 26), ("balanced", (10, 46), "At", 47), ("byclass", (9, 38), "9c", 62)],
)
def test_emnist_is_turned_upright_from_its_archive_or_its_files(tmp_path, subset, labels, names, classes):
    left_edge = bytes([255] * 28 + [0] * 756)
    with zipfile.ZipFile(tmp_path / "gzip.zip", "w") as file:
        for split in ("train", "test"):
            stem = f"gzip/emnist-{subset}-{split}"
            pixels = struct.pack(">4I", 0x803, 2, 28, 28) + left_edge * 2
            file.writestr(f"{stem}-images-idx3-ubyte.gz", gzip.compress(pixels))
            file.writestr(f"{stem}-labels-idx1-ubyte.gz", gzip.compress(struct.pack(">2I2B", 0x801, 2, *labels)))
        file.extractall(tmp_path / "loose")
    for path in (tmp_path, tmp_path / "gzip.zip", tmp_path / "loose", tmp_path / "loose/gzip"):
        batch, spec = encoded(emnist(path, subset))
        assert ("".join(spec.names[label] for label in batch["y"]), spec.outputs) == (names * 2, classes)
        assert batch["x"][..., 0].sum() == batch["x"].sum() == 4 * 28
    with pytest.raises(InputError, match="lacks emnist-digits-train-images"):
        emnist(tmp_path / "loose", "digits")
