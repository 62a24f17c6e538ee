import os

import numpy as np
import pytest
from PIL import Image

from fl_experiments.data.files.images import cache
from fl_experiments.data.files.images.pictures import ImageRows
from fl_experiments.data.files.quoting import cells_hidden
from fl_experiments.errors import InputError
from tests.built_in import images

PIXELS = np.random.default_rng(0).integers(256, size=(40, 5, 4, 3), dtype=np.uint8)
SET_BYTES = PIXELS.size


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FL_EXPERIMENTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(cache.BUDGET_VARIABLE, raising=False)
    return saved(tmp_path / "images")


@pytest.fixture
def several_workers(monkeypatch):
    """The 40 images are three tasks, which worker processes decode if there are several cores."""
    monkeypatch.setattr(cache, "IMAGES_IN_A_TASK", 16)


def saved(folder):
    for number, pixels in enumerate(PIXELS):
        (folder / str(number // 20)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number // 20}/{number:02}.bmp")
    return folder


def rows_of(folder):
    return images(folder).encode(None, None)[0]


def assert_holds(rows, pixels):
    index = np.arange(40)[::-1].copy()
    assert np.array_equal(rows.take(index)["x"], pixels[index].transpose(0, 3, 1, 2).astype(np.float32) / 255)


def cached_files(folder):
    return sorted((folder.parent / "cache").rglob("*.pixels"))


def test_a_later_job_decodes_nothing(folder, several_workers, monkeypatch):
    assert_holds(rows_of(folder), PIXELS)
    monkeypatch.setattr(ImageRows, "_open", None)
    assert_holds(images(folder, size=[5, 4], channels=3).encode(None, None)[0], PIXELS)


def test_a_file_that_keeps_its_size_and_date_is_seen_to_have_changed(folder):
    rows_of(folder)
    file = folder / "1/27.bmp"
    before = file.stat()
    changed = PIXELS.copy()
    changed[27] = 9
    Image.fromarray(changed[27]).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_holds(rows_of(folder), changed)
    (kept,) = cached_files(folder)
    kept.write_bytes(b"cut short")
    assert_holds(rows_of(folder), changed)


def test_the_budget_holds(folder, monkeypatch):
    monkeypatch.setenv(cache.BUDGET_VARIABLE, str(SET_BYTES / 2e9))
    rows = rows_of(folder)
    assert_holds(rows, PIXELS)
    assert rows.lazy
    assert [file.stat().st_size for file in cached_files(folder)] == [SET_BYTES // 2]

    monkeypatch.setenv(cache.BUDGET_VARIABLE, str(2.5 * SET_BYTES / 1e9))
    assert not rows_of(folder).lazy
    (first,) = cached_files(folder)
    second = rows_of(saved(folder.with_name("second")))
    rows_of(folder)
    rows_of(saved(folder.with_name("third")))
    assert len(cached_files(folder)) == 2
    assert first.exists()  # It was used after the second, which had to go.
    assert_holds(second, PIXELS)

    monkeypatch.setenv(cache.BUDGET_VARIABLE, "8GB")
    with pytest.raises(InputError, match="8GB is no number of gigabytes"):
        rows_of(folder)


@pytest.mark.parametrize("reason", ["private", "unwritable", "off"])
def test_images_are_read_without_a_file_in_the_cache(folder, several_workers, monkeypatch, reason):
    if reason == "unwritable":
        folder.with_name("cache").write_text("a file")
    if reason == "off":
        monkeypatch.setenv(cache.BUDGET_VARIABLE, "0")
    with cells_hidden(reason == "private"):
        rows = rows_of(folder)
        assert_holds(rows, PIXELS)
    assert not folder.with_name("cache").is_dir()
    assert rows.lazy == (reason == "off")


def test_a_damaged_image_is_named_by_the_worker_that_meets_it(folder, several_workers):
    (folder / "1/37.bmp").write_bytes(b"BM")
    with pytest.raises(InputError, match=r"37\.bmp cannot be read as an image"):
        images(folder, channels=3)
    assert [file.name for file in (folder.parent / "cache/decoded_images").iterdir()] in ([], ["lock"])
