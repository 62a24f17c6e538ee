from functools import partial

import pytest
import torch

from fl_experiments import Spec
from fl_experiments.models.feedforward import linear
from tests.built_in import cnn, lenet, mlp, resnet18


@pytest.mark.parametrize(
    ("make", "shape", "classes", "published"),
    [
        (linear, (1, 28, 28), 10, 7_850),
        (lenet, (1, 28, 28), 10, 44_426),
        (cnn, (1, 28, 28), 10, 1_663_370),  # McMahan et al. 2017
        (partial(cnn, padded=False), (1, 28, 28), 10, 832 + 51_264 + 1025 * 512 + 5_130),
        (resnet18, (3, 32, 32), 10, 11_173_962),
        (resnet18, (3, 96, 96), 1000, 11_689_512),
    ],
)
def test_parameter_counts(make, shape, classes, published):
    model = make(Spec("class", shape, classes))
    assert sum(tensor.numel() for tensor in model.parameters()) == published
    assert model(torch.zeros(2, *shape)).shape == (2, classes)


@pytest.mark.parametrize(("norm", "layer"), [("batch", torch.nn.BatchNorm2d), ("group", torch.nn.GroupNorm)])
def test_the_choice_of_normalisation(norm, layer):
    assert sum(isinstance(each, layer) for each in resnet18(Spec("class", (1, 8, 8), 2), norm).modules()) == 20


@pytest.mark.parametrize(("last_only", "after"), [(False, ["hidden1", "hidden2"]), (True, ["hidden2"])])
def test_the_places_of_dropout(last_only, after):
    model = mlp(Spec("class", (4,), 2), (8, 8), dropout=0.5, dropout_last_only=last_only)
    assert [name.partition("_")[0] for name, each in model.named_children() if type(each) is torch.nn.Dropout] == after
