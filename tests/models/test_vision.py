"""Tiny image models, built from a config, against transformers' own image processors."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from fl_experiments import InputError, Spec, from_tensors, load_model, predict_file, run
from fl_experiments.data.augment import Crop
from fl_experiments.models.image_processing import Preprocessing, cropping_processor, load_processor
from tests.built_in import ImageClassifier
from tests.helpers import DEVICE, metrics_of, trainer
from tests.models.test_adapters import opened

NORMAL = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
PROCESSORS = {
    "ViT": {"size": {"height": 16, "width": 16}} | NORMAL,
    "ConvNext": {"size": {"shortest_edge": 16}, "crop_pct": 0.875, "resample": 3} | NORMAL,
    "Bit": {"size": {"shortest_edge": 21}, "crop_size": {"height": 16, "width": 14}} | NORMAL,
    "MobileViT": {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}},  # gives BGR
    "Levit": {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
}
PIXELS = np.random.default_rng(0).integers(0, 128, (40, 10, 10), np.uint8)
PIXELS[::2, :5] += 127
DATA = from_tensors(torch.from_numpy(PIXELS)[:, None] / 255, torch.arange(40) % 2, client=["a"] * 20 + ["b"] * 20)


def with_processor(folder, kind):
    folder.mkdir(exist_ok=True)
    settings = PROCESSORS[kind] | {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def pictures(folder, images):
    """Saves the images in two classes, and gives their files in the order of their paths."""
    for number, image in enumerate(images):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "ab"[number % 2] / f"{number:02}.png")
    return sorted(folder.glob("*/*.png"))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    torch.manual_seed(0)
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    vit = tf.ViTConfig(**size, image_size=16, patch_size=8, num_labels=5, initializer_range=0.2)
    tf.ViTForImageClassification(vit).save_pretrained(with_processor(folder / "vit", "ViT"))
    resnet = tf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=2)
    tf.ResNetForImageClassification(resnet).save_pretrained(with_processor(folder / "resnet", "ConvNext"))
    return folder


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "Bit", "MobileViT"])
@pytest.mark.parametrize(("shape", "size"), [((9, 9, 1), None), ((45, 31, 3), None), ((12, 30, 3), 28)])
def test_preprocessing_equals_the_processors(tmp_path, kind, shape, size):
    processor = load_processor(with_processor(tmp_path, kind), size)
    image = np.random.default_rng(0).choice(np.array([0, 90, 255], np.uint8), shape)  # sharp edges overshoot
    expected = processor(Image.fromarray(image.squeeze()).convert("RGB"), return_tensors="pt")["pixel_values"]
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None].to(DEVICE) / 255
    found = Preprocessing(processor, *shape[:2]).to(DEVICE)(pixels).cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=1.3 / 255 / 0.2)
    assert size in (None, min(found.shape[2:]))


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "Bit", "MobileViT"])
@pytest.mark.parametrize(("height", "width", "side"), [(32, 32, 24), (32, 32, 27), (45, 31, 20), (12, 30, 11)])
def test_a_processor_for_whole_images_repeats_the_crop(tmp_path, kind, height, width, side):
    own = load_processor(with_processor(tmp_path, kind), None)
    cropping_processor(own, height, width, side).save_pretrained(tmp_path / "export")
    exported = load_processor(tmp_path / "export", None)
    preprocessing = Preprocessing(exported, height, width).within(side)
    image = np.random.default_rng(0).integers(60, 200, (height, width, 3), np.uint8)
    cropped = Crop(size=side)(torch.from_numpy(image).permute(2, 0, 1)[None] / 255, None)
    expected = exported(Image.fromarray(image), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(preprocessing(cropped), expected, rtol=0, atol=1.3 / 255 / 0.2)

    # On a ramp, whose value is its place, it sees what the model's own processor sees of the crop, to two pixels.
    ramp = torch.linspace(0, 1, side).expand(1, 3, side, side) * torch.tensor([1, 0.5, 0.2]).view(3, 1, 1)
    usual = Preprocessing(own, side, side)
    torch.testing.assert_close(preprocessing(ramp), usual(ramp), rtol=0, atol=2 / side * usual.colours.max().item())


@pytest.mark.parametrize(
    ("name", "keys"), [("vit", "augment.crop=21 model.lora.rank=2"), ("resnet", "augment.crop=25")]
)
def test_the_exports_give_what_predict_gives_after_a_crop(hub, tmp_path, name, keys):
    files = pictures(tmp_path / "d", np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8))
    config = f"data=images data.path={tmp_path / 'd'} partition.clients=2 model=hf_image_classifier rounds=1 {keys}"
    folder = run(*config.split(), f"model.name={hub / name}", "engine=loop", folder=tmp_path / "run", quiet=True).folder
    expected = torch.tensor(predict_file(folder, tmp_path / "d").iloc[:, 1:].to_numpy())
    exports = {"pretrained": tf.AutoModelForImageClassification.from_pretrained(folder / "pretrained")}
    if "lora" in keys:
        exports["adapter"] = opened(folder / "adapter", ImageClassifier.auto_class)
    for export, net in exports.items():
        pixels = load_processor(folder / export, None)(list(map(Image.open, files)), return_tensors="pt")
        torch.testing.assert_close(net(**pixels).logits.softmax(1), expected, rtol=0, atol=0.01)  # it rounds to bytes


def test_an_export_cuts_an_oblong_photo_to_a_square_as_predict_does(hub, tmp_path):
    files = pictures(tmp_path / "d", np.random.default_rng(0).integers(0, 256, (12, 16, 40, 3), np.uint8))
    config = f"data=images data.path={tmp_path / 'd'} data.size=16 partition.clients=2 model=hf_image_classifier"
    config += f" model.name={hub / 'vit'} rounds=0 engine=loop"
    folder = run(*config.split(), folder=tmp_path / "run", quiet=True).folder
    net = tf.AutoModelForImageClassification.from_pretrained(folder / "pretrained")
    pixels = load_processor(folder / "pretrained", None)(list(map(Image.open, files)), return_tensors="pt")
    expected = torch.tensor(predict_file(folder, tmp_path / "d").iloc[:, 1:].to_numpy())
    torch.testing.assert_close(net(**pixels).logits.softmax(1), expected, rtol=0, atol=1e-4)


def test_an_image_head_keeps_its_labels(hub, tmp_path):
    net = tf.AutoModelForImageClassification.from_pretrained(hub / "resnet", id2label={0: "dog", 1: "cat"})
    name = with_processor(tmp_path, "ConvNext")
    net.save_pretrained(name)
    model = ImageClassifier(Spec("class", (3, 16, 16), 2, ("cat", "dog")), name).eval()
    images = torch.rand(3, 3, 16, 16)
    torch.testing.assert_close(model(images), net(model.preprocessing(images)).logits.flip(1))


def test_a_processor_that_does_something_else_is_refused(tmp_path):
    with pytest.raises(InputError, match="does more than"):
        Preprocessing(load_processor(with_processor(tmp_path, "Levit"), None), 20, 20)


@pytest.mark.parametrize(
    ("name", "keys", "trains"),
    [
        ("resnet", "model.size=24 engine=loop", ""),
        ("resnet", "model.lora.rank=2 engine=loop", "lora_|classifier"),
        ("vit", "params.train=[net.classifier] model.save_base=false", "classifier"),
        ("vit", "model.lora.rank=2 engine=loop", "lora_|classifier"),
    ],
)
def test_it_learns_resumes_and_exports(hub, tmp_path, name, keys, trains):
    config = f"model=hf_image_classifier model.name={hub / name} {keys} optimizer=adam optimizer.lr=0.02"
    config = [*config.split(), f"device={DEVICE}", "local.batch_size=8"]
    whole = run(*config, "rounds=3", data=DATA, folder=tmp_path / "whole", quiet=True).folder
    parts = run(*config, "rounds=1", data=DATA, folder=tmp_path / "parts", quiet=True).folder
    run(f"resume={parts}", "rounds=3", data=DATA, quiet=True)
    metrics = metrics_of(whole)
    model = load_model(whole)
    assert metrics == metrics_of(parts)
    assert metrics[-1]["train/loss"] < metrics[0]["train/loss"]
    for key, tensor in model.named_parameters():
        assert tensor.requires_grad == (any(part in key for part in trains.split("|")) and "original" not in key)

    exports = {}
    if "save_base" not in keys:
        exports["pretrained"] = tf.AutoModelForImageClassification.from_pretrained
    if "lora" in keys:
        exports["adapter"] = lambda folder: opened(folder, model.auto_class)
    assert {each.name for each in whole.iterdir()} & {"pretrained", "adapter"} == set(exports)
    for folder, open_net in exports.items():
        images = [Image.fromarray(each).convert("RGB") for each in PIXELS[:4]]
        found = open_net(whole / folder)(**load_processor(whole / folder, None)(images, return_tensors="pt")).logits
        torch.testing.assert_close(found, model(torch.from_numpy(PIXELS[:4, None]) / 255), atol=0.03, rtol=0.01)


def test_random_weights_have_the_architecture_alone(hub):
    loaded, drawn = (
        ImageClassifier(Spec("class", (1, 8, 8), 3), str(hub / "vit"), pretrained=each).state_dict()
        for each in (True, False)
    )
    assert {key: each.shape for key, each in loaded.items()} == {key: each.shape for key, each in drawn.items()}
    assert not any(loaded[key].equal(drawn[key]) for key in loaded if loaded[key].dim() > 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("augment.subtract_mean=true", "from 0 to 1"),
        ("augment.std=[2]", "normalises them itself"),
        ("model.size=32", "does not take model.size=32"),
        ("model.pretrained=false model.lora.rank=2", "leaves no base"),
        ("data=synthetic", "needs images"),
    ],
)
def test_refusals(hub, keys, message):
    with pytest.raises(InputError, match=message):
        trainer(f"model=hf_image_classifier model.name={hub / 'vit'} {keys}")
