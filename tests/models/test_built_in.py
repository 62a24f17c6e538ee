from functools import partial

import pytest
import torch

from fl_experiments import InputError, Spec
from fl_experiments.models.feedforward import linear
from tests.built_in import cnn, lenet, mlp, resnet, resnet18, vgg, vit
from tests.engines.test_agreement import both
from tests.helpers import ALL_TRAIN, clients_of, trained, trainer


@pytest.mark.parametrize(
    ("make", "shape", "classes", "published"),
    [
        (linear, (1, 28, 28), 10, 7_850),
        (lenet, (1, 28, 28), 10, 44_426),
        (cnn, (1, 28, 28), 10, 1_663_370),  # McMahan et al. 2017
        (partial(cnn, padded=False), (1, 28, 28), 10, 832 + 51_264 + 1025 * 512 + 5_130),
        (resnet18, (3, 32, 32), 10, 11_173_962),
        (resnet18, (3, 96, 96), 1000, 11_689_512),
        (partial(resnet, depth=8, shortcut="projection"), (3, 32, 32), 10, 78_042),
        (resnet, (3, 32, 32), 10, 269_722),  # He et al. 2016 give 0.27M, 0.46M, 0.66M, 0.85M and 1.7M
        (partial(resnet, depth=32), (3, 32, 32), 10, 464_154),
        (partial(resnet, depth=44), (3, 32, 32), 10, 658_586),
        (partial(resnet, depth=56), (3, 32, 32), 10, 853_018),
        (partial(resnet, depth=110), (3, 32, 32), 10, 1_727_962),
        (partial(resnet, depth=18, stem="imagenet"), (3, 32, 32), 1000, 11_689_512),  # torchvision's, from here on
        (partial(resnet, depth=34), (3, 224, 224), 1000, 21_797_672),
        (partial(resnet, depth=50), (3, 224, 224), 1000, 25_557_032),
        (partial(vgg, hidden=[4096, 4096]), (3, 224, 224), 1000, 132_868_840),
        (partial(vgg, depth=13, norm="none", hidden=[4096, 4096]), (3, 224, 224), 1000, 133_047_848),
        (partial(vgg, depth=16, norm="none", hidden=[4096, 4096]), (3, 224, 224), 1000, 138_357_544),
        (partial(vgg, depth=19, norm="none", hidden=[4096, 4096]), (3, 224, 224), 1000, 143_667_240),
        (partial(vit, patch=16, depth=12), (3, 224, 224), 1000, 5_717_416),  # timm's vit_tiny_patch16_224
    ],
)
def test_parameter_counts(make, shape, classes, published):
    with torch.device("meta"):
        model = make(Spec("class", shape, classes))
        assert model(torch.zeros(2, *shape)).shape == (2, classes)
    assert sum(tensor.numel() for tensor in model.parameters()) == published


def test_a_block_of_the_vit_equals_torchs():
    torch.manual_seed(0)
    block = vit(Spec("class", (1, 4, 4), 2), width=12, depth=1).blocks[0]
    layer = torch.nn.TransformerEncoderLayer(12, 3, 48, 0, "gelu", 1e-6, batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight = block.qkv.weight
    layer.self_attn.in_proj_bias = block.qkv.bias
    layer.self_attn.out_proj = block.projection
    layer.linear1 = block.mlp[0]
    layer.linear2 = block.mlp[3]
    x = torch.randn(2, 5, 12)
    torch.testing.assert_close(block(x), layer(x))


IMAGES = clients_of([6, 3], (1, 8, 8))


@pytest.mark.parametrize("model", ["resnet model.depth=8 model.norm=group", "vit model.width=6 model.depth=1"])
@pytest.mark.parametrize("privacy", ["", "privacy=example privacy.noise=0.1"])
def test_engines_agree(model, privacy):
    both(f"model={model} {privacy}", data=IMAGES)


def test_heterofl_narrows_a_resnet_that_pads_and_refuses_a_vit():
    made = trained(f"{ALL_TRAIN} algo=heterofl algo.widths=[1,0.3] model=resnet model.depth=8", 1, data=IMAGES)
    narrow = made.setup.architectures.narrowed(0.3, True).context
    assert 0.09 < narrow.layout.weights.size / made.context.layout.weights.size < 0.11
    with pytest.raises(InputError, match="a Vit, cannot be narrowed"):
        trained(f"{ALL_TRAIN} algo=heterofl model=vit model.depth=1", 1, data=IMAGES)


@pytest.mark.parametrize(
    ("keys", "message"),
    [("vit model.patch=3", "1, 2, 4, 8"), ("vit model.heads=5", "multiple"), ("vgg model.dropout=0.5", "has none")],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{ALL_TRAIN} model={keys}", data=IMAGES)


@pytest.mark.parametrize(("norm", "layer"), [("batch", torch.nn.BatchNorm2d), ("group", torch.nn.GroupNorm)])
def test_the_choice_of_normalisation(norm, layer):
    assert sum(isinstance(each, layer) for each in resnet18(Spec("class", (1, 8, 8), 2), norm).modules()) == 20


@pytest.mark.parametrize(("last_only", "after"), [(False, ["hidden1", "hidden2"]), (True, ["hidden2"])])
def test_the_places_of_dropout(last_only, after):
    model = mlp(Spec("class", (4,), 2), (8, 8), dropout=0.5, dropout_last_only=last_only)
    assert [name.partition("_")[0] for name, each in model.named_children() if type(each) is torch.nn.Dropout] == after
