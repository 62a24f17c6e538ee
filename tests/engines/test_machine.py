import pytest
import torch

from fl_experiments import run
from fl_experiments.core import ranks
from fl_experiments.engines import machine


@pytest.mark.parametrize(
    ("busy", "work", "threads"),
    [([0], 10**9, 8), ([0], 7_000_000, 2), ([], 5_000_000, 1), ([75, 50, 75], 10**9, 4), ([100] * 3, 10**9, 1)],
)
def test_threads_follow_the_work_and_the_idle_cores(monkeypatch, busy, work, threads):
    looks = iter(busy)
    monkeypatch.setattr(machine, "ALL_THREADS", 8)
    monkeypatch.setattr(machine, "_idle_cores", machine._IdleCores())
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda: 8)
    monkeypatch.setattr(machine.psutil, "cpu_percent", lambda interval: next(looks))
    assert [machine.cpu().threads_for(work) for _ in range(2)] == [threads] * 2  # the second takes no new look


def test_a_run_on_the_cpu_leaves_cuda_alone(tmp_path, monkeypatch):
    """Initialising it would take memory on a GPU, and seeding it would change the caller's later draws."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("_lazy_init", "manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(f"torch.cuda.{name} was called"))
    assert run("device=cpu", "model.dropout=0.1", "rounds=1", folder=tmp_path, quiet=True).status == "finished"


def test_an_apple_gpu_must_be_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (machine.auto().device.type, machine.mps().device.type) == ("cpu", "mps")


def test_nccl_waits_as_long_as_gloo(monkeypatch):
    monkeypatch.setattr(ranks.dist, "get_backend", lambda: "gloo")
    monkeypatch.setattr(ranks.dist, "new_group", lambda backend, timeout=None: timeout)
    assert ranks._Connection(None).group("nccl") == torch.distributed.constants.default_pg_timeout
