import signal

import pytest
import torch
from torch import nn

import fl_experiments as fl
from fl_experiments.records import checkpoints
from fl_experiments.rounds.federated import Federated


def test_a_run_leaves_torchs_threads_and_generator_alone(tmp_path):
    threads = torch.get_num_threads()
    generator_state = torch.get_rng_state()
    fl.run("rounds=1", f"device.threads={threads + 1}", folder=tmp_path, quiet=True)
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), generator_state)


def test_weights_load_into_ones_own_module_from_a_folders_name(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    ended = fl.run("rounds=1", model=model, folder=tmp_path, quiet=True)
    assert not torch.equal(model[1].weight, ended.model[1].weight)
    fl.load_weights(model, str(tmp_path))
    torch.testing.assert_close(model.state_dict(), ended.model.state_dict(), rtol=0, atol=0)


def test_every_public_name_exists_and_is_listed():
    assert dir(fl) == sorted(fl.__all__) and all(getattr(fl, name).__name__ == name for name in fl.__all__)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["-m"], "one job"), (["seed=0,1"], "one job"), (["experiment=sweep_mu"], "one job"), ([["rounds=1"]], "text of")],
)
def test_what_run_cannot_do_is_refused(overrides, message):
    with pytest.raises(fl.InputError, match=message):
        fl.run(*overrides)


@pytest.mark.parametrize(("function", "key"), [("run", "hydra.run.dir"), ("sweep", "hydra.sweep.dir")])
def test_a_folder_that_is_named_twice_is_refused(tmp_path, function, key):
    with pytest.raises(fl.InputError, match=f"{key} has no effect, because folder= is given"):
        getattr(fl, function)("rounds=1", f"{key}={tmp_path / 'one'}", folder=tmp_path / "other")
    assert not list(tmp_path.iterdir())


def test_ctrl_c_leaves_a_checkpoint_and_ends_the_callers_loop_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        Federated, "note", lambda self, round, metrics: round == 2 and signal.raise_signal(signal.SIGINT)
    )
    (tmp_path / "own").mkdir()
    with pytest.raises(KeyboardInterrupt):
        fl.run(folder=tmp_path / "run", config_dir=tmp_path / "own", quiet=True)
    assert checkpoints.read_latest(tmp_path / "run")["round"] == 2 and "--config-dir" in capsys.readouterr().out


def test_whole_labels_are_classes_also_as_floats():
    kinds = [fl.from_tensors(torch.zeros(2, 1), y).encode(None, None)[1].target for y in ([0.0, 2.0], [0.0, 2.5])]
    assert kinds == ["class", "regression"]
