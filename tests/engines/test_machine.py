import pytest

from fl_experiments.engines import machine


@pytest.mark.parametrize(
    ("busy", "work", "threads"),
    [([0], 10**9, 8), ([0], 700_000, 2), ([], 500_000, 1), ([75, 50, 75], 10**9, 4), ([100] * 3, 10**9, 1)],
)
def test_threads_follow_the_work_and_the_idle_cores(monkeypatch, busy, work, threads):
    looks = iter(busy)
    monkeypatch.setattr(machine, "ALL_THREADS", 8)
    monkeypatch.setattr(machine, "_idle_cores", machine._IdleCores())
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda: 8)
    monkeypatch.setattr(machine.psutil, "cpu_percent", lambda interval: next(looks))
    assert [machine.cpu().threads_for(work) for _ in range(2)] == [threads] * 2  # the second takes no new look
