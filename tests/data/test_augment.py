import pytest
import torch

from fl_experiments import InputError
from fl_experiments.core import randomness
from fl_experiments.data.augment import Crop, strong_view, weak_view
from tests.helpers import ALL_TRAIN, clients_of, trainer

KEYS = torch.arange(64) * 7919
IMAGES = torch.arange(36.0).view(1, 1, 6, 6).repeat(64, 1, 1, 1)


def test_a_clip_keeps_one_crop_and_mirror_throughout():
    clips = IMAGES[:, None].repeat(1, 5, 1, 1, 1)
    cropped = Crop(size=4, mirror=True)(clips, KEYS)
    assert (cropped == cropped[:, :1]).all()
    windows = [IMAGES[0, 0, top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    allowed = {tuple(view.flatten().tolist()) for window in windows for view in (window, window.flip(1))}
    seen = {tuple(clip[0].flatten().tolist()) for clip in cropped}
    assert seen <= allowed and len(seen) > 12


def test_channels_are_normalised_by_the_given_numbers():
    images = clients_of([4], shape=(2, 4, 4))
    task = trainer(f"{ALL_TRAIN} augment.mean=[0.5] augment.std=[2,4]", data=images).context.task
    seen = task.prepare({"x": torch.full((1, 2, 4, 4), 4.5)}, training=False)["x"]
    assert [channel.unique().tolist() for channel in seen[0]] == [[2.0], [1.0]]
    for overrides, message in (("std=[1,2,3]", "one for each channel"), ("mean=[0] augment.subtract_mean=true", "one")):
        with pytest.raises(InputError, match=message):
            trainer(f"{ALL_TRAIN} augment.{overrides}", data=images)


def test_evaluation_takes_the_centre_and_subtracts_the_mean():
    assert Crop(pad=1, size=2, mirror=True, mean=(10.0,))(IMAGES[:1], None).flatten().tolist() == [4, 5, 10, 11]


def test_an_image_of_the_crops_size_passes_whole():
    assert torch.equal(Crop(size=6)(IMAGES, KEYS), IMAGES)


def test_views_depend_on_the_rows_key_and_strength_alone():
    crop, strength, some = Crop(pad=1, mirror=True), torch.linspace(0.5, 1, 64), slice(5, 9)
    for x in (IMAGES / 36, torch.ones(64, 9)):
        weak = weak_view(x, KEYS, crop, strength)
        strong = strong_view(weak, KEYS, strength)
        assert not torch.equal(weak, x) and not torch.equal(strong, weak)
        assert not torch.equal(weak_view(x, KEYS + 1, crop, strength), weak)
        alone = weak_view(x[some], KEYS[some], crop, strength[some])
        torch.testing.assert_close(strong_view(alone, KEYS[some], strength[some]), strong[some])


def test_keyed_draws_have_the_right_moments_and_no_correlation():
    draws = randomness.normal(torch.arange(2000), "test", 50)
    assert abs(draws.mean()) < 0.01 and abs(draws.std() - 1) < 0.01
    assert abs((draws[1:] * draws[:-1]).mean()) < 0.01 and abs((draws[:, 1:] * draws[:, :-1]).mean()) < 0.01
