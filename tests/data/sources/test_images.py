import numpy as np
import pytest
import torch
from PIL import Image

from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import images
from tests.data.sources.helpers import encoded, whole, write


def save(folder, name, colour=(255, 0, 51), size=(6, 4), mode="RGB"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(folder / name)


def test_folders_of_clients_and_classes(tmp_path):
    save(tmp_path, "train/007/cat/a.png")
    save(tmp_path, "train/7/dog/b.PNG", (0, 255, 0), size=(20, 20))
    save(tmp_path, "test/dog/c.bmp")
    write(tmp_path / "train/notes.txt", "not an image")
    dataset = images(tmp_path / "train", tmp_path / "test")
    batch, spec = encoded(dataset)
    assert (spec.shape, spec.names, batch["y"].tolist()) == ((3, 4, 6), ("cat", "dog"), [0, 1, 1])
    assert (dataset.client_names, dataset.client.tolist()) == (("007", "7"), [0, 1, -1])
    assert batch["x"][:2, :, 0, 0].flatten().tolist() == pytest.approx([1, 0, 0.2, 0, 1, 0])
    assert torch.equal(whole(read_unseen(tmp_path / "train", spec))["x"], batch["x"][:2])


def test_sixteen_bits_are_scaled(tmp_path):
    save(tmp_path, "a/1.png", 13107, mode="I;16")
    save(tmp_path, "b/1.png", 51, mode="L")
    batch, _ = encoded(images(tmp_path, size=2))
    assert batch["x"].numpy() == pytest.approx(np.full((2, 1, 2, 2), 0.2))


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a/1.png", "2.png"], "misplaced"), ([], "no images")],
)
def test_a_wrong_layout_is_refused(tmp_path, names, message):
    for name in names:
        save(tmp_path, name)
    with pytest.raises(InputError, match=message):
        images(tmp_path)


def test_a_truncated_image_is_named(tmp_path):
    save(tmp_path, "a/1.png")
    save(tmp_path, "b/2.png")
    write(tmp_path / "b/2.png", (tmp_path / "b/2.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"2\.png cannot be read as an image"):
        encoded(images(tmp_path))


def test_tiny_imagenets_folders(tmp_path, caplog):
    for name in ("train/n1/images/n1_0.png", "train/n2/images/n2_0.png", "val/images/val_0.png", "test/images/t.png"):
        save(tmp_path, name)
    write(tmp_path / "val/val_annotations.txt", "val_0.png\tn2\t0\t32\t44\t62\n")
    dataset = images(tmp_path)
    assert (dataset.classes.tolist(), dataset.is_val.tolist(), dataset.is_test) == ([0, 1, 1], [0, 0, 1], None)
    assert "'test/images/t.png'" in caplog.text
    for train in (tmp_path, tmp_path / "train"):
        dataset = images(train, tmp_path / "val")
        assert (dataset.classes.tolist(), dataset.is_test.tolist(), dataset.is_val) == ([0, 1, 1], [0, 0, 1], None)


@pytest.mark.parametrize("form", ["{0}/{1}/1.png", "{1}/{0}/1.png", "site/{0}_set/{1}/1.png", "{1}/{0}_1.png"])
def test_images_that_a_name_marks_as_test_images_do_not_train(tmp_path, form):
    for split, label in (("train", "cat"), ("train", "dog"), ("test", "dog")):
        save(tmp_path, form.format(split, label))
    dataset = images(tmp_path)
    assert (dataset.classes.tolist(), dataset.is_test.tolist()) == ([0, 1, 1], [False, False, True])


def test_classes_may_be_called_like_splits(tmp_path):
    for label in ("bus", "test tube", "train"):
        save(tmp_path, f"{label}/1.png")
    assert (images(tmp_path).classes.tolist(), images(tmp_path).is_test) == ([0, 1, 2], None)


@pytest.mark.parametrize(
    ("content", "keys", "clients"),
    [
        ("client_id,sample_path,label_id\n5,p/b.png,1\n6,p\\a.png,0\n", {}, ("5", "6")),
        ("id,site,ill\nb,A,1\na,A,0\n", {"image": "id", "image_dir": "p", "client": "site"}, ("A",)),
        ("p/b.png 1\np/a.png 0\n", {"header_row": 0}, ()),
    ],
)
def test_a_table_that_lists_images(tmp_path, monkeypatch, content, keys, clients):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "p/a.png", (0, 0, 0))
    save(tmp_path, "p/b.png")
    dataset = images(write(tmp_path / "list.csv", content), **keys)
    batch, spec = encoded(dataset)
    assert whole(read_unseen(tmp_path / "list.csv", spec))["x"].equal(batch["x"])
    assert (batch["x"][:, 0, 0, 0].tolist(), batch["y"].tolist(), dataset.client_names) == ([1, 0], [1, 0], clients)


@pytest.mark.parametrize("form", ["test_run/{0}", "seg_{0}/seg_{0}"])
def test_a_folder_that_an_archive_leaves_is_no_client(tmp_path, form):
    for split in ("train", "test"):
        for label in ("sea", "street"):
            save(tmp_path, f"{form.format(split)}/{label}/1.png")
    dataset = images(tmp_path)
    assert (dataset.client, dataset.classes.tolist(), dataset.is_test.sum()) == (None, [0, 1, 0, 1], 2)


def test_a_folder_that_every_domain_has_is_no_class(tmp_path):
    for domain in ("art", "photo"):
        for label in ("sea", "street"):
            save(tmp_path, f"{domain}/images/{label}/1.png")
    dataset = images(tmp_path)
    assert (list(dataset.client_names), dataset.classes.tolist()) == (["art", "photo"], [0, 1, 0, 1])
