import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import accuracy_score, f1_score, jaccard_score

import fl_experiments as fl
from fl_experiments import predict
from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.models.unet import UNet
from tests.examples import ROOT, blocks, commands
from tests.helpers import ALL_TRAIN, assert_same_model, metrics_of, result_of, trained, trainer

SMALL = "model=unet model.widths=[2,4]"


def pictures(count=12):
    """Images of 7 × 9 pixels, and masks of three classes that follow from them. The first mask is empty."""
    x = np.random.default_rng(0).integers(0, 256, (count, 7, 9), np.uint8)
    x[0] //= 4
    return x, x // 86


def with_ignored():
    x, y = pictures()
    y = np.where(x % 5 == 0, -100, y.astype(int))
    y[1] = -100
    return fl.from_tensors(x / 255, y, client=np.arange(12) // 7, task="segmentation")


def write(folder, masks, image="images/{}.png", mask="masks/{}.png"):
    for number, pair in enumerate(zip(pictures(len(masks))[0], masks, strict=True)):
        for name, pixels in zip((image, mask), pair, strict=True):
            file = folder / name.format(number)
            file.parent.mkdir(parents=True, exist_ok=True)
            picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
            picture.save(file)
    return f"data=masks data.path={folder} model.widths=[2] partition.clients=2 engine=loop"


def with_palette(mask, colours=(0, 0, 0, 200, 0, 0, 0, 90, 0)):
    image = Image.fromarray(mask)
    image.putpalette([*colours, *[224] * (768 - len(colours))])
    return image


def masks_of(overrides, count=10):
    return trainer(overrides).setup.federation.rows.take(np.arange(count))["y"].numpy()


def test_the_scores_are_scikit_learns_of_the_predicted_masks(cli):
    x, y = pictures(24)
    y[x % 7 == 0] = 255
    y[1][y[1] == 2] = 0
    np.savez("d.npz", x=x[8:], y=y[8:], x_test=x[:8], y_test=y[:8])
    keys = "data=arrays data.path=d.npz data.ignore=255 partition.clients=2 engine=loop"
    assert cli(keys, SMALL, "rounds=2 hydra.run.dir=r")[0] == 0
    found = np.stack(fl.predict_file("r", "d.npz")["mask"])
    assert len(np.unique(found)) > 1
    assert np.array_equal(fl.load_model("r")(torch.tensor(x[:8, None] / 255).float()).argmax(1), found)
    pairs = [(truth[truth != 255], mask[truth != 255]) for truth, mask in zip(y, found, strict=False)]
    pooled = [np.concatenate(side) for side in zip(*pairs, strict=True)]

    def dice(truth, mask):
        return f1_score(truth, mask, labels=[1, 2], average="macro", zero_division=np.nan)

    expected = {
        "dice": dice(*pooled),
        "image_dice": np.mean([dice(*pair) for pair in pairs[1:]]),
        "mean_iou": jaccard_score(*pooled, average="macro"),
        "pixel_accuracy": accuracy_score(*pooled),
    }
    result = result_of(Path("r"))
    assert {name: result["metrics"][f"test/{name}"] for name in expected} == pytest.approx(expected)
    assert (result["select"]["metric"], result["select"]["mode"]) == ("val/dice", "max")


def test_the_losses_follow_their_formulas():
    logits = torch.randn(3, 3, 7, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def loss(keys):
        made = trainer(f"{SMALL} {keys} engine=loop", data=with_ignored())
        batch = made.setup.federation.rows.take(np.array([0, 1, 2]))
        found = made.context.task.loss(logits, batch)
        return float(found.total.sum() / found.denominator.sum()), batch["y"]

    found, y = loss("loss=cross_entropy loss.weight=[1,2,3]")
    assert found == pytest.approx(F.cross_entropy(logits, y, torch.tensor([1.0, 2, 3]).double()).item())
    pairs = [(logits[row].softmax(0)[k][y[row] >= 0], y[row][y[row] >= 0] == k) for row in (0, 2) for k in (1, 2)]
    dice = 1 - np.mean([(2 * p[g].sum() + 1) / (p.sum() + g.sum() + 1) for p, g in pairs])
    assert loss("loss=dice")[0] == pytest.approx(dice)
    assert loss("")[0] == pytest.approx(dice + np.mean([F.cross_entropy(logits[[row]], y[[row]]) for row in (0, 2)]))


@pytest.mark.parametrize("keys", ["augment.pad=1 augment.mirror=true", "model.norm=batch loss=cross_entropy"])
def test_both_engines_agree(keys):
    overrides = f"{SMALL} {ALL_TRAIN} local.batch_size=4 {keys}"
    assert_same_model(*(trained(f"{overrides} engine={name}", data=with_ignored()) for name in ("loop", "stacked")))


def test_a_mask_follows_its_image_and_padding_is_ignored():
    y = pictures()[1]
    data = fl.from_tensors(y + 1.0, y, task="segmentation")
    augment = "augment.pad=2 augment.crop=6 augment.mirror=true"
    made = trainer(f"{SMALL} partition.clients=2 engine=loop {augment}", data=data)
    batch = made.context.task.prepare(made.setup.federation.rows.take(np.arange(12)) | {"key": torch.arange(12)}, True)
    x = batch["x"][:, 0]
    assert (x == 0).any()
    assert torch.equal(batch["y"], torch.where(x == 0, -100, x - 1).long())


class Turned(torch.utils.data.Dataset):
    """Images and masks that are turned and cropped together."""

    def __len__(self):
        return 12

    def __getitem__(self, row):
        left, quarters = torch.randint(3, (2,)).tolist()
        x, y = (np.rot90(each[row, :, left : left + 7], quarters).copy() for each in pictures())
        return {"image": x[None] / 255, "mask": Image.fromarray(y)}


@pytest.mark.parametrize("form", [lambda y: y[None].astype(np.float32), lambda y: y[..., None]])
def test_a_datasets_masks_train_as_those_of_arrays(form):
    columns = with_ignored().encode([0], None)[0].columns
    rows = [(x, form(y.numpy())) for x, y in zip(columns["x"], columns["y"], strict=True)]
    client = np.arange(12) // 7
    arrays = fl.from_tensors(columns["x"], np.stack([y for _, y in rows]), client=client, task="segmentation")
    keys = f"{SMALL} engine=loop augment.pad=1"
    assert_same_model(trained(keys, 1, data=fl.from_dataset(rows, client=client)), trained(keys, 1, data=arrays))


def test_a_datasets_mask_shares_its_images_draws():
    data = fl.from_dataset(Turned(), task="segmentation")
    batch = data.encode([0], None)[0].draw(np.full(20, 3), np.arange(20, dtype=np.uint64))
    assert len(batch["y"].unique(dim=0)) > 4
    assert torch.equal(batch["y"], (batch["x"][:, 0] * 255).round().long() // 86)
    keys = f"{SMALL} {ALL_TRAIN} partition.clients=2 local.batch_size=4"
    assert_same_model(*(trained(f"{keys} engine={name}", 1, data=data) for name in ("loop", "stacked")))


def test_a_datasets_classes_come_from_all_its_training_masks():
    rows = [(np.zeros((1, 2, 2)), np.eye(2) * (4 if row == 1 else 1)) for row in range(200)]  # the sample skips row 1
    assert fl.from_dataset(rows).encode([0], None)[1].outputs == 5
    with pytest.raises(InputError, match=r"test\[1\].*classes="):
        fl.from_dataset(rows[2:], test=rows[:2])
    assert fl.from_dataset(rows[2:], test=rows[:2], classes=6).encode([0], None)[1].outputs == 6
    encoded, spec = fl.from_dataset([(x, 255 * y) for x, y in rows[2:]]).encode([0], None)
    assert (spec.names, encoded.take(np.array([0]))["y"].tolist()) == (("0", "255"), [[[1, 0], [0, 1]]])
    for wrong, message in (
        (np.eye(3), r"train\[1\].*shape \[3, 3\]"),
        (np.eye(2) / 255, "ToTensor"),
        (255 * np.eye(2), "-100"),
    ):
        with pytest.raises(InputError, match=message):
            fl.from_dataset([rows[0], (rows[0][0], wrong), *rows[2:]])


def test_the_unet_has_the_papers_parameters():
    with torch.device("meta"):
        model = UNet(Spec("segmentation", (1, 64, 64), 2), [64, 128, 256, 512, 1024], "none")
    # Figure 1 of the paper, as (kernel, inputs, outputs).
    down = [(3, a, b) for a, b in ((1, 64), (64, 128), (128, 256), (256, 512), (512, 1024))]
    same = [(3, width, width) for width in (64, 128, 256, 512, 1024, 512, 256, 128, 64)]
    up = [(kernel, 2 * width, width) for width in (512, 256, 128, 64) for kernel in (2, 3)]
    expected = sum(kernel**2 * a * b + b for kernel, a, b in [*down, *same, *up, (1, 64, 2)])
    assert sum(each.numel() for each in model.parameters()) == expected == 31_030_658


def test_one_logit_serves_for_two_classes():
    x, y = pictures()
    data = fl.from_tensors(x / 255, y > 0, task="segmentation")
    made = trainer("loss=cross_entropy partition.clients=2", torch.nn.Conv2d(1, 1, 1), data)
    batch = made.setup.federation.rows.take(np.arange(4))
    found = made.context.task.loss(made.context.task.forward(made.context.module, batch), batch)
    expected = F.binary_cross_entropy_with_logits(made.context.module(batch["x"])[:, 0], batch["y"].double())
    torch.testing.assert_close(found.total.sum() / found.denominator.sum(), expected)


def test_the_first_tensor_with_the_classes_is_the_logits():
    class WithAuxiliary(torch.nn.Conv2d):
        def forward(self, x):
            return {"features": x, "out": super().forward(x), "aux": x.expand(-1, 3, -1, -1)}

    made = trainer(model=WithAuxiliary(1, 3, 1), data=with_ignored())
    batch = {"x": torch.ones(2, 1, 7, 9).to(made.model.weights)}
    assert torch.equal(made.context.task.forward(made.context.module, batch), made.context.module(batch["x"])["out"])


Y = pictures(10)[1]
BINARY = np.uint8(255) * (Y > 0)


@pytest.mark.parametrize(
    ("masks", "keys", "expected"),
    [
        (BINARY, "", Y > 0),
        (Y > 0, "", Y > 0),
        (BINARY[..., None].repeat(3, -1), "", Y > 0),
        (Y.astype(np.uint16), "", Y),
        ([*map(with_palette, Y)], "", Y),
        ([*map(with_palette, np.where(Y == 2, np.uint8(255), Y))], "data.ignore=255", np.where(Y == 2, -100, Y * 1.0)),
        (Y * 100, "data.mask_values=[200,100,0]", 2 - Y),
        (pictures(10)[0], "data.mask_threshold=86", Y > 0),
        (Y, "data.size=[14,18]", Y.repeat(2, 1).repeat(2, 2)),
        (Y, "data.size=7", Y[:, :, 1:8]),
    ],
)
def test_mask_files_give_their_classes(tmp_path, masks, keys, expected):
    assert np.array_equal(masks_of(f"{write(tmp_path, masks)} {keys}"), expected)


def test_other_layouts_pair_masks_with_their_images(tmp_path):
    assert np.array_equal(masks_of(write(tmp_path / "flat", Y, "{}.png", "{}_mask.png")), Y)
    keys = write(tmp_path / "split", Y[:6], "images/train/{}.png", "annotations/train/{}.png")
    write(tmp_path / "split", Y[:2, ::-1], "images/test/{}.jpg", "annotations/test/{}.png")
    assert trainer(f"{keys} data.allow_repeats=true").setup.federation.test.sizes.sum() == 2
    rows = [{"image": f"{row}.png", "mask": f"{row}_mask.png", "patient_id": row // 2} for row in range(10)]
    listing = tmp_path / "flat/list.csv"
    pd.DataFrame(rows).to_csv(listing, index=False)
    keys = f"data=masks data.path={listing} model.widths=[2] partition.clients=2 engine=loop"
    with pytest.raises(InputError, match=r"data\.group=patient_id"):
        trainer(keys)
    assert np.array_equal(masks_of(f"{keys} data.group=patient_id"), Y)


@pytest.mark.parametrize(
    ("masks", "keys", "message"),
    [
        ([*Y[:9], Y[9, :6]], "data.size=7", r"9\.png has 6 × 9 pixels, but its image .* has 7 × 9"),
        (np.where(Y == 2, np.uint8(255), Y), "", "data.ignore=255"),
        (Y * 100, "data.mask_values=[0,100]", "has the value '?200"),
        (Y * 0, "", "only the background"),
        (BINARY, "data.ignore=0", "one class.*Remove data.ignore"),
        (np.stack([Y, 0 * Y, Y], -1), "", "has colours"),
        ([*map(with_palette, Y[:9]), with_palette(Y[9], (0, 0, 0, 0, 90, 0))], "", "one palette"),
        (Y, "shift=rotation shift.groups=2", "not their masks"),
        (Y, "loss=mse", "Choose from: dice"),
        (Y, "loss=cross_entropy loss.ignore_index=2", "data.ignore"),
        (Y, "model.widths=[2,2,2]", "Shorten model.widths"),
    ],
)
def test_refusals(tmp_path, masks, keys, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{write(tmp_path, masks)} {keys}")


def test_files_and_arrays_that_do_not_pair_are_refused(tmp_path):
    keys = write(tmp_path, Y)
    with pytest.raises(InputError, match="Use data=masks"):
        trainer(f"data=images data.path={tmp_path}")
    exif = Image.Exif()
    exif[274] = 3  # upside down
    Image.fromarray(Y[3]).save(tmp_path / "images/3.png", exif=exif)
    with pytest.raises(InputError, match="EXIF"):
        trainer(keys)
    (tmp_path / "masks/3.png").unlink()
    with pytest.raises(InputError, match=r"3\.png has no mask"):
        trainer(keys)
    for masks, message in ((Y[:, :6], r"shape \[6, 9\], but the images 7 × 9"), (Y / 2, "whole number")):
        with pytest.raises(InputError, match=message):
            fl.from_tensors(Y, masks, task="segmentation")
    with pytest.raises(InputError, match=r"mirror=True has no effect.*augment.mirror=true"):
        fl.from_tensors(Y, Y, task="segmentation", mirror=True)


def test_the_docs_example_runs_resumes_and_writes_masks(cli):
    page = ROOT / "docs/vision.md"
    names = {}
    exec(blocks(page, "python")[0], names)
    train, write_masks, from_arrays = (shlex.split(line)[3:] for line in commands(page) if "cells" in line)
    small = "model.widths=[8] local.batch_size=4 engine=loop eval.every=2"
    assert cli(train, small, "rounds=2")[0] == 0
    assert cli("resume=outputs/cells rounds=6")[0] == 0
    assert cli(train, small, "rounds=6 hydra.run.dir=whole")[0] == 0
    assert cli(from_arrays, small, "rounds=1")[0] == 0
    assert metrics_of(Path("outputs/cells")) == metrics_of(Path("whole"))
    assert "--masks DIR" in cli("outputs/cells cells", main=predict.main)[2]
    assert cli(write_masks, main=predict.main)[0] == 0
    truth, found = (np.ravel(Image.open(f"{folder}/3.png")) for folder in ("cells/site0/masks", "predicted"))
    assert f1_score(truth, found, pos_label=255) > 0.6
    assert "exists already" in cli(write_masks, main=predict.main)[2]
    exec(blocks(page, "python")[1], names)
    found = fl.predict_file(names["result"].folder, names["Cells"](range(2), False))
    assert np.stack(found["mask"]).shape == (2, 24, 24)
