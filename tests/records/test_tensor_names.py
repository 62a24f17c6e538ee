"""Weights load through the wrappers and prefixes of other trainers."""

import pytest
import torch
from torch import nn

from fl_experiments import InputError, load_weights


def network():
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), "head": nn.Linear(3, 2)})


def wrapped(module, *attributes):
    for attribute in reversed(attributes):
        module = nn.ModuleDict({attribute: module})
    return module


def load(target, state, tmp_path):
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "saved.ckpt")
    load_weights(target, tmp_path / "saved.ckpt")


def assert_equal(first, second):
    torch.testing.assert_close(list(first.state_dict().values()), list(second.state_dict().values()), rtol=0, atol=0)


@pytest.mark.parametrize("inner", [[], ["_orig_mod"], ["module", "_orig_mod"]])
@pytest.mark.parametrize(
    "outer", [[], ["model"], ["net", "backbone"], ["_orig_mod", "module"], ["module", "model", "_orig_mod"]]
)
def test_prefixes_and_wrappers_are_seen_through(tmp_path, capsys, outer, inner):
    source, target = network(), network()
    source["body"] = wrapped(source["body"], *inner)
    load(target, wrapped(source, *outer).state_dict(), tmp_path)
    assert_equal(target, source)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("own", ["module", "_orig_mod", "model"])
def test_the_model_may_have_such_a_name_itself(tmp_path, own):
    source, target = wrapped(network(), own), wrapped(network(), own)
    load(target, wrapped(source, "model").state_dict(), tmp_path)
    assert_equal(target, source)


def test_tensors_beside_the_model_are_named(tmp_path, capsys):
    source, target = network(), network()
    load(target, wrapped(source, "model").state_dict() | {"criterion.weight": torch.ones(2)}, tmp_path)
    assert_equal(target, source)
    assert "not criterion.weight" in capsys.readouterr().err


@pytest.mark.parametrize("second", [["ema"], ["ema", "module"], ["ema", "_orig_mod"]])
def test_two_copies_of_the_model_are_ambiguous(tmp_path, second):
    state = wrapped(network(), "model").state_dict() | wrapped(network(), *second).state_dict()
    with pytest.raises(InputError, match=r"ambiguous.*'ema\."):
        load(network(), state, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.head.bias"), r"model: 'head\.bias' is missing\."),
        (lambda state: state.update({"model.gate": torch.ones(1)}), "has no 'gate'"),
    ],
)
def test_a_misfit_is_named_without_the_prefix(tmp_path, change, message):
    state = wrapped(network(), "model").state_dict()
    change(state)
    with pytest.raises(InputError, match=message):
        load(network(), state, tmp_path)
