"""A trained module takes rows as the data has them, and gives what evaluation scored."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import Classification, InputError, from_tensors, load_model, run
from tests.helpers import needs_torchscript

X = torch.rand(40, 2, 6, 6, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) % 2
DATA = from_tensors(X[:30], Y[:30], client=torch.arange(30) % 3, test=(X[30:], Y[30:]))
KEYS = "augment.crop=4 augment.mean=[0.5,0.2] augment.std=[0.25]"
BY_HAND = (X[:, :, 1:5, 1:5] - torch.tensor([0.5, 0.2]).view(2, 1, 1)) / 0.25


def trained(folder, keys, **parts):
    return run("rounds=1", "engine=loop", *keys.split(), **{"data": DATA} | parts, folder=folder, quiet=True)


def loss_of(model):
    return pytest.approx(F.cross_entropy(model(X[30:]), Y[30:]).item(), rel=1e-5)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("first"), f"model=linear {KEYS}")


def test_the_model_crops_and_normalises_also_as_a_copy(first):
    weights = first.model.state_dict()
    assert list(weights) == ["output.weight", "output.bias"]
    expected = F.linear(BY_HAND.flatten(1), *weights.values())
    loaded = load_model(first.folder)
    for model in (first.model, loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        torch.testing.assert_close(model(X), expected)
    torch.testing.assert_close(loaded(input=X), expected)
    torch.testing.assert_close(loaded(X[:, :, 1:5, 1:5].flatten(1)), expected)
    torch.testing.assert_close(loaded.double()(X.double()).float(), expected)
    assert first.metrics["test/loss"] == loss_of(first.model)
    with pytest.raises(InputError, match="divided by 255"):
        loaded(X.byte())


@pytest.mark.parametrize("keys", [KEYS, "", "augment.mirror=true"])
def test_a_model_that_trains_on_is_normalised_once(first, tmp_path, keys):
    again = trained(tmp_path, f"{keys} rounds=0", model=first.model)
    assert again.metrics["test/loss"] == pytest.approx(first.metrics["test/loss"])
    for model in (again.model, load_model(tmp_path, model=first.model), first.model):
        assert first.metrics["test/loss"] == loss_of(model)


def test_a_model_inside_another_is_not_normalised_twice(first, tmp_path):
    outer = nn.Sequential(first.model, nn.Identity())
    with pytest.raises(InputError, match="normalised twice"):
        trained(tmp_path, KEYS, model=outer)
    assert trained(tmp_path, "rounds=0", model=outer).metrics["test/loss"] == loss_of(first.model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@needs_torchscript
def test_a_scripted_model_normalises_too(tmp_path):
    script = torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(32, 2)))
    done = trained(tmp_path / "first", KEYS, model=script)
    assert done.metrics["test/loss"] == loss_of(copy.deepcopy(done.model))
    assert done.model.state_dict().keys() == script.state_dict().keys()
    assert trained(tmp_path / "next", "rounds=0", model=done.model).metrics["test/loss"] == loss_of(done.model)


class Squared(Classification):
    def __init__(self, spec, criterion, permute):
        super().__init__(spec, criterion)

    def prepare(self, batch, training):
        return batch | {"x": batch["x"].square_(), "y": batch["y"].long()}


def test_a_users_own_preparation_is_in_the_model(tmp_path):
    done = trained(tmp_path, f"model=linear task._target_={__name__}.Squared")
    before = X.clone()
    torch.testing.assert_close(done.model(X), done.model.output(X.square().flatten(1)))
    assert done.metrics["test/loss"] == loss_of(load_model(tmp_path, trust=[__name__])) and X.equal(before)


class ChannelsThenTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.output = nn.Linear(2 * 16, 2)

    def forward(self, clips):
        return self.output(clips.mean(2).movedim(0, 1).flatten(1))


def test_clips_are_prepared_in_the_models_own_order_of_axes(tmp_path):
    clips = X.view(20, 2, 2, 6, 6)
    np.savez(tmp_path / "d.npz", x=clips.numpy(), y=Y[:20].numpy())
    keys = f"data=sequences data.path={tmp_path / 'd.npz'} partition.clients=2 task.permute=[2,0,1,3,4] {KEYS}"
    model = trained(tmp_path / "run", keys, data=None, model=ChannelsThenTime()).model
    expected = model.output(BY_HAND.view(20, 2, 2, 4, 4).mean(1).flatten(1))
    torch.testing.assert_close(model(clips.permute(2, 0, 1, 3, 4)), expected)
