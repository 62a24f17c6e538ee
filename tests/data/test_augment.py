from dataclasses import replace

import numpy as np
import pytest
import torch

from fl_experiments import InputError, Loss, Spec, Task, from_tensors, load_model, run
from fl_experiments.core import randomness
from fl_experiments.data.augment import Crop, strong_view, weak_view
from tests.helpers import ALL_TRAIN, clients_of, trained, trainer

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
    task = trainer(f"{ALL_TRAIN} engine=loop augment.mean=[0.5] augment.std=[2,4]", data=images).context.task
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
    crop = Crop(pad=1, mirror=True)
    strength = torch.linspace(0.5, 1, 64)
    some = slice(5, 9)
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


PICTURES = torch.rand(24, 1, 6, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
MASKS = (PICTURES > 0.5).double()
MOVING = "augment.pad=2 augment.mirror=true augment.crop=4"


@pytest.mark.parametrize("layout", [(6, 8), (1, 6, 8), (2, 6, 8)])
@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("size", [None, 4])
def test_a_mask_moves_with_its_image(layout, is_flat, size):
    masks = MASKS[:, 0] if len(layout) == 2 else MASKS.expand(-1, *layout)
    encoding = {"target_shape": list(layout)} if is_flat else {}
    spec = Spec("multilabel", (1, 6, 8), masks[0].numel(), encoding=encoding)
    batch = {"x": PICTURES, "y": masks.flatten(1) if is_flat else masks, "weight": 3 * MASKS}
    crop = Crop(pad=2, size=size, mirror=True, mean=(0.5,)).for_data(spec, batch)
    for keys in (KEYS[:24], None):
        seen = crop.on_batch(batch, keys)
        bright = (seen["x"] > 0).double()
        assert seen["y"].dim() == batch["y"].dim()
        assert seen["y"][0].numel() == crop.seen(spec).outputs
        assert (seen["y"].view(24, -1, *bright.shape[2:]) == bright).all()
        assert torch.equal(seen["weight"], 3 * bright)
    assert torch.equal(bright, MASKS[..., 1:5, 2:6] if size else MASKS)


def test_a_standardised_target_moves_in_its_own_units():
    values = PICTURES.flatten(1)
    scale, shift = values.std(0), values.mean(0)
    spec = Spec("regression", (1, 6, 8), 48, encoding={"target_shape": [6, 8]})
    spec = replace(spec, target_scale=tuple(scale.tolist()), target_shift=tuple(shift.tolist()))
    batch = {"x": PICTURES, "y": (values - shift) / scale}
    crop = Crop(pad=2, size=4, mirror=True).for_data(spec, batch)
    seen = crop.on_batch(batch, KEYS[:24])
    cropped = crop.seen(spec)
    in_units = seen["y"].numpy() * cropped.target_scale + cropped.target_shift
    np.testing.assert_allclose(in_units, seen["x"].flatten(1), atol=1e-12)


class Pixels(Task):
    """Its loss counts the pixels at which the mask does not fit the image."""

    def loss(self, output, batch):
        wrong = ((batch["x"] > 0.5).flatten(1) != batch["y"]).sum(1)
        return Loss(wrong + 0 * output.flatten(1).sum(1), torch.ones_like(batch["y"][:, 0]))


@pytest.mark.parametrize("overrides", ["engine=loop", "engine=stacked", "algo=centralized"])
def test_a_run_trains_and_scores_on_masks_that_fit(overrides):
    data = from_tensors(PICTURES, MASKS[:, 0], client=np.arange(24) % 2)
    task = {"_target_": f"{__name__}.Pixels"}
    made = trained(f"{MOVING} {overrides}", 1, torch.nn.Conv2d(1, 1, 1), data, task=task)
    assert made.history[0]["train/loss"] == made.evaluate(1).metrics["test/loss"] == 0


def test_a_model_of_cropped_masks_from_a_file_loads_again(tmp_path):
    np.savez(file := tmp_path / "d.npz", x=PICTURES, y=MASKS)
    config = f"data=arrays data.path={file} partition.clients=2 model=linear rounds=1 engine=loop {MOVING}"
    done = run(*config.split(), folder=tmp_path / "run", quiet=True)
    assert [len(each) for each in load_model(done.folder).parameters()] == [16, 16]


@pytest.mark.parametrize(
    "y",
    [
        MASKS.flatten(1),
        MASKS.movedim(1, -1),
        MASKS[..., ::2, ::2],
        MASKS[..., 1:5, 2:6].flatten(1),
        MASKS[:, 0, :3, :2],
    ],
    ids=["flat", "channels last", "smaller", "cropped and flat", "points"],
)
def test_targets_that_may_belong_to_pixels_are_refused(y):
    data = from_tensors(PICTURES, y, client=np.arange(24) % 2, task="multilabel")
    with pytest.raises(InputError, match="Give masks as rows × 6 × 8"):
        trainer(MOVING, data=data)
    assert trainer("augment.mean=[0.5] engine=loop", data=data).context.task.crop.masks == ()


def test_a_rotation_does_not_leave_masks_behind():
    with pytest.raises(InputError, match="not their masks"):
        trainer("shift=rotation shift.groups=2", data=from_tensors(PICTURES, MASKS, client=np.arange(24) % 2))


class Unaugmented(Task):
    def prepare(self, batch, training):
        return batch


class WithoutCrop(Task):
    def __init__(self, spec, criterion):
        super().__init__(spec, criterion)


@pytest.mark.parametrize("task", ["Unaugmented", "WithoutCrop"])
def test_a_task_that_would_ignore_the_keys_is_refused(task):
    with pytest.raises(InputError, match=f"{task} does not apply them"):
        trainer("augment.mirror=true", data=clients_of([20], shape=(1, 4, 4)), task={"_target_": f"{__name__}.{task}"})
