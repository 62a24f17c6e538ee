"""Against timm and torchvision themselves. These skip without them, since torchvision must be built for the torch."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from fl_experiments import InputError, Spec, load_model, run
from fl_experiments.models.loading import load_net
from tests.built_in import configured, resnet, vgg, vit
from tests.helpers import metrics_of, trainer
from tests.models.test_vision import DATA

Timm = configured("model", "timm")
LORA = {"rank": 2, "alpha": 4, "dropout": 0, "targets": None}


@pytest.fixture(scope="module")
def timm():
    return pytest.importorskip("timm")


@pytest.fixture(scope="module")
def checkpoints(timm, tmp_path_factory):
    """Tiny models, saved as timm saves them for the hub."""
    folder = tmp_path_factory.mktemp("timm")
    for name, classes in (("test_resnet", 1000), ("test_vit", 0), ("test_efficientnet", 2)):
        timm.models.save_for_hf(timm.create_model(name, num_classes=classes), folder / name, safe_serialization=True)
    return folder


def test_without_timm_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"\.\[timm\]"):
        trainer("model=timm model.name=resnet18", data=DATA)


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "test_vit", "convnext_atto", "tf_mobilenetv3_small_075", "eva02_tiny_patch14_336"]
)
def test_it_is_timms_model_behind_timms_transform(timm, name):
    ours = Timm(Spec("class", (3, 45, 61), 4), name, pretrained=False).eval()
    theirs = timm.create_model(name, num_classes=4).eval()
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        if mine.numel() > 1000:  # the same initialisation
            assert mine.std().item() == pytest.approx(other.std().item(), rel=0.2)
    image = np.random.default_rng(0).integers(60, 200, (45, 61, 3), np.uint8)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(Image.fromarray(image))
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
    torch.testing.assert_close(ours.preprocessing(pixels)[0], expected, rtol=0, atol=1.3 / 255 / 0.22)


@pytest.mark.parametrize(
    "keys",
    [
        "model=hf_image_classifier model.name={}/test_resnet model.size=32 augment.crop=9",
        "model=timm model.name={}/test_vit model.lora.rank=2",
        "model=timm model.name={}/test_efficientnet model.size=32 model.lora.rank=2",
        "model=timm model.name=test_vit model.pretrained=false model.size=32",
    ],
)
def test_a_run_resumes_and_its_export_opens_in_timm(timm, checkpoints, keys, tmp_path):
    keys = [*keys.format(checkpoints).split(), "device.threads=1"]
    run(*keys, "rounds=2", f"hydra.run.dir={tmp_path}/whole", data=DATA, quiet=True)
    run(*keys, "rounds=1", f"hydra.run.dir={tmp_path}/run", data=DATA, quiet=True)
    run(f"resume={tmp_path}/run", "rounds=2", data=DATA, quiet=True)
    assert metrics_of(tmp_path / "run")[-1] == metrics_of(tmp_path / "whole")[-1]
    assert (tmp_path / "run/adapter").exists() == ("model.lora.rank=2" in keys)

    exported = timm.create_model(f"local-dir:{tmp_path}/run/pretrained", pretrained=True).eval()
    image = np.random.default_rng(0).integers(60, 200, (10, 10), np.uint8)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    expected = exported(transform(Image.fromarray(image).convert("RGB"))[None])
    found = load_model(tmp_path / "run")(torch.from_numpy(image)[None, None] / 255)
    assert expected.shape == (1, 2)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.01)
    assert load_net("AutoModelForImageClassification", tmp_path / "run/pretrained")[1] == set()


def test_a_checkpoints_body_is_loaded_and_its_head_trains_under_lora(timm, checkpoints):
    theirs = timm.create_model(f"local-dir:{checkpoints}/test_resnet", pretrained=True).state_dict()
    ours = Timm(Spec("class", (3, 9, 9), 4), f"{checkpoints}/test_resnet").net.timm_model.state_dict()
    assert {name for name in theirs if not ours[name].equal(theirs[name])} == {"fc.weight", "fc.bias"}
    adapted = Timm(Spec("class", (3, 9, 9), 2), f"{checkpoints}/test_efficientnet", LORA)
    assert any("classifier" in name for name, each in adapted.named_parameters() if each.requires_grad)


def test_refusals(timm, tmp_path):
    spec = Spec("class", (3, 9, 9), 4)
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        Timm(spec, "resnet_18")
    settings = {"embed_dim": 12, "depth": 1}
    config = tf.TimmWrapperConfig(
        architecture="beit_base_patch16_224",
        model_args=settings,
        pretrained_cfg=timm.get_pretrained_cfg("beit_base_patch16_224").to_dict(),
    )
    tf.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="never calls its layer qkv"):
        Timm(spec, str(tmp_path), LORA)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("resnet34", partial(resnet, depth=34)),
        ("resnet50", partial(resnet, depth=50)),
        ("vgg11_bn", partial(vgg, hidden=[4096, 4096])),
        ("vit_tiny_patch16_224", partial(vit, patch=16, depth=12)),
    ],
)
@torch.no_grad()
def test_built_in_models_compute_what_torchvisions_and_timms_do(timm, name, ours):
    import torchvision

    theirs = (timm.create_model if "vit" in name else torchvision.models.get_model)(name).eval()
    model = ours(Spec("class", (3, 224, 224), 1000)).eval()
    for mine, other in zip(model.parameters(), theirs.parameters(), strict=True):
        mine.copy_(other)
    x = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(model(x), theirs(x), rtol=1e-3, atol=1e-3)
