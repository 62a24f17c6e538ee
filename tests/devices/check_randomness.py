"""An accelerator has a generator of its own."""

import pytest
import torch
from torch import nn

from fl_experiments import InputError, run
from fl_experiments.core import randomness
from fl_experiments.engines import machine
from tests.helpers import DEVICE, clients_of, trainer


@pytest.mark.parametrize("is_first_run", [True, False])
def test_a_run_leaves_the_callers_generator_as_it_was(is_first_run, tmp_path, monkeypatch):
    device = machine.cuda().device
    monkeypatch.setattr(randomness, "_states_at_first_use", {})
    if not is_first_run:
        randomness.seed_torch(1, device)
    torch.manual_seed(5)
    expected = torch.rand(3, device=device)
    torch.manual_seed(5)
    settings = f"device={DEVICE} engine=loop model.dropout=0.5 rounds=1 clients_per_round=1 local.steps=1"
    run(*settings.split(), data=clients_of([10, 10]), folder=tmp_path, quiet=True)
    assert torch.equal(torch.rand(3, device=device), expected)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + 1e-30 * torch.rand(4, device=x.device))


def test_a_model_that_draws_on_the_device_is_seen_to_draw():
    with pytest.raises(InputError, match="draws random numbers"):
        trainer("engine=stacked", Noisy(4, 3), clients_of([9, 9]))
