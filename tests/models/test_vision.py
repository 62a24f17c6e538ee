"""Tiny image models, built from a config, against transformers' own image processors."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from fl_experiments import InputError, Spec, from_tensors, load_model, run
from fl_experiments.models.image_processing import Preprocessing, load_processor
from fl_experiments.models.vision import ImageClassifier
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


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder, _ = tmp_path_factory.mktemp("images"), torch.manual_seed(0)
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


def test_a_processor_that_does_something_else_is_refused(tmp_path):
    with pytest.raises(InputError, match="does more than"):
        Preprocessing(load_processor(with_processor(tmp_path, "Levit"), None), 20, 20)


@pytest.mark.parametrize(
    ("name", "keys", "trains"),
    [
        ("resnet", "model.size=24", ""),
        ("resnet", "model.lora.rank=2", "lora_|classifier"),
        ("vit", "params.train=[net.classifier] model.save_base=false", "classifier"),
        ("vit", "model.lora.rank=2", "lora_|classifier"),
    ],
)
def test_it_learns_resumes_and_exports(hub, tmp_path, name, keys, trains):
    config = f"model=hf_image_classifier model.name={hub / name} {keys} optimizer=adam optimizer.lr=0.02"
    config = [*config.split(), f"device={DEVICE}", "local.batch_size=4"]
    whole = run(*config, "rounds=3", data=DATA, folder=tmp_path / "whole", quiet=True).folder
    parts = run(*config, "rounds=1", data=DATA, folder=tmp_path / "parts", quiet=True).folder
    run(f"resume={parts}", "rounds=3", data=DATA, quiet=True)
    metrics, model = metrics_of(whole), load_model(whole)
    assert metrics == metrics_of(parts) and metrics[-1]["train/loss"] < metrics[0]["train/loss"]
    for key, tensor in model.named_parameters():
        assert tensor.requires_grad == (any(part in key for part in trains.split("|")) and "original" not in key)

    exports = {"pretrained": tf.AutoModelForImageClassification.from_pretrained} if "save_base" not in keys else {}
    exports |= {"adapter": lambda folder: opened(folder, model.auto_class)} if "lora" in keys else {}
    assert {each.name for each in whole.iterdir()} & {"pretrained", "adapter"} == set(exports)
    for folder, open_net in exports.items():
        assert not (whole / folder / "WARNING.txt").exists()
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
        ("model.size=32", "does not take model.size=32"),
        ("model.pretrained=false model.lora.rank=2", "leaves no base"),
        ("data=synthetic", "needs images"),
    ],
)
def test_refusals(hub, keys, message):
    with pytest.raises(InputError, match=message):
        trainer(f"model=hf_image_classifier model.name={hub / 'vit'} {keys}")
