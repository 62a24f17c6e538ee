"""The code for several ranks, in a world of one. On a GPU its tensors travel by NCCL."""

import pytest
import torch
import torch.distributed as dist

from fl_experiments.core import ranks
from fl_experiments.engines import machine
from tests.devices import accelerator
from tests.helpers import assert_same_model, clients_of, trained


@pytest.fixture
def join(monkeypatch):
    """A function that makes this process the only rank of a world, in which every collective is really made."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")

    def join():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        ranks._connection = ranks._Connection(dist.group.WORLD)

    yield join
    ranks.disconnect()


def test_tensors_travel_by_the_backend_of_the_runs_device(join):
    join()
    ranks.use_device(device := machine.cuda().device)
    assert dist.get_backend(ranks.tensor_group()) == ("gloo" if accelerator.is_standin else "nccl")
    value = [torch.arange(6.0, device=device)[1::2], torch.tensor([True]), torch.ones(2, device=device).double()]
    torch.testing.assert_close(ranks.from_all(value), [value])  # which compares the devices too
    torch.testing.assert_close(ranks.from_first(value), value)
    torch.testing.assert_close(ranks.summed(value[::2]), value[::2])
    ranks.use_device(torch.device("cpu"))
    assert dist.get_backend(ranks.tensor_group()) == "gloo"


@pytest.mark.parametrize("overrides", ["algo=scaffold model.norm=batch", "aggregator=median", "algo=centralized"])
def test_a_world_of_one_equals_no_world(overrides, join):
    if accelerator.is_standin and "centralized" in overrides:
        pytest.skip("DistributedDataParallel needs a device that its backend knows")
    settings = f"{overrides} model.hidden=[4]", 2, None, clients_of([13, 6, 9])
    alone = trained(*settings)
    expected = alone.evaluate(2).metrics
    join()
    joined = trained(*settings)
    assert ranks.is_connected()
    assert_same_model(joined, alone)
    assert joined.evaluate(2).metrics["test/loss"] == pytest.approx(expected["test/loss"])
