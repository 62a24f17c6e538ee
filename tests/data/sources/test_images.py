import numpy as np
import pytest
import torch
from PIL import Image

from fl_experiments.data.sources.images import images
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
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
    [(["a/1.png", "2.png"], "misplaced"), (["train/a/1.png", "test/b/1.png"], "holds splits"), ([], "no images")],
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
