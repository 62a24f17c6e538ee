"""A sweep on several processes. Forked workers inherit what a test patches, so faults can be planted in them."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import fl_experiments as fl
from fl_experiments.app.config.composer import parse
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.sweep import packs
from fl_experiments.app.sweep.grid import sweep_jobs
from fl_experiments.app.sweep.packs import Resources, divide, try_building
from fl_experiments.engines import machine
from fl_experiments.records import checkpoints
from fl_experiments.rounds.federated import Federated
from tests.helpers import COMPOSER, EXACT, metrics_of, result_of, trainer

SMALL = f"-m {EXACT} model=linear partition.clients=10 clients_per_round=2 local.steps=2 rounds=4"
TWO = "hydra.launcher.processes=2"
needs_fork = pytest.mark.skipif(not packs.can_fork(), reason="workers are not forked here")


@pytest.fixture(autouse=True)
def without_leftover_processes():
    before = set(psutil.Process().children())
    yield
    left = set(psutil.Process().children()) - before
    assert not [child for child in left if "resource_tracker" not in str(child.cmdline())]  # that one is Python's own


def in_round(monkeypatch, action, round=3, seed=0):
    """Call `action` as this round of the job with this seed begins."""
    advance = Federated.advance

    def planted(trainer, number):
        if (number, trainer.setup.seed) == (round, seed):
            action()
        return advance(trainer, number)

    monkeypatch.setattr(Federated, "advance", planted)


def assert_same_jobs(first, second):
    names = sorted(each.parent.name for each in Path(first).glob("*/result.json"))
    assert names and names == sorted(each.parent.name for each in Path(second).glob("*/result.json"))
    for name in names:
        expected = [pytest.approx(each, abs=1e-10) for each in metrics_of(Path(second, name))]
        assert metrics_of(Path(first, name)) == expected


@pytest.mark.parametrize("fork", [pytest.param(True, marks=needs_fork), False])
def test_the_number_of_processes_changes_no_result(cli, monkeypatch, fork):
    monkeypatch.setattr(packs, "can_fork", lambda: fork)
    grid = f"{SMALL} engine=stacked,loop seed=0,1,2 hydra.launcher.at_once=4"
    code, output, _ = cli(grid, TWO, "hydra.sweep.dir=two")
    assert code == 0 and "on 2 processes" in output and "Up to 2 jobs" in output and "jobs: 24/24" in output
    assert cli(grid, "hydra.launcher.processes=1 hydra.sweep.dir=one")[0] == 0
    assert_same_jobs("two", "one")
    log = Path("two/engine-loop_seed-2/run.log").read_text()
    assert "Finished 4 rounds" in log and "best round" in log


@needs_fork
def test_workers_can_use_threads_after_their_parent_has(cli, monkeypatch):
    def compute():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)  # it would wait for ever
        print("sum", int(torch.ones(1 << 20).add(1).sum()), "on", torch.get_num_threads(), "of", machine.ALL_THREADS)

    monkeypatch.setattr(machine, "ALL_THREADS", 4)
    in_round(monkeypatch, compute, round=1)
    with machine.preserve_global_state():
        torch.set_num_threads(2)
        torch.ones(1 << 20).add(1)
        code, output, _ = cli(SMALL, "seed=0,1 rounds=1 device.threads=2 hydra.sweep.dir=s")
    assert code == 0 and "on 2 processes" in output and f"sum {2 << 20} on 2 of 2" in output
    assert "Finished 1 round in" in Path("s/seed-0/run.log").read_text()


@needs_fork
def test_a_killed_worker_fails_its_pack_only_and_the_jobs_resume(cli, monkeypatch):
    grid = f"{SMALL} seed=0,1,2,3 checkpoint.every=1"
    with monkeypatch.context() as patch:
        in_round(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        code, output, _ = cli(grid, TWO, "hydra.launcher.at_once=2 hydra.sweep.dir=s")
    assert code == 1 and "Failed: s/seed-0: Its process was ended by signal 9" in output
    assert fl.load_results("s")["status"].tolist() == ["failed", "finished", "finished", "finished"]
    assert cli(grid, TWO, "hydra.sweep.dir=s")[0] == cli(grid, "hydra.sweep.dir=whole")[0] == 0
    log = Path("s/seed-0/run.log").read_text()
    assert "signal 9" in log and "Resuming after round 2" in log
    assert_same_jobs("s", "whole")


@needs_fork
@pytest.mark.parametrize(
    ("number", "receivers"),
    [(signal.SIGINT, [os.getppid, os.getpid]), (signal.SIGTERM, [os.getppid]), (signal.SIGTERM, [os.getpid])],
)
def test_a_signal_stops_all_workers_at_a_checkpoint(cli, monkeypatch, number, receivers):
    in_round(monkeypatch, lambda: [os.kill(pid(), number) for pid in receivers])
    code, output, _ = cli(SMALL, TWO, "seed=0,1,2 rounds=100000 hydra.launcher.at_once=2 hydra.sweep.dir=s")
    assert code == 128 + number and "Interrupted. To continue" in output and not Path("s/seed-2").exists()
    for folder in Path("s").glob("seed-*"):
        result = result_of(folder)
        assert result["status"] == "interrupted" and checkpoints.read_latest(folder)["round"] == result["rounds"]
    assert result_of(Path("s/seed-0"))["rounds"] >= 3


@needs_fork
def test_a_second_ctrl_c_does_not_wait_for_the_round(cli, monkeypatch):
    def press_twice():
        for _ in range(2):
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.2)
        while True:  # a round that never ends
            other.advance(1)

    other = trainer("model=linear seed=5")
    in_round(monkeypatch, press_twice)
    assert cli(SMALL, TWO, "seed=0,1 hydra.sweep.dir=s")[0] == 130
    assert (result_of(Path("s/seed-0"))["status"], result_of(Path("s/seed-0"))["rounds"]) == ("interrupted", 2)


@needs_fork
def test_from_python_workers_get_the_callers_objects_and_give_back_errors(tmp_path, monkeypatch, capsys):
    class Local(nn.Linear):  # pickle could not send it
        pass

    def sweep(name, *more, **arguments):
        overrides = [*EXACT.split(), "seed=0,1", "rounds=2", "partition.clients=2", *more]
        return fl.sweep(*overrides, model=model, data=data, folder=tmp_path / name, **arguments)

    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    model = Local(4, 2)
    data = fl.from_tensors(x, (x[:, 0] > 0).long())
    seen = []
    monkeypatch.setattr(machine, "ALL_THREADS", 2)
    sweep("two")
    assert "on 2 processes" in capsys.readouterr().out
    sweep("one", callbacks=[seen.append])
    assert len(seen) == 4
    assert_same_jobs(tmp_path / "two", tmp_path / "one")
    with pytest.raises(fl.InputError, match="called in this process"):
        sweep("refused", TWO, callbacks=[seen.append])
    monkeypatch.setattr(Federated, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as failure:
        sweep("failed")
    assert __file__ in failure.value.__notes__[0] and not (tmp_path / "refused").exists()


def test_a_sweep_runs_in_the_worker_of_a_pool(cli, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    monkeypatch.setattr(machine, "ALL_THREADS", 2)
    assert cli(SMALL, "seed=0,1 hydra.sweep.dir=s")[0] == 0


def test_the_default_number_of_processes(monkeypatch):
    six_jobs = grid("seed=range(6)")

    def processes(needs=None, jobs=six_jobs, at_once=32, **caller):
        return divide(jobs, dict.fromkeys(jobs, needs or Resources()), at_once, None, Caller(**caller)).processes

    monkeypatch.setattr(machine, "ALL_THREADS", 4)
    monkeypatch.setattr(packs, "can_fork", lambda: True)
    assert processes() == 4
    assert processes(at_once=3) == 3
    assert processes(Resources(cores=2)) == 2
    assert processes(Resources(cores=4)) == 1
    assert processes(Resources(on_cpu=False)) == processes(Resources(memory=sys.maxsize)) == 1
    hooked = nn.Linear(1, 1)
    hooked.register_forward_hook(print)
    assert processes(given=PythonParts(hooked)) == processes(jobs=grid("seed=0,1 tracker=wandb")) == 1
    monkeypatch.setattr(packs, "can_fork", lambda: False)
    long = grid("seed=0,1 rounds=5000")
    assert [processes(), processes(jobs=long), processes(jobs=long, from_python=True)] == [1, 2, 1]


def test_packs_get_equal_work_keep_seeds_together_and_bound_the_memory():
    jobs = grid("rounds=1,9 optimizer.lr=0.1,0.2 seed=0,1")
    demands = try_building(jobs, Caller())
    assert {(each.merges, each.cores) for each in demands.values()} == {(True, 1)}
    halves = divide(jobs, demands, 32, 2, Caller()).packs
    assert [sum(jobs[name].config["rounds"] for name in pack) for pack in halves] == [20, 20]
    assert [{jobs[name].config["seed"] for name in pack} for pack in halves] == [{0}, {1}]
    small = divide(jobs, demands, 7, 2, Caller()).packs
    assert max(map(len, small)) == 3 and sorted(name for pack in small for name in pack) == sorted(jobs)


def grid(overrides):
    return sweep_jobs(COMPOSER, parse(overrides.split(), sweeping=True))
