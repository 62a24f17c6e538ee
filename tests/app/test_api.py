import torch
from torch import nn

import fl_experiments as fl


def test_a_run_leaves_torchs_threads_and_generator_alone(tmp_path):
    before = torch.get_num_threads(), torch.get_rng_state()
    fl.run("rounds=1", f"device.threads={before[0] + 1}", folder=tmp_path, quiet=True)
    assert torch.get_num_threads() == before[0] and torch.equal(torch.get_rng_state(), before[1])


def test_weights_load_into_ones_own_module_from_a_folders_name(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    ended = fl.run("rounds=1", model=model, folder=tmp_path, quiet=True)
    assert not torch.equal(model[1].weight, ended.model[1].weight)
    fl.load_weights(model, str(tmp_path))
    torch.testing.assert_close(model.state_dict(), ended.model.state_dict(), rtol=0, atol=0)


def test_every_public_name_exists_and_is_listed():
    assert dir(fl) == sorted(fl.__all__) and all(getattr(fl, name).__name__ == name for name in fl.__all__)
