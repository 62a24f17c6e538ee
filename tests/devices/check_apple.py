"""The stand-in, without what Apple's MPS lacks: float64, and a kernel for the normal distribution's quantiles."""

import sys

import pytest
import torch

from fl_experiments.core import randomness
from fl_experiments.engines import machine
from tests.devices import accelerator
from tests.helpers import clients_of, trained

pytestmark = pytest.mark.skipif(not accelerator.is_standin, reason="only the stand-in can lack things")


def refuse_as_mps_does(operation, result, waits):
    if operation.overloadpacket is torch.ops.aten.special_ndtri:
        raise NotImplementedError(f"{operation} is not implemented for this device")
    is_download = waits and operation.overloadpacket is not torch.ops.aten.copy_
    if getattr(result, "dtype", None) == torch.float64 and not is_download:
        raise TypeError("This device has no float64")


@pytest.fixture(autouse=True)
def like_mps(monkeypatch):
    monkeypatch.setattr(accelerator.standin, "listeners", [refuse_as_mps_does])
    for name, module in list(sys.modules.items()):
        if name.startswith("fl_experiments.") and hasattr(module, "has_own_memory"):
            monkeypatch.setattr(module, "has_own_memory", lambda device: False)


def test_normal_draws_are_the_cpus():
    keys = torch.arange(50)
    draws = randomness.normal(keys.to(machine.cuda().device), "test", 20)
    assert not draws.is_cpu and torch.equal(draws.cpu(), randomness.normal(keys, "test", 20))


@pytest.mark.parametrize(
    "overrides", ["algo=fixmatch algo.threshold=0.3 model.norm=batch", "algo=ditto privacy=local eval.finetune_steps=1"]
)
def test_the_proof_and_training_need_neither(overrides, real_proof):
    settings = f"device.dtype=float32 model.hidden=[4] data.public=true {overrides}"
    data = clients_of([23, 16])
    on_cpu = {"_target_": "fl_experiments.engines.machine.cpu"}
    ours = trained(settings, 1, data=data)
    reference = trained(settings, 1, data=data, device=on_cpu)
    assert ours.setup.engine.name == "stacked"
    torch.testing.assert_close(ours.model.weights.cpu(), reference.model.weights)
    assert ours.evaluate(1).metrics["test/loss"] == pytest.approx(reference.evaluate(1).metrics["test/loss"], abs=1e-4)
