"""What the measurements count. Run on CUDA, these checks show that the stand-in counts as CUDA does."""

import pytest
import torch
import torch.nn.functional as F

from fl_experiments.engines import machine
from tests.devices.accelerator import counting, memory_limit

HOST_INDEX = torch.tensor([0, 2])
WAITS = {
    "an upload": lambda x: torch.ones(3).to(x.device),
    "a tensor from a list": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "a download": lambda x: x.cpu(),
    "a number": lambda x: float(x.sum()),
    "a condition": lambda x: bool(x.any()),
    "a list": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 1],
    "an index on the host": lambda x: x[HOST_INDEX],
    "counts of repeats": lambda x: x.repeat_interleave(x.long()),
    "bincount": lambda x: x.long().bincount(),
}
NO_WAITS = {
    "arithmetic": lambda x: (2 * x + torch.tensor(1.0)).where(x > 0, 0),
    "an upload from pinned memory": lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True),
    "a new tensor": lambda x: torch.full((3,), 2.0, device=x.device),
    "an index on the device": lambda x: x[x.long()],
    "a number of repeats": lambda x: x.repeat_interleave(2),
    "one_hot": lambda x: F.one_hot(x.long(), 4),
    "an empty download": lambda x: x[:0].cpu(),
}


@pytest.fixture
def x():
    return torch.arange(4.0, device=machine.cuda().device)


@pytest.mark.parametrize("name", [*WAITS, *NO_WAITS])
def test_what_waits(name, x):
    with counting() as counts:
        (WAITS | NO_WAITS)[name](x)
    assert bool(counts.waits) == (name in WAITS)


def test_operations_are_counted_without_views(x):
    with counting() as counts:
        (x + 1).view(2, 2).t().exp()
    assert counts.operations == 2


def test_devices_do_not_mix(x):
    for mixing in (lambda: x + torch.ones(4), lambda: torch.ones(4)[x.long()], lambda: torch.cat([x, torch.ones(1)])):
        with pytest.raises(RuntimeError, match="device"):
            mixing()
    with pytest.raises((TypeError, RuntimeError)):
        x.numpy()


def test_memory_is_limited_and_freed_with_the_last_view(x):
    def megabytes(count):
        return torch.empty(count << 20, dtype=torch.uint8, device=x.device)

    with memory_limit(200 << 20) as peak:
        view = megabytes(128)[:1]
        with pytest.raises(torch.OutOfMemoryError):
            megabytes(128)
        del view
        megabytes(128)
        assert peak() == 128 << 20
